"""Moves pointwise work from a regrouped image back to the image's own axes.

Torch spells a group norm on (N, groups, C / groups, pixels) and an instance norm on (1, N * C, ...). Channels-last
memory has no such view, and an epilogue knows no axes but its product's.
"""

from collections.abc import Callable
from math import prod

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .builder import Builder
from .layouts import is_pinned, stand_in
from .nodes import Shape, arguments, example, extents, first_input, operation, shape_of
from .pointwise import call_behind, is_copy, is_elementwise
from .views import is_reshape

aten = torch.ops.aten


def spell_as_reshapes(builder: Builder) -> None:
    """A write to a view comes back as `as_strided`, which would tie its input to the strides of the trace."""
    for node in builder.graph.find_nodes(op="call_function", target=aten.as_strided.default):
        source = first_input(node)
        whole = same_size(shape_of(node), shape_of(source)) and not arguments(node).get("storage_offset")
        if whole and _is_row_major(node) and _is_row_major(source):
            node.target, node.args, node.kwargs = aten.reshape.default, node.args[:2], {}


def _is_row_major(node: Node) -> bool:
    shape, strides = shape_of(node), extents(example(node).stride())
    dense = all(extent == 1 or same_size([strides[axis]], shape[axis + 1 :]) for axis, extent in enumerate(shape))
    return dense and extents([example(node).storage_offset()]) == (0,)


def same_size(first: Shape | list[int], second: Shape) -> bool:
    difference = prod(first) - prod(second)
    return (difference if isinstance(difference, int) else difference.expand()) == 0


def is_widening(node: Node) -> bool:
    if not is_copy(node) or not example(first_input(node)).is_floating_point():
        return False
    return example(node).dtype in (example(first_input(node)).dtype, torch.float32, torch.float64) and (
        example(node).itemsize >= example(first_input(node)).itemsize
    )


def original(node: Node) -> Node:
    """The tensor that holds the same values, before any reshape, copy or widening."""
    while is_reshape(node) or is_widening(node):
        node = first_input(node)
    return node


def varies_by_channel(node: Node, image: Shape) -> bool:
    """Whether it broadcasts against the image, with one value for all the pixels of a sample's channel."""
    shape = shape_of(node)
    padded = (1,) * (len(image) - len(shape)) + shape
    return len(shape) <= len(image) and all(own in (1, *image[:2][axis : axis + 1]) for axis, own in enumerate(padded))


def replace_node(builder: Builder, old: Node, new: Node) -> None:
    if is_pinned(old) or new not in builder.added:
        stand_in(old, builder.call(aten.alias.default, new))
    else:
        old.replace_all_uses_with(new)
    erase_unread(builder, old)


def erase_unread(builder: Builder, node: Node) -> None:
    """With all that only it reads."""
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if not (node.users or node._erased or node.is_impure()):
            waiting += node.all_input_nodes
            builder.graph.erase_node(node)


class Regrouping:
    """`known` has, for some small tensors, an equal with one value for each sample and channel."""

    def __init__(self, builder: Builder, known: dict[Node, tuple[Shape, Node]]) -> None:
        self._builder, self._known = builder, known
        self._moved: dict[tuple[Node, Shape, Shape], Node] = {}

    def run(self, wanted: Callable[[Shape], bool]) -> None:
        for node in list(self._builder.graph.nodes):
            if not node._erased and node.users and is_reshape(node) and wanted(image := shape_of(node)):
                source = first_input(node)
                if shape_of(source) != image and self._can_move(source, image):
                    with self._builder.before(node):
                        replace_node(self._builder, node, self._whole(source, image))

    def _can_move(self, node: Node, image: Shape) -> bool:
        """Whether it is pointwise work on reshaped images and on values for each channel."""
        shape = shape_of(node)
        if shape == image:
            return True
        if is_reshape(node):
            return self._can_move(first_input(node), image)
        if not is_elementwise(node) or call_behind(node) is not node or (split := _split(shape, image)) is None:
            return False
        return all(
            self._can_move(each, image) if shape_of(each) == shape else _is_small(each, len(shape) - split)
            for each in node.all_input_nodes
            if isinstance(example(each), torch.Tensor)
        )

    def _whole(self, node: Node, image: Shape) -> Node:
        shape = shape_of(node)
        if shape == image:
            return node
        if is_reshape(node) or operation(node) == "clone":
            return self._whole(first_input(node), image)

        def moved(each: Node) -> Node:
            return self._whole(each, image) if shape_of(each) == shape else self._small(each, shape, image)

        return self._rebuilt(node, shape, image, moved)

    def _small(self, node: Node, shape: Shape, image: Shape) -> Node:
        builder, pixels = self._builder, (1,) * (len(image) - 2)
        if self._is_known(node, shape):
            if node in self._known:
                return self._known[node][1]
            return self._rebuilt(node, shape, image, lambda each: self._small(each, shape, image))
        if not shape_of(node):
            return node
        split = _split(shape, image) or 0
        leading = ((1,) * (len(shape) - len(shape_of(node))) + shape_of(node))[:split]
        source = original(node)
        repeated = operation(source) == "repeat" and shape_of(first_input(source)) == image[1:2]
        if repeated and leading == shape[:split]:  # an instance norm's weight, once for each sample
            return builder.cast(builder.reshape(first_input(source), (image[1], *pixels)), example(node).dtype)
        spread = builder.call(aten.expand.default, builder.reshape(node, leading), builder.sizes(shape[:split]))
        return builder.reshape(spread, (*image[:2], *pixels))

    def _is_known(self, node: Node, shape: Shape) -> bool:
        if node in self._known:
            return self._known[node][0] == shape
        pointwise = is_elementwise(node) and call_behind(node) is node
        return pointwise and any(self._is_known(each, shape) for each in node.all_input_nodes)

    def _rebuilt(self, node: Node, shape: Shape, image: Shape, moved: Callable[[Node], Node]) -> Node:
        key = node, shape, image
        if key not in self._moved or self._moved[key]._erased:
            args, kwargs = map_arg(
                (node.args, node.kwargs), lambda each: moved(each) if isinstance(example(each), torch.Tensor) else each
            )
            kwargs = {name: each for name, each in kwargs.items() if name != "memory_format"}
            with self._builder.on_behalf_of(node):
                self._moved[key] = self._builder.call(node.target, *args, **kwargs)
        return self._moved[key]


def _split(shape: Shape, image: Shape) -> int | None:
    """How many of the leading axes count the samples and channels."""
    return next((count for count in range(1, len(shape)) if same_size(shape[:count], image[:2])), None)


def _is_small(node: Node, pixel_axes: int) -> bool:
    return all(extent == 1 for extent in shape_of(node)[-pixel_axes:])
