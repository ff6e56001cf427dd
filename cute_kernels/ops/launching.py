"""What the ops do on real tensors. A warm call builds one key, and neither a problem nor a view."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..epilogue.results import expressions_of
from ..epilogue.text import decode_epilogue
from ..problems.tasks import Forward, InputGradient, Pointwise, Product, Sum, Task, WeightGradient
from ..problems.tensor_type import TensorType
from ..runtime.binding import bind, dtype_name
from ..runtime.cache import plan_key, recall, remember
from . import observers
from .arguments import check_results, forward_problem, problem_of, tensor_type
from .call import Call, options_of, split_scalars
from .support import check_precision


def forward(call: Call, results: Sequence[Tensor] = ()) -> list[Tensor]:
    """Writes to `results` if given, and else to new tensors."""
    input, weight, bias, residual, operands, activation, epilogue, keep_preactivation, options, feed = call
    tensors = [input, weight]
    if bias is not None:
        tensors.append(bias)
    if residual is not None:
        tensors.append(residual)
    operands, scalars = split_scalars(operands, epilogue)
    tensors += operands
    if feed is not None:
        tensors += feed.tensors
    what = (
        bias is None,
        residual is None,
        activation,
        epilogue,
        keep_preactivation,
        options,
        len(scalars),
        len(results),
        feed and (feed.appended is None, feed.prologue, len(feed.operands)),
    )
    key = plan_key(what, [*tensors, *results] if results else tensors)
    known = recall(key)
    if known is None:
        problem = forward_problem(call)
        check_precision(problem)
        task = Forward(problem, keep_preactivation)
        check_results(task, results)
        shaped = tensors if bias is None else [input, weight, bias.view(problem.bias_shape), *tensors[3:]]
        known = problem, bind(task, shaped, results=results)
        remember(key, known)
    problem, bound = known
    check_precision(problem)
    observers.report(problem)
    return bound(tensors, [float(each) for each in scalars] if scalars else (), results)


def input_gradient(gradient: Tensor, weight: Tensor, input_shape: list[int], *rest: Any) -> Tensor:
    options = options_of(rest)
    return _run(
        (InputGradient, *input_shape, options),
        (gradient, weight),
        lambda: InputGradient(problem_of(input_shape, weight.shape, weight.dtype, options)),
    )


def weight_gradient(gradient: Tensor, input: Tensor, weight_shape: list[int], *rest: Any) -> Tensor:
    options = options_of(rest)
    return _run(
        (WeightGradient, *weight_shape, options),
        (gradient, input),
        lambda: WeightGradient(problem_of(input.shape, weight_shape, input.dtype, options)),
    )


def pointwise(inputs: list[Tensor], expression: str, shape: list[int], dtype: torch.dtype, last: bool) -> Tensor:
    tensors, scalars = split_scalars(inputs, expression)

    def task() -> Task:
        types, expressions = tuple(map(tensor_type, tensors)), expressions_of(decode_epilogue(expression))
        return Pointwise(tuple(shape), expressions, types, (dtype_name(dtype),), last)

    return _run((Pointwise, expression, *shape, dtype, last), tensors, task, [float(each) for each in scalars])


def sum_to(source: Tensor, shape: list[int], dtype: torch.dtype, last: bool) -> Tensor:
    return _run(
        (Sum, *shape, dtype, last),
        (source,),
        lambda: Sum(tensor_type(source), TensorType(tuple(shape), dtype_name(dtype)), last),
    )


def _run(
    what: Hashable, tensors: Sequence[Tensor], make_task: Callable[[], Task], scalars: Sequence[float] = ()
) -> Tensor:
    key = plan_key(what, tensors)
    known = recall(key)
    if known is None:
        task = make_task()
        known = task, bind(task, tensors)
        remember(key, known)
    task, bound = known
    if isinstance(task, Product):
        check_precision(task.problem)
    return bound(tensors, scalars)[0]
