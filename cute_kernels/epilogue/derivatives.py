"""Reverse-mode differentiation of epilogue trees, with torch's conventions at ties and edges."""

import math
from collections.abc import Callable, Iterable

from .tree import Expr, apply, constant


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
        if node in gradients and node.op in _RULES:
            for arg, share in zip(node.args, _RULES[node.op](gradients[node], node, *node.args)):
                if share is not None:
                    add(arg, share)
    return gradients


def _neg(x: Expr) -> Expr:
    return apply("neg", x)


def _unless(condition: Expr, gradient: Expr) -> Expr:
    """Selects and does not multiply, so that an infinite gradient gives 0 and not NaN."""
    return apply("where", condition, 0.0, gradient)


def _extremum(gradient: Expr, result: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """A tie with a constant passes nothing on, as in ReLU and hardtanh. Any other is halved, as in torch.maximum."""

    def below(op: str, x: Expr, y: Expr) -> Expr:
        return apply(op, x, y) if result.op == "max" else apply(op, y, x)

    def share(own: Expr, rival: Expr) -> Expr:
        if rival.op == "constant":
            return _unless(below("le", result, rival), gradient)  # reads the result, which may be saved anyway
        return _unless(below("lt", own, rival), apply("where", apply("eq", own, rival), gradient * 0.5, gradient))

    return share(a, b), share(b, a)


def _power(gradient: Expr, result: Expr, base: Expr, exponent: Expr) -> tuple[Expr | None, Expr | None]:
    if exponent.op == "constant":
        lowered = base if exponent.value == 2 else apply("pow", base, exponent.value - 1)
        return gradient * (exponent * lowered) if exponent.value else None, None
    flat_in_exponent = apply("eq", base, 0.0) * apply("le", 0.0, exponent)
    return (
        _unless(apply("eq", exponent, 0.0), gradient * (exponent * apply("pow", base, exponent - 1))),
        gradient * _unless(flat_in_exponent, result * apply("log", base)),
    )


# From (the result's gradient, the result, *arguments) to each argument's gradient. Comparisons have none.
_RULES: dict[str, Callable[..., tuple[Expr | None, ...]]] = {
    "neg": lambda g, r, x: (_neg(g),),
    "abs": lambda g, r, x: (g * (apply("lt", 0.0, x) - apply("lt", x, 0.0)),),
    "exp": lambda g, r, x: (g * r,),
    "expm1": lambda g, r, x: (g * apply("exp", x),),
    "log": lambda g, r, x: (g / x,),
    "log1p": lambda g, r, x: (g / (x + 1),),
    "sqrt": lambda g, r, x: (g / (r * 2),),
    "rsqrt": lambda g, r, x: (g * (r * r * r * -0.5),),
    "sin": lambda g, r, x: (g * apply("cos", x),),
    "cos": lambda g, r, x: (g * _neg(apply("sin", x)),),
    "tanh": lambda g, r, x: (g * (constant(1) - r * r),),
    "erf": lambda g, r, x: (g * (apply("exp", _neg(x * x)) * (2 / math.sqrt(math.pi))),),
    "sigmoid": lambda g, r, x: (g * (r * (constant(1) - r)),),
    "normal_cdf": lambda g, r, x: (g * (apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))),),
    "add": lambda g, r, a, b: (g, g),
    "sub": lambda g, r, a, b: (g, _neg(g)),
    "mul": lambda g, r, a, b: (g * b, g * a),
    "div": lambda g, r, a, b: (g / b, _neg(g) * (r / b)),
    "pow": _power,
    "min": _extremum,
    "max": _extremum,
    "where": lambda g, r, condition, a, b: (None, apply("where", condition, g, 0.0), _unless(condition, g)),
}
