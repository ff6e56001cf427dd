"""Finds the pointwise operations after a convolution or linear node that its epilogue can take over."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ...epilogue import ACCUMULATOR, Epilogue, Expr, operand
from ...errors import UnsupportedProblem
from ...ops.tracing.torch_operations import FLOATS, Value, is_pointwise, lower, name_of
from ..layers import FUNCTION_NAMES
from .dataflow import Dataflow, batch_norm_arguments, example, is_plain_tensor


class Operand(NamedTuple):
    """`node` itself, `node` laid along the channels, or the scale or the shift of the batch norm `node`."""

    node: Node
    role: Literal["tensor", "channels", "scale", "shift"]

    @property
    def sources(self) -> list[Node]:
        """The nodes that must have run before the operand can be read."""
        if self.role in ("tensor", "channels"):
            return [self.node]
        arguments = batch_norm_arguments(self.node)
        return [arguments[name] for name in ("running_mean", "running_var", "weight", "bias") if arguments[name]]


@dataclass(frozen=True)
class Chain:
    members: tuple[Node, ...]  # the product, then what is fused into it
    results: dict[Node, int]  # each member that is read from outside, to its place in the epilogue
    epilogue: Epilogue
    operands: tuple[Operand, ...]

    @property
    def fused(self) -> tuple[str, ...]:
        return tuple(name_of(node.target) for node in self.members[1:])


def chains(product: Node, dataflow: Dataflow) -> Iterator[Chain]:
    """Every chain that one launch could compute, longest first. The last is the product alone."""
    search = _Search(product, dataflow)
    members = search.run()
    for length in range(len(members), 0, -1):
        chain = search.close(members[:length])
        if chain is not None:
            yield chain


class _Search:
    """Follows the product's readers in graph order.

    The fused op will run once its last operand is ready, which may be later than the product ran. That is safe up to
    the first reader outside the chain; and an operand that comes before that reader cannot depend on the chain.
    """

    def __init__(self, product: Node, dataflow: Dataflow) -> None:
        self._product = product
        self._dataflow = dataflow
        self._exprs: dict[Node, Expr] = {product: ACCUMULATOR}
        self._operands: dict[Operand, Expr] = {}
        # An input that something overwrites pins the product where it is.
        self._deadline = product if dataflow.volatile.intersection(product.all_input_nodes) else None

    def run(self) -> list[Node]:
        readers, seen = sorted(self._product.users), set(self._product.users)
        while readers:
            node = heapq.heappop(readers)
            try:
                self._exprs[node] = self._absorb(node)
            except UnsupportedProblem:
                self._deadline = self._deadline or node
                continue
            for reader in node.users.keys() - seen:
                seen.add(reader)
                heapq.heappush(readers, reader)
        return list(self._exprs)

    def close(self, members: list[Node]) -> Chain | None:
        """The chain of just these members, if a kernel can write what the rest of the graph reads of them."""
        read = [node for node in members if node.users.keys() - members] or members[-1:]
        trees = list(dict.fromkeys(self._exprs[node] for node in read))
        if len(trees) > 2 or any(example(node).dtype != example(self._product).dtype for node in read):
            return None
        # Inductor computes a pointwise result inside its reader for nothing, unless that reader is one of ours.
        later = [reader for node in read if self._exprs[node] != trees[0] for reader in node.users]
        if later and not any(reader.op == "output" or reader.target in FUNCTION_NAMES for reader in later):
            return None
        leaves = {leaf for tree in trees for leaf in tree.nodes()}
        used = {source: leaf for source, leaf in self._operands.items() if leaf in leaves}
        renumbered = {leaf: operand(position) for position, leaf in enumerate(used.values())}
        results = {node: trees.index(self._exprs[node]) for node in read}
        return Chain(tuple(members), results, tuple(tree.substitute(renumbered) for tree in trees), tuple(used))

    def _absorb(self, node: Node) -> Expr:
        _require(self._dataflow.region(node) == self._dataflow.region(self._product) and is_plain_tensor(node))
        result, product = example(node), example(self._product)
        _require(result.dtype in (*FLOATS, torch.bool) and result.device == product.device)
        _require(result.ndim == product.ndim and statically_known_true(sym_eq(result.shape, product.shape)))
        _require(not self._dataflow.volatile.intersection(node.all_input_nodes))
        if node.target is F.batch_norm:
            return self._batch_norm(node)
        if node.target in (torch.prelu, "prelu") and not node.kwargs:
            _require(node.args[0] in self._exprs and node.args[1] not in self._exprs)
            slope = self._operand(Operand(node.args[1], "channels"))  # type: ignore[arg-type]
            return lower(F.leaky_relu, (self._argument(node.args[0]), slope), {}).expr
        _require(node.op in ("call_function", "call_method") and is_pointwise(node.target))
        args = [self._argument(arg) for arg in node.args]
        return lower(node.target, args, {name: self._argument(arg) for name, arg in node.kwargs.items()}).expr

    def _batch_norm(self, node: Node) -> Expr:
        arguments = batch_norm_arguments(node)
        _require(arguments["input"] in self._exprs and not arguments["training"])
        scaled = lower("mul", (self._argument(arguments["input"]), self._operand(Operand(node, "scale"))), {})
        return lower("add", (scaled, self._operand(Operand(node, "shift"))), {}).expr

    def _argument(self, arg: Any) -> Any:
        if not isinstance(arg, Node):
            _require(not isinstance(arg, list | tuple))
            return arg
        if arg in self._exprs:
            return Value(self._exprs[arg], boolean=example(arg).dtype == torch.bool)
        if isinstance(example(arg), torch.SymFloat):
            return fixed_float(arg)
        return self._operand(Operand(arg, "tensor"))

    def _operand(self, wanted: Operand) -> Value:
        for source in wanted.sources:
            _require(is_plain_tensor(source) and source not in self._exprs)
            _require(example(source).dtype in FLOATS and example(source).device == example(self._product).device)
            _require(self._deadline is None or source < self._deadline)
        return Value(self._operands.setdefault(wanted, operand(len(self._operands))))


def fixed_float(arg: Any) -> float:
    """With dynamic shapes, Dynamo makes a module's floats symbolic too. Reading one guards the graph on its value."""
    value = example(arg)
    if isinstance(value, torch.SymFloat):  # one made from sizes would cost a kernel and a graph for each size
        from_floats = all(symbol.name.startswith("zf") for symbol in value.node.expr.free_symbols)
        _require(from_floats and value.node.hint is not None)
    return float(value)


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedProblem("the chain ends here")
