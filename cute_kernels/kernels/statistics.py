"""Reduces a warpgroup's block of a result over its rows, into that block's slots of partial statistics.

The four lanes of a quad share their rows, and each holds 2, 4 or 8 of the columns. The eight quads of a warp add up
by shuffles, the four warps through shared memory, and always in one order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..layouts.arithmetic import Index, choose
from ..layouts.fast_divmod import FastDivmod
from ..layouts.slots import Slots
from ..specs.mainloops import WARPGROUP
from ..specs.statistics import BLOCK_ROWS, QUAD, Blocks, PartialStatistics, Statistic, planes
from . import access
from .moments import Moments, merged, only, share_of_one, squares_of_lines, sum_of_lines, total
from .types import ELEMENT_TYPES, example_pointer

_ROW_LANES = (4, 8, 16)  # the bits of a lane's index that select its quad
_WARPS = WARPGROUP // 32


class Row(NamedTuple):
    """What a thread holds of one row of its block: a pixel, or a few of one sample that it has already added up."""

    index: Index
    live: Any
    sums: list[list]  # for each statistic and column
    pixels: Any = None  # if there are several
    squares: list[list] | None = None  # about their own mean

    @classmethod
    def of_pixels(cls, index: Index, live: Sequence[Any], terms: Sequence[Sequence[Sequence[Any]]]) -> "Row":
        """`terms` are by pixel, statistic and column. Squares that nobody reads are dropped by the compiler."""
        count, by_statistic = total(only(each, 1.0) for each in live), list(zip(*terms))
        sums = [sum_of_lines(live, pixels) for pixels in by_statistic]
        means = [[each * share_of_one(count) for each in columns] for columns in sums]
        return cls(
            index, count > 0.0, sums, count, [squares_of_lines(live, *each) for each in zip(by_statistic, means)]
        )

    def squares_about(self, statistic: int, means: Sequence[Any]) -> list:
        """The squared deviations of this row's pixels from `means`. Only for a row of several pixels."""
        assert self.squares is not None
        gaps = [each * share_of_one(self.pixels) - mean for each, mean in zip(self.sums[statistic], means)]
        return [own + gap * self.pixels * gap for own, gap in zip(self.squares[statistic], gaps)]


def rounded(values: Sequence[Any], dtype: str) -> list:
    """The values rounded to `dtype` and widened again, so that statistics describe what is stored."""
    element = ELEMENT_TYPES[dtype]
    return list(values) if element is Float32 else access.to_floats(access.from_floats(values, element), element)


@cute.jit
def each_sample(slots: Slots, block: Index, visit: Any, state: Int32, may_span: cutlass.Constexpr) -> Int32:
    """`state = visit(sample, state)`, for each sample that the block touches."""
    first, end = slots.samples_of(block)
    if cutlass.const_expr(may_span):
        for sample in cutlass.range(first, end, unroll=1):
            state = visit(sample, state)
    else:
        state = visit(first, state)
    return state


def value_at(partials: PartialStatistics, slot: Index, planes: int, plane: Index, channel: Index) -> Any:
    """A pointer to one channel of one plane of a slot, where each slot has `planes` planes."""
    return partials.values + ((Int64(slot) * planes + plane) * partials.channels + channel)


def write_slot(partials: PartialStatistics, slot: Index, channel: Index, moments: Moments, wanted: Any) -> None:
    for plane, value in enumerate(moments.planes):
        access.store(value_at(partials, slot, len(moments.planes), plane, channel), 4, [value.bitcast(Int32)], wanted)
    access.store(partials.counts + slot, 4, [moments.count.bitcast(Int32)], (channel == 0) & wanted)


