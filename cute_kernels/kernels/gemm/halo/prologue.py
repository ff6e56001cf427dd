"""The warpgroup that applies the prologue: in place, once for each element, a stage ahead of the consumers."""

from dataclasses import dataclass
from functools import reduce
from operator import and_

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32

from ....layouts.arithmetic import Index, within
from ....layouts.linear import VECTOR_BYTES
from ....specs.gemm_arguments import GemmArguments, HaloArguments
from ....specs.halo import HaloSpec
from ....specs.mainloops import WARPGROUP
from ... import access
from ...expression import evaluate_runs
from ..chunks import thread_in_warpgroup
from ..ring import Cursor
from ..scheduler import Tile
from ..shared import operand_type
from .scheduler import HaloScheduler, Step
from .shared import HaloShared, load_words, store_words

_VECTOR = VECTOR_BYTES // 2  # elements


@dataclass(frozen=True)
class Prologue:
    """A thread keeps to one vector of channels, so it reads its operands once a stage."""

    spec: HaloSpec
    arguments: GemmArguments
    shared: HaloShared

    @cute.jit
    def apply(self) -> None:
        spec, scheduler, cursor = self.spec, HaloScheduler(self.spec, self.arguments), Cursor.start()
        ring, ready, pixels, across = self.shared.ring, self.shared.ready, self.shared.pixels, spec.tile_k // _VECTOR
        first_row, vector = Int32(Uint32(thread_in_warpgroup()) // across), thread_in_warpgroup() & (across - 1)
        for index in cutlass.range(scheduler.first, scheduler.end, scheduler.stride, unroll=1):
            tile = scheduler.tile(index)
            for step in cutlass.range(tile.first_step, tile.first_step + tile.steps, unroll=1):
                at = scheduler.step(tile, step)
                channel = at.channel + vector * _VECTOR
                operands = self._operands(tile, channel)
                ring.wait_full(cursor)
                for row in cutlass.range(first_row, spec.halo.rows, WARPGROUP // across, unroll=1):
                    if self._exists(at, row, channel):  # the padding keeps TMA's zeros
                        self._transform(pixels.address(cursor.stage, row, vector), operands)
                ready.fill_after_stores(cursor.stage)
                cursor = ring.next(cursor)

    @property
    def _given(self) -> HaloArguments:
        assert self.arguments.halo is not None
        return self.arguments.halo

    def _operands(self, tile: Tile, channel: Index) -> list[list[cutlass.Float32]]:
        assert tile.patch is not None
        starts = (pointer + (stride * tile.patch.image + channel) for pointer, stride in self._given.factors)
        exists = channel < self._given.bounds[0]
        return [access.to_floats(access.load_vectors(start, _VECTOR, exists), cutlass.Float32) for start in starts]

    def _exists(self, at: Step, row: Index, channel: Index) -> Index:
        return reduce(and_, map(within, (channel, *self.spec.halo.input(at.origin, row)), self._given.bounds))

    def _transform(self, address: Int32, operands: list[list[cutlass.Float32]]) -> None:
        assert self.spec.prologue is not None
        element = operand_type(self.spec)
        (values,) = evaluate_runs((self.spec.prologue,), access.to_floats(load_words(address, 4), element), operands)
        store_words(address, access.from_floats(values, element))
