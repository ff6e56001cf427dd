"""The Blackwell mainloop: one thread issues the MMAs, which read shared memory and accumulate in tensor memory.

ring of stages -> warp 3: MMAs --+--> accumulator 0 -> warpgroup 1: epilogue
                                 +--> accumulator 1 -> warpgroup 2: epilogue
"""

from dataclasses import dataclass
from typing import Self

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05

from ....layouts.arithmetic import Index
from ....specs.gemm import GemmSpec
from ....specs.mainloops import MMA_K_BYTES
from ..ring import Cursor
from ..scheduler import Tile
from ..shared import Shared, operand_type
from ..sources.source import Source
from .mainloop import Mainloop
from .tensor_memory import TensorAccumulators, TensorMemory, fence

_ISSUING_WARP = 3


@dataclass(frozen=True)
class Tcgen05Mainloop(Mainloop):
    address: Int32  # of the allocation in tensor memory

    @staticmethod
    def set_up(shared: Shared, warp: Int32) -> None:
        # Allocate before releasing any dependent kernel, which could otherwise take the columns while it waits for us.
        cutlass.if_generate(warp == _ISSUING_WARP, TensorMemory(shared.spec, shared).allocate)

    @staticmethod
    def issue(source: Source, warp: Int32) -> None:
        cutlass.if_generate(warp == _ISSUING_WARP, Issuer(source.spec, source.shared, source).run)

    @classmethod
    def start(cls, source: Source, consumer: Index) -> Self:
        fence("after")
        address = Int32(TensorMemory(source.spec, source.shared).start().toint())
        return cls(source.spec, source.shared, source, consumer, address)

    def multiply(self, tile: Tile, cursor: Cursor) -> tuple[TensorAccumulators, Cursor]:
        """Waits for the tile's sums. A consumer has only its own accumulator, so each tile is one lap of the ring."""
        memory = TensorMemory(self.spec, self.shared)
        memory.ring.wait_full(Cursor(self.consumer, cursor.lap))
        fence("after")
        accumulators = TensorAccumulators(memory, self.address, self.consumer, written=tile.steps > 0)
        return accumulators, Cursor(cursor.stage, cursor.lap ^ 1)


def _tiled_mma(spec: GemmSpec) -> cute.TiledMma:
    majors = [OperandMajorMode.MN if transposed else OperandMajorMode.K for transposed in spec.transposes]
    shape = (spec.slab, spec.tile_n, MMA_K_BYTES // spec.element_bytes)
    form = (shape, tcgen05.CtaGroup.ONE, tcgen05.OperandSource.SMEM, *majors)
    op = tcgen05.MmaTF32Op(*form) if spec.tf32 else tcgen05.MmaF16BF16Op(operand_type(spec), cutlass.Float32, *form)
    return cute.make_tiled_mma(op)


@dataclass(frozen=True)
class Issuer:
    """The warp that issues MMAs. It never waits for one: commits release stages and announce accumulators."""

    spec: GemmSpec
    shared: Shared
    source: Source

    @cute.jit
    def run(self) -> None:
        fence("after")
        scheduler, ring = self.source.scheduler, self.shared.ring("operands")
        memory, operands = TensorMemory(self.spec, self.shared), self._descriptors()
        cursor, turn, start = Cursor.start(), Cursor.start(), memory.start()
        for index in cutlass.range(scheduler.first, scheduler.end, scheduler.stride, unroll=1):
            memory.ring.wait_empty(turn)
            fence("after")
            for step in cutlass.range(self.source.tile(index).steps, unroll=1):
                ring.wait_full(cursor)
                fence("after")
                self._multiply(start + memory.column(turn.stage, 0), operands, cursor.stage, accumulate=step > 0)
                _commit(ring.empty(cursor.stage), self.spec.cluster)
                cursor = ring.next(cursor)
            _commit(memory.ring.full(turn.stage), 1)
            turn = memory.ring.next(turn)
        memory.ring.drain(turn)
        fence("after")
        memory.free()

    def _descriptors(self) -> tuple[cute.Tensor, cute.Tensor]:
        spec, mma = self.spec, _tiled_mma(self.spec)
        a = self.shared.a.matrix(not spec.a.run, 0, spec.tile_m)
        b = self.shared.b.matrix(not spec.b.run, 0, spec.tile_n)
        whole = mma.get_slice(0)
        return mma.make_fragment_A(whole.partition_A(a)), mma.make_fragment_B(whole.partition_B(b))

    def _multiply(
        self, start: cute.Pointer, operands: tuple[cute.Tensor, ...], stage: Index, accumulate: Index
    ) -> None:
        spec, mma, (a, b) = self.spec, _tiled_mma(self.spec), operands
        slab = mma.make_fragment_C(mma.partition_shape_C((spec.slab, spec.tile_n))).layout
        slabs = cute.make_layout((slab.shape[0], spec.slabs, 1), stride=(slab.stride[0], spec.tile_n, 0))
        c = cute.make_tensor(start, slabs)
        for k in range(spec.mma_steps):
            mma.set(tcgen05.Field.ACCUMULATE, accumulate if k == 0 else True)
            cute.gemm(mma, c, a[None, None, k, stage], b[None, None, k, stage], c)


def _commit(barrier: cute.Pointer, ctas: int) -> None:
    """Arrives on this barrier, in one CTA or in all of the cluster, once the MMAs issued so far have finished."""
    with cute.arch.elect_one():  # always the lane that issued them
        tcgen05.commit(barrier, cutlass.Int16(2**ctas - 1) if ctas > 1 else None)
