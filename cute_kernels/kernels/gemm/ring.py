"""A ring of shared-memory stages between producers and consumers, guarded by two mbarriers a stage."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32

from ...layouts.arithmetic import Index, choose
from ...specs.rings import RingSpec


class Cursor(NamedTuple):
    stage: Int32
    lap: Int32  # the lap's parity, which is all that an mbarrier tracks

    @classmethod
    def start(cls) -> "Cursor":
        return cls(Int32(0), Int32(0))


@dataclass(frozen=True)
class Ring:
    barriers: cute.Pointer  # every stage's "full", then every stage's "empty"
    spec: RingSpec

    def initialise(self) -> None:
        for stage in range(self.spec.stages):
            cute.arch.mbarrier_init(self.full(stage), self.spec.fills)
            cute.arch.mbarrier_init(self.empty(stage), self.spec.releases * self.spec.ctas)

    def full(self, stage: Index) -> cute.Pointer:
        return self.barriers + stage

    def empty(self, stage: Index) -> cute.Pointer:
        return self.barriers + (stage + self.spec.stages)

    def next(self, cursor: Cursor) -> Cursor:
        wraps = cursor.stage == self.spec.stages - 1
        lap = choose(wraps, cursor.lap ^ 1, cursor.lap) if self.spec.refilled else cursor.lap
        return Cursor(choose(wraps, 0, cursor.stage + 1), lap)

    def skip(self, cursor: Cursor, count: Index) -> Cursor:
        position = Uint32(cursor.stage + count)
        return Cursor(Int32(position % self.spec.stages), cursor.lap ^ Int32(position // self.spec.stages & 1))

    def wait_empty(self, cursor: Cursor) -> None:
        # A fresh barrier lets a wait for parity 1 through, so the first lap does not block.
        cute.arch.mbarrier_wait(self.empty(cursor.stage), cursor.lap ^ 1)

    def wait_full(self, cursor: Cursor) -> None:
        cute.arch.mbarrier_wait(self.full(cursor.stage), cursor.lap)

    def expect(self, cursor: Cursor, byte_count: int) -> None:
        """Arrives on "full", once per warp, announcing TMA's bytes. A box counts whole, with its out-of-bounds fill."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self.full(cursor.stage), byte_count)

    def release(self, stage: Index, wanted: Index = True) -> None:
        """Arrives on "empty", once per warp, in every CTA that fills the stage: lane i tells CTA i."""
        if self.spec.refilled:
            lane, ctas = cute.arch.lane_idx(), self.spec.ctas
            peer = lane if ctas > 1 else None
            cutlass.if_generate((lane < ctas) & wanted, lambda: cute.arch.mbarrier_arrive(self.empty(stage), peer))

    def release_after_loads(self, stage: Index, wanted: Index = True) -> None:
        """Releases a stage read by ordinary loads. They need a proxy fence to be ordered before TMA's refill."""
        if self.spec.refilled:
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
            self.release(stage, wanted)

    def fill_after_stores(self, stage: Index) -> None:
        """Arrives on "full" for a stage that the warp wrote. The fence orders that before TMA's next write there."""
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.full(stage))

    def drain(self, cursor: Cursor) -> None:
        """Waits until every stage has been released."""
        for _ in range(self.spec.stages):
            self.wait_empty(cursor)
            cursor = self.next(cursor)

    def outlive_peer(self, cursor: Cursor) -> None:
        """A CTA must not exit before its peer's last arrival on a ring that they share."""
        if self.spec.ctas > 1:
            self.drain(cursor)
