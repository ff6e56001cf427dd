"""Brings a GEMM's inputs into a form that its loaders can address. A tensor that already has it is not copied."""

from collections.abc import Callable
from typing import NamedTuple

from ...layouts.arithmetic import round_up
from ...layouts.bias import BiasView
from ...layouts.im2col import Im2colView, ImageBounds, im2col_map
from ...layouts.linear import VECTOR_BYTES, LinearView, coalesce, widest_vector
from ...layouts.tensor_map import Box, is_addressable, tiled_map
from ...specs.gemm import GemmSpec
from ...specs.gemm_arguments import ROW_MODES, Memory, OperandArguments
from ..contraction import Pass
from ..plans import MapArgument, PlanBuilder
from ..region import Region
from ..simt.copies import copy
from .lowering import Lowering

# From a tensor to the dimensions of its tensor map, innermost first; None if its strides do not allow them.
Arrangement = Callable[[Region], Region | None]


def by_group(region: Region, groups: int) -> Region:
    """(..., channels) as (..., group, channel), where a broadcast channel stays broadcast."""
    channels = region.shape[-1]
    return region.unflatten(-1, (groups, channels // groups) if channels > 1 else (1, 1))


def as_rows(region: Region) -> Region | None:
    """(..., group, channel) as (channel, row, group)."""
    flat = region.flatten(0, len(region.shape) - 2)
    return flat and flat.permute((2, 0, 1))


def _as_filters(region: Region) -> Region | None:
    """(group, outer, *taps, inner) as (inner, outer, tap, group)."""
    flat = region.flatten(2, len(region.shape) - 1)
    return flat and flat.permute((3, 1, 2, 0))


def _as_image(region: Region) -> Region | None:
    """(batch, *extents, group, channel) as (C, W, H, D, N)."""
    flat = region.flatten(len(region.shape) - 2, len(region.shape))
    return flat and flat.permute(range(len(flat.shape))[::-1])


def addressable(region: Region | None) -> Region | None:
    return region if region and is_addressable(region.dtype, region.shape, region.strides, region.alignment) else None


def vector_channels(region: Region) -> int:
    """The last extent, padded to whole 16-byte vectors."""
    return round_up(region.shape[-1], VECTOR_BYTES // region.element_bytes)


def tiled_argument(region: Region, box: Box, driver_type: str | None = None) -> MapArgument:
    return MapArgument(tiled_map(region.dtype, region.shape, region.strides, box, driver_type), region.pointer)


class Inputs(NamedTuple):
    a: Memory
    b: Memory
    im2col: Im2colView | None
    gathered: ImageBounds | None


class Stager:
    def __init__(self, builder: PlanBuilder, lowering: Lowering, spec: GemmSpec) -> None:
        self.builder, self.lowering, self.spec = builder, lowering, spec
        self.contraction = lowering.contraction
        self.driver_type = "tfloat32" if spec.tf32 else None

    def inputs(self) -> Inputs:
        contraction, lowering, spec = self.contraction, self.lowering, self.spec
        a_box, b_box = spec.a_stage.box, spec.b_stage.box
        if lowering.computes is Pass.WGRAD:
            b, view, bounds = self._viewed(contraction.image, b_box)
            return Inputs(self._matrix(contraction.features, a_box), b, view, bounds)
        source = contraction.features if lowering.computes is Pass.DGRAD else contraction.image
        if spec.swapped:
            return Inputs(self._filters(a_box), self._matrix(source, b_box), None, None)
        a, view, bounds = self._viewed(source, a_box)
        return Inputs(a, self._filters(b_box), view, bounds)

    def operand(self, region: Region, access: str) -> OperandArguments:
        region = by_group(region, self.contraction.groups)
        lead, channels = self.contraction.results[0].shape[:-1], region.shape[-1]
        whole = (*lead, *region.shape[-2:])
        if access == "tile":
            rows = self._arranged(region if region.shape == whole else region.expand(whole), as_rows, "an operand")
            return OperandArguments(tiled_argument(rows, self.spec.chunk_stage.box), None, None)
        if len(coalesce(lead, region.expand(whole).strides[:-2])) > ROW_MODES:
            region = self._copied(region.expand(whole), "an operand")
        elif access != "pixel" and not _holds_pairs(region):
            region = self._copied(region, "an operand")
        strides = region.expand((*lead, *region.shape[-2:])).strides
        return OperandArguments(
            region.pointer,
            None if access == "channel" else LinearView.of(lead, strides[:-2], ROW_MODES),
            None if access == "pixel" else BiasView.of(channels, 1 if self.spec.swapped else 2, strides[-2]),
        )

    def _matrix(self, region: Region, box: Box) -> MapArgument:
        rows = self._arranged(by_group(region, self.contraction.groups), as_rows, "an input")
        return tiled_argument(rows, box, self.driver_type)

    def _filters(self, box: Box) -> MapArgument:
        region = self.contraction.filters.unflatten(0, (self.contraction.groups, self.contraction.group_features))
        if self.lowering.computes is Pass.DGRAD and not self.spec.b.run:
            region = region.permute((0, -1, *range(2, len(region.shape) - 1), 1))
        region = self._arranged(region, _as_filters, "the weight")
        return tiled_argument(region.permute((0, 1, 3)) if self.lowering.is_plain else region, box, self.driver_type)

    def _viewed(self, region: Region, box: Box) -> tuple[Memory, Im2colView | None, ImageBounds | None]:
        lowering, groups = self.lowering, self.contraction.groups
        if lowering.is_plain:
            return self._matrix(region, box), None, None
        region, padded = by_group(region, groups), round_up(lowering.viewed_channels, box.columns)
        if groups > 1 and padded != region.shape[-1]:
            # Past a group's channels lie the next group's, and a zero weight would not cancel their NaN.
            region = self._copied(region, "an input", padded)
        elif self.spec.gathers and vector_channels(region) != region.shape[-1]:
            region = self._copied(region, "an input")
        image = self._arranged(region, _as_image, "an input")
        view = Im2colView.of(lowering.walks, image.shape[-1], padded, groups)
        if self.spec.gathers:
            return image.pointer, view, ImageBounds.of(image.shape, image.strides)
        description = im2col_map(image.dtype, image.shape, image.strides, lowering.walks, box, self.driver_type)
        return MapArgument(description, image.pointer), view, None

    def _arranged(self, region: Region, arrange: Arrangement, name: str) -> Region:
        arranged = addressable(arrange(region)) or arrange(self._copied(region, name))
        assert arranged is not None  # a workspace is dense
        return arranged

    def _copied(self, region: Region, name: str, channels: int | None = None) -> Region:
        staged = self.builder.workspace((*region.shape[:-1], channels or vector_channels(region)), region.dtype)
        copy(self.builder, region, staged, f"stage {name}")
        return staged


def _holds_pairs(region: Region) -> bool:
    """Whether the epilogue can read two neighbouring channels at once."""
    width = widest_vector(region.shape, region.strides, region.element_bytes, region.alignment)
    return width >= 2 and region.shape[-1] % 2 == 0
