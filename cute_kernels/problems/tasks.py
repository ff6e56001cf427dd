"""Tasks: the units that are planned, recorded in a registry and run. A training step of one problem is several.

A task lists the tensors that it reads and writes, in call order. What it writes is dense: channels-last if
`channels_last`, else contiguous.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from ..epilogue import Epilogue
from ..epilogue.results import Result, Results, expressions_of
from ..stored import stored
from .problem import ConvProblem, Fusion, Problem
from .tensor_type import TensorType

T = TypeVar("T")


@dataclass(frozen=True)
class Product:
    """One of the three matrix products of a problem."""

    problem: Problem

    @property
    def channels_last(self) -> bool:
        return self.problem.channels_last

    @property
    def macs(self) -> int:
        return self.problem.macs

    def _typed(self, *shapes: tuple[int, ...]) -> tuple[TensorType, ...]:
        return tuple(TensorType(shape, self.problem.dtype) for shape in shapes)


@stored("forward")
@dataclass(frozen=True)
class Forward(Product):
    """(input, weight, *the fusion's operands) -> the results. The bias comes in the problem's `bias_shape`.

    After those come the input's second part and the prologue's operands, if the problem has them.
    """

    keep_preactivation: bool = False  # also write the pre-activation, for the backward pass

    @cached_property
    def _fusion(self) -> Fusion:
        return self.problem.fusion()

    @cached_property
    def results(self) -> Results:
        kept = (Result(self.problem.preactivation(), self.problem.dtype),) if self.keep_preactivation else ()
        return (*self._fusion.results, *kept)

    @cached_property
    def epilogue(self) -> Epilogue:
        return expressions_of(self.results)

    @cached_property
    def inputs(self) -> tuple[TensorType, ...]:
        problem = self.problem
        if not isinstance(problem, ConvProblem):
            return (*self._typed(problem.input, problem.weight), *self._fusion.operands)
        first, *rest = self._typed(*problem.input_parts)
        return (first, *self._typed(problem.weight), *self._fusion.operands, *rest, *problem.prologue_operands)

    def split_inputs(self, inputs: Sequence[T]) -> tuple[list[T], T, list[T], list[T]]:
        """The input's parts, the weight, the fusion's operands and the prologue's."""
        problem = self.problem
        stop = 2 + problem.bias + (problem.residual is not False) + len(problem.operands)
        parts_stop = stop + (isinstance(problem, ConvProblem) and problem.cat_at > 0)
        return [inputs[0], *inputs[stop:parts_stop]], inputs[1], list(inputs[2:stop]), list(inputs[parts_stop:])

    @cached_property
    def outputs(self) -> tuple[TensorType, ...]:
        """Each has its own type and width: behind a gate, only the pre-activation keeps all the channels."""
        problem = self.problem
        fused = map(problem.type_of, self._fusion.results)
        return (*fused, *self._typed(problem.product) * self.keep_preactivation)


@stored("input_gradient")
@dataclass(frozen=True)
class InputGradient(Product):
    """(the product's gradient, weight) -> the input's gradient. The problem has nothing fused."""

    @cached_property
    def inputs(self) -> tuple[TensorType, ...]:
        return self._typed(self.problem.output, self.problem.weight)

    @cached_property
    def outputs(self) -> tuple[TensorType, ...]:
        return self._typed(self.problem.input)


@stored("weight_gradient")
@dataclass(frozen=True)
class WeightGradient(Product):
    """(the product's gradient, input) -> the weight's gradient. The problem has nothing fused."""

    @cached_property
    def inputs(self) -> tuple[TensorType, ...]:
        return self._typed(self.problem.output, self.problem.input)

    @cached_property
    def outputs(self) -> tuple[TensorType, ...]:
        return self._typed(self.problem.weight)


@stored("pointwise")
@dataclass(frozen=True)
class Pointwise:
    """Evaluates expressions of the inputs, which broadcast to `shape`. There is no accumulator."""

    shape: tuple[int, ...]
    expressions: Epilogue
    inputs: tuple[TensorType, ...]
    dtypes: tuple[str, ...]  # of each expression's result
    channels_last: bool
    macs = 0

    @property
    def outputs(self) -> tuple[TensorType, ...]:
        return tuple(TensorType(self.shape, dtype) for dtype in self.dtypes)


@stored("sum")
@dataclass(frozen=True)
class Sum:
    """Sums in float32, in a fixed order, over the axes along which `result` broadcasts to `source`."""

    source: TensorType
    result: TensorType  # of the same rank
    channels_last: bool
    macs = 0

    @property
    def inputs(self) -> tuple[TensorType, ...]:
        return (self.source,)

    @property
    def outputs(self) -> tuple[TensorType, ...]:
        return (self.result,)


ProductTask = Forward | InputGradient | WeightGradient
Task = ProductTask | Pointwise | Sum


def computed_shape(task: Task) -> tuple[int, ...]:
    """The shape of the task's full-size result. A forward pass with only statistics computes it but never stores it."""
    return task.problem.output if isinstance(task, Forward) else task.outputs[0].shape
