"""Adds to a chain the reductions of what it writes: a norm's moments, a backward pass's sums, a norm over channels."""

import heapq
import operator
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch.fx import Node

from ...epilogue import ACCUMULATOR, MEAN, SUM, VARIANCE, Expr, Result, apply, operand
from ...epilogue.results import operands_read, trees_of
from ...epilogue.tree import STATISTICS
from ...errors import UnsupportedProblem
from ...ops.tracing.torch_operations import Value
from ...problems.problem import MAX_STATISTICS
from .chains import Chain, Member, Operand, Reach, Search
from .nodes import Shape, arguments, example, first_input, is_graph_input, operation, require, shape_of
from .norms import Span, moments, reduced_axes
from .pointwise import is_copy, is_elementwise, lowered
from .views import Route, Step, is_view, renames_axes, shape_at_start

aten = torch.ops.aten

_OVER_CHANNELS = ("sum", "mean", "var", "var_mean", "linalg_vector_norm")


def with_reductions(chain: Chain, reach: Reach) -> Iterator[Chain]:
    """The chain with each kind of reduction that follows it, and last the chain as it is."""
    if not chain.product.halves:
        searches = [] if reach.backward else [_ChannelNorm(chain, reach, node) for node in chain.written]
        for search in (*searches, _Statistics(chain, reach)):
            with suppress(UnsupportedProblem):
                yield search.extended()
    yield chain


class _Beyond(Search):
    """Goes on from what a chain writes. Only the nodes that lead to a reduction are taken in the end."""

    def __init__(self, chain: Chain, reach: Reach, roots: dict[Node, Expr]) -> None:
        super().__init__(chain.product, reach._replace(scalars=False))
        self._chain = chain
        self._members = {node: Member(Value(tree), chain.members[node].route) for node, tree in roots.items()}
        self._tensors = [each for each in chain.operands if each.role != "scalar"]
        self._leaves = {each: operand(position) for position, each in enumerate(self._tensors)}

    def extended(self) -> Chain:
        raise NotImplementedError

    def _visit(self, node: Node) -> None:
        raise NotImplementedError

    def _walk(self) -> None:
        seen = {user for root in self._members for user in root.users}
        waiting = sorted(seen)
        while waiting:
            node = heapq.heappop(waiting)
            with suppress(UnsupportedProblem):
                self._visit(node)
                for reader in node.users.keys() - seen:
                    seen.add(reader)
                    heapq.heappush(waiting, reader)

    def _operand(self, wanted: Operand) -> Value:
        require(wanted in self._leaves or all(map(self._is_independent, wanted.sources)))
        return super()._operand(wanted)

    def _is_independent(self, node: Node) -> bool:
        """Whether it is ready before the product, or follows cheaply from what is."""
        if is_graph_input(node) or node < self._product.nodes[0] or not isinstance(example(node), torch.Tensor | list):
            return not isinstance(example(node), tuple) or node < self._product.nodes[0]
        cheap = is_view(node) or is_elementwise(node) or operation(node) == "repeat"
        return cheap and all(map(self._is_independent, node.all_input_nodes))

    def _axes(self, *wanted: int) -> Shape:
        """The shape of a tensor that varies along these axes of the product."""
        sizes = shape_of(self._product.nodes[-1])
        return tuple(size if axis in wanted else 1 for axis, size in enumerate(sizes))

    def _chain_of(self, written: dict[Node, Result], routes: dict[Node, Route], name: str) -> Chain:
        chain, count = self._chain, len(self._tensors)
        read = operands_read(trees_of(written.values()))
        added = [each for each, leaf in self._leaves.items() if leaf.leaf >= count and leaf.leaf in read]
        renumbered = {self._leaves[each]: operand(position) for position, each in enumerate(added, count)}
        written = {node: result.substitute(renumbered) for node, result in written.items()}
        return replace(
            chain,
            members=chain.members | {node: Member(Value(ACCUMULATOR), route) for node, route in routes.items()},
            written=written,
            results=tuple(dict.fromkeys(written.values())),
            operands=(*self._tensors, *added, *chain.operands[count:]),
            reduction=name,
        )


