"""A consumer's epilogue: chunk by chunk, read the operands, evaluate the expressions and store the results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from ...layouts.arithmetic import Index
from ...specs.gemm import GemmSpec
from ...specs.gemm_arguments import GemmArguments
from ..expression import evaluate
from .chunks import Chunk
from .operands import ResidualRing, read_viewed
from .ring import Cursor
from .shared import Shared
from .stores import DirectStore, TmaStore

Values = list[cutlass.Numeric]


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

    @property
    def store(self) -> Any:
        if self.spec.store_stages:
            return TmaStore(self.shared.stores(self.consumer), self.consumer, self.leads)
        return DirectStore()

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
        self, accumulators: cute.Tensor, chunks: list[Chunk], fetched: list[Values | None], progress: Progress
    ) -> Progress:
        """`fetched` is the first chunk's `prefetch`."""
        buffer, cursor = progress
        for chunk, following in zip(chunks, [*chunks[1:], None]):
            operands, fetched = fetched, self.prefetch(following, fetched) if following else []
            if self.spec.residual_stages:
                residuals = residual_ring(self.spec, self.arguments, self.shared, self.consumer)
                operands = [values or residuals.read(chunk, cursor) for values in operands]
                cursor = residuals.ring.next(cursor)
            for memory, values in zip(self.arguments.results, self._evaluate(accumulators, chunk, operands)):
                buffer = self.store.write(memory, chunk, values, buffer)
        return Progress(buffer, cursor)

    def _evaluate(self, accumulators: cute.Tensor, chunk: Chunk, operands: list[Any]) -> list[Values]:
        results = [
            evaluate(self.spec.epilogue, accumulators[chunk.first + i], [cutlass.Float32(x[i]) for x in operands])
            for i in range(chunk.size)
        ]
        return [list(values) for values in zip(*results)]
