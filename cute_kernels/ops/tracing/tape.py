"""Turns a function of pointwise torch operations into an epilogue.

The function runs on torch.fx proxies at every call, because only running it shows every constant that it reads. A warm
call is still cheap: the proxies write a flat tape in place of a graph, and the tape is the key of the cached tree.
"""

import numbers
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import torch
from torch.fx.proxy import Proxy, TracerBase

from ...epilogue import ACCUMULATOR, Epilogue, operand, scalar
from ...errors import UnsupportedProblem
from .torch_operations import Value, lower, name_of

_MAX_STEPS = 1000


class _Slot(NamedTuple):
    """A traced tensor, by position: the accumulator, the operands, then the result of each step."""

    position: int


class _Number(NamedTuple):
    """A float as text, so that -0.0 differs from 0.0 and NaN equals itself."""

    hexadecimal: str


class Symbolic(float):
    """Stands for a scalar, whose position is its value. As a float, it passes the checks of torch's signatures."""


_Step = tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]]  # target, args, kwargs


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise UnsupportedProblem(f"an epilogue cannot hold {what}")

    return refuse


def _in_place(target: Callable[[Any, Any], Any]) -> Callable[..., Proxy]:
    return lambda self, other: self.tracer.create_proxy("call_function", target, (self, other), {})


class _Traced(Proxy):
    # A plain proxy reads `a += b` as `a = a + b`, which is wrong when another name holds `a`.
    __iadd__, __isub__, __imul__ = _in_place(operator.iadd), _in_place(operator.isub), _in_place(operator.imul)
    __itruediv__, __ipow__ = _in_place(operator.itruediv), _in_place(operator.ipow)
    __iand__, __ior__, __ixor__ = _in_place(operator.iand), _in_place(operator.ior), _in_place(operator.ixor)
    __float__ = __int__ = __index__ = _refusal("float(), int() or a math function of a tensor; use torch's function")
    __len__ = _refusal("len() of a tensor")
    __setitem__ = _refusal("setitem, an assignment to part of a tensor; use torch.where")

    @classmethod
    def __torch_function__(cls, target: Any, types: Any, args: Any = (), kwargs: Any = None) -> Proxy:
        kwargs = kwargs or {}
        target = target.__name__ if torch.overrides.is_tensor_method_or_property(target) else target
        for arg in (*args, *kwargs.values()):
            if isinstance(arg, Proxy):
                return arg.tracer.create_proxy("call_function", target, args, kwargs)
        raise UnsupportedProblem(f"an epilogue cannot hold {name_of(target)}, which takes a list of tensors")


class _Tape(TracerBase):
    to_bool = _refusal("a branch on data (bool() of a tensor); use torch.where")
    iter = _refusal("iteration over a tensor")

    def __init__(self, arguments: int) -> None:
        self.arguments = arguments
        self.steps: list[_Step] = []

    def traced(self, position: int) -> Proxy:
        return _Traced(_Slot(position), self)  # type: ignore[arg-type]

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Proxy:
        if len(self.steps) == _MAX_STEPS:
            raise UnsupportedProblem(f"an epilogue cannot hold more than {_MAX_STEPS} operations")
        if target is getattr and args[1] != "dtype":
            raise UnsupportedProblem(f"an epilogue cannot read a tensor's {args[1]}")
        frozen = tuple([self.freeze(arg, target) for arg in args])
        self.steps.append((target, frozen, tuple([(key, self.freeze(arg, target)) for key, arg in kwargs.items()])))
        return self.traced(self.arguments + len(self.steps) - 1)

    def freeze(self, value: Any, target: Any) -> Any:
        if isinstance(value, Proxy):
            if value.tracer is not self:
                raise UnsupportedProblem(f"the epilogue gives {name_of(target)} a tensor kept from an earlier call")
            return value.node
        if isinstance(value, float):
            return scalar(int(value)) if isinstance(value, Symbolic) else _Number(value.hex())
        if value is None or isinstance(value, int | str | torch.dtype):
            return value
        if isinstance(value, numbers.Real):
            return _Number(float(value).hex())
        if not isinstance(value, torch.Tensor):
            return type(value)  # no operation takes such an argument, so the step is refused by name
        if value.ndim or not value.is_cpu or value.requires_grad:
            raise UnsupportedProblem(f"the epilogue gives {name_of(target)} a captured tensor; pass it in `operands`")
        return _Number(float(value).hex())


def trace_epilogue(fn: Callable[..., Any], operand_count: int) -> Epilogue:
    """The trees of `fn(y, *operands)`. Raises UnsupportedProblem, naming the operation, if it is not pointwise."""
    tape = _Tape(1 + operand_count)
    returned = fn(*map(tape.traced, range(tape.arguments)))
    results = returned if isinstance(returned, tuple | list) else (returned,)
    if not 1 <= len(results) <= 2 or not all(isinstance(result, Proxy) for result in results):
        raise UnsupportedProblem("an epilogue must return one or two tensors computed from its arguments")
    slots = tuple([tape.freeze(result, "return") for result in results])
    return _trees(operand_count, tuple(tape.steps), slots)


@lru_cache(maxsize=1024)
def _trees(operand_count: int, steps: tuple[_Step, ...], results: tuple[_Slot, ...]) -> Epilogue:
    values = [Value(ACCUMULATOR), *(Value(operand(position), writable=False) for position in range(operand_count))]

    def thaw(item: Any) -> Any:
        if isinstance(item, _Slot):
            return values[item.position]
        return float.fromhex(item.hexadecimal) if isinstance(item, _Number) else item

    for target, args, kwargs in steps:
        if target is getattr:  # `.dtype`
            values.append(torch.bool if thaw(args[0]).boolean else torch.float32)  # type: ignore[arg-type]
        else:
            values.append(lower(target, [thaw(arg) for arg in args], {key: thaw(arg) for key, arg in kwargs}))
    outputs = [thaw(slot) for slot in results]
    if not all(isinstance(output, Value) and not output.boolean for output in outputs):
        raise UnsupportedProblem("an epilogue must return floating-point tensors; cast a comparison with .float()")
    return tuple(output.expr for output in outputs)
