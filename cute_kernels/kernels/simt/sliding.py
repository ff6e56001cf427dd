"""Depthwise fprop and dgrad that slide down a column, with the epilogue.

A thread holds its whole filter, and the sums of the rows of outputs that it has begun. Each step adds one row of pixels
to all of them, and finishes the oldest.
"""

from functools import partial
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute

from ...epilogue import scalar_count
from ...layouts.arithmetic import Index, choose
from ...specs.sliding import PAIR, SlidingArguments, SlidingSpec
from .. import access
from ..assembly import has_bit
from ..expression import evaluate_runs
from .columns import EXAMPLE_TRACKS, Column, Span, bits, computed_if, example_plane, locate, pairs
from .lines import multiply_add


class _Slide(NamedTuple):
    """What stays the same from step to step."""

    spec: SlidingSpec
    source: Column
    source_rows: Span
    height: Index  # rows of outputs
    weights: list[list]  # of each filter row
    results: list[Column]
    operands: list[Any]  # a column, or the values of an operand that is the same in every pixel
    scalars: tuple


def example_arguments(spec: SlidingSpec) -> SlidingArguments:
    plane, operands = example_plane(spec.dtype), tuple(map(example_plane, spec.operands))
    results = tuple(example_plane(result.dtype) for result in spec.results)
    threads, scalars = access.example_view(6, 2 + len(results) + len(operands)), (0.0,) * scalar_count(spec.epilogue)
    return SlidingArguments(plane, plane, results, operands, threads, 0, EXAMPLE_TRACKS, scalars)


@cute.kernel
def kernel(spec: cutlass.Constexpr, arguments: SlidingArguments) -> None:
    access.start(arguments)
    index = access.thread_index(spec.threads)
    if index < arguments.count:
        _compute_column(_prepare(spec, arguments, index))


def _prepare(spec: SlidingSpec, arguments: SlidingArguments, index: Index) -> _Slide:
    window = spec.window
    pixels, outputs, offsets = locate(window, arguments.tracks, arguments.threads, index)
    source_offset, filter_offset, *offsets = offsets
    source = Column.over(arguments.source, source_offset, pixels, window.pixels)
    filters = Column.whole(arguments.filters, filter_offset, window.taps)
    weights = [filters.floats(filters.load(row)) for row in range(window.rows)]
    results = [Column.over(*each, outputs, window.strip) for each in zip(arguments.results, offsets)]
    operands: list[Any] = []
    for plane, offset, per_pixel in zip(arguments.operands, offsets[len(results) :], spec.per_pixel):
        column = Column.over(plane, offset, outputs, window.strip) if per_pixel else Column.whole(plane, offset, 1)
        operands.append(column if per_pixel else column.floats(column.load(0)) * window.strip)
    return _Slide(spec, source, pixels.down, outputs.down.high, weights, results, operands, arguments.scalars)


@cute.jit
def _compute_column(slide: cutlass.Constexpr) -> None:
    last = slide.spec.window.rows - 1
    first = cutlass.min(slide.source_rows.low, last)  # the padding above the image would add only zeros
    sums, words = [access.zeros(PAIR * slide.spec.window.strip) for _ in range(last)], _load(slide, first)
    live = bits(cutlass.max(first - slide.height, 0), first)  # bit r: whether the column has the row at `step - r`
    for step in cutlass.range(first, slide.height + last, unroll=1):
        live = (live << 1) | choose(step < slide.height, 1, 0)
        sums, words = _step(slide, step, live, sums, words)


def _load(slide: _Slide, row: Index) -> access.Words:
    return slide.source.load(row, slide.source_rows.has(row))


def _step(slide: _Slide, step: Index, live: Index, sums: list[list], words: list) -> tuple[list[list], list]:
    """Adds one row of pixels to the sums. Returns the next sums and the next row's pixels.

    `sums[r]` is the output row that has had filter rows 0 to r. Shifting the sums is free, since a multiply-add may
    write a different register than it adds to. An output row outside the column is neither computed nor stored.
    """
    pixels, last = slide.source.floats(words), len(sums)
    before = [access.zeros(len(sums[0])), *sums]
    _finish_if(has_bit(live, last), partial(_finish, slide, step - last, pixels, before[last]))
    words, after = _load(slide, step + 1), list(sums)  # the other filter rows hide these loads' latency
    for row in reversed(range(last)):
        add = partial(_add_row, pixels, slide.weights[row], before[row])
        after[row] = computed_if(has_bit(live, row), add, sums[row])
    return after, words


def _add_row(pixels: list, weights: list, totals: list) -> list:
    strip = len(totals) // PAIR
    for tap in range(len(weights) // PAIR):
        totals = multiply_add(pairs(pixels, tap, strip), pairs(weights, tap) * strip, totals)
    return totals


@cute.jit
def _finish_if(condition: Any, finish: cutlass.Constexpr) -> None:
    if condition:
        finish()


def _finish(slide: _Slide, row: Index, pixels: list, totals: list) -> None:
    """Adds the filter's last row to a row of outputs, and stores its results."""
    operands = [each.floats(each.load(row)) if isinstance(each, Column) else each for each in slide.operands]
    totals = _add_row(pixels, slide.weights[-1], totals)
    for result, values in zip(
        slide.results, evaluate_runs(slide.spec.epilogue, totals, operands, scalars=slide.scalars)
    ):
        result.store(row, values)
