"""`convert`: moves an eager model's convolution and linear layers to these kernels, in place.

No module is replaced and no class changes. Each layer's own `forward` still runs, with torch's convolution or linear
call inside it redirected, so hooks, `padding_mode`, parametrizations and subclasses work as before.
"""

from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import UnsupportedProblem
from ..moved import former_names
from ..ops import functions
from ..problems import Problem
from ..problems.tensor_type import dense_strides
from ..runtime.cache import plan_key, recall, remember
from ..tuning.on_demand import can_time
from .layers import FUNCTION_NAMES, NOT_PLAIN, TorchCall, are_plain, objection, settings
from .report import Fate, Report, announce

Model = TypeVar("Model", bound=nn.Module)

LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def convert(
    model: Model, *, strict: bool = False, report: Report | None = None, channels_last: bool = True, tune: bool = False
) -> Model:
    """Makes the model's convolution and linear layers run on these kernels, and returns it. `revert` undoes this.

    A call that cannot run, or that tuning measured as slower, stays on torch, or with `strict` raises.
    Convolution weights are stored channels-last, which makes the results so, unless `channels_last` is false.
    With `tune`, a layer's first call at each shape checks and times its plans beside torch, and stores the outcome.
    """
    revert(model)
    shared = _shared_storages(model)
    for name, module in model.named_modules():
        if isinstance(module, LAYERS):
            module.forward = forward = _ConvertedForward(module, name or type(module).__name__, report, strict)  # type: ignore[method-assign]
            forward.tune = tune
            weight = module._parameters.get("weight")
            if channels_last and weight is not None and _can_restride(weight, shared):
                forward.strides = _restride(weight, dense_strides(weight.shape, channels_last=True))
            if report is not None:
                report.expect(forward.name)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model. Weights keep their values and get their strides back."""
    for module in model.modules():
        forward = vars(module).get("forward")
        if isinstance(forward, _ConvertedForward):
            del module.forward
            if forward.previous is not None:
                module.forward = forward.previous
            weight = module._parameters.get("weight")
            if forward.strides and weight is not None and forward.strides[0] == weight.shape:
                _restride(weight, forward.strides[1])
    return model


def _shared_storages(model: nn.Module) -> set[int]:
    """Those behind several distinct tensors. One parameter in two modules is a single tensor, and stays tied anyway."""
    tensors = [tensor for tensor in chain(model.parameters(), model.buffers()) if are_plain(tensor)]
    counts = Counter(tensor.untyped_storage()._cdata for tensor in tensors)
    return {storage for storage, count in counts.items() if count > 1}


def _can_restride(weight: Tensor, shared: set[int]) -> bool:
    if not are_plain(weight) or weight.ndim < 3 or weight.untyped_storage()._cdata in shared:
        return False
    return weight.is_contiguous()


def _restride(weight: Tensor, strides: tuple[int, ...]) -> tuple[torch.Size, tuple[int, ...]] | None:
    """Keeps the parameter's identity, and so its ties and optimizer. Returns its former layout, if that differed."""
    former = weight.stride()
    if former == strides:
        return None
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        weight.data = weight.new_empty_strided(weight.shape, strides).copy_(weight)
        if weight.grad is not None:  # fused optimizers need the two to match
            weight.grad = torch.empty_like(weight, dtype=weight.grad.dtype).copy_(weight.grad)
    return weight.shape, former


class _ConvertedForward:
    """An object, not a closure, so that a converted model can be copied and pickled."""

    tune = False  # on the class, for models that were pickled without it

    def __init__(self, module: nn.Module, name: str, report: Report | None, strict: bool) -> None:
        self.module, self.name, self.report, self.strict = module, name, report, strict
        self.previous: Callable[..., Any] | None = vars(module).get("forward")
        self.strides: tuple[torch.Size, tuple[int, ...]] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # a compiler sees the plain layer, and decides for itself
            return self._original(args, kwargs)
        with _Redirect(self):
            return self._original(args, kwargs)

    def _original(self, args: Any, kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)


class _Redirect(TorchFunctionMode):
    def __init__(self, layer: _ConvertedForward) -> None:
        self._layer = layer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in FUNCTION_NAMES:
            call, layer = TorchCall.of(function, args, kwargs), self._layer
            problem, reason = _verdict(call, layer.tune and can_time(call.input.device))
            announce(Fate(layer.name, problem, reason), layer.report, layer.strict)
            if reason is None:
                function = getattr(functions, call.name)
        return function(*args, **kwargs)


def _verdict(call: TorchCall, tune: bool) -> tuple[Problem | None, str | None]:
    """The call's problem, and why it should stay on torch. Kept with the bound plans, which tuning clears."""
    if not are_plain(*call.tensors):
        return None, NOT_PLAIN
    key = plan_key((call.name, repr(call.geometry), settings(call.input), tune), call.tensors)
    verdict = recall(key)
    if verdict is None:
        try:
            problem = call.eager_problem()
            verdict = problem, objection(problem, call.input.device, tune)
        except UnsupportedProblem as error:
            verdict = None, str(error)
        remember(key, verdict)
    return verdict


torch.serialization.add_safe_globals(list(former_names()))
