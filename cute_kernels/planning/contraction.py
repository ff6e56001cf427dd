"""Contractions: every matrix product of every problem, as one of the three passes of a convolution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from math import prod
from typing import NamedTuple

from ..epilogue import ACCUMULATOR, GATE, IDENTITY, Epilogue, Expr, Result, operand
from ..epilogue.results import Results, operands_read, reads_gate, trees_of
from ..layouts.im2col import Axis, pixels_read
from ..problems import ConvProblem
from ..problems.tasks import Forward, InputGradient, Product, WeightGradient
from ..problems.tensor_type import dense_strides
from ..specs.statistics import Statistic
from .region import Region
from .statistics import Reductions, statistics_of

# Tensor cores truncate as they accumulate, so the error of a sum grows with its length. These are the most products
# that one accumulator may add up, by their type. cuDNN's frontend has the same limits for its weight gradients.
MAX_TERMS = {"bfloat16": 131_072, "float16": 65_536, "float32": 65_536}


class Pass(Enum):
    FPROP = "fprop"  # computes the features: a forward pass, or a transposed layer's input gradient
    DGRAD = "dgrad"  # computes the image: an input gradient, or a transposed layer's forward pass
    WGRAD = "wgrad"  # computes the filters


class Feed(NamedTuple):
    """What a forward pass's input is made from: its parts side by side, under the prologue if there is one."""

    parts: tuple[Region, ...]
    prologue: Expr | None
    operands: tuple[Region, ...]  # (1 or batch, channels)
    scales: tuple[tuple[int, ...], ...]  # by which each part is upsampled along each axis

    @property
    def firsts(self) -> tuple[int, ...]:
        """Each part's first channel."""
        return (0, self.parts[0].shape[-1])[: len(self.parts)]

    @property
    def upsampled(self) -> int | None:
        """The position of the part that is upsampled, if one is."""
        return next((position for position, scales in enumerate(self.scales) if max(scales) > 1), None)


@dataclass(frozen=True)
class Contraction:
    """One pass of a convolution, over regions whose last axis is the channels, whatever their strides.

    `image` is (batch, *extents, C), `features` is (batch, *outputs, K), and `filters` is (K, *taps, C / groups). Behind
    a gate, `features` and the results have only K / 2 channels. A linear layer has no spatial axes, and may have any
    number of batch axes.
    """

    computes: Pass
    axes: tuple[Axis, ...]
    groups: int
    image: Region
    filters: Region
    features: Region
    results: tuple[Region, ...]  # one per expression of the epilogue; the first, if there is any, is also the `output`
    epilogue: Epilogue = IDENTITY
    operands: tuple[Region, ...] = ()  # of the results' rank, with extent 1 where they broadcast
    full_size: tuple[bool, ...] = ()  # which operands were given in the results' own shape
    feed: Feed | None = None  # if given, `source` has only a shape: it lies in no buffer
    finish: Expr | None = None  # of the last result, if that is reduced over the channels
    finish_group: int = 1  # the channels that it reduces together, or 1 for all
    reductions: Reductions | None = None
    planar: bool = False  # whether the kernel is to store its results as planes, wherever their channels lie

    @property
    def output(self) -> Region:
        """What is computed. If only its statistics are wanted, it has only a shape: it lies in no buffer."""
        return {Pass.FPROP: self.features, Pass.DGRAD: self.image, Pass.WGRAD: self.filters}[self.computes]

    @property
    def source(self) -> Region:
        """What the filter slides over."""
        return self.features if self.computes is Pass.DGRAD else self.image

    @property
    def image_bytes(self) -> int:
        """The image's bytes that move: a dgrad writes them all, and other passes read only what their taps reach."""
        if self.computes is Pass.DGRAD or not self.axes:
            return self.image.nbytes
        return self.image.shape[0] * pixels_read(self.axes) * self.image.shape[-1] * self.image.element_bytes

    @property
    def dtype(self) -> str:
        return self.filters.dtype

    @property
    def max_terms(self) -> int:
        return MAX_TERMS[self.dtype]

    @cached_property
    def typed_epilogue(self) -> Results:
        results = [Result(expression, region.dtype) for expression, region in zip(self.epilogue, self.results)]
        if self.finish:
            results[-1] = replace(results[-1], over="channels", finish=self.finish, group=self.finish_group)
        return tuple(results)

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return self.reductions.statistics if self.reductions else ()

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
        feed = Feed(tuple(map(channels_last, parts)), problem.prologue, tuple(factors), problem.part_scales)
        batch, channels, *extents = problem.input
        inputs, first = [parts[0], weight, *fused], _unstored(first.dtype, (batch, *extents, channels))
    results = tuple(map(channels_last, outputs))
    if isinstance(task, WeightGradient):
        image, features = (first, second) if transposed else (second, first)
        return Contraction(Pass.WGRAD, axes, groups, image, results[0], features, results)

    output = results[0]
    if isinstance(task, Forward) and task.results[0].is_statistic:
        output = _unstored(problem.dtype, channels_last(_unstored(problem.dtype, problem.output)).shape)
    if isinstance(task, InputGradient) == transposed:
        bare = Contraction(Pass.FPROP, axes, groups, first, second, output, results)
    else:
        bare = Contraction(Pass.DGRAD, axes, groups, output, second, first, results)
    if not isinstance(task, Forward):
        return bare
    operands = [channels_last(region, len(problem.output)) for region in inputs[2:]]
    full_size = [region.shape == problem.output and at >= problem.bias for at, region in enumerate(inputs[2:])]
    return _with_epilogue(replace(bare, feed=feed), list(zip(task.results, results)), operands, full_size)


