"""Lays tensors out after fusion: channels-last around our convolutions, and as before where they are pinned."""

import operator
from collections import Counter
from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ....errors import UnsupportedProblem
from ....layouts.linear import VECTOR_BYTES
from ....ops.library import FED, FORWARD, INPUT_GRADIENT
from ....torch_private import is_erased, tree_leaves
from ..graph.builder import Builder
from ..graph.nodes import (
    arguments,
    example,
    extents,
    first_input,
    hints,
    is_contiguous,
    is_graph_input,
    is_ours,
    operation,
)
from ..graph.pins import PINNED, PRODUCTS, ignores_strides, may_notice_strides
from ..graph.views import base_of, inverse, is_reshape, is_view

aten = torch.ops.aten

CONVOLUTION_WEIGHTS = {FORWARD.conv: 1, FED: 4, INPUT_GRADIENT.conv: 1}  # the ops that take one, and its position

_FORMATS = {(0, 2, 3, 1): torch.channels_last, (0, 2, 3, 4, 1): torch.channels_last_3d}


def channels_last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def weight_of(op: Node) -> Node:
    return op.args[CONVOLUTION_WEIGHTS[op.target]]  # type: ignore[return-value]


def weight_order(op: Node) -> list[int]:
    """The order of its weight's axes in memory that a convolution reads with no copy."""
    shape, groups = hints(example(weight_of(op)).shape), arguments(op)["groups"]
    if groups > 1 and shape[:2] == (groups, 1):  # a depthwise weight's channels are its first axis
        return [*range(2, len(shape)), 0, 1]
    return channels_last_order(len(shape))


def settle_layouts(builder: Builder) -> None:
    """Propagates the fused ops' layouts through the graph, and gives those ops their inputs in the layout they read."""
    changed: set[Node] = set()
    copies: dict[Any, Node] = {}
    read_in_place = Counter[Node]()  # how many of our ops read each tensor in the layout that it has
    for node in list(builder.graph.nodes):
        new, pinned = node in builder.added, node.meta.pop(PINNED, False)
        if not (new or (changed.intersection(node.all_input_nodes) and (ignores_strides(node) or is_view(node)))):
            continue
        if new and node.target in PRODUCTS:
            _arrange_inputs(builder, node, copies, read_in_place)
        elif operation(node) == "cat" and any(map(_is_convolved, node.all_input_nodes)):
            _arrange_parts(builder, node)
        elif operation(node) in ("view", "_unsafe_view") and is_reshape(node):
            node.target = aten.reshape.default
        former, value = example(node), builder.evaluate(node)
        if new and not builder.inductor and operation(node) == "alias" and is_ours(base_of(node)):
            value = _with_former_strides(builder, node, value, former)
        if new or is_view(node) or _strides(value) != _strides(former):
            node.meta["val"] = value
            changed.add(node)
        if pinned and isinstance(value, Tensor) and _strides(value) != _strides(former):
            changed.add(_restore(builder, node, former))
    for node, count in read_in_place.items():
        if count > 1 and not is_graph_input(node):  # Inductor would compute and write a cheap tensor once for each op
            node.meta["inductor_realize_to_strides"] = True
    for node in builder.added:
        if operation(node) == "alias" and not is_erased(node):  # it only held the strides of the node that it replaced
            node.replace_all_uses_with(first_input(node))
            builder.graph.erase_node(node)


def _with_former_strides(builder: Builder, alias: Node, value: Tensor, former: Tensor) -> Tensor:
    """Restores the strides of axes of extent 1. They address nothing, but torch picks result layouts by them."""
    shape, strides = extents(former.shape), extents(former.stride())
    differs_only_there = _strides(value) == _strides(former) and extents(value.stride()) != strides
    if not (differs_only_there and all(map(builder.dynamic_sizes.can_compute, (*shape, *strides)))):
        return value
    with builder.before(alias):
        alias.target = aten.as_strided.default
        alias.args = alias.args[0], builder.sizes(shape), builder.sizes(strides)
    return builder.evaluate(alias)


def _restore(builder: Builder, node: Node, former: Tensor) -> Node:
    """Gives a copy with the former strides to the readers that may notice."""
    observers = list(filter(may_notice_strides, node.users))
    steps = [(step.node.hint if isinstance(step, torch.SymInt) else step) for step in former.stride()]
    order = sorted(range(former.ndim), key=lambda axis: -inf if steps[axis] is None else -steps[axis])
    with builder.before(node.next, origin=node):
        restored = arranged(builder, node, order, copy=True)
    for user in observers:
        user.replace_input_with(node, restored)
    return restored


