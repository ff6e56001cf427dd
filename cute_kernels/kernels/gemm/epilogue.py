"""A consumer's epilogue: chunk by chunk, read the operands, evaluate the expressions and store the results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import cutlass
from cutlass import Int32

from ...epilogue import Result
from ...layouts.arithmetic import Index
from ...specs.gemm import GemmSpec
from ...specs.gemm_arguments import GemmArguments
from ..expression import evaluate_runs
from .chunks import Chunk
from .operands import ResidualRing, read_viewed
from .ring import Cursor
from .shared import Shared
from .stores import DirectStore, TmaStore

Values = list[cutlass.Numeric]


class Readable(Protocol):
    """A mainloop's accumulators."""

    def read(self, slab: int, column: int) -> Values: ...


class Progress(NamedTuple):
    """Where the epilogue's rings stand, from one tile to the next."""

    buffer: Int32
    residual: Cursor


def residual_ring(spec: GemmSpec, arguments: GemmArguments, shared: Shared, consumer: Index) -> ResidualRing:
    (atom,) = (given.memory for operand, given in zip(spec.operands, arguments.operands) if operand.access == "tile")
    return ResidualRing(atom, shared.residual_ring(consumer), shared.residuals(consumer))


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
        return DirectStore()

    def finish(self) -> None:
        if self.spec.store_stages:
            TmaStore.finish()

    def prefetch(self, chunk: Chunk, previous: Sequence[Values | None] = ()) -> list[Values | None]:
        """The operands that come straight from global memory. They are asked for a chunk ahead of their use."""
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
        self, accumulators: Readable, chunks: list[Chunk], fetched: list[Values | None], progress: Progress
    ) -> Progress:
        """`fetched` is the first chunk's `prefetch`."""
        buffer, cursor = progress
        for chunk, following in zip(chunks, [*chunks[1:], None]):
            operands, fetched = fetched, self.prefetch(following, fetched) if following else []
            if self.spec.residual_stages:
                residuals = residual_ring(self.spec, self.arguments, self.shared, self.consumer)
                operands = [values or residuals.read(chunk, cursor) for values in operands]
                cursor = residuals.ring.next(cursor)
            finished = self._evaluate(accumulators, chunk, operands)
            for result, given, values in zip(self.spec.results, self.arguments.results, finished):
                buffer = self.store(result).write(given, chunk, values, buffer)
        return Progress(buffer, cursor)

    def _evaluate(self, accumulators: Readable, chunk: Chunk, operands: list[Any]) -> list[Values]:
        spec = self.spec
        sums = accumulators.read(chunk.slab, chunk.column)
        gates = accumulators.read(chunk.slab, spec.result_columns + chunk.column) if spec.gated else None
        runs = evaluate_runs(spec.epilogue, sums, operands, gates=gates, scalars=self.arguments.scalars)
        return [list(values) for values in runs]
