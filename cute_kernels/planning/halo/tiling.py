"""How a halo kernel cuts a layer into tiles, how they fall on a GPU's SMs, and the work in each."""

from math import prod
from typing import NamedTuple

from ...architectures import Gpu
from ...layouts.arithmetic import ceil_div
from ...layouts.halo import STRIP
from ...specs.gemm import GemmSpec
from ...specs.halo import MMA_K, MMA_N, GemmHalo
from ..gemm.lowering import Lowering
from ..gemm.tiling import Tiling
from .kernels import Convolution


class HaloTiling(NamedTuple):
    spec: GemmSpec
    halo: GemmHalo
    tiles: Tiling  # whose steps are a whole tile's, over all phases
    stages: int  # of the halo, in the whole launch
    pixels: int  # in one phase's tiles, without the tile that only fills a cluster
    upsampled: int  # how many of the stages come from an upsampled tensor

    @classmethod
    def of(cls, lowering: Lowering, conv: Convolution, spec: GemmSpec, gpu: Gpu) -> "HaloTiling":
        halo = spec.halo
        assert halo is not None
        counts = [ceil_div(walk.outputs, size) for walk, size in zip(lowering.walks, halo.tile)]
        rows, columns = lowering.contraction.source.shape[0] * prod(counts), conv.columns(spec.tile_n)
        variants, steps, pairs = conv.phases * columns, conv.steps(spec.tile_k), ceil_div(rows, spec.cluster)
        total, multiple = pairs * variants, variants if halo.resident else 1
        grid = min(total, max(gpu.sm_count // spec.cluster // multiple, 1) * multiple)
        stages = total * spec.cluster * steps
        if halo.slides:
            run, depth = ceil_div(total, grid), counts[2]
            grid = ceil_div(total, run)
            starts = total // depth + sum(first % depth > 0 for first in range(0, total, run))
            stages = (total + starts * (halo.planes - 1)) * steps // halo.planes
        feed, upsampled = lowering.contraction.feed, 0
        if feed and feed.upsampled is not None:
            own, whole = (ceil_div(each, spec.tile_k) for each in (feed.parts[feed.upsampled].shape[-1], conv.channels))
            upsampled = stages * own // whole
        tiles = Tiling(spec.cluster, pairs, columns, total, grid, steps * conv.phases)
        return cls(spec, halo, tiles, stages, rows * spec.tile_m, upsampled)

    @property
    def stage_bytes(self) -> int:
        """The bytes that TMA brings for one stage of the halo."""
        return self.halo.boxes * self.spec.a_box.nbytes

    @property
    def stage_macs(self) -> int:
        spec, bundle = self.spec, self.halo.bundle
        each = len(bundle.pieces) * MMA_K * MMA_N if bundle else spec.mma_columns * spec.tile_k
        return spec.tile_m * prod(self.halo.taps[:2]) * each

    @property
    def stage_reads(self) -> int:
        """The bytes of shared memory read for one stage: each warp's own lines, and B as often as the MMAs need it."""
        spec, halo = self.spec, self.halo
        warps, steps = halo.strips // spec.slabs, halo.bundle.steps if halo.bundle else spec.mma_steps
        lines = warps * halo.lines(spec.slabs) * steps * STRIP * MMA_K * spec.element_bytes
        readers = spec.loop.readers_of_b(spec.tile_m, spec.consumer_rows)
        return halo.taps[0] * (lines + readers * halo.weight_stage_bytes(spec.b_stage.nbytes))

    @property
    def weight_bytes(self) -> int:
        """The bytes of weights that reach shared memory in the whole launch. A cluster reads them from L2 once."""
        halo = self.halo
        loads = self.tiles.clusters * halo.weight_stages if halo.resident else self.stages * halo.taps[0]
        return loads * halo.weight_stage_bytes(self.spec.b_stage.nbytes)
