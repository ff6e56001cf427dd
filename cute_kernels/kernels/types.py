"""Element types, and the stand-ins for arguments that a kernel is traced with."""

from typing import Any

import cutlass
import cutlass.cute as cute

ELEMENT_TYPES = {"bfloat16": cutlass.BFloat16, "float16": cutlass.Float16, "float32": cutlass.Float32}


def example_pointer(dtype: str, alignment: int) -> Any:
    """A pointer to global memory that the kernel may assume to be a multiple of `alignment` bytes."""
    return cute.runtime.make_ptr(ELEMENT_TYPES[dtype], 0, cutlass.AddressSpace.gmem, assumed_align=alignment)
