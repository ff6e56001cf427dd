"""What the mainloops that accumulate in registers share: how consumers take turns, and how a chunk is read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Float32

from ....layouts.arithmetic import Index, choose
from ....specs.gemm import GemmSpec
from ....specs.mainloops import SLAB, WARPGROUP, WGMMA
from ...assembly import inline
from ..ring import Cursor
from ..scheduler import Tile
from .mainloop import Mainloop

_FIRST_TURN_BARRIER = 3  # barrier 0 is the CTA's, and 1 and 2 serve the consumers' stores
PassTurn = Callable[[], None]


def below_the_wait(sums: list[Float32]) -> list[Float32]:
    """The results of wgmmas, for use after the wait that covers them.

    The compiler takes a wgmma's results to be ready at once, and may move their first use above the wait. So they
    pass through an empty block of assembly, which it must keep below.
    """
    constraints = ",".join(["=f"] * len(sums) + [str(at) for at in range(len(sums))])
    return inline("", constraints, sums, [Float32] * len(sums), volatile=True)


@dataclass(frozen=True)
class Registers:
    """A thread's share of a consumer's tile: slab after slab, each from its first column to its last."""

    spec: GemmSpec
    sums: cute.Tensor

    def read(self, slab: int, column: int) -> list[Float32]:
        first, count = (size * SLAB // WARPGROUP for size in (slab * self.spec.mma_columns + column, self.spec.chunk))
        values = [self.sums[first + value] for value in range(count)]
        # One chunk at a time: with all of a tile's sums in one block, ptxas lengthens the K loop.
        return below_the_wait(values) if self.spec.mainloop == WGMMA.name else values


class RegisterMainloop(Mainloop):
    @property
    def first_row(self) -> Index:
        return self.source.scheduler.first_row(self.consumer)

    def multiply(self, tile: Tile, cursor: Cursor) -> tuple[Registers, Cursor]:
        registers, cursor = self.registers(), self._take_turn(tile, cursor)
        return registers, self.run(registers.sums, cursor, tile.steps, partial(self._pass_turn, tile))

    def registers(self) -> Registers:
        return Registers(self.spec, cute.make_rmem_tensor(self.spec.loop.accumulators(self.spec), Float32))

    def run(self, accumulators: cute.Tensor, cursor: Cursor, steps: Index, pass_turn: PassTurn) -> Cursor:
        """Multiplies `steps` stages, and calls `pass_turn` once the last MMA is issued."""
        raise NotImplementedError

    def _take_turn(self, tile: Tile, cursor: Cursor) -> Cursor:
        """Waits until the other consumer has issued its tile's MMAs, and skips the stages that they read."""
        if not self.spec.pingpong:
            return cursor
        # A barrier tracks only a lap's parity. A consumer that ran a lap ahead would take an old stage for a full one.
        previous, own = tile.index - self.source.scheduler.stride, _FIRST_TURN_BARRIER + self.consumer
        cutlass.if_generate(previous >= 0, partial(cute.arch.barrier, barrier_id=own, number_of_threads=2 * WARPGROUP))
        return self.shared.ring("operands").skip(cursor, choose(previous >= 0, self.source.tile(previous).steps, 0))

    def _pass_turn(self, tile: Tile) -> None:
        if self.spec.pingpong:
            scheduler, other = self.source.scheduler, _FIRST_TURN_BARRIER + 1 - self.consumer
            arrive = partial(cute.arch.barrier_arrive, barrier_id=other, number_of_threads=2 * WARPGROUP)
            cutlass.if_generate(tile.index + scheduler.stride < scheduler.end, arrive)
