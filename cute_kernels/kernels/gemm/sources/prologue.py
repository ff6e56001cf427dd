"""The warpgroup that applies the prologue: in place, once for each element, a stage ahead of the consumers.

Each scheduler has only one of these warps, which must hide its own latencies. So its loop has no branch within: it
transforms several vectors at once, and predicates leave out the loads and stores of the padding.

These warps also load the stages of an upsampled tensor, so that the large image never exists in global memory.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32, Uint64

from ....epilogue import ACCUMULATOR
from ....layouts.arithmetic import Index, is_inside
from ....layouts.device import plain
from ....layouts.dsl import Coordinates
from ....layouts.linear import VECTOR_BYTES
from ....specs.gemm import GemmSpec
from ....specs.gemm_arguments import HaloArguments
from ....specs.halo import GemmHalo
from ....specs.mainloops import WARPGROUP
from ... import access
from ...expression import evaluate_runs
from ..ring import Cursor
from ..shared import Shared, operand_type

_VECTOR = VECTOR_BYTES // 2  # elements
_SPACING = WARPGROUP * VECTOR_BYTES  # between a thread's vectors: whole swizzle periods, so a constant
_BATCH = 2  # vectors at once. With a whole stage unrolled, ptxas spills
_COPIES = 4  # whose addresses are computed at once, so that their latencies overlap
Mask = Any  # an unsigned integer with a bit for each of a thread's vectors. A stage has room for fewer than 64


@dataclass(frozen=True)
class Prologue:
    """One thread's share of the prologue. It keeps to one vector of channels, so it reads operands once a stage."""

    spec: GemmSpec
    halo: GemmHalo
    given: HaloArguments
    shared: Shared
    rows: range  # of the thread's vectors, counted from its first
    first_row: Int32
    channel: Int32  # within a stage
    address: Int32  # of its first vector in the first stage

    @classmethod
    def start(cls, spec: GemmSpec, halo: GemmHalo, given: HaloArguments, shared: Shared) -> Self:
        thread, across = Uint32(access.thread_in_warpgroup()), spec.tile_k // _VECTOR
        row, vector, rows = Int32(thread // across), Int32(thread % across), range(0, halo.rows, WARPGROUP // across)
        return cls(
            spec, halo, given, shared, rows, row, vector * _VECTOR, plain(shared.a.addresses()((row, vector, 0)))
        )

    @cute.jit
    def pixels(self, inputs: Coordinates) -> Mask:
        """A mask of the thread's vectors inside the image's width and height. It holds for all of a tile's stages."""
        mask, plane = self._mask_type(0), slice(1, 1 + len(self.halo.extents))
        for turn in cutlass.range(len(self.rows), unroll=1):
            row = self.first_row + turn * self.rows.step
            inside = is_inside(inputs[row, 0][plane], self.given.bounds[plane]) & (row < self.halo.rows)
            mask |= self._mask_type(inside) << self._mask_type(turn)
        return mask

    def apply(self, inputs: Coordinates, pixels: Mask, cursor: Cursor) -> Cursor:
        """Transforms one stage, whose image coordinates are `inputs`. The padding keeps TMA's zeros."""
        ring, first = self.shared.ring("operands"), inputs[0, self.channel]
        bounds, beyond = self.given.bounds, 1 + len(self.halo.extents)
        exists = is_inside((first[0], *first[beyond:]), (bounds[0], *bounds[beyond:]))  # the channel, plane and sample
        operands, wanted = self._operands(first, exists), self._mask_type(cutlass.select_(exists, pixels, pixels & 0))
        address = self.address + cursor.stage * self.spec.a_stage.nbytes
        ring.wait_full(cursor)
        if self.given.upsampled is not None:
            is_upsampled = self.given.upsampled.view.holds(inputs[0, 0][0])
            cutlass.if_generate(is_upsampled, partial(self._upsample, inputs, address, wanted))
        if self.halo.prologue != ACCUMULATOR:
            self._transform_stage(address, wanted, operands)
        self.shared.ring("prologue").fill_after_stores(cursor.stage)
        return ring.next(cursor)

    @cute.jit
    def _upsample(self, inputs: Coordinates, address: Int32, wanted: Mask) -> None:
        """Fills the thread's vectors from the small image. It transforms only those itself, so it needs no barrier."""
        for turn in cutlass.range(len(self.rows), unroll=_COPIES):
            row, is_present = self.first_row + turn * self.rows.step, (wanted >> self._mask_type(turn) & 1) != 0
            source = self._source(inputs[row, self.channel])
            access.start_copy(address + turn * _SPACING, source, is_present, row < self.halo.rows)
        access.wait_for_copies()

    def _source(self, element: tuple[Index, ...]) -> cute.Pointer:
        assert self.given.upsampled is not None
        pointer, view = self.given.upsampled
        return pointer + view.offset(self.halo.upsampling, element)

    @cute.jit
    def _transform_stage(self, address: Int32, wanted: Mask, operands: list[list[Float32]]) -> None:
        for _ in cutlass.range(len(self.rows) // _BATCH, unroll=1):
            self._transform(_BATCH, address, wanted, operands)
            address, wanted = address + _BATCH * _SPACING, wanted >> _BATCH
        self._transform(len(self.rows) % _BATCH, address, wanted, operands)

    @property
    def _mask_type(self) -> Any:
        return Uint32 if len(self.rows) <= 32 else Uint64

    def _operands(self, element: tuple[Index, ...], exists: Index) -> list[list[Float32]]:
        channel, *_, image = element
        starts = (pointer + (stride * image + channel) for pointer, stride in self.given.factors)
        return [access.to_floats(access.load_vectors(start, _VECTOR, exists), Float32) for start in starts]

    def _transform(self, count: int, address: Int32, wanted: Mask, operands: list[list[Float32]]) -> None:
        """Transforms `count` of the thread's vectors. All are loaded first, so that their latencies overlap."""
        assert self.halo.prologue is not None
        element, space = operand_type(self.spec), cutlass.AddressSpace.smem
        vectors = [
            (cute.make_ptr(element, address + at * _SPACING, space), (wanted & 1 << at) != 0) for at in range(count)
        ]
        loaded = [access.load(pointer, VECTOR_BYTES, inside) for pointer, inside in vectors]
        for (pointer, inside), words in zip(vectors, loaded):
            (results,) = evaluate_runs((self.halo.prologue,), access.to_floats(words, element), operands)
            access.store(pointer, VECTOR_BYTES, access.from_floats(results, element), inside)
