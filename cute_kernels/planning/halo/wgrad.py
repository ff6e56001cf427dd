"""The halo route for the weight gradient of a narrow layer: its kernels, their cost and their launches."""

from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from ...architectures import Architecture, Gpu
from ...epilogue import IDENTITY
from ...layouts.arithmetic import ceil_div, round_up
from ...layouts.halo import STRIP, HaloView
from ...layouts.im2col import Im2colView
from ...layouts.tile_order import TileOrder
from ...specs.gemm import PARTIAL_SUMS, GemmInput, GemmSpec
from ...specs.gemm_arguments import HaloArguments
from ...specs.mainloops import MMA_SINGLE, SLAB, WARPS, WGMMA
from ...specs.wgrad_halo import WgradHalo
from ..contraction import Contraction, Pass
from ..gemm import cost
from ..gemm.configurations import SET_ASIDE
from ..gemm.launches import RowsPlan, SourcePlan, launch_gemm
from ..gemm.staging import as_rows
from ..gemm.tiling import Tiling
from ..plans import Choice, PlanBuilder, Traffic
from ..simt.pointwise import pointwise
from ..simt.traversal import LAUNCH_LIMIT
from ..strip_route import StripRoute
from .cost import MAX_PADDING, padding_seconds
from .launches import image_map

BLOCKS = (64, 32, 16)  # of channels or features in a tile: one row of a swizzle
STRIPS = 8
MAX_CHANNELS = 128  # a wider layer fills im2col's tiles, which then load little for each multiply-add
MAX_STAGES = 8


def takes_wgrad(contraction: Contraction) -> bool:
    return (
        contraction.computes is Pass.WGRAD
        and contraction.dtype != "float32"
        and contraction.groups == 1 < contraction.taps
        and max(contraction.group_channels, contraction.group_features) <= MAX_CHANNELS
        and all(axis.stride == 1 for axis in contraction.axes)
        and prod(max(axis.extent, axis.outputs) + abs(axis.padding) for axis in contraction.axes) <= LAUNCH_LIMIT
    )


@lru_cache(maxsize=4096)
def wgrad_kernel(
    dtype: str, halo: WgradHalo, arch: Architecture, mainloop: str, channels: int, features: int
) -> GemmSpec | None:
    """The kernel whose tile has blocks of `channels` and `features`, or None if it does not suit the architecture."""
    try:
        spec = GemmSpec(
            dtype=dtype,
            tile_m=round_up(halo.shifts * channels, 2 * SLAB),
            tile_n=halo.taps_along(1) * features,
            tile_k=STRIP * halo.strips,
            stages=2,
            a=GemmInput("halo", channels),
            b=GemmInput("tiled", features),
            axes=halo.axes,
            swapped=True,
            mainloop=mainloop,
            results=PARTIAL_SUMS,
            wgrad_halo=halo,
        )
        stages = (arch.shared_bytes - 2 * SET_ASIDE) // (spec.a_stage.nbytes + spec.b_stage.nbytes)
        spec = replace(spec, stages=min(stages, MAX_STAGES))
    except ValueError:
        return None
    return spec if spec.loop.runs_on(arch) and spec.working_registers <= spec.loop.register_budget(spec) else None


class StepWork(NamedTuple):
    """The work of one K step."""

    macs: int
    loaded: int  # bytes
    read: int  # bytes of shared memory

    @classmethod
    def of(cls, spec: GemmSpec) -> "StepWork":
        assert spec.wgrad_halo is not None
        slabs = sum(spec.wgrad_halo.used_slabs(spec.a.run, spec.consumer_rows))
        row_bytes = spec.tile_k * spec.element_bytes
        readers = slabs if spec.mainloop == WGMMA.name else WARPS * spec.loop.consumers
        read = (slabs * SLAB + readers * spec.tile_n) * row_bytes
        return cls(slabs * SLAB * spec.tile_n * spec.tile_k, spec.a_stage.nbytes + spec.b_stage.nbytes, read)


class WgradTiling(NamedTuple):
    spec: GemmSpec
    splits: int
    tiles: Tiling


