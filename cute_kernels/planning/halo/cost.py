"""The cost model of a halo kernel: the GEMM's, with the same constants, over the halo's own counts."""

from functools import lru_cache

from ...epilogue import OPERATIONS, Expr
from ...specs.gemm import GemmSpec
from ...specs.halo import HaloSpec
from ...specs.mainloops import WARPGROUP
from ..gemm import cost
from ..gemm.configurations import Configuration
from ..gemm.tiling import Tiling
from .tiling import HaloTiling

SPECIAL_RESULTS_PER_CYCLE = 16  # per SM; the CUDA Programming Guide's figure
PROLOGUE_ELEMENT_INSTRUCTIONS = 4  # beside the expression: conversions, and an eighth of a row's bounds and accesses


@lru_cache(maxsize=256)
def prologue_cycles(prologue: Expr) -> float:
    """For each element. A transcendental function takes up to two results of the special-function unit."""
    costs = [OPERATIONS[node.op].instructions for node in prologue.nodes() if node.args]
    special = 2 * sum(each >= OPERATIONS["exp"].instructions for each in costs)
    return max((sum(costs) + PROLOGUE_ELEMENT_INSTRUCTIONS) / WARPGROUP, special / SPECIAL_RESULTS_PER_CYCLE)


class HaloCost(cost.GemmCost):
    """A step is one stage of the halo, with all its taps."""

    _spec: HaloSpec
    _tiling: HaloTiling

    def of(self, spec: HaloSpec, tiling: HaloTiling) -> float:
        self._spec, self._tiling = spec, tiling
        return self.seconds(spec, Configuration.of(spec), tiling.tiles, 1, False)

    def _math_cycles(self, spec: GemmSpec) -> float:
        spec, arch, tiles = self._spec, self.gpu.arch, self._tiling.tiles
        # A narrow tile keeps shared memory nearly busy, so TMA's writes count too.
        written = spec.halo_bytes + self._tiling.weight_bytes(spec) / self._tiling.stages
        reads, taps = (spec.stage_reads + written) / cost.SHARED_BYTES_PER_CYCLE, spec.taps[0]
        if spec.mainloop == "wgmma":
            cycles = max(spec.stage_macs / arch.peak_macs_per_cycle, reads, taps * cost.CONSUMER_STEP_CYCLES)
        else:
            cycles = max(spec.stage_macs / arch.warp_macs_per_cycle, reads)
            cycles += taps * cost.FENCE_CYCLES * (not spec.resident)
        # A tile that slides takes fewer stages than it has steps.
        return (cycles + cost.FENCE_CYCLES) * self._tiling.stages * self.lowering.phases / (tiles.total * tiles.steps)

    def _load_cycles(self, config: Configuration, tiling: Tiling, steps: float, result_bytes: float) -> float:
        """One tile: its traffic with L2, the instructions that load its weights, or its prologue."""
        spec, stages = self._spec, self._tiling.stages / tiling.total
        weights = self._tiling.weight_bytes(spec) / tiling.total
        narrow = max(1, cost.MIN_ROW_BYTES / (spec.b_stage.box.columns * spec.element_bytes))
        traffic = stages * spec.halo_bytes + weights * narrow + spec.tile_m * spec.tile_n * result_bytes
        each_tap = cost.PRODUCER_STEP_CYCLES + cost.PRODUCER_BOX_CYCLES * spec.b_stage.panels
        issue = weights / spec.b_stage.nbytes * (each_tap + cost.PRODUCER_AXIS_CYCLES * spec.axes)
        prologue = 0.0
        if spec.prologue is not None:
            prologue = stages * (spec.halo.rows * spec.tile_k * prologue_cycles(spec.prologue) + cost.FENCE_CYCLES)
        return max(traffic / cost.l2_rate(self.gpu, tiling.clusters), issue, prologue)