def _unstored(dtype: str, shape: tuple[int, ...]) -> Region:
    return Region(-1, dtype, shape, dense_strides(shape))


def _with_epilogue(
    bare: Contraction, outputs: list[tuple[Result, Region]], operands: list[Region], full_size: list[bool]
) -> Contraction:
    stored = sorted((pair for pair in outputs if not pair[0].is_statistic), key=lambda pair: bool(pair[0].over))
    reduced = [pair for pair in outputs if pair[0].is_statistic]
    # The pre-activation behind a gate is written half by half.
    if stored and stored[-1][1].shape != stored[0][1].shape:
        (result, region), half = stored.pop(), stored[0][1].shape[-1]
        halves = zip((ACCUMULATOR, GATE), (region.narrow(-1, 0, half), region.narrow(-1, half, half)))
        stored += [(Result(leaf, result.dtype), part) for leaf, part in halves]

    # An operand that only a finish of statistics reads goes to the merge, and the product never loads it.
    finishes = [result.finish for result, _ in reduced if result.finish]
    of_product = operands_read((*trees_of(result for result, _ in stored), *(each.expression for each, _ in reduced)))
    of_merge = sorted(operands_read(finishes))
    kept = [at for at in range(len(operands)) if at in of_product or at not in of_merge]
    results, renumbering = [result for result, _ in stored], _renumbering(kept)
    reductions = None
    if reduced:
        regions = tuple(region for _, region in reduced)
        reductions = Reductions(
            *statistics_of([result.substitute(renumbering) for result, _ in reduced]),
            tuple(finish.substitute(_renumbering(of_merge)) for finish in finishes),
            reduced[0][0].group,
            regions,
            tuple(_ends(operands[at]).expand(regions[0].shape) for at in of_merge),
        )
        results = [result.substitute(renumbering) for result in results]
    return replace(
        bare,
        results=tuple(region for _, region in stored),
        epilogue=tuple(result.expression for result in results),
        operands=tuple(operands[at] for at in kept),
        full_size=tuple(full_size[at] for at in kept),
        finish=results[-1].finish if results else None,
        finish_group=results[-1].group if results else 1,
        reductions=reductions,
    )


def _renumbering(kept: Sequence[int]) -> dict[Expr, Expr]:
    return {operand(old): operand(new) for new, old in enumerate(kept)}


def _ends(region: Region) -> Region:
    """As (sample, channel). Its other axes have one element."""
    return region.permute((0, len(region.shape) - 1))
