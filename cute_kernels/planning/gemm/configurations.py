"""The family of GEMM kernels: which configurations are legal for a lowering, and the spec that each one gives."""

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from ...architectures import Architecture, Gpu
from ...epilogue import IDENTITY
from ...layouts.arithmetic import round_up
from ...specs.gemm import CONSUMERS, MMA_K_BYTES, SLAB, SWIZZLE_PERIOD, WARPGROUP, GemmInput, GemmSpec
from ..contraction import Pass
from .lowering import Lowering

# (M, N). Wide tiles load the least per multiply-add; the rest fit odd channel counts or a partial wave.
_COOPERATIVE = ((128, 256), (256, 128), (128, 192), (128, 160), (256, 160), (256, 96), (128, 128), (256, 64), (128, 64))
_PINGPONG = ((192, 128), (128, 192), (128, 160), (128, 128), (192, 96), (128, 96), (192, 64), (128, 64))
_NARROW = ((256, 32), (256, 8), (64, 256), (64, 192), (64, 128), (64, 96), (64, 64), (64, 32), (64, 16), (64, 8))
TILES = (*((*tile, False) for tile in _COOPERATIVE), *((*tile, True) for tile in (*_PINGPONG, *_NARROW)))

MIN_STAGES = 3  # one being read, one waiting for its MMAs, and one loading
MAX_STAGES = 16  # only the smallest tiles reach it; more would just lengthen the prologue
MAX_BOXES = 8  # of one operand a step: the producer keeps each box's tap in registers
CONSUMER_BUDGET = 208  # registers for accumulators, fragments and operands; addresses take the rest of 232
GATHER_BUDGET = 128  # the same without setmaxnreg, since a gathering producer needs its own 168
# At 16 and 32 bits. An operand from global memory is held for two chunks at once, and for one during the mainloop.
_OPERAND_REGISTERS = {"channel": (8, 16), "pixel": (4, 8), "strided": (36, 48), "tile": (16, 32)}


class Configuration(NamedTuple):
    """The free choices in a GEMM spec."""

    tile_m: int
    tile_n: int
    tile_k: int
    pingpong: bool
    fragments: int
    run: int  # B's, or 0 if B is K-major
    multicast: str = ""  # "a", "b" or neither

    @property
    def consumer_rows(self) -> int:
        return self.tile_m if self.pingpong else self.tile_m // CONSUMERS

    @classmethod
    def of(cls, spec: GemmSpec) -> "Configuration":
        multicast = "a" * spec.a.multicast + "b" * spec.b.multicast
        return cls(spec.tile_m, spec.tile_n, spec.tile_k, spec.pingpong, spec.fragments, spec.b.run, multicast)


def allows_wgmma(lowering: Lowering, arch: Architecture) -> bool:
    """wgmma cannot transpose TF32, and neither operand of a weight gradient is K-major."""
    return arch.wgmma and (lowering.element_bytes == 2 or lowering.computes is not Pass.FILTERS)


def b_run(lowering: Lowering, tile_n: int) -> int:
    """The longest contiguous run of N that divides the tile and pads an im2col B's channels by at most a quarter."""
    if lowering.computes is Pass.FEATURES or (lowering.computes is Pass.IMAGE and lowering.element_bytes == 4):
        return 0  # for TF32 the weights are transposed beforehand
    if lowering.element_bytes == 4:
        return 32  # with shorter rows the fragments' 32-bit loads would share banks
    run = gcd(tile_n, 64)
    if lowering.computes is Pass.FILTERS and not lowering.is_plain:
        while 4 * round_up(lowering.viewed_channels, run) > 5 * round_up(lowering.viewed_channels, 8):
            run //= 2
    return run


def _epilogue_stages(lowering: Lowering, arch: Architecture, partial: bool) -> tuple[int, int]:
    """Store and residual stages for each consumer, of 4 KiB at most."""
    if partial or not lowering.stores_by_tma:
        return 0, 0
    roomy = arch.shared_bytes > 128 << 10
    has_residual = any(operand.access == "tile" for operand in lowering.operands)
    return (4, 6 * has_residual) if roomy else (2, 2 * has_residual)


