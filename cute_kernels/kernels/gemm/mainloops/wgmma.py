"""The Hopper mainloop: asynchronous warpgroup MMAs that read both operands from shared memory."""

import cutlass
import cutlass.cute as cute
from cutlass import const_expr
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from ....layouts.arithmetic import Index
from ....specs.gemm import GemmSpec
from ....specs.mainloops import MMA_K_BYTES, SLAB
from ..ring import Cursor
from ..shared import operand_type
from .registers import PassTurn, RegisterMainloop


class _Wgmma(warpgroup.MmaF16BF16Op):
    """The DSL's 16-bit operation, with TF32 let through: the instruction differs only in its type and its K."""

    def _verify(self) -> None:
        if self.a_dtype is not cutlass.TFloat32:
            super()._verify()


def _tiled_mma(spec: GemmSpec) -> cute.TiledMma:
    majors = [OperandMajorMode.MN if side.run else OperandMajorMode.K for side in (spec.a, spec.b)]
    shape = (SLAB, spec.tile_n, MMA_K_BYTES // spec.element_bytes)
    return cute.make_tiled_mma(
        _Wgmma(operand_type(spec), cutlass.Float32, shape, warpgroup.OperandSource.SMEM, *majors)
    )


class WgmmaMainloop(RegisterMainloop):
    @cute.jit
    def run(self, accumulators: cute.Tensor, cursor: Cursor, steps: Index, pass_turn: PassTurn) -> Cursor:
        """Keeps one group of MMAs in flight, and so releases each stage a step late."""
        ring, operands = self.shared.ring("operands"), self._descriptors()
        # Zero the accumulators in two cases. A phase may have no step to overwrite them. And a reduction needs their
        # registers, but ptxas keeps them live through the epilogue unless it sees them set here.
        if const_expr(self.spec.phased or self.spec.reduces):
            accumulators.fill(0.0)
        previous = cursor.stage
        for step in cutlass.range(steps, unroll=1):
            ring.wait_full(cursor)
            self._multiply(accumulators, operands, cursor.stage, accumulate=(step > 0) | self.spec.phased)
            warpgroup.wait_group(1)
            ring.release(previous, step > 0)
            previous = cursor.stage
            cursor = ring.next(cursor)
        pass_turn()
        warpgroup.wait_group(0)
        ring.release(previous, steps > 0)
        return cursor

    def _descriptors(self) -> tuple[cute.Tensor, cute.Tensor]:
        spec, mma = self.spec, _tiled_mma(self.spec)
        a = self.shared.a.matrix(not spec.a.run, self.first_row, spec.consumer_rows)
        b = self.shared.b.matrix(not spec.b.run, 0, spec.tile_n)
        whole = mma.get_slice(0)  # a descriptor is the same in every thread
        return mma.make_fragment_A(whole.partition_A(a)), mma.make_fragment_B(whole.partition_B(b))

    def _multiply(
        self, accumulators: cute.Tensor, operands: tuple[cute.Tensor, ...], stage: Index, accumulate: Index
    ) -> None:
        spec, mma, (a, b) = self.spec, _tiled_mma(self.spec), operands
        c = cute.make_tensor(accumulators.iterator, mma.partition_shape_C((spec.consumer_rows, spec.tile_n)))
        warpgroup.fence()
        for k in range(spec.mma_steps):
            mma.set(warpgroup.Field.ACCUMULATE, accumulate if k == 0 else True)
            cute.gemm(mma, c, a[None, None, k, stage], b[None, None, k, stage], c)
        warpgroup.commit_group()
