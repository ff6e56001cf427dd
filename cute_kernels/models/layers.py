"""Torch's own convolution and linear calls, and whether one of them should move to these kernels."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UnsupportedProblem
from ..ops.support import gpu_for, refusal
from ..ops.tracing.torch_operations import FLOATS
from ..problems import ConvProblem, LinearProblem, Problem
from ..problems.tasks import Forward, ProductTask
from ..problems.tensor_type import DTYPE_BYTES
from ..registry import Registry
from ..runtime.binding import dtype_name
from ..torch_private import has_storage, is_any_autocast_enabled, is_in_forward_mode, is_in_transform
from ..tuning.on_demand import known_fault, tune_once
from .meta_device import is_recording_on_cpu
from .strides import gives_channels_last

_CONVOLUTIONS = [f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)]
FUNCTION_NAMES = {getattr(F, name): name for name in (*_CONVOLUTIONS, "linear")}

NOT_PLAIN = "the kernels take plain dense tensors, outside tracing and transforms such as vmap"

_TENSORS = ("input", "weight", "bias")
_CONV_GEOMETRY = ("stride", "padding", "dilation", "groups")
_TRANSPOSED_GEOMETRY = ("stride", "padding", "output_padding", "groups", "dilation")


@dataclass(frozen=True)
class TorchCall:
    """The arguments of one call, by name."""

    name: str
    input: Any
    weight: Any
    bias: Any
    geometry: dict[str, Any]

    @classmethod
    def of(cls, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "TorchCall":
        name = FUNCTION_NAMES[function]
        named = dict(zip((*_TENSORS, *(_TRANSPOSED_GEOMETRY if "transpose" in name else _CONV_GEOMETRY)), args))
        named.update(kwargs)
        return cls(name, named.pop("input"), named.pop("weight"), named.pop("bias", None), named)

    @property
    def tensors(self) -> tuple[Any, ...]:
        return (self.input, self.weight) if self.bias is None else (self.input, self.weight, self.bias)

    def eager_problem(self) -> Problem:
        """The call's problem, with torch's layout for the result. Raises UnsupportedProblem if it is left to torch."""
        dtype, *others = {_computed_in(tensor) for tensor in self.tensors}
        if others or any(tensor.device != self.input.device for tensor in self.tensors):
            raise UnsupportedProblem("its input, weight and bias differ in dtype or device")
        if dtype_name(dtype) not in DTYPE_BYTES:
            raise UnsupportedProblem(f"the kernels take {', '.join(DTYPE_BYTES)}, not {dtype_name(dtype)}")
        fields = {"dtype": dtype_name(dtype), "bias": self.bias is not None, **self.geometry}
        problem: Problem
        try:
            if self.name == "linear":
                problem = LinearProblem(tuple(self.input.shape), tuple(self.weight.shape), **fields)
            else:
                problem = self._convolution(dtype, fields)
        except ValueError as error:
            raise UnsupportedProblem(str(error)) from error
        if self.bias is not None and self.bias.shape != problem.bias_shape[:1]:
            raise UnsupportedProblem(f"a bias of shape {list(self.bias.shape)} is not one value for each channel")
        return problem

    def _convolution(self, dtype: torch.dtype, fields: dict[str, Any]) -> ConvProblem:
        input, weight = tuple(self.input.shape), tuple(self.weight.shape)
        if not self.name.endswith(f"{len(weight) - 2}d"):
            raise UnsupportedProblem(f"{self.name} takes no weight of shape {list(weight)}")
        input = (1, *input) if len(input) < len(weight) else input
        problem = ConvProblem(input, weight, transposed="transpose" in self.name, **fields)
        if gives_channels_last(problem, _like_cast(self.input, dtype), _like_cast(self.weight, dtype)):
            return problem
        return replace(problem, memory_format="contiguous")


def _computed_in(tensor: Tensor) -> torch.dtype:
    device = "cuda" if tensor.is_meta or is_recording_on_cpu(tensor.device) else tensor.device.type
    autocast = tensor.dtype in FLOATS and is_any_autocast_enabled() and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else tensor.dtype


def _like_cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor with the strides that autocast's copy has. That copy closes any gaps between the elements."""
    return tensor if tensor.dtype == dtype or tensor.is_contiguous() else torch.empty_like(tensor, dtype=dtype)


def switches(input: Tensor) -> Hashable:
    """Torch's global switches that a call's problem and decision depend on."""
    dtype = _computed_in(input)
    precision = precision_switches() if dtype == torch.float32 else None
    return dtype, precision, is_any_autocast_enabled(), torch.backends.cudnn.enabled


def precision_switches() -> tuple[str, str]:
    return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision  # type: ignore[attr-defined]


def are_plain(*tensors: Any) -> bool:
    """Whether the tensors are ordinary dense ones, outside `torch.jit.trace`, forward mode and transforms."""
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested or not has_storage(tensor):
            return False
    return not (is_in_transform() or is_in_forward_mode() or torch.jit.is_tracing())


def slower_than_torch(layer: Problem | ProductTask, device: torch.device, tune: bool = False) -> str | None:
    """Why tuning keeps this on torch (torch was faster, or no plan was right), or None.

    With `tune`, a layer that is not tuned yet is tuned now, unless a graph is being captured.
    """
    if device.type == "meta":
        return None
    task = Forward(layer) if isinstance(layer, Problem) else layer
    registry, gpu = Registry.default(), gpu_for(device)
    if tune:
        tune_once(task, gpu, registry, device)
    tuned = registry.tuned(task, gpu)
    if tuned is None or tuned.ours_us <= tuned.torch_us:
        return known_fault(task, gpu, registry)
    return f"tuning measured {tuned.ours_us:.1f} us against torch's {tuned.torch_us:.1f} us"


def objection(problem: Problem, device: torch.device, tune: bool = False) -> str | None:
    """Why the problem should stay on torch, or None: the kernels cannot run it, or tuning found torch faster."""
    return refusal(problem, device) or slower_than_torch(problem, device, tune)
