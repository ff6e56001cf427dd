"""Epilogues in workload files: `{"max": [{"add": ["y", "x0"]}, 0]}`.

A file can only select from the operations of `epilogue.OPERATIONS` and give numbers. None of its text is compiled.
"""

import math
import re
import reprlib
from typing import Any

from ..epilogue import ACCUMULATOR, ARITY, GATE, Epilogue, Expr, constant, operand, scalar
from ..epilogue.tree import MAX_DEPTH
from .fields import fields_of, fold, is_whole

MAX_NODES = 10_000
_OPERATIONS = tuple(op for op, arity in ARITY.items() if arity)


def epilogue_to_json(epilogue: Epilogue) -> Any:
    trees = [_to_json(expr) for expr in epilogue]
    return trees[0] if len(trees) == 1 else trees


def epilogue_from_json(data: Any) -> Epilogue:
    """One tree, or a list with one for each result."""
    reader = _Reader()
    try:
        return tuple(reader.read(tree, 1) for tree in (data if isinstance(data, list) else [data]))
    except ValueError as error:
        raise ValueError(f"epilogue: {error}") from error


def _to_json(expr: Expr) -> Any:
    if expr.args:
        return {expr.op: [_to_json(arg) for arg in expr.args]}
    if expr.op != "constant" or not math.isfinite(expr.value):
        return expr.text
    spellings = (float(f"{expr.value:.{digits}g}") for digits in range(1, 10))
    return next(number for number in spellings if constant(number) == expr)


class _Reader:
    def __init__(self) -> None:
        self._nodes = 0

    def read(self, data: Any, depth: int) -> Expr:
        self._nodes += 1
        if depth > MAX_DEPTH or self._nodes > MAX_NODES:
            raise ValueError(f"it may be at most {MAX_DEPTH} levels deep, with at most {MAX_NODES} nodes")
        if not isinstance(data, dict):
            return _leaf(data)
        for name in map(fold, data):
            if name not in _OPERATIONS:
                raise ValueError(f"{reprlib.repr(name)} is not an operation; choose from {', '.join(_OPERATIONS)}")
        fields = fields_of(data, _OPERATIONS)
        if len(fields) != 1:
            raise ValueError(f"a node must name one operation and its arguments, not {reprlib.repr(list(data))}")
        ((op, arguments),) = fields.items()
        arguments = arguments if isinstance(arguments, list) else [arguments]
        if len(arguments) != ARITY[op]:
            raise ValueError(f"{op} takes {ARITY[op]} arguments, not {len(arguments)}")
        return Expr(op, tuple(self.read(argument, depth + 1) for argument in arguments))


def _leaf(data: Any) -> Expr:
    if is_whole(data) or isinstance(data, float):
        return constant(data)
    name = data.strip().lower() if isinstance(data, str) else ""
    if name in ("y", "g"):
        return ACCUMULATOR if name == "y" else GATE
    if name in ("inf", "-inf", "nan"):
        return constant(float(name))
    if re.fullmatch(r"[xs][0-9]{1,3}", name):
        return (operand if name[0] == "x" else scalar)(int(name[1:]))
    raise ValueError(
        f'{reprlib.repr(data)} is not "y", an operand such as "x0", a number, or an operation such as {{"abs": ["y"]}}'
    )
