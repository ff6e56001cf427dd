"""The mainloops of a weight gradient with a halo. Each MMA step sums over one strip, for every tap at once.

TMA fills zeros around the gradient. They stand for outputs that do not exist, so they must never meet the image: zero
times its NaN or infinity would spoil a tap that does not read that pixel. Pixels to the right of the last output are
therefore masked out of A. And a tile at the top or bottom multiplies each line only by the taps that have an output.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, Self, cast

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32, const_expr
from cutlass.cute.nvgpu import OperandMajorMode, warp, warpgroup

from ....layouts.arithmetic import Index, choose, within
from ....layouts.device import plain
from ....layouts.halo import STRIP
from ....specs.halo import MMA_K
from ....specs.mainloops import SLAB
from ....specs.wgrad_halo import WgradHalo
from ... import access
from ..ring import Cursor
from ..rows import tap_of_warp
from ..scheduler import Tile
from ..shared import operand_type
from ..sources.source import Source
from ..sources.wgrad_halo import WgradHaloSource
from .fragments import accumulator_layout, copy_of_b, warp_mma
from .registers import RegisterMainloop, Registers, below_the_wait

Origins = list[tuple[Index, Index]]  # for each slab, the row and the vector of a lane's address in the first strip


class _Extent(NamedTuple):
    """What exists of one K step's tile. Lines count from the tile's first, and in 1D each strip is a line."""

    first: Index  # negative in the topmost tile, which also takes the lines of padding above it
    lines: Index  # the lowest tile also takes the padding below it
    first_whole: Index  # a whole line has outputs under every tap down
    whole: Index
    row: Index  # the row of the gradient that its stage starts with
    rows: Index  # of the entire gradient
    width: Index  # the outputs from the tile's left edge on

    def is_inner(self, strips: int) -> Any:
        return (self.whole == strips) & (self.lines == strips)


@dataclass(frozen=True)
class WgradMainloop(RegisterMainloop):
    """The mainloop on warp MMAs, and the base of that on wgmma."""

    gradients: cute.Tensor  # the stages of B, element after element
    addresses: cute.ComposedLayout  # of A, from (row, vector, stage)

    @classmethod
    def start(cls, source: Source, consumer: Index) -> Self:
        spec, shared = source.spec, source.shared
        gradients = shared.b.view(cute.make_layout(spec.stages * spec.b_stage.rows * spec.b.run))
        return cls(spec, shared, source, consumer, gradients, shared.a.addresses())

    @property
    def halo(self) -> WgradHalo:
        assert self.spec.wgrad_halo is not None
        return self.spec.wgrad_halo

    def multiply(self, tile: Tile, cursor: Cursor) -> tuple[Registers, Cursor]:
        registers = self.registers()
        return registers, self._sum(registers.sums, cursor, tile.split, tile.steps)

    @cute.jit
    def _sum(self, sums: cute.Tensor, cursor: Cursor, split: Index, steps: Index) -> Cursor:
        """Runs the K loop. The second consumer skips slabs past the last tap, which frees the tensor cores for both."""
        first, second = self.halo.used_slabs(self.spec.a.run, self.spec.consumer_rows)
        sums.fill(0.0)
        if const_expr(first == second):
            cursor = self._steps(sums, cursor, split, steps, first)
        else:
            if self.consumer == 0:
                cursor = self._steps(sums, cursor, split, steps, first)
            else:
                cursor = self._steps(sums, cursor, split, steps, second)
        return cursor

    @cute.jit
    def _steps(self, sums: cute.Tensor, cursor: Cursor, split: Index, steps: Index, slabs: cutlass.Constexpr) -> Cursor:
        """Alternates between a run of inner tiles and one tile at an edge."""
        ring, origins, step = self.shared.ring("operands"), self._origins(slabs), Int32(0)
        while step < steps:
            extent, previous = self._extent(split, step), Int32(-1)
            while (step < steps) & extent.is_inner(self.halo.strips):
                masks = self._masks(extent.width) if const_expr(self.halo.axes > 1) else ()
                ring.wait_full(cursor)
                for strip in cutlass.range_constexpr(self.halo.strips):
                    a = self._a(origins, cursor.stage, strip, masks)
                    self._multiply(sums, a, strip, cursor.stage)
                    self._release(strip, cursor.stage, previous)
                previous, cursor, step = cursor.stage, ring.next(cursor), step + 1
                extent = self._extent(split, step)
            self._wait(sums)
            self._release_last(previous)
            if step < steps:
                ring.wait_full(cursor)
                self._edge(sums, origins, cursor.stage, self._extent(split, step))
                ring.release_after_loads(cursor.stage)
                cursor, step = ring.next(cursor), step + 1
        return cursor

    @cute.jit
    def _edge(self, sums: cute.Tensor, origins: cutlass.Constexpr, stage: Index, extent: _Extent) -> None:
        """Multiplies a tile's whole lines, and then the others tap by tap.

        Lines outside the tile are padding. They take part as zeros, as they do in the im2col matrix.
        """
        halo, masks = self.halo, self._masks(extent.width)
        for line in cutlass.range(extent.first_whole, extent.first_whole + extent.whole, unroll=1):
            self._multiply(sums, self._a(self._below(origins, line), stage, 0, masks), line, stage)
            self._wait(sums)
        for other in cutlass.range(extent.first, extent.first + extent.lines - extent.whole, unroll=1):
            line = choose(other < extent.first_whole, other, other + extent.whole)
            is_loaded, width = within(line, halo.strips), extent.width - line * STRIP * (halo.axes == 1)
            own = self._below(origins, choose(is_loaded, line, 0))
            a = self._a(own, stage, 0, self._masks(choose(is_loaded, width, 0)))
            for tap in cutlass.range_constexpr(halo.taps_along(1)):
                strip = line + tap * self._spacing
                if within(extent.row + strip, extent.rows):
                    self._multiply_tap(sums, a, strip, stage, tap)

    def _extent(self, split: Index, step: Index) -> _Extent:
        halo, arguments, zero = self.halo, self.source.arguments, Int32(0)
        assert arguments.halo is not None and arguments.im2col is not None
        corner, axes = cast(WgradHaloSource, self.source).corner(split, step), arguments.im2col.axes
        width = axes[0].outputs.divisor - plain(corner[0])
        if halo.axes == 1:
            lines, whole = (Int32(Uint32(cutlass.min(width, halo.tile[0]) + up) // STRIP) for up in (STRIP - 1, 0))
            return _Extent(zero, lines, zero, whole, zero, lines, width)
        down, rows = plain(corner[1]), axes[1].outputs.divisor
        top = down + halo.first_line(-axes[1].lower)
        is_lowest = down == (arguments.halo.view.tiles[1].divisor - 1) * halo.strips
        first, end = choose(down == 0, -top, 0), choose(is_lowest, rows + halo.reach - top, halo.strips)
        first_whole = cutlass.max(halo.reach - top, 0)
        whole = cutlass.max(cutlass.min(rows - top, halo.strips) - first_whole, 0)
        return _Extent(first, end - first, first_whole, whole, top - halo.reach, rows, width)

    def _below(self, origins: Origins, lines: Index) -> Origins:
        return [(row + lines * self.halo.pitch, vector) for row, vector in origins]

    def _origins(self, slabs: int) -> Origins:
        halo, lane, origins = self.halo, access.thread_in_warpgroup() & 31, []
        shifts = cute.make_layout((halo.taps[0], halo.taps_along(2)), stride=(halo.dilations[0], halo.rows))
        for slab in range(slabs):
            tap, channel = tap_of_warp(self.spec, self.first_row, slab)
            tap = Uint32(cutlass.min(tap, halo.shifts - 1))  # rows past the last tap are never stored
            across, deep = Int32(tap % halo.taps[0]), Int32(tap // halo.taps[0])
            pixel, vector = (lane & 7) + (lane >> 4) * 8, (channel >> 3) + (lane >> 3 & 1)
            origins.append((plain(shifts((across, deep))) + pixel, vector))
        return origins

    def _masks(self, width: Index) -> list[Index]:
        """For each word of a fragment of A, the bits that belong to the first `width` pixels of its strip."""
        left = width - (access.thread_in_warpgroup() & 3) * 2  # a word has two pixels, and the last two are 8 further
        low, high = (choose(left > pixel + 1, -1, choose(left > pixel, 0xFFFF, 0)) for pixel in (0, 8))
        return [low, low, high, high]

    def _a(self, origins: Origins, stage: Index, strip: int, masks: Sequence[Index]) -> cute.Tensor:
        """One strip's fragments as the MMAs take them: (value, slab)."""
        element, words = operand_type(self.spec), []
        ldmatrix = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(True, 4), element)
        for row, vector in origins:
            # The swizzle repeats every eight rows, so strips a multiple of eight rows apart share its arithmetic.
            periods, rest = divmod(strip * self.halo.pitch, 8)
            address = plain(self.addresses((row + rest, vector, stage))) + periods * 8 * self.spec.a_box.swizzle
            pointer = cute.make_ptr(element, address, cutlass.AddressSpace.smem, assumed_align=16)
            fragment = cute.make_rmem_tensor(8, element)
            cute.copy(ldmatrix, cute.make_tensor(pointer, 8), fragment)
            words += [word & masks[at] if masks else word for at, word in enumerate(access.words_of(fragment))]
        return cute.make_tensor(access.fragment_of(words, element).iterator, ((2, 2, 2), len(origins)))

    @property
    def _spacing(self) -> int:
        """The strips of the gradient from one tap down to the next."""
        return self.halo.dilations[1] if self.halo.axes > 1 else 1

    def _gradients(self, taps: int) -> cute.Tensor:
        """B as ((feature, tap down), pixel, stage), for so many neighbouring taps. They overlap in shared memory."""
        spec, run, down = self.spec, self.spec.b.run, self._spacing * STRIP
        shape = (run, taps), spec.b_stage.rows - (taps - 1) * down, spec.stages
        layout = cute.make_layout(shape, stride=((1, down * run), run, spec.b_stage.rows * run))
        return cute.make_tensor(self.gradients.iterator, layout)

    def _multiply_by_warps(self, c: cute.Tensor, a: cute.Tensor, strip: Index, stage: Index) -> None:
        """Adds one strip's products to `c`, as (value, slab, block of 8 columns), for as many taps as it has."""
        spec, mma, copy, columns = self.spec, warp_mma(self.spec), copy_of_b(self.spec), 8 * cute.size(c, mode=[2])
        b = copy.get_slice(access.thread_in_warpgroup()).partition_S(self._gradients(columns // spec.b.run))
        fragment = cute.make_rmem_tensor(mma.partition_shape_B((columns, MMA_K)), operand_type(spec))
        cute.copy(copy, b[None, None, strip, stage], copy.retile(fragment)[None, None, 0])
        cute.gemm(mma, c, a, fragment[None, None, 0], c)

    def _multiply_tap(self, sums: cute.Tensor, a: cute.Tensor, strip: Index, stage: Index, tap: int) -> None:
        """Multiplies one strip under one tap down, counted from the last.

        The products are added afterwards: an MMA on part of a wgmma's accumulators makes ptxas serialise all wgmmas.
        """
        blocks = self.spec.b.run // 8
        products = cute.make_rmem_tensor(((2, 2), cute.size(a, mode=[1]), blocks), Float32)
        products.fill(0.0)
        self._multiply_by_warps(products, a, strip, stage)
        self._wait(sums)  # nothing is running, but ptxas cannot tell
        totals = cute.make_tensor(sums.iterator, accumulator_layout(self.spec))
        for value, slab, block in product(range(4), range(cute.size(a, mode=[1])), range(blocks)):
            totals[value, slab, tap * blocks + block] += products[value, slab, block]

    def _multiply(self, sums: cute.Tensor, a: cute.Tensor, strip: Index, stage: Index) -> None:
        """Multiplies one strip under every tap."""
        layout = cute.composition(accumulator_layout(self.spec), (None, cute.size(a, mode=[1]), None))
        self._multiply_by_warps(cute.make_tensor(sums.iterator, layout), a, strip, stage)

    def _release(self, strip: int, stage: Index, previous: Index) -> None:
        """Called after each strip of an inner tile. `previous` is the stage before in this run, or negative."""
        if strip == self.halo.strips - 1:
            self.shared.ring("operands").release_after_loads(stage)

    def _release_last(self, stage: Index) -> None:
        """Called after a run of inner tiles with its last stage, which is negative if the run was empty."""

    def _wait(self, sums: cute.Tensor) -> None:
        """Waits for all MMAs. Warp MMAs need no wait."""


class WgradWgmma(WgradMainloop):
    """One strip's wgmmas run while the next one's fragments load. So a stage is released a strip late."""

    def _multiply(self, sums: cute.Tensor, a: cute.Tensor, strip: Index, stage: Index) -> None:
        spec, source, majors = self.spec, warpgroup.OperandSource.RMEM, (OperandMajorMode.K, OperandMajorMode.MN)
        op = warpgroup.MmaF16BF16Op(operand_type(spec), Float32, (SLAB, spec.tile_n, MMA_K), source, *majors)
        mma = cute.make_tiled_mma(op)
        b = mma.make_fragment_B(mma.get_slice(0).partition_B(self._gradients(self.halo.taps_along(1))))
        c = cute.make_tensor(sums.iterator, mma.partition_shape_C((cute.size(a, mode=[1]) * SLAB, spec.tile_n)))
        mma.set(warpgroup.Field.ACCUMULATE, True)
        warpgroup.fence()
        cute.gemm(mma, c, a, b[None, None, strip, stage], c)
        warpgroup.commit_group()

    def _release(self, strip: int, stage: Index, previous: Index) -> None:
        warpgroup.wait_group(1)
        if strip == 0:
            self.shared.ring("operands").release_after_loads(previous, previous >= 0)

    def _release_last(self, stage: Index) -> None:
        self.shared.ring("operands").release_after_loads(stage, stage >= 0)

    def _wait(self, sums: cute.Tensor) -> None:
        warpgroup.wait_group(0)
        for at, value in enumerate(below_the_wait([sums[at] for at in range(cute.size(sums))])):
            sums[at] = value
