"""Puts a fused op into the graph, in place of a product and the nodes that it takes over."""

from typing import Any

import torch
from torch.fx import Node

from ....epilogue import ACCUMULATOR
from ....epilogue.text import encode_epilogue
from ....ops.library import FED, FORWARD
from ....problems import Problem
from ....problems.tensor_type import with_rank
from ....torch_private import is_erased
from ..graph.axes import own_axes, shape_from
from ..graph.builder import Builder
from ..graph.nodes import example, first_input, shape_of
from ..graph.pins import is_pinned, replace
from ..graph.walks import readers_up_to
from ..match.fusion import Fusion, Operand
from ..match.products import Product
from .parameters import scale_and_shift
from .upsampling import correction_weight, folded_weight

aten = torch.ops.aten


def replace_with_fused_op(builder: Builder, fusion: Fusion, problem: Problem) -> None:
    product = fusion.product
    last_needed = max([product.nodes[-1], *(source for each in fusion.operands for source in each.sources)])
    sources, op_axes = product.nodes[0].all_input_nodes, product.op_axes(product.shape)
    with builder.before(last_needed.next, origin=product.nodes[0]):
        results = builder.items(_fused_op(builder, fusion, problem))
        replacements, handed_out = {}, set()
        for node, result in fusion.written.items():
            given = own_axes(product.shape_of_statistic(result.over)) if result.is_statistic else op_axes
            new = results[fusion.results.index(result)]
            new = builder.relabel(new, given, fusion.members[node].axes, shape_of(node))
            new = builder.cast(new, example(node).dtype)  # a statistic comes in float32
            if is_pinned(node):  # two tensors that the model can tell apart must not share memory
                new = builder.call(aten.clone.default, new) if result in handed_out else new
                handed_out.add(result)
            replacements[node] = builder.call(aten.alias.default, new)
    for node, new in replacements.items():
        replace(node, new)
    for node in reversed(dict.fromkeys([*product.nodes, *fusion.members])):
        _erase_if_unread(builder, node)
    for node in sources if product.absorbed else ():
        builder.erase_unread(node)
    # Views and masks that stay in the graph may come before the op that they now read, so move them after it.
    last = max(replacements.values())
    for node in sorted(readers_up_to(replacements.values(), last), reverse=True):
        last.append(node)


def _fused_op(builder: Builder, fusion: Fusion, problem: Problem) -> Node:
    product = fusion.product
    op = FED if product.is_fed else FORWARD.of(product.options)
    inputs = _fed_inputs(builder, product) if product.is_fed else (_input(builder, product),)
    bias = product.bias if problem.bias else None
    weight = _weight(builder, product)
    operands = [
        _correction(builder, product, weight) if each.role == "correction" else _operand(builder, product, each)
        for each in fusion.operands
    ]
    epilogue = problem.epilogue and encode_epilogue(problem.epilogue)
    return builder.call(op, *inputs, weight, bias, None, operands, None, epilogue, False, *product.options)


def _input(builder: Builder, product: Product) -> Node:
    image = builder.reshape(builder.cast(product.input, product.result.dtype), product.input_shape)
    return builder.call(aten.unsqueeze.default, image, 3) if product.shuffle else image


def _fed_inputs(builder: Builder, product: Product) -> tuple[Any, ...]:
    """The first arguments of `conv_fed`, up to its input."""
    feeding, operands = product.feeding, []
    for node, shape in zip(feeding.operands, product.prologue_shapes):
        extents = with_rank(shape_of(node), len(product.input_shape))
        leading = extents[0], extents[product.channel_axis]
        matrix = builder.reshape(builder.cast(node, torch.float32), leading)
        operands.append(matrix if leading == shape else builder.call(aten.expand.default, matrix, builder.sizes(shape)))
    first, appended = feeding.parts or (product.input, None)
    if product.is_restated:
        axes = product.op_axes(product.input_shape)
        first = builder.relabel(first, own_axes(product.input_shape), axes, shape_from(axes))
    prologue = None if feeding.tree == ACCUMULATOR else encode_epilogue((feeding.tree,))
    return appended, prologue, operands, first


def _weight(builder: Builder, product: Product) -> Node:
    if product.shuffle:
        return _shuffled_weight(builder, product)
    if product.geometry:
        return folded_weight(builder, product) if product.doubled else product.weight
    matrix = builder.matrix(product.weight)
    matrix = matrix if product.options.transposed else builder.permute(matrix, (1, 0))
    return builder.call(aten.unsqueeze.default, matrix, 2) if product.is_fed else matrix


def _shuffled_weight(builder: Builder, product: Product) -> Node:
    """From ((c, i, j), inputs, height, width) to a transposed convolution's (inputs, (j, c), height, i, width)."""
    (outputs, *rest), factor = shape_of(product.weight), product.shuffle
    flipped = builder.call(aten.flip.default, product.weight, [2, 3])
    split = builder.reshape(flipped, (outputs // factor**2, factor, factor, *rest))
    return builder.reshape(builder.permute(split, (3, 2, 0, 4, 1, 5)), product.weight_shape)


def _correction(builder: Builder, product: Product, folded: Node) -> Node:
    factors = _input(builder, product), correction_weight(builder, product, folded)
    unfused: tuple[Any, ...] = None, None, [], None, None, False
    return builder.items(builder.call(FORWARD.conv, *factors, *unfused, *product.correction.options))[0]


def _operand(builder: Builder, product: Product, operand: Operand) -> Node:
    node = operand.node
    if operand.role == "scalar":
        return node
    if operand.role in ("scale", "shift"):
        node = scale_and_shift(builder, node)[operand.role == "shift"]
    elif operand.role != "tensor":
        half = shape_of(node)[0] // 2
        start = half * (operand.role == "second half")
        node = builder.call(aten.slice.Tensor, node, 0, start, start + half)
    axes = product.op_axes(operand.shape_for(product))
    return builder.relabel(node, operand.axes, axes, shape_from(axes))


def _erase_if_unread(builder: Builder, node: Node) -> None:
    """Erases an unread node, and the multi-result op behind it once none of its results is read."""
    if node.users or is_erased(node):
        return
    source = first_input(node)
    builder.graph.erase_node(node)
    if isinstance(example(source), tuple | list) and not any(item.users for item in source.users):
        for each in (*source.users, source):
            builder.graph.erase_node(each)
