"""The warps' roles under a mainloop that accumulates in registers.

warp 0        loaders -> ring of stages --+--> warpgroup 1: mainloop -> epilogue -> store
                                          +--> warpgroup 2: mainloop -> epilogue -> store
warps 1, 2    residual chunks -> a ring for each consumer ----------------^
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, const_expr

from ...layouts.arithmetic import Index, choose
from ...specs.gemm import GemmSpec
from ...specs.gemm_arguments import GemmArguments
from ...specs.mainloops import WARPGROUP
from .chunks import chunks_of
from .epilogue import GemmEpilogue, Progress
from .producer import Producer
from .ring import Cursor
from .scheduler import Scheduler
from .shared import Shared

_FIRST_TURN_BARRIER = 3  # after the CTA's and the two consumers' stores'


@cute.jit
def play(spec: cutlass.Constexpr, mainloop: cutlass.Constexpr, arguments: GemmArguments, warp: Int32) -> None:
    # Each side finds its own addresses, since ptxas may carry a value across setmaxnreg in local memory.
    if warp < 4:
        if const_expr(spec.register_split):
            cute.arch.setmaxregister_decrease(spec.register_split[0])
        Producer(spec, arguments, Shared.of(spec), warp).play()
    else:
        if const_expr(spec.register_split):
            cute.arch.setmaxregister_increase(spec.register_split[1])
        Consumer(spec, mainloop, arguments, Shared.of(spec), warp).consume((warp >> 2) - 1)


@dataclass(frozen=True)
class Consumer:
    spec: GemmSpec
    mainloop: Any
    arguments: GemmArguments
    shared: Shared
    warp: Int32

    @property
    def scheduler(self) -> Scheduler:
        return Scheduler(self.spec, self.arguments)

    @cute.jit
    def consume(self, consumer: Index) -> None:
        spec, scheduler = self.spec, self.scheduler
        first, stride, first_row = scheduler.share(consumer)
        mainloop = self.mainloop(spec, self.shared, first_row)
        epilogue = GemmEpilogue(spec, self.arguments, self.shared, consumer, self.warp % 4 == 0)
        cursor, progress = Cursor.start(), Progress.start()
        for index in cutlass.range(first, scheduler.end, stride, unroll=1):
            tile = scheduler.tile(index)
            chunks = chunks_of(spec, self.arguments, tile, first_row)
            fetched = epilogue.prefetch(chunks[0])
            accumulators = mainloop.accumulators()
            cursor = self._take_turn(consumer, index, cursor)
            cursor = mainloop.run(accumulators.registers, cursor, tile.steps, partial(self._pass_turn, consumer, index))
            progress = epilogue.run(accumulators, chunks, fetched, progress)
        epilogue.finish()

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
