"""The public functions: torch.nn.functional's arguments, then what to fuse.

Each gives `activation(op(input, weight) + bias + residual)`, or `epilogue(op(input, weight) + bias, *operands)`,
computed in float32 and rounded once. None falls back to torch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidProblem
from .arguments import is_channels_last
from .call import Call, ConvOptions, LinearOptions
from .dispatch import run
from .tracing.argument import EpilogueArgument, epilogue_arguments, with_addends

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
Result = Any  # a tensor, or a pair of them from an epilogue that returns two
_Geometry = tuple[Sequence[int], Sequence[int] | None, Sequence[int], Sequence[int], int, bool]

_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    epilogue: EpilogueArgument | None = None,
    operands: Sequence[Tensor] = (),
) -> Result:
    """`torch.nn.functional.conv1d` with a fused epilogue. `padding` also takes a (before, after) pair per axis."""
    geometry = _geometry(stride, padding, dilation, 0, groups, False)
    return _convolve(1, geometry, input, weight, bias, residual, activation, epilogue, operands)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    epilogue: EpilogueArgument | None = None,
    operands: Sequence[Tensor] = (),
) -> Result:
    """`torch.nn.functional.conv2d` with a fused epilogue. `padding` also takes a (before, after) pair per axis."""
    geometry = _geometry(stride, padding, dilation, 0, groups, False)
    return _convolve(2, geometry, input, weight, bias, residual, activation, epilogue, operands)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    epilogue: EpilogueArgument | None = None,
    operands: Sequence[Tensor] = (),
) -> Result:
    """`torch.nn.functional.conv3d` with a fused epilogue. `padding` also takes a (before, after) pair per axis."""
    geometry = _geometry(stride, padding, dilation, 0, groups, False)
    return _convolve(3, geometry, input, weight, bias, residual, activation, epilogue, operands)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    epilogue: EpilogueArgument | None = None,
    operands: Sequence[Tensor] = (),
) -> Result:
    """`torch.nn.functional.conv_transpose1d` with a fused epilogue."""
    geometry = _geometry(stride, padding, dilation, output_padding, groups, True)
    return _convolve(1, geometry, input, weight, bias, residual, activation, epilogue, operands)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    epilogue: EpilogueArgument | None = None,
    operands: Sequence[Tensor] = (),
) -> Result:
    """`torch.nn.functional.conv_transpose2d` with a fused epilogue."""
    geometry = _geometry(stride, padding, dilation, output_padding, groups, True)
    return _convolve(2, geometry, input, weight, bias, residual, activation, epilogue, operands)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    epilogue: EpilogueArgument | None = None,
    operands: Sequence[Tensor] = (),
) -> Result:
    """`torch.nn.functional.conv_transpose3d` with a fused epilogue."""
    geometry = _geometry(stride, padding, dilation, output_padding, groups, True)
    return _convolve(3, geometry, input, weight, bias, residual, activation, epilogue, operands)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    epilogue: EpilogueArgument | None = None,
    operands: Sequence[Tensor] = (),
) -> Result:
    """`torch.nn.functional.linear` with a fused epilogue."""
    input, weight, bias, residual = _checked(input, weight, bias, residual, operands)
    text, scalars = epilogue_arguments(epilogue, len(operands))
    one_feature = weight.dim() == 1  # the result then has no feature axis
    if one_feature:
        weight, operands = weight.unsqueeze(0), [each.unsqueeze(-1) for each in operands]
        bias = None if bias is None else bias.unsqueeze(-1)
        residual = None if residual is None else residual.unsqueeze(-1)
    if bias is not None and weight.dim() == 2 and (bias.dim() != 1 or bias.shape[0] != weight.shape[0]):
        # torch takes any bias that broadcasts to the result. Such a one goes the way of an epilogue's operands.
        addends = _addends(input, weight, bias, residual, text)
        text = with_addends(activation, text, len(operands), len(addends))
        bias, residual, activation, operands = None, None, None, (*operands, *addends)
    results = run(
        Call(input, weight, bias, residual, (*operands, *scalars), activation, text, False, LinearOptions(False))
    )
    return _returned([each.squeeze(-1) for each in results] if one_feature else results)


def _addends(
    input: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, epilogue: str | None
) -> list[Tensor]:
    if residual is not None and epilogue is not None:
        raise InvalidProblem("epilogue cannot be combined with activation or residual; write them into it")
    addends = [bias] if residual is None else [bias, residual]
    shape = (*input.shape[:-1], weight.shape[0])
    for name, addend in zip(("bias", "residual"), addends):
        pairs = zip(addend.shape[::-1], shape[::-1])
        if addend.dim() > len(shape) or any(have != 1 and have != want for have, want in pairs):
            raise InvalidProblem(
                f"{name} of shape {list(addend.shape)} does not broadcast to the result's {list(shape)}"
            )
        if addend.dtype != input.dtype:
            raise InvalidProblem(f"{name} has dtype {addend.dtype}, but input has dtype {input.dtype}")
    return addends


def _convolve(
    rank: int,
    geometry: _Geometry,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    epilogue: EpilogueArgument | None,
    operands: Sequence[Tensor],
) -> Result:
    input, weight, bias, residual = _checked(input, weight, bias, residual, operands)
    unbatched = input.dim() != rank + 2
    if unbatched:
        if input.dim() != rank + 1:
            raise InvalidProblem(
                f"input must have {rank + 1} (unbatched) or {rank + 2} dimensions, not shape {list(input.shape)}"
            )
        input = input.unsqueeze(0)
    if weight.dim() != rank + 2:
        raise InvalidProblem(f"weight must have {rank + 2} dimensions, not shape {list(weight.shape)}")
    channels_last = is_channels_last(input) or (rank > 1 and is_channels_last(weight))
    text, scalars = epilogue_arguments(epilogue, len(operands))
    options = ConvOptions(*geometry, channels_last)
    results = run(Call(input, weight, bias, residual, (*operands, *scalars), activation, text, False, options))
    return _returned([each.squeeze(0) for each in results] if unbatched else results)


def _returned(results: list[Tensor]) -> Result:
    return results[0] if len(results) == 1 else tuple(results)


def _checked(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, operands: Sequence[Tensor]
) -> tuple[Any, ...]:
    """The first four, as autocast wants them. Operands keep their dtype: the epilogue computes in float32 anyway."""
    tensors = (input, weight, bias, residual)
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor)):
        raise TypeError(f"input and weight must be tensors, not {type(input).__name__} and {type(weight).__name__}")
    if bias is not None and not isinstance(bias, Tensor):
        raise TypeError(f"bias must be a tensor, not {type(bias).__name__}")
    if residual is not None and not isinstance(residual, Tensor):
        raise TypeError(f"residual must be a tensor, not {type(residual).__name__}")
    if not isinstance(operands, (tuple, list)) or (operands and not all(isinstance(each, Tensor) for each in operands)):
        raise TypeError("operands must be a tuple of tensors")
    if not torch._C._is_any_autocast_enabled():
        return tensors
    device = "cuda" if input.is_meta else input.device.type  # meta tensors stand for a run on a GPU
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple([each.to(dtype) if each is not None and each.dtype in _AUTOCAST else each for each in tensors])


def _geometry(
    stride: PerAxis, padding: Padding, dilation: PerAxis, output_padding: PerAxis, groups: int, transposed: bool
) -> _Geometry:
    sides = _sides(padding, transposed)
    return _listed(stride), sides, _listed(dilation), _listed(output_padding), groups, transposed


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


def _sides(padding: Padding, transposed: bool) -> tuple[int, ...] | None:
    if isinstance(padding, str):
        if transposed or padding not in ("same", "valid"):
            allowed = "numbers" if transposed else "numbers, 'same' or 'valid'"
            raise InvalidProblem(f"padding must be {allowed}, not {padding!r}")
        return None if padding == "same" else (0, 0)
    sides: tuple[Any, ...] = ()
    for each in _listed(padding):
        pair = tuple(each) if isinstance(each, (tuple, list)) else (each, each)
        if len(pair) != 2:
            raise InvalidProblem(f"padding must be a number or a (before, after) pair per axis, not {padding!r}")
        sides += pair
    return sides