def stage_count(lowering: Lowering, arch: Architecture, config: Configuration, partial: bool = False) -> int:
    """As many as fit beside the epilogue's buffers, the barriers, and the padding that aligns them."""
    chunks = sum(_epilogue_stages(lowering, arch, partial)) * CONSUMERS * SLAB * gcd(config.tile_n, 32) * 2
    stage = (config.tile_m + config.tile_n) * config.tile_k * lowering.element_bytes
    return min(MAX_STAGES, (arch.shared_bytes - chunks - 2 * SWIZZLE_PERIOD) // stage)


def _registers(lowering: Lowering, config: Configuration) -> int:
    accumulators = config.consumer_rows * config.tile_n // WARPGROUP
    fragments = config.fragments * (config.tile_n // 4 + config.consumer_rows // 16)
    if config.fragments:
        sums_pixels = lowering.computes is Pass.FILTERS
        # A transposed operand is swizzled along M or N, so its fragments' addresses share no base.
        fragments += 4 * lowering.element_bytes * (bool(config.run) + sums_pixels)
        fragments += 16 * sums_pixels  # which `register_split` gives to the producer
    operands = sum(_OPERAND_REGISTERS[x.access][x.dtype == "float32"] for x in lowering.operands)
    scattering = 16 * (not lowering.stores_by_tma)
    later_results = 16 * (len(lowering.contraction.epilogue) - 1)
    return accumulators + max(fragments + operands // 2, operands + scattering + later_results)


def is_legal(lowering: Lowering, arch: Architecture, config: Configuration) -> bool:
    budget = GATHER_BUDGET if lowering.route == "gather" else CONSUMER_BUDGET
    mma_steps = config.tile_k * lowering.element_bytes // MMA_K_BYTES
    return (
        (config.fragments > 0 or allows_wgmma(lowering, arch))
        and (config.fragments < 2 or mma_steps % 2 == 0)
        and (not config.run or (config.tile_n % config.run == 0 and config.tile_n <= MAX_BOXES * config.run))
        # However many operands there are, the smallest tiles stay legal: spilling beats refusing.
        and (_registers(lowering, config) <= budget or config.consumer_rows * config.tile_n <= 64 * 32)
        and (lowering.route != "gather" or max(config.tile_m, config.tile_n) <= 128)
        and stage_count(lowering, arch, config) >= MIN_STAGES
    )


def multicasts(lowering: Lowering, gpu: Gpu, config: Configuration) -> tuple[str, ...]:
    """Each CTA's half must be whole groups of eight rows. Phases need a grid of a size that clusters might not get."""
    if min(gpu.arch.max_cluster, gpu.sm_count) < 2 or lowering.route == "gather" or lowering.phases > 1:
        return ("",)
    if config.tile_k < 16:
        return ("",)
    return ("", "a", "b") if config.tile_n % 16 == 0 else ("", "a")


def configurations(lowering: Lowering, arch: Architecture, fragments: int) -> Iterator[Configuration]:
    """Every legal tile and K step, longest step first, without multicast."""
    for tile_m, tile_n, pingpong in TILES:
        run = b_run(lowering, tile_n)
        for step_bytes in (128, 64, 32):
            config = Configuration(tile_m, tile_n, step_bytes // lowering.element_bytes, pingpong, fragments, run)
            if is_legal(lowering, arch, config):
                yield config


def spec_for(lowering: Lowering, arch: Architecture, config: Configuration, partial: bool) -> GemmSpec:
    """With `partial`, the kernel writes bare float32 sums, and the epilogue is left to the kernel that adds them up."""
    contraction = lowering.contraction
    view = "tiled" if lowering.is_plain else lowering.route
    sums_pixels = lowering.computes is Pass.FILTERS
    a_run = 128 // lowering.element_bytes if sums_pixels else 0
    store_stages, residual_stages = _epilogue_stages(lowering, arch, partial)
    return GemmSpec(
        dtype=contraction.dtype,
        tile_m=config.tile_m,
        tile_n=config.tile_n,
        tile_k=config.tile_k,
        stages=stage_count(lowering, arch, config, partial),
        a=GemmInput("tiled" if sums_pixels else view, a_run, config.multicast == "a"),
        b=GemmInput(view if sums_pixels else "tiled", config.run, config.multicast == "b"),
        axes=len(lowering.axes),
        phased=lowering.phases > 1,
        swapped=lowering.route == "swapped",
        schedule="pingpong" if config.pingpong else "cooperative",
        fragments=config.fragments,
        result_dtype="float32" if partial else contraction.dtype,
        epilogue=IDENTITY if partial else contraction.epilogue,
        operands=() if partial else lowering.operands,
        store_stages=store_stages,
        residual_stages=residual_stages,
    )
