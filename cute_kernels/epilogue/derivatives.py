"""Reverse-mode differentiation of epilogue trees."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .operations import OPERATIONS
from .tree import Expr, apply, constant


class _Branch(NamedTuple):
    """One side of a `where`. Its gradient is masked only as it leaves the branch, since zero times infinity is NaN."""

    condition: Expr
    taken_if: bool

    def holds(self, node: Expr) -> bool:
        """Whether the node is inside the branch. Leaves, and nodes that the condition reads, are outside."""
        return bool(node.args) and node not in self.condition.nodes()

    def select(self, gradient: Expr) -> Expr:
        return apply("where", self.condition, *((gradient, 0.0) if self.taken_if else (0.0, gradient)))


def adjoints(seeds: Iterable[tuple[Expr, Expr]]) -> dict[Expr, Expr]:
    """Given (result, its gradient) pairs, the gradient of every leaf that the results depend on smoothly."""
    gradients: dict[Expr, dict[tuple[_Branch, ...], Expr]] = defaultdict(dict)  # split by enclosing branches
    nodes: set[Expr] = set()

    def add(node: Expr, gradient: Expr, branches: tuple[_Branch, ...]) -> None:
        for branch in branches:
            gradient = gradient if branch.holds(node) else branch.select(gradient)
        within, sums = tuple(branch for branch in branches if branch.holds(node)), gradients[node]
        sums[within] = sums[within] + gradient if within in sums else gradient

    for result, gradient in seeds:
        add(result, gradient, ())
        nodes.update(result.nodes())
    # A node's text contains its arguments' texts, so sorting longest first visits every user of a node before the node.
    for node in sorted(nodes, key=lambda node: (-len(node.text), node.text)):
        for branches, gradient in gradients[node].items():
            for arg, share, entered in _shares(node, gradient):
                add(arg, share, branches + entered)
    return {node: sums[()] for node, sums in gradients.items() if sums and not node.args}


def _shares(node: Expr, gradient: Expr) -> Iterator[tuple[Expr, Expr, tuple[_Branch, ...]]]:
    if node.op == "div" and node.args[0] == constant(1) and (base := _squared(node.args[1])):
        yield base, gradient * (node / base * -2), ()  # y**-2: going through y * y would overflow too early
        return
    derivative = OPERATIONS[node.op].derivative
    for position, share in enumerate(derivative(apply, gradient, node, *node.args) if derivative else ()):
        if share is None:
            continue
        arg, branch = node.args[position], _Branch(node.args[0], position == 1)
        if node.op == "where" and any(OPERATIONS[each.op].steep and branch.holds(each) for each in arg.nodes()):
            yield arg, gradient, (branch,)
        else:
            yield arg, share, ()


def _squared(node: Expr) -> Expr | None:
    return node.args[0] if node.op == "mul" and node.args[0] == node.args[1] else None
