"""The way from a public function to the kernels: through torch's dispatcher, or past it when nothing would notice."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C import _has_storage
from torch.autograd import forward_ad, profiler
from torch.nn import Parameter

from . import launching
from .arguments import ConvOptions
from .autograd import Call, differentiable
from .library import FORWARD


def call(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    operands: Sequence[Tensor],
    activation: str | None,
    epilogue: str | None,
    options: ConvOptions,
) -> list[Tensor]:
    tensors = (input, weight, bias, residual, *operands)
    if torch.compiler.is_compiling() or _is_intercepted() or not _are_plain(tensors):
        op = FORWARD[1 if options else 0]
        return op(input, weight, bias, residual, list(operands), activation, epilogue, False, *options)
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
        eager = Call(launching.forward, activation, epilogue, False, options)
        return differentiable(eager, input, weight, bias, residual, operands)
    return launching.forward(input, weight, bias, residual, operands, activation, epilogue, False, options)


def _is_intercepted() -> bool:
    """Whether a mode, a transform, a tracer or the profiler expects to see the op."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


def _are_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether each tensor's values are simply those in its memory."""
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in (Tensor, Parameter) or not _has_storage(tensor):
            return False
        if tensor.is_meta or tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor():
            return False
    return True
