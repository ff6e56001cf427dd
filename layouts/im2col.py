"""The im2col view: from a GEMM's (pixel, k) to a place in an image.

Row `pixel` of the im2col matrix counts (image, d, h, w) over the outputs. Column `k` counts (tap, channel), with the
channels padded to the K step so that no step straddles two taps. Per-axis tuples are innermost first, as TMA's are.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from .arithmetic import Index, Wide, ceil_div, choose, within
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
        """A stride may skip some. Each tap reads a run of one residue's positions, and the runs come in order."""
        count, ends = 0, dict[int, int]()
        for tap in range(self.taps):
            first, residue = divmod(tap * self.dilation - self.padding, self.stride)
            end = min(first + self.outputs, ceil_div(self.extent - residue, self.stride))
            count += max(end - max(first, ends.get(residue, 0)), 0)
            ends[residue] = max(end, 0)
        return count


def pixels_read(axes: Sequence[Axis]) -> int:
    """Of one image."""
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

    def position(self, row: int, tap: int) -> int:
        return self.view().position(row, tap)

    def view(self, filter_step: int = 0) -> "AxisView":
        counts = FastDivmod.of(self.outputs), FastDivmod.of(self.taps)
        return AxisView(*counts, self.stride, self.lower, self.first_offset, self.offset_step, filter_step)

    def upper(self, axes: int) -> int:
        """The upper corner. Of the `stride` values that end the walk after the same base, the nearest to legal."""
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

    def start(self, output: Index) -> Index:
        """The filter's base, which is negative in the padding."""
        return self.lower + output * self.stride

    def offset(self, tap: Index) -> Index:
        return self.first_offset + tap * self.offset_step

    def position(self, output: Index, tap: Index) -> Index:
        return self.start(output) + self.offset(tap)


class Pixel(NamedTuple):
    start: tuple[Index, ...]
    image: Index


class Tap(NamedTuple):
    channel: Index  # within the group
    offsets: tuple[Index, ...]
    filter: Index  # among the weight's flattened taps


class Im2colView(NamedTuple):
    axes: tuple[AxisView, ...]
    channels: FastDivmod  # of one group, padded to the K step
    rows: Index
    columns: Index
    first_filter: Index
    group_stride: Index  # channels from one group to the next
    total_channels: Index  # so this channel is out of bounds

    @classmethod
    def of(cls, walks: Sequence[Walk], images: int, padded_channels: int, groups: int = 1) -> "Im2colView":
        """With groups, the tensor must hold each group's channels padded with zeros."""
        rows = images * prod(walk.outputs for walk in walks)
        columns = padded_channels * prod(walk.taps for walk in walks)
        if max(rows, columns) >= INDEX_LIMIT:
            raise ValueError(f"an im2col view has under 2^31 rows and columns, not {rows} by {columns}")
        axes = tuple(walk.view(prod(inner.taps for inner in walks[:position])) for position, walk in enumerate(walks))
        return cls(axes, FastDivmod.of(padded_channels), rows, columns, 0, padded_channels, groups * padded_channels)

    def pixel(self, row: Index) -> Pixel:
        *outputs, image = unravel(row, [axis.outputs for axis in self.axes])
        return Pixel(tuple(axis.start(output) for axis, output in zip(self.axes, outputs)), image)

    def tap(self, column: Index) -> Tap:
        channel, *taps = unravel(column, [self.channels, *(axis.taps for axis in self.axes[:-1])])
        offsets = tuple(axis.offset(tap) for axis, tap in zip(self.axes, taps))
        return Tap(channel, offsets, self.first_filter + sum(t * axis.filter_step for axis, t in zip(self.axes, taps)))

    def coordinate(self, row: Index, column: Index, group: Index = 0, check_tail: bool = False) -> tuple[Index, ...]:
        """(c, (w, h, d), n, offsets), as the load instruction takes them.

        With `check_tail`, a column past the last tap keeps legal offsets and takes a channel out of bounds: zeros.
        """
        inside = column < self.columns if check_tail else True
        pixel, tap = self.pixel(row), self.tap(choose(inside, column, 0))
        channel = choose(inside, group * self.group_stride + tap.channel, self.total_channels)
        return channel, pixel.start, pixel.image, tap.offsets


class ImageBounds(NamedTuple):
    """What a tensor map would know of a (C, W, H, D, N) tensor, for threads that do TMA's work."""

    extents: tuple[Index, ...]
    channel_stride: Index | None  # None where the kernel is built for dense channels
    strides: tuple[Index, ...]  # in elements, from W up

    @classmethod
    def of(cls, extents: Sequence[int], strides: Sequence[int], dense_channels: bool = True) -> "ImageBounds":
        return cls(tuple(extents), None if dense_channels else Wide(strides[0]), tuple(map(Wide, strides[1:])))

    def covers(self, start: Sequence[Index], offsets: Sequence[Index]) -> Index:
        """Whether a tap lies on the image, and not in its padding."""
        inside: Index = True
        for base, offset, extent in zip(start, offsets, self.extents[1:]):
            inside = within(base + offset, extent) & inside
        return inside

    def locate(self, coordinate: tuple[Index, ...]) -> tuple[tuple[Index, ...], Index]:
        """The (c, w, h, d, n) element that an im2col coordinate names, and whether the tensor holds it."""
        channel, start, image, offsets = coordinate
        element = (channel, *(base + offset for base, offset in zip(start, offsets)), image)
        return element, self.covers(start, offsets) & within(channel, self.extents[0]) & within(image, self.extents[-1])
