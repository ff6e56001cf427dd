"""Where a matrix descriptor of wgmma or tcgen05.mma finds its operand in shared memory."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .errors import IllegalOperation
from .memory.shared_memory import CHUNK, swizzled

DEPTH_BYTES = 32  # of a row along K, in one instruction


class Matrix(NamedTuple):
    """A descriptor's fields, in bytes."""

    start: int
    leading: int
    stride: int
    span: int  # of the swizzle, or 0
    atom: int  # what the swizzle moves as one

    @classmethod
    def of(cls, descriptor, span, atom=CHUNK):
        """The two instructions differ only in how they name the swizzle."""
        if descriptor >> 49 & 7:
            raise IllegalOperation("a matrix descriptor with a base offset is not simulated")
        return cls(*((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32)), span, atom)

    def chunks(self, rows, element_bytes, mn_major):
        start, leading, stride, span, atom = self
        group = 8 * CHUNK // atom  # the rows in which the swizzle repeats
        if mn_major:
            k, chunk = np.ogrid[: DEPTH_BYTES // element_bytes, : rows * element_bytes // CHUNK]
            if span:
                across = chunk * CHUNK % span + chunk * CHUNK // span * leading
                offsets = across + k % group * span + k // group * stride
            else:
                offsets = chunk * stride + k % 8 * CHUNK + k // 8 * leading
        else:
            row, chunk = np.ogrid[:rows, : DEPTH_BYTES // CHUNK]
            offsets = row % 8 * (span or CHUNK) + row // 8 * stride + chunk * (CHUNK if span else leading)
        if span and np.any((start + offsets) // span % group != (k if mn_major else row) % group):
            raise IllegalOperation(
                f"a matrix descriptor (start {start:#x}, leading offset {leading}, stride offset {stride}) "
                f"puts a group of {group} rows in the middle of the {group * span}-byte swizzle pattern"
            )
        return swizzled(start + offsets, span, atom) // CHUNK


class Operand(NamedTuple):
    chunks: np.ndarray  # of shared memory: (row, k) if K-major, else (k, row), with the last axis counted in chunks
    start: int
    stop: int


@lru_cache(4096)
def operand(decode, descriptors, rows, kind, mn_major):
    """The matrices of these descriptors, side by side along K. `decode` makes a Matrix of each."""
    parts = [decode(each).chunks(rows, 4 if kind == "tf32" else 2, mn_major) for each in descriptors]
    chunks = np.concatenate(parts, axis=0 if mn_major else 1)
    return Operand(chunks, int(chunks.min()) * CHUNK, (int(chunks.max()) + 1) * CHUNK)
