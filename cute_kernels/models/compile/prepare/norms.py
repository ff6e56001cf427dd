"""Gives every norm over pixels one spelling: the `moments` of an image, a scale and a shift, and one multiply-add.

A product's epilogue may then take over the moments, and the next product's prologue the multiply-add.
"""

from collections import defaultdict
from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ....problems.tensor_type import with_rank
from ....torch_private import is_erased
from ..graph.axes import quotient
from ..graph.builder import Builder
from ..graph.moments import Span, moments, repeated_for_channels
from ..graph.nodes import (
    arguments,
    example,
    first_input,
    operation,
    reduced_axes,
    same_size,
    shape_of,
    sole_user,
    tensor_inputs,
    unwidened,
)
from ..graph.pointwise import is_elementwise
from ..graph.views import is_reshape, renames_axes
from ..graph.walks import MAX_VISITS, walk
from ..match.products import is_product
from .regrouping import Regrouping, Statistic, original, respell

aten = torch.ops.aten


def follows_product(node: Node, across_axes: bool = True) -> bool:
    """Whether a product's epilogue might reach it. With `across_axes`, through permutations and linear layers too."""

    def sources(each: Node) -> list[Node]:
        passes_on = is_elementwise(each) or (renames_axes(each) if across_axes else is_reshape(each))
        return [one for one in tensor_inputs(each) if passes_on and same_size(shape_of(one), shape_of(each))]

    return any(is_product(each) and (across_axes or example(each).ndim > 2) for each in walk(node, sources))


def spell_norms(builder: Builder) -> None:
    reductions = builder.graph.find_nodes(op="call_function", target=aten.var_mean.correction)
    norms = {node: found for node in reductions if (found := _norm_at(node))}
    made, known = _Moments(builder, list(norms.values())), {}
    for node, (image, span) in norms.items():
        with builder.before(node):
            pair = made.of(image, span)
            for item in list(node.users):
                new = pair[item.args[1]]
                each_group = builder.call(aten.slice.Tensor, new, 1, 0, None, span.group) if span.group > 1 else new
                equal = builder.call(aten.alias.default, builder.reshape(each_group, shape_of(item)))
                item.replace_all_uses_with(equal)
                if arguments(node).get("keepdim"):  # or broadcasting would lay it on other axes than its own
                    known[equal] = Statistic(shape_of(first_input(node)), new, shape_of(image))
        for item in list(node.users):
            builder.erase_unread(item)
    nodes = builder.graph.nodes
    images = {shape_of(image) for image, _ in norms.values() if is_image(image)}
    images |= {shape_of(node) for node in nodes if is_product(node) and is_image(node)}
    Regrouping(builder, known).run(images)
    means = {mean for _, mean in made.pairs.values()}
    for node in list(nodes):
        if not is_erased(node) and _subtracts_mean(node, means):
            _fold_into_multiply_add(builder, node)
    builder.graph.eliminate_dead_code()


def batch_normalised(graph: Graph) -> set[Node]:
    """The inputs of the training batch norms that follow a product."""
    norms = filter(None, map(_norm_at, graph.find_nodes(op="call_function", target=aten.var_mean.correction)))
    return {image for image, span in norms if span.over == "batch"}


def is_image(node: Node) -> bool:
    shape = shape_of(node)
    return len(shape) > 2 and isinstance(shape[1], int) and prod(shape) != 0 and prod(shape[2:]) != 1


