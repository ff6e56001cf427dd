"""Depthwise wgrad that slides down columns, as float32 partials.

A thread holds the sums of a whole filter, and the last few rows of the features' gradient. Each step multiplies one row
of pixels by all of them. The thread adds a fixed share of the columns to its sums.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from ...layouts.arithmetic import Index, choose
from ...specs.sliding import PAIR, SlidingWgradArguments, SlidingWgradSpec, Window
from .. import access
from ..assembly import has_bit
from .columns import EXAMPLE_TRACKS, Area, Column, computed_if, example_plane, locate, pairs
from .lines import multiply_add


class _Slide(NamedTuple):
    """What stays the same down one column."""

    image: Column
    features: Column
    pixels: Area
    outputs: Area


class _History(NamedTuple):
    """Which outputs exist, in each of the last eight rows: a byte a row, the latest in the lowest.

    One instruction turns a byte into predicates, where testing each output against the image's edge takes six.
    """

    low: Index
    high: Index

    def after(self, mask: Index) -> "_History":
        return _History((self.low << 8) | mask, (self.high << 8) | ((self.low >> 24) & 0xFF))

    def has(self, age: int, output: int) -> Any:
        return has_bit(self[age // 4], 8 * (age % 4) + output)


class _Rows(NamedTuple):
    """What one step hands to the next."""

    gradients: list[list]  # of the rows before, latest first
    history: _History
    pixel_words: access.Words  # the next step's rows, whose loads are in flight
    gradient_words: access.Words


def example_arguments(spec: SlidingWgradSpec) -> SlidingWgradArguments:
    planes = map(example_plane, (spec.dtype, spec.dtype, "float32"))
    threads, columns = access.example_view(2, 1), access.example_view(6, 2)
    return SlidingWgradArguments._make((*planes, threads, 0, columns, 0, EXAMPLE_TRACKS))


@cute.kernel
def kernel(spec: cutlass.Constexpr, arguments: SlidingWgradArguments) -> None:
    access.start(arguments)
    index = access.thread_index(spec.threads)
    if index < arguments.count:
        _compute_partial(spec.window, arguments, index)


def _compute_partial(window: Window, arguments: SlidingWgradArguments, index: Index) -> None:
    sums = _sum_columns(window, arguments, index)
    (offset,) = arguments.threads.offsets(arguments.threads.coordinate(index))
    partials = Column.whole(arguments.partials, offset, window.taps)
    for row, totals in enumerate(sums):
        partials.store(row, totals)


@cute.jit
def _sum_columns(window: cutlass.Constexpr, arguments: SlidingWgradArguments, index: Index) -> Any:
    sums = [access.zeros(PAIR * window.taps) for _ in range(window.rows)]
    while index < arguments.column_count:
        sums = _add_column(window, _prepare(window, arguments, index), sums)
        index += arguments.count
    return sums


def _prepare(window: Window, arguments: SlidingWgradArguments, index: Index) -> _Slide:
    pixels, outputs, (image_offset, feature_offset) = locate(window, arguments.tracks, arguments.columns, index)
    image = Column.over(arguments.image, image_offset, pixels, window.pixels)
    return _Slide(image, Column.over(arguments.features, feature_offset, outputs, window.strip), pixels, outputs)


@cute.jit
def _add_column(window: cutlass.Constexpr, slide: cutlass.Constexpr, sums: list) -> Any:
    gradients = [access.zeros(PAIR * window.strip) for _ in range(window.rows - 1)]
    rows = _Rows(gradients, _History(Int32(0), Int32(0)), _load_pixels(slide, 0), _load_gradients(slide, 0))
    for step in cutlass.range(slide.pixels.down.high, unroll=1):
        sums, rows = _step(slide, step, sums, rows)
    return sums


def _load_pixels(slide: _Slide, row: Index, previous: access.Words | None = None) -> access.Words:
    """Loads a row into the registers of `previous`. They need no clearing: the padding at the sides is still zero."""
    return slide.image.load(row, slide.pixels.down.has(row), previous)


def _load_gradients(slide: _Slide, row: Index, previous: access.Words | None = None) -> access.Words:
    return slide.features.load(row, row < slide.outputs.down.high, previous)


def _step(slide: _Slide, step: Index, sums: list[list], rows: _Rows) -> tuple[list[list], _Rows]:
    """Filter row r multiplies this step's pixels by the gradients of r steps ago."""
    pixels, sums = slide.image.floats(rows.pixel_words), list(sums)
    history = rows.history.after(choose(step < slide.outputs.down.high, slide.features.mask, 0))
    used = _History(*(choose(step >= slide.pixels.down.low, word, 0) for word in history))  # padding adds nothing

    def add(row: int, gradients: list) -> None:
        compute = partial(_add_row, pixels, gradients, partial(used.has, row), sums[row])
        sums[row] = computed_if(used.has(row, 0), compute, sums[row])

    # The oldest row goes first, which frees its registers for the latest.
    add(len(rows.gradients), rows.gradients[-1])
    gradients = [slide.features.floats(rows.gradient_words), *rows.gradients[:-1]]
    words = _load_pixels(slide, step + 1, rows.pixel_words), _load_gradients(slide, step + 1, rows.gradient_words)
    for row in reversed(range(len(gradients))):
        add(row, gradients[row])
    return sums, _Rows(gradients, history, *words)


def _add_row(pixels: list, gradients: list, exists: Callable[[int], Any], totals: list) -> list:
    """Accumulates one filter row's gradients. The first output is known to exist, so it has no predicate."""
    taps, guards = len(totals) // PAIR, [None, *map(exists, range(1, len(gradients) // PAIR))]
    for output, guard in enumerate(guards):
        totals = multiply_add(pairs(pixels, output, taps), pairs(gradients, output) * taps, totals, guard)
    return totals
