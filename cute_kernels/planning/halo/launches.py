"""The launches of the halo route: staging, the kernel itself, then the copy of any result that it could not reach."""

from dataclasses import replace
from math import prod

from ...epilogue import Result
from ...layouts.arithmetic import Wide, round_up
from ...layouts.halo import HaloView
from ...layouts.im2col import Im2colView
from ...layouts.phases import Phases
from ...layouts.tensor_map import tiled_map
from ...layouts.tile_order import TileOrder
from ...specs.gemm_arguments import (
    BundleFilters,
    Factor,
    GemmArguments,
    HaloArguments,
    Memory,
    OperandArguments,
    ResultArguments,
    ResultPlacement,
)
from ...specs.halo import HaloSpec
from ...specs.mainloops import SLAB
from ..contraction import Contraction
from ..gemm.lowering import Lowering
from ..gemm.staging import Stager, addressable, as_rows, by_group, tiled_argument, vector_channels
from ..gemm.traffic import epilogue_traffic
from ..plans import MapArgument, PlanBuilder, Scalar, Traffic
from ..region import Region
from ..simt.copies import copy
from ..simt.traversal import has_aligned_rows
from .kernels import Layer
from .tiling import HaloTiling


def plan_halo(builder: PlanBuilder, contraction: Contraction, spec: HaloSpec) -> None:
    lowering = Lowering(contraction, "im2col")
    layer, stager = Layer.of(lowering), _HaloStager(builder, lowering, spec)
    tiling = HaloTiling.of(lowering, layer, spec, builder.gpu)
    tiles, steps = tiling.tiles, layer.steps(spec.tile_k)
    (batch, *extents, channels), source = contraction.results[0].shape, contraction.source
    parts, _, factors = contraction.feed or ((source,), None, ())
    first, *rest = map(stager.halo, parts)
    weights, filters = stager.weights()
    halo = HaloArguments(
        view=HaloView.of(spec.halo, [walk.outputs for walk in lowering.walks], extents[::-1]),
        run=tiles.waves if spec.slides else None,
        filters=filters,
        appended=rest[0] if rest else None,
        cat_at=layer.cat_at or None,
        factors=tuple(map(stager.factor, factors)),
        bounds=source.shape[:0:-1] if spec.prologue is not None else (),
    )
    reductions = contraction.reductions
    partials = reductions and reductions.partials(builder, tiles.rows * spec.tile_m, SLAB, layer.phases)
    arguments = GemmArguments(
        a=first,
        b=weights,
        im2col=Im2colView.of(lowering.walks, batch, round_up(layer.channels, spec.tile_k)),
        phases=Phases.of(lowering.axes) if spec.phased else None,
        gathered=None,
        order=TileOrder.of(tiles.rows, tiles.columns, tiles.columns, layer.phases),
        steps=steps,
        split_steps=steps,
        rows=batch * prod(extents),
        first_gate=channels if spec.gated else None,
        results=tuple(map(stager.result, spec.results, contraction.results)),
        operands=tuple(
            stager.operand(region, each.access) for region, each in zip(contraction.operands, spec.operands)
        ),
        scalars=tuple(map(Scalar, range(spec.scalars))),
        channels=channels if spec.reduces else None,
        statistics=partials,
        halo=halo,
    )
    macs = tiling.stages * spec.stage_macs
    occupied = macs * tiles.waves * max(builder.gpu.sm_count, tiles.clusters) // tiles.total
    pixels, weight_bytes = tiling.stages * spec.halo_bytes, tiling.weight_bytes(spec)
    loaded = pixels + (contraction.filters.nbytes if spec.bundle else weight_bytes)
    traffic = Traffic(loaded, pixels + weight_bytes + tiling.stages * spec.stage_reads) + Traffic.of(factors)
    traffic += epilogue_traffic(spec, arguments, contraction, stager.stored, tiles.columns)
    if spec.prologue is not None:  # at most: it skips the padding
        traffic += Traffic(shared_bytes=2 * pixels)
    builder.launch(spec, tiles.clusters, arguments, "multiply", traffic, macs, occupied)
    if reductions and partials:
        reductions.merge(builder, partials)
    for staged, result in stager.copies:
        copy(builder, staged, result, "copy out the result")


def _reversed(region: Region) -> Region:
    """(batch, *extents, channel) as (C, W, H, D, N)."""
    return region.permute(range(len(region.shape))[::-1])


class _HaloStager(Stager):
    """A bundle's columns lie side by side in the result, so the epilogue sees no groups."""

    spec: HaloSpec

    def __init__(self, builder: PlanBuilder, lowering: Lowering, spec: HaloSpec) -> None:
        super().__init__(builder, lowering, spec)
        self.contraction = replace(self.contraction, groups=1)
        self.stored: list[Region] = []
        self.copies: list[tuple[Region, Region]] = []

    def halo(self, region: Region) -> MapArgument:
        image = self._arranged(region, _reversed, "an input")
        description = tiled_map(image.dtype, image.shape, image.strides, self.spec.halo_box, spread=self.spec.halo.box)
        return MapArgument(description, image.pointer)

    def weights(self) -> tuple[Memory, BundleFilters | None]:
        spec, groups = self.spec, self.lowering.contraction.groups
        if spec.bundle is None:
            return self._filters(spec.b_stage.box), None
        region = self.contraction.filters
        group, outer, *taps, inner = region.unflatten(0, (groups, region.shape[0] // groups)).strides
        if spec.backward:  # the halo's first tap is the filter's last
            last = sum(stride * (count - 1) for stride, count in zip(taps, region.shape[1:]))
            region, taps, inner, outer = region._replace(offset=region.offset + last), [-t for t in taps], outer, inner
        across, down, deep = (*taps[::-1], 0, 0)[:3]
        return region.pointer, BundleFilters(groups, tuple(map(Wide, (inner, outer, group, down, across, deep))))

    def factor(self, region: Region) -> Factor:
        region = region if has_aligned_rows(region) else self._copied(region, "an operand")
        return Factor(region.pointer, Wide(region.strides[0] * (region.shape[0] > 1)))

    def operand(self, region: Region, access: str) -> OperandArguments:
        if access != "tile":
            return super().operand(region, access)
        image = self._arranged(region.expand(self.contraction.results[0].shape), _reversed, "an operand")
        return OperandArguments(tiled_argument(image, self.spec.chunk_box), None, None)

    def result(self, result: Result, region: Region) -> ResultArguments:
        by_tma, channels = self.spec.stores_by_tma(result), vector_channels(region)

        def arranged(target: Region) -> Region | None:
            return addressable(_reversed(target) if by_tma else as_rows(by_group(target, 1)))

        target = arranged(region) if channels == region.shape[-1] else None
        if target is None:
            staged = self.builder.workspace((*region.shape[:-1], channels), region.dtype)
            self.copies.append((staged.narrow(-1, 0, region.shape[-1]), region))
            target = arranged(staged)
        assert target is not None
        self.stored.append(target)
        if by_tma:
            return ResultArguments(tiled_argument(target, self.spec.chunk_box), None)
        return ResultArguments(target.pointer, ResultPlacement(Wide(target.strides[1]), Wide(), Wide(), channels))
