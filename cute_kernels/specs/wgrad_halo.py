"""The halo of a weight gradient: each K step is one tile of pixels, loaded once for all taps.

    M   (channel, tap across, tap in depth)   A is the image, shifted across; a stage has a plane for each tap in depth
    N   (feature, tap down, from the last)    B is the gradient, shifted down
    K   a tile's pixels, strip by strip

The vertical taps move the gradient, by whole strips, so a wgmma descriptor reaches them all and N is several times as
wide as the layer. The other taps may start at any row, so ldmatrix reads A.

A *line* is a row of the padded image, numbered like the row of outputs that reads it under the first tap.
"""

from dataclasses import dataclass
from math import prod

from ..architectures import Architecture
from ..layouts.arithmetic import Index, ceil_div, choose, round_up
from ..layouts.halo import MAX_BOX_EXTENT, STRIP, Halo
from ..layouts.im2col import Axis
from ..stored import stored
from .halo import FRAGMENT_REGISTERS
from .mainloops import SLAB, Mainloop, TileFacts, WarpMma


@stored("wgrad_halo")
@dataclass(frozen=True)
class WgradHalo(Halo):
    """A weight gradient's halo: the image carries the horizontal border, and the gradient the vertical one."""

    @property
    def box(self) -> tuple[int, ...]:
        """The pixels of one plane of the image. They are whole periods of the swizzle, of 8 rows."""
        return (round_up(self.extents[0], 8),) if self.axes == 1 else (self.extents[0], self.strips)

    @property
    def gradient_box(self) -> tuple[int, ...]:
        return self.tile if self.axes == 1 else (STRIP, self.extents[1])

    @property
    def gradient_rows(self) -> int:
        return prod(self.gradient_box)

    @property
    def reach(self) -> int:
        """The lines from the first tap down to the last."""
        return self.extents[1] - self.strips if self.axes > 1 else 0

    def first_line(self, padding: Index) -> Index:
        """Where the tiles start: at the image's first row, or above it if some outputs read only padding."""
        return choose(padding < 0, 0, choose(padding < self.reach, padding, self.reach))

    def covered_lines(self, axis: Axis) -> int:
        """How many lines the tiles cover, so that they load every row of the gradient and every row that it reads."""
        end = min(max(axis.padding + axis.extent, axis.outputs), axis.outputs + self.reach)
        return max(end - self.first_line(axis.padding), 1)

    @property
    def shifts(self) -> int:
        """How many taps lie along M."""
        return self.taps[0] * self.taps_along(2)

    def used_slabs(self, channels: int, consumer_rows: int) -> tuple[int, int]:
        """How many slabs each consumer multiplies, for a tile of `channels`. The taps seldom halve evenly."""
        return consumer_rows // SLAB, max(ceil_div(self.shifts * channels - consumer_rows, SLAB), 1)


class WgradLoop(Mainloop):
    """The MMAs of wgmma or of a warp, a strip at a time."""

    most_rows = 1024

    def __init__(self, mmas: Mainloop, halo: WgradHalo) -> None:
        self._mmas, self._halo = mmas, halo
        self.name, self.opcode = mmas.name, mmas.opcode

    def runs_on(self, arch: Architecture) -> bool:
        return self._mmas.runs_on(arch)

    def rules(self, tile: TileFacts) -> dict[str, bool]:
        halo = self._halo
        return {
            "ldmatrix transposes 16-bit elements": tile.element_bytes == 2 and all(tile.transposes),
            "a K step is the halo's strips, in eights": halo.strips == tile.mma_steps and halo.strips % 8 == 0,
            "TMA can load the halo": halo.boxes == 1 and max(*halo.box, *halo.gradient_box) <= MAX_BOX_EXTENT,
            "the consumers of one CTA share a tile": not tile.pingpong and tile.cluster == 1,
        }

    def groups(self, tile: TileFacts) -> tuple[int, ...]:
        return (self._halo.strips,)

    def readers_of_b(self, tile_m: int, consumer_rows: int) -> int:
        return self._mmas.readers_of_b(tile_m, consumer_rows)

    def fragment_registers(self, tile: TileFacts) -> int:
        """For each slab, two fragments of A and four addresses. Then B's fragments, if it has any."""
        b = tile.tile_n // 4 * isinstance(self._mmas, WarpMma)
        return (2 * FRAGMENT_REGISTERS + 4) * (tile.consumer_rows // SLAB) + b

    def register_budget(self, tile: TileFacts) -> int:
        return self.register_split(tile)[1] - 32

    def register_split(self, tile: TileFacts) -> tuple[int, int]:
        return 40, 232
