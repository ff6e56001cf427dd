"""Builds problems from the registered ops' arguments, with every check that must come before a launch."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..epilogue import ACTIVATIONS, Epilogue
from ..epilogue.results import expressions_of
from ..epilogue.text import decode_epilogue, split_numbers
from ..errors import InvalidProblem, UnsupportedProblem
from ..problems import ConvProblem, LinearProblem, Problem
from ..problems.gradients import after_preactivation
from ..problems.tasks import Task
from ..problems.tensor_type import DTYPE_BYTES, TensorType
from ..runtime.binding import dtype_name
from .call import Call, Feed, LinearOptions, Options, split_scalars

_UNKNOWN_SIZE = 4096  # stands for a size that depends on data while tracing; the real call is checked again


def applied_epilogue(activation: str | None, epilogue: str | None) -> Epilogue:
    """What a call applies to product + bias + residual."""
    if activation is not None and activation not in ACTIVATIONS:
        raise InvalidProblem(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    if activation is not None and epilogue is not None:
        raise InvalidProblem("epilogue cannot be combined with activation or residual; write them into it")
    return after_preactivation(activation, None if epilogue is None else expressions_of(decode_epilogue(epilogue)))


def is_channels_last(tensor: Tensor) -> bool:
    """Whether axis 1 has a smaller stride than the spatial axes. Axes of extent 1 count only if there are no others."""
    shape, strides = tensor.shape, tensor.stride()
    decided = False
    for axis in range(len(shape) - 1, 1, -1):
        if shape[axis] != 1:
            if strides[axis] < strides[1]:
                return False
            decided = True
    # bool() of a symbolic comparison would stay symbolic under Dynamo; a branch settles it.
    return True if strides[1] != 0 and (decided or strides[1] < strides[-1]) else False  # noqa: SIM210


def forward_problem(call: Call) -> Problem:
    """The problem that a call describes. Symbolic sizes take their example values, without adding a guard."""
    input, weight, bias, residual, _, activation, epilogue, _, options, feed = call
    operands, scalars = split_scalars(call.operands, epilogue)
    _check_tensors(input, {"weight": weight, "bias": bias, "residual": residual}, operands)
    applied_epilogue(activation, epilogue)
    count = 0 if epilogue is None else split_numbers(epilogue)[1].count(None)
    if len(scalars) != count or any(each.dim() or each.is_cuda for each in scalars):
        raise InvalidProblem(f"operands must end in the epilogue's {count} scalars, as 0-dim tensors on the host")
    shape, fed = (input.shape, {}) if feed is None else _fed(input, feed)
    problem = problem_of(
        shape,
        weight.shape,
        input.dtype,
        options,
        bias=bias is not None,
        residual=residual is not None and _example(residual.shape),
        activation=activation,
        epilogue=None if epilogue is None else decode_epilogue(epilogue),
        operands=tuple(map(tensor_type, operands)),
        **fed,
    )
    if bias is not None and _example(bias.shape) != problem.bias_shape[:1]:
        raise InvalidProblem(f"bias must have shape {list(problem.bias_shape[:1])}, not {list(bias.shape)}")
    return problem


def whole_shape(input: Tensor, feed: Feed | None) -> tuple[Any, ...]:
    """The input's shape, including any channels that the feed appends, and after any upsampling."""
    if feed is None or feed.appended is None:
        return tuple(input.shape)
    larger = max(input.shape[2:], feed.appended.shape[2:], key=_example)
    return (input.shape[0], input.shape[1] + feed.appended.shape[1], *larger)


def _fed(input: Tensor, feed: Feed) -> tuple[Sequence[int], dict[str, Any]]:
    """The whole input's shape, and the problem's fields for the feed."""
    _check_tensors(input, {"appended": feed.appended}, feed.operands)
    fields: dict[str, Any] = {"prologue_operands": tuple(map(tensor_type, feed.operands))}
    if feed.prologue is not None:
        trees = decode_epilogue(feed.prologue)
        fields["prologue"] = trees[0] if len(trees) == 1 else trees
    if feed.appended is not None:
        fields |= _joining(_example(input.shape), _example(feed.appended.shape))
    return whole_shape(input, feed), fields


