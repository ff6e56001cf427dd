"""Statistics of a result's channels: the partials that a kernel writes beside it, and the kernel that merges them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..epilogue import Epilogue, Expr
from ..epilogue.results import Results, expressions_of
from ..layouts.arithmetic import Index
from ..layouts.fast_divmod import FastDivmod
from ..layouts.slots import Slots
from ..stored import Fields, stored
from .kernel import KernelSpec
from .mainloops import WARPGROUP

QUAD = 4  # lanes that share a row
BLOCK_ROWS = WARPGROUP // QUAD  # of a kernel without tensor cores, whose threads each hold one
SLOTS_IN_FLIGHT = 8  # slots that a thread of the merge loads in one trip to L2
LANES_AT_ONCE = 4  # lanes of a group that it then reads from shared memory at once


@stored("statistic")
@dataclass(frozen=True)
class Statistic:
    """The sum of an expression, once rounded to `dtype`; if `centred`, the sum of its squared deviations too."""

    expression: Expr
    dtype: str
    centred: bool


def planes(statistics: Sequence[Statistic]) -> int:
    """Floats that a slot holds for each channel."""
    return sum(1 + each.centred for each in statistics)


def scratch_bytes(statistics: Sequence[Statistic]) -> int:
    """A warpgroup's scratch: two buffers, each with one float per thread for every plane and for the count."""
    return 2 * (planes(statistics) + 1) * WARPGROUP * 4 if statistics else 0


class EpilogueSpec(KernelSpec):
    """A kernel that evaluates an epilogue, and may take statistics of it."""

    results: Results
    statistics: tuple[Statistic, ...]

    @property
    def epilogue(self) -> Epilogue:
        """The results' expressions, then the statistics'."""
        return (*expressions_of(self.results), *(each.expression for each in self.statistics))

    @property
    def shared_bytes(self) -> int:
        return scratch_bytes(self.statistics)


class PartialStatistics(NamedTuple):
    values: Any  # float32 (slot, plane, channel)
    counts: Any  # float32 (slot)
    slots: Slots
    channels: Index  # over all groups


class Blocks(NamedTuple):
    """How a kernel without tensor cores is laid out to take statistics: each CTA has 32 rows by 4 vectors."""

    partials: PartialStatistics
    across: FastDivmod  # CTAs side by side
    vectors: Index  # of one row


def _from_format_2(fields: Fields) -> Fields:
    return {"results": ("float32",) * len(fields["finishes"]), **fields}


@stored("merge", upgrade=_from_format_2)
@dataclass(frozen=True)
class MergeSpec(KernelSpec):
    """Merges the slots of each sample and group of channels in a fixed order, and evaluates the reduced results."""

    centred: tuple[bool, ...]  # of each statistic
    sources: tuple[int, ...]  # each result's statistic
    finishes: Epilogue
    operands: tuple[str, ...]  # dtypes
    results: tuple[str, ...]  # likewise

    family = "merge"
    name = "merge_statistics"
    threads = 512

    @property
    def planes(self) -> int:
        return len(self.centred) + sum(self.centred)

    @property
    def shared_bytes(self) -> int:
        return (1 + self.planes) * self.threads * 4


class PerChannel(NamedTuple):
    """A (sample, channel) tensor."""

    pointer: Any
    sample: Index  # strides, in elements
    channel: Index


class MergeArguments(NamedTuple):
    partials: PartialStatistics
    spans: FastDivmod  # CTAs side by side over the channels
    span: Index  # a CTA's channels, which are whole groups
    lanes: FastDivmod  # threads side by side over them; fewer than the span only if that is one group
    group_lanes: FastDivmod  # those of one group
    steps: FastDivmod  # channels that one lane takes
    phases: FastDivmod  # of the slots
    depth: Index  # threads of a CTA that share a lane's slots: a power of two
    parts: FastDivmod  # CTAs that share them
    merged: PartialStatistics  # if there are several parts, each writes a slot here, and no result
    results: tuple[PerChannel, ...]
    operands: tuple[PerChannel, ...]
    scalars: tuple[Any, ...]
