"""What the ops do on real tensors. A warm call builds one key, and neither a problem nor a view."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..epilogue.text import decode_epilogue
from ..problems.tasks import Forward, InputGradient, Pointwise, Product, Sum, Task, WeightGradient
from ..problems.tensor_type import TensorType
from ..runtime.binding import bind, dtype_name
from ..runtime.cache import plan_key, recall, remember
from . import observers
from .arguments import ConvOptions, forward_problem, problem_of, tensor_type
from .support import check_precision


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    operands: Sequence[Tensor],
    activation: str | None,
    epilogue: str | None,
    keep_preactivation: bool,
    options: ConvOptions,
) -> list[Tensor]:
    tensors = [input, weight]
    if bias is not None:
        tensors.append(bias)
    if residual is not None:
        tensors.append(residual)
    tensors += operands
    key = plan_key((bias is None, residual is None, activation, epilogue, keep_preactivation, options), tensors)
    known = recall(key)
    if known is None:
        problem = forward_problem(input, weight, bias, residual, operands, activation, epilogue, False, *options)
        check_precision(problem)
        shaped = tensors if bias is None else [input, weight, bias.view(problem.bias_shape), *tensors[3:]]
        known = problem, bind(Forward(problem, keep_preactivation), shaped)
        remember(key, known)
    problem, bound = known
    check_precision(problem)
    observers.report(problem)
    return bound(tensors)


def input_gradient(gradient: Tensor, weight: Tensor, input_shape: list[int], *options: Any) -> Tensor:
    return _run(
        (InputGradient, *input_shape, frozen(options)),
        (gradient, weight),
        lambda: InputGradient(problem_of(input_shape, weight.shape, weight.dtype, options)),
    )


def weight_gradient(gradient: Tensor, input: Tensor, weight_shape: list[int], *options: Any) -> Tensor:
    return _run(
        (WeightGradient, *weight_shape, frozen(options)),
        (gradient, input),
        lambda: WeightGradient(problem_of(input.shape, weight_shape, input.dtype, options)),
    )


def pointwise(inputs: list[Tensor], expression: str, shape: list[int], dtype: torch.dtype, last: bool) -> Tensor:
    def task() -> Task:
        types = tuple(map(tensor_type, inputs))
        return Pointwise(tuple(shape), decode_epilogue(expression), types, (dtype_name(dtype),), last)

    return _run((Pointwise, expression, *shape, dtype, last), inputs, task)


def sum_to(source: Tensor, shape: list[int], dtype: torch.dtype, last: bool) -> Tensor:
    return _run(
        (Sum, *shape, dtype, last),
        (source,),
        lambda: Sum(tensor_type(source), TensorType(tuple(shape), dtype_name(dtype)), last),
    )


def frozen(options: ConvOptions) -> ConvOptions:
    """The dispatcher passes lists, which cannot be part of a key."""
    return tuple([tuple(option) if isinstance(option, list) else option for option in options])


def _run(what: Hashable, tensors: Sequence[Tensor], make_task: Callable[[], Task]) -> Tensor:
    key = plan_key(what, tensors)
    known = recall(key)
    if known is None:
        task = make_task()
        known = task, bind(task, tensors)
        remember(key, known)
    task, bound = known
    if isinstance(task, Product):
        check_precision(task.problem)
    return bound(tensors)[0]
