"""Turns a function of pointwise torch operations into the text that the ops take.

The function runs at every call, because only running it shows every number that it reads. It runs on `_Traced` objects,
which write a flat tape of steps. They are plain Python, so Dynamo can follow them too, and then guards what the
function reads. Lowering a tape to trees is cached, and happens outside Dynamo's sight.
"""

import inspect
import numbers
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from ...epilogue import ACCUMULATOR, Result, operand
from ...epilogue.text import encode_epilogue
from ...errors import UnsupportedProblem
from ...runtime.binding import dtype_name
from ...torch_private import start_dispatching_activations, stop_dispatching_activations
from .numbers import HostScalar, Numbers
from .torch_operations import Value, lower, meaning, name_of, result_type

_MAX_STEPS = 1000

# A step is (a function or a method's name, args, kwargs). Each argument is `_Tape.frozen`, so a tape can be a key.
_Step = tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]]


def trace_epilogue(
    function: Callable[..., Any], dtype: torch.dtype, operands: Sequence[Tensor], promote: bool = False
) -> tuple[str, list[Tensor]]:
    """The text of `function(y, *operands)`, and the host scalars that must follow the operands.

    `dtype` is that of `y`. With `promote`, each result has the type that torch would give it, and else that of `y`.
    Raises UnsupportedProblem, naming the operation, if the function is not pointwise.
    """
    if not torch.compiler.is_dynamo_compiling():
        return _trace_eagerly(function, dtype, operands, promote)
    try:  # Dynamo cannot resume inside this block, so after a graph break the whole call runs eagerly
        start_dispatching_activations()
        return _trace(function, dtype, operands, promote)
    finally:
        stop_dispatching_activations()


def _trace(
    function: Callable[..., Any], dtype: torch.dtype, operands: Sequence[Tensor], promote: bool
) -> tuple[str, list[Tensor]]:
    tape = _Tape(1 + len(operands))
    returned = function(*[_Traced(tape, position) for position in range(tape.arguments)])
    results = returned if isinstance(returned, (tuple, list)) else (returned,)
    if not 1 <= len(results) <= 2 or not all(isinstance(each, _Traced) for each in results):
        raise UnsupportedProblem("an epilogue must return one or two tensors computed from its arguments")
    types = tuple([(each.dtype, each.dim() > 0) for each in operands])
    positions = tuple([tape.frozen(each, "return")[1] for each in results])
    text, read = _lowered_once(dtype, types, promote, tuple(tape.steps), positions)
    return text, [tape.host_scalars[position].to(rounding) for position, rounding in read]


_trace_eagerly = torch.compiler.disable(_trace)  # it is also reached after a graph break


