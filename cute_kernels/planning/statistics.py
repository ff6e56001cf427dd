"""The workspace of partial statistics, and the launch that merges it."""

from collections.abc import Sequence
from typing import NamedTuple

from ..epilogue import VARIANCE, Epilogue, Result
from ..errors import UnsupportedProblem
from ..layouts.arithmetic import Wide, ceil_div, round_up
from ..layouts.fast_divmod import FastDivmod
from ..layouts.slots import Slots
from ..specs.statistics import (
    BLOCK_ROWS,
    LANES_AT_ONCE,
    QUAD,
    SLOTS_IN_FLIGHT,
    Blocks,
    MergeArguments,
    MergeSpec,
    PartialStatistics,
    PerChannel,
    Statistic,
    planes,
    scratch_bytes,
)
from .plans import PlanBuilder, Traffic, scalars_of
from .region import Region

MOST_ROWS = 2**30
MOST_TRIPS = 7  # dependent rounds of loads in a merge thread; loading its operands is an eighth
_SECTOR = 8  # floats
_MOST_GROUP_LANES = 64  # kept small, since each lane of a group merges all the others


def statistics_of(results: Sequence[Result]) -> tuple[tuple[Statistic, ...], tuple[int, ...]]:
    """The distinct statistics that the results need, and the index of the one that each result reads."""
    terms = [(each.expression, each.dtype) for each in results]
    centred = {term for term, each in zip(terms, results) if each.finish and VARIANCE in each.finish.nodes()}
    distinct = list(dict.fromkeys(terms))
    return tuple(Statistic(*term, term in centred) for term in distinct), tuple(map(distinct.index, terms))


