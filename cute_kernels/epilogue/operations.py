"""An epilogue's operations. Their instructions are in kernels/expression.py, and their cost in planning/.

Every value is a float32. Comparisons give 1 or 0, `where` tests for non-zero, and `min` and `max` pass NaN on.
Derivatives follow torch's conventions at ties and edges.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

Node = Any  # an Expr, whose module imports this one
Build = Callable[..., Node]  # makes a node from an operation's name and its arguments

NUMBERS = ("constant", "scalar")
SINES = frozenset({"sin", "cos"})  # the only operations whose code has a branch, which costs registers
LONGEST_PRODUCT = 16  # a constant whole power up to this is multiplied out


class Operation(NamedTuple):
    arity: int
    # From (build, the result's gradient, the result, *arguments) to each argument's gradient, or None for zero.
    derivative: Callable[..., tuple[Node | None, ...]] | None = None
    commutative: bool = False
    steep: bool = False  # its slope can be infinite, or undefined, where its arguments are finite
    light: bool = False  # known to fit in the registers that a depthwise kernel has left at full occupancy
    torch_name: str | None = None  # under `torch.`, where it is not the operation's own


def _unless(f: Build, condition: Node, gradient: Node) -> Node:
    """Zeroes the gradient where the condition holds. It selects, because multiplying an infinite gradient gives NaN."""
    return f("where", condition, 0.0, gradient)


def _extremum(f: Build, gradient: Node, result: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """The gradients of min and max.

    A tie with a number gives 0, as in ReLU; any other is halved, as in torch.maximum.
    """

    def below(op: str, x: Node, y: Node) -> Node:
        return f(op, x, y) if result.op == "max" else f(op, y, x)

    def share(own: Node, rival: Node) -> Node:
        if rival.op in NUMBERS:
            return _unless(f, below("le", result, rival), gradient)  # reads the result, which may be saved anyway
        return _unless(f, below("lt", own, rival), f("where", f("eq", own, rival), gradient * 0.5, gradient))

    return share(a, b), share(b, a)


def _power(f: Build, gradient: Node, result: Node, base: Node, exponent: Node) -> tuple[Node | None, Node | None]:
    if exponent.op == "constant":
        lowered = base if exponent.value == 2 else f("pow", base, exponent.value - 1)
        return gradient * (exponent * lowered) if exponent.value else None, None
    flat_in_exponent = f("eq", base, 0.0) * f("le", 0.0, exponent)
    return (
        _unless(f, f("eq", exponent, 0.0), gradient * (exponent * f("pow", base, exponent - 1))),
        gradient * _unless(f, flat_in_exponent, result * f("log", base)),
    )


def _function(slope: Callable[[Build, Node, Node], Node], **facts: Any) -> Operation:
    """A one-argument operation, from its slope as a function of its result `r` and its argument `x`."""
    return Operation(1, lambda f, g, r, x: (g * slope(f, r, x),), **facts)


OPERATIONS = {
    **dict.fromkeys(("accumulator", "gate", "operand", *NUMBERS), Operation(0, light=True)),
    **dict.fromkeys(("sum", "mean", "variance"), Operation(0)),
    "neg": Operation(1, lambda f, g, r, x: (f("neg", g),)),
    "abs": Operation(1, lambda f, g, r, x: (g * (f("lt", 0.0, x) - f("lt", x, 0.0)),)),
    "exp": _function(lambda f, r, x: r, steep=True),
    "expm1": _function(lambda f, r, x: f("exp", x), steep=True),
    "log": Operation(1, lambda f, g, r, x: (g / x,), steep=True),
    "log1p": Operation(1, lambda f, g, r, x: (g / (x + 1),), steep=True),
    "sqrt": Operation(1, lambda f, g, r, x: (g / (r * 2),), steep=True),
    "rsqrt": _function(lambda f, r, x: r * r * r * -0.5, steep=True),
    "sin": _function(lambda f, r, x: f("cos", x)),
    "cos": _function(lambda f, r, x: f("neg", f("sin", x))),
    "tanh": _function(lambda f, r, x: f("sub", 1, r * r)),
    "erf": _function(lambda f, r, x: f("exp", f("neg", x * x)) * (2 / math.sqrt(math.pi))),
    "sigmoid": _function(lambda f, r, x: r * f("sub", 1, r), light=True),
    "normal_cdf": _function(
        lambda f, r, x: f("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi)), light=True, torch_name="special.ndtr"
    ),
    "add": Operation(2, lambda f, g, r, a, b: (g, g), commutative=True, light=True),
    "sub": Operation(2, lambda f, g, r, a, b: (g, f("neg", g))),
    "mul": Operation(2, lambda f, g, r, a, b: (g * b, g * a), commutative=True, light=True),
    "div": Operation(2, lambda f, g, r, a, b: (g / b, f("neg", g) * (r / b)), steep=True),
    "pow": Operation(2, _power, steep=True),
    "min": Operation(2, _extremum, commutative=True, torch_name="minimum"),
    "max": Operation(2, _extremum, commutative=True, light=True, torch_name="maximum"),
    "lt": Operation(2),
    "le": Operation(2),
    "eq": Operation(2, commutative=True),
    "ne": Operation(2, commutative=True),
    "where": Operation(3, lambda f, g, r, test, a, b: (None, f("where", test, g, 0.0), _unless(f, test, g))),
}
ARITY = {name: operation.arity for name, operation in OPERATIONS.items()}
