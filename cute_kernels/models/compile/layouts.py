"""Memory layouts after fusion.

Convolutions run channels-last, whatever the model's own layout, and their results flow on in that layout. A tensor gets
its former strides back only if it is *pinned*: if it, or a view of it, is returned or read by an op that may notice.
"""

import operator
from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from ...errors import UnsupportedProblem
from ...ops.library import FED, FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT
from ..weights import preferred_strides
from .builder import Builder
from .nodes import arguments, example, extents, first_input, has_tag, hints, is_graph_input, operation
from .views import base_of, inverse, is_reshape, is_view

aten = torch.ops.aten

PRODUCTS = (*FORWARD, FED, *INPUT_GRADIENT, *WEIGHT_GRADIENT)
CONVOLUTION_WEIGHTS = {FORWARD.conv: 1, FED: 4, INPUT_GRADIENT.conv: 1}  # the ops that take one, and its position

_PINNED = "cute_kernels_pinned"
_FORMATS = {(0, 2, 3, 1): torch.channels_last, (0, 2, 3, 4, 1): torch.channels_last_3d}
# Besides the pointwise ops and reshapes, those that give the same values for any strides. Any other op pins its inputs.
_INDIFFERENT = (
    *("permute", "expand", "slice", "select", "split", "split_with_sizes", "unbind", "sym_size", "sym_numel"),
    *(
        "clone",
        "_to_copy",
        "convert_element_type",
        "copy_",
        "cat",
        "constant_pad_nd",
        "rev",
        "flip",
        "glu",
        "full_like",
    ),
    *("sum", "mean", "var", "var_mean", "amax", "amin", "_unsafe_index", "_unsafe_masked_index"),
    *("convolution", "convolution_backward", "mm", "addmm", "bmm", "_native_batch_norm_legit_no_training"),
    *("_prelu_kernel", "log_sigmoid_forward", "hardswish", "layer_norm"),
)
_INDIFFERENT_FAMILIES = ("pool", "upsample", "_foreach_")


def channels_last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def weight_of(op: Node) -> Node:
    return op.args[CONVOLUTION_WEIGHTS[op.target]]  # type: ignore[return-value]


def weight_order(op: Node) -> list[int]:
    """The order of its weight's axes in memory that a convolution reads with no copy."""
    shape = hints(example(weight_of(op)).shape)
    strides = preferred_strides(shape, arguments(op)["groups"])
    return sorted(range(len(shape)), key=lambda axis: -strides[axis])


def pin(graph: Graph, saved_strides_may_change: bool) -> None:
    """Marks the pinned tensors. Inductor tells a backward graph the static strides of what is saved for it."""
    output = graph.output_node()
    returned = tree_leaves(output.args)
    visible = output.meta.get("user_visible_output_idxs") if saved_strides_may_change else None
    observed = [
        node
        for position, node in enumerate(returned)
        if isinstance(node, Node) and (visible is None or position in visible or _is_dynamic(example(node)))
    ]
    for node in graph.nodes:
        if node is not output and not is_indifferent(node):
            observed += node.all_input_nodes
    for node in observed:
        base_of(node).meta[_PINNED] = True


def is_pinned(node: Node) -> bool:
    return base_of(node).meta.get(_PINNED, False)


def stand_in(old: Node, new: Node) -> None:
    """Gives `new` the readers of `old`. It shows the old strides until `settle`, which restores them if need be."""
    new.meta.update({"val": example(old), _PINNED: is_pinned(old)})
    old.replace_all_uses_with(new)


def settle(builder: Builder) -> None:
    """Works the fused ops' layouts through the graph, and gives those ops their inputs in the layout that they read."""
    changed: set[Node] = set()
    copies: dict[Any, Node] = {}
    for node in list(builder.graph.nodes):
        new, pinned = node in builder.added, node.meta.pop(_PINNED, False)
        if not (new or (changed.intersection(node.all_input_nodes) and (is_indifferent(node) or is_view(node)))):
            continue
        if new and node.target in PRODUCTS:
            _arrange_inputs(builder, node, copies)
        elif operation(node) == "cat" and any(map(is_convolved, node.all_input_nodes)):
            _arrange_parts(builder, node)
        elif operation(node) in ("view", "_unsafe_view") and is_reshape(node):
            node.target = aten.reshape.default
        former, value = example(node), builder.evaluate(node)
        if new or is_view(node) or _strides(value) != _strides(former):
            node.meta["val"] = value
            changed.add(node)
        if pinned and isinstance(value, Tensor) and _strides(value) != _strides(former):
            changed.add(_restore(builder, node, former))


def _restore(builder: Builder, node: Node, former: Tensor) -> Node:
    observers = [user for user in node.users if is_view(user) or not is_indifferent(user)]
    steps = [(step.node.hint if isinstance(step, torch.SymInt) else step) for step in former.stride()]
    order = sorted(range(former.ndim), key=lambda axis: -inf if steps[axis] is None else -steps[axis])
    with builder.before(node.next, origin=node):
        restored = arranged(builder, node, order, copy=True)
    for user in observers:
        user.replace_input_with(node, restored)
    return restored


def _arrange_inputs(builder: Builder, op: Node, copies: dict[Any, Node]) -> None:
    """Inductor needs no copy in the graph: told the strides, it has the producer write them."""
    convolution = "conv" in op.target.name()  # type: ignore[union-attr]
    rank = example(arguments(op)["input"] if op.target is FED else op.args[0]).ndim

    def order_of(node: Node) -> list[int]:
        if op.target in CONVOLUTION_WEIGHTS and node is weight_of(op):
            return weight_order(op)
        return channels_last_order(rank) if convolution and example(node).ndim == rank else [*range(example(node).ndim)]

    def prepared(node: Node) -> Node:
        value = example(node)
        if not isinstance(value, Tensor) or is_in_order(value, order_of(node)):
            return node
        if builder.inductor and not is_graph_input(base_of(node)):
            return node
        if (key := (node, *order_of(node))) not in copies:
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


def _arrange_parts(builder: Builder, cat: Node) -> None:
    """A concatenation is channels-last only if all its parts are."""
    rank = example(cat).ndim
    if builder.inductor and all(example(part).ndim == rank for part in cat.all_input_nodes):
        with builder.before(cat):
            cat.args = map_arg(cat.args, lambda part: arranged(builder, part, channels_last_order(rank)))


def is_convolved(node: Node) -> bool:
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
    """Whether it is dense in that order, but for a gap after each run of its innermost axis."""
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


def is_indifferent(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_indifferent(first_input(node))
    if node.meta.get("unbacked_bindings"):  # evaluating it again would give its sizes new names
        return False
    name = operation(node)
    named = name in _INDIFFERENT or any(family in name for family in _INDIFFERENT_FAMILIES)
    return named or is_reshape(node) or has_tag(node, torch.Tag.pointwise) or node.target in PRODUCTS


def _is_dynamic(value: Any) -> bool:
    return isinstance(value, Tensor) and not all(isinstance(size, int) for size in (*value.shape, *value.stride()))


def _strides(value: Any) -> list[Any]:
    tensors = [each for each in tree_leaves(value) if isinstance(each, Tensor)]
    return [step for each in tensors for size, step in zip(extents(each.shape), extents(each.stride())) if size != 1]
