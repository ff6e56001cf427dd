"""Regions: strided windows on a plan's buffers, with the few view operations that planning needs."""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from ..layouts.linear import VECTOR_BYTES, broadcast_strides, coalesce
from ..problems.tensor_type import DTYPE_BYTES


class Pointer(NamedTuple):
    """A kernel argument: the address `offset` bytes into a buffer."""

    buffer: int
    offset: int


class Region(NamedTuple):
    buffer: int  # a position among the plan's inputs, then outputs, then workspaces
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    offset: int = 0  # in elements
    buffer_alignment: int = VECTOR_BYTES

    @property
    def element_bytes(self) -> int:
        return DTYPE_BYTES[self.dtype]

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.element_bytes

    @property
    def distinct_bytes(self) -> int:
        """Without the repeats of a broadcast."""
        return prod(size if step else min(size, 1) for size, step in zip(self.shape, self.strides)) * self.element_bytes

    @property
    def alignment(self) -> int:
        """Of the first element, in bytes, up to 16."""
        return gcd(self.buffer_alignment, self.offset * self.element_bytes)

    @property
    def pointer(self) -> Pointer:
        return Pointer(self.buffer, self.offset * self.element_bytes)

    def permute(self, order: Sequence[int]) -> "Region":
        return self._with([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def move(self, axis: int, to: int) -> "Region":
        order = list(range(len(self.shape)))
        order.insert(to % len(order), order.pop(axis))
        return self.permute(order)

    def narrow(self, axis: int, start: int, length: int) -> "Region":
        shape = list(self.shape)
        shape[axis] = length
        return self._replace(shape=tuple(shape), offset=self.offset + start * self.strides[axis])

    def every(self, axis: int, start: int, step: int) -> "Region":
        """As `[start::step]` along the axis."""
        strides = [stride * step if each == axis else stride for each, stride in enumerate(self.strides)]
        return self.narrow(axis, start, len(range(start, self.shape[axis], step)))._replace(strides=tuple(strides))

    def unflatten(self, axis: int, extents: Sequence[int]) -> "Region":
        axis %= len(self.shape)
        strides = [self.strides[axis] * prod(extents[index + 1 :]) for index in range(len(extents))]
        shape = (*self.shape[:axis], *extents, *self.shape[axis + 1 :])
        return self._with(shape, (*self.strides[:axis], *strides, *self.strides[axis + 1 :]))

    def flatten(self, start: int, stop: int) -> "Region | None":
        """Axes `start` to `stop - 1` as one, or None if no single stride walks them."""
        modes = coalesce(self.shape[start:stop], self.strides[start:stop])
        if len(modes) > 1:
            return None
        ((extent, stride),) = modes
        shape = (*self.shape[:start], extent, *self.shape[stop:])
        return self._with(shape, (*self.strides[:start], stride, *self.strides[stop:]))

    def expand(self, shape: Sequence[int]) -> "Region":
        return self._with(shape, broadcast_strides(self.shape, self.strides, shape))

    def _with(self, shape: Sequence[int], strides: Sequence[int]) -> "Region":
        return Region(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset, self.buffer_alignment)
