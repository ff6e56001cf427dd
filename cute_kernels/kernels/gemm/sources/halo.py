"""The source that loads each pixel once: a tile with its border, of which every tap is a shifted view.

warp 0    halo -> the ring of stages --(warpgroup 3: prologue)--+--> the consumers
warp 3    weights -> their own ring, or once for good ----------+

The two CTAs of a cluster take neighbouring tiles of one column, and each loads half of every tap's weights for both.
"""

from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32

from ....layouts.arithmetic import Index, choose
from ....layouts.dsl import Coordinates
from ....specs.gemm_arguments import HaloArguments, Memory
from ....specs.halo import GemmHalo
from ....specs.mainloops import WARPS
from .. import tma
from ..ring import Cursor
from ..scheduler import Scheduler, Tile
from .loaders import TiledLoader
from .prologue import Prologue
from .source import Source


class HaloSource(Source):
    """Loads halos and weights. With resident weights the grid must be a multiple of the phases and columns.

    Each CTA then keeps the same weights for all its tiles.
    """

    @property
    def halo(self) -> GemmHalo:
        assert self.spec.halo is not None
        return self.spec.halo

    @property
    def given(self) -> HaloArguments:
        assert self.arguments.halo is not None
        return self.arguments.halo

    @property
    def scheduler(self) -> Scheduler:
        """A CTA that slides takes a run of consecutive tiles, which follow one another in depth."""
        return Scheduler(self.spec, self.arguments, self.given.run)

    def tile(self, index: Index) -> Tile:
        tile, steps = self.scheduler.tile(index), self.arguments.steps
        first_step: Index = 0
        if self.halo.slides:  # the accumulators already hold all but the last plane, unless a run or an image starts
            starts = (index == self.scheduler.first) | (self.given.view.corner(self.halo, tile.row)[2] == 0)
            first_step = choose(starts, 0, steps - self.halo.resident_steps)
        return tile._replace(first_step=first_step, steps=steps - first_step)

    def produce(self, warp: Int32) -> None:
        cutlass.if_generate(warp == 0, partial(self.fill_ring, warp))
        if self.halo.bundle is None:  # a bundle's mainloop gathers its own
            cutlass.if_generate(warp == 3, self._load_weights)
        if self.halo.prologue is not None:
            cutlass.if_generate(warp >= (1 + self.spec.loop.consumers) * WARPS, self._apply_prologue)

    def load_stage(self, tile: Tile, step: Index, cursor: Cursor, warp: Int32) -> None:
        inputs, given = self._inputs(tile, step), self.given
        channel, load = inputs[0, 0][0], partial(self._load_halo, inputs, cursor)
        if given.upsampled is not None:  # its stages go to the prologue's warps empty
            view, hand_over = given.upsampled.view, partial(self.shared.ring("operands").expect, cursor, 0)
            other = partial(load, self.arguments.a, choose(view.first == 0, view.channels, 0))
            cutlass.if_generate(view.holds(channel), hand_over, other)
        elif self.halo.joins:
            first, second = partial(load, self.arguments.a, 0), partial(load, given.appended, given.cat_at)
            cutlass.if_generate(channel < given.cat_at, first, second)
        else:
            load(self.arguments.a, 0)

    def first_group(self, tile: Tile) -> Int32:
        assert self.halo.bundle is not None
        return Int32(Uint32(tile.n) // self.halo.bundle.features)

    def _split(self, tile: Tile, step: Index) -> tuple[Index, Index]:
        """A K step's tap in depth, and its first channel."""
        assert tile.im2col is not None
        k = step * self.spec.tile_k
        deep, channel = tile.im2col.channels.divmod(k) if self.spec.axes == 3 else (0, k)
        return deep, self.first_group(tile) * self.halo.bundle.channels if self.halo.bundle else channel

    def _inputs(self, tile: Tile, step: Index) -> Coordinates:
        """The image coordinates of a step's stage, from what the tile's first pixel reads under the first tap."""
        assert tile.im2col is not None
        (deep, channel), corner = self._split(tile, step), self.given.view.corner(self.halo, tile.row)
        return self.halo.inputs(tile.im2col.matrix[corner, self.halo.tap(channel, (0, 0, deep)), 0], self.spec.tile_k)

    def _load_halo(self, inputs: Coordinates, cursor: Cursor, atom: Memory, first_channel: Index) -> None:
        ring, stage = self.shared.ring("operands"), cursor.stage
        ring.expect(cursor, self.halo.boxes * self.spec.a_box.nbytes)
        for row in range(0, self.halo.rows, self.spec.a_box.rows):
            channel, *pixel = inputs[row, 0]
            # The atom was traced with eight rows. The tensor map has the box's true extents.
            tma.load(atom, (channel - first_channel, *pixel), self.shared.a.rows(stage, row, 8), ring.full(stage))

    @cute.jit
    def _load_weights(self) -> None:
        """Fills the ring of weights. Resident weights are loaded only for the CTA's first tile."""
        halo, scheduler, ring, cursor = self.halo, self.scheduler, self.shared.ring("weights"), Cursor.start()
        end = cutlass.min(scheduler.end, scheduler.first + 1) if halo.resident else scheduler.end
        for index in cutlass.range(scheduler.first, end, scheduler.stride, unroll=1):
            tile = self.tile(index)
            for step in cutlass.range(halo.resident_steps if halo.resident else self.arguments.steps, unroll=1):
                for across in cutlass.range(halo.taps[0], unroll=1):
                    ring.wait_empty(cursor)
                    ring.expect(cursor, halo.weight_stage_bytes(self.spec.b_stage.nbytes))
                    for down in cutlass.range(halo.taps_along(1), unroll=1):
                        self._load_tap(tile, step, across, down, cursor.stage)
                    cursor = ring.next(cursor)
        ring.outlive_peer(cursor)

    def _load_tap(self, tile: Tile, step: Index, across: Index, down: Index, stage: Index) -> None:
        """Loads one tap's weights.

        Sliding stacks all depth taps in N, from the last, which completes the oldest plane.
        """
        spec, halo, arguments = self.spec, self.halo, self.arguments
        assert tile.im2col is not None
        loader = TiledLoader(spec.b, arguments, arguments.b, self.shared.b, self.scheduler.rank, arguments.first_gate)
        (deep, channel), weights = self._split(tile, step), tile.im2col.weights(k_major=not spec.b.run)
        for plane in range(halo.planes):
            tap = halo.tap(channel, (across, down, halo.planes - 1 - plane if halo.slides else deep))
            buffer = (stage * halo.taps_along(1) + down) * halo.planes + plane
            loader.load_from(weights[tile.n, tap, 0], buffer, self.shared.ring("weights").full(stage))

    @cute.jit
    def _apply_prologue(self) -> None:
        scheduler, cursor = self.scheduler, Cursor.start()
        prologue = Prologue.start(self.spec, self.halo, self.given, self.shared)
        for index in cutlass.range(scheduler.first, scheduler.end, scheduler.stride, unroll=1):
            tile = self.tile(index)
            pixels = prologue.pixels(self._inputs(tile, 0))
            for step in cutlass.range(tile.first_step, tile.first_step + tile.steps, unroll=1):
                cursor = prologue.apply(self._inputs(tile, step), pixels, cursor)
