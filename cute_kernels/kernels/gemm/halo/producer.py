"""The warps that load: one the halo, and one the weights, so that neither ring waits for the other."""

from dataclasses import dataclass
from functools import partial

import cutlass
import cutlass.cute as cute

from ....layouts.arithmetic import Index
from ....layouts.device import tiled_box
from ....specs.gemm_arguments import Memory
from ....specs.halo import HaloSpec
from .. import tma
from ..loaders import TiledLoader
from ..producer import Producer
from ..ring import Cursor
from ..scheduler import Tile
from .scheduler import HaloScheduler, Step
from .shared import HaloShared


@dataclass(frozen=True)
class HaloProducer(Producer):
    spec: HaloSpec
    shared: HaloShared

    @property
    def scheduler(self) -> HaloScheduler:
        return HaloScheduler(self.spec, self.arguments)

    def _load_stage(self, tile: Tile, step: Index, cursor: Cursor) -> None:
        given, at = self.arguments.halo, self.scheduler.step(tile, step)
        assert given is not None
        self.shared.ring.expect(cursor, self.spec.halo_bytes)
        load = partial(self._load_halo, tile, cursor.stage)
        if not self.spec.joins:
            return load(self.arguments.a, at)
        rest = at._replace(channel=at.channel - given.cat_at)
        cutlass.if_generate(rest.channel < 0, partial(load, self.arguments.a, at), partial(load, given.appended, rest))

    def _load_halo(self, tile: Tile, stage: Index, atom: Memory, at: Step) -> None:
        assert tile.patch is not None
        for row in range(0, self.spec.halo.rows, self.spec.halo_box.rows):
            shared = self.shared.eight_rows(stage, row)
            box = tiled_box((at.channel, *self.spec.halo.input(at.origin, row), tile.patch.image), *shared.shape)
            tma.load_box(atom, box, shared, self.shared.ring.full(stage))

    @cute.jit
    def load_weights(self) -> None:
        """For the CTA's first tile alone, if they are resident. A kernel that slides stacks a step's planes."""
        spec, scheduler, ring, cursor = self.spec, self.scheduler, self.shared.weight_ring, Cursor.start()
        end = cutlass.min(scheduler.end, scheduler.first + 1) if spec.resident else scheduler.end
        steps = spec.weight_stages // spec.taps[0] if spec.resident else self.arguments.steps
        for index in cutlass.range(scheduler.first, end, scheduler.stride, unroll=1):
            tile = scheduler.tile(index)
            for step in cutlass.range(steps, unroll=1):
                at = scheduler.step(tile, step)
                for tap in cutlass.range(spec.taps[0], unroll=1):
                    ring.wait_empty(cursor)
                    ring.expect(cursor, spec.weight_stage_bytes)
                    for down in cutlass.range(spec.halo.taps_along(1), unroll=1):
                        self._load_tap(tile, at, tap, down, cursor.stage)
                    cursor = ring.next(cursor)

    def _load_tap(self, tile: Tile, at: Step, across: Index, down: Index, stage: Index) -> None:
        spec, arguments = self.spec, self.arguments
        assert tile.im2col is not None
        loader = TiledLoader(spec, spec.b, arguments, arguments.b, self.shared.b, 0, arguments.first_gate)
        for block in range(spec.planes):  # the first block of N is the oldest plane, which the last tap completes
            plane = spec.planes - 1 - block if spec.slides else at.plane
            column = spec.halo.column(tile.im2col, (across, down, plane), at.channel)
            buffer = (stage * spec.halo.taps_along(1) + down) * spec.planes + block
            loader.load(tile, tile.n, column, buffer, self.shared.weight_ring.full(stage))
