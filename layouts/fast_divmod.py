"""Division by a run-time constant as a multiply and a shift. A GPU has no integer divider."""

from collections.abc import Sequence
from typing import NamedTuple

from .arithmetic import Index, Unsigned, multiply_shift

INDEX_LIMIT = 2**31


class FastDivmod(NamedTuple):
    """Exact for dividends in [0, 2^31)."""

    divisor: Index
    multiplier: Index
    shift: Index

    @classmethod
    def of(cls, divisor: int) -> "FastDivmod":
        if not 1 <= divisor < INDEX_LIMIT:
            raise ValueError(f"a fast divisor must be 1 to 2^31 - 1, not {divisor}")
        # Rounding the reciprocal up errs by under 2^-31 of a quotient step, which no legal dividend can notice.
        shift = 31 + (divisor - 1).bit_length()
        return cls(divisor, Unsigned(-(-(1 << shift) // divisor)), shift)

    def divmod(self, dividend: Index) -> tuple[Index, Index]:
        quotient = multiply_shift(self.multiplier, dividend, self.shift)
        return quotient, dividend - quotient * self.divisor


def unravel(index: Index, extents: Sequence[FastDivmod]) -> tuple[Index, ...]:
    """The coordinate of a flat index, innermost first. The last value is what remains, so it has no extent."""
    coordinate = []
    for extent in extents:
        index, position = extent.divmod(index)
        coordinate.append(position)
    return (*coordinate, index)
