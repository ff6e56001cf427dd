"""Finds a nearest upsampling by 2 before a convolution with 3 taps, and states both as one transposed convolution.

Along a doubled axis, taps (a, b, c) read each small pixel as the stride-2 transposed taps (c, b + c, a + b, a) do.
"""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ....problems.tensor_type import with_rank
from ....torch_private import real_tensors
from ..graph.nodes import (
    arguments,
    example,
    first_input,
    has_tag,
    is_cast,
    is_copy,
    is_widening,
    operation,
    same_size,
    shape_of,
    unwidened,
)
from ..graph.views import is_reshape
from ..graph.walks import reachable
from .products import Product

_TAPS = 3


def folded(product: Product) -> Product | None:
    """The product on the small image. None unless it is a plain convolution of an upsampled one."""
    geometry = product.geometry
    if geometry is None or geometry.padding is None or geometry.transposed or product.halves:
        return None
    (small, doubled), taps = before_upsampling(product.input, product.result.dtype), shape_of(product.weight)[2:]
    if (
        not any(doubled)
        or set(geometry.stride) != {1}
        or not all(isinstance(each, int) for each in shape_of(product.weight))
    ):
        return None
    if any((count, gap) != (_TAPS, 1) for count, gap, twice in zip(taps, geometry.dilation, doubled) if twice):
        return None
    reaches = [(count - 1) * gap for count, gap in zip(taps, geometry.dilation) for _ in range(2)]
    padding = tuple(reach - side for reach, side in zip(reaches, geometry.padding))
    # The correction's padding is one less.
    if any(side < doubled[position // 2] for position, side in enumerate(padding)):
        return None
    transposed = geometry._replace(stride=tuple(1 + twice for twice in doubled), padding=padding, transposed=True)
    return replace(product, input=small, geometry=transposed, doubled=doubled)


def before_upsampling(image: Node, dtype: torch.dtype) -> tuple[Node, tuple[bool, ...]]:
    """For an image that is read as `dtype`: the small one that it repeats, if any, and which axes are doubled."""
    large = image
    while is_widening(large) or (is_copy(large) and example(large).dtype == dtype):
        large = first_input(large)
    doubled = _doubled_axes(large)
    return (unwidened(first_input(large)), doubled) if any(doubled) else (image, ())


def _doubled_axes(node: Node) -> tuple[bool, ...]:
    """For each spatial axis, whether the node repeats every pixel along it. Empty if it does anything else."""
    name = operation(node)
    if name not in ("_unsafe_index", "index") and ("upsample_nearest" not in name or "backward" in name):
        return ()
    before, after = shape_of(first_input(node)), shape_of(node)
    if len(before) != len(after) or before[:2] != after[:2] or not example(node).is_floating_point():
        return ()
    doubled = tuple(new != old for old, new in zip(before[2:], after[2:]))
    if not all(same_size([old, 1 + twice], [new]) for old, new, twice in zip(before[2:], after[2:], doubled)):
        return ()
    if "index" in name:
        return doubled if _indices_repeat(node, doubled) else ()
    given = arguments(node)
    scales = given.get("scale_factors") or [each for key, each in given.items() if key.startswith("scales")]
    return doubled if all(scale in (None, 1 + twice) for scale, twice in zip(scales, doubled)) else ()


def _indices_repeat(node: Node, doubled: tuple[bool, ...]) -> bool:
    """Whether each spatial axis has its own indices, which are 0, 0, 1, 1... if it is doubled and 0, 1... if not."""
    indices: Any = node.args[1]
    if [index is None for index in indices] != [True, True, *(False for _ in doubled)]:
        return False
    for axis, (index, twice) in enumerate(zip(indices[2:], doubled)):
        along = tuple(extent if each == axis else 1 for each, extent in enumerate(shape_of(node)[2:]))
        if with_rank(shape_of(index), len(doubled)) != along:
            return False
        with real_tensors():
            positions = _computed_on_host(index)
            if positions is None or positions.flatten().tolist() != [
                at // (1 + twice) for at in range(positions.numel())
            ]:
                return False
    return True


def _computed_on_host(index: Node) -> torch.Tensor | None:
    """The value of indices that depend on nothing but sizes."""

    def is_size(node: Node) -> bool:
        return isinstance(example(node), torch.SymInt | torch.SymFloat)

    values: dict[Node, Any] = {}
    for node in reachable(index, lambda each: () if is_size(each) else each.all_input_nodes) or ():
        is_source = operation(node) in ("iota", "arange", "scalar_tensor", "full")
        if is_size(node) and example(node).node.hint is not None:
            values[node] = example(node).node.hint
        elif is_source or is_cast(node) or is_reshape(node) or has_tag(node, torch.Tag.pointwise):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            on_host = {"device": torch.device("cpu")} if "device" in kwargs else {}
            values[node] = node.target(*args, **{**kwargs, **on_host})  # type: ignore[operator]
        else:
            return None
    return values.get(index)
