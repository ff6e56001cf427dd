"""The halo's mainloops. Each tap is a shifted view of one stage, which ldmatrix reads into A's fragments.

A warp's slabs are neighbouring strips. So the fragment that one slab takes under a vertical tap is the one that the
slab below takes under the tap above, and it is loaded once for all of them.
"""

from dataclasses import dataclass
from typing import Any, Self

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32, const_expr
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from ....layouts.arithmetic import Index
from ....layouts.halo import STRIP
from ....specs.gemm_arguments import GemmArguments
from ....specs.halo import MMA_K, MMA_N, HaloSpec
from ....specs.mainloops import MMA_K_BYTES, SLAB
from ..chunks import first_strip, thread_in_warpgroup
from ..fragments import copy_of_b, warp_mma
from ..mainloop import Accumulators
from ..ring import Cursor
from ..shared import operand_type
from .shared import HaloShared, Pixels, Words, load_matrices

Lines = dict[int, Any]  # something for each of the halo's lines that a warp reads


@dataclass(frozen=True)
class HaloMainloop:
    """Two things outlive a tile, in registers: the sums of unfinished planes, and the cursor of the weights' ring."""

    spec: HaloSpec
    shared: HaloShared
    pixels: Pixels
    row: Index  # this lane's, in its warp's first line
    sums: cute.Tensor  # slab after slab, and within each plane after plane
    weights_at: cute.Tensor

    @classmethod
    def start(cls, arguments: GemmArguments, spec: HaloSpec, shared: HaloShared, first_row: Index) -> Self:
        strip = first_strip(spec, first_row, Int32(Uint32(thread_in_warpgroup()) // 32))
        row = spec.halo.row(strip, thread_in_warpgroup() & (STRIP - 1))
        sums, at = cute.make_rmem_tensor(spec.loop.accumulators(spec), Float32), cute.make_rmem_tensor(2, Int32)
        sums.fill(0.0)
        at.fill(0)
        return cls(spec, shared, shared.pixels, row, sums, at)

    def accumulators(self) -> Accumulators:
        return Accumulators(self.spec, self.sums, self.spec.columns)

    @cute.jit
    def run(self, accumulators: cute.Tensor, cursor: Cursor, steps: Index, pass_turn: Any) -> Cursor:
        spec = self.spec
        if const_expr(spec.slides):
            plane_steps = spec.weight_stages // spec.taps[0]
            for _ in cutlass.range(Int32(Uint32(steps) // plane_steps), unroll=1):
                self._slide()
                cursor = self._steps(cursor, plane_steps, pass_turn)
        else:
            accumulators.fill(0.0)
            cursor = self._steps(cursor, steps, pass_turn)
        return cursor

    def _slide(self) -> None:
        """Each plane moves down a block of N. The one that leaves has been stored, and the one that enters is zero."""
        block, slab = self.spec.tile_n // 2, self.spec.columns // 2
        for index in range(self.spec.slabs * slab):
            self.sums[index] = self.sums[index + block] if index % slab + block < slab else Float32(0.0)

    @cute.jit
    def _steps(self, cursor: Cursor, steps: Index, pass_turn: Any) -> Cursor:
        ring, ready, weights, b = self.shared.ring, self.shared.ready, self.shared.weight_ring, self._b()
        at, previous = Cursor.start(), Int32(-1)
        if const_expr(not self.spec.resident):
            at = Cursor(self.weights_at[0], self.weights_at[1])
        for _step in cutlass.range(steps, unroll=1):
            ready.wait_full(cursor)
            for tap in cutlass.range(self.spec.taps[0], unroll=1):
                weights.wait_full(at)
                self._multiply(self._addresses(cursor.stage, tap), b, at.stage, previous)
                previous = at.stage
                at = weights.next(at)
            ring.release_after_loads(cursor.stage)
            cursor = ring.next(cursor)
        pass_turn()
        self._finish(previous)
        self.weights_at[0], self.weights_at[1] = at
        return cursor

    def _addresses(self, stage: Index, tap: Index) -> Lines:
        halo, half = self.spec.halo, thread_in_warpgroup() >> 4 & 1
        lines = halo.lines(self.spec.slabs)
        return {line: self.pixels.address(stage, self.row + halo.row(line, 0, tap), half) for line in lines}

    def _load(self, addresses: Lines, step: int) -> Lines:
        """The swizzle is an exclusive or, and so is a step along a row."""
        return {line: load_matrices(address ^ step * MMA_K_BYTES) for line, address in addresses.items()}

    def _a(self, lines: Lines, tap: int) -> cute.Tensor:
        """As the MMAs take it: (value, slab)."""
        spec = self.spec
        words: Words = [word for slab in range(spec.slabs) for word in lines[spec.halo.line(slab, tap)]]
        registers = cute.make_rmem_tensor(len(words), Int32)
        for index, word in enumerate(words):
            registers[index] = word
        values = cute.recast_ptr(registers.iterator, dtype=operand_type(spec))
        return cute.make_tensor(values, cute.make_layout(((2, 2, 2), spec.slabs)))

    def _b(self) -> Any:
        """What `_multiply` needs to find the weights."""
        raise NotImplementedError

    def _multiply(self, addresses: Lines, b: Any, stage: Index, previous: Index) -> None:
        """One horizontal tap, with the weights of `stage`. `previous` is negative for a tile's first."""
        raise NotImplementedError

    def _finish(self, stage: Index) -> None:
        """After the last tap."""


class HaloWgmma(HaloMainloop):
    """One group of wgmmas runs while the next one's fragments load. So weights are released a group late."""

    def _mma(self) -> cute.TiledMma:
        spec, source = self.spec, warpgroup.OperandSource.RMEM
        majors = OperandMajorMode.K, OperandMajorMode.MN if spec.b.run else OperandMajorMode.K
        op = warpgroup.MmaF16BF16Op(operand_type(spec), Float32, (SLAB, spec.columns, MMA_K), source, *majors)
        return cute.make_tiled_mma(op)

    def _b(self) -> cute.Tensor:
        mma = self._mma()
        return mma.make_fragment_B(mma.get_slice(0).partition_B(self.shared.stacked_b()))

    def _multiply(self, addresses: Lines, b: cute.Tensor, stage: Index, previous: Index) -> None:
        spec, mma, taps = self.spec, self._mma(), self.spec.halo.taps_along(1)
        c = cute.make_tensor(self.sums.iterator, mma.partition_shape_C((spec.consumer_rows, spec.columns)))
        mma.set(warpgroup.Field.ACCUMULATE, True)
        for step in range(spec.mma_steps):
            lines = self._load(addresses, step)
            fragments = [self._a(lines, tap) for tap in range(taps)]
            warpgroup.fence()
            for tap, a in enumerate(fragments):
                cute.gemm(mma, c, a, b[None, None, step, stage * taps + tap], c)
            warpgroup.commit_group()
            warpgroup.wait_group(1)
            if step == 0:
                self.shared.weight_ring.release(previous, previous >= 0)

    def _finish(self, stage: Index) -> None:
        warpgroup.wait_group(0)
        self.shared.weight_ring.release(stage)


class HaloWarpMma(HaloMainloop):
    """Each fragment's load is issued before the MMAs of the one before it."""

    def _b(self) -> cute.Tensor:
        return copy_of_b(self.spec).get_slice(thread_in_warpgroup()).partition_S(self.shared.stacked_b())

    def _multiply(self, addresses: Lines, b: cute.Tensor, stage: Index, previous: Index) -> None:
        spec, mma, copy, taps = self.spec, warp_mma(self.spec), copy_of_b(self.spec), self.spec.halo.taps_along(1)
        shape, strides = ((2, 2), spec.slabs, spec.columns // MMA_N), ((1, 2), spec.columns // 2, 4)
        c = cute.make_tensor(self.sums.iterator, cute.make_layout(shape, stride=strides))
        lines: list[Lines] = []

        def load(step: int, tap: int) -> tuple[cute.Tensor, cute.Tensor]:
            if tap == 0:
                lines.append(self._load(addresses, step))
            weights = cute.make_rmem_tensor(mma.partition_shape_B((spec.columns, MMA_K)), operand_type(spec))
            cute.copy(copy, b[None, None, step, stage * taps + tap], copy.retile(weights)[None, None, 0])
            return self._a(lines[step], tap), weights[None, None, 0]

        operands = load(0, 0)
        for done in range(1, spec.mma_steps * taps):
            following = load(*divmod(done, taps))
            cute.gemm(mma, c, *operands, c)
            operands = following
        self.shared.weight_ring.release_after_loads(stage)
        cute.gemm(mma, c, *operands, c)
