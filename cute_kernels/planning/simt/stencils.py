"""How a depthwise kernel covers one axis: as the line that its tiles lie along, or as a walk."""

from math import gcd
from typing import NamedTuple

from ...layouts.arithmetic import Wide, ceil_div
from ...layouts.fast_divmod import FastDivmod
from ...layouts.im2col import Axis
from ...specs.depthwise import Ruler, Stencil, Walk

POINT = Axis(1, 1, 1, 1, 1, 0)  # the line of a problem whose own axes are all walked
_LONGEST_TILE = 8


class Tiling(NamedTuple):
    stencil: Stencil
    phases: int
    tiles: int  # of each phase
    image: Ruler
    features: Ruler


def gathering(axis: Axis, element_bytes: int) -> Tiling:
    """Tiles of features. Outputs `phases` apart have windows on one lattice, whatever the dilation."""
    common = gcd(axis.stride, axis.dilation)
    stride, phases = axis.stride // common, axis.dilation // common
    tile = 1 if axis is POINT else _tile(axis.taps, stride, element_bytes)
    span = phases * tile
    image = Ruler(-axis.padding, axis.stride, span * axis.stride, axis.dilation, axis.extent)
    features = Ruler(0, 1, span, phases, axis.outputs)
    stencil = Stencil(axis.taps, stride, tile)
    return Tiling(stencil, min(phases, axis.outputs), ceil_div(axis.outputs, span), image, features)


def _tile(taps: int, stride: int, element_bytes: int) -> int:
    if (taps, stride, element_bytes) == (7, 1, 2):
        return 7  # networks with filters of 7 have images whose sides are multiples of 7
    return max(_LONGEST_TILE // (stride * element_bytes // 2), 1)  # a tile's whole window sits in registers


def can_scatter(axis: Axis) -> bool:
    """Whether `scattering` reaches every pixel of the image, with a tile that fits in registers."""
    return gcd(axis.stride, axis.dilation) == 1 and axis.stride <= _LONGEST_TILE


def scattering(axis: Axis) -> Tiling:
    """Tiles of the image. Each starts at a pixel under tap 0 of some output, so all have one pattern of taps."""
    extent, outputs, taps, stride, dilation, padding = axis
    steps = _LONGEST_TILE // stride
    span = dilation * steps
    first = (padding + dilation - 1) // stride - (dilation - 1)  # so that no phase starts after its first pixel
    image = Ruler(first * stride - padding, stride, span * stride, dilation, extent)
    tiles = ceil_div(extent - image.origin, image.per_tile)
    stencil = Stencil(taps, stride, steps * stride, transposed=True)
    return Tiling(stencil, dilation, tiles, image, Ruler(first, 1, span, dilation, outputs))


def mirrored(axis: Axis) -> Axis:
    """With a stride of 1, the image is a convolution of the features with the filter reversed."""
    padding = (axis.taps - 1) * axis.dilation - axis.padding
    return axis if axis is POINT else axis._replace(extent=axis.outputs, outputs=axis.extent, padding=padding)


def walk_of_image(axis: Axis, pitch: int, filter_pitch: int) -> Walk:
    spacing = FastDivmod.of(1)
    return Walk(
        axis.taps, axis.stride, axis.dilation, axis.padding, spacing, axis.extent, Wide(pitch), Wide(filter_pitch)
    )


def walk_of_features(axis: Axis, pitch: int, filter_pitch: int) -> Walk:
    spacing = FastDivmod.of(axis.stride)
    return Walk(axis.taps, 1, -axis.dilation, -axis.padding, spacing, axis.outputs, Wide(pitch), Wide(filter_pitch))
