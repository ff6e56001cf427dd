"""Adds nodes to a graph, each with the fake value that later passes and export expect of it."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .nodes import Extent, Shape, example, extents, first_input, operation, shape_of

aten = torch.ops.aten

_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")


class Builder:
    def __init__(self, graph: Graph, inductor: bool) -> None:
        self.graph = graph
        self.inductor = inductor  # whether it compiles the graph, which otherwise runs op by op
        self.added: set[Node] = set()
        self._inputs = graph.find_nodes(op="placeholder")
        self._fake_mode = detect_fake_mode([example(node) for node in graph.nodes])
        self._provenance: dict[str, Any] = {}

    @contextmanager
    def before(self, place: Node, origin: Node | None = None) -> Iterator[None]:
        """New nodes go before `place`, and by default count as coming from it."""
        with self.on_behalf_of(origin or place), self.graph.inserting_before(place):
            yield

    @contextmanager
    def on_behalf_of(self, origin: Node) -> Iterator[None]:
        """New nodes count as coming from the same line, module and stream."""
        outer = self._provenance
        self._provenance = {key: origin.meta[key] for key in _PROVENANCE if key in origin.meta}
        yield
        self._provenance = outer

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        node.meta.update(self._provenance, val=self.evaluate(node))
        self.added.add(node)
        return node

    def evaluate(self, node: Node) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), example)
        with self.faking():
            return node.target(*args, **kwargs)  # type: ignore[operator]

    @contextmanager
    def faking(self) -> Iterator[None]:
        assert self._fake_mode is not None
        with self._fake_mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
            yield

    def items(self, node: Node) -> list[Node]:
        return [self.call(operator.getitem, node, position) for position in range(len(example(node)))]

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        if example(node).dtype == dtype:
            return node
        if self.inductor:
            return self.call(torch.ops.prims.convert_element_type.default, node, dtype)
        return self.call(aten._to_copy.default, node, dtype=dtype)

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        if operation(node) == "permute":
            earlier: Any = node.args[1]
            node, order = first_input(node), [earlier[axis] % len(order) for axis in order]
        return node if list(order) == sorted(order) else self.call(aten.permute.default, node, list(order))

    def reshape(self, node: Node, shape: Shape) -> Node:
        while shape_of(node) != shape and operation(node) in ("view", "reshape", "_unsafe_view"):
            node = first_input(node)
        return node if shape_of(node) == shape else self.call(aten.reshape.default, node, self.sizes(shape))

    def matrix(self, node: Node) -> Node:
        """The node, or the one matrix that it repeats along its batch."""
        return node if example(node).ndim == 2 else self.call(aten.select.int, node, 0, 0)

    def sizes(self, shape: Shape) -> list[Node | int]:
        return [extent if isinstance(extent, int) else self._dynamic_size(extent) for extent in shape]

    def _dynamic_size(self, extent: Extent) -> Node:
        """Computed from the graph's inputs, so that it ties down no other node."""
        tracer, mark = GraphAppendingTracer(self.graph), self.graph.call_function(operator.pos, (0,))
        with self.graph.inserting_before(mark):
            start = mark.prev
            known = {symbol: Proxy(self._symbol(symbol), tracer) for symbol in extent.free_symbols}
            size = sympy_interp(PythonReferenceAnalysis, known, extent).node
        node = start.next
        while node is not mark:
            node.meta.update(self._provenance, val=self.evaluate(node))
            self.added.add(node)
            node = node.next
        self.graph.erase_node(mark)
        return size

    def _symbol(self, symbol: Extent) -> Node:
        for node in self._inputs:
            value = example(node)
            if isinstance(value, torch.SymInt) and extents([value]) == (symbol,):
                return node
        for node in self._inputs:
            if isinstance(example(node), torch.Tensor):
                for axis, extent in enumerate(shape_of(node)):
                    if not isinstance(extent, int) and extent.free_symbols == {symbol}:
                        return self._solved(self.graph.call_function(aten.sym_size.int, (node, axis)), extent, symbol)
        raise LookupError(f"no input of the graph gives the size {symbol}")

    def _solved(self, size: Node, extent: Extent, symbol: Extent) -> Node:
        """An exported program's input may have a size such as 4 * symbol + 1."""
        offset, step = int(extent.subs(symbol, 0)), int(extent.coeff(symbol))
        size = self.graph.call_function(operator.sub, (size, offset)) if offset else size
        return self.graph.call_function(operator.floordiv, (size, step)) if step > 1 else size
