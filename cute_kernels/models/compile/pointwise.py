"""ATen's pointwise nodes as epilogue expressions, by the table that `epilogue=` uses."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from ...ops.tracing.torch_operations import FLOATS, Value, is_pointwise, lower
from .decompositions import ACTIVATIONS, BATCH_NORM
from .nodes import arguments, example, first_input, has_tag, is_cast, operation, require

_RENAMED = {"_prelu_kernel": "leaky_relu", "log_sigmoid_forward": "logsigmoid", "special_ndtr": "ndtr"}
_PARAMETERS = {"self": "input", "weight": "negative_slope"}
_FILLS = {"full": "fill_value", "full_like": "fill_value", "scalar_tensor": "s"}


def call_behind(node: Node) -> Node:
    """The node itself, or the op of several results from which it takes the first."""
    return first_input(node) if node.target is operator.getitem and node.args[1] == 0 else node


def is_batch_norm(node: Node) -> bool:
    return node.target is BATCH_NORM


def is_elementwise(node: Node) -> bool:
    """Whether an epilogue can hold a node of this kind."""
    value, call = example(node), call_behind(node)
    if not isinstance(value, torch.Tensor) or value.dtype not in (*FLOATS, torch.bool):
        return False
    if is_copy(call) or operation(call) in _RENAMED:
        return True
    return is_pointwise(operation(call)) and (has_tag(call, torch.Tag.pointwise) or operation(call) in ACTIVATIONS)


def function_name(node: Node) -> str:
    call = call_behind(node)
    return "batch_norm" if is_batch_norm(call) else operation(call).removesuffix("_kernel").strip("_")


def is_copy(node: Node) -> bool:
    return is_cast(node) or operation(node) == "clone"


def fill_value(node: Node) -> float | None:
    """The number that every element of a constant tensor holds."""
    number = arguments(node)[_FILLS[operation(node)]] if operation(node) in _FILLS else None
    if not isinstance(number, int | float):
        return None
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        return torch.full((), number, dtype=torch.float64, device="cpu").to(example(node).dtype).item()


def lowered(node: Node, read: Callable[[Node], Any]) -> Value:
    """`read` gives the Value or the number of an argument. Raises UnsupportedProblem if an epilogue cannot hold it."""
    require(is_elementwise(node))
    call, boolean = call_behind(node), example(node).dtype == torch.bool
    if is_copy(call):
        source = read(first_input(call))
        require(isinstance(source, Value))
        return Value(lower("ne", (source, 0), {}).expr if boolean and not source.boolean else source.expr, boolean)
    given = {_PARAMETERS.get(name, name): each for name, each in arguments(call).items()}
    given = {name: read(each) if isinstance(each, Node) else each for name, each in given.items()}
    require(any(isinstance(each, Value) for each in given.values()))
    return Value(lower(_RENAMED.get(operation(call), operation(call)), (), given).expr, boolean)
