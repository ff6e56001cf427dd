"""A count, with the sums and the centred squares of some values, and how such sets merge."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32

from ..epilogue import MEAN, SUM, VARIANCE, Expr, operand
from .assembly import inline
from .expression import evaluate_runs

Table = Sequence[Sequence[Any]]  # lines of values. A line counts if it is `live`: a predicate, or True


def only(wanted: Any, value: Any) -> Float32:
    """The value, or zero. It selects, since a factor of zero would let a NaN through."""
    return Float32(value if wanted is True else cutlass.select_(wanted, Float32(value), Float32(0.0)))


def total(values: Iterable[Any]) -> Any:
    return reduce(add, values)


def sum_of_lines(live: Sequence[Any], lines: Table) -> list:
    """One sum for each position in a line."""
    sums = [only(live[0], value) for value in lines[0]]
    for wanted, line in zip(live[1:], lines[1:]):
        sums = _update(sums, wanted, "add.f32 {own}, {own}, {value};", line)
    return sums


def squares_of_lines(live: Sequence[Any], lines: Table, means: Sequence[Any]) -> list:
    """One sum of squared deviations from `means` for each position in a line."""
    squares = [Float32(0.0)] * len(means)
    for wanted, line in zip(live, lines):
        gaps = [value - mean for value, mean in zip(line, means)]
        squares = _update(squares, wanted, "fma.rn.f32 {own}, {value}, {value}, {own};", gaps)
    return squares


def _update(totals: list, wanted: Any, instruction: str, values: Sequence[Any]) -> list:
    """Applies the instruction to each total under a predicate, which unlike a selection costs nothing."""
    count = len(totals)
    text = " ".join(
        f"mov.f32 ${at}, ${count + at}; @${3 * count} " + instruction.format(own=f"${at}", value=f"${2 * count + at}")
        for at in range(count)
    )
    inputs = [*totals, *map(Float32, values), Boolean(wanted)]
    return inline(text, "=f," * count + "f," * 2 * count + "b", inputs, [Float32] * count)


def across_quad(value: Any, lanes: Sequence[int] = (1, 2)) -> Any:
    """The sum over four neighbouring lanes, in each of them."""
    for distance in lanes:
        value += cute.arch.shuffle_sync_bfly(value, distance)
    return value


def share_of_one(count: Float32) -> Float32:
    """1 / count, or 1 if the count is zero. The sums are then zero, so the mean comes out as zero."""
    return cute.arch.rcp_approx(cute.arch.fmax(count, Float32(1.0)))


class Moments(NamedTuple):
    """A count and a slot's planes: each statistic's sum, followed by its squared deviations if it is centred."""

    count: Any
    planes: list


def merged(parts: Sequence[Moments], centred: Sequence[bool]) -> Moments:
    """Merges parts by Chan's formula. It subtracts means, never squares, so a large mean causes no cancellation."""
    count = total(part.count for part in parts)
    planes = list(map(total, zip(*(part.planes for part in parts))))
    for first, is_centred in zip(first_planes(centred), centred):
        if is_centred:
            mean = planes[first] * share_of_one(count)
            for part in parts:
                excess = part.planes[first] - part.count * mean
                planes[first + 1] += excess * share_of_one(part.count) * excess
    return Moments(count, planes)


def first_planes(centred: Sequence[bool]) -> list[int]:
    return [position + sum(centred[:position]) for position in range(len(centred))]


def finished(
    finish: Expr, statistics: Sequence[Sequence[Any]], values: Sequence[Any], operands: Sequence[Any], scalars: Sequence
) -> list:
    """Evaluates a reduced result for a run of values, given the sum, mean and variance of each."""
    leaves = {leaf: operand(len(operands) + position) for position, leaf in enumerate((SUM, MEAN, VARIANCE))}
    return list(evaluate_runs((finish.substitute(leaves),), values, [*operands, *zip(*statistics)], scalars=scalars)[0])
