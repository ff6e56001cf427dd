"""The halo as a GEMM's source of A: a tile of pixels and its border, loaded once for all taps.

A stage of A is one plane of the halo, for `tile_k` channels. A stage of B is the weights of one horizontal tap for
those channels, with all its vertical taps.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..architectures import Architecture
from ..epilogue import Expr
from ..layouts.arithmetic import ceil_div
from ..layouts.halo import MAX_BOX_EXTENT, STRIP, Halo
from ..stored import stored
from .mainloops import WARPGROUP, WARPS, WGMMA, Mainloop, TileFacts, WarpMma
from .rings import RingSpec

MMA_K, MMA_N = 16, 8  # of a warp's MMA
FRAGMENT_BYTES = MMA_K * MMA_N * 2  # of B
FRAGMENT_REGISTERS = 4  # of A
GROUP_CYCLES = 128  # a group of wgmmas this long hides the wait, loads and fence before the next
_HELD_FOR_EPILOGUE = 56  # registers, at most, for the operands that are loaded during the mainloop


class Piece(NamedTuple):
    """One warp MMA of a bundle, which may take only its group's channels of the K step."""

    step: int
    block: int  # of 8 columns
    group: int


@stored("bundle")
@dataclass(frozen=True)
class Bundle:
    """Narrow groups side by side in one tile. Its B is block-diagonal, and only the blocks are kept."""

    groups: int
    channels: int  # that one group reads
    features: int  # that it writes

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        def covering(group: int, size: int, unit: int) -> range:
            return range(group * size // unit, ceil_div((group + 1) * size, unit))

        return tuple(
            Piece(step, block, group)
            for group in range(self.groups)
            for step in covering(group, self.channels, MMA_K)
            for block in covering(group, self.features, MMA_N)
        )

    @cached_property
    def fragments(self) -> tuple[tuple[int, int], ...]:
        """The step and block of each fragment of B, for one tap."""
        return tuple(sorted({piece[:2] for piece in self.pieces}))

    @property
    def steps(self) -> int:
        return ceil_div(self.groups * self.channels, MMA_K)

    @property
    def sets(self) -> int:
        """How many sets of accumulators. Groups that share a block sum apart, so one's NaN cannot reach the other."""
        return 2 if self.features % MMA_N else 1


@stored("gemm_halo", added=("upsampling",))
@dataclass(frozen=True)
class GemmHalo(Halo):
    """A halo's geometry, and how the kernel loads it and its weights."""

    weight_stages: int = 3
    resident: bool = False  # those stages hold all of a tile's weights, which the CTA loads once
    slides: bool = False  # a CTA walks along depth, and each input plane updates every output plane that it reaches
    bundle: Bundle | None = None
    prologue: Expr | None = None
    prologue_operands: int = 0
    joins: bool = False  # TMA loads the input's channels from two tensors
    upsampling: tuple[int, ...] = ()  # or the prologue's warps load one of the two, and enlarge it by these scales

    @property
    def name(self) -> str:
        parts = [
            super().name,
            "sliding" if self.slides else "resident" * self.resident,
            f"groups{self.bundle.channels}x{self.bundle.features}" if self.bundle else "",
            "prologue" * (self.prologue is not None),
            "cat" * self.joins,
            "upsampling" + "x".join(map(str, self.upsampling)) if self.upsampling else "",
        ]
        return "_".join(filter(None, parts))

    @property
    def planes(self) -> int:
        """How many planes of outputs the accumulators hold at once."""
        return self.taps_along(2) if self.slides else 1

    @property
    def resident_steps(self) -> int:
        """How many stages of A the resident weights cover. If the kernel slides, that is one input plane."""
        return self.weight_stages // self.taps[0]

    def weight_stage_bytes(self, tap_bytes: int) -> int:
        """`tap_bytes` is the size of one tap's tile of B."""
        each = len(self.bundle.fragments) * FRAGMENT_BYTES if self.bundle else self.planes * tap_bytes
        return self.taps_along(1) * each


class HaloLoop(Mainloop):
    """The MMAs of wgmma or of a warp, on fragments of A that ldmatrix takes from the halo."""

    most_rows = 512

    def __init__(self, mmas: Mainloop, halo: GemmHalo) -> None:
        self._mmas, self._halo = mmas, halo
        self.name, self.opcode = mmas.name, mmas.opcode
        self.threads += WARPGROUP * (halo.prologue is not None)

    def runs_on(self, arch: Architecture) -> bool:
        return self._mmas.runs_on(arch)

    def rules(self, tile: TileFacts) -> dict[str, bool]:
        halo, stacked = self._halo, self._halo.planes * tile.tile_n
        return {
            "the halo's strips make up the tile": halo.strips * STRIP == tile.tile_m,
            "ldmatrix moves 16-bit elements": tile.element_bytes == 2,
            "the fragments rotate a whole number of times a tap": tile.mma_steps % 2 == 0,
            "weights are released a tap late, so their ring has two stages": halo.resident or halo.weight_stages >= 2,
            "TMA can load the halo": max(halo.box) <= MAX_BOX_EXTENT,
            "the prologue's warps do the upsampling": halo.prologue is not None or not halo.upsampling,
            "a cluster shares a ring of weights": tile.cluster == 1 or not halo.resident,
            "only a kernel with resident weights slides, takes turns or has bundles": halo.resident
            or not (halo.slides or tile.pingpong or halo.bundle),
            "sliding stacks neighbouring planes in N": not halo.slides
            or (halo.dilations[2:] == (1,) and stacked <= 256 and not (tile.gated or tile.pingpong)),
        }

    def rings(self, tile: TileFacts) -> dict[str, RingSpec]:
        """The rings of weights and of the prologue.

        One warp gathers each tap of a bundle's weights, and arrives for it. Consumers wait on the prologue's ring, but
        release its stages through the operands' ring.
        """
        halo = self._halo
        fills, releases = halo.taps_along(1) if halo.bundle else 1, WARPS * self.consumers
        rings = {"weights": RingSpec(halo.weight_stages, fills, releases, 1, tile.cluster, refilled=not halo.resident)}
        return rings if halo.prologue is None else rings | {"prologue": RingSpec(tile.stages, WARPS, 1)}

    def groups(self, tile: TileFacts) -> tuple[int, ...]:
        """Commit groups per tap. Two fragment sets alternate, so a loop needs an even number or ptxas serialises it."""
        steps, taps = self._group_steps(tile), self._halo.taps[0]
        if steps < tile.mma_steps:
            return (tile.mma_steps // steps,)
        return (*[1] * (taps - 1), 1 + taps % 2)

    def _group_steps(self, tile: TileFacts) -> int:
        """MMA steps per commit group: the fewest that keep the tensor cores busy, as far as registers allow.

        Without vertical taps, a single step is too short.
        """
        halo, sums, steps = self._halo, self.accumulators(tile), 1
        # A wgmma takes a cycle for each of a thread's sums. Cooperative consumers cover each other's gaps.
        cycles = sums * halo.taps_along(1) * (1 if tile.pingpong else self.consumers)
        both_sets = 2 * FRAGMENT_REGISTERS * halo.lines(tile.consumer_rows // self.slab)
        fitting = (self.register_budget(tile) - _HELD_FOR_EPILOGUE - sums) // both_sets
        # With a ring, a whole tap may be too much.
        most = min(fitting, tile.mma_steps if halo.resident else tile.mma_steps // 2)
        while self.name == WGMMA.name and 2 * steps <= most and steps * cycles < GROUP_CYCLES:
            steps *= 2
        return steps

    def readers_of_b(self, tile_m: int, consumer_rows: int) -> int:
        return self._mmas.readers_of_b(tile_m, consumer_rows)

    def accumulators(self, tile: TileFacts) -> int:
        halo = self._halo
        return super().accumulators(tile) * halo.planes * (halo.bundle.sets if halo.bundle else 1)

    def fragment_registers(self, tile: TileFacts) -> int:
        """For each line that a warp reads, two fragments of A and an address. Then B's fragments, if it has any."""
        halo = self._halo
        b = 16 if halo.bundle else 2 * halo.planes * tile.tile_n // 4 * isinstance(self._mmas, WarpMma)
        return (2 * FRAGMENT_REGISTERS + 1) * halo.lines(tile.consumer_rows // self.slab) + b

    def register_budget(self, tile: TileFacts) -> int:
        return self.register_split(tile)[1] - 32

    def register_split(self, tile: TileFacts) -> tuple[int, int]:
        """The prologue's warpgroup counts as a second producer, of a CTA that starts with 4 x 128."""
        return (40, 232) if self._halo.prologue is None else (56, 200)
