"""Sine and cosine. The argument is reduced by whole half turns, and a polynomial does the rest.

Float32 arithmetic counts the half turns of an argument up to 2^22. Larger ones are rare and take several times the
instructions, so a few arguments share one branch to a loop that reduces them in integers.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import pairwise
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32

from .assembly import Block, Register, inline, polynomial

# Minimax fit of sin(r) / r in r^2, for |r| <= 2. The margin over pi / 2 absorbs the error in counting half turns.
_SINE = (1.0, -0.16666614, 0.00833215379, -0.000197569592, 2.51289124e-06)
_PI_IN_PARTS = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits of a float32
_LARGE = 2.0**22
_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F  # 2^200 / (2 pi)
_TOGETHER = 8  # arguments that share a branch. Each holds a register until it is taken


def sines(arguments: Sequence[Float32], cosine: bool) -> list[Float32]:
    """The sine of each argument, or its cosine."""
    groups = (list(arguments[first : first + _TOGETHER]) for first in range(0, len(arguments), _TOGETHER))
    return [_emit(_sine_near_zero, [angle]) for group in groups for angle in _angles(group, cosine)]


@cute.jit
def _angles(values: list, cosine: cutlass.Constexpr) -> Any:
    """For each argument, an angle near zero whose sine is the result."""
    if _emit(_largest, values) > _LARGE:
        for _ in cutlass.range(len(values), unroll=1):  # registers cannot be indexed, so they rotate
            values = [*values[1:], _emit(_reduced, values[:1], cosine=cosine)]
    else:
        values = [_emit(_reduced_in_floats, [value], cosine=cosine) for value in values]
    return values


def _emit(function: Callable[..., Register], values: Sequence[Float32], **options: bool) -> Float32:
    return inline(_text(function, len(values), **options), "=f" + ",f" * len(values), values, [Float32])[0]


@cache
def _text(function: Callable[..., Register], count: int, **options: bool) -> str:
    block = Block()
    return block.text([function(*(block.emit("mov.f32", f"${1 + at}") for at in range(count)), **options)])


def _largest(*values: Register) -> Register:
    """The largest magnitude. A NaN is passed over, so that it cannot hide a large neighbour."""
    return reduce(lambda left, right: left.apply("max.f32", right), map(abs, values))


def _sine_near_zero(angle: Register) -> Register:
    return angle * polynomial(angle * angle, _SINE)


def _reduced(x: Register, cosine: bool) -> Register:
    large = abs(x).test("gt", _LARGE) & abs(x).test("lt", math.inf)
    return large.select(_reduced_in_integers(x, cosine), _reduced_in_floats(x, cosine))


def _reduced_in_floats(x: Register, cosine: bool) -> Register:
    rounded = x.fma(1 / math.pi, 0.5) + _ROUNDER if cosine else x.fma(1 / math.pi, _ROUNDER)
    half_turns = rounded - _ROUNDER - 0.5 if cosine else rounded - _ROUNDER
    for part in _PI_IN_PARTS:
        x = half_turns.fma(-part, x)
    return x.apply("xor.b32", rounded.apply("shl.b32", "31"))  # an odd count of half turns flips the sign


def _reduced_in_integers(x: Register, cosine: bool) -> Register:
    """Payne and Hanek's method: whole turns overflow out of a product, whose top 64 bits are the part of a turn."""
    mantissa = x.apply("and.b32", "0x7fffff").apply("or.b32", "0x800000")
    least, middle, most = _window(x.block.emit("sub.u32", "254", abs(x).apply("shr.u32", "23")))
    carried = mantissa.apply("mul.hi.u32", least)
    low = mantissa.apply("mad.lo.u32", middle, carried)
    high = mantissa.apply("mad.lo.u32", most, mantissa.apply("mul.hi.u32", middle))
    high = x.block.emit("selp.b32", high.apply("add.u32", "1"), high, low.apply("setp.lt.u32", carried))
    quarter_turn = "0x40000000"
    high = high.apply("add.u32", quarter_turn) if cosine else high
    sign = high.apply("add.u32", quarter_turn)  # its top bit says whether the nearest count of half turns is odd
    sign = sign if cosine else sign.apply("xor.b32", x)
    upper = low.apply("shf.l.wrap.b32", high, "1").apply("cvt.rn.f32.s32")
    lower = low.apply("shl.b32", "1").apply("cvt.rn.f32.u32")
    angle = lower.fma(2.0**-32, upper) * (math.pi * 2.0**-32)
    return angle.apply("xor.b32", sign.apply("and.b32", "0x80000000"))


def _window(shift: Register) -> list[Register]:
    """The three lowest words of `_TURNS_PER_RADIAN >> shift`, from the lowest, for a shift below 128."""
    words = [hex(_TURNS_PER_RADIAN >> first & 0xFFFFFFFF) for first in range(0, 224, 32)]
    chosen = [shift.block.emit("mov.b32", word) for word in words[:4]]
    for skipped in (1, 2, 3):
        beyond = shift.apply("setp.ge.u32", str(32 * skipped))
        chosen = [shift.block.emit("selp.b32", new, old, beyond) for new, old in zip(words[skipped:], chosen)]
    return [low.apply("shf.r.wrap.b32", high, shift) for low, high in pairwise(chosen)]