class MergeShape(NamedTuple):
    """How one launch of the merge spreads a sample's slots over threads. `MergeArguments` explains the fields."""

    slots: int  # of one sample, at most
    span: int
    lanes: int
    group_lanes: int
    depth: int
    parts: int = 1

    @classmethod
    def of(cls, slots: int, channels: int, group: int) -> "MergeShape":
        """A CTA deep enough to load all slots in one trip if possible, then over as many channels as fit."""
        group_lanes = min(group, _MOST_GROUP_LANES)
        depth = 1 << max(ceil_div(slots * ceil_div(group, group_lanes), SLOTS_IN_FLIGHT) - 1, 0).bit_length()
        groups = min(max(MergeSpec.threads // depth // group, ceil_div(_SECTOR, group)), channels // group)
        span, lanes = (group * groups,) * 2 if group == group_lanes else (group, group_lanes)
        return cls(slots, span, lanes, group_lanes, min(depth, 1 << (MergeSpec.threads // lanes).bit_length() - 1))

    @classmethod
    def launches(cls, slots: int, channels: int, group: int) -> list["MergeShape"]:
        """The merge's launches: one, or if that takes too many trips, two, of which the first merges in parts."""
        whole = cls.of(slots, channels, group)
        if whole.trips <= MOST_TRIPS:
            return [whole]
        first = cls.of(slots, channels, 1)
        pairs = [
            [first._replace(parts=parts), cls.of(parts, channels, group)]
            for parts in sorted({max(ceil_div(first.trips, trips), 2) for trips in range(1, MOST_TRIPS + 1)})
        ]
        return min([[whole], *pairs], key=lambda shapes: sum(shape.trips for shape in shapes))

    @property
    def steps(self) -> int:
        return ceil_div(self.span, self.lanes)

    @property
    def trips(self) -> int:
        return ceil_div(self.slots * self.steps, self.parts * self.depth * SLOTS_IN_FLIGHT)


class Reductions(NamedTuple):
    """The results of a task that are reduced over pixels."""

    statistics: tuple[Statistic, ...]  # over the product's own operands
    sources: tuple[int, ...]  # each result's statistic
    finishes: Epilogue
    group: int
    regions: tuple[Region, ...]  # (sample, channel)
    operands: tuple[Region, ...]  # the finishes' own, in the same shape

    def partials(self, builder: PlanBuilder, rows: int, block_rows: int, phases: int = 1) -> PartialStatistics:
        """Allocates the slots for a kernel whose blocks cover `phases` times `rows`, sample after sample."""
        if rows * phases > MOST_ROWS:
            raise UnsupportedProblem("statistics cover at most 2^30 pixels")
        return self._workspace(builder, Slots.of(rows, max(self.regions[0].shape[0], 1), block_rows, phases))

    def _workspace(self, builder: PlanBuilder, slots: Slots) -> PartialStatistics:
        count, channels = max(slots.phases * slots.per_phase, 1), self.regions[0].shape[1]
        values = builder.workspace((count, planes(self.statistics), channels), "float32")
        return PartialStatistics(values.pointer, builder.workspace((count,), "float32").pointer, slots, channels)

    def blocks(self, builder: PlanBuilder, rows: int, vectors: int) -> tuple[Blocks, int]:
        """For a kernel without tensor cores: its placement, and its grid."""
        if rows * vectors > MOST_ROWS:
            raise UnsupportedProblem("statistics cover at most 2^30 vectors")
        across = ceil_div(vectors, QUAD)
        blocks = Blocks(self.partials(builder, rows, BLOCK_ROWS), FastDivmod.of(across), vectors)
        return blocks, across * ceil_div(rows, BLOCK_ROWS)

    def traffic(self, partials: PartialStatistics, across: int = 0) -> Traffic:
        """The traffic of writing or reading the slots, with `across` exchanges through shared memory for each."""
        values, used = planes(self.statistics), partials.slots.used
        return Traffic(used * (values * partials.channels + 1) * 4, used * across * scratch_bytes(self.statistics))

    def merge(self, builder: PlanBuilder, partials: PartialStatistics) -> None:
        samples, channels = self.regions[0].shape
        if not samples * channels:
            return
        for shape in MergeShape.launches(partials.slots.most_per_sample, channels, self.group):
            merged = partials
            if shape.parts > 1:
                merged = self._workspace(builder, Slots.of(samples * shape.parts, samples, 1))
            self._launch(builder, shape, partials, merged)
            partials = merged

    def _launch(
        self, builder: PlanBuilder, shape: MergeShape, partials: PartialStatistics, merged: PartialStatistics
    ) -> None:
        dtypes = (tuple(each.dtype for each in regions) for regions in (self.operands, self.regions))
        spec = MergeSpec(tuple(each.centred for each in self.statistics), self.sources, self.finishes, *dtypes)
        spans = ceil_div(partials.channels, shape.span)
        arguments = MergeArguments(
            partials=partials,
            spans=FastDivmod.of(spans),
            span=shape.span,
            lanes=FastDivmod.of(shape.lanes),
            group_lanes=FastDivmod.of(shape.group_lanes),
            steps=FastDivmod.of(shape.steps),
            phases=FastDivmod.of(max(partials.slots.phases, 1)),
            depth=shape.depth,
            parts=FastDivmod.of(shape.parts),
            merged=merged,
            results=tuple(map(_per_channel, self.regions)),
            operands=tuple(map(_per_channel, self.operands)),
            scalars=scalars_of(self.finishes),
        )
        grid = self.regions[0].shape[0] * spans * shape.parts
        finishers = grid // spans * min(partials.channels, spans * shape.depth * shape.lanes)
        exchanges = grid * shape.lanes * (2 * shape.depth - 1) + finishers * round_up(shape.group_lanes, LANES_AT_ONCE)
        written = self.traffic(merged) if shape.parts > 1 else Traffic.of((*self.regions, *self.operands))
        traffic = self.traffic(partials) + written + Traffic(shared_bytes=exchanges * spec.shared_bytes // spec.threads)
        builder.launch(spec, grid, arguments, "merge the statistics", traffic)


def _per_channel(region: Region) -> PerChannel:
    return PerChannel(region.pointer, *map(Wide, region.strides))
