"""The cost model of a halo kernel: the cycles to multiply and to load a tile. The rest is the GEMM's."""

from functools import lru_cache

from ...architectures import Gpu
from ...epilogue import ACCUMULATOR, Expr
from ...layouts.arithmetic import round_up
from ...specs.mainloops import WARPGROUP
from ..gemm import cost
from ..region import Region
from .tiling import HaloTiling

MAX_PADDING = 2  # a plausible kernel's tiles cover at most this many times the layer's pixels
SPECIAL_RESULTS_PER_CYCLE = 16  # per SM; the CUDA Programming Guide's figure
PROLOGUE_ELEMENT_INSTRUCTIONS = 2  # beside the expression: conversions, and an eighth of a vector's accesses
OPERAND_CYCLES = 300  # assumed: each stage waits for the prologue's operands, from L2
UPSAMPLING_INSTRUCTIONS = 20  # assumed, for each vector: its address, and starting its copy


@lru_cache(maxsize=256)
def prologue_cycles(prologue: Expr) -> float:
    """The cycles for each element. A transcendental function takes up to two results of the special-function unit."""
    costs = [cost.instructions_of(node) for node in prologue.nodes() if node.args]
    special = 2 * sum(each >= cost.SLOW_INSTRUCTIONS for each in costs)
    return max((sum(costs) + PROLOGUE_ELEMENT_INSTRUCTIONS) / WARPGROUP, special / SPECIAL_RESULTS_PER_CYCLE)


def padding_seconds(image: Region, gpu: Gpu) -> float:
    """The time of the copy that pads an image's channels to whole vectors, if it needs one."""
    channels = image.shape[-1]
    return cost.pass_seconds(2 * image.nbytes * round_up(channels, 8) // channels, gpu) if channels % 8 else 0.0


def halo_seconds(model: cost.GemmCost, tiling: HaloTiling) -> float:
    tiles, phases = tiling.tiles, model.lowering.phases
    # A tile that slides takes fewer stages than it has steps.
    step = _stage_cycles(tiling, model.gpu) * tiling.stages * phases / (tiles.total * tiles.cluster * tiles.steps)
    load = _load_cycles(tiling, model.gpu, model.result_bytes)
    return model.kernel_seconds(tiling.spec, tiles, tiles.steps / phases * step, load)


def _stage_cycles(tiling: HaloTiling, gpu: Gpu) -> float:
    """The cycles to multiply one stage of the halo, with all its taps."""
    # A narrow tile keeps shared memory nearly busy, so TMA's writes count too.
    written = tiling.stage_bytes + tiling.weight_bytes / tiling.stages
    reads, taps = (tiling.stage_reads + written) / cost.SHARED_BYTES_PER_CYCLE, tiling.halo.taps[0]
    if tiling.spec.mainloop == "wgmma":
        cycles = max(tiling.stage_macs / gpu.chip.peak_macs_per_cycle, reads, taps * cost.CONSUMER_STEP_CYCLES)
    else:
        cycles = max(tiling.stage_macs / gpu.chip.warp_macs_per_cycle, reads)
        cycles += taps * cost.FENCE_CYCLES * (not tiling.halo.resident)
    return cycles + cost.FENCE_CYCLES


def _load_cycles(tiling: HaloTiling, gpu: Gpu, result_bytes: float) -> float:
    """The longest of one tile's traffic with L2, the instructions that load its weights, and its prologue."""
    spec, halo, tiles, *_ = tiling
    stages, weights = (count / (tiles.total * tiles.cluster) for count in (tiling.stages, tiling.weight_bytes))
    narrow = max(1, cost.MIN_ROW_BYTES / (spec.b_stage.box.columns * spec.element_bytes))
    traffic = stages * tiling.stage_bytes + weights * narrow / tiles.cluster + spec.tile_m * spec.tile_n * result_bytes
    each_tap = cost.PRODUCER_STEP_CYCLES + cost.PRODUCER_BOX_CYCLES * spec.b_stage.panels
    issue = weights / spec.b_stage.nbytes * (each_tap + cost.PRODUCER_AXIS_CYCLES * spec.axes)
    prologue = 0.0
    if halo.prologue is not None:
        waits = cost.FENCE_CYCLES + OPERAND_CYCLES * bool(halo.prologue_operands)
        elements, each = halo.rows * spec.tile_k, prologue_cycles(halo.prologue) * (halo.prologue != ACCUMULATOR)
        upsampling = elements / 8 * UPSAMPLING_INSTRUCTIONS / WARPGROUP + cost.MEMORY_LATENCY_CYCLES
        prologue = stages * (elements * each + waits + upsampling * tiling.upsampled / tiling.stages)
    return max(traffic / cost.l2_rate(gpu, tiles.clusters * tiles.cluster), issue, prologue)
