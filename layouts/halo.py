"""The halo view: a tile of outputs, the inputs under it with their border, and every tap as a shift within those.

A tile is made of strips of 16 pixels, the rows of one warp's MMA. In 1D the strips follow one another. In 2D and 3D
they lie one below the other in a single plane. In shared memory each of the halo's pixels is a row, and the tile's
im2col matrix is a layout over those rows:

    ((16, strips), (S, R)) : ((1, pitch), (dilation_w, dilation_h * pitch))

Per-axis tuples are innermost first, as TMA's are.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from .arithmetic import Index, ceil_div, round_up, within
from .dsl import UNBOUNDED, Coordinates, Layout, along, coordinates, cute
from .fast_divmod import FastDivmod, unravel

STRIP = 16
MAX_BOX_EXTENT = 256


@dataclass(frozen=True)
class Halo:
    """A halo's geometry, which is compiled into the kernel. Taps are numbered by their place in the halo."""

    strips: int
    taps: tuple[int, ...]  # of one phase
    dilations: tuple[int, ...]
    backward: bool = False  # in a dgrad the filter's last tap reads the first input

    @property
    def name(self) -> str:
        return "taps" + "x".join(f"{n}d{step}" if step > 1 else str(n) for n, step in zip(self.taps, self.dilations))

    @property
    def axes(self) -> int:
        return len(self.taps)

    @property
    def tile(self) -> tuple[int, ...]:
        """The tile's outputs along each axis."""
        return (STRIP * self.strips,) if self.axes == 1 else (STRIP, self.strips, 1)[: self.axes]

    @property
    def extents(self) -> tuple[int, ...]:
        """The width and height of what one stage holds: the tile and its border, in one plane."""
        reaches = ((taps - 1) * dilation for taps, dilation in zip(self.taps[:2], self.dilations))
        return tuple(outputs + reach for outputs, reach in zip(self.tile, reaches))

    @property
    def boxes(self) -> int:
        return ceil_div(self.extents[0], MAX_BOX_EXTENT) if self.axes == 1 else 1

    @property
    def box(self) -> tuple[int, ...]:
        """The pixels of one TMA load. If there are several, each is whole periods of the swizzle, of 8 rows."""
        return self.extents if self.boxes == 1 else (round_up(ceil_div(self.extents[0], self.boxes), 8),)

    @property
    def rows(self) -> int:
        """The rows of a stage in shared memory, one for each pixel."""
        return self.boxes * prod(self.box)

    @property
    def pitch(self) -> int:
        """Rows from one strip to the next."""
        return STRIP if self.axes == 1 else self.extents[0]

    def taps_along(self, axis: int) -> int:
        return self.taps[axis] if axis < self.axes else 1

    def lines(self, strips: int) -> int:
        """How many distinct strips of the halo `strips` neighbouring output strips read, over all vertical taps."""
        taps = self.taps_along(1)
        return strips + (taps - 1) * min(strips, self.dilations[1]) if taps > 1 else strips

    @property
    def layout(self) -> Layout:
        """From ((pixel, strip), (tap across, tap down)) to the row of the stage that it reads."""
        across, down = (*self.dilations, 0)[:2]
        shape = (STRIP, self.strips), (self.taps[0], self.taps_along(1))
        return cute.make_layout(shape, stride=((1, self.pitch), (across, down * self.pitch)))

    def outputs(self, corner: tuple[Index, ...]) -> Coordinates:
        """From (pixel, strip) to the im2col view's pixel (q, p, z, n), in the tile that starts at `corner`."""
        return coordinates(corner, (STRIP, self.strips), (along(0), along(0, STRIP) if self.axes == 1 else along(1)))

    def inputs(self, origin: tuple[Index, ...], channels: int) -> Coordinates:
        """From a stage's (row, channel) to the image's element (c, w, h, d, n), in the halo that starts at `origin`."""
        pixels = (self.rows,) if self.axes == 1 else self.extents
        return coordinates(origin, (pixels, channels), ((along(1), along(2))[: len(pixels)], along(0)))

    def tap(self, channel: Index, taps: Sequence[Index]) -> tuple[Index, ...]:
        """The im2col view's tap (c, s, r, t) for the halo's (across, down, deep)."""
        return channel, *(count - 1 - tap if self.backward else tap for count, tap in zip(self.taps, taps))


class UpsampledView(NamedTuple):
    """A small image that stands for some channels of a large one. Repeating a pixel is a mode of stride 0:

    (C, (2, W / 2), (2, H / 2), N) : (1, (0, stride_w), (0, stride_h), stride_n)
    """

    first: Index  # the large image's channel at which it starts
    channels: Index
    strides: tuple[Index, ...]  # in elements, from W up

    def holds(self, channel: Index) -> Index:
        return within(channel - self.first, self.channels)

    def offset(self, scales: Sequence[int], element: tuple[Index, ...]) -> Index:
        """Where the large image's element (c, w, h, d, n) lies in the small one."""
        (channel, *pixel), (*steps, sample) = element, self.strides
        shape = self.channels, *((scale, UNBOUNDED) for scale in scales), UNBOUNDED
        return cute.make_layout(shape, stride=(1, *((0, step) for step in steps), sample))(
            (channel - self.first, *pixel)
        )


class HaloView(NamedTuple):
    """How an image is cut into tiles."""

    tiles: tuple[FastDivmod, ...]  # of one image, along each axis
    extents: tuple[Index, ...]  # of the result

    @classmethod
    def of(cls, halo: Halo, outputs: Sequence[int], extents: Sequence[int]) -> "HaloView":
        """`outputs` are those of one phase."""
        return cls(tuple(map(FastDivmod.of, map(ceil_div, outputs, halo.tile))), tuple(extents))

    def layout(self, halo: Halo) -> Layout:
        """From a tile's coordinate to its first pixel (q, p, z, n)."""
        shape = (*(self.tiles[axis].divisor for axis in self._order), UNBOUNDED)
        return cute.make_layout(
            shape, stride=(*(along(axis, halo.tile[axis]) for axis in self._order), along(halo.axes))
        )

    def corner(self, halo: Halo, index: Index) -> tuple[Index, ...]:
        return self.layout(halo)(unravel(index, [self.tiles[axis] for axis in self._order]))

    @property
    def _order(self) -> list[int]:
        """Tiles are counted along depth first, where neighbours share the most inputs, then across, then down."""
        return [axis for axis in (2, 0, 1) if axis < len(self.tiles)]
