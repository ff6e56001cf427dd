"""Contractions: every matrix product of every problem, as one of the three passes of a convolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from math import prod
from typing import NamedTuple

from ..epilogue import ACCUMULATOR, GATE, IDENTITY, Epilogue, Expr, Result
from ..epilogue.results import Results, reads_gate
from ..layouts.im2col import Axis
from ..problems import ConvProblem
from ..problems.tasks import Forward, InputGradient, Product, WeightGradient
from ..problems.tensor_type import dense_strides
from .region import Region


class Pass(Enum):
    FPROP = "fprop"  # computes the features: a forward pass, or a transposed layer's input gradient
    DGRAD = "dgrad"  # computes the image: an input gradient, or a transposed layer's forward pass
    WGRAD = "wgrad"  # computes the filters


class Feed(NamedTuple):
    """What a forward pass's input is made from: its parts side by side, under the prologue if there is one."""

    parts: tuple[Region, ...]
    prologue: Expr | None
    operands: tuple[Region, ...]  # (1 or batch, channels)


@dataclass(frozen=True)
class Contraction:
    """Regions have their channels as the last axis, whatever their strides.

    `image` is (batch, *extents, C), `features` is (batch, *outputs, K), and `filters` is (K, *taps, C / groups).
    Behind a gate, `features` and the results have only K / 2 channels.
    A linear layer has no spatial axes, and may have any number of batch axes.
    """

    computes: Pass
    axes: tuple[Axis, ...]
    groups: int
    image: Region
    filters: Region
    features: Region
    results: tuple[Region, ...]  # one per expression of the epilogue; the first is also one of the three above
    epilogue: Epilogue = IDENTITY
    operands: tuple[Region, ...] = ()  # of the results' rank, with extent 1 where they broadcast
    full_size: tuple[bool, ...] = ()  # which operands were given in the results' own shape
    feed: Feed | None = None  # if given, `source` has only a shape: it lies in no buffer

    @property
    def source(self) -> Region:
        """What the filter slides over."""
        return self.features if self.computes is Pass.DGRAD else self.image

    @property
    def dtype(self) -> str:
        return self.filters.dtype

    @property
    def typed_epilogue(self) -> Results:
        return tuple(Result(expression, region.dtype) for expression, region in zip(self.epilogue, self.results))

    @cached_property
    def gated(self) -> bool:
        return reads_gate(self.epilogue)

    @property
    def group_channels(self) -> int:
        return self.filters.shape[-1]

    @property
    def group_features(self) -> int:
        return self.filters.shape[0] // self.groups

    @property
    def taps(self) -> int:
        return prod(axis.taps for axis in self.axes)


def contraction_of(task: Product, inputs: Sequence[Region], outputs: Sequence[Region]) -> Contraction:
    problem = task.problem
    axes: tuple[Axis, ...] = ()
    groups, transposed = 1, problem.transposed
    if isinstance(problem, ConvProblem):
        axes, groups = problem.axes, problem.groups

    def channels_last(region: Region, rank: int = 0) -> Region:
        region = region.expand((1,) * (rank - len(region.shape)) + region.shape) if rank else region
        return region.move(1, -1) if axes else region

    first, second = map(channels_last, inputs[:2])
    feed = None
    if isinstance(task, Forward) and isinstance(problem, ConvProblem) and problem.is_fed:
        parts, weight, fused, factors = task.split_inputs(inputs)
        feed = Feed(tuple(map(channels_last, parts)), problem.prologue, tuple(factors))
        shape = (*first.shape[:-1], problem.input[1])
        inputs, first = [parts[0], weight, *fused], Region(-1, first.dtype, shape, dense_strides(shape))
    results = tuple(map(channels_last, outputs))
    if isinstance(task, WeightGradient):
        image, features = (first, second) if transposed else (second, first)
        return Contraction(Pass.WGRAD, axes, groups, image, results[0], features, results)

    epilogue = task.epilogue if isinstance(task, Forward) else IDENTITY
    if results[-1].shape != results[0].shape:  # the pre-activation behind a gate, which is written half by half
        half = results[0].shape[-1]
        results = (*results[:-1], results[-1].narrow(-1, 0, half), results[-1].narrow(-1, half, half))
        epilogue = (*epilogue[:-1], ACCUMULATOR, GATE)
    if isinstance(task, InputGradient) == transposed:
        product = (Pass.FPROP, axes, groups, first, second, results[0], results)
    else:
        product = (Pass.DGRAD, axes, groups, results[0], second, first, results)
    if not isinstance(task, Forward):
        return Contraction(*product)
    operands = tuple(channels_last(region, len(problem.output)) for region in inputs[2:])
    full_size = tuple(
        region.shape == problem.output and position >= problem.bias for position, region in enumerate(inputs[2:])
    )
    return Contraction(*product, epilogue, operands, full_size, feed=feed)
