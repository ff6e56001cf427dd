"""Depthwise fprop and dgrad, with the epilogue.

A thread loads each pixel under its strip once per filter row, and applies it to every output that reads it. Threads on
neighbouring rows find each other's pixels in L1.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute

from ...epilogue import scalar_count
from ...layouts.arithmetic import Index
from ...specs.depthwise import DepthwiseArguments, DepthwiseSpec, Line, OuterAxis, Stencil
from ...specs.simt import RUN
from .. import access
from ..expression import evaluate_runs
from .lines import EXAMPLE_AXIS, EXAMPLE_RULER, Strip, example_line, moved, multiply_add


class _Row(NamedTuple):
    """A row of the filter, and the source's pixels under it."""

    pixels: Strip
    weights: Line

    def moved(self, pixel_offset: Index, weight_offset: Index) -> "_Row":
        return _Row(
            self.pixels._replace(line=moved(self.pixels.line, pixel_offset)), moved(self.weights, weight_offset)
        )

    def chunk(self, stencil: Stencil, number: Index) -> "_Row":
        first = self.pixels.first + number * stencil.chunk_shift * self.pixels.ruler.step
        return _Row(self.pixels._replace(first=first), moved(self.weights, number * stencil.chunk * self.weights.pitch))


def example_arguments(spec: DepthwiseSpec) -> DepthwiseArguments:
    line, operands = example_line(spec.dtype), tuple(map(example_line, spec.operands))
    results, axes = tuple(example_line(result.dtype) for result in spec.results), (EXAMPLE_AXIS,) * spec.outer_axes
    threads = access.example_view(spec.outer_axes + 5, 2 + len(results) + len(operands))
    scalars = (0.0,) * scalar_count(spec.epilogue)
    return DepthwiseArguments(line, line, results, operands, threads, 0, EXAMPLE_RULER, EXAMPLE_RULER, axes, scalars)


@cute.kernel
def kernel(spec: cutlass.Constexpr, arguments: DepthwiseArguments) -> None:
    access.start(arguments)
    index = access.thread_index(spec.threads)
    if index < arguments.count:
        _compute_strip(spec, arguments, index)


def _compute_strip(spec: DepthwiseSpec, arguments: DepthwiseArguments, index: Index) -> None:
    coordinate = arguments.threads.coordinate(index)
    _, *outputs, _, phase, strip, _ = coordinate
    tensors = (arguments.source, arguments.filters, *arguments.results, *arguments.operands)
    source, filters, *others = map(moved, tensors, access.offsets(arguments.threads, coordinate))

    row = _Row(Strip.at(source, arguments.reads, phase, strip), filters)
    totals = [access.zeros(RUN) for _ in range(spec.stencil.strip)]
    totals = _add_rows(spec.stencil, list(zip(arguments.outer, outputs)), row, totals)

    strips = [Strip.at(line, arguments.writes, phase, strip) for line in others]
    _finish(spec, totals, strips[: len(spec.epilogue)], strips[len(spec.epilogue) :], arguments.scalars)


def _add_rows(stencil: Stencil, axes: list[tuple[OuterAxis, Index]], row: _Row, totals: list) -> list:
    return _add_taps_of_axis(stencil, axes, row, totals) if axes else _add_row(stencil, row, totals)


@cute.jit
def _add_taps_of_axis(stencil: cutlass.Constexpr, axes: list, row: _Row, totals: list) -> Any:
    axis, output = axes[-1]
    for tap in cutlass.range(axis.view.taps.divisor, unroll=1):
        reach = axis.view.position(output, tap)
        position, missed = axis.spacing.divmod(reach)
        if (reach >= 0) & (missed == 0) & (position < axis.extent):
            totals = _add_rows(
                stencil, axes[:-1], _Row.moved(row, position * axis.pitch, tap * axis.filter_pitch), totals
            )
    return totals


@cute.jit
def _add_row(stencil: cutlass.Constexpr, row: _Row, totals: list) -> Any:
    chunks, rest = stencil.taps // stencil.chunk, stencil.taps % stencil.chunk
    for number in cutlass.range(chunks, unroll=1):
        totals = _add_taps(stencil, stencil.chunk, _Row.chunk(row, stencil, number), totals)
    return _add_taps(stencil, rest, _Row.chunk(row, stencil, chunks), totals)


def _add_taps(stencil: Stencil, taps: int, row: _Row, totals: list) -> list:
    readers, totals = stencil.readers(taps), list(totals)
    packed = [access.load_vectors(row.weights.pointer + tap * row.weights.pitch, RUN, True) for tap in range(taps)]
    pixels = row.pixels.load(readers)
    weights = [row.pixels.floats(words) for words in packed]
    for pixel, pairs in readers.items():
        values = row.pixels.floats(pixels[pixel])
        for output, tap in pairs:
            totals[output] = multiply_add(values, weights[tap], totals[output])
    return totals


def _finish(spec: DepthwiseSpec, totals: list, results: list[Strip], operands: list[Strip], scalars: tuple) -> None:
    # A load cannot move above a store that might alias it, so several outputs' operands are fetched together.
    together = max(spec.stencil.strip // max(len(operands), 1), 1)
    for first in range(0, len(totals), together):
        outputs = range(first, min(first + together, len(totals)))
        loaded = [operand.load(outputs) for operand in operands]
        for output in outputs:
            values = [operand.floats(words[output]) for operand, words in zip(operands, loaded)]
            for result, run in zip(results, evaluate_runs(spec.epilogue, totals[output], values, scalars=scalars)):
                words = access.from_floats(run, result.line.pointer.dtype)
                access.store_vectors(result.pointer(output), words, result.has(output))
