"""Reduces a warpgroup's block of a result over its rows, into that block's slots of partial statistics.

The four lanes of a quad share their rows, and each holds 2, 4 or 8 of the columns. The eight quads of a warp add up
by shuffles, the four warps through shared memory, and always in one order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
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
from .moments import Moments, only, share_of_one
from .types import ELEMENT_TYPES, example_pointer

_ROW_LANES = (4, 8, 16)  # the bits of a lane's number that count its quad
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
        count = _total([only(each, 1.0) for each in live])
        columns = [list(zip(*by_pixel)) for by_pixel in zip(*terms)]
        sums = [[_total(list(map(only, live, column))) for column in each] for each in columns]

        def squares(column: Sequence[Any], total: Any) -> Any:
            gaps = [only(alive, value - total * share_of_one(count)) for alive, value in zip(live, column)]
            return _total([gap * gap for gap in gaps])

        return cls(index, count > 0.0, sums, count, [list(map(squares, *each)) for each in zip(columns, sums)])

    def squares_about(self, statistic: int, column: int, mean: Any) -> Any:
        if self.squares is None:
            gap = self.sums[statistic][column] - mean
            return gap * gap
        gap = self.sums[statistic][column] * share_of_one(self.pixels) - mean
        return self.squares[statistic][column] + gap * self.pixels * gap


def rounded(values: Sequence[Any], dtype: str) -> list:
    """As they would be stored."""
    element = ELEMENT_TYPES[dtype]
    return list(values) if element is Float32 else access.to_floats(access.from_floats(values, element), element)


@dataclass(frozen=True)
class Reducer:
    statistics: tuple[Statistic, ...]
    partials: PartialStatistics
    scratch: cute.Pointer  # to the warpgroup's `scratch_bytes`
    barrier: Index  # that the warpgroup has to itself
    thread: Index  # within it

    @cute.jit
    def reduce(self, rows: list, channel_of: Any, layer: Index, block: Index, buffer: Int32) -> Int32:
        """`channel_of(column)` gives one of the thread's channels, and whether the result has it.

        Returns the scratch buffer to use next. There are two, so that one barrier a slot is enough.
        """
        sample, end = self.partials.slots.samples_of(block)
        while sample < end:
            self._reduce_sample(rows, channel_of, self.partials.slots.slot(layer, block, sample), sample, buffer)
            sample, buffer = sample + 1, buffer ^ 1
        return buffer

    def _reduce_sample(self, rows: list[Row], channel_of: Any, slot: Index, sample: Index, buffer: Int32) -> None:
        own = self._of_warp(rows, [row.live & self.partials.slots.holds(sample, row.index) for row in rows])
        shape = (32, _WARPS, 1 + planes(self.statistics), 2)
        scratch = cute.make_tensor(self.scratch, cute.make_layout(shape))
        lane, warp = self.thread & 31, self.thread >> 5
        for plane, value in enumerate((own.count, *own.planes)):
            scratch[lane, warp, plane, buffer] = value
        cute.arch.barrier(barrier_id=self.barrier, number_of_threads=WARPGROUP)

        def write_slot() -> None:
            read = ([scratch[lane, each, plane, buffer] for plane in range(shape[2])] for each in range(_WARPS))
            centred = [each.centred for each in self.statistics]
            total = reduce(lambda a, b: a.merged(b, centred), (Moments(count, rest) for count, *rest in read))
            self._write(total, slot, len(rows[0].sums[0]), channel_of)

        cutlass.if_generate(warp == _WARPS - 1, write_slot)  # the first warp is busy with the stores

    def _of_warp(self, rows: list[Row], mine: list[Any]) -> Moments:
        """Each lane ends with one column. The squares are about the warp's own mean, so nothing cancels."""

        def masked(value_of: Callable[[Row], Any]) -> Any:
            return _total([only(wanted, value_of(row)) for wanted, row in zip(mine, rows)])

        count = self._over_quads([masked(lambda row: 1.0 if row.pixels is None else row.pixels)])
        columns, found = range(len(rows[0].sums[0])), []
        for number, statistic in enumerate(self.statistics):
            found.append(self._over_quads([masked(lambda row: row.sums[number][column]) for column in columns]))  # noqa: B023
            if statistic.centred:
                mean = found[-1] * share_of_one(count)
                means = [cute.arch.shuffle_sync(mean, self._owner(column, len(columns))) for column in columns]
                squares = [masked(lambda row: row.squares_about(number, at, means[at])) for at in columns]  # noqa: B023
                found.append(self._over_quads(squares))
        return Moments(count, found)

    def _over_quads(self, values: list) -> Any:
        """The total of the lane's `_column`. Each exchange halves what a lane keeps: 7 shuffles for 8, not 24."""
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

    def _write(self, total: Moments, slot: Index, columns: int, channel_of: Any) -> None:
        values, counts, _, channels = self.partials
        channel, exists = channel_of(self._column(columns))
        exists = exists & ((self.thread & 31) < QUAD * columns)  # the other lanes hold copies
        for plane, value in enumerate(total.planes):
            offset = (Int64(slot) * len(total.planes) + plane) * channels + channel
            access.store(values + offset, 4, [value.bitcast(Int32)], exists)
        access.store(counts + slot, 4, [total.count.bitcast(Int32)], exists & (channel == 0))


def _halvings(columns: int) -> list[tuple[int, int]]:
    """Each bit of the lane that chooses a half of the columns, and the size of that half."""
    return [(bit, columns >> level) for level, bit in enumerate(_ROW_LANES, 1) if columns >> level]


def _total(values: Sequence[Any]) -> Any:
    return reduce(add, values)


class Placement(NamedTuple):
    """A thread of a kernel without tensor cores, within its CTA's block."""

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
