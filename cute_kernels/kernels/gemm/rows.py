"""Maps of rows: where each row of a consumer's accumulators belongs in the result."""

from dataclasses import dataclass
from typing import Self

from cutlass import Int32, Uint32

from ...layouts.arithmetic import Index, within
from ...layouts.dsl import Coordinates
from ...layouts.halo import STRIP
from ...layouts.linear import flat_pixel
from ...specs.gemm import GemmSpec
from ...specs.gemm_arguments import GemmArguments
from ..access import thread_in_warpgroup
from .scheduler import Tile


@dataclass(frozen=True)
class Rows:
    """One consumer's rows of one tile."""

    spec: GemmSpec
    arguments: GemmArguments
    tile: Tile
    first: Index  # within the tile

    @classmethod
    def of(cls, spec: GemmSpec, arguments: GemmArguments, tile: Tile, first: Index) -> Self:
        return cls(spec, arguments, tile, first)

    def m(self, slab: int) -> Index:
        """A slab's first row, counted along the GEMM's M."""
        return self.tile.m + self.first + slab * self.spec.slab

    def n(self, column: int) -> Index:
        """A chunk's first column, counted along the GEMM's N."""
        return self.tile.n + column

    def destination(self, slab: int, row: Index) -> tuple[Index, Index]:
        """The result's row for a row of the slab, and whether the result has it."""
        raise NotImplementedError

    def boxes(self, slab: int) -> list[tuple[Index, ...]]:
        """Where each TMA box of the slab starts in a result's tensor map, from dimension 1 up."""
        raise NotImplementedError


class MatrixRows(Rows):
    """The GEMM's rows are the result's."""

    def destination(self, slab: int, row: Index) -> tuple[Index, Index]:
        row += self.m(slab)
        return row, row < self.arguments.rows

    def boxes(self, slab: int) -> list[tuple[Index, ...]]:
        return [(self.m(slab), self.tile.group)]


class PhaseRows(Rows):
    """The rows of one phase of a strided dgrad. They are unevenly spaced in the result, so TMA cannot store them."""

    def destination(self, slab: int, row: Index) -> tuple[Index, Index]:
        assert self.arguments.phases is not None and self.tile.phase is not None
        return self.arguments.phases.destination(self.tile.phase, self.m(slab) + row)


@dataclass(frozen=True)
class StripRows(Rows):
    """The tile of a halo or a patch is a rectangle of an image, and every 16 rows of a slab are one of its strips."""

    outputs: Coordinates
    extents: tuple[Index, ...]  # of the result

    @classmethod
    def of(cls, spec: GemmSpec, arguments: GemmArguments, tile: Tile, first: Index) -> Self:
        halo, given = (spec.patch.tiles, arguments.patch) if spec.patch else (spec.halo, arguments.halo)
        assert halo is not None and given is not None
        return cls(spec, arguments, tile, first, halo.outputs(given.view.corner(halo, tile.row)), given.view.extents)

    def destination(self, slab: int, row: Index) -> tuple[Index, Index]:
        pixel = self._pixel(slab, Int32(Uint32(row) // STRIP), Int32(Uint32(row) % STRIP))
        flat, inside = flat_pixel(self.tile.phase.inputs[pixel] if self.tile.phase else pixel, self.extents)
        # The second tile of the last cluster may lie in a sample after the last.
        return flat, inside & within(flat, self.arguments.rows) if self.spec.cluster > 1 else inside

    def boxes(self, slab: int) -> list[tuple[Index, ...]]:
        return [self._pixel(slab, strip, 0) for strip in range(self.spec.slab // STRIP)]

    def _pixel(self, slab: int, strip: Index, pixel: Index) -> tuple[Index, ...]:
        """`strip` counts within the slab. A patch's strips are in the order of its rows, and a halo's warp by warp."""
        if self.spec.patch:
            return self.outputs[pixel, Int32(Uint32(self.first + slab * self.spec.slab) // STRIP) + strip]
        return self.outputs[pixel, first_strip(self.spec, self.first, strip) + slab]


class TapRows(Rows):
    """The rows of a weight gradient with a halo. A tile has one block of features and channels, for every tap.

    Its sums are stored swapped: a row for each (feature, tap down), and in it a value for each (channel, tap across,
    tap in depth).
    """

    def m(self, slab: int) -> Index:
        """Where the slab would start along M if all its rows had this warp's tap. Each warp has its own."""
        assert self.tile.im2col is not None
        tap, channel = tap_of_warp(self.spec, self.first, slab)
        return tap * self.tile.im2col.channels.divisor + self.tile.row * self.spec.a.run + channel - _first_of_warp()

    def n(self, column: int) -> Index:
        assert self.spec.wgrad_halo is not None
        taps, (from_last, feature) = self.spec.wgrad_halo.taps_along(1), divmod(column, self.spec.b.run)
        return Int32(Uint32((taps - 1 - from_last) * self.arguments.rows + self.tile.n) // taps) + feature


def tap_of_warp(spec: GemmSpec, first_row: Index, slab: int) -> tuple[Index, Index]:
    """In a weight gradient with a halo: the tap of this warp's rows of a slab, and their first channel in the tile."""
    row = Uint32(first_row + slab * spec.slab + _first_of_warp())
    return Int32(row // spec.a.run), Int32(row % spec.a.run)


def _first_of_warp() -> Index:
    """This warp's first row within a slab."""
    return (thread_in_warpgroup() >> 5) * STRIP


def first_strip(spec: GemmSpec, first_row: Index, warp: Index) -> Index:
    """The strip of a warp's first slab. Its other slabs take the next strips, so that they share their inputs."""
    return Int32(Uint32(first_row) // STRIP) + warp * spec.slabs
