"""Floating-point arithmetic. Approximate instructions give the exact result, rounded: their error is not modelled."""

import operator

import numpy as np

from ..decoding import instruction, lanewise
from ..values import BITS, FLOATS

_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
    "mad": lambda a, b, c: a * b + c,
    "rcp": lambda a: 1 / a,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
_EXACT_IN_FLOAT32 = ("add", "sub", "mul", "div", "rcp", "sqrt")  # numpy rounds these correctly by itself
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


def rounded(exact, dtype, mode):
    """`exact` in a narrower type, under one of PTX's rounding modifiers."""
    nearest = exact.astype(dtype)
    if mode in (None, "rn"):
        return nearest
    wrong_side = {"rz": abs(nearest) > abs(exact), "rm": nearest > exact, "rp": nearest < exact}[mode]
    towards = np.array({"rz": 0, "rm": -np.inf, "rp": np.inf}[mode], dtype)
    return np.where(wrong_side, np.nextafter(nearest, towards), nearest)


def flushed(a):
    return np.where(abs(a) < _SMALLEST_NORMAL, a * 0, a)


def finishing(ins, function, kind):
    """Adds the effects of .ftz, .sat and .relu to a function whose result has type `kind`."""
    flush, saturate, rectify = ins.has("ftz") and kind == "f32", ins.has("sat"), ins.has("relu")
    if not (flush or saturate or rectify):
        return function

    def finished(*operands):
        value = flushed(function(*map(flushed, operands))) if flush else function(*operands)
        if saturate:
            return np.fmin(np.fmax(value, 0), 1)
        return np.maximum(value, 0) if rectify else value

    return finished


@instruction(*_ARITHMETIC, types=FLOATS, modifiers="rn rz rm rp ftz sat relu approx full")
def _arithmetic(ins):
    function, mode = _ARITHMETIC[ins.name], ins.has("rz", "rm", "rp")
    if mode and ins.type != "f32":
        raise ins.unsupported("directed rounding is simulated for f32 only")
    if ins.type == "f64" or (ins.name in _EXACT_IN_FLOAT32 and not mode):
        return lanewise(ins, finishing(ins, function, ins.type))

    def through_float64(first, *others):
        return rounded(function(first.astype(np.float64), *others), np.float32, mode)

    return lanewise(ins, finishing(ins, through_float64, ins.type))


@instruction("min", "max", types=FLOATS, modifiers="ftz NaN")
def _extreme(ins):
    """Without .NaN, a number beats a NaN."""
    ignoring, keeping = (np.fmin, np.minimum) if ins.name == "min" else (np.fmax, np.maximum)
    pick = keeping if ins.has("NaN") else ignoring
    function = pick if len(ins.operands) == 3 else lambda a, b, c: pick(pick(a, b), c)
    return lanewise(ins, finishing(ins, function, ins.type))


@instruction("neg", "abs", types=FLOATS, modifiers="ftz")
def _sign(ins):
    return lanewise(ins, finishing(ins, np.negative if ins.name == "neg" else np.abs, ins.type))


@instruction("copysign", types=FLOATS)
def _copy_sign(ins):
    return lanewise(ins, lambda sign, magnitude: np.copysign(magnitude, sign))


_CLASSES = {"finite": np.isfinite, "infinite": np.isinf, "number": lambda a: a == a, "notanumber": np.isnan}


@instruction("testp", types=[kind for kind in FLOATS if BITS[kind] >= 32], modifiers=" ".join(_CLASSES))
def _classify(ins):
    return lanewise(ins, _CLASSES[ins.has(*_CLASSES)], result="pred")
