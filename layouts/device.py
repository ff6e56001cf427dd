"""The device halves of the views: CuTe layouts built inside a kernel from the views' launch arguments."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32, Uint64

from .arithmetic import Index, choose, multiply_shift
from .linear import LinearView


@multiply_shift.register(Int32)
def _multiply_shift(multiplier: Index, value: Index, shift: Index) -> Index:
    return Int32((Uint64(Uint32(multiplier)) * Uint64(Uint32(value))) >> Uint64(Uint32(shift)))


@choose.register(Boolean)
def _choose(condition: Index, if_true: Index, if_false: Index) -> Index:
    return Int32(cutlass.select_(condition, Int32(if_true), Int32(if_false)))


def linear_layout(view: LinearView) -> cute.Layout:
    """Takes `view.coordinate(index)` to a 64-bit offset in elements."""
    # CuTe reads an extent only to split a flat index, which `coordinate` has already done without dividing.
    return cute.make_layout((*(extent.divisor for extent in view.extents), Int32(2**31 - 1)), stride=view.strides)


def linear_offset(view: LinearView, index: Index) -> Index:
    return linear_layout(view)(view.coordinate(index))
