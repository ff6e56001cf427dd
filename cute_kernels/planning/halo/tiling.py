"""How a halo kernel cuts a layer into tiles, and how they fall on a GPU's SMs."""

from math import prod
from typing import NamedTuple

from ...architectures import Gpu
from ...layouts.arithmetic import ceil_div
from ...specs.halo import HaloSpec
from ..gemm.lowering import Lowering
from ..gemm.tiling import Tiling
from .kernels import Layer


class HaloTiling(NamedTuple):
    tiles: Tiling  # whose steps are a whole tile's, over all phases
    stages: int  # of the halo, in the whole launch

    @classmethod
    def of(cls, lowering: Lowering, layer: Layer, spec: HaloSpec, gpu: Gpu) -> "HaloTiling":
        counts = [ceil_div(walk.outputs, size) for walk, size in zip(lowering.walks, spec.halo.tile)]
        rows, columns = lowering.contraction.source.shape[0] * prod(counts), layer.columns(spec.tile_n)
        variants, steps = layer.phases * columns, layer.steps(spec.tile_k)
        total = rows * variants
        grid = min(total, max(gpu.sm_count // variants, 1) * variants if spec.resident else gpu.sm_count)
        stages = total * steps
        if spec.slides:
            run, depth = ceil_div(total, grid), counts[2]
            grid = ceil_div(total, run)
            starts = total // depth + sum(first % depth > 0 for first in range(0, total, run))
            stages = (total + starts * (spec.planes - 1)) * steps // spec.planes
        return cls(Tiling(1, rows, columns, total, grid, steps * layer.phases), stages)

    def weight_bytes(self, spec: HaloSpec) -> int:
        """That reach shared memory in the whole launch."""
        loads = self.tiles.clusters * spec.weight_stages if spec.resident else self.stages * spec.taps[0]
        return loads * spec.weight_stage_bytes
