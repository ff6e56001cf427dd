"""The public functions: torch.nn.functional's arguments, then what to fuse.

Each gives `activation(op(input, weight) + bias + residual)`, or `epilogue(op(input, weight) + bias, *operands)`,
computed in float32 and rounded once. None falls back to torch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..epilogue import Epilogue, Expr
from ..epilogue.text import encode_epilogue
from ..errors import InvalidProblem
from ..torch_private import is_any_autocast_enabled
from ..tuning.torch_equivalent import TORCH_ACTIVATIONS
from .arguments import is_channels_last
from .call import Call, ConvOptions, LinearOptions
from .dispatch import run
from .tracing.torch_operations import FLOATS
from .tracing.tracer import trace_epilogue

EpilogueArgument = Callable[..., Any] | Epilogue
PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
Result = Any  # a tensor, or a pair of them from an epilogue that returns two
_Geometry = tuple[Sequence[int], Sequence[int] | None, Sequence[int], Sequence[int], int, bool]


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
    input, weight, bias, autocast = _checked(input, weight, bias, residual, operands)
    one_feature = weight.dim() == 1  # the result then has no feature axis
    features = () if one_feature else weight.shape[:1]
    addends = []
    if bias is not None and weight.dim() in (1, 2) and bias.shape != features:  # torch takes any that broadcasts
        _check_addends((*input.shape[:-1], *features), bias=bias, residual=residual)
        if bias.dtype != input.dtype:
            raise InvalidProblem(f"bias has dtype {bias.dtype}, but input has dtype {input.dtype}")
        addends, bias = [bias], None
    residual, operands, scalars, activation, text = _fused(
        input, addends, residual, activation, epilogue, operands, autocast
    )
    if one_feature:
        weight, operands = weight.unsqueeze(0), [each.unsqueeze(-1) for each in operands]
        bias = None if bias is None else bias.unsqueeze(-1)
        residual = None if residual is None else residual.unsqueeze(-1)
    results = run(
        Call(input, weight, bias, residual, (*operands, *scalars), activation, text, False, LinearOptions(False))
    )
    return _returned([each.squeeze(-1) for each in results] if one_feature else results)


def _check_addends(shape: Sequence[int], **addends: Tensor | None) -> None:
    for name, addend in addends.items():
        own = () if addend is None else addend.shape
        if len(own) > len(shape) or any(have != 1 and have != want for have, want in zip(own[::-1], shape[::-1])):
            raise InvalidProblem(f"{name} of shape {list(own)} does not broadcast to the result's {list(shape)}")


def _fused(
    input: Tensor,
    addends: list[Tensor],
    residual: Tensor | None,
    activation: str | None,
    epilogue: Any,
    operands: Sequence[Tensor],
    autocast: bool,
) -> tuple[Tensor | None, Sequence[Tensor], Sequence[Tensor], str | None, str | None]:
    """The op's residual, operands, host scalars, activation and epilogue.

    The op has no argument for `addends`, nor for a residual that autocast leaves in another type than the product's.
    Those become more operands, which the epilogue adds first. Arguments that do not fit are left for the op to refuse.
    """
    if residual is not None and epilogue is None and (addends if residual.dtype == input.dtype else autocast):
        addends, residual = [*addends, residual], None
    if addends and epilogue is None and activation in (None, *TORCH_ACTIVATIONS):
        epilogue, activation = TORCH_ACTIVATIONS[activation] if activation else _unchanged, None
        if operands:
            raise InvalidProblem("operands need an epilogue that uses them")
    if epilogue is None:
        return residual, operands, (), activation, None
    if isinstance(epilogue, str) and not addends:  # the ops' own text
        return residual, operands, (), activation, epilogue
    if not callable(epilogue):
        if addends or not isinstance(epilogue, tuple) or not all(isinstance(expr, Expr) for expr in epilogue):
            raise TypeError(f"epilogue must be a function, not {epilogue!r}")
        return residual, operands, (), activation, encode_epilogue(epilogue)

    def after_addends(y: Any, *tensors: Any) -> Any:
        for addend in tensors[len(operands) :]:
            y = y + addend
        return epilogue(y, *tensors[: len(operands)])

    text, scalars = trace_epilogue(after_addends, input.dtype, (*operands, *addends), promote=autocast)
    return residual, (*operands, *addends), scalars, activation, text


def _unchanged(y: Any) -> Any:
    return y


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
    input, weight, bias, autocast = _checked(input, weight, bias, residual, operands)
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
    residual, operands, scalars, activation, text = _fused(
        input, [], residual, activation, epilogue, operands, autocast
    )
    options = ConvOptions(*geometry, channels_last)
    results = run(Call(input, weight, bias, residual, (*operands, *scalars), activation, text, False, options))
    return _returned([each.squeeze(0) for each in results] if unbatched else results)


def _returned(results: list[Tensor]) -> Result:
    return results[0] if len(results) == 1 else tuple(results)


def _checked(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, operands: Sequence[Tensor]
) -> tuple[Any, ...]:
    """Checks the arguments' types. Returns input, weight and bias cast for autocast, and whether autocast is on."""
    tensors = (input, weight, bias)
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor)):
        raise TypeError(f"input and weight must be tensors, not {type(input).__name__} and {type(weight).__name__}")
    if bias is not None and not isinstance(bias, Tensor):
        raise TypeError(f"bias must be a tensor, not {type(bias).__name__}")
    if residual is not None and not isinstance(residual, Tensor):
        raise TypeError(f"residual must be a tensor, not {type(residual).__name__}")
    if not isinstance(operands, (tuple, list)) or (operands and not all(isinstance(each, Tensor) for each in operands)):
        raise TypeError("operands must be a tuple of tensors")
    if not is_any_autocast_enabled():
        return *tensors, False
    device = "cuda" if input.is_meta else input.device.type  # meta tensors stand for a run on a GPU
    if not torch.is_autocast_enabled(device):
        return *tensors, False
    dtype = torch.get_autocast_dtype(device)
    return *[each.to(dtype) if each is not None and each.dtype in FLOATS else each for each in tensors], True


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
