"""Statistics of each channel in the GEMM's epilogue. They are taken of a band of chunks at a time.

A statistic of a result that TMA stores is read back from the store's buffer, transposed. A quad then has a whole column
of the band, and warps exchange nothing. Any other is reduced from the accumulators' layout, by a `Reducer`.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32
from cutlass.cute.nvgpu import warp

from ....layouts.arithmetic import Index, choose
from ....layouts.device import plain
from ....specs.statistics import QUAD, PartialStatistics
from ... import access
from ...access import Words, thread_in_warpgroup
from ...assembly import has_bit
from ...moments import across_quad, share_of_one, squares_of_lines, sum_of_lines
from ...statistics import Reducer, Row, each_sample, value_at
from ...types import ELEMENT_TYPES
from ..shared import Stages
from .chunks import Chunk

_WARP = 32  # lanes. Each gives ldmatrix one row's address, and votes on one row


def _block(chunk: Chunk) -> Index:
    """The number of the block of rows that starts with this chunk, by which its slots are found."""
    return Int32(Uint32(chunk.counted_row()) // chunk.spec.statistics_rows)


def _may_span(chunk: Chunk) -> bool:
    """Whether a block's rows may lie in several samples, or in none, as those of a tile that only fills a cluster."""
    return not chunk.spec.in_strips or chunk.spec.cluster > 1


def reduce_registers(reducer: Reducer, band: Sequence[tuple[Chunk, list]], buffer: Int32) -> Int32:
    """Reduces from registers. `band` is some chunks of one column, each with every statistic's rounded values."""
    rows = [
        Row(chunk.counted_row(own[0].first), own[0].has_row, [[each[at] for at in _places(own)] for each in terms])
        for chunk, terms in band
        for own in chunk.vectors_by_row()
    ]
    chunk = band[0][0]
    first, channels = chunk.vectors()[0].channel, chunk.arguments.channels

    def channel_of(column: Index) -> tuple[Index, Any]:
        channel = first + (column >> 1) * 2 * QUAD + (column & 1)
        return chunk.tile.group * channels + channel, channel < channels

    return reducer.reduce(rows, channel_of, chunk.tile.phase_index, _block(chunk), buffer, _may_span(chunk))


def _places(vectors: Sequence[Any]) -> list[int]:
    return [vector.first + step for vector in vectors for step in range(vector.width)]


def read_column(chunk: Chunk, buffers: Stages, buffer: Index) -> Words:
    """Quad c of the warpgroup reads column c of a staged chunk. Its lane q gets rows 2q and 2q + 1 of every eight."""
    thread, stage, words = thread_in_warpgroup(), buffers.stage, []
    atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(True, 4), buffers.element)
    # The swizzle repeats every eight rows, so a lane applies it once, and every other address is an offset from that.
    own = buffers.start + plain(buffers.swizzled_bytes(0)((thread & 31, thread >> 5, 0))) + buffer * stage.nbytes
    for first in range(0, stage.rows, _WARP):
        address = own.toint() + first * stage.box.swizzle
        pointer = cute.make_ptr(buffers.element, address, cutlass.AddressSpace.smem, assumed_align=16)
        values = cute.make_rmem_tensor(8, buffers.element)
        cute.copy(atom, cute.make_tensor(pointer, 8), values)
        words += access.words_of(values)
    return words


@dataclass(frozen=True)
class Columns:
    """A band as `read_column` gives it: all of a consumer's slabs, and a few chunks across."""

    partials: PartialStatistics
    chunks: Sequence[Chunk]
    words: Sequence[Words]

    def reduce(self) -> None:
        spec, slots, block = self.chunks[0].spec, self.partials.slots, _block(self.chunks[0])

        def reduce_sample(sample: Index, state: Int32) -> Int32:
            slot = slots.slot(0, block, sample)
            # If two opposite corners of the band are in the result and the sample, all its rows are and need no masks.
            cutlass.if_generate(
                self._counts(sample, 0, 0) & self._counts(sample, spec.slabs - 1, spec.slab - 1),
                lambda: self._reduce_rows(slot, [True] * (spec.consumer_rows // QUAD), Float32(spec.consumer_rows)),
                lambda: self._reduce_rows(slot, *self._live_rows(sample)),
            )
            return state

        each_sample(slots, block, reduce_sample, Int32(0), _may_span(self.chunks[0]))

    def _counts(self, sample: Index, slab: int, row: Index) -> Index:
        """Whether a row is in the result and in the sample. A tile of strips has only one sample."""
        chunk = self.chunks[0]
        if chunk.spec.in_strips:
            return chunk.rows.destination(slab, row)[1]
        return self.partials.slots.holds(sample, chunk.rows.m(slab) + row)

    def _live_rows(self, sample: Index) -> tuple[list, Float32]:
        """Whether each of the thread's rows counts, and how many of the band's rows do. Each lane votes on one."""
        spec, lane, live, count = self.chunks[0].spec, thread_in_warpgroup() & 31, [], Int32(0)
        for first in range(0, spec.consumer_rows, _WARP):
            ballot = cute.arch.vote_ballot_sync(self._counts(sample, first // spec.slab, first % spec.slab + lane))
            own = ballot >> (lane & (QUAD - 1)) * 2
            live += [has_bit(own, row + step, volatile=False) for row in range(0, _WARP, 8) for step in range(2)]
            count += cute.arch.popc(ballot)
        return live, Float32(count)

    def _reduce_rows(self, slot: Index, live: list, count: Float32) -> None:
        """Reduces the rows in two passes: the squares are about the band's own mean, to avoid cancellation."""
        (statistic,) = self.chunks[0].spec.statistics
        columns: dict[int, list] = defaultdict(list)
        for chunk, words in zip(self.chunks, self.words):
            columns[chunk.column] += access.to_floats(words, ELEMENT_TYPES[statistic.dtype])
        rows = list(zip(*columns.values()))
        planes = [list(map(across_quad, sum_of_lines(live, rows)))]
        if statistic.centred:
            means = [each * share_of_one(count) for each in planes[0]]
            planes.append(list(map(across_quad, squares_of_lines(live, rows, means))))
        self._write(slot, count, dict(zip(columns, zip(*planes))))

    def _write(self, slot: Index, count: Float32, columns: dict[int, tuple]) -> None:
        """The first lane of a quad writes its sum, and the second its squares."""
        chunk, thread = self.chunks[0], thread_in_warpgroup()
        partials, channels, planes = self.partials, chunk.arguments.channels, len(columns[chunk.column])
        channel, plane = chunk.tile.n + (thread >> 2), thread & (QUAD - 1)
        pointer = value_at(partials, slot, planes, plane, chunk.tile.group * channels + channel)
        room = choose(plane < planes, channels - channel, 0)
        for column, found in columns.items():
            value = Float32(cutlass.select_(plane == 0, found[0], found[-1]))
            access.store(pointer + column, 4, [value.bitcast(Int32)], column < room)
        if chunk.column == 0:
            access.store(
                partials.counts + slot, 4, [count.bitcast(Int32)], (thread | chunk.tile.n | chunk.tile.group) == 0
            )