def _joining(first: tuple[int, ...], second: tuple[int, ...]) -> dict[str, Any]:
    """The problem's fields for an input in two tensors, one of which may be half as long along some axes."""
    small, large = sorted((first[2:], second[2:]))
    is_halved = len(small) == len(large) > 0 and all(whole in (part, 2 * part) for part, whole in zip(small, large))
    if not is_halved or first[0] != second[0] or 0 in (first[1], second[1]):
        raise InvalidProblem(f"appended of shape {list(second)} does not add channels to an input of {list(first)}")
    scales = tuple(tuple(1 + (own != whole) for own, whole in zip(each[2:], large)) for each in (first, second))
    return {"cat_at": first[1], "cat_scales": scales if small != large else ()}


def check_results(task: Task, results: Sequence[Tensor]) -> None:
    """Checks the tensors that an `_into` op is given to write to."""
    if not results:
        return
    if (given := tuple(map(tensor_type, results))) != task.outputs:
        raise InvalidProblem(f"results must be {task.outputs}, not {given}")
    if any(stride == 0 and extent > 1 for each in results for extent, stride in zip(each.shape, each.stride())):
        raise InvalidProblem("results must not be expanded, since each element is written")


def problem_of(
    input: Sequence[int], weight: Sequence[int], dtype: torch.dtype, options: Options, **fusion: Any
) -> Problem:
    try:
        if isinstance(options, LinearOptions):
            shapes = _example(input), _example(weight)
            return LinearProblem(*shapes, dtype=dtype_name(dtype), transposed=options.transposed, **fusion)
        stride, padding, dilation, output_padding, groups, transposed, channels_last = options
        sides = None if padding is None else _integers(padding)
        return ConvProblem(
            _example(input),
            _example(weight),
            stride=_integers(stride),
            padding="same" if sides is None else tuple(zip(sides[::2], sides[1::2], strict=True)),
            dilation=_integers(dilation),
            groups=_integers((groups,))[0],
            transposed=transposed,
            output_padding=_integers(output_padding),
            memory_format="channels_last" if channels_last else "contiguous",
            dtype=dtype_name(dtype),
            **fusion,
        )
    except ValueError as error:
        raise InvalidProblem(str(error)) from None


def tensor_type(tensor: Tensor) -> TensorType:
    return TensorType(_example(tensor.shape), dtype_name(tensor.dtype))


def _integers(values: Sequence[int]) -> tuple[int, ...]:
    """numpy's integers become Python's. Anything else is left for the problem to refuse by name."""
    return tuple(int(value) if isinstance(value, Integral) else value for value in values)


def _example(shape: Sequence[Any]) -> tuple[int, ...]:
    sizes = (size if isinstance(size, int) else size.node.hint for size in shape)
    return tuple(_UNKNOWN_SIZE if size is None else int(size) for size in sizes)


def _check_tensors(input: Tensor, alike: dict[str, Tensor | None], operands: Sequence[Tensor]) -> None:
    named = {"input": input, **alike, **{f"operands[{position}]": each for position, each in enumerate(operands)}}
    for name, tensor in named.items():
        if tensor is None:
            continue
        if tensor.device != input.device:
            raise InvalidProblem(f"{name} is on {tensor.device}, but input is on {input.device}")
        if name in alike and tensor.dtype != input.dtype:
            raise InvalidProblem(f"{name} has dtype {tensor.dtype}, but input has dtype {input.dtype}")
        if dtype_name(tensor.dtype) not in DTYPE_BYTES:
            raise UnsupportedProblem(f"{name} has dtype {tensor.dtype}; the kernels take {', '.join(DTYPE_BYTES)}")
