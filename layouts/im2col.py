"""The im2col view: a convolution's input as the matrix that its GEMM reads, without building that matrix.

It is one CuTe layout with basis strides, from (pixel, tap, group) to the image's (c, w, h, n). In 2D:

    ((Q, P, N), (C, S, R), G) : ((stride_w@1, stride_h@2, 1@3), (1@0, dilation_w@1, dilation_h@2), C@0)

Its origin is the image's lower corner, which is negative in the padding. C is padded to the K step, so that no step
straddles two taps. Per-axis tuples are innermost first, as TMA's are.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from .arithmetic import Index, Wide, ceil_div, choose
from .dsl import UNBOUNDED, Coordinates, Layout, along, coordinates, cute
from .fast_divmod import INDEX_LIMIT, FastDivmod, unravel
from .tensor_map import MAX_TRAVERSAL_STRIDE, Box, Im2colMap, corner_range, legal_strides, offset_range


class Axis(NamedTuple):
    """One spatial axis of a convolution: output q, under tap r, reads input `q * stride + r * dilation - padding`."""

    extent: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    padding: int  # before the first input; the padding after the last follows from `outputs`

    @property
    def inputs_read(self) -> int:
        """How many inputs some tap reads. Each tap reads a run of positions of one residue modulo the stride."""
        count, ends = 0, dict[int, int]()
        for tap in range(self.taps):
            first, residue = divmod(tap * self.dilation - self.padding, self.stride)
            end = min(first + self.outputs, ceil_div(self.extent - residue, self.stride))
            count += max(end - max(first, ends.get(residue, 0)), 0)
            ends[residue] = max(end, 0)
        return count


def pixels_read(axes: Sequence[Axis]) -> int:
    """How many pixels of one image some tap reads."""
    return prod(axis.inputs_read for axis in axes)


class Walk(NamedTuple):
    """On one axis, row q under tap r reads `lower + q * stride + first_offset + r * offset_step`."""

    extent: int
    outputs: int
    taps: int
    stride: int
    lower: int
    first_offset: int
    offset_step: int
    max_offset: int

    @classmethod
    def forward(cls, axis: Axis) -> "Walk":
        """Over the input: fprop and wgrad."""
        reach = (axis.taps - 1) * axis.dilation
        return cls(axis.extent, axis.outputs, axis.taps, axis.stride, -axis.padding, 0, axis.dilation, reach)

    @classmethod
    def backward(cls, axis: Axis) -> "Walk":
        """Over the output, for a stride of 1: dgrad. Offsets are unsigned, so the taps count them down."""
        reach = (axis.taps - 1) * axis.dilation
        return cls(axis.outputs, axis.extent, axis.taps, 1, axis.padding - reach, reach, -axis.dilation, reach)

    def view(self, filter_step: int = 0) -> "AxisView":
        counts = FastDivmod.of(self.outputs), FastDivmod.of(self.taps)
        return AxisView(*counts, self.stride, self.lower, self.first_offset, self.offset_step, filter_step)

    def upper(self, axes: int) -> int:
        """TMA's upper corner. Any of `stride` values gives the same last output; this is the nearest to TMA's range."""
        tightest = self.lower + (self.outputs - 1) * self.stride + 1 - self.extent
        return min(max(tightest, corner_range(axes)[0]), tightest + self.stride - 1)


def exceeded_limit(walks: Sequence[Walk]) -> str | None:
    """Why TMA's im2col mode cannot make these walks, or None if it can."""
    axes = len(walks)
    for walk in walks:
        if walk.stride > MAX_TRAVERSAL_STRIDE:
            return f"stride {walk.stride} is above {MAX_TRAVERSAL_STRIDE}"
        for corner in (walk.lower, walk.upper(axes)):
            if corner not in corner_range(axes):
                return f"corner {corner} is outside {corner_range(axes)}"
        if walk.max_offset not in offset_range(axes):
            return f"filter offset {walk.max_offset} is outside {offset_range(axes)}"
    return None


def im2col_map(
    element: str,
    extents: Sequence[int],
    strides: Sequence[int],
    walks: Sequence[Walk],
    box: Box,
    driver_type: str | None = None,
) -> Im2colMap:
    """A map over a (C, W, H, D, N) tensor whose boxes have a row for each pixel. Strides are in elements."""
    return Im2colMap(
        element=element,
        driver_type=driver_type,
        extents=tuple(extents),
        strides=legal_strides(element, extents, strides),
        element_strides=(1, *(walk.stride for walk in walks), 1),
        lower=tuple(walk.lower for walk in walks),
        upper=tuple(walk.upper(len(walks)) for walk in walks),
        channels=box.columns,
        pixels=box.rows,
        swizzle=box.swizzle,
        swizzle_atom=box.swizzle_atom,
    )


class AxisView(NamedTuple):
    """A walk as launch arguments."""

    outputs: FastDivmod
    taps: FastDivmod
    stride: Index
    lower: Index
    first_offset: Index
    offset_step: Index
    filter_step: Index  # from one tap to the next, among the weight's flattened taps

    @property
    def positions(self) -> Coordinates:
        """This axis of the im2col view alone, from (output, tap) to a position."""
        shape = self.outputs.divisor, self.taps.divisor
        return coordinates(self.lower + self.first_offset, shape, (self.stride, self.offset_step))


