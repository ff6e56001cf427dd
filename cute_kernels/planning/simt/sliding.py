"""Depthwise convolution on the sliding kernels. Tensors are (batch, rows, pixels, channels), in whole vectors."""

from collections.abc import Sequence
from itertools import compress
from math import prod
from typing import NamedTuple

from ...epilogue.operations import SINES
from ...layouts.arithmetic import Wide, ceil_div
from ...layouts.fast_divmod import INDEX_LIMIT, FastDivmod
from ...layouts.im2col import Axis
from ...specs.depthwise import MOST_TAPS
from ...specs.sliding import (
    PAIR,
    Plane,
    SlidingArguments,
    SlidingSpec,
    SlidingWgradArguments,
    SlidingWgradSpec,
    Track,
    Tracks,
    Window,
)
from ..contraction import Contraction, Pass
from ..plans import PlanBuilder, Traffic, scalars_of
from ..region import Region
from . import stencils
from .stencils import Mode

_FEWEST_TAPS = 5  # on each axis. Smaller filters are memory-bound, and the other kernels read wider vectors.
_MOST_OPERANDS = 3
_STARTING_ROWS = 2  # starting a column takes about as many instructions as this many rows of it
_ENOUGH_TURNS = 8  # CTAs for each SM, beyond which a last, partly empty wave matters little
_ROWS_PER_PARTIAL = 2  # at least, or writing the partials would cost more than the extra threads gain


class _Columns(NamedTuple):
    """How the columns cover one image."""

    window: Window
    tracks: Tracks
    extents: tuple[int, ...]  # strips and phases down, then the same across

    def modes(self, tensors: Sequence[Region]) -> list[Mode]:
        channels = tensors[0].shape[-1] // PAIR, [PAIR * tensor.strides[-1] for tensor in tensors]
        return [*((extent, [0] * len(tensors)) for extent in self.extents), channels]


def can_slide(contraction: Contraction, tensors: Sequence[Region]) -> bool:
    """Whether the sliding kernels can run it. `tensors` are those with pixels, in the kernels' form."""
    axes = contraction.axes
    if len(axes) != 2 or contraction.group_features > 1 or contraction.dtype == "float32" or contraction.reductions:
        return False
    return (
        all(axis.stride == 1 and _FEWEST_TAPS <= axis.taps <= MOST_TAPS for axis in axes)
        and _epilogue_fits(contraction)
        and all(abs(_gap(tensor, axes[-1].dilation)) < INDEX_LIMIT for tensor in tensors)
    )


def _epilogue_fits(contraction: Contraction) -> bool:
    """A 7x7 filter leaves registers for one result, and one 16-bit operand that differs from pixel to pixel.

    It leaves none for reducing the argument of a sine.
    """
    if any(expression.operations & SINES for expression in contraction.epilogue):
        return False
    pixel_bytes = sum(each.element_bytes for each in compress(contraction.operands, _per_pixel(contraction)))
    return len(contraction.results) == 1 and len(contraction.operands) <= _MOST_OPERANDS and pixel_bytes <= 2


def plan_pixels(
    builder: PlanBuilder, contraction: Contraction, source: Region, filters: Region, written: Sequence[Region]
) -> None:
    """`written` are the results and then the operands."""
    axes = list(contraction.axes)
    if contraction.computes is Pass.DGRAD:
        axes, filters = list(map(stencils.mirrored, axes)), stencils.flipped(stencils.flipped(filters, 1), 2)
    columns, dilation = _cover(builder, axes, source, 1), axes[-1].dilation
    dtypes = tuple(operand.dtype for operand in contraction.operands)
    spec = SlidingSpec(contraction.dtype, columns.window, contraction.typed_epilogue, dtypes, _per_pixel(contraction))
    tensors = [source, filters.expand((source.shape[0], *filters.shape[1:])), *written]
    modes = columns.modes(tensors)
    for batch in stencils.batches(tensors, modes):
        threads, count = stencils.view([stencils.images(batch), *modes])
        planes = tuple(_plane(tensor, dilation) for tensor in batch[2:])
        inputs = _plane(batch[0], dilation), _plane(batch[1])
        outputs = planes[: len(spec.results)], planes[len(spec.results) :]
        arguments = SlidingArguments(*inputs, *outputs, threads, count, columns.tracks, scalars_of(spec.epilogue))
        builder.launch(spec, ceil_div(count, spec.threads), arguments, "depthwise convolution", Traffic.of(batch))


