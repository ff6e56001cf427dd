"""The way from a public function to the kernels: through torch's dispatcher, or past it when nothing would notice."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.nn import Parameter

from . import launching
from .arguments import ConvOptions
from .autograd import Call, differentiable
from .library import FORWARD

_PLAIN = (Tensor, Parameter)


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
    if not (torch.compiler.is_compiling() or input.is_meta or _is_intercepted()):
        requires_grad = False
        for tensor in (input, weight, bias, residual, *operands):
            if tensor is not None:
                # The values of any other tensor are not simply those in its memory.
                if type(tensor) not in _PLAIN or tensor.is_neg() or tensor._is_zerotensor():
                    break
                requires_grad = requires_grad or tensor.requires_grad
        else:
            if requires_grad and torch.is_grad_enabled():
                eager = Call(launching.forward, activation, epilogue, False, options)
                return differentiable(eager, input, weight, bias, residual, operands)
            return launching.forward(input, weight, bias, residual, operands, activation, epilogue, False, options)
    op = FORWARD[1 if options else 0]
    return op(input, weight, bias, residual, list(operands), activation, epilogue, False, *options)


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
