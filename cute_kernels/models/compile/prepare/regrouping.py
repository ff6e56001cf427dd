"""Moves pointwise work from a reshaped image, as inside a group norm, back to the image's own axes.

Torch spells a group norm on (N, groups, C / groups, pixels) and an instance norm on (1, N * C, ...). Channels-last
memory has no such view, and an epilogue knows no axes but its product's.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ....problems.tensor_type import with_rank
from ....torch_private import is_erased
from ..graph.builder import Builder
from ..graph.nodes import (
    Shape,
    example,
    first_input,
    is_widening,
    operation,
    same_size,
    shape_of,
    tensor_inputs,
)
from ..graph.pins import can_replace, is_pinned, replace
from ..graph.pointwise import call_behind, is_elementwise
from ..graph.views import is_reshape, is_view
from ..graph.walks import reachable

aten = torch.ops.aten


class Statistic(NamedTuple):
    """Describes a node that holds one value per group of channels, and names its per-channel equivalent."""

    regrouped: Shape  # the shape of the tensor that was reduced
    per_channel: Node  # (samples or 1, channels, 1...), for an image of...
    image: Shape  # ...this shape


def original(node: Node) -> Node:
    """The tensor that holds the same values, before any reshape, copy or widening."""
    while is_reshape(node) or is_widening(node):
        node = first_input(node)
    return node


def respell(builder: Builder, old: Node, new: Node) -> None:
    """Replaces a node with another spelling of it, unless broadcasting or promotion gave that another shape or type."""
    if not can_replace(old, new):
        return builder.erase_unread(new)
    if is_pinned(old) or new not in builder.added:
        replace(old, builder.call(aten.alias.default, new))
    else:
        old.replace_all_uses_with(new)
    builder.erase_unread(old)


class Regrouping:
    """Looks at each reshape that gives an image, and redoes on that image the pointwise work before the reshape."""

    def __init__(self, builder: Builder, statistics: dict[Node, Statistic]) -> None:
        self._builder, self._statistics = builder, statistics
        self._rebuilt: dict[tuple[Node, Shape, Shape], Node] = {}

    def run(self, images: Container[Shape]) -> None:
        for node in list(self._builder.graph.nodes):
            if not is_erased(node) and node.users and is_reshape(node) and (image := shape_of(node)) in images:
                source = first_input(node)
                # The model can tell whether two tensors that it sees share their memory.
                is_shared = is_pinned(node) and any(len(each.users) > 1 for each in _viewed_by(node))
                if shape_of(source) != image and not is_shared and (work := _work_on_images(source, image)):
                    with self._builder.before(node):
                        respell(self._builder, node, self._moved(work, image))

    def _moved(self, work: list[Node], image: Shape) -> Node:
        """Rebuilds the work in the image's shape, which is valid because reshapes keep the row-major order."""
        moved: dict[Node, Node] = {}
        for node in work:
            shape = shape_of(node)
            if shape == image:
                moved[node] = node
            elif is_reshape(node) or operation(node) == "clone":
                moved[node] = moved[first_input(node)]
            else:
                full = {each: moved.get(each) if shape_of(each) == shape else None for each in tensor_inputs(node)}
                inputs = {each: new or self._per_channel(each, shape, image) for each, new in full.items()}
                moved[node] = self._rebuild(node, shape, image, inputs)
        return moved[work[-1]]

    def _per_channel(self, small: Node, shape: Shape, image: Shape) -> Node:
        """Restates for the image's shape a tensor that broadcasts against `shape` and is constant over the pixels.

        Anything derived from a norm's statistics is recomputed from the per-channel ones, so that it can be fused.
        """
        moved: dict[Node, Node] = {}
        for node in reachable(small, lambda each: tensor_inputs(each) if _is_plain_pointwise(each) else ()) or ():
            known = self._statistics.get(node)
            if known and known.regrouped == shape and known.image[:2] == image[:2]:
                leading = shape_of(known.per_channel)[:2]
                moved[node] = self._builder.reshape(known.per_channel, (*leading, *(1,) * (len(image) - 2)))
            elif _is_plain_pointwise(node) and not moved.keys().isdisjoint(node.all_input_nodes):
                inputs = {each: moved.get(each) or self._spread(each, shape, image) for each in tensor_inputs(node)}
                moved[node] = self._rebuild(node, shape, image, inputs)
        return moved.get(small) or self._spread(small, shape, image)

    def _spread(self, small: Node, shape: Shape, image: Shape) -> Node:
        """Writes out one value for each sample and channel."""
        builder, pixels = self._builder, (1,) * (len(image) - 2)
        if not shape_of(small):
            return small
        split = _leading_axes(shape, image)
        leading, source = with_rank(shape_of(small), len(shape))[:split], original(small)
        repeated = operation(source) == "repeat" and shape_of(first_input(source)) == image[1:2]
        if repeated and leading == shape[:split]:  # an instance norm's weight, once for each sample
            return builder.cast(builder.reshape(first_input(source), (image[1], *pixels)), example(small).dtype)
        spread = builder.call(aten.expand.default, builder.reshape(small, leading), builder.sizes(shape[:split]))
        return builder.reshape(spread, (*image[:2], *pixels))

    def _rebuild(self, node: Node, shape: Shape, image: Shape, inputs: dict[Node, Node]) -> Node:
        """The same op on other inputs. Work that two reshapes share stays shared."""
        key = node, shape, image
        if key not in self._rebuilt or is_erased(self._rebuilt[key]):
            args, kwargs = map_arg((node.args, node.kwargs), lambda each: inputs.get(each, each))
            kwargs = {name: each for name, each in kwargs.items() if name != "memory_format"}
            with self._builder.on_behalf_of(node):
                self._rebuilt[key] = self._builder.call(node.target, *args, **kwargs)
        return self._rebuilt[key]


def _viewed_by(view: Node) -> Iterator[Node]:
    while is_view(view):
        view = first_input(view)
        yield view


def _work_on_images(end: Node, image: Shape) -> list[Node] | None:
    """The full-size nodes that lead to `end`, if they are pointwise work on reshaped images and per-channel values."""

    def full_size_inputs(node: Node) -> list[Node]:
        if shape_of(node) == image or not _can_move(node, image):
            return []
        if is_reshape(node):
            return [first_input(node)]
        return [each for each in tensor_inputs(node) if shape_of(each) == shape_of(node)]

    work = reachable(end, full_size_inputs)
    return work if work and all(shape_of(node) == image or _can_move(node, image) for node in work) else None


def _can_move(node: Node, image: Shape) -> bool:
    if is_reshape(node):
        return True
    shape = shape_of(node)
    if not _is_plain_pointwise(node) or (split := _leading_axes(shape, image)) is None:
        return False
    smaller = (shape_of(each) for each in tensor_inputs(node) if shape_of(each) != shape)
    return all(extent == 1 for each in smaller for extent in with_rank(each, len(shape))[split:])


def _is_plain_pointwise(node: Node) -> bool:
    return is_elementwise(node) and call_behind(node) is node


def _leading_axes(shape: Shape, image: Shape) -> int | None:
    """How many of the first axes count the image's samples and channels. The others then count its pixels."""
    return next((count for count in range(1, len(shape)) if same_size(shape[:count], image[:2])), None)
