"""A task as torch would compute it: the reference for checks and timings, and the ops' fallback while TF32 is off."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import assert_never

import torch
import torch.nn.functional as F
from torch import Tensor

from ..epilogue import GATE, OPERATIONS, Expr, Result, scalar_count
from ..epilogue.results import trees_of
from ..epilogue.tree import STATISTICS
from ..problems import ConvProblem, Problem
from ..problems.tasks import Forward, InputGradient, Pointwise, ProductTask, Sum, Task, WeightGradient, computed_shape
from ..problems.tensor_type import TensorType, dense_strides

TORCH_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    "silu": F.silu,
}


def torch_equivalent(task: ProductTask, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The task's outputs from the eager calls that a user would write. A custom epilogue runs node by node."""
    if not isinstance(task, Forward):
        return [_gradient(task, *inputs)]
    problem = task.problem
    parts, weight, operands, factors = task.split_inputs(inputs)
    y = product(
        problem, fed_input(problem, *parts, *factors), weight, operands.pop(0).view(-1) if problem.bias else None
    )
    if problem.residual is not False:
        y = y + operands.pop(0)
    if problem.epilogue:
        given = [Result.of(each, problem.dtype) for each in problem.epilogue]
        results = in_types(task, finish(problem, given, y, operands, torch.device("cpu")))
    else:
        results = [TORCH_ACTIVATIONS[problem.activation](y) if problem.activation else y]
    return results + [y] * task.keep_preactivation


