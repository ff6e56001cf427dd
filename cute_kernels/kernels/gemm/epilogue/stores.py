"""The two ways in which a finished chunk reaches a channels-last result. Both round its float32 values, once."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.nvgpu import warp

from ....layouts.arithmetic import Index, ceil_div, choose
from ....specs.gemm_arguments import ResultArguments, ResultPlacement
from ....specs.mainloops import WARPGROUP
from ... import access
from ...access import thread_in_warpgroup
from .. import tma
from ..shared import Stages
from .chunks import Chunk, Vector, accumulator_copy

FIRST_CONSUMER_BARRIER = 1  # one for each consumer; barrier 0 is the CTA's


def _rounded(values: list[cutlass.Float32], element: Any, shape: cute.Shape) -> cute.Tensor:
    exact, rounded = cute.make_rmem_tensor(shape, cutlass.Float32), cute.make_rmem_tensor(shape, element)
    for index, value in enumerate(values):
        exact[index] = value
    rounded.store(exact.load().to(element))  # as a vector, so that one instruction converts two
    return rounded


@dataclass(frozen=True)
class TmaStore:
    """Stores by stmatrix into a ring of swizzled buffers, then by TMA, awaited only when the buffer is reused."""

    buffers: Stages
    consumer: Index
    leads: Index  # whether this warp issues the consumer's stores

    @cute.jit
    def write(self, result: ResultArguments, chunk: Chunk, values: list[cutlass.Float32], buffer: Int32) -> Int32:
        shared = self.buffers.box(buffer)
        copy = accumulator_copy(chunk.spec, warp.StMatrix8x8x16bOp, self.buffers.element)
        destination = copy.get_slice(thread_in_warpgroup()).partition_D(shared)
        cute.copy(copy, _rounded(values, self.buffers.element, destination.shape), destination)
        cute.arch.fence_proxy("async.shared", space="cta")
        if self.leads:
            # With this wait first, one barrier tells everyone both that this buffer is full and that the next is free.
            cute.arch.cp_async_bulk_wait_group(self.buffers.count - 2, read=True)
        cute.arch.barrier(barrier_id=FIRST_CONSUMER_BARRIER + self.consumer, number_of_threads=WARPGROUP)
        if self.leads:
            with cute.arch.elect_one():  # always the same lane, since a thread can wait only for its own stores
                for part, corner in chunk.boxes(self.buffers, buffer):
                    tma.store(result.memory, part, corner)
                cute.arch.cp_async_bulk_commit_group()
        return choose(buffer == self.buffers.count - 1, 0, buffer + 1)

    @staticmethod
    def finish() -> None:
        """Waits for the outstanding stores, since shared memory must outlive the stores that read it."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)


class DirectStore:
    """Straight from registers, for float32, for rows that phases scatter, and for a swapped result."""

    def write(self, result: ResultArguments, chunk: Chunk, values: list[cutlass.Float32], buffer: Int32) -> Int32:
        base = result.memory
        # Always in pairs: if an accumulator is rounded alone, ptxas serialises the wgmmas that made it.
        rounded, per_word = access.from_floats(values, base.dtype), 32 // base.dtype.width
        packed = []
        for vector in chunk.vectors():
            first, upper_half = divmod(vector.first, per_word)
            own = rounded[first : first + ceil_div(vector.width, per_word)]
            packed.append((vector, [own[0] >> 16] if upper_half else own))
        if base.dtype.width == 16 and not chunk.spec.swapped and chunk.spec.chunk > 8:
            packed = _fill_sectors(packed)
        for vector, words in packed:
            _store(result, chunk, vector, words)
        return buffer


def _fill_sectors(packed: list[tuple[Vector, list[Int32]]]) -> list[tuple[Vector, list[Int32]]]:
    """Exchanges words between neighbouring lanes, so that a quad writes a whole 32-byte sector and not 16 bytes."""
    odd, traded = (thread_in_warpgroup() & 1) == 1, []
    for index in (index for index in range(len(packed)) if index % 4 < 2):
        (vector, (left,)), (_, (right,)) = packed[index], packed[index + 2]  # the same row, 8 channels on
        received = cute.arch.shuffle_sync_bfly(choose(odd, left, right), 1)
        words = [choose(odd, received, left), choose(odd, right, received)]
        traded.append((vector._replace(width=4, channel=vector.channel + choose(odd, 6, 0)), words))
    return traded


def _store(result: ResultArguments, chunk: Chunk, vector: Vector, words: list[Int32]) -> None:
    arguments, tile = chunk.arguments, chunk.tile
    assert isinstance(result.placement, ResultPlacement)
    row, group, split, channels = result.placement
    shape = (arguments.rows, channels, arguments.order.groups.divisor, arguments.order.count)
    # One address serves a thread's whole row: the rest is each instruction's immediate.
    first = (vector.row, vector.channel - vector.known, tile.group, tile.split)
    pointer = result.memory + cute.make_layout(shape, stride=(row, 1, group, split))(first) + vector.known
    inside = vector.has_row & (vector.channel < channels)
    access.store(pointer, vector.width * access.element_bytes(result.memory), words, inside)
