"""What the nodes of a functional ATen graph say about themselves."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node

from ...errors import UnsupportedProblem
from ...ops.tracing.torch_operations import name_of
from ..layers import FUNCTION_NAMES

Extent = Any  # an int, or a sympy expression of the graph's dynamic sizes
Shape = tuple[Extent, ...]


def example(node: Any) -> Any:
    """The fake tensor or symbolic number that tracing found for a node. Any other argument stands for itself."""
    return node.meta.get("val") if isinstance(node, Node) else node


def extents(sizes: Iterable[Any]) -> Shape:
    """Sizes in a form that can be compared and hashed without adding a guard to the graph."""
    symbolic = (size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes)
    return tuple(int(size) if isinstance(size, int) or size.is_number else size for size in symbolic)


def shape_of(node: Node) -> Shape:
    return extents(example(node).shape)


def hints(sizes: Iterable[Any]) -> tuple[int, ...]:
    """The sizes of the call that is being compiled, read without fixing the graph to them."""
    known = tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes)
    if None in known:
        raise UnsupportedProblem("a size depends on data")
    return tuple(map(int, known))


def operation(node: Node) -> str:
    """The name of the node's op, without its namespace and overload; empty unless it is one of torch's own."""
    builtin = isinstance(node.target, OpOverload) and node.target.namespace in ("aten", "prims")
    return node.target.overloadpacket.__name__ if builtin else ""  # type: ignore[union-attr]


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return bool(operation(node)) and tag in node.target.tags  # type: ignore[union-attr]


def arguments(node: Node) -> dict[str, Any]:
    """By the names in the op's schema. Those left to their defaults are absent."""
    names = (parameter.name for parameter in node.target._schema.arguments)  # type: ignore[union-attr]
    return {**dict(zip(names, node.args)), **node.kwargs}


def first_input(node: Node) -> Node:
    return node.all_input_nodes[0]


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_graph_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def is_cast(node: Node) -> bool:
    if operation(node) == "_to_copy":
        return example(node).device == example(first_input(node)).device
    return operation(node) == "convert_element_type"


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
    """The path of the innermost module; and unless that is a layer, the name of the call in it."""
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


def require(condition: object, reason: str = "the chain ends here") -> None:
    if not condition:
        raise UnsupportedProblem(reason)
