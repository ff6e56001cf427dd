"""The spec of the implicit GEMM: `result[m, n] = epilogue(sum over k of A[m, k] * B[n, k])`."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import NamedTuple

from ..epilogue import IDENTITY, Epilogue
from ..layouts.arithmetic import round_up
from ..problems.tensor_type import DTYPE_BYTES
from ..stored import stored
from .kernel import KernelSpec

WARPGROUP = 128  # threads
CONSUMERS = 2  # warpgroups, beside the producer's
SLAB = 64  # the rows that a warpgroup multiplies at once
MMA_K_BYTES = 32
SWIZZLE_PERIOD = 1024  # bytes; buffers start on it, so that TMA and the MMAs agree on the pattern


@stored("gemm_input")
@dataclass(frozen=True)
class GemmInput:
    """How A or B reaches shared memory."""

    loader: str = "tiled"  # "tiled" and "im2col" are TMA's modes; "gather" reads the im2col view with threads
    run: int = 0  # 0 if K is contiguous; else M or N is, and each box holds this many of them
    multicast: bool = False  # the two CTAs of a cluster share this operand, and load half each


@stored("gemm_operand")
@dataclass(frozen=True)
class GemmOperand:
    """How the epilogue reads one of its operands."""

    dtype: str
    # "channel": the bias view. "pixel": one value a row, through the linear view. "strided": both views.
    # "tile": full size, loaded by TMA while the mainloop runs.
    access: str


class Box(NamedTuple):
    """One stage of an operand is `boxes` boxes of `rows` swizzled rows, each `columns` contiguous elements long."""

    rows: int
    columns: int
    boxes: int


class SharedMemory(NamedTuple):
    """Byte offsets."""

    a: int
    b: int
    stores: int
    residuals: int
    barriers: int
    end: int


@stored("gemm")
@dataclass(frozen=True)
class GemmSpec(KernelSpec):
    dtype: str
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    a: GemmInput = GemmInput()
    b: GemmInput = GemmInput()
    axes: int = 0  # of the im2col view
    phased: bool = False  # the rows are the phases of a strided data gradient
    swapped: bool = False  # M counts the result's channels, and N its rows
    # "cooperative" consumers halve each tile; "pingpong" consumers take turns, so an epilogue hides behind MMAs.
    schedule: str = "cooperative"
    fragments: int = 0  # 0 multiplies with wgmma; 1 or 2 with warp MMAs, through this many register fragments
    result_dtype: str = "bfloat16"
    epilogue: Epilogue = IDENTITY
    operands: tuple[GemmOperand, ...] = ()
    store_stages: int = 0  # per consumer; with none, results go straight from registers to global memory
    residual_stages: int = 0  # per consumer, for the "tile" operand

    family = "gemm"
    module = "gemm.kernel"

    def __post_init__(self) -> None:
        rules = {
            "the schedule is cooperative or pingpong": self.schedule in ("cooperative", "pingpong"),
            "a consumer's rows are a multiple of 64, and M is at most 256": self.consumer_rows % SLAB == 0
            and 0 < self.tile_m <= 256,
            "N is a multiple of 8 up to 256": self.tile_n in range(8, 257, 8),
            "a K step is 32, 64 or 128 bytes": self.tile_k * self.element_bytes in (32, 64, 128)
            or bool(self.a.run and self.b.run),
            "a stage is released one step late, so there are at least two": self.stages >= 2,
            "wgmma transposes 16-bit operands only": self.element_bytes == 2
            or self.fragments > 0
            or not (self.a.run or self.b.run),
            "two fragments rotate over an even number of MMAs a step": self.fragments < 2 or self.mma_steps % 2 == 0,
            "a cluster shares one operand": not (self.a.multicast and self.b.multicast),
            "TMA stores 16-bit rows that follow one another": not self.store_stages
            or (self.store_stages >= 2 and self.result_dtype != "float32" and not (self.phased or self.swapped)),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"not a legal GEMM kernel: {rule}")

    @property
    def name(self) -> str:
        viewed = self.b if self.b.loader != "tiled" else self.a
        parts = [
            f"{viewed.loader}{self.axes}d" if self.axes else "gemm",
            "".join("t" if side.run else "n" for side in (self.a, self.b)),
            self.dtype,
            f"{self.tile_m}x{self.tile_n}x{self.tile_k}x{self.stages}",
            self.schedule,
            f"fragments{self.fragments}" * bool(self.fragments),
            "multicast_a" * self.a.multicast + "multicast_b" * self.b.multicast,
            "phased" * self.phased + "swapped" * self.swapped,
            "partial" * (self.result_dtype != self.dtype) + "fused" * (self.epilogue != IDENTITY),
        ]
        return "_".join(filter(None, parts))

    @property
    def threads(self) -> int:
        return (1 + CONSUMERS) * WARPGROUP

    @property
    def cluster(self) -> int:
        return 2 if self.a.multicast or self.b.multicast else 1

    @property
    def shared_bytes(self) -> int:
        return self.shared.end

    @property
    def element_bytes(self) -> int:
        return DTYPE_BYTES[self.dtype]

    @property
    def pingpong(self) -> bool:
        return self.schedule == "pingpong"

    @property
    def gathers(self) -> bool:
        return "gather" in (self.a.loader, self.b.loader)

    @property
    def consumer_rows(self) -> int:
        return self.tile_m if self.pingpong else self.tile_m // CONSUMERS

    @property
    def slabs(self) -> int:
        return self.consumer_rows // SLAB

    @property
    def accumulators(self) -> int:
        """Per thread."""
        return self.consumer_rows * self.tile_n // WARPGROUP

    @property
    def mma_steps(self) -> int:
        """In one K step."""
        return self.tile_k * self.element_bytes // MMA_K_BYTES

    @property
    def chunk(self) -> int:
        """The columns of a slab that the epilogue finishes at once."""
        return gcd(self.tile_n, 32)

    @property
    def chunk_bytes(self) -> int:
        return SLAB * self.chunk * DTYPE_BYTES[self.result_dtype]

    @property
    def register_split(self) -> tuple[int, int] | None:
        """setmaxnreg targets for the producer and the consumers, out of the 3 x 168 that the CTA starts with."""
        if self.gathers:
            return None
        if self.a.run and self.accumulators <= 160:
            return 72, 216  # a weight gradient's step may be a dozen boxes, and the producer holds their coordinates
        return (24, 240) if self.accumulators > 160 and not self.b.run else (40, 232)

    def box(self, side: GemmInput, extent: int) -> Box:
        return Box(self.tile_k, side.run, extent // side.run) if side.run else Box(extent, self.tile_k, 1)

    @cached_property
    def shared(self) -> SharedMemory:
        ring = self.stages * self.tile_k * self.element_bytes
        chunks = CONSUMERS * self.chunk_bytes
        offsets = [0]
        for size in (self.tile_m * ring, self.tile_n * ring, self.store_stages * chunks, self.residual_stages * chunks):
            offsets.append(offsets[-1] + round_up(size, SWIZZLE_PERIOD))
        return SharedMemory._make([*offsets, offsets[-1] + 16 * (self.stages + CONSUMERS * self.residual_stages)])
