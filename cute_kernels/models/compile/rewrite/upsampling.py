"""The weights of a convolution into which upsampling is folded.

The folded taps are sums, and must be rounded to what the tensor cores read. Each phase rounds other sums, so an offset
in the image would come out as a checkerboard. Every phase reads the small pixel that it lies in, though. So a second,
smaller product applies to that pixel the sum of the phase's rounding errors, and the epilogue adds it.
"""

from functools import partial, reduce

import torch
from torch.fx import Node

from ..graph.builder import Builder
from ..graph.nodes import example, first_input, is_cast, shape_of
from ..match.products import Product
from .memory import arranged, channels_last_order

aten = torch.ops.aten

# The low bits of a float32 that the tensor cores do not read. They multiply float32 itself as TF32.
_UNREAD_BITS = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 13}


def folded_weight(builder: Builder, product: Product) -> Node:
    """Along each doubled axis, the taps (c, b + c, a + b, a), laid out as the op reads them."""
    sides = [int(twice) for twice in reversed(product.doubled) for _ in range(2)]
    sums = builder.call(aten.constant_pad_nd.default, _transposed_taps(builder, product), sides)
    for axis in _doubled_axes(product):
        sums = _total(builder, [builder.call(aten.slice.Tensor, sums, axis, start, start + 4) for start in (0, 1)])
    rounded = builder.cast(_rounded(builder, sums, product.result.dtype), product.result.dtype)
    return arranged(builder, rounded, channels_last_order(example(rounded).ndim))


def correction_weight(builder: Builder, product: Product, folded: Node) -> Node:
    """Along each doubled axis, two taps: what each phase's folded taps lack of the three exact ones, added up.

    One phase has the folded taps 1 and 3, and the other 2 and 0.
    """
    exact, rounded = _transposed_taps(builder, product), builder.cast(folded, torch.float32)
    for axis in _doubled_axes(product):
        exact = _total(builder, [builder.call(aten.slice.Tensor, exact, axis, tap, tap + 1) for tap in range(3)])
        outer = builder.call(aten.slice.Tensor, builder.call(aten.flip.default, rounded, [axis]), axis, 0, 4, 3)
        rounded = _total(builder, [builder.call(aten.slice.Tensor, rounded, axis, 1, 3), outer])
    return builder.cast(builder.call(aten.sub.Tensor, exact, rounded), product.result.dtype)


def _doubled_axes(product: Product) -> list[int]:
    return [axis for axis, twice in enumerate(product.doubled, 2) if twice]


def _total(builder: Builder, terms: list[Node]) -> Node:
    return reduce(partial(builder.call, aten.add.Tensor), terms)


def _transposed_taps(builder: Builder, product: Product) -> Node:
    """The weight as a transposed convolution has it: flipped, and with each group's input channels first.

    It is in float32, and from the master weight if autocast has one.
    """
    assert product.geometry is not None
    weight = first_input(product.weight) if is_cast(product.weight) else product.weight
    (outputs, inputs, *taps), groups = shape_of(weight), product.geometry.groups
    weight = builder.reshape(weight, (groups, outputs // groups, inputs, *taps))
    weight = builder.permute(weight, [0, 2, 1, *range(3, len(taps) + 3)])
    weight = builder.cast(builder.reshape(weight, (groups * inputs, outputs // groups, *taps)), torch.float32)
    return builder.call(aten.flip.default, weight, [*range(2, len(taps) + 2)])


def _rounded(builder: Builder, values: Node, dtype: torch.dtype) -> Node:
    """Float32 values, rounded to the bits that the tensor cores read of `dtype`.

    It uses bit operations, since Inductor drops a round trip of casts, and TF32 is no type of torch's.
    """
    step = 1 << _UNREAD_BITS[dtype]
    bits = builder.call(aten.view.dtype, values, torch.int32)
    kept = builder.call(aten.bitwise_and.Scalar, builder.call(aten.add.Tensor, bits, step // 2), -step)
    lost = builder.call(aten.sub.Tensor, *(builder.call(aten.view.dtype, each, torch.float32) for each in (bits, kept)))
    return builder.call(aten.sub.Tensor, values, lost)  # bits have no gradient, so this is how `values` keeps its own