class _Tape:
    def __init__(self, arguments: int) -> None:
        self.arguments = arguments
        self.steps: list[_Step] = []
        self.host_scalars: list[Tensor] = []

    def record(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "_Traced":
        if len(self.steps) == _MAX_STEPS:
            raise UnsupportedProblem(f"an epilogue cannot hold more than {_MAX_STEPS} operations")
        positional = tuple([self.frozen(arg, target) for arg in args])
        self.steps.append((target, positional, tuple([(key, self.frozen(arg, target)) for key, arg in kwargs.items()])))
        return _Traced(self, self.arguments + len(self.steps) - 1)

    def frozen(self, value: Any, target: Any) -> tuple[str, Any]:
        """Encodes an argument as a hashable (kind, identity) pair, both of which are constants to Dynamo."""
        if isinstance(value, _Traced):
            if value.tape is not self:
                raise UnsupportedProblem(f"the epilogue gives {name_of(target)} a tensor kept from an earlier call")
            return "traced", value.position
        if isinstance(value, Tensor):
            if value.ndim or not value.is_cpu or value.requires_grad:
                raise UnsupportedProblem(
                    f"the epilogue gives {name_of(target)} a captured tensor; pass it in `operands`"
                )
            return "host tensor", self._host_scalar(value)
        if value is None or isinstance(value, (bool, str, torch.dtype)):
            return "option", value
        if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
            if not has_static_value(value):
                return "symbolic number", self._host_scalar(value)
            value = guard_scalar(value)
        elif not isinstance(value, numbers.Real):
            return "option", ...  # no operation takes such an argument, so the step is refused by name
        return "number", float(value).hex()  # as text, -0.0 differs from 0.0 and NaN equals itself

    def _host_scalar(self, value: Any) -> int:
        # `torch.tensor(value)` would make Dynamo compile a graph for each value.
        self.host_scalars.append(torch.ones((), dtype=torch.float64, device="cpu") * value)
        return len(self.host_scalars) - 1


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise UnsupportedProblem(f"an epilogue cannot hold {what}")

    return refuse


class _Traced:
    """What the function gets in place of a tensor. Positions count `y`, the operands, then the result of each step."""

    __array_ufunc__ = None  # so that numpy's numbers leave an operator to this class
    __bool__ = _refusal("a branch on data (bool() of a tensor); use torch.where")
    __float__ = __int__ = __index__ = _refusal("float(), int() or a math function of a tensor; use torch's function")
    __len__ = __iter__ = _refusal("len() of a tensor, or iteration over it")
    __setitem__ = _refusal("setitem, an assignment to part of a tensor; use torch.where")

    def __init__(self, tape: _Tape, position: int) -> None:
        self.tape, self.position = tape, position

    @property
    def dtype(self) -> "_Traced":
        """Returns the tensor itself. Only `to` takes a dtype, and it accepts a tensor of that dtype just as well."""
        return self

    @classmethod
    def __torch_function__(cls, target: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_Traced":
        kwargs = kwargs or {}
        for arg in (*args, *kwargs.values()):
            if isinstance(arg, _Traced):
                return arg.tape.record(target, args, kwargs)
        raise UnsupportedProblem(f"an epilogue cannot hold {name_of(target)}, which takes a list of tensors")

    def __getattr__(self, name: str) -> Callable[..., "_Traced"]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("shape", "ndim", "device", "data", "T", "mT"):
            raise UnsupportedProblem(f"an epilogue cannot read a tensor's {name}")
        return lambda *args, **kwargs: self.tape.record(name, (self, *args), kwargs)


def _define_operator(method: str, recorded: str, reflected: bool = False) -> None:
    def record(self: _Traced, *args: Any) -> _Traced:
        return self.tape.record(recorded, (*args, self) if reflected else (self, *args), {})

    setattr(_Traced, method, record)


for _name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne", "getitem"):
    _define_operator(f"__{_name}__", _name)
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    _define_operator(f"__{_name}__", _name)
    _define_operator(f"__r{_name}__", _name, reflected=True)
    _define_operator(f"__i{_name}__", f"{_name}_")


@torch.compiler.assume_constant_result
def _lowered_once(*tape: Any) -> tuple[str, tuple[tuple[int, torch.dtype], ...]]:
    return _lowered(*tape)


@lru_cache(maxsize=1024)
def _lowered(
    dtype: torch.dtype,
    operands: tuple[tuple[torch.dtype, bool], ...],
    promote: bool,
    steps: tuple[_Step, ...],
    results: tuple[int, ...],
) -> tuple[str, tuple[tuple[int, torch.dtype], ...]]:
    """Lowers a tape. Returns the epilogue's text, and the tape position and rounding type of each host scalar."""
    values = [Value(ACCUMULATOR), *(Value(operand(position), writable=False) for position in range(len(operands)))]
    # As in torch, a 0-dim tensor takes no part in type promotion.
    types: list[torch.dtype | None] = [dtype, *(own if has_dimensions else None for own, has_dimensions in operands)]
    passed = Numbers([own for own, _ in operands])

    def thawed(kind: str, item: Any) -> Any:
        if kind in ("host tensor", "symbolic number"):
            return HostScalar(item, is_tensor=kind == "host tensor")
        return values[item] if kind == "traced" else float.fromhex(item) if kind == "number" else item

    for target, frozen_args, frozen_kwargs in steps:
        if not isinstance(target, str) and torch.overrides.is_tensor_method_or_property(target):
            target = target.__name__  # of a 0-dim host tensor
        name, in_place = meaning(target)
        tensors = [item for kind, item in (*frozen_args, *dict(frozen_kwargs).values()) if kind == "traced"]
        args, kwargs = _with_defaults(
            target, [thawed(*each) for each in frozen_args], {k: thawed(*v) for k, v in frozen_kwargs}
        )
        values.append(lower(target, *passed.substitute(name, args, kwargs, values[tensors[0]], types[tensors[0]])))
        own = result_type(name, [*args, *kwargs.values()], [types[position] for position in tensors])
        types.append(None if values[-1].boolean else types[tensors[0]] if in_place else own)

    if any(values[position].boolean for position in results):
        raise UnsupportedProblem("an epilogue must return floating-point tensors; cast a comparison with .float()")
    trees, fixed, read = passed.renumbered([values[position].expr for position in results])
    dtypes = [(promote and types[position]) or dtype for position in results]
    return encode_epilogue(
        tuple(Result(tree, dtype_name(own)).shortest(dtype_name(dtype)) for tree, own in zip(trees, dtypes)), fixed
    ), read


def _with_defaults(target: Any, args: list[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Fills in default arguments. Functions such as `F.leaky_relu` pass them on in eager mode, but not under Dynamo."""
    if not inspect.isfunction(target):
        return args, kwargs
    bound = inspect.signature(target).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args, bound.kwargs
