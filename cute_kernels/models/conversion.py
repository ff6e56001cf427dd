"""`convert`: moves an eager model's convolution and linear layers to these kernels, in place.

It only redirects calls. No module, class or parameter changes: each layer's own `forward` still runs, and torch's
convolution or linear call inside it goes to the kernels. So hooks, parametrizations and subclasses work as before.
"""

from typing import TypeVar

import torch
from torch import Tensor, nn

from ..torch_private import replace_tensors
from .overrides import Overrides
from .pickles import FormerOverrides
from .redirection import Settings
from .report import Report

Model = TypeVar("Model", bound=nn.Module)

LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by a tensor's rank

ConvertedLayer = FormerOverrides  # models pickled in format 2 look for it here


def convert(
    model: Model, *, strict: bool = False, report: Report | None = None, channels_last: bool = False, tune: bool = False
) -> Model:
    """Makes the model's convolution and linear layers run on these kernels, and returns it. `revert` undoes this.

    A call that cannot run, or that tuning measured as slower, stays on torch, or with `strict` raises. An untuned
    call that is estimated to be clearly slower stays too, but with `strict` it runs.
    `channels_last` first does what `model.to(memory_format=torch.channels_last)` does, and the same in 3D.
    With `tune`, a layer's first call at each shape checks and times its plans beside torch, and stores the outcome.
    """
    revert(model)
    if channels_last:
        replace_tensors(model, _to_channels_last)  # `model.to` takes one format, and fails on the other rank
    for name, module in model.named_modules():
        if isinstance(module, LAYERS):
            settings = Settings(name or type(module).__name__, report, strict, tune)
            Overrides(settings).attach(module)
            if report is not None:
                report.expect(settings.name)
    return model


def revert(model: Model) -> Model:
    """Gives the model's layers back to torch, in place, and returns the model. Weights stay as they are."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, such as a pipeline's vae or unet, not {type(model).__name__}")
    for module in model.modules():
        if overrides := Overrides.of(module):
            overrides.remove()
    return model


def _to_channels_last(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor) or tensor.ndim not in CHANNELS_LAST:
        return tensor
    return tensor.to(memory_format=CHANNELS_LAST[tensor.ndim])
