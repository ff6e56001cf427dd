"""From what a caller passes as `epilogue` to the text that the ops take, also while Dynamo traces the caller.

Dynamo cannot trace `trace_epilogue`. It can run the user's function on the plain objects here, and so guards every
constant that the function reads. The recorded steps are then replayed outside Dynamo's sight. A number that Dynamo has
made symbolic, or a 0-dim tensor on the host, becomes one of the epilogue's scalars.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.variables.torch import get_overridable_functions
from torch.fx import Proxy
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from ...epilogue import ACCUMULATOR, Epilogue, Expr, operand, scalar_count
from ...epilogue.text import encode_epilogue
from ...errors import UnsupportedProblem
from ..arguments import applied_epilogue
from .numbers import host_scalars, keeps_changing, with_scalars
from .tape import Symbolic, trace_epilogue

EpilogueArgument = Callable[..., Any] | Epilogue | str

_BINARY = ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor")
_OPERATORS = (
    *(f"__{form}{name}__" for name in _BINARY for form in ("", "r", "i")),
    *(f"__{name}__" for name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne")),
)


def epilogue_arguments(epilogue: EpilogueArgument | None, operand_count: int) -> tuple[str | None, Sequence[Tensor]]:
    """The text, and the scalars that must follow the operands."""
    if epilogue is None or isinstance(epilogue, str):
        return epilogue, ()
    if not callable(epilogue):
        if not isinstance(epilogue, tuple) or not all(isinstance(expr, Expr) for expr in epilogue):
            raise TypeError(f"epilogue must be a function, not {epilogue!r}")
        return encode_epilogue(epilogue), ()
    if not torch.compiler.is_dynamo_compiling():
        return _traced(epilogue, operand_count)
    _let_dynamo_dispatch_activations()
    steps: list[Any] = [None] * (1 + operand_count)
    scalars: list[Tensor] = []
    returned = epilogue(*[_Recorded(steps, scalars, position) for position in range(len(steps))])
    results = returned if isinstance(returned, (tuple, list)) else (returned,)
    frozen = tuple([_frozen(each, None) for each in results])
    text, count = _replayed(operand_count, tuple(steps[1 + operand_count :]), frozen)
    return text, scalars[:count]


@torch.compiler.disable  # also reached after a graph break
def _traced(function: Callable[..., Any], operand_count: int) -> tuple[str, Sequence[Tensor]]:
    epilogue = trace_epilogue(function, operand_count)
    if torch.compiler.is_compiling() or not keeps_changing(function, epilogue):  # an exported program's are fixed
        return encode_epilogue(epilogue), ()
    general, values = with_scalars(epilogue)
    return encode_epilogue(general), host_scalars(values)


@torch.compiler.assume_constant_result
def with_addends(activation: str | None, epilogue: str | None, operand_count: int, addend_count: int) -> str:
    """The activation or epilogue, applied after adding that many further operands to the product."""
    total = sum((operand(operand_count + position) for position in range(addend_count)), ACCUMULATOR)
    results = applied_epilogue(activation, epilogue)
    return encode_epilogue(tuple(expr.substitute({ACCUMULATOR: total}) for expr in results))


@torch.compiler.assume_constant_result
def _let_dynamo_dispatch_activations() -> None:
    """Run eagerly, these take any object with `__torch_function__`, but Dynamo's list of such functions lacks them."""
    in_place = (F.relu_, F.leaky_relu_, F.hardtanh_, F.elu_, torch.relu_, torch.clamp_, torch.sigmoid_)
    get_overridable_functions().update((F.hardswish, F.hardsigmoid, F.sigmoid, F.tanh, *in_place))


class _Recorded:
    """Stands for a tensor. A step is (a function or a method's name, args, kwargs), with each argument `_frozen`."""

    dtype = torch.float32

    def __init__(self, steps: list[Any], scalars: list[Tensor], position: int) -> None:
        self.steps = steps
        self.scalars = scalars
        self.position = position

    def record(self, target: Any, args: Any, kwargs: Any) -> "_Recorded":
        scalars = None if target is F.dropout else self.scalars  # its rate decides whether it can be traced
        keywords = tuple([(key, _frozen(value, scalars)) for key, value in kwargs.items()])
        self.steps.append((target, tuple([_frozen(arg, scalars) for arg in args]), keywords))
        return _Recorded(self.steps, self.scalars, len(self.steps) - 1)

    @classmethod
    def __torch_function__(cls, target: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_Recorded":
        kwargs = kwargs or {}
        for arg in (*args, *kwargs.values()):
            if isinstance(arg, _Recorded):
                return arg.record(target, args, kwargs)
        raise UnsupportedProblem("an epilogue cannot hold an operation on a list of tensors")

    def __getattr__(self, name: str) -> Callable[..., "_Recorded"]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self.record(name, (self, *args), kwargs)

    def __bool__(self) -> bool:
        raise UnsupportedProblem("an epilogue cannot hold a branch on data (bool() of a tensor); use torch.where")


def _operator(name: str) -> Callable[..., _Recorded]:
    return lambda self, *args: self.record(name, (self, *args), {})


for _name in _OPERATORS:
    setattr(_Recorded, _name, _operator(_name))


def _frozen(value: Any, scalars: list[Tensor] | None) -> Any:
    """A constant to Dynamo: ("tensor", position), ("scalar", position) or the value itself."""
    if isinstance(value, _Recorded):
        return "tensor", value.position
    if isinstance(value, Tensor):
        if scalars is None or value.ndim or not value.is_cpu or value.requires_grad:
            raise UnsupportedProblem("the epilogue uses a captured tensor; pass it in `operands`")
    elif not isinstance(value, (int, float)):
        return list(value) if isinstance(value, tuple) else value
    elif scalars is None or isinstance(value, bool) or has_static_value(value):
        return guard_scalar(value)
    scalars.append(torch.ones((), dtype=torch.float64, device="cpu") * value)  # torch.tensor would specialise it
    return "scalar", len(scalars) - 1


@torch.compiler.assume_constant_result
def _replayed(operand_count: int, steps: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[str, int]:
    """The text, and how many scalars it takes."""

    def replay(*arguments: Any) -> tuple[Any, ...]:
        values = list(arguments)

        def thawed(item: Any) -> Any:
            if not isinstance(item, tuple):
                return item
            return values[item[1]] if item[0] == "tensor" else Symbolic(item[1])

        for target, args, kwargs in steps:
            positional, keywords = [thawed(arg) for arg in args], {key: thawed(value) for key, value in kwargs}
            if isinstance(target, str):
                values.append(operator.methodcaller(target, *positional[1:], **keywords)(positional[0]))
                continue
            if torch.overrides.is_tensor_method_or_property(target) and isinstance(positional[0], float):
                # A method of a scalar tensor, of which only the number is left.
                proxy = next(arg for arg in (*positional, *keywords.values()) if isinstance(arg, Proxy))
                values.append(proxy.__torch_function__(target, (), tuple(positional), keywords))
                continue
            values.append(target(*positional, **keywords))
        return tuple(map(thawed, results))

    epilogue = trace_epilogue(replay, operand_count)
    return encode_epilogue(epilogue), scalar_count(epilogue)
