"""Gives every norm over pixels one spelling: `moments` of an image, a scale and a shift, and one multiply-add.

A product's epilogue may then take the moments over (reductions.py), and the next product's prologue the multiply-add
(feeding.py). Moments that no epilogue takes go back to torch.
"""

from collections import defaultdict
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from .builder import Builder
from .nodes import Shape, arguments, example, first_input, operation, shape_of, sole_user
from .pointwise import is_elementwise
from .products import is_product
from .regrouping import Regrouping, erase_unread, is_widening, original, replace_node, same_size, varies_by_channel
from .views import is_reshape, renames_axes

aten = torch.ops.aten


class Span(NamedTuple):
    """What one statistic covers, as a `Result` says it."""

    over: str
    group: int = 1


def moments(image: Tensor, over: str, group: int) -> list[Tensor]:
    """Stands for the biased variance and the mean in float32, repeated for each channel of a group."""
    shape = (image.shape[0] if over == "pixels" else 1, image.shape[1], *(1,) * (image.ndim - 2))
    return [image.new_empty(shape, dtype=torch.float32) for _ in range(2)]


def reduced_axes(node: Node) -> set[int]:
    rank = example(first_input(node)).ndim
    return {axis % rank for axis in arguments(node).get("dim") or range(rank)}


def follows_product(node: Node, across_axes: bool = True) -> bool:
    """Whether a product's epilogue might reach it."""
    waiting, seen = [node], {node}
    while waiting:
        node = waiting.pop()
        if is_product(node) and (across_axes or example(node).ndim > 2):
            return True
        if is_elementwise(node) or (renames_axes(node) if across_axes else is_reshape(node)):
            tensors = (each for each in node.all_input_nodes if isinstance(example(each), Tensor))
            sources = {each for each in tensors if same_size(shape_of(each), shape_of(node))} - seen
            seen |= sources
            waiting += sources
    return False


def spell_norms(builder: Builder) -> None:
    reductions = builder.graph.find_nodes(op="call_function", target=aten.var_mean.correction)
    norms = {node: found for node in reductions if (found := _norm_at(node))}
    statistics, known = _Statistics(builder, list(norms.values())), {}
    for node, (image, span) in norms.items():
        with builder.before(node):
            pair = statistics.of(image, span)
            for item in list(node.users):
                new = pair[item.args[1]]
                each_group = builder.call(aten.slice.Tensor, new, 1, 0, None, span.group) if span.group > 1 else new
                equal = builder.call(aten.alias.default, builder.reshape(each_group, shape_of(item)))
                item.replace_all_uses_with(equal)
                known[equal] = shape_of(first_input(node)), new
        for item in list(node.users):
            erase_unread(builder, item)
    nodes = builder.graph.nodes
    images = {shape_of(image) for image, _ in norms.values()}
    images |= {shape_of(node) for node in nodes if is_product(node) and is_image(node)}
    Regrouping(builder, known).run(images.__contains__)
    means = {mean for _, mean in statistics.made.values()}
    for node in list(nodes):
        if not node._erased and _centres(node, means):
            _fold(builder, node)
    if norms:
        builder.graph.eliminate_dead_code()


def is_image(node: Node) -> bool:
    shape = shape_of(node)
    return len(shape) > 2 and isinstance(shape[1], int) and prod(shape) != 0 and prod(shape[2:]) != 1


