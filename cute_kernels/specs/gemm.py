"""The spec of the implicit GEMM: `results[m, n] = epilogue(sum over k of A[m, k] * B[n, k])`.

It alone states a kernel's shared memory, registers, chunks and TMA boxes. The planner and the kernel both ask it.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from math import gcd, lcm, prod
from typing import NamedTuple

from ..epilogue import ACCUMULATOR, IDENTITY, scalar_count
from ..epilogue.operations import SINES
from ..epilogue.results import Result, Results, reads_gate, trees_of
from ..layouts.arithmetic import ceil_div, round_up
from ..layouts.halo import STRIP
from ..layouts.tensor_map import Box
from ..problems.tensor_type import DTYPE_BYTES
from ..stored import Fields, stored
from .halo import GemmHalo, HaloLoop
from .mainloops import MAINLOOPS, MMA_K_BYTES, SLAB, WARPGROUP, WARPS, Mainloop
from .patch import GemmPatch
from .rings import BARRIER_BYTES, RingSpec, first_barriers
from .statistics import QUAD, EpilogueSpec, Statistic, scratch_bytes
from .wgrad_halo import WgradHalo, WgradLoop

SWIZZLE_PERIOD = 1024  # bytes; buffers are aligned to it, so that TMA and the MMAs agree on the pattern
PARTIAL_SUMS: Results = (Result(ACCUMULATOR, "float32"),)
BUFFERED_BYTES = 2  # the size of the elements that stmatrix and ldmatrix can move
_BAND_VALUES = 64  # values that a thread keeps for statistics, in registers that its accumulators have freed
# Registers for a (16-bit, 32-bit) epilogue operand. One from global memory is held for two chunks at once, and for one
# during the mainloop.
_OPERAND_REGISTERS = {"channel": (8, 16), "pixel": (4, 8), "strided": (36, 48), "tile": (16, 32)}


@stored("gemm_input", added=("broadcast",))
@dataclass(frozen=True)
class GemmInput:
    """How A or B reaches shared memory."""

    # "tiled" and "im2col" are TMA's modes. "gather" reads the im2col view with threads. "halo" is the spec's halo.
    # "patch" builds it in shared memory, from the spec's patch.
    loader: str = "tiled"
    run: int = 0  # 0 if K is contiguous; else M or N is, and each box holds this many of them
    multicast: bool = False  # the two CTAs of a cluster share this operand, and load half each
    broadcast: bool = False  # one matrix serves every group


@stored("gemm_operand")
@dataclass(frozen=True)
class GemmOperand:
    """How the epilogue reads one of its operands."""

    dtype: str
    # "channel": the bias view. "pixel": one value a row, through the linear view. "strided": both views.
    # "tile": full size, loaded by TMA while the mainloop runs.
    access: str


class Stage(NamedTuple):
    """One buffer in shared memory: boxes one after another, which together form `panels` of equal height."""

    box: Box
    panels: int = 1  # side by side along the contiguous axis
    boxes: int = 1  # in each panel, one above the other

    @property
    def rows(self) -> int:
        return self.boxes * self.box.rows

    @property
    def nbytes(self) -> int:
        return self.panels * self.boxes * self.box.nbytes


class SharedMemory(NamedTuple):
    """Where each part starts, in bytes."""

    a: int
    b: int
    stores: int
    residuals: int
    scratch: int
    patches: int
    barriers: int
    mainloop: int
    end: int


def _from_format_1(fields: Fields) -> Fields:
    if "fragments" in fields:
        fields["mainloop"] = {0: "wgmma", 1: "mma_single", 2: "mma_double"}[fields.pop("fragments")]
        dtype = fields.pop("result_dtype")
        fields["results"] = tuple(Result(expression, dtype) for expression in fields.pop("epilogue"))
    return fields


def _from_halo_spec(flat: Fields) -> Fields:
    """Format 2 gave a halo kernel a tag of its own, and the halo's fields beside the GEMM's."""
    own = {field.name: flat.pop(field.name) for field in fields(GemmHalo) if field.name != "strips"}
    return flat | {"halo": GemmHalo(flat["tile_m"] // STRIP, **own)}


@stored("gemm", added=("statistics", "halo", "wgrad_halo", "planar", "patch"), upgrade=_from_format_1)
@stored("halo", upgrade=_from_halo_spec)
@dataclass(frozen=True)
class GemmSpec(EpilogueSpec):
    dtype: str
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    a: GemmInput = GemmInput()
    b: GemmInput = GemmInput()
    axes: int = 0  # of the im2col view
    phased: bool = False  # the rows are the phases of a strided dgrad
    swapped: bool = False  # M counts the result's channels, and N its rows
    # "cooperative" consumers halve each tile; "pingpong" consumers take turns, so an epilogue hides behind MMAs.
    schedule: str = "cooperative"
    mainloop: str = "wgmma"
    results: Results = (Result(ACCUMULATOR, "bfloat16"),)
    operands: tuple[GemmOperand, ...] = ()
    store_stages: int = 0  # per consumer; with none, results go straight from registers to global memory
    residual_stages: int = 0  # per consumer, for the "tile" operand
    statistics: tuple[Statistic, ...] = ()
    halo: GemmHalo | None = None  # if set, A comes from a halo, and not from a load for each K step
    wgrad_halo: WgradHalo | None = None  # if set, both operands of a weight gradient come from a halo
    planar: bool = False  # the results and the "strided" operands may have any stride between channels, as in NCHW
    patch: GemmPatch | None = None  # what the im2col operand is built from, if the image has few channels

    family = "gemm"
    module = "gemm.kernel"

    def __post_init__(self) -> None:
        if self.mainloop not in MAINLOOPS:
            raise ValueError(f"not a legal GEMM kernel: the mainloop is one of {', '.join(MAINLOOPS)}")
        for rule, holds in self.rules.items():
            if not holds:
                raise ValueError(f"not a legal GEMM kernel: {rule}")

    @property
    def rules(self) -> dict[str, bool]:
        most, halo = self.loop.most_rows, self.halo or self.wgrad_halo
        return {
            "the schedule is cooperative or pingpong": self.schedule in ("cooperative", "pingpong"),
            "a consumer's rows are whole slabs": self.consumer_rows % self.slab == 0,
            f"M is at most {most}": 0 < self.tile_m <= most,
            "the halo loader has a halo": (self.a.loader == "halo") == (halo is not None),
            "a halo has taps and a dilation on each axis": not halo or halo.axes == len(halo.dilations) == self.axes,
            "the patch loader has a patch": ("patch" in (self.a.loader, self.b.loader)) == self.builds,
            "a patch has the pixels of a stage": not self.patch or self.patch.pixels == self.built_stage.rows,
            "the ring of patches has a stage": not self.patch or self.patch.stages >= 1,
            "N is a multiple of 8 up to 256": self.tile_n in range(8, 257, 8),
            "a K step is 32, 64 or 128 bytes": self.tile_k * self.element_bytes in (32, 64, 128)
            or all(self.transposes),
            "a stage is released one step late, so there are at least two": self.stages >= 2,
            "the mainloop can transpose this type": not any(self.transposes) or self.loop.can_transpose(self.dtype),
            "runs of N divide the tile": not self.b.run or self.tile_n % self.b.run == 0,
            "a cluster shares one operand, and never a halo": not (self.a.multicast and (self.b.multicast or halo)),
            "a box is whole groups of eight rows": self.a_stage.box.rows % 8 == self.b_stage.box.rows % 8 == 0,
            "a gate is the second half of a K-major B": not (self.gated and (self.b.run or self.swapped)),
            "TMA stores rows that follow one another, through two buffers or more": not self.store_stages
            or (self.store_stages >= 2 and not (self.phased or self.swapped)),
            "threads store planes, whose pixels lie along M": not (self.planar and (self.store_stages or self.swapped)),
            "a reduction needs channels along N": not (self.swapped and self.reduces),
            **self.loop.rules(self),
        }

    @property
    def name(self) -> str:
        viewed = self.b if self.b.loader != "tiled" else self.a
        fused = self.epilogue != IDENTITY
        parts = [
            f"{viewed.loader}{self.axes}d" if self.axes else "gemm",
            "".join("t" if transposed else "n" for transposed in self.transposes),
            self.dtype,
            f"{self.tile_m}x{self.tile_n}x{self.tile_k}x{self.stages}",
            self.schedule,
            self.mainloop * (self.mainloop != "wgmma"),
            "multicast_a" * self.a.multicast + "multicast_b" * self.b.multicast,
            "phased" * self.phased + "swapped" * self.swapped,
            "by_sample" * self.a.broadcast + "planar" * self.planar,
            "gated"
            if self.gated
            else "fused"
            if fused
            else "partial" * (any(each.dtype != self.dtype for each in self.results[:1])),
            "statistics" * bool(self.statistics),
            "norm" * self.normalises,
            self.patch.name if self.patch else "",
            halo.name if (halo := self.halo or self.wgrad_halo) else "",
        ]
        return "_".join(filter(None, parts))

    # What it computes

    @property
    def scalars(self) -> int:
        return scalar_count((*self.epilogue, *trees_of(self.results)))

    @property
    def normalises(self) -> bool:
        """Whether the last result is reduced over the channels, or over groups of them, which a tile must then hold."""
        return any(result.over for result in self.results)

    @property
    def reduces(self) -> bool:
        return self.normalises or bool(self.statistics)

    @cached_property
    def gated(self) -> bool:
        """Whether the second half of a tile's columns are the gates of the first."""
        return reads_gate(self.results)

    @cached_property
    def result_columns(self) -> int:
        """The columns that one tile stores. A gate halves them."""
        return self.tile_n >> self.gated

    @property
    def element_bytes(self) -> int:
        return DTYPE_BYTES[self.dtype]

    @property
    def tf32(self) -> bool:
        return self.dtype == "float32"

    @property
    def transposes(self) -> tuple[bool, bool]:
        """Whether A's M is contiguous, and whether B's N is."""
        return bool(self.a.run), bool(self.b.run)

    @property
    def gathers(self) -> bool:
        return "gather" in (self.a.loader, self.b.loader)

    @property
    def builds(self) -> bool:
        """Whether a warpgroup after the consumers builds an operand from a patch."""
        return self.patch is not None

    @property
    def in_strips(self) -> bool:
        """Whether a tile's rows are strips of one image, which need not follow one another in the result."""
        return self.halo is not None or self.a.loader == "patch"

    # Warps

    @cached_property
    def loop(self) -> Mainloop:
        if self.wgrad_halo:
            return WgradLoop(MAINLOOPS[self.mainloop], self.wgrad_halo)
        return HaloLoop(MAINLOOPS[self.mainloop], self.halo) if self.halo else MAINLOOPS[self.mainloop]

    @property
    def threads(self) -> int:
        return self.loop.threads + WARPGROUP * self.builds

    @property
    def cluster(self) -> int:
        return 2 if self.a.multicast or self.b.multicast else 1

    @property
    def pingpong(self) -> bool:
        return self.schedule == "pingpong"

    @property
    def consumer_rows(self) -> int:
        return self.tile_m if self.pingpong else self.tile_m // self.loop.consumers

    @property
    def slab(self) -> int:
        return self.loop.slab

    @property
    def slabs(self) -> int:
        return self.consumer_rows // self.slab

    @property
    def mma_steps(self) -> int:
        """How many MMAs, one after another along K, make up a K step."""
        return self.tile_k * self.element_bytes // MMA_K_BYTES

    @property
    def mma_columns(self) -> int:
        """The N of an MMA. A kernel that slides has the tiles of several planes side by side."""
        return self.tile_n * (self.halo.planes if self.halo else 1)

    @cached_property
    def chunk(self) -> int:
        """The columns of a slab that the epilogue finishes at once. A tall slab takes fewer if registers are short."""
        if self.wgrad_halo:  # a chunk has only one tap
            return gcd(self.b.run, 32)
        narrow = self.slab > SLAB and (self.normalises or self._registers(32) > self.loop.register_budget(self))
        return gcd(self.result_columns, 16 if narrow else 32)

    @cached_property
    def chunks(self) -> int:
        """How many chunks make up one consumer's share of a tile."""
        return self.slabs * self.result_columns // self.chunk

    # Reductions. Each keeps a band of chunks in registers, and reduces them together.

    @cached_property
    def staged_statistic(self) -> int | None:
        """The index of the result whose store buffer the statistic is read from, or None.

        That needs a single statistic of a result that TMA stores, and a chunk with one column for each quad.
        """
        if len(self.statistics) != 1 or self.chunk * QUAD != WARPGROUP:
            return None
        same = Result(self.statistics[0].expression, self.statistics[0].dtype)
        return self.results.index(same) if same in self.results and self.stores_by_tma(same) else None

    @cached_property
    def statistics_rows(self) -> int:
        """The height of a band of statistics, which is what one slot covers."""
        if self.staged_statistic is not None:
            return self.consumer_rows
        slabs = _BAND_VALUES * WARPGROUP // (self.slab * self.chunk * max(len(self.statistics), 1))
        return self.slab * max(count for count in range(1, max(slabs, 1) + 1) if self.slabs % count == 0)

    @property
    def statistics_columns(self) -> int:
        across = _BAND_VALUES * WARPGROUP // (self.consumer_rows * self.chunk)
        return self.chunk * (1 if self.staged_statistic is None else max(across, 1))

    @property
    def norm_columns(self) -> int:
        """The width of a norm's band, which has whole groups."""
        group = self.results[-1].group
        return self.tile_n if group == 1 else lcm(group, self.chunk)

    @property
    def scratch_bytes(self) -> int:
        """The shared memory in which one consumer's warps exchange their partial statistics."""
        return scratch_bytes(self.statistics) if self.staged_statistic is None else 0

    # Registers

    @property
    def register_split(self) -> tuple[int, int] | None:
        return self.loop.register_split(self)

    @property
    def working_registers(self) -> int:
        """An estimate of the most registers that a consumer's thread needs at once for data."""
        viewed = any(each.access in ("pixel", "strided") for each in self.operands)
        direct = viewed or not all(map(self.stores_by_tma, self.results))
        addresses = 4 * self.slabs * direct if self.in_strips else 0  # each strip has its own
        return self._registers(self.chunk) + addresses

    def _registers(self, chunk: int) -> int:
        operands = sum(_OPERAND_REGISTERS[each.access][each.dtype == "float32"] for each in self.operands)
        scattering = (24 if self.planar else 16) * (not all(map(self.stores_by_tma, self.results)))
        sines = 24 * any(each.operations & SINES for each in self.epilogue)  # a chunk's are all held at once
        finishing = operands + scattering + sines + 16 * (len(self.results) - 1) + 16 * self.reduces
        finishing += sum(16 + 8 * each.centred for each in self.statistics)
        finishing *= max(self.slab * chunk // (SLAB * 32), 1)  # the figures are for chunks of up to 64 by 32
        kept = self.consumer_rows * self.tile_n // WARPGROUP  # by a norm over the channels, for its second pass
        held = max(self.loop.accumulators(self), kept * self.normalises)
        return held + max(self.loop.fragment_registers(self) + operands // 2, finishing)

    # Shared memory and TMA

    @cached_property
    def a_box(self) -> Box:
        """What one TMA instruction moves of A."""
        if self.wgrad_halo:
            return Box(self.a.run, self.wgrad_halo.rows, self.element_bytes)
        return Box(self.tile_k, prod(self.halo.box), self.element_bytes) if self.halo else self.a_stage.box

    @cached_property
    def a_stage(self) -> Stage:
        if self.halo:
            return Stage(self.a_box._replace(rows=round_up(self.halo.rows, 8)))
        if self.wgrad_halo:
            return Stage(self.a_box._replace(rows=self.wgrad_halo.taps_along(2) * self.a_box.rows))
        return self._stage(self.a, self.tile_m, halved=self.a.multicast)

    @cached_property
    def b_stage(self) -> Stage:
        if self.wgrad_halo:
            return Stage(Box(self.b.run, self.wgrad_halo.gradient_rows, self.element_bytes))
        return self._stage(self.b, self.tile_n, halved=self.b.multicast or self.gated)

    @property
    def built_stage(self) -> Stage:
        """The stage that is built from a patch."""
        return self.a_stage if self.a.loader == "patch" else self.b_stage

    @property
    def built_steps(self) -> int:
        """How many stages are built from one patch."""
        return ceil_div(self.patch.columns, self.tile_k) if self.patch and self.a.loader == "patch" else 1

    @property
    def resident_tiles(self) -> int:
        """How many tiles built from patches fill the ring exactly, or 0. If some do, each stage keeps its weights."""
        whole = self.a.loader == "patch" and self.stages % self.built_steps == 0
        return self.stages // self.built_steps if whole else 0

    @property
    def b_buffers(self) -> int:
        """How many `b_stage`s shared memory has. A halo's stage of weights has one for each vertical tap and plane."""
        return self.halo.weight_stages * self.halo.taps_along(1) * self.halo.planes if self.halo else self.stages

    @property
    def chunk_stage(self) -> Stage:
        """The buffer for a chunk of a result on its way out, or of the "tile" operand on its way in."""
        return Stage(Box(self.chunk, self.slab, BUFFERED_BYTES))

    @property
    def chunk_box(self) -> Box:
        """What one TMA instruction moves of a chunk: all of it, or one strip."""
        return Box(self.chunk, STRIP if self.in_strips else self.slab, BUFFERED_BYTES)

    def stores_by_tma(self, result: Result) -> bool:
        return self.store_stages > 0 and DTYPE_BYTES[result.dtype] == BUFFERED_BYTES

    @cached_property
    def boxes(self) -> tuple[Box | frozenset[Box], ...]:
        a, b = [self.a_box] * (self.a.loader != "gather"), [self.b_stage.box] * (self.b.loader != "gather")
        count = sum(map(self.stores_by_tma, self.results)) + sum(each.access == "tile" for each in self.operands)
        chunks = [self.chunk_box] * count
        if self.patch:
            orders = frozenset(order.box for order in self.patch.orders)
            return (orders, *b, *chunks) if self.a.loader == "patch" else (*a, orders)
        if self.halo:  # a bundle's weights have no tensor map, and an input's second part has one more
            return (*a, *b * (self.halo.bundle is None), *chunks, *a * self.halo.joins)
        return (*a, *b, *chunks)

    @cached_property
    def rings(self) -> dict[str, RingSpec]:
        """The rings, in the order of their barriers. TMA arrives once, and each gathering thread once more."""
        ctas = 1 if self.halo else self.cluster  # each CTA loads its own halo
        threads = self.patch.warps if self.patch else WARPGROUP * self.gathers  # builders arrive warp by warp
        return {
            "operands": RingSpec(self.stages, 1 + threads, self.loop.releases(self), ctas=ctas),
            "residuals": RingSpec(self.residual_stages, 1, WARPS, copies=self.loop.consumers),
            **self.loop.rings(self),
            **({"patches": self.patch.ring} if self.patch else {}),
        }

    @cached_property
    def shared(self) -> SharedMemory:
        halo, b_bytes, offsets = self.halo, self.b_stage.nbytes, [0]
        for size in (
            self.stages * self.a_stage.nbytes,
            halo.weight_stages * halo.weight_stage_bytes(b_bytes) if halo else self.stages * b_bytes,
            self.loop.consumers * self.store_stages * self.chunk_stage.nbytes,
            self.loop.consumers * self.residual_stages * self.chunk_stage.nbytes,
            self.loop.consumers * self.scratch_bytes,
            self.patch.stages * self.patch.stage_bytes if self.patch else 0,
        ):
            offsets.append(offsets[-1] + round_up(size, SWIZZLE_PERIOD))
        own = offsets[-1] + first_barriers(self.rings)["end"] * BARRIER_BYTES
        return SharedMemory._make([*offsets, own, own + self.loop.own_bytes])

    @property
    def shared_bytes(self) -> int:
        return self.shared.end

    def _stage(self, side: GemmInput, extent: int, halved: bool) -> Stage:
        columns, rows, panels = (side.run, self.tile_k, extent // side.run) if side.run else (self.tile_k, extent, 1)
        atom = self.loop.swizzle_atom(self.dtype, bool(side.run))
        return Stage(Box(columns, rows >> halved, self.element_bytes, atom), panels, 1 + halved)