def plan_partials(builder: PlanBuilder, contraction: Contraction, image: Region, features: Region) -> Region:
    """Returns wgrad's partials, as (part, rows, taps, channels)."""
    columns, channels = _cover(builder, contraction.axes, image, _ROWS_PER_PARTIAL), image.shape[-1]
    spec, modes = SlidingWgradSpec(contraction.dtype, columns.window), columns.modes((image, features))
    batches = stencils.batches((image, features), modes)
    one_wave = builder.gpu.sm_count * spec.resident_ctas * spec.threads // (channels // PAIR)
    parts = max(min(one_wave, batches[0][0].shape[0] * prod(columns.extents)), 1)
    partials = builder.workspace((len(batches) * parts, spec.window.rows, spec.window.taps, channels), "float32")
    threads = stencils.view([(parts, [partials.strides[0]]), (channels // PAIR, [PAIR])])
    for number, batch in enumerate(batches):
        own, dilation = partials.narrow(0, number * parts, parts), contraction.axes[-1].dilation
        planes = _plane(batch[0], dilation), _plane(batch[1], dilation), _plane(own)
        places = stencils.view([stencils.images(batch), *modes])
        arguments = SlidingWgradArguments(*planes, *threads, *places, columns.tracks)
        traffic = Traffic.of((*batch, own))
        builder.launch(spec, ceil_div(arguments.count, spec.threads), arguments, "depthwise wgrad", traffic)
    return partials


def _cover(builder: PlanBuilder, axes: Sequence[Axis], source: Region, lowest: int) -> _Columns:
    rows, line = axes
    across = stencils.gathering(line, source.element_bytes)
    phases = min(rows.dilation, rows.outputs) * across.phases
    threads = source.shape[0] * phases * across.strips * source.shape[-1] // PAIR
    height = _height(ceil_div(rows.outputs, rows.dilation), lowest, threads, builder.gpu.sm_count)
    down = stencils.in_strips(rows, height)
    tracks = (Track(each.image, each.features, FastDivmod.of(each.image.step)) for each in (down, across))
    window = Window(rows.taps, line.taps, across.stencil.strip)
    return _Columns(window, Tracks._make((*tracks, height)), (down.strips, down.phases, across.strips, across.phases))


def _height(rows: int, lowest: int, threads: int, sm_count: int) -> int:
    """The column height that gives the busiest SM the least work, and is not much below `lowest` rows."""
    one_turn = sm_count * SlidingSpec.threads

    def duration(height: int) -> int:
        turns = max(ceil_div(threads * ceil_div(rows, height), one_turn), SlidingSpec.resident_ctas)
        return turns * (height + _STARTING_ROWS)

    most_pieces = max(min(rows // lowest, ceil_div(_ENOUGH_TURNS * one_turn, threads)), 1)
    return min((ceil_div(rows, pieces) for pieces in range(1, most_pieces + 1)), key=duration)


def _per_pixel(contraction: Contraction) -> tuple[bool, ...]:
    return tuple(full or prod(each.shape[1:-1]) > 1 for each, full in zip(contraction.operands, contraction.full_size))


def _gap(region: Region, dilation: int) -> int:
    return region.strides[2] * dilation * region.element_bytes


def _plane(region: Region, dilation: int = 1) -> Plane:
    return Plane(region.pointer, Wide(region.strides[1]), Wide(region.strides[2]), _gap(region, dilation))
