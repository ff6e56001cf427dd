"""Puts a fused op into the graph in place of a chain."""

import torch
from torch.fx import Node

from ...epilogue.text import encode_epilogue
from ...ops.library import FED, FORWARD
from ...problems import Problem
from .builder import Builder
from .chains import Chain, Operand
from .feeding import feed_arguments
from .layouts import is_pinned, stand_in
from .nodes import example, first_input, shape_of
from .parameters import scale_and_shift
from .products import Product
from .regrouping import erase_unread
from .upsampling import folded_weight
from .views import follow, follow_back

aten = torch.ops.aten


def replace_chain(builder: Builder, chain: Chain, problem: Problem) -> None:
    product = chain.product
    last_needed = max([product.nodes[-1], *(source for each in chain.operands for source in each.sources)])
    place, sources = last_needed.next, product.nodes[0].all_input_nodes
    with builder.before(place, origin=product.nodes[0]):
        results = builder.items(_fused_op(builder, chain, problem))
        stand_ins, handed_out = {}, set()
        for node, result in chain.written.items():
            new = follow(builder, results[chain.results.index(result)], chain.members[node].route)
            new = builder.cast(new, example(node).dtype)  # a statistic comes in float32
            if is_pinned(node):  # tensors that the model can tell apart stay apart
                new = builder.call(aten.clone.default, new) if result in handed_out else new
                handed_out.add(result)
            stand_ins[node] = builder.call(aten.alias.default, new)
    for node, new in stand_ins.items():
        stand_in(node, new)
    for node in [node for node, result in chain.written.items() if result.over]:
        erase_unread(builder, node)
    for node in reversed(dict.fromkeys([*product.nodes, *chain.members])):
        _erase_if_unread(builder, node)
    for node in sources if product.absorbed else ():
        erase_unread(builder, node)
    _move_readers(list(stand_ins.values()))


def _fused_op(builder: Builder, chain: Chain, problem: Problem) -> Node:
    product = chain.product
    if product.is_fed:
        op, inputs = FED, feed_arguments(builder, product)
    else:
        op = FORWARD.of(product.options)
        inputs = (builder.reshape(builder.cast(product.input, product.result.dtype), product.input_shape),)
    bias = product.bias if problem.bias else None
    operands = [_operand(builder, each) for each in chain.operands]
    epilogue = problem.epilogue and encode_epilogue(problem.epilogue)
    weight = _weight(builder, product)
    return builder.call(op, *inputs, weight, bias, None, operands, None, epilogue, False, *product.options)


def _weight(builder: Builder, product: Product) -> Node:
    if product.geometry:
        return folded_weight(builder, product) if product.doubled else product.weight
    matrix = builder.matrix(product.weight)
    return matrix if product.options.transposed else builder.permute(matrix, (1, 0))


def _operand(builder: Builder, operand: Operand) -> Node:
    node = operand.node
    if operand.role == "scalar":
        return node
    if operand.role in ("scale", "shift"):
        node = scale_and_shift(builder, node)[operand.role == "shift"]
    elif operand.role != "tensor":
        half = shape_of(node)[0] // 2
        start = half * (operand.role == "second half")
        node = builder.call(aten.slice.Tensor, node, 0, start, start + half)
    return follow_back(builder, builder.reshape(node, operand.shape), operand.route)


def _erase_if_unread(builder: Builder, node: Node) -> None:
    """With the op of several results that it comes from."""
    if node.users or node._erased:
        return
    source = first_input(node)
    builder.graph.erase_node(node)
    if isinstance(example(source), tuple | list) and not any(item.users for item in source.users):
        for each in (*source.users, source):
            builder.graph.erase_node(each)


def _move_readers(stand_ins: list[Node]) -> None:
    """Views and masks that stay in the graph may stand before the op that they now read."""
    early, waiting = set(), [user for node in stand_ins for user in node.users]
    while waiting:
        node = waiting.pop()
        if node < stand_ins[-1] and node not in early:
            early.add(node)
            waiting += node.users
    for node in sorted(early, reverse=True):
        stand_ins[-1].append(node)
