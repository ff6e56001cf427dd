"""The warps that load: one fills the ring of stages, and one for each consumer fetches its residual."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, const_expr

from ...layouts.arithmetic import Index
from ...specs.gemm import GemmSpec
from ...specs.gemm_arguments import GemmArguments
from .chunks import chunks_of
from .epilogue import residual_ring
from .loaders import loaders_of
from .ring import Cursor
from .scheduler import Scheduler, Tile
from .shared import Shared


@dataclass(frozen=True)
class Producer:
    spec: GemmSpec
    arguments: GemmArguments
    shared: Shared
    warp: Int32

    @property
    def scheduler(self) -> Scheduler:
        return Scheduler(self.spec, self.arguments)

    @cute.jit
    def play(self) -> None:
        if (self.warp == 0) | self.spec.gathers:
            self.load_operands()
        if const_expr(self.spec.residual_stages):  # noqa: SIM102 - one test is made while tracing, the other on the GPU
            if (self.warp >= 1) & (self.warp <= self.spec.loop.consumers):
                self.load_residuals(self.warp - 1)

    @cute.jit
    def load_operands(self) -> None:
        """Runs ahead of the consumers by as many stages as there are, from one tile into the next."""
        scheduler, ring, cursor = self.scheduler, self.shared.ring, Cursor.start()
        for index in cutlass.range(scheduler.first, scheduler.end, scheduler.stride, unroll=1):
            tile = scheduler.tile(index)
            for step in cutlass.range(tile.first_step, tile.first_step + tile.steps, unroll=1):
                ring.wait_empty(cursor)
                self._load_stage(tile, step, cursor)
                cursor = ring.next(cursor)
        cute.arch.griddepcontrol_launch_dependents()
        if const_expr(self.spec.cluster > 1):
            ring.drain(cursor)

    def _load_stage(self, tile: Tile, step: Index, cursor: Cursor) -> None:
        ring, k = self.shared.ring, step * self.spec.tile_k
        loaders = list(zip(loaders_of(self.spec, self.arguments, self.shared, self.scheduler.rank), (tile.m, tile.n)))
        barrier = ring.full(cursor.stage)

        def issue_tma() -> None:
            ring.expect(cursor, sum(loader.tma_bytes for loader, _ in loaders))
            for loader, origin in loaders:
                if loader.uses_tma:
                    loader.load(tile, origin, k, cursor.stage, barrier)

        if not self.spec.gathers:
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
