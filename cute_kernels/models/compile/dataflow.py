"""Which nodes of a Dynamo graph can be treated as pure values, and so be moved and merged.

Dynamo ran every node on fake tensors. Their storages show what aliases what, and their version counters count the
writes, however those were spelled.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node

from ...ops.tracing.torch_operations import is_pointwise, may_return_input


def example(node: Any) -> Any:
    """The fake tensor or symbolic number that Dynamo found for a node. Any other argument stands for itself."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_plain_tensor(node: Any) -> bool:
    """Not sparse, nested, a subclass, or inside a transform such as vmap."""
    value = example(node)
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def hints(sizes: Sequence[Any]) -> tuple[int | None, ...]:
    """The sizes of this call, read without fixing the graph to them; None for one that depends on data."""
    return tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes)


class Dataflow:
    """Edits the graph so that each read of an updated tensor names the update, as in `h += skip; relu_(h)`.

    Such an update is then as good as pure, provided that nothing else can see the memory. Tensors whose memory changes
    in any other way are `volatile`.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._regions: dict[Node, int] = {}
        self._updates: set[Node] = set()
        self.volatile: set[Node] = set()

        holders: dict[int, list[Node]] = defaultdict(list)
        region = 0
        for node in graph.nodes:
            region += example(node) is None  # it is there for its effect, such as a change of grad mode or of stream
            self._regions[node] = region
            if is_plain_tensor(node):
                holders[example(node).untyped_storage()._cdata].append(node)
        uncounted = {written for node in graph.nodes for written in _uncounted_writes(node)}
        for nodes in holders.values():
            if uncounted.intersection(nodes) or not self._make_pure(nodes):
                self.volatile.update(nodes)

    def region(self, node: Node) -> int | None:
        """Nodes of one region run in the same grad mode, autocast state and stream."""
        return self._regions.get(node)

    def protect_updates(self) -> None:
        """Gives each remaining update a copy to write to, as its target may now be shared. Inductor drops the copy."""
        for node in list(self._graph.nodes):
            if node in self._updates:
                with self._graph.inserting_before(node):
                    node.update_arg(0, self._graph.call_method("clone", node.args[:1]))

    def _make_pure(self, holders: list[Node]) -> bool:
        """`holders` are all the nodes of one storage, in order. Returns whether they can now be read as values."""
        if any(example(node).is_inference() for node in holders):
            return False  # these count no versions
        writes = max(example(node)._version for node in holders)
        same = [node for node in holders[1:] if node.args and example(node.args[0]) is example(node)]
        idle = [node for node in same if may_return_input(node.target)]
        updates = [node for node in same if is_pointwise(node.target) and node not in idle]
        if writes:
            private = holders[0].op not in ("placeholder", "get_attr") and len(idle) + len(updates) == len(holders) - 1
            if not private or writes != len(updates) or len({self.region(node) for node in holders}) > 1:
                return False
        for node in idle:
            node.replace_all_uses_with(node.all_input_nodes[0])
            self._graph.erase_node(node)
        for earlier, update in zip([holders[0], *updates], updates):
            for user in list(earlier.users):
                if user > update:
                    user.replace_input_with(earlier, update)
        self._updates.update(updates)
        return True


def _uncounted_writes(node: Node) -> list[Node]:
    """The arguments that a node may write to without moving their version counters."""
    if node.target is torch.nn.functional.batch_norm:
        arguments = batch_norm_arguments(node)
        return [arguments["running_mean"], arguments["running_var"]] if arguments["training"] else []
    target = node.target
    overloads = [target]
    if isinstance(target, torch._ops.OpOverloadPacket):
        overloads = [getattr(target, name) for name in target.overloads()]
    mutable = any(isinstance(overload, torch._ops.OpOverload) and overload._schema.is_mutable for overload in overloads)
    return node.all_input_nodes if mutable or (example(node) is None and node.op != "output") else []


def batch_norm_arguments(node: Node) -> dict[str, Any]:
    names = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
    return {"weight": None, "bias": None, "training": False, "eps": 1e-5, **dict(zip(names, node.args)), **node.kwargs}
