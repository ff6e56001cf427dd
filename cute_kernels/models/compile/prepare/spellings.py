"""Small rewrites that remove needless dependencies between the nodes of a graph."""

import operator

import torch
from torch.fx import Node

from ....torch_private import tree_leaves
from ..graph.builder import Builder
from ..graph.nodes import (
    arguments,
    example,
    extents,
    first_input,
    is_graph_input,
    is_widening,
    operation,
    same_size,
    shape_of,
)
from ..graph.pointwise import is_elementwise

aten = torch.ops.aten


def read_sizes_from_inputs(builder: Builder) -> None:
    """Computes sizes from the graph's inputs, since asking an intermediate tensor would keep it in memory."""
    for node in list(builder.graph.nodes):
        if operation(node) in ("sym_size", "sym_numel") and not is_graph_input(first_input(node)):
            size = extents([example(node)])
            if not isinstance(size[0], int) and builder.dynamic_sizes.can_compute(size[0]):
                with builder.before(node):
                    node.replace_all_uses_with(*builder.sizes(size))
                builder.graph.erase_node(node)


def spell_as_reshapes(builder: Builder) -> None:
    """Turns `as_strided` into a reshape where it is one. A write to a view leaves it, tied to the traced strides."""
    for node in builder.graph.find_nodes(op="call_function", target=aten.as_strided.default):
        source = first_input(node)
        whole = same_size(shape_of(node), shape_of(source)) and not arguments(node).get("storage_offset")
        if whole and _is_row_major(node) and _is_row_major(source):
            node.target, node.args, node.kwargs = aten.reshape.default, node.args[:2], {}


def widen_in_each_reader(builder: Builder) -> None:
    """Gives each pointwise op and sum its own widening cast, or Inductor may store their shared input in float32."""
    for node in builder.graph.find_nodes(op="call_function", target=torch.ops.prims.convert_element_type.default):
        if is_widening(node) and len(node.users) > 1:
            for reader in [each for each in node.users if is_elementwise(each) or operation(each) == "sum"]:
                with builder.before(reader, origin=node):
                    reader.replace_input_with(node, builder.cast(first_input(node), example(node).dtype))


def rejoin_splits(builder: Builder) -> None:
    """A `cat` that has all the pieces of a split, in their order, takes the whole tensor in their place."""
    for cat in builder.graph.find_nodes(op="call_function", target=aten.cat.default):
        waiting, parts = list(arguments(cat)["tensors"]), []
        while waiting:
            count = _pieces_at_start(waiting, _axis_of(cat))
            parts.append(first_input(first_input(waiting[0])) if count else waiting[0])
            del waiting[: count or 1]
        cat.update_arg(0, parts)


def _pieces_at_start(parts: list[Node], axis: int) -> int:
    """How many of the first parts make up one whole split along the axis. Zero if they do not."""
    split = first_input(parts[0]) if parts[0].target is operator.getitem else parts[0]
    if operation(split) not in ("split", "split_with_sizes") or _axis_of(split) != axis:
        return 0
    pieces = [(split, position) for position in range(len(example(split)))]
    return len(pieces) if [part.args for part in parts[: len(pieces)]] == pieces else 0


def _axis_of(node: Node) -> int:
    ranks = (each.ndim for each in tree_leaves(example(node)))
    return arguments(node).get("dim", 0) % next(ranks, 1)


def _is_row_major(node: Node) -> bool:
    shape, strides = shape_of(node), extents(example(node).stride())
    dense = all(extent == 1 or same_size([strides[axis]], shape[axis + 1 :]) for axis, extent in enumerate(shape))
    return dense and extents([example(node).storage_offset()]) == (0,)