class Im2colView(NamedTuple):
    axes: tuple[AxisView, ...]
    channels: FastDivmod  # of one group, padded to the K step
    rows: Index
    columns: Index
    first_filter: Index  # among the weight's flattened taps; only a phase starts past 0
    group_stride: Index  # channels from one group to the next
    total_channels: Index  # of all groups; as a coordinate, the first channel that is out of bounds

    @classmethod
    def of(cls, walks: Sequence[Walk], images: int, padded_channels: int, groups: int = 1) -> "Im2colView":
        """With groups, the tensor must hold each group's channels padded with zeros."""
        rows = images * prod(walk.outputs for walk in walks)
        columns = padded_channels * prod(walk.taps for walk in walks)
        if max(rows, columns) >= INDEX_LIMIT:
            raise ValueError(f"an im2col view has under 2^31 rows and columns, not {rows} by {columns}")
        axes = tuple(walk.view(prod(inner.taps for inner in walks[:position])) for position, walk in enumerate(walks))
        return cls(axes, FastDivmod.of(padded_channels), rows, columns, 0, padded_channels, groups * padded_channels)

    @property
    def matrix(self) -> Coordinates:
        """From (pixel, tap, group) to the element (c, w, h, d, n) of the image."""
        return cute.make_tensor((0, *(axis.lower + axis.first_offset for axis in self.axes), 0), self.layout)

    @property
    def layout(self) -> Layout:
        pixels, taps, group = self._shape
        per_pixel = (*(along(at, axis.stride) for at, axis in enumerate(self.axes, 1)), along(1 + len(self.axes)))
        per_tap = (along(0), *(along(at, axis.offset_step) for at, axis in enumerate(self.axes, 1)))
        return cute.make_layout((pixels, taps, group), stride=(per_pixel, per_tap, along(0, self.group_stride)))

    def weights(self, k_major: bool) -> Coordinates:
        """The other operand, from (n, tap, group) to its tensor map's (contiguous, other, flattened tap, group)."""
        (n, k), (_, taps, group) = (1, 0) if k_major else (0, 1), self._shape
        per_tap = (along(k), *(along(2, axis.filter_step) for axis in self.axes))
        return coordinates((0, 0, self.first_filter, 0), (UNBOUNDED, taps, group), (along(n), per_tap, along(3)))

    def pixel(self, row: Index) -> tuple[Index, ...]:
        """Splits a row into (q, p, z, n). CuTe could do that itself, but with true divisions."""
        return unravel(row, [axis.outputs for axis in self.axes])

    def tap(self, column: Index) -> tuple[Index, ...]:
        """Splits a column into (c, s, r, t)."""
        return unravel(column, [self.channels, *(axis.taps for axis in self.axes[:-1])])

    def for_tma(self, row: Index, column: Index, group: Index = 0, check_tail: bool = False) -> tuple[Index, ...]:
        """An element of `matrix` as TMA takes it, with the pixel's and the tap's parts apart: (c, base, n, offsets).

        With `check_tail`, a column past the last tap keeps legal offsets and gets a channel out of bounds: zeros.
        """
        inside, layout = column < self.columns if check_tail else True, self.layout
        bases = cute.make_tensor((0, *(axis.lower for axis in self.axes), 0), layout)
        moves = cute.make_tensor((0, *(axis.first_offset for axis in self.axes), 0), layout)
        _, *base, image = bases[self.pixel(row), 0, 0]
        channel, *offsets, _ = moves[0, self.tap(choose(inside, column, 0)), group]
        return choose(inside, channel, self.total_channels), tuple(base), image, tuple(offsets)

    @property
    def _shape(self) -> tuple[Index, ...]:
        # A kernel never reads the counts of images and groups, so the compiler drops these two divisions.
        images, groups = self.pixel(self.rows)[-1], self.channels.divmod(self.total_channels)[0]
        pixels = (*(axis.outputs.divisor for axis in self.axes), images)
        return pixels, (self.channels.divisor, *(axis.taps.divisor for axis in self.axes)), groups


class ImageBounds(NamedTuple):
    """What a tensor map would know of a (C, W, H, D, N) tensor, for threads that do TMA's work."""

    extents: tuple[Index, ...]
    channel_stride: Index | None  # None where the kernel is built for dense channels
    strides: tuple[Index, ...]  # in elements, from W up

    @classmethod
    def of(cls, extents: Sequence[int], strides: Sequence[int], dense_channels: bool = True) -> "ImageBounds":
        return cls(tuple(extents), None if dense_channels else Wide(strides[0]), tuple(map(Wide, strides[1:])))

    @property
    def layout(self) -> Layout:
        """From an element (c, w, h, d, n) to a 64-bit offset."""
        channel = 1 if self.channel_stride is None else self.channel_stride
        return cute.make_layout(self.extents, stride=(channel, *self.strides))
