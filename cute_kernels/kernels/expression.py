"""Epilogue expressions as instructions. Only the sine and the cosine have a branch.

The special-function unit's results are good to about 2^-22, but only in absolute terms for the logarithm and the sine,
and subtracting from them cancels. Polynomials take over wherever that would show in a 16-bit result.

`cute.math` serves worse. Its exact functions take 1.5 to 7 times the instructions (`erf` alone ties), and `sin`, `pow`
and `sqrt` branch for each element. Its fast `log`, `erf` and `sqrt` lose all accuracy for small arguments.
A tanh GELU traces 7 times as slowly.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

from cutlass import Float32

from ..epilogue import Epilogue, Expr, operand
from ..epilogue.operations import LONGEST_PRODUCT, SINES
from .assembly import Block, Register, inline, polynomial
from .sine import sines

_LOG2_E = math.log2(math.e)
_NEAR_ZERO = 0.125  # below this a short Taylor series is as good as float32, and above it cancelling costs three bits

# Minimax fit of log2(normal_cdf(-a)) on [0, 13.2], where it underflows. The tail's relative error is 2^-16.8 up to
# 5.6, where float16 ends, and 2^-13.8 after. The polynomial keeps falling beyond the range, so it needs no clamp.
_LOG2_NORMAL_TAIL = (
    *(-1.0, -1.15130342, -0.458146079, -0.054470259, 0.00887296116),
    *(-0.00106718948, 8.97045463e-05, -4.92318795e-06, 1.57221984e-07, -2.2040538e-09),
)


def evaluate_runs(
    expressions: Epilogue,
    accumulators: Sequence[Any],
    operands: Sequence[Sequence[Any] | None],
    gates: Sequence[Any] | None = None,
    scalars: Sequence[Any] = (),
) -> list:
    """A run of Float32 values for each expression, from a run of accumulators, of gates and of each operand.

    An input that no expression reads may be None.
    """
    sine = next((node for expr in expressions for node in expr.nodes() if node.op in SINES), None)
    if sine is not None:  # its branch serves several elements, so it runs first and becomes one more operand
        (arguments,) = evaluate_runs(sine.args, accumulators, operands, gates, scalars)
        rest = tuple(expr.substitute({sine: operand(len(operands))}) for expr in expressions)
        return evaluate_runs(rest, accumulators, [*operands, sines(arguments, sine.op == "cos")], gates, scalars)
    elements = zip(accumulators, *(repeat(None) if run is None else run for run in (gates, *operands)))
    return list(zip(*(_evaluate(expressions, total, values, gate, scalars) for total, gate, *values in elements)))


def _evaluate(
    expressions: Epilogue, accumulator: Any, operands: Sequence[Any], gate: Any, scalars: Sequence[Any]
) -> list:
    inputs = {"accumulator": (accumulator,), "gate": (gate,), "operand": operands, "scalar": scalars}

    def value_of(leaf: Expr) -> Any:
        return Float32(inputs[leaf.op][leaf.leaf])

    if all(map(_is_input, expressions)):
        return [value_of(leaf) for leaf in expressions]
    text, leaves = _assemble(expressions)
    constraints = ",".join(["=f"] * len(expressions) + ["f"] * len(leaves))
    return inline(text, constraints, [value_of(leaf) for leaf in leaves], [Float32] * len(expressions))


def _is_input(expr: Expr) -> bool:
    return not expr.args and expr.op != "constant"


@lru_cache(maxsize=64)
def _assemble(expressions: Epilogue) -> tuple[str, tuple[Expr, ...]]:
    block = Block()
    values: dict[Expr, Register] = {}
    leaves: list[Expr] = []

    def visit(expr: Expr) -> Register:
        if expr in values:
            return values[expr]
        if _is_input(expr):
            values[expr] = block.emit("mov.f32", f"${len(expressions) + len(leaves)}")
            leaves.append(expr)
        elif expr.op == "constant":
            values[expr] = block.constant(expr.value)
        else:
            values[expr] = _OPERATIONS[expr.op](*map(visit, expr.args))
        return values[expr]

    return block.text([visit(expr) for expr in expressions]), tuple(leaves)


def _exp(x: Register) -> Register:
    return (x * _LOG2_E).apply("ex2.approx.f32")


def _expm1(x: Register) -> Register:
    series = x * polynomial(x, [1 / math.factorial(n) for n in range(1, 6)])
    return abs(x).test("lt", _NEAR_ZERO).select(series, _exp(x) - 1.0)


def _logarithm(x: Register, x_minus_one: Register) -> Register:
    series = x_minus_one * polynomial(x_minus_one, [(-1) ** n / (n + 1) for n in range(6)])
    return abs(x_minus_one).test("lt", _NEAR_ZERO).select(series, x.apply("lg2.approx.f32") * math.log(2))


def _log(x: Register) -> Register:
    return _logarithm(x, x - 1.0)


def _logistic(x: Register, scale: float) -> Register:
    """1 / (1 + exp(-scale * x)). Keeping subnormal results would double its length."""
    return ((x * (-scale * _LOG2_E)).apply("ex2.approx.ftz.f32") + 1.0).apply("rcp.approx.ftz.f32")


def _tanh(x: Register) -> Register:
    series = x * polynomial(x * x, (1.0, -1 / 3, 2 / 15))
    return abs(x).test("lt", _NEAR_ZERO).select(series, _logistic(x, 2.0).fma(2.0, -1.0))


def _normal_tail(distance: Register) -> Register:
    return polynomial(distance, _LOG2_NORMAL_TAIL).apply("ex2.approx.ftz.f32")


def _normal_cdf(x: Register) -> Register:
    tail = _normal_tail(abs(x))
    return x.test("lt", 0.0).select(tail, 1.0 - tail)


def _erf(x: Register) -> Register:
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(5)]
    far = x.apply("copysign.f32", _normal_tail(abs(x) * math.sqrt(2)).fma(-2.0, 1.0))
    return abs(x).test("lt", 0.5).select(x * polynomial(x * x, terms), far)


def _whole_power(base: Register, exponent: int) -> Register:
    if exponent < 0:
        return _whole_power(base.apply("rcp.approx.f32"), -exponent)
    if exponent < 2:
        return base if exponent else base.block.constant(1.0)
    root = _whole_power(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root


def _pow(base: Register, exponent: Register) -> Register:
    known = exponent.constant
    if known is not None and known.is_integer() and abs(known) <= LONGEST_PRODUCT:
        return _whole_power(base, int(known))
    if known in (0.5, -0.5):  # as in torch, which differs from C at -0 and -inf
        return base.apply("sqrt.approx.f32" if known == 0.5 else "rsqrt.approx.f32")

    whole = exponent.apply("cvt.rzi.f32.f32")
    odd = exponent.test("eq", whole) & exponent.test("ne", (exponent * 0.5).apply("cvt.rzi.f32.f32") * 2.0)
    unit = abs(base).test("eq", 1.0) | exponent.test("eq", 0.0)  # whatever the other is, even NaN
    magnitude = unit.select(1.0, _exp(exponent * _log(abs(base))))
    undefined = base.test("lt", 0.0) & base.test("gt", -math.inf) & exponent.test("neu", whole)
    return undefined.select(math.nan, odd.select(base.apply("copysign.f32", magnitude), magnitude))


def _instruction(opcode: str) -> Callable[..., Register]:
    return lambda first, *others: first.apply(opcode, *others)


def _comparison(relation: str) -> Callable[..., Register]:
    return lambda left, right: left.test(relation, right).select(1.0, 0.0)


_OPERATIONS: dict[str, Callable[..., Register]] = {
    "neg": operator.neg,
    "abs": abs,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": lambda x: _logarithm(x + 1.0, x),
    "sqrt": _instruction("sqrt.approx.f32"),
    "rsqrt": _instruction("rsqrt.approx.f32"),
    "tanh": _tanh,
    "erf": _erf,
    "sigmoid": lambda x: _logistic(x, 1.0),
    "normal_cdf": _normal_cdf,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _instruction("div.full.f32"),  # the correctly rounded division calls a subroutine
    "pow": _pow,
    "min": _instruction("min.NaN.f32"),
    "max": _instruction("max.NaN.f32"),
    "lt": _comparison("lt"),
    "le": _comparison("le"),
    "eq": _comparison("eq"),
    "ne": _comparison("neu"),
    "where": lambda condition, if_true, if_false: condition.test("neu", 0.0).select(if_true, if_false),
}
