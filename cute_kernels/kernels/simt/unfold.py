"""Lays the filter window of each output pixel out as one row, for images with too few channels to feed an MMA.

A thread keeps one 16-byte vector of columns, decodes them once, and then walks down the pixels.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int64

from ...layouts.arithmetic import Index, Wide, choose
from ...layouts.fast_divmod import FastDivmod, unravel
from ...layouts.linear import VECTOR_BYTES
from ...specs.simt import UnfoldArguments, UnfoldedAxis, UnfoldSpec
from .. import access
from ..types import example_pointer

_NOWHERE = -(2**30)  # a displacement that takes any pixel of a launch out of the image


class _Place(NamedTuple):
    """A position along each axis, or a displacement, and its offset in the image."""

    positions: list[Index]
    offset: Index


def example_arguments(spec: UnfoldSpec) -> UnfoldArguments:
    pointer = example_pointer(access.BITS_DTYPE[spec.element_bytes], spec.element_bytes)
    one, rank = FastDivmod.of(1), spec.rank
    axes = (UnfoldedAxis(0, 0, 0, 0, Wide(0)),) * rank
    return UnfoldArguments(pointer, pointer, axes, Wide(0), Wide(0), (one,) * (rank + 1), (one,) * rank, one, 0, 0)


@cute.kernel
def kernel(spec: cutlass.Constexpr, arguments: UnfoldArguments) -> None:
    width = VECTOR_BYTES // spec.element_bytes
    pixel, vector = arguments.vectors.divmod(access.thread_index(spec.threads))
    columns = [_decode_column(arguments, vector * width + index) for index in range(width)]
    access.start(arguments)
    if pixel < arguments.pixel_step:
        while pixel < arguments.pixels:
            corner = _decode_pixel(arguments, pixel)
            words = access.pack([_load(arguments, corner, column) for column in columns], spec.element_bytes)
            offset = (Int64(pixel) * arguments.vectors.divisor + vector) * width
            access.store_vectors(arguments.destination + offset, words, True)
            pixel += arguments.pixel_step


def _place(arguments: UnfoldArguments, positions: list[Index], offset: Index) -> _Place:
    return _Place(positions, sum((position * axis.pitch for position, axis in zip(positions, arguments.axes)), offset))


def _decode_column(arguments: UnfoldArguments, column: Index) -> _Place:
    channel, *taps, beyond = unravel(column, arguments.window)
    positions = [tap * axis.dilation for tap, axis in zip(taps, arguments.axes)]
    positions[0] = choose(beyond == 0, positions[0], _NOWHERE)
    return _place(arguments, positions, channel * arguments.channel_pitch)


def _decode_pixel(arguments: UnfoldArguments, pixel: Index) -> _Place:
    *outputs, image = unravel(pixel, arguments.outputs)
    positions = [output * axis.stride - axis.padding for output, axis in zip(outputs, arguments.axes)]
    return _place(arguments, positions, image * arguments.batch_pitch)


def _load(arguments: UnfoldArguments, corner: _Place, column: _Place) -> Any:
    inside = cutlass.Boolean(True)
    for start, displacement, axis in zip(corner.positions, column.positions, arguments.axes):
        inside &= access.within(start + displacement, axis.extent)
    pointer = arguments.image + (corner.offset + column.offset)
    return access.load(pointer, access.element_bytes(pointer), inside)[0]