def integer_reference(task: Task, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The task's outputs in float32, for small whole numbers as inputs.

    A product of those is whole too, so rounding it removes the error of a Winograd or FFT convolution.
    """
    values = [tensor.float() for tensor in inputs]
    zeros = values[0].new_zeros(()).expand(task.outputs[0].shape)  # torch's convolutions refuse an empty sum
    with torch_settings(autotune=False, float32="ieee"):
        match task:
            case Forward():
                parts, weight, _, factors = task.split_inputs(values)
                input = fed_input(task.problem, *parts, *factors).float()
                y = product(task.problem, input, weight) if task.macs else input.new_zeros(task.problem.product)
                y = y.round() if torch.equal(input, input.round()) else y  # a prologue may give fractions
                return finish(task.problem, task.results, y, values[2:], y.device)
            case InputGradient() | WeightGradient():
                return [_gradient(task, *values).round() if task.macs else zeros]
            case Pointwise():
                return evaluate(task.expressions, zeros, values, zeros.device)
            case Sum():
                return [values[0].sum_to_size(task.result.shape)]
            case _:
                assert_never(task)


@contextmanager
def torch_settings(autotune: bool = True, float32: str = "tf32", problem: Problem | None = None) -> Iterator[None]:
    """By default torch at its best: cuDNN times its algorithms, and float32 goes through TF32 as ours does.

    The switches hold for all threads. So with a `problem`, only the one that it depends on is set.
    """
    convolutions, matmuls = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    if problem is None:
        switches = [convolutions, matmuls]
    elif problem.dtype == "float32":
        switches = [convolutions if isinstance(problem, ConvProblem) else matmuls]
    else:
        switches = []
    earlier = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = float32
    try:
        with cudnn_autotuning(autotune):
            yield
    finally:
        for switch, precision in zip(switches, earlier):
            switch.fp32_precision = precision


@contextmanager
def cudnn_autotuning(on: bool = True) -> Iterator[None]:
    earlier, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, on
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = earlier


def empty_like_task(task: Task, tensor: TensorType, device: torch.device) -> Tensor:
    """Dense in the task's memory format."""
    channels_last = task.channels_last and len(tensor.shape) == len(computed_shape(task))
    strides = dense_strides(tensor.shape, channels_last)
    return torch.empty_strided(tensor.shape, strides, dtype=getattr(torch, tensor.dtype), device=device)


def fed_input(problem: Problem, *tensors: Tensor) -> Tensor:
    """What the product reads, from the input's parts and then the prologue's operands."""
    if not isinstance(problem, ConvProblem):
        return tensors[0]
    parts = [_upsampled(*each, problem.input) for each in zip(tensors, problem.part_scales)]
    whole = torch.cat(parts, 1) if problem.cat_at else parts[0]
    if problem.prologue is None:
        return whole
    factors = [each.view(*each.shape, *(1,) * problem.rank) for each in tensors[len(problem.input_parts) :]]
    (values,) = evaluate((problem.prologue,), whole.float(), factors, whole.device)
    return values.to(getattr(torch, problem.dtype))


def _upsampled(part: Tensor, scales: Sequence[int], whole: Sequence[int]) -> Tensor:
    for axis, scale in enumerate(scales, 2):
        if scale > 1:
            part = part.repeat_interleave(scale, axis).narrow(axis, 0, whole[axis])
    return part


def product(problem: Problem, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(problem, ConvProblem):
        return F.linear(input, weight.T if problem.transposed else weight, bias)
    if problem.transposed:
        return _pad_unevenly(problem, torch.convolution(input, weight, bias, *_geometry(problem)), -1)
    return torch.convolution(_pad_unevenly(problem, input, 1), weight, bias, *_geometry(problem))


def _gradient(task: ProductTask, gradient: Tensor, other: Tensor) -> Tensor:
    problem, of_input = task.problem, isinstance(task, InputGradient)
    if not isinstance(problem, ConvProblem):
        if of_input:
            return gradient @ (other.T if problem.transposed else other)
        rows, columns = (other, gradient) if problem.transposed else (gradient, other)
        return rows.reshape(-1, problem.weight[0]).T @ columns.reshape(-1, problem.weight[1])
    unread = empty_like_task(task, task.outputs[0], other.device).to(other.dtype)  # gives torch the shape and format
    input, weight = (unread, other) if of_input else (other, unread)
    if problem.transposed:
        gradient = _pad_unevenly(problem, gradient, 1)
    else:
        input = _pad_unevenly(problem, input, 1)
    wanted = (of_input, not of_input, False)
    dx, dw, _ = torch.ops.aten.convolution_backward(gradient, input, weight, None, *_geometry(problem), wanted)
    if not of_input:
        return dw
    return dx if problem.transposed else _pad_unevenly(problem, dx, -1)


def _geometry(problem: ConvProblem) -> tuple[Sequence[int], Sequence[int], Sequence[int], bool, Sequence[int], int]:
    even = [min(pair) for pair in problem.padding]
    return problem.stride, even, problem.dilation, problem.transposed, problem.output_padding, problem.groups


def _pad_unevenly(problem: ConvProblem, tensor: Tensor, sign: int) -> Tensor:
    """Adds or crops the padding that only one side has, which torch's convolutions do not take."""
    sides = [sign * (side - min(pair)) for pair in reversed(problem.padding) for side in pair]
    return F.pad(tensor, sides) if any(sides) else tensor


def scalars_of(task: Task) -> list[float]:
    """Arbitrary values for the task's scalars. A problem holds none, so checks and timings use these."""
    trees = (
        trees_of(task.results) if isinstance(task, Forward) else task.expressions if isinstance(task, Pointwise) else ()
    )
    return [_scalar(position) for position in range(scalar_count(trees))]


def _scalar(position: int) -> float:
    return (position + 1) / 4


def in_types(task: Task, results: Sequence[Tensor]) -> list[Tensor]:
    return [result.to(getattr(torch, output.dtype)) for result, output in zip(results, task.outputs)]


def finish(
    problem: Problem, results: Sequence[Result], y: Tensor, operands: Sequence[Tensor], constants: torch.device
) -> list[Tensor]:
    """The results, from the product `y`, before their last rounding."""
    expressions, count = [result.expression for result in results], len(problem.epilogue or results)
    if problem.gated:  # the pre-activation, which may follow the problem's own results, keeps all the channels
        half, gate = y.chunk(2, problem.channel_axis)
        values = evaluate(expressions[:count], half, operands, constants, {GATE: gate}) + [y] * len(results[count:])
    else:
        values = evaluate(expressions, y, operands, constants)
    return [_reduced(problem, result, value, operands, constants) for result, value in zip(results, values)]


def _reduced(
    problem: Problem, result: Result, value: Tensor, operands: Sequence[Tensor], constants: torch.device
) -> Tensor:
    if result.finish is None:
        return value
    value, axis = value.to(getattr(torch, result.dtype)).float(), problem.channel_axis
    grouped = value.unflatten(axis, (-1, result.group))
    others = [each for each in range(result.over == "pixels", grouped.ndim) if each != axis]
    over = others if result.is_statistic else [axis + (result.group > 1)]
    variance, mean = torch.var_mean(grouped, over, correction=0, keepdim=True)
    statistics = [
        each.squeeze(axis + 1).repeat_interleave(result.group, axis)
        for each in (grouped.sum(over, keepdim=True), mean, variance)
    ]
    like = statistics[0] if result.is_statistic else value
    (finished,) = evaluate([result.finish], like, operands, constants, dict(zip(STATISTICS, statistics)))
    return finished.reshape(problem.type_of(result).shape)


def evaluate(
    expressions: Sequence[Expr],
    y: Tensor,
    operands: Sequence[Tensor],
    constants: torch.device,
    leaves: Mapping[Expr, Tensor] | None = None,
) -> list[Tensor]:
    """Evaluates trees with torch, node by node.

    `constants` is the device for numbers: on the CPU they cost no launch.
    """
    values = dict(leaves or {})

    def compute(expr: Expr) -> Tensor:
        if expr in values:
            return values[expr]
        if expr.op in ("constant", "scalar"):
            number = expr.value if expr.op == "constant" else _scalar(expr.leaf)
            return torch.full((), number, dtype=torch.float32, device=constants)
        if not expr.args:
            return {"accumulator": [y], "operand": operands}[expr.op][expr.leaf]
        args = [values.setdefault(arg, compute(arg)) for arg in expr.args]
        if expr.op == "where":
            condition, if_true, if_false = map(on_device, args)
            return torch.where(condition != 0, if_true, if_false)
        result = attrgetter(OPERATIONS[expr.op].torch_name or expr.op)(torch)(*args)
        return result.to(y.dtype) if result.dtype == torch.bool else result

    def on_device(value: Tensor) -> Tensor:
        return value if value.device == y.device else y.new_full((), value.item())  # a copy would break graph capture

    return [on_device(compute(expr)).expand_as(y) for expr in expressions]
