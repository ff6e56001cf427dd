"""Says which of a product's axes each axis of a tensor is, or is part of.

A convolution's result (N, C, H, W), viewed as (N, 4, C / 4, H * W), has these axes:

    (Part(0, 1, N),), (Part(1, C / 4, 4),), (Part(1, 1, C / 4),), (Part(2, 1, H), Part(3, 1, W))

So a label is a layout with basis strides. Two axes of one extent are the same axis only if their labels say so.
"""

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import NamedTuple

import sympy  # type: ignore[import-untyped]
from torch.fx import Node

from ....problems.tensor_type import with_rank
from .nodes import Extent, Shape, extents, first_input, same_size, shape_of
from .views import is_reshape, permutation_of


class Part(NamedTuple):
    """`extent` positions along one of the product's axes, `stride` apart."""

    axis: int
    stride: Extent
    extent: Extent


# For each of a tensor's own axes, its parts, outermost first. An axis along which the tensor does not vary has none.
Axes = tuple[tuple[Part, ...], ...]


def own_axes(shape: Shape) -> Axes:
    """The axis labels of the product itself: each axis is one whole part."""
    return tuple(() if extent == 1 else (Part(axis, 1, _times(extent, 1)),) for axis, extent in enumerate(shape))


def parts_in(axes: Axes) -> list[Part]:
    return [part for parts in axes for part in parts]


def shape_from(axes: Axes) -> Shape:
    return tuple(_times(*(part.extent for part in parts)) for parts in axes)


def describes(axes: Axes, shape: Shape) -> bool:
    """Whether the parts account for every element of a tensor of this shape."""
    return len(axes) == len(shape) and all(
        same_size([part.extent for part in parts], [extent]) for parts, extent in zip(axes, shape)
    )


def through_view(axes: Axes, view: Node) -> Axes | None:
    """The axes of a reshape or a permutation, from those of its input. None if it cuts across the product's axes."""
    if is_reshape(view):
        return axes if shape_of(view) == shape_of(first_input(view)) else _reshaped(axes, shape_of(view))
    return tuple(axes[axis] for axis in permutation_of(view))


def broadcast_against(axes: Axes, shape: Shape) -> Axes:
    """The axes of a tensor of this shape, where it is combined elementwise with one that has `axes`."""
    return tuple(() if extent == 1 else parts for extent, parts in zip(with_rank(shape, len(axes)), axes))


def agree(source: Axes, result: Axes) -> bool:
    """Whether broadcasting lines up every axis along which `source` varies with the same axis of `result`."""
    return len(source) <= len(result) and all(own in ((), other) for own, other in zip(source[::-1], result[::-1]))


def without(axes: Axes, reduced: set[int], keepdim: bool) -> Axes:
    """The axes of a reduction's result."""
    return tuple(() if axis in reduced else parts for axis, parts in enumerate(axes) if keepdim or axis not in reduced)


def run_along(axes: Axes, chosen: set[int], product_axis: int) -> Extent | None:
    """The length of the contiguous run that the chosen axes cover along `product_axis`, or None if they form none."""
    parts = _merged(in_product_order([part for axis in chosen for part in axes[axis]]) or ())
    return parts[0].extent if len(parts) == 1 and parts[0].axis == product_axis else None


def shape_on_product(axes: Axes, product: Shape) -> Shape | None:
    """The shape in which a tensor broadcasts against the product. None if it covers only part of some axis."""
    ordered = in_product_order(parts_in(axes))
    if ordered is None:
        return None
    whole = own_axes(product)
    found = [_merged(part for part in ordered if part.axis == axis) for axis in range(len(product))]
    if any(parts not in ((), wanted) for parts, wanted in zip(found, whole)):
        return None
    return tuple(extent if parts else 1 for parts, extent in zip(found, product))


def in_product_order(parts: list[Part]) -> list[Part] | None:
    """The parts in the product's row-major order. None if they overlap, or leave a gap inside an axis."""
    by_stride, ordered = {(part.axis, part.stride): part for part in parts}, []
    for axis in sorted({part.axis for part in parts}, reverse=True):
        stride = 1
        while part := by_stride.pop((axis, stride), None):
            ordered.append(part)
            stride = _times(stride, part.extent)
    return ordered[::-1] if len(ordered) == len(parts) else None


def _reshaped(axes: Axes, shape: Shape) -> Axes | None:
    """Deals the parts out to the new axes in row-major order, and splits one where an axis ends inside it."""
    waiting, result = list(_merged(parts_in(axes))), []
    for extent in shape:
        taken, missing = [], extent
        while missing != 1:
            if not waiting:
                return None
            part = waiting.pop(0)
            if rest := quotient(missing, part.extent):
                taken.append(part)
                missing = rest
            elif rest := quotient(part.extent, missing):
                taken.append(Part(part.axis, _times(part.stride, rest), _times(missing, 1)))
                waiting.insert(0, part._replace(extent=rest))
                missing = 1
            else:
                return None
        result.append(tuple(taken))
    return None if waiting else tuple(result)


def _merged(parts: Iterable[Part]) -> tuple[Part, ...]:
    """Joins neighbouring parts that form one run of an axis, so that equal labels compare as equal."""
    merged: list[Part] = []
    for part in parts:
        if merged and merged[-1].axis == part.axis and merged[-1].stride == _times(part.stride, part.extent):
            part = part._replace(extent=_times(merged.pop().extent, part.extent))
        merged.append(part)
    return tuple(merged)


def _times(*factors: Extent) -> Extent:
    """Multiplies extents. Symbolic ones are expanded, so that equal products compare as equal."""
    product = prod(factors)
    return product if isinstance(product, int) else extents([product.expand()])[0]


@lru_cache(maxsize=4096)
def quotient(whole: Extent, divisor: Extent) -> Extent | None:
    """None unless the division is exact for all values of the dynamic sizes."""
    if isinstance(whole, int) and isinstance(divisor, int):
        return whole // divisor if divisor and whole % divisor == 0 else None
    result, denominator = sympy.cancel(sympy.sympify(whole) / divisor).as_numer_denom()
    return _times(result) if denominator == 1 else None
