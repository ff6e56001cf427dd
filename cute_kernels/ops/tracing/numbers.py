"""An epilogue's numbers, compiled in as constants or passed at launch as scalars."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch

from ...epilogue import OPERATIONS, Epilogue, Expr, apply, constant, scalar
from ...epilogue.operations import LONGEST_PRODUCT
from .torch_operations import OPERATIONS as LOWERINGS

_COMPILED_VALUES = 2
_ARITHMETIC = ("add", "sub", "mul", "div", "pow")


def keeps_changing(function: Any, epilogue: Epilogue) -> bool:
    """Whether the function gave this tree with two other sets of numbers first. Those two stay compiled in."""
    code: Any = getattr(function, "__code__", type(function))
    first = _first_seen(code, with_scalars(epilogue)[0])
    if epilogue not in first and len(first) < _COMPILED_VALUES:
        first.append(epilogue)
    return epilogue not in first


@lru_cache(maxsize=1024)
def _first_seen(code: Hashable, general: Epilogue) -> list[Epilogue]:
    return []


@lru_cache(maxsize=1024)
def with_scalars(epilogue: Epilogue) -> tuple[Epilogue, tuple[float, ...]]:
    """The tree that serves all values of its constants, and their values here. `epilogue` must have no scalar.

    Positions follow the tree's shape alone, although the order of commutative arguments depends on their values.
    """
    shapes: dict[Expr, str] = {}
    for node in (node for expr in epilogue for node in expr.nodes()):
        args = ["s" if _is_free(node, place) else shapes[arg] for place, arg in enumerate(node.args)]
        args = sorted(args) if OPERATIONS[node.op].commutative else args
        shapes[node] = f"{node.op}({','.join(args)})" if args else node.text
    values: list[float] = []
    done: dict[Expr, Expr] = {}

    def passed(number: Expr) -> Expr:
        values.append(number.value)
        return scalar(len(values) - 1)

    def visit(node: Expr) -> Expr:
        if node.args and node not in done:
            free = {place: passed(arg) for place, arg in enumerate(node.args) if _is_free(node, place)}
            below = {arg: visit(arg) for arg in sorted(node.args, key=shapes.__getitem__)}
            done[node] = Expr(node.op, tuple(free.get(place, below[arg]) for place, arg in enumerate(node.args)))
        return done.get(node, node)

    return tuple([passed(expr) if expr.op == "constant" else visit(expr) for expr in epilogue]), tuple(values)


def _is_free(node: Expr, place: int) -> bool:
    """Whether that argument is a constant that neither the kernel nor the gradient makes special use of."""
    arg = node.args[place]
    if arg.op != "constant":
        return False
    if node.op == "pow" and place == 1:
        return not (arg.value.is_integer() and abs(arg.value) <= LONGEST_PRODUCT) and abs(arg.value) != 0.5
    return arg != constant(0) or node.op in _ARITHMETIC  # a ReLU's gradient reads its result


def with_constants(epilogue: Epilogue, values: Sequence[float]) -> Epilogue:
    """The tree that tracing gives for plain numbers: it folds them, drops a factor of 1 and multiplies powers out."""
    terms: dict[Expr, Expr | float] = {}
    for node in (node for expr in epilogue for node in expr.nodes()):
        args = [terms[arg] for arg in node.args]
        if node.op == "scalar":
            terms[node] = values[node.leaf]
        elif node.op == "neg" and isinstance(args[0], float):
            terms[node] = -args[0]
        elif node.op in ("mul", "div", "pow") and any(isinstance(arg, float) for arg in args):
            terms[node] = _plain(LOWERINGS[node.op](*map(_plain, args)))
        else:
            terms[node] = apply(node.op, *args) if args else node
    return tuple(term if isinstance(term, Expr) else constant(term) for term in map(terms.__getitem__, epilogue))


def _plain(term: Expr | float) -> Expr | float:
    return term.value if isinstance(term, Expr) and term.op == "constant" else term


def host_scalars(values: Sequence[float]) -> Sequence[torch.Tensor]:
    """As the ops take them."""
    return torch.tensor(values, dtype=torch.float32, device="cpu").unbind()
