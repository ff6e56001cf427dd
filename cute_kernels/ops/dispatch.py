"""Runs a public function's call: through torch's dispatcher, or directly when no mode or tracer needs to see it."""

import torch
from torch.nn import Parameter

from ..errors import UnsupportedProblem
from ..torch_private import is_exporting, is_intercepted, is_zero_tensor
from . import launching
from .autograd import differentiable
from .call import Call, ConvOptions
from .library import forward_op
from .support import float32_refusal

_PLAIN = (torch.Tensor, Parameter)


def run(call: Call) -> list[torch.Tensor]:
    if call.input.dtype == torch.float32:
        _check_precision(call)
    if not (torch.compiler.is_compiling() or call.input.is_meta or is_intercepted()):
        requires_grad = False
        for tensor in call.tensors:
            if tensor is not None:
                # A subclass, a lazily negated tensor or a zero tensor does not hold its values plainly in memory.
                if type(tensor) not in _PLAIN or tensor.is_neg() or is_zero_tensor(tensor):
                    break
                requires_grad = requires_grad or tensor.requires_grad
        else:
            if requires_grad and torch.is_grad_enabled():
                return differentiable(call, launching.forward)
            return launching.forward(call)
    return forward_op(call)(*call.op_arguments())


def _check_precision(call: Call) -> None:
    """Refuses float32 while TF32 is off: the op would fall back to torch, which the public functions never do.

    Meta tensors and export are exempt, since they compute nothing.
    """
    if call.input.is_meta or is_exporting():
        return
    if reason := float32_refusal(isinstance(call.options, ConvOptions)):
        raise UnsupportedProblem(reason)
