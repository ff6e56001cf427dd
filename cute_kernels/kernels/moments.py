"""A count, with the sums and the centred squares of some values, and how two such sets merge."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32

from ..epilogue import MEAN, SUM, VARIANCE, Expr, operand
from .expression import evaluate


def only(wanted: Any, value: Any) -> Float32:
    """The value, or zero. It selects, since a factor of zero would let a NaN through."""
    return Float32(cutlass.select_(wanted, Float32(value), Float32(0.0)))


def share_of_one(count: Float32) -> Float32:
    """1 / count; and of no values, whose sums are zero, 1."""
    return cute.arch.rcp_approx(cute.arch.fmax(count, Float32(1.0)))


class Moments(NamedTuple):
    """Laid out as a slot's planes are: each statistic's sum, and after it its squares if it is centred."""

    count: Any
    planes: list

    def merged(self, other: "Moments", centred: Sequence[bool]) -> "Moments":
        """Chan's formula. It subtracts means, never sums of squares, so a large mean cancels nothing."""
        count = self.count + other.count
        own_share, other_share = share_of_one(self.count), share_of_one(other.count)
        weight = self.count * (other.count * share_of_one(count))
        planes = [own + others for own, others in zip(self.planes, other.planes)]
        for first, is_centred in zip(first_planes(centred), centred):
            if is_centred:
                gap = self.planes[first] * own_share - other.planes[first] * other_share
                planes[first + 1] += gap * weight * gap
        return Moments(count, planes)


def first_planes(centred: Sequence[bool]) -> list[int]:
    return [position + sum(centred[:position]) for position in range(len(centred))]


def finished(
    finish: Expr, statistics: Sequence[Any], value: Any, operands: Sequence[Any], scalars: Sequence[Any]
) -> Any:
    """Evaluates a reduced result, given its sum, mean and variance."""
    leaves = {leaf: operand(len(operands) + position) for position, leaf in enumerate((SUM, MEAN, VARIANCE))}
    return evaluate((finish.substitute(leaves),), value, [*operands, *statistics], scalars=scalars)[0]
