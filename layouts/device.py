"""The device halves of the views: CuTe layouts built inside a kernel from the views' launch arguments."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32, Uint64
from cutlass.cutlass_dsl import cutlass_arith

from .arithmetic import Index, choose, multiply_shift, within
from .bias import BiasView
from .im2col import ImageBounds
from .linear import LinearView
from .strips import Ruler

# CuTe reads an extent only to split a flat index, which the views have already done without dividing.
_UNBOUNDED = 2**31 - 1


@multiply_shift.register(Int32)
def _multiply_shift(multiplier: Index, value: Index, shift: Index) -> Index:
    return Int32((Uint64(Uint32(multiplier)) * Uint64(Uint32(value))) >> Uint64(Uint32(shift)))


@choose.register(Boolean)
def _choose(condition: Index, if_true: Index, if_false: Index) -> Index:
    return Int32(cutlass.select_(condition, Int32(if_true), Int32(if_false)))


@within.register(Int32)
def _within(position: Index, extent: Index) -> Index:
    return Uint32(position) < Uint32(extent)  # one comparison: a negative position is a huge one


def plain(value: Index) -> Int32:
    """A layout's result as an ordinary integer. CuTe's own compares as signed even after a cast to Uint32."""
    return Int32(cutlass_arith.ArithValue(Int32(value).ir_value(), signed=True))


def linear_layout(view: LinearView) -> cute.Layout:
    """Takes `view.coordinate(index)` to a 64-bit offset in elements."""
    return cute.make_layout((*(extent.divisor for extent in view.extents), Int32(_UNBOUNDED)), stride=view.strides)


def linear_offset(view: LinearView, index: Index) -> Index:
    return linear_layout(view)(view.coordinate(index))


def bias_offset(view: BiasView, row: Index, channel: Index, group: Index) -> Index:
    layout = cute.make_layout((Int32(_UNBOUNDED),) * 3, stride=view.strides)
    return layout(view.coordinate(row, channel, group))


def image_layout(bounds: ImageBounds) -> cute.Layout:
    """Takes what `bounds.locate` gives to a 64-bit offset in elements."""
    channel = 1 if bounds.channel_stride is None else bounds.channel_stride
    return cute.make_layout(bounds.extents, stride=(channel, *bounds.strides))


def strip_start(ruler: Ruler, phase: Index, strip: Index) -> Index:
    """The position of a strip's first pixel along its line."""
    layout = cute.make_layout((Int32(_UNBOUNDED),) * 2, stride=(ruler.per_phase, ruler.per_strip))
    return ruler.origin + plain(layout((phase, strip)))


def tiled_box(origin: tuple[Index, ...], rows: int, columns: int) -> cute.Tensor:
    """The tensor-map coordinates of a (rows, columns) box whose columns run along dimension 0."""
    return cute.make_tensor(origin, cute.make_layout((rows, columns), stride=(cute.E(1), cute.E(0))))


def im2col_box(coordinate: tuple[Index, ...], pixels: int, channels: int) -> cute.Tensor:
    """The same for `Im2colView.coordinate`. Only the first pixel is named: TMA itself wraps rows and images."""
    return cute.make_tensor(coordinate, cute.make_layout((pixels, channels), stride=(cute.E([1, 0]), cute.E(0))))
