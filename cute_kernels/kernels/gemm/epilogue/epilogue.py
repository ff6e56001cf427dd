"""A consumer's epilogue: chunk by chunk, read the operands, evaluate the expressions and store the results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32

from ....epilogue import Result
from ....layouts.arithmetic import Index
from ....specs.gemm import GemmSpec
from ....specs.gemm_arguments import GemmArguments
from ...access import thread_in_warpgroup
from ...expression import evaluate_runs
from ...moments import finished
from ...statistics import Reducer, rounded
from ..mainloops.mainloop import Accumulators
from ..ring import Cursor
from ..shared import Shared
from .chunks import Chunk
from .norms import row_statistics
from .operands import ResidualRing, read_viewed
from .planes import PlanarStore
from .statistics import Columns, read_column, reduce_registers
from .stores import FIRST_CONSUMER_BARRIER, DirectStore, TmaStore

Values = list[cutlass.Numeric]
Band = list[tuple[Chunk, list]]  # chunks that are reduced together, each with what is kept of it until then


class Progress(NamedTuple):
    """The positions of the epilogue's rings, carried from one tile to the next."""

    buffer: Int32
    residual: Cursor
    scratch: Int32

    @classmethod
    def start(cls) -> "Progress":
        return cls(Int32(0), Cursor.start(), Int32(0))


@dataclass(frozen=True)
class GemmEpilogue:
    spec: GemmSpec
    arguments: GemmArguments
    shared: Shared
    consumer: Index
    leads: Index  # whether this is the consumer's first warp

    def store(self, result: Result) -> Any:
        if self.spec.stores_by_tma(result):
            return TmaStore(self.shared.stores(self.consumer, result.dtype), self.consumer, self.leads)
        return PlanarStore() if self.spec.planar else DirectStore()

    def finish(self) -> None:
        if self.spec.store_stages:
            TmaStore.finish()

    def prefetch(self, chunk: Chunk, previous: Sequence[Values | None] = ()) -> list[Values | None]:
        """Loads the operands that come straight from global memory. They are requested a chunk ahead of their use."""
        fetched: list[Values | None] = []
        for position, (operand, given) in enumerate(zip(self.spec.operands, self.arguments.operands)):
            if operand.access == "tile":
                fetched.append(None)
            elif operand.access == "channel" and chunk.slab > 0 and not self.spec.swapped:
                fetched.append(previous[position])
            else:
                fetched.append(read_viewed(given, chunk))
        return fetched

    def run(
        self, accumulators: Accumulators, chunks: list[Chunk], fetched: list[Values | None], progress: Progress
    ) -> Progress:
        """Finishes and stores a tile's chunks. `fetched` is the first chunk's `prefetch`."""
        spec, (buffer, cursor, scratch) = self.spec, progress
        stored, to_normalise, to_reduce = len(spec.results) - spec.normalises, [], []
        for chunk, following in zip(chunks, [*chunks[1:], None]):
            operands, fetched = fetched, self.prefetch(following, fetched) if following else []
            if spec.residual_stages:
                residuals = ResidualRing.of(spec, self.arguments, self.shared, self.consumer)
                operands = [values or residuals.read(chunk, cursor) for values in operands]
                cursor = residuals.ring.next(cursor)
            runs = self._evaluate(accumulators, chunk, operands)
            for position, (result, given, values) in enumerate(
                zip(spec.results[:stored], self.arguments.results, runs)
            ):
                staged, buffer = buffer, self.store(result).write(given, chunk, values, buffer)
                if position == spec.staged_statistic:
                    to_reduce.append((chunk, read_column(chunk, self.store(result).buffers, staged)))
            if spec.statistics and spec.staged_statistic is None:
                terms = zip(runs[len(spec.results) :], spec.statistics)
                to_reduce.append((chunk, [rounded(values, statistic.dtype) for values, statistic in terms]))
            if to_reduce and chunk.completes(spec.statistics_rows, spec.statistics_columns):
                scratch, to_reduce = self._reduce(to_reduce, scratch), []
            if spec.normalises:  # kept in the registers that the chunk's accumulators free
                to_normalise.append((chunk, rounded(runs[stored], spec.results[-1].dtype)))
            if to_normalise and chunk.completes(spec.consumer_rows, spec.norm_columns):
                buffer, to_normalise = self._normalise(to_normalise, buffer), []
        return Progress(buffer, cursor, scratch)

    def _reduce(self, band: Band, buffer: Int32) -> Int32:
        """Writes a band's partial statistics. Returns the scratch buffer to use next."""
        assert self.arguments.statistics is not None
        if self.spec.staged_statistic is not None:
            Columns(self.arguments.statistics, *zip(*band)).reduce()
            return buffer
        scratch, barrier = self.shared.scratch(self.consumer), FIRST_CONSUMER_BARRIER + self.consumer
        reducer = Reducer(self.spec.statistics, self.arguments.statistics, scratch, barrier, thread_in_warpgroup())
        return reduce_registers(reducer, band, buffer)

    def _normalise(self, band: Band, buffer: Int32) -> Int32:
        """Normalises and stores a band of the result that is reduced over the channels, in a second pass."""
        chunks, held = zip(*band)
        result, fetched = self.spec.results[-1], self.prefetch(chunks[0])
        assert result.finish is not None
        for chunk, following, values, statistics in zip(
            chunks, [*chunks[1:], None], held, row_statistics(chunks, held)
        ):
            operands, fetched = fetched, self.prefetch(following, fetched) if following else []
            run = finished(result.finish, statistics, values, operands, self.arguments.scalars)
            buffer = self.store(result).write(self.arguments.results[-1], chunk, run, buffer)
        return buffer

    def _evaluate(self, accumulators: Accumulators, chunk: Chunk, operands: list[Any]) -> list[Values]:
        spec = self.spec
        sums = accumulators.read(chunk.slab, chunk.column)
        gates = accumulators.read(chunk.slab, spec.result_columns + chunk.column) if spec.gated else None
        runs = evaluate_runs(spec.epilogue, sums, operands, gates=gates, scalars=self.arguments.scalars)
        return [list(values) for values in runs]
