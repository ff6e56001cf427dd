"""What the backward pass computes and what it must save. Autograd and precompilation both read it from here.

Epilogues in this file are over the pre-activation, product + bias + residual, which takes the accumulator's place.
Their *variables* are the pre-activation and then the user's operands.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from ..epilogue import ACCUMULATOR, ACTIVATIONS, IDENTITY, Epilogue, Expr, constant, operand
from ..epilogue.derivatives import adjoints
from ..epilogue.results import expressions_of, has_gradient, reads_gate
from .problem import Problem
from .sizes import extremes
from .tasks import Forward, InputGradient, Pointwise, Sum, Task, WeightGradient
from .tensor_type import TensorType, with_rank


class Formula(NamedTuple):
    """A variable's gradient at each element of the result, before any sum over the axes along which it broadcasts."""

    expr: Expr
    sources: tuple[int, ...]  # for each operand of `expr`, its position in (*results' gradients, *results, *operands)

    def dtype(self, source_dtype: str, variable_dtype: str, summed: bool) -> str | None:
        """The dtype to evaluate it in, or None if it is just a result's gradient, which can be used as it is."""
        if self.expr == operand(0) and (summed or source_dtype == variable_dtype):
            return None
        return "float32" if summed else variable_dtype  # terms of a sum are not rounded first


def after_preactivation(activation: str | None, epilogue: Epilogue | None) -> Epilogue:
    return epilogue or ((ACTIVATIONS[activation](ACCUMULATOR),) if activation else IDENTITY)


@lru_cache(maxsize=1024)
def formulas(results: Epilogue, operand_count: int, live: tuple[bool, ...]) -> tuple[Formula | None, ...]:
    """For each variable, its formula, or None if its gradient is zero. `live` tells which results have a gradient.

    A formula that reads the pre-activation keeps the accumulator in its place, unless it is among the results.
    """
    count = len(results)
    operands = {operand(position): operand(2 * count + position) for position in range(operand_count)}
    results = tuple(result.substitute(operands) for result in results)
    gradients = adjoints((result, operand(position)) for position, result in enumerate(results) if live[position])
    saved = {result: operand(count + position) for position, result in enumerate(results) if _survives_rounding(result)}
    return tuple(
        _compact(gradients[variable].substitute(saved)) if variable in gradients else None
        for variable in (ACCUMULATOR, *operands.values())
    )


@lru_cache(maxsize=1024)
def needs_preactivation(results: Epilogue, wanted: tuple[bool, ...]) -> bool:
    """Whether the forward pass must write the pre-activation as one more result, for these variables' gradients."""
    every = formulas(results, len(wanted) - 1, (True,) * len(results))
    return any(ACCUMULATOR in formula.expr.nodes() for formula, want in zip(every, wanted) if formula and want)


@lru_cache(maxsize=1024)
def need_no_gradient(results: Epilogue, wanted: tuple[bool, ...]) -> tuple[int, ...]:
    """The positions of the results that depend on the wanted variables only through comparisons, or not at all."""
    variables = (ACCUMULATOR, *map(operand, range(len(wanted) - 1)))
    chosen = {variable for variable, want in zip(variables, wanted) if want}
    return tuple(
        position for position, result in enumerate(results) if chosen.isdisjoint(adjoints([(result, constant(1))]))
    )


def training_tasks(problem: Problem) -> tuple[Task, ...]:
    """Every task that a training step of this problem can run, whichever of its tensors require gradients."""
    if problem.is_fed or reads_gate(problem.epilogue or ()):  # these are fused only in inference
        return (Forward(problem),)
    gradients = InputGradient(problem.bare()), WeightGradient(problem.bare())
    if not has_gradient(problem.epilogue or ()):  # a compiled backward pass differentiates the reductions itself
        return Forward(problem), *gradients
    results = after_preactivation(problem.activation, expressions_of(problem.epilogue or ()))
    keep = needs_preactivation(results, (True,) * (1 + len(problem.operands)))
    tasks: list[Task] = [Forward(problem), Forward(problem, keep)]
    for live in product((True, False), repeat=len(results)):
        tasks += _formula_tasks(problem, results + IDENTITY * keep, live + (False,) * keep)
    tasks += gradients
    for addend in problem.fusion().operands[: problem.bias + (problem.residual is not False)]:
        tasks += _sum_tasks(problem, problem.dtype, addend)
    return tuple(dict.fromkeys(tasks))


def tasks_of_other_sizes(problem: Problem) -> list[Task]:
    """The pointwise and sum tasks whose kernels only a training step at another size needs.

    For example, at some sizes an operand has the result's full shape, so its gradient is not summed.
    """

    def kernel(task: Pointwise | Sum) -> tuple[object, ...]:
        expressions = task.expressions if isinstance(task, Pointwise) else ()
        return expressions, *(tensor.dtype for tensor in (*task.inputs, *task.outputs))

    def small(layer: Problem) -> dict[tuple[object, ...], Task]:
        return {kernel(task): task for task in training_tasks(layer) if isinstance(task, Pointwise | Sum)}

    own, others = small(problem), (pair for layer in extremes(problem) for pair in small(layer).items())
    return [task for key, task in dict(others).items() if key not in own]


def _formula_tasks(problem: Problem, results: Epilogue, live: tuple[bool, ...]) -> Iterator[Task]:
    result = TensorType(problem.output, problem.dtype)
    sources = 2 * Forward(problem, True).outputs[: len(results)] + problem.operands
    for variable, formula in zip((result, *problem.operands), formulas(results, len(problem.operands), live)):
        if formula is None:
            continue
        inputs = tuple(sources[position] for position in formula.sources)
        summed = with_rank(variable.shape, len(result.shape)) != result.shape
        dtype = formula.dtype(inputs[0].dtype, variable.dtype, summed)
        if dtype:
            yield Pointwise(result.shape, (formula.expr,), inputs, (dtype,), problem.channels_last)
        yield from _sum_tasks(problem, dtype or inputs[0].dtype, variable)


def _sum_tasks(problem: Problem, dtype: str, variable: TensorType) -> Iterator[Task]:
    shape = with_rank(variable.shape, len(problem.output))
    if shape != problem.output:
        yield Sum(TensorType(problem.output, dtype), TensorType(shape, variable.dtype), problem.channels_last)


def _survives_rounding(result: Expr) -> bool:
    """Whether gradients may read the rounded result instead of recomputing it. ReLU may: rounding keeps the sign."""
    return result == ACCUMULATOR or (result.op == "max" and constant(0) in result.args)


def _compact(expr: Expr) -> Formula:
    sources = tuple(sorted({node.leaf for node in expr.nodes() if node.op == "operand"}))
    return Formula(expr.substitute({operand(old): operand(new) for new, old in enumerate(sources)}), sources)