class WgradRoute(StripRoute[WgradTiling]):
    """The halo route of a weight gradient. Splits write float32 sums, which a second launch adds in a fixed order."""

    def __init__(self, name: str, contraction: Contraction, gpu: Gpu) -> None:
        super().__init__(name, contraction, gpu)
        axes = self._lowering.axes
        dilations = tuple(axis.dilation if axis.taps > 1 else 1 for axis in axes)
        self._halo = WgradHalo(STRIPS, tuple(axis.taps for axis in axes), dilations)
        self._extents = [self._halo.covered_lines(axis) if at == 1 else axis.outputs for at, axis in enumerate(axes)]
        self._steps = contraction.image.shape[0] * prod(map(ceil_div, self._extents, self._halo.tile))

    def plan(self, builder: PlanBuilder, fed: Contraction, choice: Choice) -> None:
        spec, splits, tiling = self._checked(choice)
        halo, work = self._halo, StepWork.of(spec)
        channels, features, steps = tiling.rows * spec.a.run, tiling.columns * spec.b.run, self._steps
        tiles = tiling.rows * tiling.columns
        source = SourcePlan(
            a=image_map(builder, fed.image, spec.a_box, halo.box),
            b=image_map(builder, fed.features, spec.b_stage.box, halo.gradient_box),
            im2col=Im2colView.of(self._lowering.walks, fed.image.shape[0], channels),
            order=TileOrder.of(tiling.rows, tiling.columns, tiling.columns, splits=splits),
            steps=steps,
            split_steps=ceil_div(steps, splits),
            tiling=tiling,
            macs=tiles * self._strips * work.macs // STRIPS,
            traffic=Traffic(tiles * steps * work.loaded, tiles * (steps * work.loaded + self._read_bytes(spec))),
            halo=HaloArguments(HaloView.of(halo, self._extents, ())),
        )
        across, down, deep = map(halo.taps_along, range(3))
        parts = builder.workspace((splits, down * features, 1, halo.shifts * channels), "float32")
        matrix = as_rows(parts.narrow(0, 0, 1))
        assert matrix is not None
        rows = RowsPlan([matrix], as_rows, 1, down * features, down * features, parts.strides[0])
        launch_gemm(builder, self._lowering, spec, source, rows)

        sums = parts.unflatten(3, (deep, across, channels)).unflatten(1, (down, features))
        sums = sums.narrow(2, 0, fed.group_features).narrow(-1, 0, fed.group_channels)
        sums = sums.permute((0, 2, *(4, 1, 5)[-halo.axes :], 6))  # as the filters: (feature, *taps, channel)
        pointwise(builder, IDENTITY, sums, (), fed.results, "add up the splits")

    def _read_bytes(self, spec: GemmSpec) -> int:
        """The bytes of shared memory that one tile of the result reads.

        A line at the image's edge is multiplied one tap down at a time, by warp MMAs. In 1D each strip is a line.
        """
        halo, axes = self._halo, self._lowering.axes
        if halo.axes == 1:
            rows, whole = ceil_div(axes[0].outputs, STRIP), axes[0].outputs // STRIP
        else:
            rows, whole = axes[1].outputs, max(axes[1].outputs - halo.reach, 0)
        image = (rows + halo.reach - whole) * sum(halo.used_slabs(spec.a.run, spec.consumer_rows)) * SLAB
        gradients = (rows - whole) * WARPS * spec.loop.consumers * spec.tile_n
        column = whole * StepWork.of(spec).read // STRIPS + (image + gradients) * STRIP * spec.element_bytes
        return self._strips // rows * column

    @property
    def _strips(self) -> int:
        """Those of the gradient. No others are multiplied."""
        width = self._lowering.axes[0].outputs
        return self._lowering.pixels // width * ceil_div(width, STRIP)

    def _kernels(self, plausible: bool) -> list[GemmSpec]:
        contraction, arch = self.contraction, self._gpu.arch
        if plausible and self._steps * STRIP * STRIPS > MAX_PADDING * self._lowering.pixels:
            return []
        mainloops = [each.name for each in (WGMMA, MMA_SINGLE) if each.runs_on(arch)][: 1 if plausible else None]
        sizes = contraction.group_channels, contraction.group_features
        blocks = ([block for block in BLOCKS if block < 2 * size or block == BLOCKS[-1]] for size in sizes)
        specs = (wgrad_kernel(contraction.dtype, self._halo, arch, *each) for each in product(mainloops, *blocks))
        return list(filter(None, specs))

    def _split_work(self, spec: GemmSpec) -> tuple[int, int]:
        return self._steps, prod(self._blocks(spec))

    def _blocks(self, spec: GemmSpec) -> tuple[int, int]:
        """How many blocks of channels the layer has, and how many of features."""
        contraction = self.contraction
        return ceil_div(contraction.group_channels, spec.a.run), ceil_div(contraction.group_features, spec.b.run)

    def _tiling(self, spec: GemmSpec, splits: int) -> WgradTiling | None:
        if self._steps * spec.tile_k > LAUNCH_LIMIT:
            return None
        rows, columns = self._blocks(spec)
        total = rows * columns * splits
        return WgradTiling(spec, splits, Tiling(1, rows, columns, total, min(total, self._gpu.sm_count), self._steps))

    def _fits(self, spec: GemmSpec) -> bool:
        if spec.wgrad_halo != self._halo or spec.mainloop not in (WGMMA.name, MMA_SINGLE.name):
            return False
        arch, runs = self._gpu.arch, (spec.a.run, spec.b.run)
        expected = set(runs) <= set(BLOCKS) and wgrad_kernel(
            self.contraction.dtype, self._halo, arch, spec.mainloop, *runs
        )
        fits = spec.shared_bytes <= arch.shared_bytes
        return isinstance(expected, GemmSpec) and replace(expected, stages=spec.stages) == spec and fits

    def _seconds(self, tiling: WgradTiling) -> float:
        (spec, splits, tiles), gpu = tiling, self._gpu
        work = StepWork.of(spec)
        rate = gpu.chip.peak_macs_per_cycle if spec.mainloop == WGMMA.name else gpu.chip.warp_macs_per_cycle
        math = max(work.macs / rate, (work.read + work.loaded) / cost.SHARED_BYTES_PER_CYCLE) + cost.FENCE_CYCLES
        stages = spec.a_stage, spec.b_stage
        loaded = sum(stage.rows * max(stage.box.swizzle, cost.MIN_ROW_BYTES) for stage in stages)
        load, steps = loaded / cost.l2_rate(gpu, tiles.clusters), ceil_div(self._steps, splits)
        seconds = self._cost.kernel_seconds(spec, tiles, steps * math, steps * load, partial=True)
        copies = (padding_seconds(each, gpu) for each in (self.contraction.image, self.contraction.features))
        return seconds + self._cost.adding_seconds(splits) + sum(copies)
