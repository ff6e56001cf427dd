"""Queries on the nodes of a functional ATen graph."""

import operator
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch.fx import Node

from ....errors import UnsupportedProblem
from ....ops.tracing.torch_operations import name_of
from ....problems.tensor_type import dense_strides
from ....torch_private import OpOverload, parameter_names
from ...layers import FUNCTION_NAMES

Extent = Any  # an int, or a sympy expression of the graph's dynamic sizes
Shape = tuple[Extent, ...]


def example(node: Any) -> Any:
    """The fake tensor or symbolic number that tracing found for a node. A non-node is returned as it is."""
    return node.meta.get("val") if isinstance(node, Node) else node


def extents(sizes: Iterable[Any]) -> Shape:
    """Sizes in a form that can be compared and hashed without adding a guard to the graph."""
    symbolic = (_cancelled(size.node.expr) if isinstance(size, torch.SymInt) else size for size in sizes)
    return tuple(int(size) if isinstance(size, int) or size.is_number else size for size in symbolic)


@lru_cache(maxsize=4096)
def _cancelled(size: Extent) -> Extent:
    """Cancels exact divisions: torch may spell a view's -1 as (s * s) // s, and the same size elsewhere as s."""

    def exact(division: Extent) -> Extent:
        quotient, denominator = (division.args[0] / division.args[1]).cancel().as_numer_denom()
        return quotient if denominator == 1 else division

    return size.replace(lambda each: type(each).__name__ == "FloorDiv" and not each.args[1].is_number, exact)


def shape_of(node: Node) -> Shape:
    return extents(example(node).shape)


def same_size(first: Sequence[Extent], second: Sequence[Extent]) -> bool:
    """Whether two shapes hold as many elements, for all values of the dynamic sizes."""
    difference = prod(first) - prod(second)
    return (difference if isinstance(difference, int) else difference.expand()) == 0


def hints(sizes: Iterable[Any]) -> tuple[int, ...]:
    """The sizes of the call that is being compiled, read without fixing the graph to them."""
    known: tuple[Any, ...] = tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes)
    if None in known:
        raise UnsupportedProblem("a size depends on data")
    return tuple(map(int, known))


def is_contiguous(tensor: torch.Tensor) -> bool:
    """Unlike torch's own test, it adds no guard on a dynamic size."""
    try:
        shape, strides = hints(tensor.shape), hints(tensor.stride())
    except UnsupportedProblem:
        return False
    return all(size == 1 or own == dense for size, own, dense in zip(shape, strides, dense_strides(shape)))


def operation(node: Node) -> str:
    """The name of the node's op, without its namespace and overload; empty unless it is one of torch's own."""
    builtin = isinstance(node.target, OpOverload) and node.target.namespace in ("aten", "prims")
    return node.target.overloadpacket.__name__ if builtin else ""  # type: ignore[union-attr]


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return bool(operation(node)) and tag in node.target.tags  # type: ignore[union-attr]


def arguments(node: Node) -> dict[str, Any]:
    """The node's arguments, by their names in the op's schema. Those left at their defaults are absent."""
    return {**dict(zip(parameter_names(node.target), node.args)), **node.kwargs}


def first_input(node: Node) -> Node:
    return node.all_input_nodes[0]


def tensor_inputs(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if isinstance(example(each), torch.Tensor)]


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_graph_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def is_ours(node: Node) -> bool:
    """Whether it is one of our ops, or one of the results of one."""
    op = first_input(node) if node.target is operator.getitem else node
    return getattr(op.target, "namespace", None) == "cute_kernels"


def is_cast(node: Node) -> bool:
    if operation(node) == "_to_copy":
        return example(node).device == example(first_input(node)).device
    return operation(node) == "convert_element_type"


def is_copy(node: Node) -> bool:
    return is_cast(node) or operation(node) == "clone"


def is_widening(node: Node) -> bool:
    """Whether it copies floating-point values without changing any of them."""
    if not is_copy(node) or not example(first_input(node)).is_floating_point():
        return False
    before, after = example(first_input(node)).dtype, example(node).dtype
    return after in (before, torch.float32, torch.float64) and after.itemsize >= before.itemsize


def unwidened(node: Node) -> Node:
    while is_widening(node):
        node = first_input(node)
    return node


def reduced_axes(node: Node) -> set[int]:
    rank = example(first_input(node)).ndim
    return {axis % max(rank, 1) for axis in arguments(node).get("dim") or range(rank)}


def source_call(node: Node) -> tuple[str, Any]:
    """The unique name and the function of the call in the model's code that the node, or its gradient, comes from."""
    for key in ("fwd_source_fn_stack", "source_fn_stack"):
        if stack := node.meta.get(key):
            return stack[-1]
    if called := node.meta.get("torch_fn"):  # an exported program keeps only names
        name = called[1].rpartition(".")[2]
        return called[0], getattr(torch.nn.functional, name, name.strip("_"))
    return node.name, operation(node)


def is_layer(node: Node) -> bool:
    """Whether the model called a convolution or linear function here, and not some other matrix product."""
    return "convolution" in operation(node) or name_of(source_call(node)[1]).lower() in FUNCTION_NAMES.values()


def layer_name(node: Node) -> str:
    """A name for reports: the innermost module's path, plus the call's name unless that module is a layer."""
    stack = list((node.meta.get("fwd_nn_module_stack") or node.meta.get("nn_module_stack") or {}).values())
    path, kind = stack[-1] if stack else ("", object)
    words = re.findall(r"\w+", path)
    if "[" in path:  # Dynamo's, as in L['self']._modules['stages'][0].conv
        words = [word for word in words[2:] if word not in ("_modules", "getattr")]
    if isinstance(kind, str):
        own = kind.startswith(("torch.nn.modules.linear.", "torch.nn.modules.conv."))
    else:
        own = issubclass(kind, torch.nn.Linear | torch.nn.modules.conv._ConvNd)
    return ".".join(words if own and words else [*words, source_call(node)[0]])
