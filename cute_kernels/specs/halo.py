"""The spec of the implicit GEMM whose operand A is a halo: a tile of pixels and its border, loaded once for all taps.

A stage of A is one plane of the halo, for `tile_k` channels. A stage of B is the weights of one horizontal tap for
those channels, with all its vertical taps.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from ..architectures import Architecture
from ..epilogue import Expr
from ..layouts.arithmetic import ceil_div, round_up
from ..layouts.halo import MAX_BOX_EXTENT, STRIP, Halo
from ..layouts.tensor_map import Box
from ..stored import stored
from .gemm import MAX_STAGES, MIN_STAGES, SWIZZLE_PERIOD, GemmSpec, Stage
from .mainloops import MAINLOOPS, WARPGROUP, Mainloop, TileFacts, WarpMma

MMA_K, MMA_N = 16, 8  # of a warp's MMA
FRAGMENT_BYTES = MMA_K * MMA_N * 2  # of B
MAX_HALO_STAGES = 6  # each feeds many taps, so a few are far ahead
MAX_RESIDENT_STAGES = 48  # their barriers fit in what `filling` sets aside
MAX_PROLOGUE_OPERANDS = 3  # each takes 8 registers of the warps that apply it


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
        """Of accumulators. Where groups share a block, odd and even ones sum apart: zero times NaN is NaN."""
        return 2 if self.features % MMA_N else 1


class HaloLoop(Mainloop):
    """One of the register mainloops' MMAs, on fragments of A that ldmatrix takes from the halo."""

    def __init__(self, spec: "HaloSpec") -> None:
        self._spec, self._mmas = spec, MAINLOOPS[spec.mainloop]
        self.name, self.opcode = self._mmas.name, self._mmas.opcode
        self.threads += WARPGROUP * (spec.prologue is not None)

    def runs_on(self, arch: Architecture) -> bool:
        return self._mmas.runs_on(arch)

    def accumulators(self, tile: TileFacts) -> int:
        spec = self._spec
        return super().accumulators(tile) * spec.planes * (spec.bundle.sets if spec.bundle else 1)

    def fragment_registers(self, tile: TileFacts) -> int:
        """Two sets of A's, and an address for each line."""
        spec = self._spec
        b = 16 if spec.bundle else 2 * spec.columns // 4 * isinstance(self._mmas, WarpMma)
        return (2 * 4 + 1) * len(spec.halo.lines(spec.slabs)) + b

    def register_budget(self, tile: TileFacts) -> int:
        return self.register_split(tile)[1] - 32

    def register_split(self, tile: TileFacts) -> tuple[int, int]:
        """The prologue's warpgroup counts as a second producer, of a CTA that starts with 4 x 128."""
        return (40, 232) if self._spec.prologue is None else (56, 200)


