"""What each warp of the GEMM does: load operands, load the residual, or multiply and finish tiles."""

from dataclasses import dataclass
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Int32, const_expr

from ...layouts.arithmetic import Index, choose
from ...specs.gemm import CONSUMERS, WARPGROUP, GemmSpec
from ...specs.gemm_arguments import GemmArguments
from .chunks import chunks_of
from .epilogue import GemmEpilogue, Progress, residual_ring
from .fragments import FragmentMainloop
from .loaders import LOADERS
from .ring import Cursor
from .scheduler import Scheduler, Tile
from .shared import Shared
from .wgmma import WgmmaMainloop

_FIRST_TURN_BARRIER = 1 + CONSUMERS  # after the CTA's and the stores'


@dataclass(frozen=True)
class Roles:
    spec: GemmSpec
    arguments: GemmArguments
    shared: Shared
    warp: Int32

    @classmethod
    def of(cls, spec: GemmSpec, arguments: GemmArguments, warp: Int32) -> "Roles":
        return cls(spec, arguments, Shared.of(spec), warp)

    @property
    def scheduler(self) -> Scheduler:
        return Scheduler(self.spec, self.arguments)

    @cute.jit
    def load_operands(self) -> None:
        """Runs ahead of the consumers by as many stages as there are, from one tile into the next."""
        scheduler, ring, cursor = self.scheduler, self.shared.ring, Cursor.start()
        for index in cutlass.range(scheduler.first, scheduler.end, scheduler.stride, unroll=1):
            tile = scheduler.tile(index)
            for step in cutlass.range(tile.first_step, tile.first_step + tile.steps, unroll=1):
                ring.wait_empty(cursor)
                self._load_stage(tile, step * self.spec.tile_k, cursor)
                cursor = ring.next(cursor)
        cute.arch.griddepcontrol_launch_dependents()
        if const_expr(self.spec.cluster > 1):
            ring.drain(cursor)

    def _load_stage(self, tile: Tile, k: Index, cursor: Cursor) -> None:
        spec, arguments, shared, rank = self.spec, self.arguments, self.shared, self.scheduler.rank
        sides = ((spec.a, arguments.a, shared.a, tile.m), (spec.b, arguments.b, shared.b, tile.n))
        loaders = [(LOADERS[side.loader](spec, side, arguments, at, to, rank), mn) for side, at, to, mn in sides]
        barrier = shared.ring.full(cursor.stage)

        def issue_tma() -> None:
            shared.ring.expect(cursor, sum(loader.tma_bytes for loader, _ in loaders))
            for loader, origin in loaders:
                if loader.uses_tma:
                    loader.load(tile, origin, k, cursor.stage, barrier)

        if not spec.gathers:
            return issue_tma()
        cutlass.if_generate(self.warp == 0, issue_tma)
        for loader, origin in loaders:
            if not loader.uses_tma:
                loader.load(tile, origin, k, cursor.stage, barrier)
        cute.arch.fence_proxy("async.shared", space="cta")  # wgmma reads through the async proxy
        cute.arch.mbarrier_arrive(barrier)

    @cute.jit
    def load_residuals(self, consumer: Index) -> None:
        scheduler, cursor = self.scheduler, Cursor.start()
        residuals = residual_ring(self.spec, self.arguments, self.shared, consumer)
        first, stride, first_row = scheduler.share(consumer)
        for index in cutlass.range(first, scheduler.end, stride, unroll=1):
            cursor = residuals.fill(chunks_of(self.spec, self.arguments, scheduler.tile(index), first_row), cursor)

    @cute.jit
    def consume(self, consumer: Index) -> None:
        spec, scheduler = self.spec, self.scheduler
        first, stride, first_row = scheduler.share(consumer)
        mainloop = (FragmentMainloop if const_expr(spec.fragments) else WgmmaMainloop)(spec, self.shared, first_row)
        epilogue = GemmEpilogue(spec, self.arguments, self.shared, consumer, self.warp % 4 == 0)
        cursor, progress = Cursor.start(), Progress(Int32(0), Cursor.start())
        for index in cutlass.range(first, scheduler.end, stride, unroll=1):
            tile = scheduler.tile(index)
            chunks = chunks_of(spec, self.arguments, tile, first_row)
            fetched = epilogue.prefetch(chunks[0])
            accumulators = cute.make_rmem_tensor(spec.accumulators, cutlass.Float32)
            cursor = self._take_turn(consumer, index, cursor)
            cursor = mainloop.run(accumulators, cursor, tile.steps, partial(self._pass_turn, consumer, index))
            progress = epilogue.run(accumulators, chunks, fetched, progress)
        epilogue.store.finish()

    def _take_turn(self, consumer: Index, index: Index, cursor: Cursor) -> Cursor:
        """Waits until the other consumer has issued its tile's MMAs, and skips the stages that they read."""
        if not self.spec.pingpong:
            return cursor
        # Without the wait, a parity from two laps ago would pass for a full stage.
        previous = index - self.scheduler.stride
        wait = partial(cute.arch.barrier, barrier_id=_FIRST_TURN_BARRIER + consumer, number_of_threads=2 * WARPGROUP)
        cutlass.if_generate(previous >= 0, wait)
        return self.shared.ring.skip(cursor, choose(previous >= 0, self.scheduler.tile(previous).steps, 0))

    def _pass_turn(self, consumer: Index, index: Index) -> None:
        if self.spec.pingpong:
            other = _FIRST_TURN_BARRIER + 1 - consumer
            arrive = partial(cute.arch.barrier_arrive, barrier_id=other, number_of_threads=2 * WARPGROUP)
            cutlass.if_generate(index + self.scheduler.stride < self.scheduler.end, arrive)
