"""A tensor without its data."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from ..stored import stored

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@stored("tensor")
@dataclass(frozen=True)
class TensorType:
    shape: tuple[int, ...]
    dtype: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        if self.dtype not in DTYPE_BYTES:
            raise ValueError(f"dtype must be one of {', '.join(DTYPE_BYTES)}, not {self.dtype!r}")

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPE_BYTES[self.dtype]


def dense_strides(shape: Sequence[int], channels_last: bool = False) -> tuple[int, ...]:
    """Row-major strides; with `channels_last`, axis 1 lies innermost."""
    order = list(range(len(shape)))
    if channels_last and len(shape) > 2:
        order.append(order.pop(1))
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def with_rank(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """The shape with the leading ones that broadcasting adds."""
    return (1,) * (rank - len(shape)) + tuple(shape)
