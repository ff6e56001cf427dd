"""A ring of shared-memory stages between producers and consumers, guarded by two mbarriers a stage."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Uint32, const_expr

from ...layouts.arithmetic import Index, choose


class Cursor(NamedTuple):
    stage: Int32
    lap: Int32  # its parity, which is all that an mbarrier tracks

    @classmethod
    def start(cls) -> "Cursor":
        return cls(Int32(0), Int32(0))


@dataclass(frozen=True)
class Ring:
    barriers: cute.Pointer  # every stage's "full", then every stage's "empty"
    stages: int
    ctas: int = 1  # that write into each stage, and so must hear of its release

    def initialise(self, producer_arrivals: int, consumer_warps: int) -> None:
        for stage in range(self.stages):
            cute.arch.mbarrier_init(self.full(stage), producer_arrivals)
            cute.arch.mbarrier_init(self.empty(stage), consumer_warps * self.ctas)

    def full(self, stage: Index) -> cute.Pointer:
        return self.barriers + stage

    def empty(self, stage: Index) -> cute.Pointer:
        return self.barriers + (stage + self.stages)

    def next(self, cursor: Cursor) -> Cursor:
        wraps = cursor.stage == self.stages - 1
        return Cursor(choose(wraps, 0, cursor.stage + 1), choose(wraps, cursor.lap ^ 1, cursor.lap))

    def skip(self, cursor: Cursor, count: Index) -> Cursor:
        position = Uint32(cursor.stage + count)
        return Cursor(Int32(position % self.stages), cursor.lap ^ Int32(position // self.stages & 1))

    def wait_empty(self, cursor: Cursor) -> None:
        # A fresh barrier lets a wait for parity 1 through, so the first lap does not block.
        cute.arch.mbarrier_wait(self.empty(cursor.stage), cursor.lap ^ 1)

    def wait_full(self, cursor: Cursor) -> None:
        cute.arch.mbarrier_wait(self.full(cursor.stage), cursor.lap)

    def expect(self, cursor: Cursor, byte_count: int) -> None:
        """A warp's arrival, with the bytes that TMA will bring. Boxes count whole, out-of-bounds fill included."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self.full(cursor.stage), byte_count)

    @cute.jit
    def release(self, stage: Index, wanted: Index = True) -> None:
        """A warp's arrival on "empty": lane i tells CTA i."""
        lane = cute.arch.lane_idx()
        if (lane < self.ctas) & wanted:
            if const_expr(self.ctas == 1):
                cute.arch.mbarrier_arrive(self.empty(stage))
            else:
                cute.arch.mbarrier_arrive(self.empty(stage), lane)

    def release_after_loads(self, stage: Index) -> None:
        """For a stage read by ordinary loads, which a barrier alone does not order before TMA's refill."""
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()
        self.release(stage)

    def fill_after_stores(self, stage: Index) -> None:
        """A warp's arrival on "full", for a stage that it wrote itself. The fence is for TMA's next write there."""
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.full(stage))

    def drain(self, cursor: Cursor) -> None:
        """Waits for every release. A CTA must outlive its peer's last arrival on its barriers."""
        for _ in range(self.stages):
            self.wait_empty(cursor)
            cursor = self.next(cursor)