class _Statistics(_Beyond):
    """Reductions over the batch or over each sample's pixels, and for a norm the small nodes that follow them."""

    def __init__(self, chain: Chain, reach: Reach) -> None:
        super().__init__(chain, reach, {node: result.expression for node, result in chain.written.items()})
        self._found: dict[Node, tuple[Result, Route]] = {}
        self._sums: dict[Node, tuple[Result, Route]] = {}

    def extended(self) -> Chain:
        self._walk()
        written, routes = dict(self._chain.written), {}
        ends = {node: each for node, each in self._found.items() if not node.users.keys() <= self._found.keys()}
        for node, (result, route) in (ends | self._sums).items():
            taken = [each for each in (*written.values(), result) if each.is_statistic]
            alike = len({(each.over, each.group) for each in taken}) == 1
            if alike and len({each.expression for each in taken}) <= MAX_STATISTICS:
                written[node], routes[node] = result, route if node in self._sums else _reshaping(shape_of(node))
        require(routes)
        return self._chain_of(written, routes, "sums" if self._sums else "statistics")

    def _visit(self, node: Node) -> None:
        source = first_input(node)
        if node.target is moments:
            self._moments(node)
        elif node.target is operator.getitem and source.target is moments:
            result, route = self._found[source]
            self._found[node] = replace(result, finish=(VARIANCE, MEAN)[node.args[1]]), route  # type: ignore[index]
        elif node.target is aten.sum.dim_IntList and self._reach.backward and source in self._members:
            self._sum(node)
        elif inside := [self._found[each] for each in node.all_input_nodes if each in self._found]:
            self._finish(node, inside)
        else:
            require(isinstance(example(node), torch.Tensor))
            self._members[node] = self._absorb(node)

    def _moments(self, node: Node) -> None:
        image, span = first_input(node), Span(*node.args[1:])  # type: ignore[arg-type]
        require(image in self._members)
        (value, route), (batch, channels, *pixels) = self._members[image], shape_of(image)
        ones = (1,) * len(pixels)
        require(shape_at_start((1, channels, *ones), route) == self._axes(self._product.channel_axis))
        require(span.over == "batch" or shape_at_start((batch, 1, *ones), route) == self._axes(0))
        require(_keeps_order((1, channels, *ones), route) and _keeps_order((batch, 1, *ones), route, span.over))
        dtype = str(example(image).dtype).removeprefix("torch.")
        self._found[node] = Result(value.expr, dtype, span.over, MEAN, span.group), route

    def _finish(self, node: Node, inside: list[tuple[Result, Route]]) -> None:
        result, route = inside[0]
        require(all((replace(each, finish=result.finish), way) == inside[0] for each, way in inside))
        require(isinstance(example(node), torch.Tensor) and example(node).dtype == torch.float32)
        require(all(shape_of(each) == shape_of(node) for each in node.all_input_nodes if each in self._found))
        require(self._members.keys().isdisjoint(node.all_input_nodes))

        def read(source: Node) -> Any:
            return Value(self._found[source][0].finish) if source in self._found else self._read(source, route)  # type: ignore[arg-type]

        value = read(first_input(node)) if operation(node) == "alias" else lowered(node, read)
        self._found[node] = replace(result, finish=value.expr), route

    def _sum(self, node: Node) -> None:
        source = first_input(node)
        (value, route), axes = self._members[source], reduced_axes(node)
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape_of(source)))
        channel = self._product.channel_axis
        spans = {self._axes(0, channel): "pixels", self._axes(channel): "batch"}
        start = shape_at_start(kept, route)
        require(start in spans and start != shape_of(self._product.nodes[-1]) and not value.boolean)
        require(example(node).dtype in (torch.float32, self._product.result.dtype) and _keeps_order(kept, route))
        self._sums[node] = Result(value.expr, "float32", spans[start], SUM), _reshaping(shape_of(node))
        raise UnsupportedProblem("what reads a sum stays in the graph")


def _reshaping(shape: Shape) -> Route:
    return (Step((), shape),)


def _keeps_order(shape: Shape, route: Route, over: str = "pixels") -> bool:
    """Whether the values of a tensor that broadcasts against the route's end lie in the same order at its start."""
    for position, step in enumerate(route if over == "pixels" else ()):
        after = shape_at_start(shape, route[position + 1 :])
        varying = [axis for axis, extent in zip(step.order or (), after) if extent != 1]
        if varying != sorted(varying):
            return False
    return True