@dataclass(frozen=True)
class Reducer:
    statistics: tuple[Statistic, ...]
    partials: PartialStatistics
    scratch: cute.Pointer  # to the warpgroup's `scratch_bytes`
    barrier: Index  # that the warpgroup has to itself
    thread: Index  # within it

    def reduce(
        self, rows: list[Row], channel_of: Any, phase: Index, block: Index, buffer: Int32, may_span: bool = True
    ) -> Int32:
        """Reduces the rows into their slots. Returns which of the two scratch buffers to use next.

        Alternating buffers makes one barrier per slot enough. `channel_of(column)` gives one of the thread's channels,
        and whether the result has it.
        """
        slots = self.partials.slots

        def reduce_sample(sample: Index, buffer: Int32) -> Int32:
            live = [row.live & slots.holds(sample, row.index) if may_span else row.live for row in rows]
            self._reduce_rows(rows, live, channel_of, slots.slot(phase, block, sample), buffer)
            return buffer ^ 1

        return each_sample(slots, block, reduce_sample, buffer, may_span)

    def _reduce_rows(self, rows: list[Row], live: list[Any], channel_of: Any, slot: Index, buffer: Int32) -> None:
        own, columns = self._of_warp(rows, live), len(rows[0].sums[0])
        shape = (32, _WARPS, 1 + planes(self.statistics), 2)
        scratch = cute.make_tensor(self.scratch, cute.make_layout(shape))
        lane, warp = self.thread & 31, self.thread >> 5
        for plane, value in enumerate((own.count, *own.planes)):
            scratch[lane, warp, plane, buffer] = value
        cute.arch.barrier(barrier_id=self.barrier, number_of_threads=WARPGROUP)

        def merge_warps() -> None:
            read = ([scratch[lane, each, plane, buffer] for plane in range(shape[2])] for each in range(_WARPS))
            block = merged([Moments(count, rest) for count, *rest in read], [each.centred for each in self.statistics])
            channel, exists = channel_of(self._column(columns))
            write_slot(self.partials, slot, channel, block, exists & (lane < QUAD * columns))  # the others hold copies

        cutlass.if_generate(warp == _WARPS - 1, merge_warps)  # the first warp is busy with the stores

    def _of_warp(self, rows: list[Row], live: list[Any]) -> Moments:
        """Reduces a warp's rows to one column per lane. Squares are about the warp's mean, to avoid cancellation."""
        count = self._over_quads(sum_of_lines(live, [[1.0 if row.pixels is None else row.pixels] for row in rows]))
        columns, found = len(rows[0].sums[0]), []
        for number, statistic in enumerate(self.statistics):
            lines = [row.sums[number] for row in rows]
            found.append(self._over_quads(sum_of_lines(live, lines)))
            if statistic.centred:
                mean = found[-1] * share_of_one(count)
                means = [cute.arch.shuffle_sync(mean, self._owner(column, columns)) for column in range(columns)]
                if rows[0].pixels is None:
                    squares = squares_of_lines(live, lines, means)
                else:
                    squares = sum_of_lines(live, [row.squares_about(number, means) for row in rows])
                found.append(self._over_quads(squares))
        return Moments(count, found)

    def _over_quads(self, values: list) -> Any:
        """Sums over the quads, leaving each lane its `_column`. Each exchange halves the columns that a lane keeps."""
        for bit in _ROW_LANES:
            half, upper = len(values) // 2, (self.thread & bit) != 0
            kept = sent = values
            if half:
                kept = [cutlass.select_(upper, high, low) for low, high in zip(values, values[half:])]
                sent = [cutlass.select_(upper, low, high) for low, high in zip(values, values[half:])]
            values = [Float32(own) + cute.arch.shuffle_sync_bfly(Float32(other), bit) for own, other in zip(kept, sent)]
        return values[0]

    def _column(self, columns: int) -> Index:
        return sum(choose((self.thread & bit) != 0, half, 0) for bit, half in _halvings(columns))

    def _owner(self, column: int, columns: int) -> Index:
        return (self.thread & (QUAD - 1)) + sum(bit for bit, half in _halvings(columns) if column & half)


def _halvings(columns: int) -> list[tuple[int, int]]:
    """Each bit of the lane that chooses a half of the columns, and the size of that half."""
    return [(bit, columns >> level) for level, bit in enumerate(_ROW_LANES, 1) if columns >> level]


class Placement(NamedTuple):
    """Where a thread of a kernel without tensor cores lies in its CTA's block of rows."""

    block: Index
    row: Index
    index: Index  # of its vector, in row-major order; clamped into the result
    has_row: Any
    has_vector: Any

    @classmethod
    def of(cls, blocks: Blocks) -> "Placement":
        thread = cute.arch.thread_idx()[0]
        block, across = blocks.across.divmod(cute.arch.block_idx()[0])
        row, vector = block * BLOCK_ROWS + (thread >> 2), across * QUAD + (thread & (QUAD - 1))
        has_row, has_vector = row < blocks.partials.slots.rows, vector < blocks.vectors
        index = choose(has_row, row, 0) * blocks.vectors + choose(has_vector, vector, 0)
        return cls(block, row, index, has_row, has_vector)

    def reduce(self, statistics: tuple[Statistic, ...], blocks: Blocks, row: Row, channel_of: Any) -> None:
        reducer = Reducer(statistics, blocks.partials, cute.arch.get_dyn_smem(Float32), 0, cute.arch.thread_idx()[0])
        reducer.reduce([row], channel_of, 0, self.block, Int32(0))


def example_partials() -> PartialStatistics:
    return PartialStatistics(example_pointer("float32", 4), example_pointer("float32", 4), Slots.of(1, 1, 1), 0)


def example_blocks(statistics: Sequence[Statistic]) -> Blocks | None:
    return Blocks(example_partials(), FastDivmod.of(1), 0) if statistics else None
