"""Chunks: the pieces of a consumer's accumulators that the epilogue finishes one at a time, and where they belong."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Uint32
from cutlass.cute.nvgpu import CopyUniversalOp

from ...layouts.arithmetic import Index
from ...layouts.device import plain, tiled_box
from ...layouts.halo import STRIP
from ...specs.gemm import GemmSpec
from ...specs.gemm_arguments import GemmArguments
from ...specs.halo import HaloSpec
from ...specs.mainloops import SLAB, WARPGROUP
from .scheduler import Tile
from .shared import Stages


class Vector(NamedTuple):
    """Neighbouring channels of one row of the result, which a thread holds in neighbouring registers."""

    first: int  # among the chunk's values
    width: int
    row: Index
    has_row: Index
    channel: Index  # within the group
    beyond: int = 0  # the part of that which is known while tracing


def thread_in_warpgroup() -> Int32:
    return Int32(Uint32(cute.arch.thread_idx()[0]) % WARPGROUP)


def first_strip(spec: GemmSpec, first_row: Index, warp: Index) -> Index:
    """Of a halo's tile, for one of a consumer's warps. Its other slabs take the strips that follow."""
    return Int32(Uint32(first_row) // STRIP) + warp * spec.slabs


def ownership(spec: GemmSpec) -> cute.Layout:
    shape, stride = spec.loop.ownership(spec.chunk)
    return cute.make_layout(shape, stride=stride)


def accumulator_copy(spec: GemmSpec, op: Any, element: Any) -> cute.TiledCopy:
    """Moves a chunk between accumulator order and a (slab, chunk) tensor, with ldmatrix or stmatrix."""
    if spec.chunk > 8:
        atom = cute.make_copy_atom(op(False, 4), element)
    else:  # DSL 4.9 emits a two-matrix stmatrix as four. Rows of 16 bytes are free of bank conflicts anyway.
        atom = cute.make_copy_atom(CopyUniversalOp(), element, num_bits_per_copy=32)
    return cute.make_tiled_copy(atom, ownership(spec), (spec.slab, spec.chunk))


@dataclass(frozen=True)
class Chunk:
    spec: GemmSpec
    arguments: GemmArguments
    tile: Tile
    m: Index
    n: Index
    slab: int
    column: int  # within the tile

    @property
    def size(self) -> int:
        """Values per thread."""
        return self.spec.slab * self.spec.chunk // WARPGROUP

    def boxes(self, buffers: Stages, stage: Index) -> list[tuple[cute.Tensor, cute.Tensor]]:
        """The parts of a buffer, each with its place in a (channel, row, group) tensor map, or in an image's."""
        patch, rows = self.tile.patch, self.spec.chunk_box.rows
        origins = [(self.m, self.tile.group)]
        if patch is not None:
            origins = [(*self._position(warp, 0), patch.image) for warp in range(SLAB // rows)]
        boxes = (tiled_box((self.n, *origin), rows, self.spec.chunk) for origin in origins)
        return list(zip(buffers.strips(stage, rows), boxes))

    def move(self, value: int) -> tuple[int, int]:
        """The rows and columns from a thread's first value to this one. The layout is a sum, so all threads agree."""
        return self._places[0, value]

    def counted_row(self, value: int | None = None) -> Index:
        """The chunk's first row, or a value's, as the statistics' slots count them."""
        return self.m if value is None else self._corner[0] + self.move(value)[0]

    @property
    def _places(self) -> cute.Tensor:
        return cute.composition(cute.make_identity_tensor((self.spec.slab, self.spec.chunk)), ownership(self.spec))

    @property
    def _corner(self) -> tuple[Index, Index]:
        """Where the thread's first value lies."""
        down, right = self._places[thread_in_warpgroup(), 0]
        return self.m + plain(down), self.n + plain(right)

    def vectors(self) -> list[Vector]:
        (m, n), places = self._corner, self._places
        moves = [places[0, value] for value in range(self.size)]
        if self.spec.swapped:
            return [
                Vector(value, 1, *self._row(n + right), m + down, down) for value, (down, right) in enumerate(moves)
            ]
        rows = {down: self._row(m + down) for down in sorted({down for down, _ in moves})}
        return [
            Vector(value, 2, *rows[down], n + right, self.column + right)
            for value, (down, right) in list(enumerate(moves))[::2]
        ]

    def _position(self, warp: Index, pixel: Index) -> tuple[Index, ...]:
        """Under a halo, where each warp's rows are a strip of their own."""
        assert isinstance(self.spec, HaloSpec) and self.tile.patch is not None
        strip = first_strip(self.spec, self.m - self.tile.m - self.slab * SLAB, warp) + self.slab
        return self.spec.halo.output(self.tile.patch.corner, strip, pixel)

    def _row(self, row: Index) -> tuple[Index, Index]:
        if self.arguments.halo is not None and self.tile.patch is not None:
            own = Uint32(row - self.m)
            position = self._position(Int32(own // STRIP), Int32(own % STRIP))
            if self.arguments.phases is not None and self.tile.phase is not None:
                position = self.arguments.phases.position(self.tile.phase, position)
            return self.arguments.halo.view.destination(position, self.tile.patch.image)
        if self.arguments.phases is not None and self.tile.phase is not None:
            return self.arguments.phases.destination(self.tile.phase, row)
        return row, row < self.arguments.rows


def chunks_of(spec: GemmSpec, arguments: GemmArguments, tile: Tile, first_row: Index) -> list[Chunk]:
    """Down each column of chunks in turn, so that a bias is read once and no address outlives its column."""
    return [
        Chunk(spec, arguments, tile, tile.m + first_row + slab * spec.slab, tile.n + n, slab, n)
        for n in range(0, spec.result_columns, spec.chunk)
        for slab in range(spec.slabs)
    ]
