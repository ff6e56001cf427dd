"""Puts off the layout copies around 1D convolutions until something could tell that they are missing.

Torch has no channels-last format in 1D, so a model may rely on contiguous results. Inside a call of the model, a result
stays channels-last as a `Deferred` tensor while only pointwise operations, padding, slicing and convolutions read it.
Any other use, and the end of the call, settles it: it becomes an ordinary contiguous tensor, in place.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..problems.tensor_type import dense_strides
from .layers import are_plain
from .overrides import Overrides, is_inside_compile, never_a_graph

# By name, so as to cover the function, the method, the operator and the in-place form of each.
_POINTWISE = {
    *("add", "sub", "rsub", "mul", "div", "rdiv", "neg", "pow", "square", "reciprocal", "abs", "clamp"),
    *("exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid"),
    *("relu", "leaky_relu", "prelu", "elu", "gelu", "silu", "mish", "softplus"),
}
_FACTS = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad")),
}


class Scope(Overrides):
    """On a module that holds several 1D convolutions. `forward` is left alone, since libraries read its signature."""

    METHODS = (("_call_impl", "call"),)

    @never_a_graph
    def call(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_inside_compile() or not self.active:
            return self.original("_call_impl", *args, **kwargs)
        call = ModelCall(self.module)
        try:
            _thread.calls.append(call)
            return self.original("_call_impl", *args, **kwargs)
        finally:
            _thread.calls.pop()
            for tensor in list(call.deferred.values()):
                settle(tensor)


class ModelCall:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.deferred: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    @cached_property
    def is_transparent(self) -> bool:
        """Whether every use of a tensor in the model passes through `__torch_function__`, as far as can be told."""
        modules = list(self.model.modules())
        if any(_is_opaque(module) or module._compiled_call_impl is not None for module in modules):
            return False
        homes = {kind.__module__ for leaf in set(map(type, modules)) for kind in leaf.__mro__}
        return not any(map(_holds_opaque_code, homes))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[ModelCall] = []


_thread = _Thread()


def deferring_call() -> ModelCall | None:
    """The outermost running call in which a result may be deferred."""
    if torch._C._is_tracing() or torch._C._len_torch_dispatch_stack() or is_inside_compile():
        return None
    return next((call for call in _thread.calls if call.is_transparent), None)


@cache
def _holds_opaque_code(home: str) -> bool:
    return _is_foreign(home) and any(map(_is_opaque, getattr(sys.modules.get(home), "__dict__", {}).values()))


def _is_opaque(value: Any) -> bool:
    """TorchScript, compiled code and native extensions read a tensor's memory without asking."""
    if type(value) is BuiltinFunctionType:
        return _is_foreign(value.__module__ or "builtins")
    if type(value) is ModuleType:
        return _is_foreign(value.__name__) and str(vars(value).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
    if issubclass(type(value), torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return True
    return callable(value) and not {"_torchdynamo_orig_callable", "dynamo_ctx"}.isdisjoint(
        getattr(value, "__dict__", ())
    )


def _is_foreign(module: str) -> bool:
    package = module.partition(".")[0]
    return package != "torch" and package not in sys.stdlib_module_names


@dataclass
class _Debt:
    """What settles a tensor and its views."""

    call: ModelCall
    on_copy: Callable[[int], None]  # takes the bytes that were copied
    views: list[tuple["weakref.ref[Tensor]", Callable[[Tensor], Tensor]]] = field(default_factory=list)


class Deferred(Tensor):
    """To all that can ask, a contiguous (batch, channels, length) tensor or a slice of one. It needs no gradient."""

    _debt: _Debt
    _whole: "Deferred"  # only a view has these two
    _take: Callable[[Tensor], Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function in _FACTS:
                return function(*args, **kwargs)
            result = _without_settling(function, args, kwargs)
        if result is not None:
            return result
        for tensor in _tensors_in((args, kwargs)):
            settle(tensor)
        return function(*args, **kwargs)


def defer(tensor: Tensor, call: ModelCall, on_copy: Callable[[int], None]) -> Tensor:
    """Takes a tensor that has no alias, and that would have been contiguous."""
    if tensor.ndim != 3 or tensor.stride() == dense_strides(tensor.shape):
        return tensor.contiguous()
    vars(tensor)["_debt"] = _Debt(call, on_copy)
    tensor.__class__ = Deferred
    call.deferred[id(tensor)] = tensor
    return tensor


def memory_of(tensor: Tensor) -> Tensor:
    """An ordinary alias, for a reader that takes any layout."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def settle(tensor: Tensor) -> None:
    if type(tensor) is not Deferred:
        return
    whole = vars(tensor).get("_whole", tensor)
    whole.__class__ = Tensor
    debt = vars(whole).pop("_debt")
    with torch.inference_mode(whole.is_inference()):
        whole.data = whole.clone(memory_format=torch.contiguous_format)
        for reference, take in debt.views:
            if (view := reference()) is not None:
                view.__class__ = Tensor
                del vars(view)["_whole"], vars(view)["_take"], vars(view)["_debt"]
                view.data = take(whole)
    debt.on_copy(whole.nbytes)


def _without_settling(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    name = getattr(function, "__name__", "").strip("_")
    if function is Tensor.__getitem__ and type(args[0]) is Deferred:
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        if all(item is ... or (isinstance(item, slice) and item.step is None) for item in index):
            fixed = tuple(item if item is ... else slice(*map(_bound, (item.start, item.stop))) for item in index)
            return _view(args[0], lambda tensor: tensor[fixed])
    elif name == "reshape" and args and type(args[0]) is Deferred:
        if function(torch.empty_like(args[0], device="meta"), *args[1:], **kwargs).shape == args[0].shape:
            return _view(args[0], lambda tensor: tensor[...])
    elif function is F.pad and len(args) > 1 and len(args[1]) == 2:  # the same pad of (batch, length, channels)
        padded = function(args[0].mT, (0, 0, *args[1]), *args[2:], **kwargs)
        return defer(padded.mT.detach(), args[0]._debt.call, args[0]._debt.on_copy)
    elif name in _POINTWISE and "out" not in kwargs:
        return _pointwise(function, args, kwargs)
    return None


def _pointwise(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Declines unless the result would have been contiguous, and needs no gradient."""
    tensors = list(_tensors_in((args, kwargs)))
    others = [tensor for tensor in tensors if type(tensor) is not Deferred]
    if not are_plain(*others) or not all(tensor.is_contiguous() for tensor in others):
        return None
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in others):
        return None
    result = function(*args, **kwargs)
    if not isinstance(result, Tensor) or any(result is tensor for tensor in tensors):
        return result
    debt = next(tensor._debt for tensor in tensors if type(tensor) is Deferred)
    return defer(result, debt.call, debt.on_copy)


def _view(source: Deferred, step: Callable[[Tensor], Tensor]) -> Tensor:
    whole, earlier = vars(source).get("_whole", source), vars(source).get("_take")
    take = step if earlier is None else lambda tensor: step(earlier(tensor))
    view = step(source)
    vars(view).update(_whole=whole, _take=take, _debt=source._debt)
    view.__class__ = Deferred
    source._debt.views.append((weakref.ref(view), take))
    return view


def _bound(value: Any) -> int | None:
    """A slice's bound may be a tensor, which could change before the view is taken again."""
    return None if value is None else value.__index__()


def _tensors_in(arguments: Any) -> Iterator[Tensor]:
    if isinstance(arguments, Tensor):
        yield arguments
    elif isinstance(arguments, tuple | list | dict):
        for item in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from _tensors_in(item)