@stored("halo")
@dataclass(frozen=True)
class HaloSpec(GemmSpec):
    taps: tuple[int, ...] = (1,)  # of one phase
    dilations: tuple[int, ...] = (1,)
    backward: bool = False
    weight_stages: int = MIN_STAGES
    resident: bool = False  # those stages hold all of a tile's weights, which the CTA loads once
    slides: bool = False  # a CTA walks along depth, and each input plane updates every output plane that it reaches
    bundle: Bundle | None = None
    prologue: Expr | None = None
    prologue_operands: int = 0
    joins: bool = False  # the input's channels lie in two tensors

    module = "gemm.halo.kernel"
    max_tile_m = 512

    @property
    def rules(self) -> dict[str, bool]:
        return super().rules | {
            "ldmatrix moves 16-bit elements": self.element_bytes == 2,
            "the fragments rotate a whole number of times a tap": self.mma_steps % 2 == 0,
            "each axis has its taps and its dilation": len(self.taps) == len(self.dilations) == self.axes > 0,
            "weights are released a tap late, so their ring has two stages": self.resident or self.weight_stages >= 2,
            "TMA can load the halo": max(self.halo.box) <= MAX_BOX_EXTENT,
            "only a kernel with resident weights slides, takes turns or has bundles": self.resident
            or not (self.slides or self.pingpong or self.bundle),
            "sliding stacks neighbouring planes in N": not self.slides
            or (self.dilations[2:] == (1,) and self.columns <= 256 and not (self.gated or self.pingpong)),
        }

    @property
    def name(self) -> str:
        window = "x".join(f"{n}d{step}" if step > 1 else str(n) for n, step in zip(self.taps, self.dilations))
        parts = [
            f"{super().name}_taps{window}",
            "sliding" if self.slides else "resident" * self.resident,
            f"groups{self.bundle.channels}x{self.bundle.features}" if self.bundle else "",
            "prologue" * (self.prologue is not None),
            "cat" * self.joins,
        ]
        return "_".join(filter(None, parts))

    @cached_property
    def halo(self) -> Halo:
        return Halo(self.tile_m // STRIP, self.taps, self.dilations, self.backward)

    @cached_property
    def loop(self) -> HaloLoop:
        return HaloLoop(self)

    @property
    def planes(self) -> int:
        """Of outputs, in the accumulators at once."""
        return self.halo.taps_along(2) if self.slides else 1

    @property
    def columns(self) -> int:
        """The N of an MMA."""
        return self.planes * self.tile_n

    @property
    def working_registers(self) -> int:
        """Results or operands that are not in TMA's care keep the address of each slab's rows."""
        viewed = any(each.access in ("pixel", "strided") for each in self.operands)
        return super().working_registers + 4 * self.slabs * (viewed or not all(map(self.stores_by_tma, self.results)))

    # The work of one stage of A

    @cached_property
    def stage_macs(self) -> int:
        each = len(self.bundle.pieces) * MMA_K * MMA_N if self.bundle else self.columns * self.tile_k
        return self.tile_m * prod(self.taps[:2]) * each

    @cached_property
    def stage_reads(self) -> int:
        """Bytes of shared memory. Each warp reads its own lines, and B too unless wgmma does so once a slab."""
        warps, steps = self.tile_m // (STRIP * self.slabs), self.bundle.steps if self.bundle else self.mma_steps
        lines = warps * len(self.halo.lines(self.slabs)) * steps * STRIP * MMA_K * self.element_bytes
        readers = MAINLOOPS[self.mainloop].readers_of_b(self.tile_m, self.consumer_rows)
        return self.taps[0] * (lines + readers * self.weight_stage_bytes)

    # Shared memory and TMA

    @cached_property
    def halo_box(self) -> Box:
        return Box(self.tile_k, prod(self.halo.box), self.element_bytes)

    @cached_property
    def halo_bytes(self) -> int:
        """That arrive in one stage."""
        return self.halo.boxes * self.halo_box.nbytes

    @cached_property
    def a_stage(self) -> Stage:
        return Stage(self.halo_box._replace(rows=round_up(self.halo.rows, 8)))

    @cached_property
    def weight_stage_bytes(self) -> int:
        one_tap = len(self.bundle.fragments) * FRAGMENT_BYTES if self.bundle else self.planes * self.b_stage.nbytes
        return self.halo.taps_along(1) * one_tap

    @property
    def chunk_box(self) -> Box:
        return self.chunk_stage.box._replace(rows=STRIP)

    @property
    def boxes(self) -> tuple[Box, ...]:
        _, weights, *chunks = super().boxes
        return (self.halo_box, *[weights] * (self.bundle is None), *chunks, *[self.halo_box] * self.joins)

    @property
    def ring_bytes(self) -> tuple[int, int]:
        return self.stages * self.a_stage.nbytes, self.weight_stages * self.weight_stage_bytes

    @property
    def barriers(self) -> int:
        """The weights' ring follows the GEMM's own, and then the prologue's."""
        return super().barriers + 2 * (self.weight_stages + self.stages * (self.prologue is not None))

    @property
    def fewest_stages(self) -> int:
        """One being read and one loading. The prologue works on a third, and so does the other consumer's turn."""
        return 2 + (self.prologue is not None or self.pingpong)

    def filling(self, arch: Architecture) -> "HaloSpec":
        """The epilogue's buffers shrink until the halo has a stage to spare."""
        spec = self._with_buffers(arch)
        for most in (spec.store_stages + spec.residual_stages, 4, 3, 2):
            stores, residuals = min(spec.store_stages, most), min(spec.residual_stages, most)
            spec = replace(spec, stages=self.fewest_stages, store_stages=stores, residual_stages=residuals)
            spare = arch.shared_bytes - spec.shared.barriers - 2 * SWIZZLE_PERIOD
            if spare >= spec.a_stage.nbytes:
                break
        more = max(0, min(spare // spec.a_stage.nbytes, (MAX_HALO_STAGES if spec.resident else 3) - spec.stages))
        spare -= more * spec.a_stage.nbytes
        ring = spec.weight_stages + max(0, spare // spec.weight_stage_bytes)
        weight_stages = spec.weight_stages if spec.resident else min(ring, MAX_STAGES)
        return replace(spec, stages=spec.stages + more, weight_stages=weight_stages)

    def suits(self, arch: Architecture) -> bool:
        return (
            self.loop.runs_on(arch)
            and self.shared_bytes <= arch.shared_bytes
            and self.weight_stages <= MAX_RESIDENT_STAGES
            and self.prologue_operands <= MAX_PROLOGUE_OPERANDS
            and self.working_registers <= self.loop.register_budget(self)
        )