class _ChannelNorm(_Beyond):
    """Statistics of each pixel's channels in one written tensor, and the pointwise nodes that apply them."""

    def __init__(self, chain: Chain, reach: Reach, root: Node) -> None:
        super().__init__(chain, reach, {root: ACCUMULATOR})
        self._root = root
        self._pairs: dict[Node, list[Member]] = {}
        self._per_pixel: set[Node] = set()

    def extended(self) -> Chain:
        self._walk()
        for end in reversed(self._members):
            if self._is_normed(end) and end not in self._per_pixel and not renames_axes(end):
                taken = self._leading_to(end)
                whole = all(node.users.keys() <= taken for node in taken - {end, self._root})
                if whole and example(end).dtype == example(self._root).dtype:
                    return self._ending_at(end, keep_root=not self._root.users.keys() <= taken)
        raise UnsupportedProblem("no norm over channels follows")

    def _ending_at(self, end: Node, keep_root: bool) -> Chain:
        written, (value, route) = dict(self._chain.written), self._members[end]
        plain = written[self._root] if keep_root else written.pop(self._root)
        written[end] = replace(plain, over="channels", finish=value.expr)
        return self._chain_of(written, {end: route}, "norm")

    def _is_normed(self, node: Node) -> bool:
        return not set(STATISTICS).isdisjoint(self._members[node].value.expr.nodes())

    def _leading_to(self, end: Node) -> set[Node]:
        """But for the views and copies of the root that something else reads too."""
        taken = {end}
        for node in sorted((*self._members, *self._pairs), reverse=True):
            if node in taken:
                taken |= {each for each in node.all_input_nodes if each in self._members or each in self._pairs}
        for node in sorted(taken - {end, self._root}, reverse=True):
            shared = not node.users.keys() <= taken
            if shared and (renames_axes(node) or is_copy(node)) and not self._is_normed(node):
                taken.remove(node)
        return taken

    def _visit(self, node: Node) -> None:
        source = first_input(node)
        if source in self._pairs:
            self._members[node] = self._pairs[source][node.args[1]]  # type: ignore[index]
            self._per_pixel.add(node)
        elif operation(node) in _OVER_CHANNELS and source in self._members and source not in self._per_pixel:
            self._reduce(node)
        elif operation(node) == "expand" and source in self._per_pixel:
            require(example(node).numel() == example(self._root).numel())
            self._members[node] = self._members[source]
        elif self._per_pixel.isdisjoint(node.all_input_nodes):
            require(isinstance(example(node), torch.Tensor))
            self._members[node] = self._absorb(node)
        else:
            inside = [each for each in node.all_input_nodes if each in self._members]
            route = self._members[inside[0]].route
            require(is_elementwise(node) and shape_of(node) in map(shape_of, inside))
            self._members[node] = Member(lowered(node, lambda each: self._read(each, route)), route)
            if self._per_pixel.issuperset(inside):
                self._per_pixel.add(node)

    def _reduce(self, node: Node) -> None:
        source, given, name = first_input(node), arguments(node), operation(node)
        (value, route), axes = self._members[source], reduced_axes(node)
        across = tuple(size if axis in axes else 1 for axis, size in enumerate(shape_of(source)))
        count = prod(across)
        require(given.get("keepdim") and isinstance(count, int) and count > 1)
        require(shape_at_start(across, route) == self._axes(self._product.channel_axis))
        y, centred, square = ACCUMULATOR, ACCUMULATOR - MEAN, VARIANCE + MEAN * MEAN
        means = {y: MEAN, y * y: square, centred * centred: VARIANCE}
        if name in ("sum", "mean"):
            require(value.expr in means)
            trees = [means[value.expr] * count if name == "sum" else means[value.expr]]
        elif name == "linalg_vector_norm":
            require(value.expr == y and given.get("ord", 2) == 2)
            trees = [apply("sqrt", square * count)]
        else:
            correction = given.get("correction", given.get("unbiased", 1))
            require(value.expr == y and correction in (0, 1))
            trees = [VARIANCE * (count / (count - 1)) if correction else VARIANCE, MEAN]
        if name == "var_mean":
            self._pairs[node] = [Member(Value(tree), route) for tree in trees]
        else:
            self._members[node] = Member(Value(trees[0]), route)
            self._per_pixel.add(node)
