"""Epilogues as data: expression trees over the float32 accumulator and operands."""

import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..stored import stored

# Every value is a float32. Comparisons give 1 or 0, `where` tests for non-zero, and `min` and `max` pass NaN on.
ARITY = {
    **dict.fromkeys(("accumulator", "operand", "constant"), 0),
    **dict.fromkeys(("neg", "abs", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos"), 1),
    **dict.fromkeys(("tanh", "erf", "sigmoid", "normal_cdf"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "min", "max", "lt", "le", "eq", "ne"), 2),
    "where": 3,
}
_COMMUTATIVE = {"add", "mul", "min", "max", "eq", "ne"}
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


@stored("expr")
@dataclass(frozen=True, eq=False)
class Expr:
    """A node. Commutative arguments are sorted, so `a + b` and `b + a` are one tree and share a kernel."""

    op: str
    args: tuple["Expr", ...] = ()
    leaf: int = 0  # an operand's position, or a constant's float32 bits (which tell -0 from 0, and equate NaNs)
    text: str = field(init=False)

    def __post_init__(self) -> None:
        if ARITY.get(self.op) != len(self.args) or not all(isinstance(arg, Expr) for arg in self.args):
            raise ValueError(f"{self.op!r} with {len(self.args)} arguments is not an epilogue operation")
        if not isinstance(self.leaf, int) or not 0 <= self.leaf < 2**32:
            raise ValueError(f"{self.leaf!r} is not an operand's position or a constant's bits")
        if self.op in _COMMUTATIVE:
            object.__setattr__(self, "args", tuple(sorted(self.args, key=str)))
        leaves = {"accumulator": "y", "operand": f"x{self.leaf}", "constant": f"{self.value:.9g}"}
        object.__setattr__(self, "text", leaves.get(self.op) or f"{self.op}({', '.join(map(str, self.args))})")

    @property
    def value(self) -> float:
        return struct.unpack("<f", struct.pack("<I", self.leaf))[0]

    def nodes(self) -> Iterator["Expr"]:
        yield self
        for arg in self.args:
            yield from arg.nodes()

    def substitute(self, replacements: dict["Expr", "Expr"]) -> "Expr":
        if self in replacements:
            return replacements[self]
        return Expr(self.op, tuple(arg.substitute(replacements) for arg in self.args), self.leaf)

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    def __add__(self, other: "Expr | float") -> "Expr":
        return apply("add", self, other)

    def __sub__(self, other: "Expr | float") -> "Expr":
        return apply("sub", self, other)

    def __mul__(self, other: "Expr | float") -> "Expr":
        return apply("mul", self, other)

    def __truediv__(self, other: "Expr | float") -> "Expr":
        return apply("div", self, other)


ACCUMULATOR = Expr("accumulator")


def operand(position: int) -> Expr:
    return Expr("operand", leaf=position)


def constant(value: float) -> Expr:
    if abs(value) >= _FLOAT32_OVERFLOW:
        value = math.inf if value > 0 else -math.inf
    return Expr("constant", leaf=struct.unpack("<I", struct.pack("<f", math.nan if value != value else value))[0])


def apply(op: str, *args: Expr | float) -> Expr:
    return Expr(op, tuple(arg if isinstance(arg, Expr) else constant(arg) for arg in args))


def _gelu_tanh(y: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    scale = 2 * math.sqrt(2 / math.pi)
    return y * apply("sigmoid", y * (y * y * (0.044715 * scale) + scale))


ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": lambda y: apply("max", y, 0.0),
    "gelu": lambda y: y * apply("normal_cdf", y),
    "gelu_tanh": _gelu_tanh,
    "silu": lambda y: y * apply("sigmoid", y),
}

# One expression for each tensor that a kernel writes.
Epilogue = tuple[Expr, ...]
IDENTITY: Epilogue = (ACCUMULATOR,)
