"""Epilogues in workload files: `{"max": [{"add": ["y", "x0"]}, 0]}`.

A file can only select from the operations of `epilogue.OPERATIONS` and give numbers. None of its text is compiled.
"""

import math
import re
import reprlib
from typing import Any

from ..epilogue import ACCUMULATOR, ARITY, GATE, Expr, Result, constant, operand, scalar
from ..epilogue.results import REDUCTIONS
from ..epilogue.tree import MAX_DEPTH
from .fields import dtype_named, fields_of, fold, is_whole, one_of

MAX_NODES = 10_000
_OPERATIONS = tuple(op for op, arity in ARITY.items() if arity)


def epilogue_to_json(epilogue: tuple[Expr | Result, ...]) -> Any:
    trees = [_result_to_json(each) for each in epilogue]
    return trees[0] if len(trees) == 1 else trees


def epilogue_from_json(data: Any, field: str = "epilogue") -> tuple[Expr | Result, ...]:
    """One tree, or a list with one for each result."""
    reader = _Reader()
    try:
        return tuple(reader.result(tree) for tree in (data if isinstance(data, list) else [data]))
    except ValueError as error:
        raise ValueError(f"{field}: {error}") from error


def _result_to_json(result: Expr | Result) -> Any:
    if isinstance(result, Expr):
        return _to_json(result)
    fields = {"value": _to_json(result.expression), "dtype": result.dtype}
    if result.finish:
        fields |= {"over": result.over, "finish": _to_json(result.finish)}
    return fields | ({"group": result.group} if result.group > 1 else {})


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

    def result(self, data: Any) -> Expr | Result:
        """A tree, or a result with a type or a reduction of its own: `{"value": "y", "dtype": "float32"}`."""
        if not isinstance(data, dict) or "value" not in map(fold, data):
            return self.read(data, 1)
        fields = fields_of(data, ("value", "dtype", "over", "finish", "group"), ("value", "dtype"))
        over = one_of("over", fields["over"], REDUCTIONS) if "over" in fields else ""
        finish = self.read(fields["finish"], 1) if "finish" in fields else None
        return Result(self.read(fields["value"], 1), dtype_named(fields["dtype"]), over, finish, fields.get("group", 1))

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
    if name in ("sum", "mean", "variance"):
        return Expr(name)
    if name in ("inf", "-inf", "nan"):
        return constant(float(name))
    if re.fullmatch(r"[xs][0-9]{1,3}", name):
        return (operand if name[0] == "x" else scalar)(int(name[1:]))
    raise ValueError(
        f'{reprlib.repr(data)} is not "y", an operand such as "x0", a number, or an operation such as {{"abs": ["y"]}}'
    )
