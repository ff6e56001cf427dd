"""Views that only rename axes, and how to carry a tensor through them in either direction."""

import operator
from collections.abc import Iterator
from itertools import groupby
from math import prod
from typing import NamedTuple

from torch.fx import Node

from .builder import Builder
from .nodes import Shape, arguments, example, first_input, operation, require, shape_of

_RESHAPES = ("view", "reshape", "_unsafe_view", "squeeze", "unsqueeze", "alias")


class Step(NamedTuple):
    before: Shape
    after: Shape
    order: tuple[int, ...] | None = None  # a permutation's; None for a reshape


# From a product's axes to a node's. No step is idle and no two neighbours are of one kind, so routes can be compared.
Route = tuple[Step, ...]


def is_view(node: Node) -> bool:
    """Whether it shares its first input's memory, in any way."""
    if node.target is operator.getitem:
        return is_view(first_input(node))
    return bool(operation(node)) and (node.target.is_view or operation(node) == "_unsafe_view")  # type: ignore[union-attr]


def base_of(node: Node) -> Node:
    while is_view(node):
        node = first_input(node)
    return node


def is_reshape(node: Node) -> bool:
    if operation(node) == "expand":
        return shape_of(node) == shape_of(first_input(node))
    return operation(node) in _RESHAPES and example(node).dtype == example(first_input(node)).dtype


def renames_axes(node: Node) -> bool:
    return operation(node) == "permute" or is_reshape(node)


def cancel_permutations(builder: Builder) -> None:
    """Inductor drops a permutation with its inverse, but not on the meta device. Both must record the same problems."""
    for node in builder.graph.nodes:
        paired = operation(node) == "permute" and operation(source := first_input(node)) == "permute"
        if paired and not extended(extended((), source), node):
            node.replace_all_uses_with(first_input(source))


def readers(node: Node) -> Iterator[Node]:
    """Its users, and for one that only renames axes or lays them out anew, that one's readers."""
    for user in node.users:
        yield from readers(user) if renames_axes(user) or operation(user) == "clone" else (user,)


def extended(route: Route, view: Node) -> Route:
    before, after = shape_of(first_input(view)), shape_of(view)
    order = None if is_reshape(view) else tuple(axis % len(after) for axis in arguments(view)["dims"])
    if route and (route[-1].order is None) == (order is None):
        route, (before, _, earlier) = route[:-1], route[-1]
        order = order and earlier and tuple(earlier[axis] for axis in order)
    idle = before == after if order is None else list(order) == sorted(order)
    return route if idle else (*route, Step(before, after, order))


def follow(builder: Builder, result: Node, route: Route) -> Node:
    for step in route:
        result = builder.reshape(result, step.after) if step.order is None else builder.permute(result, step.order)
    return result


def shape_at_start(shape: Shape, route: Route) -> Shape:
    """The shape, on the product's axes, of a tensor that broadcasts against the route's end."""
    for step in reversed(route):
        shape = _shape_before(shape, step)
    return shape


def follow_back(builder: Builder, tensor: Node, route: Route) -> Node:
    for step in reversed(route):
        if step.order is None:
            tensor = builder.reshape(tensor, _shape_before(shape_of(tensor), step))
        else:
            tensor = builder.reshape(tensor, _with_rank(shape_of(tensor), len(step.order)))
            tensor = builder.permute(tensor, inverse(step.order))
    return tensor


def inverse(order: tuple[int, ...] | list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _shape_before(shape: Shape, step: Step) -> Shape:
    """Across a reshape, each run of axes along which the tensor varies, or repeats, must be whole on both sides."""
    shape = _with_rank(shape, len(step.after))
    if step.order is not None:
        return tuple(shape[axis] for axis in inverse(step.order))
    axes = [(own != 1, extent) for own, extent in zip(shape, step.after) if extent != 1]
    runs = [(varies, prod(extent for _, extent in run)) for varies, run in groupby(axes, operator.itemgetter(0))]
    waiting, found = list(step.before), []
    for varies, elements in runs[:-1]:
        taken = 1
        while taken != elements:
            require(waiting)
            taken *= waiting[0]
            found.append(waiting[0] if varies else 1)
            del waiting[0]
    return (*found, *(extent if runs and runs[-1][0] else 1 for extent in waiting))
