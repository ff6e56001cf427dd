"""The way from a public function to the kernels: through torch's dispatcher, or past it when nothing would notice."""

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.nn import Parameter

from . import launching, stand_ins
from .autograd import differentiable
from .call import Call
from .library import FORWARD

_PLAIN = (Tensor, Parameter)


def run(call: Call) -> list[Tensor]:
    if not (torch.compiler.is_compiling() or call.input.is_meta or _is_intercepted()):
        requires_grad = False
        for tensor in call.tensors:
            if tensor is not None:
                # The values of any other tensor are not simply those in its memory.
                if type(tensor) not in _PLAIN or tensor.is_neg() or tensor._is_zerotensor():
                    break
                requires_grad = requires_grad or tensor.requires_grad
        else:
            if requires_grad and torch.is_grad_enabled():
                return stand_ins.forward(_differentiable, call)
            return stand_ins.forward(launching.forward, call)
    return FORWARD.of(call.options)(*call.op_arguments())


def _differentiable(call: Call) -> list[Tensor]:
    return differentiable(call, launching.forward)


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