def _arrange_inputs(builder: Builder, op: Node, copies: dict[Any, Node], read_in_place: Counter[Node]) -> None:
    """Gives an op its inputs in the layout that it reads.

    Inductor is told the strides, and has producers write them.
    """
    convolution = "conv" in op.target.name()  # type: ignore[union-attr]
    rank = example(arguments(op)["input"] if op.target is FED else op.args[0]).ndim

    def order_of(node: Node) -> list[int]:
        if op.target in CONVOLUTION_WEIGHTS and node is weight_of(op):
            return weight_order(op)
        is_image = convolution and example(node).ndim == rank and not _is_read_contiguous(op, node)
        return channels_last_order(rank) if is_image else [*range(example(node).ndim)]

    def prepared(node: Node) -> Node:
        value = example(node)
        if not isinstance(value, Tensor) or is_in_order(value, order_of(node)):
            return node
        if (key := (node, *order_of(node))) not in copies:
            is_shared = sum(user.target in PRODUCTS for user in node.users) > 1
            if builder.inductor and not is_shared and not is_graph_input(base_of(node)):
                return node
            copies[key] = arranged(builder, node, order_of(node))
        return copies[key]

    def wanted(node: Node) -> Any:
        value = example(node)
        if not isinstance(value, Tensor) or is_in_order(value, order_of(node)):
            return value
        with builder.faking():
            return torch.empty_permuted(value.shape, order_of(node), dtype=value.dtype, device=value.device)

    with builder.before(op):
        op.args = map_arg(op.args, prepared)
    if builder.inductor:
        op.meta["eager_input_vals"] = map_arg(op.args, wanted), {}
        for node in op.all_input_nodes:
            node.meta["dislike_padding"] = True  # the op takes exact strides, so padded ones would cost a copy
            if isinstance(example(node), Tensor) and is_in_order(example(node), order_of(node)):
                read_in_place[base_of(node)] += 1


def _is_read_contiguous(op: Node, image: Node) -> bool:
    """With a contiguous result, a 1x1 layer reads all its images so. Any other layer reads its operands as they lie.

    Channels that are not whole vectors are read as they lie too: a stem loads either layout, and any other plan copies.
    """
    given, value = arguments(op), example(image)
    is_factor = any(image is given.get(name) for name in ("input", "gradient"))
    if is_factor and is_contiguous(value) and hints(value.shape)[1] * value.itemsize % VECTOR_BYTES:
        return True
    if op.target not in (FORWARD.conv, FED) or given["channels_last"]:
        return False
    is_operand = image is not given["input"] and image in given["operands"]
    return max(hints(example(weight_of(op)).shape[2:])) == 1 or (is_operand and is_contiguous(example(image)))


def _arrange_parts(builder: Builder, cat: Node) -> None:
    """Makes every part channels-last, since a concatenation is channels-last only if all its parts are."""
    rank = example(cat).ndim
    if builder.inductor and all(example(part).ndim == rank for part in cat.all_input_nodes):
        with builder.before(cat):
            cat.args = map_arg(cat.args, lambda part: arranged(builder, part, channels_last_order(rank)))


def _is_convolved(node: Node) -> bool:
    base = base_of(node) if operation(node) == "alias" else node
    return base.target is operator.getitem and first_input(base).target in (FORWARD.conv, FED)


def arranged(builder: Builder, node: Node, order: Sequence[int], copy: bool = False) -> Node:
    """The tensor with its axes in memory in `order`, outermost first."""
    if not copy and is_in_order(example(node), order):
        return node
    layout = torch.contiguous_format if list(order) == sorted(order) else _FORMATS.get(tuple(order))
    if layout is not None:  # Inductor writes a named format directly, but may copy once more after a permutation
        return builder.call(aten.clone.default, node, memory_format=layout)
    dense = builder.call(aten.clone.default, builder.permute(node, order), memory_format=torch.contiguous_format)
    return builder.permute(dense, inverse(list(order)))


def is_in_order(tensor: Tensor, order: Sequence[int]) -> bool:
    """Whether the tensor is dense in that axis order, allowing a gap after each run of its innermost axis."""
    try:
        shape, strides = hints(tensor.shape), hints(tensor.stride())
    except UnsupportedProblem:
        return False
    step = 1
    for depth, axis in enumerate(axis for axis in reversed(order) if shape[axis] != 1):
        if strides[axis] != step and not (depth == 1 and strides[axis] > step):
            return False
        step = strides[axis] * shape[axis]
    return True


def _strides(value: Any) -> list[Any]:
    tensors = [each for each in tree_leaves(value) if isinstance(each, Tensor)]
    return [step for each in tensors for size, step in zip(extents(each.shape), extents(each.stride())) if size != 1]
