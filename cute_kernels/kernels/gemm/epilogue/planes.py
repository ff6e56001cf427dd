"""The store of a result that has a plane for each channel, as in NCHW. Threads do it, so any size and stride will do.

Eight lanes hold eight neighbouring pixels of a channel, and eight more in their next registers. In float32 each eight
fill a 32-byte sector. In 16 bits all sixteen do, once neighbouring lanes have traded a word.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from ....layouts.arithmetic import Index, choose
from ....layouts.dsl import UNBOUNDED
from ....specs.gemm_arguments import PlanarPlacement, ResultArguments
from ....specs.statistics import QUAD
from ... import access
from ...access import Words, thread_in_warpgroup
from ...assembly import inline
from .chunks import Chunk, Vector

# The selectors of a prmt that takes the same half of two words, in this order.
_LOWER_HALVES, _UPPER_HALVES = 0x5410, 0x7632
_SWAPPED = 0x4444  # XOR a selector with this to take the halves in the other order


class PlanarStore:
    def write(self, result: ResultArguments, chunk: Chunk, values: list[cutlass.Float32], buffer: Int32) -> Int32:
        assert isinstance(result.placement, PlanarPlacement)
        planes, rows = _Planes(result.memory, result.placement, chunk.tile.group), chunk.vectors_by_row()
        words = access.from_floats(values, result.memory.dtype)
        if result.memory.dtype.width == 32 or chunk.spec.phased:
            planes.store_elements(rows, words)
        else:
            cutlass.if_generate(
                result.placement.paired != 0,
                lambda: planes.store_pairs(rows, words),
                lambda: planes.store_elements(rows, words),
            )
        return buffer


@dataclass(frozen=True)
class _Planes:
    """Stores to planes. In its methods, `rows` are a thread's vectors by row, and `words` its rounded values."""

    memory: Any
    placement: PlanarPlacement
    group: Index

    def store_elements(self, rows: Sequence[Sequence[Vector]], words: Words) -> None:
        size = access.element_bytes(self.memory)
        elements = words if size == 4 else [half for word in words for half in (word, word >> 16)]
        for row in rows:
            own = [elements[vector.first + step] for vector in row for step in range(vector.width)]
            self._store_row(row[0], own, size)

    def store_pairs(self, rows: Sequence[Sequence[Vector]], words: Words) -> None:
        """Stores two pixels a word. The lanes of two neighbouring rows trade halves, and each stores one pair."""
        odd = (thread_in_warpgroup() & QUAD) != 0
        selectors = [choose(odd, each ^ _SWAPPED, each) for each in (_LOWER_HALVES, _UPPER_HALVES)]
        for upper, lower in zip(rows[::2], rows[1::2]):
            pairs = []
            for top, bottom in ((words[one.first // 2], words[other.first // 2]) for one, other in zip(upper, lower)):
                kept, received = choose(odd, bottom, top), cute.arch.shuffle_sync_bfly(choose(odd, top, bottom), QUAD)
                pairs += [_permuted(kept, received, selector) for selector in selectors]
            row, has_row = choose(odd, lower[0].row - 1, upper[0].row), odd & lower[0].has_row | ~odd & upper[0].has_row
            self._store_row(upper[0]._replace(row=row, has_row=has_row), pairs, 4)

    def _store_row(self, first: Vector, words: Words, nbytes: int) -> None:
        """Stores one row: a word for each of the thread's channels, which are two neighbours in every eight."""
        at = self.placement
        sample, pixel = at.pixels.divmod(first.row)
        layout = cute.make_layout((UNBOUNDED,) * 3, stride=(at.pixel, at.sample, at.group))
        pointer = access.advanced(self.memory + layout((pixel, sample, self.group)), first.channel, at.plane_bytes)
        room = choose(first.has_row, at.channels - first.channel, 0)
        for index, word in enumerate(words):
            column = index // 2 * 2 * QUAD + index % 2
            access.store(access.advanced(pointer, column, at.plane_bytes), nbytes, [word], column < room)


def _permuted(first: Int32, second: Int32, selector: Int32) -> Int32:
    return inline("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [first, second, selector], [Int32])[0]
