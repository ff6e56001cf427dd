"""Chunks: the pieces of a consumer's accumulators that the epilogue finishes one at a time, and where they belong."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Uint32
from cutlass.cute.nvgpu import CopyUniversalOp

from ...layouts.arithmetic import Index
from ...layouts.device import tiled_box
from ...specs.gemm import SLAB, WARPGROUP, GemmSpec
from ...specs.gemm_arguments import GemmArguments
from .scheduler import Tile


class Vector(NamedTuple):
    """Neighbouring channels of one row of the result, which a thread holds in neighbouring registers."""

    first: int  # among the chunk's values
    width: int
    row: Index
    has_row: Index
    channel: Index  # within the group


def thread_in_warpgroup() -> Int32:
    return Int32(Uint32(cute.arch.thread_idx()[0]) % WARPGROUP)


def accumulator_copy(spec: GemmSpec, op: Any, element: Any) -> cute.TiledCopy:
    """Moves a chunk between accumulator order and a (64, chunk) tensor, with ldmatrix or stmatrix."""
    # (thread, value) to row + 64 * column: a quad of lanes spans 8 columns, and a warp 16 rows.
    layout = cute.make_layout(((4, 8, 4), (2, 2, spec.chunk // 8)), stride=((128, 1, 16), (64, 8, 512)))
    if spec.chunk > 8:
        atom = cute.make_copy_atom(op(False, 4), element)
    else:  # DSL 4.9 emits a two-matrix stmatrix as four. Rows of 16 bytes are free of bank conflicts anyway.
        atom = cute.make_copy_atom(CopyUniversalOp(), element, num_bits_per_copy=32)
    return cute.make_tiled_copy(atom, layout, (SLAB, spec.chunk))


@dataclass(frozen=True)
class Chunk:
    spec: GemmSpec
    arguments: GemmArguments
    tile: Tile
    m: Index
    n: Index
    slab: int
    first: int  # among the thread's accumulators

    @property
    def size(self) -> int:
        """Values per thread."""
        return self.spec.chunk // 2

    @property
    def box(self) -> cute.Tensor:
        """In a (channel, row, group) tensor map."""
        return tiled_box((self.n, self.m, self.tile.group), SLAB, self.spec.chunk)

    def vectors(self) -> list[Vector]:
        thread = thread_in_warpgroup()
        m, n = self.m + (thread >> 5 << 4) + (thread >> 2 & 7), self.n + 2 * (thread & 3)
        if self.spec.swapped:
            return [
                Vector(value, 1, *self._row(n + (value // 4 * 8 + value % 2)), m + value // 2 % 2 * 8)
                for value in range(self.size)
            ]
        rows = (self._row(m), self._row(m + 8))
        return [Vector(value, 2, *rows[value // 2 % 2], n + value // 4 * 8) for value in range(0, self.size, 2)]

    def _row(self, row: Index) -> tuple[Index, Index]:
        if self.arguments.phases is not None and self.tile.phase is not None:
            return self.arguments.phases.destination(self.tile.phase, row)
        return row, row < self.arguments.rows


def chunks_of(spec: GemmSpec, arguments: GemmArguments, tile: Tile, first_row: Index) -> list[Chunk]:
    """Down each column of chunks in turn, so that a bias is read once and no address outlives its column."""
    return [
        Chunk(spec, arguments, tile, tile.m + first_row + slab * SLAB, tile.n + n, slab, (slab * spec.tile_n + n) // 2)
        for n in range(0, spec.tile_n, spec.chunk)
        for slab in range(spec.slabs)
    ]
