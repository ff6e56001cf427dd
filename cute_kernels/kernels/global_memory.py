"""Aligned vector accesses to global memory."""

import cutlass.cute as cute

from ..layouts.arithmetic import Index


def _vector_at(base: cute.Pointer, offset: Index, width: int) -> cute.Tensor:
    address, alignment = (base + offset).toint(), width * base.dtype.width // 8
    return cute.make_tensor(cute.make_ptr(base.dtype, address, base.memspace, assumed_align=alignment), width)


def load_vector(base: cute.Pointer, offset: Index, width: int) -> cute.Tensor:
    """`offset` is in elements, and a multiple of `width`."""
    values = cute.make_rmem_tensor(width, base.dtype)
    cute.autovec_copy(_vector_at(base, offset, width), values)
    return values
