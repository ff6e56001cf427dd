"""Narrow groups, several to a tile, as they lie in the tensor.

Each warp MMA serves one group. The other groups' channels are masked out of its fragment of A, since a zero weight
would not cancel their NaN. The consumers gather the weights themselves, once, straight into the order of B's fragments.
"""

from dataclasses import dataclass
from typing import Any, Self

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from ....layouts.arithmetic import Index, choose, within
from ....specs.gemm_arguments import GemmArguments
from ....specs.halo import FRAGMENT_BYTES, MMA_K, MMA_N, Bundle, HaloSpec, Piece
from ... import access
from ...assembly import inline
from ..mainloop import Accumulators
from .mainloop import HaloMainloop, Lines
from .scheduler import HaloScheduler
from .shared import HaloShared, Words, load_words, store_words

_LANE_BYTES = FRAGMENT_BYTES // 32


def _in_upper_half() -> Index:
    """Whether this lane's pair is among the last four of each eight channels, or columns."""
    return (cute.arch.lane_idx() & 2) != 0


@dataclass(frozen=True)
class _TwoSets(Accumulators):
    """The odd groups' sums follow the even groups'. A block that two groups share takes a half from each."""

    spec: HaloSpec

    def read(self, slab: int, column: int) -> list[Float32]:
        assert self.spec.bundle is not None
        sets, values = [super(_TwoSets, self).read(slab + odd * self.spec.slabs, column) for odd in (0, 1)], []
        for index in range(len(sets[0])):
            first = column + index // 4 * MMA_N
            lower, upper = (sets[(first + half) // self.spec.bundle.features % 2][index] for half in (0, MMA_N // 2))
            values.append(Float32(cutlass.select_(_in_upper_half(), upper, lower)))
        return values


class BundleMainloop(HaloMainloop):
    @classmethod
    def start(cls, arguments: GemmArguments, spec: HaloSpec, shared: HaloShared, first_row: Index) -> Self:
        mainloop = super().start(arguments, spec, shared, first_row)
        mainloop._gather_weights(arguments)
        return mainloop

    @property
    def bundle(self) -> Bundle:
        assert self.spec.bundle is not None
        return self.spec.bundle

    def accumulators(self) -> Accumulators:
        return (Accumulators if self.bundle.sets == 1 else _TwoSets)(self.spec, self.sums, self.spec.columns)

    @cute.jit
    def _gather_weights(self, arguments: GemmArguments) -> None:
        """The consumers' warps take the taps in turn."""
        spec, scheduler, down = self.spec, HaloScheduler(self.spec, arguments), self.spec.halo.taps_along(1)
        first_group, warps = scheduler.first_group(scheduler.tile(scheduler.first)), 4 * spec.loop.consumers
        for tap in cutlass.range(cute.arch.warp_idx() - 4, spec.weight_stages * down, warps, unroll=1):
            self._gather_tap(arguments, first_group, tap)
            self.shared.weight_ring.fill_after_stores(Int32(Uint32(tap) // down))

    def _gather_tap(self, arguments: GemmArguments, first_group: Index, tap: Index) -> None:
        assert arguments.halo is not None and arguments.halo.filters is not None
        bundle, halo, lane = self.bundle, self.spec.halo, cute.arch.lane_idx()
        groups, strides = arguments.halo.filters
        shape = (bundle.channels, bundle.features, groups, *(halo.taps_along(axis) for axis in (1, 0, 2)))
        layout = cute.make_layout((*shape[:3], shape[3:]), stride=(*strides[:3], strides[3:]))

        def element(k: Index, n: Index) -> Int32:
            group = Int32(Uint32(n) // bundle.features)
            channel = k - group * bundle.channels
            offset = layout((channel, n - group * bundle.features, first_group + group, tap))
            wanted = within(channel, bundle.channels) & (first_group + group < groups)
            return access.load(arguments.b + offset, 2, wanted)[0]

        fragments = [
            [element(step * MMA_K + (lane & 3) * 2 + k, block * MMA_N + (lane >> 2)) for k in (0, 1, 8, 9)]
            for step, block in bundle.fragments
        ]
        for index, elements in enumerate(fragments):
            store_words(self._fragment(self._b(), tap, index), access.pack(elements, 2))

    def _b(self) -> Int32:
        return self.shared.address(self.spec.shared.b) + cute.arch.lane_idx() * _LANE_BYTES

    def _fragment(self, b: Int32, tap: Index, index: int) -> Int32:
        return b + (tap * len(self.bundle.fragments) + index) * FRAGMENT_BYTES

    def _multiply(self, addresses: Lines, b: Any, stage: Index, previous: Index) -> None:
        spec, bundle, taps = self.spec, self.bundle, self.spec.halo.taps_along(1)
        lines = self._load(addresses, 0)
        for step in range(bundle.steps):
            following = self._load(addresses, step + 1) if step + 1 < bundle.steps else {}
            for index, fragment in enumerate(bundle.fragments):
                if fragment[0] == step:
                    weights = [load_words(self._fragment(b, stage * taps + tap, index), 2) for tap in range(taps)]
                    for piece in (piece for piece in bundle.pieces if piece[:2] == fragment):
                        masked = {line: self._masked(words, piece) for line, words in lines.items()}
                        for tap in range(taps):
                            for slab in range(spec.slabs):
                                self._mma(masked[spec.halo.line(slab, tap)], weights[tap], piece, slab)
            lines = following

    def _masked(self, words: Words, piece: Piece) -> Words:
        """A fragment's first two words hold channels 0 to 7, and its last two the rest."""
        kept = []
        for index, word in enumerate(words):
            first = piece.step * MMA_K + index // 2 * 8
            lower, upper = (word if (first + k) // self.bundle.channels == piece.group else Int32(0) for k in (0, 4))
            kept.append(choose(_in_upper_half(), upper, lower))
        return kept

    def _mma(self, a: Words, b: Words, piece: Piece, slab: int) -> None:
        spec, kind = self.spec, "bf16" if self.spec.dtype == "bfloat16" else "f16"
        first = (piece.group % self.bundle.sets * spec.slabs + slab) * spec.tile_n // 2 + 4 * piece.block
        text = (
            f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        )
        sums = [self.sums[first + index] for index in range(4)]
        constraints = ",".join(["=f"] * 4 + ["r"] * 6 + ["f"] * 4)
        for index, value in enumerate(inline(text, constraints, [*a, *b, *sums], [Float32] * 4, volatile=True)):
            self.sums[first + index] = value
