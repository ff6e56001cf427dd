"""The workspace of partial statistics, and the launch that merges it."""

from collections.abc import Sequence
from typing import NamedTuple

from ..epilogue import VARIANCE, Epilogue, Result
from ..errors import UnsupportedProblem
from ..layouts.arithmetic import Wide, ceil_div
from ..layouts.fast_divmod import FastDivmod
from ..layouts.slots import Slots
from ..specs.statistics import (
    BLOCK_ROWS,
    QUAD,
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
_SECTOR = 8  # floats
_MOST_LANES = 64  # each lane merges its whole group, one lane after another


def statistics_of(results: Sequence[Result]) -> tuple[tuple[Statistic, ...], tuple[int, ...]]:
    """What the results need added up, each thing once, and which of those each result reads."""
    terms = [(each.expression, each.dtype) for each in results]
    centred = {term for term, each in zip(terms, results) if each.finish and VARIANCE in each.finish.nodes()}
    distinct = list(dict.fromkeys(terms))
    return tuple(Statistic(*term, term in centred) for term in distinct), tuple(map(distinct.index, terms))


class Reductions(NamedTuple):
    """The results of a task that are reduced over pixels."""

    statistics: tuple[Statistic, ...]  # over the product's own operands
    sources: tuple[int, ...]  # each result's statistic
    finishes: Epilogue
    group: int
    regions: tuple[Region, ...]  # (sample, channel)
    operands: tuple[Region, ...]  # the finishes' own, in the same shape

    def partials(self, builder: PlanBuilder, rows: int, block_rows: int, layers: int = 1) -> PartialStatistics:
        """For a kernel whose blocks cover `layers` times `rows`, sample after sample."""
        if rows * layers > MOST_ROWS:
            raise UnsupportedProblem("statistics cover at most 2^30 pixels")
        samples, channels = self.regions[0].shape
        slots = Slots.of(rows, max(samples, 1), block_rows, layers)
        count = max(slots.layers * slots.per_layer, 1)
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
        """Of writing the slots, each from `across` warpgroups' exchanges through shared memory, or of reading them."""
        values, used = planes(self.statistics), partials.slots.used
        return Traffic(used * (values * partials.channels + 1) * 4, used * across * scratch_bytes(self.statistics))

    def merge(self, builder: PlanBuilder, partials: PartialStatistics) -> None:
        (samples, channels), group = self.regions[0].shape, self.group
        centred = tuple(each.centred for each in self.statistics)
        spec = MergeSpec(centred, self.sources, self.finishes, tuple(each.dtype for each in self.operands))
        if not samples * channels:
            return
        # Narrow spans give the most CTAs, and each still reads whole sectors.
        span = group * ceil_div(_SECTOR, group)
        spans, lanes = ceil_div(channels, span), min(span, _MOST_LANES)
        blocks = ceil_div(partials.slots.sample_rows.divisor, partials.slots.block_rows.divisor)
        arguments = MergeArguments(
            partials,
            FastDivmod.of(spans),
            span,
            FastDivmod.of(lanes),
            FastDivmod.of(min(group, lanes)),
            1 << (min(spec.threads // lanes, blocks).bit_length() - 1),
            tuple(map(_per_channel, self.regions)),
            tuple(map(_per_channel, self.operands)),
            scalars_of(self.finishes),
        )
        exchanges = samples * spans * lanes * (2 * arguments.depth - 1 + min(group, lanes))
        traffic = self.traffic(partials) + Traffic.of((*self.regions, *self.operands))
        traffic += Traffic(shared_bytes=exchanges * spec.shared_bytes // spec.threads)
        builder.launch(spec, samples * spans, arguments, "merge the statistics", traffic)


def _per_channel(region: Region) -> PerChannel:
    return PerChannel(region.pointer, *map(Wide, region.strides))
