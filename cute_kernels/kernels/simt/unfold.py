"""Writes out the im2col matrix of an image with too few channels to feed an MMA.

A thread keeps one 16-byte vector of columns, decodes them once, and then walks down the pixels.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int64

from ...layouts.arithmetic import Index, choose
from ...layouts.device import image_layout
from ...layouts.fast_divmod import FastDivmod
from ...layouts.im2col import Axis, Im2colView, ImageBounds, Walk
from ...layouts.linear import VECTOR_BYTES
from ...specs.simt import UnfoldArguments, UnfoldSpec
from .. import access
from ..types import example_pointer

_NOWHERE = -(2**30)  # an offset that takes any pixel of a launch out of the image


class _Place(NamedTuple):
    """A pixel's start or a tap's offsets, and how far it moves in the image. The layout is linear, so the two add."""

    positions: tuple[Index, ...]
    offset: Index


def example_arguments(spec: UnfoldSpec) -> UnfoldArguments:
    pointer = example_pointer(access.BITS_DTYPE[spec.element_bytes], spec.element_bytes)
    view, ones = Im2colView.of([Walk.forward(Axis(1, 1, 1, 1, 1, 0))] * spec.rank, 1, 1), (1,) * (spec.rank + 2)
    return UnfoldArguments(pointer, pointer, view, ImageBounds.of(ones, ones, False), FastDivmod.of(1), 0)


@cute.kernel
def kernel(spec: cutlass.Constexpr, arguments: UnfoldArguments) -> None:
    width = VECTOR_BYTES // spec.element_bytes
    pixel, vector = arguments.vectors.divmod(access.thread_index(spec.threads))
    columns = [_column(arguments, vector * width + index) for index in range(width)]
    access.start(arguments)
    if pixel < arguments.pixel_step:
        while pixel < arguments.view.rows:
            row = _row(arguments, pixel)
            words = access.pack([_load(arguments, row, column) for column in columns], spec.element_bytes)
            offset = (Int64(pixel) * arguments.vectors.divisor + vector) * width
            access.store_vectors(arguments.destination + offset, words, True)
            pixel += arguments.pixel_step


def _column(arguments: UnfoldArguments, column: Index) -> _Place:
    channel, (first, *others), _ = arguments.view.tap(column)
    offsets = (choose(column < arguments.view.columns, first, _NOWHERE), *others)
    return _Place(offsets, image_layout(arguments.bounds)((channel, *offsets, 0)))


def _row(arguments: UnfoldArguments, pixel: Index) -> _Place:
    start, image = arguments.view.pixel(pixel)
    return _Place(start, image_layout(arguments.bounds)((0, *start, image)))


def _load(arguments: UnfoldArguments, row: _Place, column: _Place) -> Any:
    pointer = arguments.image + (row.offset + column.offset)
    inside = arguments.bounds.covers(row.positions, column.positions)
    return access.load(pointer, access.element_bytes(pointer), inside)[0]
