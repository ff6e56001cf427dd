"""`convert`: moves an eager model's convolution and linear layers to these kernels, in place.

No module is replaced and no class changes. Each layer's own `forward` still runs, with torch's convolution or linear
call inside it redirected, so hooks, `padding_mode`, parametrizations and subclasses work as before.
"""

import warnings
import weakref
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ..moved import former_names
from . import weights
from .deferral import Scope
from .layers import are_plain
from .overrides import Overrides, blank_module
from .redirection import Redirection
from .report import Report

Model = TypeVar("Model", bound=nn.Module)

LAYERS = (nn.Linear, *weights.CONVOLUTIONS)


def convert(
    model: Model, *, strict: bool = False, report: Report | None = None, channels_last: bool = True, tune: bool = False
) -> Model:
    """Makes the model's convolution and linear layers run on these kernels, and returns it. `revert` undoes this.

    A call that cannot run, or that tuning measured as slower, stays on torch, or with `strict` raises.
    With `channels_last`, 2D and 3D results are channels-last, and layers in eval mode store their weights so.
    With `tune`, a layer's first call at each shape checks and times its plans beside torch, and stores the outcome.
    """
    revert(model)
    ordinary = weights.ordinary_weights(model) if channels_last else {}
    # A tied weight is laid out once, so its strides are noted first.
    strides = {
        layer: weight.stride() for layer, weight in weights.weights_to_lay_out(model).items() if layer in ordinary
    }
    for name, module in model.named_modules():
        if isinstance(module, LAYERS):
            layer = ConvertedLayer(name or type(module).__name__, report, strict, tune, module in ordinary)
            layer.attach(module)
            if module in strides:
                layer.lay_out(strides[module])
            if report is not None:
                report.expect(layer.name)
        elif channels_last and sum(isinstance(part, nn.Conv1d | nn.ConvTranspose1d) for part in module.modules()) > 1:
            Scope().attach(module)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model. Weights keep their values and get their strides back."""
    for module in model.modules():
        if overrides := Overrides.of(module):
            overrides.remove()
    return model


class ConvertedLayer(Overrides):
    METHODS = (("forward", "forward"), ("train", "train"), ("_save_to_state_dict", "save"))

    # Defaults for the models that were pickled without these.
    tune = False
    channels_last = False  # whether 2D and 3D results are, whatever the weight's layout
    strides: tuple[torch.Size, tuple[int, ...]] | None = None  # the weight's shape and own strides, while laid out

    def __init__(self, name: str, report: Report | None, strict: bool, tune: bool, channels_last: bool) -> None:
        self.name, self.report, self.strict, self.tune, self.channels_last = name, report, strict, tune, channels_last

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.active:
            return self.original("forward", *args, **kwargs)
        if torch.compiler.is_compiling():  # a compiler sees the plain layer, and decides for itself
            _warn_if_exporting()
            return self.original("forward", *args, **kwargs)
        self._loans.collect()
        with Redirection(self.name, self.report, self.strict, self.tune, self.channels_last):
            return self.original("forward", *args, **kwargs)

    __call__ = forward  # in a model that 0.1 pickled, this object is itself the layer's `forward`

    def train(self, mode: bool = True) -> Any:
        if mode:
            self.give_back()
        return self.original("train", mode)

    def save(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self.original("_save_to_state_dict", state, prefix, keep_vars)
        if not keep_vars and self.strides and (weight := self._laid_out()) is not None:
            state[f"{prefix}weight"] = self._loans.lend(weight, self.strides[1])

    def lay_out(self, own_strides: tuple[int, ...]) -> None:
        module: Any = self.module
        self.strides = module.weight.shape, own_strides
        preferred = weights.preferred_strides(module.weight.shape, module.groups)
        if not weights.has_strides(module.weight, preferred):
            weights.restride(module.weight, preferred)

    def give_back(self) -> None:
        """Returns the weight to its own strides for good: each move would invalidate a captured CUDA graph."""
        if self.strides and (weight := self._laid_out()) is not None:
            self._loans.collect()
            weights.restride(weight, self.strides[1])
            _checked_optimizers.clear()
        self.strides = None

    def remove(self) -> None:
        self.give_back()
        self.report = None
        super().remove()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "previous" in state:  # pickled by 0.1
            previous = state.pop("previous")
            state["_shadowed"] = {} if previous is None else {"forward": previous}
        super().__setstate__(state)

    def _bind(self, module: nn.Module) -> None:
        super()._bind(module)
        self._loans = weights.Loans()
        if self.channels_last:
            _watch_optimizers()
            _convolutions.add(self)
            _checked_optimizers.clear()

    def _laid_out(self) -> Tensor | None:
        """The weight, unless it has its own strides or was replaced by something else."""
        weight = self.module._parameters.get("weight")
        if weight is None or self.strides is None or not are_plain(weight) or weight.shape != self.strides[0]:
            return None
        return None if weights.has_strides(weight, self.strides[1]) else weight


_convolutions: weakref.WeakSet[ConvertedLayer] = weakref.WeakSet()
_checked_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """A layer may be trained in eval mode, and optimizers view weights, or take their state to lie as they do."""
    if torch.compiler.is_compiling() or optimizer in _checked_optimizers:
        return
    trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for layer in list(_convolutions):
        weight = layer._attributes.get("_parameters", {}).get("weight")
        if id(weight) in trained:
            layer.give_back()
            weights.align_state(weight, optimizer.state.get(weight, {}))
    _checked_optimizers.add(optimizer)


def _warn_if_exporting() -> None:
    if torch.compiler.is_exporting():
        warnings.warn(
            "torch.export records a converted model's layers as torch's own; "
            "pass the program to cute_kernels.fuse to run it on these kernels",
            stacklevel=1,
        )


# As by `torch.compiler.assume_constant_result`, whose import takes seconds: Dynamo runs it and does not trace it.
_warn_if_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]

torch.serialization.add_safe_globals([*former_names(), blank_module, ConvertedLayer, Scope])
