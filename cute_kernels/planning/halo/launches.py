"""The launches of the halo route: staging, the kernel itself, then the copy of any result that it could not reach."""

from math import prod

from ...layouts.arithmetic import Wide, round_up
from ...layouts.halo import HaloView, UpsampledView
from ...layouts.im2col import Im2colView
from ...layouts.tensor_map import Box, tiled_map
from ...layouts.tile_order import TileOrder
from ...specs.gemm import GemmSpec
from ...specs.gemm_arguments import BundleFilters, Factor, HaloArguments, Memory, UpsampledPart
from ..contraction import Contraction, Feed, Pass
from ..gemm import staging
from ..gemm.launches import RowsPlan, SourcePlan, launch_gemm
from ..gemm.lowering import Lowering
from ..gemm.staging import Copies, as_image, as_rows, by_group, vector_channels, writable, writable_planes
from ..plans import MapArgument, PlanBuilder, Traffic
from ..region import Region
from ..simt.copies import copy
from ..simt.traversal import has_aligned_rows
from .kernels import Convolution
from .tiling import HaloTiling


def plan_halo(builder: PlanBuilder, contraction: Contraction, spec: GemmSpec) -> None:
    """Adds the halo route's launches. A bundle's groups lie side by side, so the epilogue sees them as one."""
    lowering, copies = Lowering(contraction, "im2col"), Copies()
    conv = Convolution.of(lowering)
    tiling = HaloTiling.of(lowering, conv, spec, builder.gpu)
    source = _source(builder, lowering, conv, tiling)
    results = [
        writable_planes(builder, by_group(region, 1), copies)
        if spec.planar
        else writable(builder, by_group(region, 1), as_image if by_tma else as_rows, vector_channels(region), copies)
        for region, by_tma in zip(contraction.results, map(spec.stores_by_tma, spec.results))
    ]
    pixels = prod(contraction.output.shape[:-1])
    launch_gemm(builder, lowering, spec, source, RowsPlan(results, as_image, 1, pixels, tiling.pixels))
    for staged, result in copies:
        copy(builder, staged, result, "copy out the result")


def _source(builder: PlanBuilder, lowering: Lowering, conv: Convolution, tiling: HaloTiling) -> SourcePlan:
    contraction, (spec, halo, tiles, stages, *_) = lowering.contraction, tiling
    batch, *extents, _ = contraction.output.shape
    feed = contraction.feed or Feed((contraction.source,), None, (), ())
    by_tma = (part for position, part in enumerate(feed.parts) if position != feed.upsampled)
    first, *rest = (image_map(builder, part, spec.a_box, halo.box) for part in by_tma)
    b, filters = (
        _bundled(contraction) if halo.bundle else (staging.weights(builder, lowering, spec, spec.b_stage.box), None)
    )
    arguments = HaloArguments(
        view=HaloView.of(halo, [walk.outputs for walk in lowering.walks], extents[::-1]),
        run=tiles.waves if halo.slides else None,
        filters=filters,
        appended=rest[0] if rest else None,
        cat_at=conv.cat_at if rest else None,
        factors=tuple(_factor(builder, region) for region in feed.operands),
        bounds=contraction.source.shape[::-1] if halo.prologue is not None else (),
        upsampled=_upsampled(builder, feed),
    )
    view = Im2colView.of(lowering.walks, batch, round_up(conv.channels, spec.tile_k))
    order, steps = TileOrder.of(tiles.rows, tiles.columns, tiles.columns, conv.phases), conv.steps(spec.tile_k)
    traffic = _traffic(contraction, feed, tiling)
    return SourcePlan(first, b, view, order, steps, steps, tiles, stages * tiling.stage_macs, traffic, halo=arguments)


def _traffic(contraction: Contraction, feed: Feed, tiling: HaloTiling) -> Traffic:
    spec, halo, _, stages, *_ = tiling
    weights = contraction.filters.nbytes if halo.bundle else tiling.weight_bytes // spec.cluster
    by_threads = [*feed.operands, *(part for position, part in enumerate(feed.parts) if position == feed.upsampled)]
    pixels = stages * tiling.stage_bytes
    rewritten = 2 * pixels * (feed.prologue is not None)  # at most, since the prologue skips the padding
    shared = pixels + tiling.weight_bytes + stages * tiling.stage_reads + rewritten
    return Traffic((stages - tiling.upsampled) * tiling.stage_bytes + weights, shared) + Traffic.of(by_threads)


def image_map(builder: PlanBuilder, region: Region, box: Box, pixels: tuple[int, ...]) -> MapArgument:
    """A tensor map over an image, whose box spans `pixels` along the spatial axes."""
    image = staging.arranged(builder, by_group(region, 1), as_image, "an input")
    description = tiled_map(image.dtype, image.shape, image.strides, box, spread=pixels)
    return MapArgument(description, image.pointer)


def _bundled(contraction: Contraction) -> tuple[Memory, BundleFilters]:
    """The weights of narrow groups, which the kernel gathers from where they lie."""
    region, groups = contraction.filters, contraction.groups
    group, outer, *taps, inner = region.unflatten(0, (groups, region.shape[0] // groups)).strides
    if contraction.computes is Pass.DGRAD:  # the halo's first tap is the filter's last
        last = sum(stride * (count - 1) for stride, count in zip(taps, region.shape[1:]))
        region, taps, inner, outer = region._replace(offset=region.offset + last), [-t for t in taps], outer, inner
    across, down, deep = (*taps[::-1], 0, 0)[:3]
    return region.pointer, BundleFilters(groups, tuple(map(Wide, (inner, outer, group, down, across, deep))))


def _factor(builder: PlanBuilder, region: Region) -> Factor:
    region = _in_vectors(builder, region, "an operand")
    return Factor(region.pointer, Wide(region.strides[0] * (region.shape[0] > 1)))


def _upsampled(builder: PlanBuilder, feed: Feed) -> UpsampledPart | None:
    if feed.upsampled is None:
        return None
    small = _in_vectors(builder, feed.parts[feed.upsampled], "an input")
    strides = tuple(map(Wide, small.strides[-2::-1]))
    return UpsampledPart(small.pointer, UpsampledView(feed.firsts[feed.upsampled], small.shape[-1], strides))


def _in_vectors(builder: PlanBuilder, region: Region, name: str) -> Region:
    """The region, or a copy of it if threads cannot load its channels 16 bytes at a time."""
    return region if has_aligned_rows(region) else staging.copied(builder, region, name)
