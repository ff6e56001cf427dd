"""Where partial statistics lie: one fixed slot for each block of rows and each sample that the block touches."""

from math import gcd
from typing import NamedTuple

from .arithmetic import Index, ceil_div, choose, within
from .fast_divmod import FastDivmod


class Slots(NamedTuple):
    """Numbers the slots. A slot's index is block + sample, which is unique since both only grow with the row.

    Each phase has its own slots. Statistics over the batch take all the rows as one sample.
    """

    rows: Index  # of one phase
    sample_rows: FastDivmod
    block_rows: FastDivmod
    phases: Index
    per_phase: Index

    @classmethod
    def of(cls, rows: int, samples: int, block_rows: int, phases: int = 1) -> "Slots":
        extents = FastDivmod.of(max(rows // samples, 1)), FastDivmod.of(block_rows)
        return cls(rows, *extents, phases if rows else 0, ceil_div(rows, block_rows) + samples - 1)

    @property
    def used(self) -> int:
        """The slots written, on the host: one per block, and one more per sample that starts inside a block."""
        block, starts = self.block_rows.divisor, max(self.rows // self.sample_rows.divisor - 1, 0)
        aligned = starts // (block // gcd(block, self.sample_rows.divisor))
        return self.phases * (ceil_div(self.rows, block) + starts - aligned)

    @property
    def most_per_sample(self) -> int:
        """On the host: the most slots that one sample has, over all phases."""
        rows, block = self.sample_rows.divisor, self.block_rows.divisor
        latest_start = block - gcd(block, rows) if rows < self.rows else 0  # of a sample, within its first block
        return self.phases * ceil_div(latest_start + rows, block)

    def slot(self, phase: Index, block: Index, sample: Index) -> Index:
        return phase * self.per_phase + block + sample

    def samples_of(self, block: Index) -> tuple[Index, Index]:
        """The samples that a block touches, as (first, end). A block past the last row has none."""
        first = block * self.block_rows.divisor
        after = first + self.block_rows.divisor
        last = choose(after < self.rows, after, self.rows) - 1
        return self.sample_rows.divmod(first)[0], choose(first < self.rows, self.sample_rows.divmod(last)[0] + 1, 0)

    def blocks_of(self, sample: Index) -> tuple[Index, Index]:
        """The blocks that a sample touches, as (first, end)."""
        first = sample * self.sample_rows.divisor
        return self.block_rows.divmod(first)[0], self.block_rows.divmod(first + self.sample_rows.divisor - 1)[0] + 1

    def holds(self, sample: Index, row: Index) -> Index:
        return within(row - sample * self.sample_rows.divisor, self.sample_rows.divisor)
