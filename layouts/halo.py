"""The halo view: a tile of outputs, the inputs under it and their border, and every tap as a shift within those.

A tile is made of strips of 16 pixels, the rows of one warp's MMA. In 1D the strips follow one another. In 2D and 3D
they lie one below the other in a single plane. Per-axis tuples are innermost first, as TMA's are.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from .arithmetic import Index, ceil_div, round_up
from .fast_divmod import FastDivmod, unravel
from .im2col import Im2colView

STRIP = 16
MAX_BOX_EXTENT = 256


@dataclass(frozen=True)
class Halo:
    """All that is fixed when a kernel is built. Its taps are numbered by their place in the halo, not in the filter."""

    strips: int
    taps: tuple[int, ...]
    dilations: tuple[int, ...]
    backward: bool = False  # in a dgrad the filter's last tap reads the first input

    @property
    def axes(self) -> int:
        return len(self.taps)

    @property
    def tile(self) -> tuple[int, ...]:
        """Its outputs along each axis."""
        return (STRIP * self.strips,) if self.axes == 1 else (STRIP, self.strips, 1)[: self.axes]

    @property
    def extents(self) -> tuple[int, ...]:
        """Of what is loaded at once: the tile and its border, in one plane."""
        reaches = ((taps - 1) * dilation for taps, dilation in zip(self.taps[:2], self.dilations))
        return tuple(outputs + reach for outputs, reach in zip(self.tile, reaches))

    @property
    def boxes(self) -> int:
        return ceil_div(self.extents[0], MAX_BOX_EXTENT) if self.axes == 1 else 1

    @property
    def box(self) -> tuple[int, ...]:
        """The pixels of one TMA load. A box that another follows must end where the swizzle's pattern does."""
        return self.extents if self.boxes == 1 else (round_up(ceil_div(self.extents[0], self.boxes), 8),)

    @property
    def rows(self) -> int:
        """In shared memory, where each pixel has one."""
        return self.boxes * prod(self.box)

    @property
    def pitch(self) -> int:
        """Rows from one strip to the next."""
        return STRIP if self.axes == 1 else self.extents[0]

    def taps_along(self, axis: int) -> int:
        return self.taps[axis] if axis < self.axes else 1

    def line(self, strip: int, tap: int) -> int:
        """The strip of the halo that a strip of outputs reads under a vertical tap. Many pairs share one."""
        return strip + (tap * self.dilations[1] if tap else 0)

    def lines(self, strips: int) -> list[int]:
        """All that so many neighbouring strips read."""
        return sorted({self.line(strip, tap) for strip in range(strips) for tap in range(self.taps_along(1))})

    def row(self, line: Index, pixel: Index = 0, tap: Index = 0) -> Index:
        """What a pixel of a line reads under a horizontal tap."""
        return line * self.pitch + pixel + tap * self.dilations[0]

    def output(self, corner: Sequence[Index], strip: Index, pixel: Index = 0) -> tuple[Index, ...]:
        """The position of a strip's pixel, in the tile that starts at `corner`."""
        if self.axes == 1:
            return (corner[0] + strip * STRIP + pixel,)
        return (corner[0] + pixel, corner[1] + strip, *corner[2:])

    def input(self, origin: Sequence[Index], row: Index) -> tuple[Index, ...]:
        """The position that a row holds, in the halo that starts at `origin`."""
        if self.axes == 1:
            return (origin[0] + row,)
        line = row // self.pitch
        return (origin[0] + row - line * self.pitch, origin[1] + line, *origin[2:])

    def origin(self, view: Im2colView, corner: Sequence[Index], plane: Index) -> tuple[Index, ...]:
        """The first input of the halo under one depth tap. It is negative in the padding, where TMA writes zeros."""
        taps = self._in_the_walks((0, 0, plane))
        return tuple(axis.position(output, tap) for axis, output, tap in zip(view.axes, corner, taps))

    def column(self, view: Im2colView, taps: Sequence[Index], channel: Index) -> Index:
        """The im2col view's column of a tap, which says where its weights are."""
        flat = sum(tap * prod(self.taps[:axis]) for axis, tap in enumerate(self._in_the_walks(taps)))
        return flat * view.channels.divisor + channel

    def _in_the_walks(self, taps: Sequence[Index]) -> list[Index]:
        return [count - 1 - tap if self.backward else tap for count, tap in zip(self.taps, taps)]


class Patch(NamedTuple):
    """Where a tile lies."""

    corner: tuple[Index, ...]
    image: Index


class HaloView(NamedTuple):
    """Tiles are counted along depth first, since neighbours in depth share the most, then across, then down."""

    tiles: tuple[FastDivmod, ...]  # of one image, along each axis
    extents: tuple[Index, ...]  # of the result

    @classmethod
    def of(cls, halo: Halo, outputs: Sequence[int], extents: Sequence[int]) -> "HaloView":
        """`outputs` are those of one phase."""
        return cls(tuple(map(FastDivmod.of, map(ceil_div, outputs, halo.tile))), tuple(extents))

    def patch(self, halo: Halo, index: Index) -> Patch:
        depth = len(self.tiles[2:])
        *counts, image = unravel(index, (*self.tiles[2:], *self.tiles[:2]))
        return Patch(tuple(count * size for count, size in zip((*counts[depth:], *counts[:depth]), halo.tile)), image)

    def destination(self, position: Sequence[Index], image: Index) -> tuple[Index, Index]:
        """The flat pixel at a position, and whether the result has it."""
        pixel: Index = image
        inside: Index = True
        for place, extent in zip(reversed(position), reversed(self.extents)):
            pixel, inside = pixel * extent + place, (place < extent) & inside
        return pixel, inside
