"""A nearest upsampling by 2 and a convolution with 3 taps, as one transposed convolution on the small image.

Along a doubled axis, taps (a, b, c) read each small pixel as the stride-2 transposed taps (c, b + c, a + b, a) do.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.node import map_arg

from ...errors import UnsupportedProblem
from .builder import Builder
from .nodes import arguments, example, first_input, has_tag, is_cast, operation, require, shape_of
from .pointwise import is_copy
from .products import Product
from .regrouping import is_widening, same_size
from .views import is_reshape

aten = torch.ops.aten

_TAPS = 3


def folded(product: Product) -> Product | None:
    with suppress(UnsupportedProblem):
        return _folded(product)
    return None


def _folded(product: Product) -> Product:
    geometry, large = product.geometry, product.input
    if geometry is None or geometry.padding is None or geometry.transposed or product.halves:
        raise UnsupportedProblem("it is not a plain convolution")
    while is_widening(large) or (is_copy(large) and example(large).dtype == product.result.dtype):
        large = first_input(large)
    small, doubled = _upsampling(large)
    taps = shape_of(product.weight)[2:]
    require(set(geometry.stride) == {1} and all(isinstance(count, int) for count in taps))
    require(all((count, gap) == (_TAPS, 1) for count, gap, twice in zip(taps, geometry.dilation, doubled) if twice))
    reaches = [(count - 1) * gap for count, gap in zip(taps, geometry.dilation) for _ in range(2)]
    padding = tuple(reach - side for reach, side in zip(reaches, geometry.padding))
    require(min(padding) >= 0)
    while is_widening(small):
        small = first_input(small)
    transposed = geometry._replace(stride=tuple(1 + twice for twice in doubled), padding=padding, transposed=True)
    return replace(product, input=small, geometry=transposed, doubled=doubled)


def _upsampling(node: Node) -> tuple[Node, tuple[bool, ...]]:
    """The small image, and which of its axes are doubled."""
    name = operation(node)
    require(name in ("_unsafe_index", "index") or ("upsample_nearest" in name and "backward" not in name))
    small = first_input(node)
    before, after = shape_of(small), shape_of(node)
    require(len(before) == len(after) and before[:2] == after[:2] and example(small).is_floating_point())
    doubled = tuple(new != old for old, new in zip(before[2:], after[2:]))
    require(any(doubled))
    require(all(same_size([old, 1 + twice], (new,)) for old, new, twice in zip(before[2:], after[2:], doubled)))
    if "index" in name:
        indices: Any = node.args[1]
        require([index is None for index in indices] == [True, True, *(False for _ in doubled)])
        with unset_fake_temporarily():
            for axis, (index, twice) in enumerate(zip(indices[2:], doubled), 2):
                own = shape_of(index)
                require((1,) * (len(after) - axis - len(own)) + own == (after[axis], *(1,) * (len(after) - axis - 1)))
                positions = _computed(index).flatten()
                require(torch.equal(positions, torch.arange(len(positions), device="cpu") // (1 + twice)))
    else:
        given = arguments(node)
        scales = given.get("scale_factors") or [each for key, each in given.items() if key.startswith("scales")]
        require(all(scale in (None, 1 + twice) for scale, twice in zip(scales, doubled)))
    return small, doubled


def _computed(node: Node) -> Any:
    """The value, on the host, of indices that depend on nothing but sizes."""
    value = example(node)
    if isinstance(value, torch.SymInt | torch.SymFloat):
        require(value.node.hint is not None)
        return value.node.hint
    source = operation(node) in ("iota", "arange", "scalar_tensor", "full")
    require(source or is_cast(node) or is_reshape(node) or has_tag(node, torch.Tag.pointwise))
    args, kwargs = map_arg((node.args, node.kwargs), _computed)
    return node.target(*args, **{**kwargs, **({"device": torch.device("cpu")} if "device" in kwargs else {})})  # type: ignore[operator]


def folded_weight(builder: Builder, product: Product) -> Node:
    """Summed in float32, from the master weight if autocast has one, and rounded once."""
    assert product.geometry is not None
    weight, groups, rank = product.weight, product.geometry.groups, len(product.doubled)
    weight = builder.cast(first_input(weight) if is_cast(weight) else weight, torch.float32)
    weight = builder.call(aten.flip.default, weight, [*range(2, rank + 2)])
    sides = [int(twice) for twice in reversed(product.doubled) for _ in range(2)]
    weight = builder.call(aten.constant_pad_nd.default, weight, sides)
    for axis in (axis for axis, twice in enumerate(product.doubled, 2) if twice):
        neighbours = (builder.call(aten.slice.Tensor, weight, axis, start, start + _TAPS + 1) for start in (0, 1))
        weight = builder.call(aten.add.Tensor, *neighbours)
    outputs, inputs, *taps = shape_of(weight)
    weight = builder.reshape(builder.cast(weight, product.result.dtype), (groups, outputs // groups, inputs, *taps))
    return builder.reshape(builder.permute(weight, [0, 2, 1, *range(3, rank + 3)]), product.weight_shape)
