"""How a depthwise kernel covers one axis: as the line that its strips lie along, or as an outer axis."""

from math import gcd
from typing import NamedTuple

from ...layouts.arithmetic import Wide, ceil_div
from ...layouts.fast_divmod import FastDivmod
from ...layouts.im2col import Axis, Walk
from ...layouts.strips import Ruler
from ...specs.depthwise import OuterAxis, Stencil

POINT = Axis(1, 1, 1, 1, 1, 0)  # the line of a problem whose own axes are all outer
_LONGEST_STRIP = 8


class Cover(NamedTuple):
    stencil: Stencil
    phases: int
    strips: int  # of each phase
    image: Ruler
    features: Ruler


def gathering(axis: Axis, element_bytes: int) -> Cover:
    """Strips of features. Outputs `phases` apart have windows on one lattice, whatever the dilation."""
    common = gcd(axis.stride, axis.dilation)
    stride, phases = axis.stride // common, axis.dilation // common
    strip = 1 if axis is POINT else _strip(axis.taps, stride, element_bytes)
    span = phases * strip
    features = Ruler(0, 1, span, phases, axis.outputs)
    image = features.under(Walk.forward(axis), axis.dilation)
    stencil = Stencil(axis.taps, stride, strip)
    return Cover(stencil, min(phases, axis.outputs), ceil_div(axis.outputs, span), image, features)


def _strip(taps: int, stride: int, element_bytes: int) -> int:
    if (taps, stride, element_bytes) == (7, 1, 2):
        return 7  # networks with filters of 7 have images whose sides are multiples of 7
    return max(_LONGEST_STRIP // (stride * element_bytes // 2), 1)  # a strip's whole window sits in registers


def can_scatter(axis: Axis) -> bool:
    """Whether `scattering` reaches every pixel of the image, with a strip that fits in registers."""
    return gcd(axis.stride, axis.dilation) == 1 and axis.stride <= _LONGEST_STRIP


def scattering(axis: Axis) -> Cover:
    """Strips of the image. Each starts at a pixel under tap 0 of some output, so all have one pattern of taps."""
    extent, outputs, taps, stride, dilation, padding = axis
    steps = _LONGEST_STRIP // stride
    span = dilation * steps
    first = (padding + dilation - 1) // stride - (dilation - 1)  # so that no phase starts after its first pixel
    features = Ruler(first, 1, span, dilation, outputs)
    image = features.under(Walk.forward(axis), dilation)
    strips = ceil_div(extent - image.origin, image.per_strip)
    stencil = Stencil(taps, stride, steps * stride, transposed=True)
    return Cover(stencil, dilation, strips, image, features)


def mirrored(axis: Axis) -> Axis:
    """With a stride of 1, the image is a convolution of the features with the filter reversed."""
    padding = -Walk.backward(axis).lower
    return axis if axis is POINT else axis._replace(extent=axis.outputs, outputs=axis.extent, padding=padding)


def over_image(axis: Axis, pitch: int, filter_pitch: int) -> OuterAxis:
    return OuterAxis(Walk.forward(axis).view(), FastDivmod.of(1), axis.extent, Wide(pitch), Wide(filter_pitch))


def over_features(axis: Axis, pitch: int, filter_pitch: int) -> OuterAxis:
    """Dgrad's walk at a stride of 1, over features that lie `stride` apart."""
    view = Walk.backward(axis).view()
    return OuterAxis(view, FastDivmod.of(axis.stride), axis.outputs, Wide(pitch), Wide(filter_pitch))