def _norm_at(node: Node) -> tuple[Node, Span] | None:
    """The image whose statistics this `var_mean` takes, and what each of them covers."""
    source, given = first_input(node), arguments(node)
    image, shape, axes = original(source), shape_of(source), reduced_axes(node)
    if given.get("correction") != 0 or example(source).dtype != torch.float32:
        return None
    # Torch spells an instance norm as the batch norm of one sample, with the samples' channels side by side.
    if len(shape) > 1 and axes == {0, *range(2, len(shape))} and (shape[0] != 1 or shape == shape_of(image)):
        return _batch_norm_of(image if shape == shape_of(image) else unwidened(source))
    if not is_image(image):
        return None
    batch, channels = shape_of(image)[:2]
    convolved = all(follows_product(part, across_axes=False) for part in parts_of(image))
    kept = [axis for axis, extent in enumerate(shape) if axis not in axes and extent != 1]
    if any(axis < max(kept, default=0) and shape[axis] != 1 for axis in axes):
        return None
    # On its own axes and after no convolution, it is a transformer's layer norm.
    if not convolved and shape == shape_of(image):
        return None
    # The kept axes come first, so each statistic covers a run of the image's elements in row-major order.
    groups = quotient(prod(shape[axis] for axis in kept), batch)
    return (image, Span("pixels", channels // groups)) if isinstance(groups, int) and channels % groups == 0 else None


def _batch_norm_of(tensor: Node) -> tuple[Node, Span] | None:
    shape = shape_of(tensor)
    fusable = isinstance(shape[1], int) and prod(shape) != 0 and all(map(follows_product, parts_of(tensor)))
    return (tensor, Span("batch")) if fusable else None


def parts_of(image: Node) -> list[Node]:
    """The parts of a `cat` of channels, if each may bring its own statistics. Otherwise the image itself."""
    parts, waiting = [], [image]
    for _ in range(MAX_VISITS):
        node = waiting.pop()
        if operation(node) == "cat" and arguments(node).get("dim", 0) % example(node).ndim == 1:
            waiting += reversed(arguments(node)["tensors"])
        else:
            parts.append(node)
        if not waiting:
            break
    return parts if not waiting and all(is_image(part) and follows_product(part) for part in parts) else [image]


class _Moments:
    """Creates each `moments` node once.

    An epilogue has one group size. If a tensor's norms differ in theirs, it gives per-channel moments, which are
    pooled.
    """

    def __init__(self, builder: Builder, norms: list[tuple[Node, Span]]) -> None:
        self._builder = builder
        self._groups: dict[Node, set[int]] = defaultdict(set)
        self.pairs: dict[tuple[Node, Span], list[Node]] = {}
        for image, span in norms:
            for part in parts_of(image):
                self._groups[part].add(span.group if part is image else 1)

    def of(self, image: Node, span: Span) -> list[Node]:
        if (image, span) not in self.pairs:
            self.pairs[image, span] = self._make(image, span)
        return self.pairs[image, span]

    def _make(self, image: Node, span: Span) -> list[Node]:
        builder, parts = self._builder, parts_of(image)
        if span.group > 1 and (parts != [image] or len(self._groups[image]) > 1):
            return _pooled(builder, *self.of(image, Span(span.over)), group=span.group)
        if parts == [image]:
            return builder.items(builder.call(moments, image, *span))
        return [builder.call(aten.cat.default, list(each), 1) for each in zip(*(self.of(part, span) for part in parts))]


def _pooled(builder: Builder, *per_channel: Node, group: int) -> list[Node]:
    """A group's variance is the mean of its channels' variances, plus the variance of their means."""
    shape = shape_of(per_channel[0])
    variances, means = (builder.reshape(each, (shape[0], shape[1] // group, group)) for each in per_channel)
    between, mean = builder.items(builder.call(aten.var_mean.correction, means, [2], correction=0, keepdim=True))
    within = builder.call(aten.mul.Tensor, builder.call(aten.sum.dim_IntList, variances, [2], True), 1 / group)
    return [
        repeated_for_channels(builder, each, shape) for each in (builder.call(aten.add.Tensor, within, between), mean)
    ]


def _subtracts_mean(node: Node, means: set[Node]) -> bool:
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
            if isinstance(example(other), Tensor) and not _is_per_channel(other, node):  # type: ignore[arg-type]
                return
        elif operation(user) != "alias":
            return
        yield user, other
        node = user


def _is_per_channel(small: Node, image: Node) -> bool:
    rank = example(image).ndim
    fits = example(small).ndim <= rank and all(
        own in (1, extent) for own, extent in zip(with_rank(shape_of(small), rank), shape_of(image))
    )
    return fits and all(extent == 1 for extent in with_rank(shape_of(small), rank)[2:])


def _fold_into_multiply_add(builder: Builder, centred: Node) -> None:
    """(image - mean) * a + b becomes image * a + (b - mean * a)."""
    steps = list(_affine_steps(centred))
    while steps and steps[-1][1] is None:
        steps.pop()
    if not any(user.target is aten.mul.Tensor for user, _ in steps):
        return
    (image, mean), last = centred.args, steps[-1][0]
    image = unwidened(image)  # type: ignore[arg-type]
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
        respell(builder, last, normed)