def _norm_at(node: Node) -> tuple[Node, Span] | None:
    source, given = first_input(node), arguments(node)
    image, shape, axes = original(source), shape_of(source), reduced_axes(node)
    if given.get("correction") != 0 or example(source).dtype != torch.float32 or not is_image(image):
        return None
    batch, channels = shape_of(image)[:2]
    convolved = all(follows_product(part, across_axes=False) for part in parts_of(image))
    if shape == shape_of(image) and axes == {0, *range(2, len(shape))}:
        return (image, Span("batch")) if convolved else None
    kept = [axis for axis, extent in enumerate(shape) if axis not in axes and extent != 1]
    if any(axis < max(kept, default=0) and shape[axis] != 1 for axis in axes):
        return None
    # On its own axes and after no convolution, it is a transformer's layer norm.
    for group in range(1, channels + 1) if convolved or shape != shape_of(image) else ():
        if channels % group == 0 and same_size([shape[axis] for axis in kept], (batch, channels // group)):
            return image, Span("pixels", group)
    return None


def parts_of(image: Node) -> list[Node]:
    """Those of a `cat` of channels, if each may bring its own statistics."""
    if operation(image) != "cat" or arguments(image).get("dim", 0) % example(image).ndim != 1:
        return [image]
    parts = [part for each in arguments(image)["tensors"] for part in parts_of(each)]
    return parts if all(is_image(part) and follows_product(part) for part in parts) else [image]


class _Statistics:
    """An epilogue has one size of group. A tensor that several norms read gives them each channel's moments to pool."""

    def __init__(self, builder: Builder, norms: list[tuple[Node, Span]]) -> None:
        self._builder = builder
        self._groups: dict[Node, set[int]] = defaultdict(set)
        self.made: dict[tuple[Node, Span], list[Node]] = {}
        for image, span in norms:
            for part in parts_of(image):
                self._groups[part].add(span.group if part is image else 1)

    def of(self, image: Node, span: Span) -> list[Node]:
        if (image, span) not in self.made:
            self.made[image, span] = self._make(image, span)
        return self.made[image, span]

    def _make(self, image: Node, span: Span) -> list[Node]:
        builder, parts = self._builder, parts_of(image)
        if span.group > 1 and (parts != [image] or len(self._groups[image]) > 1):
            return _pooled(builder, *self.of(image, Span(span.over)), group=span.group)
        if parts == [image]:
            return builder.items(builder.call(moments, image, *span))
        return [builder.call(aten.cat.default, list(each), 1) for each in zip(*(self.of(part, span) for part in parts))]


def _pooled(builder: Builder, *per_channel: Node, group: int) -> list[Node]:
    shape = shape_of(per_channel[0])
    variances, means = (builder.reshape(each, (shape[0], shape[1] // group, group)) for each in per_channel)
    between, mean = builder.items(builder.call(aten.var_mean.correction, means, [2], correction=0, keepdim=True))
    within = builder.call(aten.mul.Tensor, builder.call(aten.sum.dim_IntList, variances, [2], True), 1 / group)
    return [_repeated(builder, each, shape) for each in (builder.call(aten.add.Tensor, within, between), mean)]


def _repeated(builder: Builder, per_group: Node, shape: Shape) -> Node:
    samples, groups = shape_of(per_group)[:2]
    column = builder.reshape(per_group, (samples, groups, 1))
    return builder.reshape(builder.call(aten.expand.default, column, [-1, -1, shape[1] // groups]), shape)


def _centres(node: Node, means: set[Node]) -> bool:
    if node.target is not aten.sub.Tensor or node.kwargs or not all(isinstance(each, Node) for each in node.args):
        return False
    image, mean = node.args
    while operation(mean) == "alias":  # type: ignore[arg-type]
        mean = first_input(mean)  # type: ignore[arg-type]
    return mean in means and shape_of(image) == shape_of(node) and is_image(node)  # type: ignore[arg-type]


def _affine_steps(node: Node) -> Iterator[tuple[Node, Any]]:
    """The float32 nodes after it that only scale or shift each channel, with the factor or the term."""
    while (user := sole_user(node)) and isinstance(example(user), Tensor) and example(user).dtype == torch.float32:
        other = None
        if user.target in (aten.mul.Tensor, aten.add.Tensor) and not user.kwargs:
            other = user.args[user.args[0] is node]
            if isinstance(example(other), Tensor) and not varies_by_channel(other, shape_of(node)):  # type: ignore[arg-type]
                return
        elif operation(user) != "alias":
            return
        yield user, other
        node = user


def _fold(builder: Builder, centred: Node) -> None:
    steps = list(_affine_steps(centred))
    while steps and steps[-1][1] is None:
        steps.pop()
    if not any(user.target is aten.mul.Tensor for user, _ in steps):
        return
    (image, mean), last = centred.args, steps[-1][0]
    while is_widening(image):  # type: ignore[arg-type]
        image = first_input(image)  # type: ignore[arg-type]
    with builder.before(last, origin=centred):
        scale, offset = None, None
        for user, other in steps:
            if other is not None and not isinstance(example(other), Tensor):
                other = builder.call(aten.full_like.default, mean, other)
            if user.target is aten.mul.Tensor:
                scale = builder.call(aten.mul.Tensor, scale, other) if scale else builder.cast(other, torch.float32)
                offset = offset and builder.call(aten.mul.Tensor, offset, other)
            elif other is not None:
                offset = builder.call(aten.add.Tensor, offset, other) if offset else builder.cast(other, torch.float32)
        moved = builder.call(aten.mul.Tensor, mean, scale)
        shift = builder.call(aten.sub.Tensor, offset, moved) if offset else builder.call(aten.neg.default, moved)
        if builder.inductor:
            normed = builder.call(aten.add.Tensor, builder.call(aten.mul.Tensor, image, scale), shift)
        else:
            normed = builder.call(aten.addcmul.default, shift, image, scale)
        replace_node(builder, last, normed)


def leave_moments_to_torch(builder: Builder) -> None:
    for node in builder.graph.find_nodes(op="call_function", target=moments):
        image, (over, group) = first_input(node), node.args[1:]
        batch, channels, *pixels = shape_of(image)
        with builder.before(node):
            grouped = builder.reshape(builder.cast(image, torch.float32), (batch, channels // group, group, *pixels))
            axes = [0] * (over == "batch") + [*range(2, len(pixels) + 3)]
            pair = builder.items(builder.call(aten.var_mean.correction, grouped, axes, correction=0, keepdim=True))
            for item in list(node.users):
                item.replace_all_uses_with(_repeated(builder, pair[item.args[1]], shape_of(item)))
        for item in list(node.users):
            erase_unread(builder, item)
