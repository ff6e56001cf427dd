"""Aligned vector accesses to global memory."""

import cutlass.cute as cute

from ..layouts.arithmetic import Index


def _vector_at(base: cute.Pointer, offset: Index, width: int) -> cute.Tensor:
    return cute.make_tensor((base + offset).align(width * base.dtype.width // 8), cute.make_layout(width))


def load_vector(base: cute.Pointer, offset: Index, width: int) -> cute.Tensor:
    """`offset` is in elements, and a multiple of `width`."""
    values = cute.make_rmem_tensor(width, base.dtype)
    cute.autovec_copy(_vector_at(base, offset, width), values)
    return values
