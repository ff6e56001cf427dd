"""Reverse-mode differentiation of epilogue trees."""

from collections.abc import Iterable

from .operations import OPERATIONS
from .tree import Expr, apply


def adjoints(seeds: Iterable[tuple[Expr, Expr]]) -> dict[Expr, Expr]:
    """Given (result, its gradient) pairs, the gradient of every node that the results depend on smoothly."""
    gradients: dict[Expr, Expr] = {}
    nodes: set[Expr] = set()

    def add(node: Expr, gradient: Expr) -> None:
        gradients[node] = gradients[node] + gradient if node in gradients else gradient

    for result, gradient in seeds:
        add(result, gradient)
        nodes.update(result.nodes())
    # A node's text holds its arguments', so longest first visits every user of a node before the node.
    for node in sorted(nodes, key=lambda node: (-len(node.text), node.text)):
        if node in gradients and (derivative := OPERATIONS[node.op].derivative):
            for arg, share in zip(node.args, derivative(apply, gradients[node], node, *node.args)):
                if share is not None:
                    add(arg, share)
    return gradients
