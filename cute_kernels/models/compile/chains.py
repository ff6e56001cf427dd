"""Finds the pointwise nodes after a product that its epilogue can take over."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Node

from ...epilogue import ACCUMULATOR, GATE, Expr, operand, scalar
from ...epilogue.results import Result
from ...errors import UnsupportedProblem
from ...ops.tracing.torch_operations import FLOATS, Value, lower, name_of
from ...problems import Problem
from ...problems.tensor_type import TensorType
from ...runtime.binding import dtype_name
from .nodes import (
    Shape,
    arguments,
    example,
    first_input,
    has_tag,
    hints,
    is_cast,
    operation,
    require,
    shape_of,
    source_call,
)
from .pointwise import call_behind, fill_value, function_name, is_batch_norm, is_copy, is_elementwise, lowered
from .products import Product, is_product
from .views import Route, base_of, extended, readers, renames_axes, shape_at_start

MAX_RESULTS = 2


class Operand(NamedTuple):
    """`node` itself, or by value; the scale or the shift of the batch norm `node`; or one half of the bias `node`."""

    node: Node
    role: Literal["tensor", "scalar", "scale", "shift", "first half", "second half"]
    shape: Shape = ()  # as it broadcasts against the end of the route
    route: Route = ()

    @property
    def sources(self) -> list[Node]:
        """The nodes that must have run before the operand can be read."""
        return self.node.all_input_nodes[1:] if self.role in ("scale", "shift") else [self.node]

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.role in ("scale", "shift") else example(self.node).dtype


class Member(NamedTuple):
    value: Value
    route: Route


@dataclass(frozen=True)
class Chain:
    product: Product
    members: dict[Node, Member]  # the product's roots, then what is fused into it
    written: dict[Node, Result]  # the members whose readers get a result of the op
    results: tuple[Result, ...]
    operands: tuple[Operand, ...]  # tensors, then scalars
    reduction: str = ""  # what the reduced results are, for the report

    @property
    def is_bare(self) -> bool:
        return self.results == (Result(ACCUMULATOR, dtype_name(self.product.result.dtype)),)

    @property
    def fused(self) -> tuple[str, ...]:
        """What the model called for the members."""
        own = source_call(self.product.nodes[0])[0]
        calls: dict[Any, tuple[Node, str]] = {}
        for node in self.members:
            reduced = node in self.written and self.written[node].over
            if not reduced and (is_elementwise(node) or is_batch_norm(call_behind(node))):
                name, function = source_call(node)
                if name != own and (name not in calls or is_copy(calls[name][0])):
                    calls[name] = node, function_name(node) if isinstance(function, type) else name_of(function)
        after = () if self.is_bare else (*(name for _, name in calls.values()), self.reduction)
        return (*self.product.absorbed, *filter(None, after))

    def problem(self) -> Problem:
        if self.is_bare:
            return self.product.problem()
        sizes, types = hints(self.product.result.shape), []
        for each in self.operands:
            if each.role != "scalar":
                shape = shape_at_start(each.shape, each.route)
                extents = [1 if own == 1 else size for own, size in zip(shape[::-1], sizes[::-1])][::-1]
                types.append(TensorType(tuple(extents), dtype_name(each.dtype)))
        return self.product.problem(epilogue=self.results, operands=tuple(types))


class Reach(NamedTuple):
    """What a search may take in."""

    views: bool = True
    scalars: bool = True
    backward: bool = False
    upsampling: bool = True


def chains(product: Product, reach: Reach) -> Iterator[Chain]:
    """Every chain that one launch could compute, longest first. Unless the product is gated, the last is bare."""
    search = Search(product, reach)
    members, last = list(search.run()), None
    for length in range(len(members), len(product.roots) - 1, -1):
        chain = search.close(members[:length])
        if chain is not None and chain.written != last:
            last = chain.written
            yield chain


def is_worthwhile(chain: Chain) -> bool:
    """Inductor computes a pointwise result inside its reader for nothing, unless that reader needs it in memory."""
    for node in chain.written:
        if example(node).itemsize > chain.product.result.itemsize and not all(map(_needs_memory, readers(node))):
            return False
    later = [node for node, result in chain.written.items() if result != chain.results[0]]
    return not later or any(_needs_memory(reader) for node in later for reader in readers(node))


def _needs_memory(reader: Node) -> bool:
    if operation(reader) == "constant_pad_nd":
        return all(map(is_product, reader.users))
    ours = getattr(reader.target, "namespace", None) == "cute_kernels"
    return ours or reader.op == "output" or is_product(reader)


class Search:
    """Follows the product's readers in graph order.

    The fused op will run once its last operand is ready, which may be later than the product ran. That is safe up to
    the first reader outside the chain; and an operand that comes before that reader cannot depend on the chain.
    """

    def __init__(self, product: Product, reach: Reach) -> None:
        self._product, self._reach = product, reach
        self._leaves: dict[Operand, Expr] = {}
        self._deadline: Node | None = None
        self._members = {root: Member(Value(leaf), ()) for root, leaf in product.roots.items()}
        if product.halves and product.bias:
            shape = self._along_channels(product.halves[0], product.channel_axis)
            for half, role in zip(product.halves, ("first half", "second half")):
                bias = self._operand(Operand(product.bias, role, shape))  # type: ignore[arg-type]
                self._members[half] = Member(lower("add", (self._members[half].value, bias), {}), ())

    def run(self) -> dict[Node, Member]:
        seen = {user for root in self._members for user in root.users}
        waiting = sorted(seen)
        while waiting:
            node = heapq.heappop(waiting)
            try:
                node = self._first_result(node)
                self._members[node] = self._absorb(node)
            except UnsupportedProblem:
                self._deadline = self._deadline or call_behind(node)
                continue
            for reader in node.users.keys() - seen:
                seen.add(reader)
                heapq.heappush(waiting, reader)
        return self._members

    def close(self, nodes: list[Node]) -> Chain | None:
        """The chain of these members, if a kernel can write what the rest of the graph reads of them.

        A view, a mask or a plain copy that is read from outside stays in the graph, and reads a result in its turn.
        """
        replaced, written, contributing = set[Node](), {}, set()
        for node in reversed(nodes):
            if node.users.keys() <= replaced:
                replaced |= {node, call_behind(node)}
            elif not self._stays(node):
                replaced |= {node, call_behind(node)}
                written[node] = Result(self._members[node].value.expr, dtype_name(example(node).dtype))
            if node in written or node in contributing:
                contributing |= {node, *call_behind(node).all_input_nodes}
        trees = list(dict.fromkeys(reversed(written.values())))
        if not 1 <= len(trees) <= MAX_RESULTS:
            return None
        if self._product.halves and not all({ACCUMULATOR, GATE} <= {*tree.expression.nodes()} for tree in trees):
            return None
        leaves = {leaf for tree in trees for leaf in tree.expression.nodes()}
        used = [each for each, leaf in self._leaves.items() if leaf in leaves]
        tensors, scalars = ([each for each in used if (each.role == "scalar") == wanted] for wanted in (False, True))
        renumbered = {self._leaves[each]: operand(position) for position, each in enumerate(tensors)}
        renumbered |= {self._leaves[each]: scalar(position) for position, each in enumerate(scalars)}
        return Chain(
            self._product,
            {node: self._members[node] for node in nodes if node in contributing},
            {node: written[node].substitute(renumbered) for node in reversed(written)},
            tuple(tree.substitute(renumbered) for tree in trees),
            (*tensors, *scalars),
        )

    def _stays(self, node: Node) -> bool:
        if node in self._product.roots:
            return False
        if is_cast(node) and example(node).dtype != torch.bool:
            return False
        return renames_axes(node) or is_copy(node) or example(node).dtype == torch.bool

    def _first_result(self, node: Node) -> Node:
        if not isinstance(example(node), tuple | list):
            return node
        read = [item for item in node.users if item.users]
        require(len(read) == 1 and call_behind(read[0]) is node)
        return read[0]

    def _absorb(self, node: Node) -> Member:
        call = call_behind(node)
        inside = [source for source in call.all_input_nodes if source in self._members]
        route = self._members[inside[0]].route
        require(isinstance(example(node), torch.Tensor) and example(node).device == self._product.result.device)
        require(node.meta.get("custom") == self._product.nodes[0].meta.get("custom"))  # which names the stream
        if renames_axes(node):
            route = extended(route, node)
            require(self._reach.views or not route)
            return Member(self._members[inside[0]].value, route)
        require(all(self._members[each].route == route and shape_of(each) == shape_of(node) for each in inside))
        # Attention is one op on a GPU, but a scaling and `bmm` on the meta device. Both must record the same problems.
        require(not (route and operation(node) in ("mul", "div") and "bmm" in map(operation, readers(node))))
        if is_batch_norm(call):
            require(inside == [arguments(call)["input"]] and isinstance(arguments(call)["eps"], float))
            shape = self._along_channels(node, 1)
            scale, shift = (self._operand(Operand(call, role, shape, route)) for role in ("scale", "shift"))
            return Member(lower("add", (lower("mul", (self._members[inside[0]].value, scale), {}), shift), {}), route)
        return Member(lowered(node, lambda source: self._read(source, route)), route)

    def _read(self, node: Node, route: Route) -> Any:
        if node in self._members:
            require(self._members[node].route == route)
            return self._members[node].value
        value = example(node)
        require(isinstance(value, torch.Tensor))
        if (number := fill_value(node)) is not None:
            return number
        if value.ndim == 0 and value.device.type == "cpu":
            source = first_input(node) if is_cast(node) and value.dtype == torch.float32 else node
            if example(source).dtype == torch.float64 or value.device != self._product.result.device:
                require(self._reach.scalars and example(source).is_floating_point())
                return self._operand(Operand(source, "scalar"))
        if self._is_computed_in_place(node):
            try:
                return lowered(node, lambda source: self._read(source, route))
            except UnsupportedProblem:
                pass
        while operation(node) == "expand":
            node = first_input(node)
        require(value.dtype in FLOATS and value.device == self._product.result.device and value.layout == torch.strided)
        # Inductor draws random numbers inside their reader. In a sum of gradients, the last product takes the others.
        require(not has_tag(node, torch.Tag.nondeterministic_seeded) and operation(node) != "inductor_random")
        require(not (self._reach.backward and self._is_whole(node) and base_of(node) > self._product.nodes[-1]))
        return self._operand(Operand(node, "tensor", shape_of(node), route))

    def _is_computed_in_place(self, node: Node) -> bool:
        """Whether to compute a value from its own inputs, and spare Inductor writing it out for the epilogue."""
        if not is_elementwise(node):
            return False
        if is_cast(node) and example(node).itemsize > example(first_input(node)).itemsize:
            return True
        return example(node).dtype == torch.bool or (self._reach.backward and self._is_whole(node))

    def _is_whole(self, node: Node) -> bool:
        return hints([example(node).numel()]) == hints([self._product.result.numel()])

    def _operand(self, wanted: Operand) -> Value:
        shape_at_start(wanted.shape, wanted.route)
        require(self._deadline is None or all(source < self._deadline for source in wanted.sources))
        return Value(self._leaves.setdefault(wanted, operand(len(self._leaves))))

    @staticmethod
    def _along_channels(node: Node, axis: int) -> Shape:
        channels, *after = shape_of(node)[axis:]
        return (channels, *(1,) * len(after))
