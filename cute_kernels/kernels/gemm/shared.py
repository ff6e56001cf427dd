"""The GEMM's shared memory, as swizzled CuTe tensors and barrier rings."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute

from ...layouts.arithmetic import Index
from ...specs.gemm import CONSUMERS, SLAB, SWIZZLE_PERIOD, Box, GemmInput, GemmSpec
from ..types import ELEMENT_TYPES
from .ring import Ring


def swizzle(row_bytes: int) -> cute.Swizzle:
    """XORs the index of a row's 16-byte pieces with the row, so that eight rows of one column meet every bank."""
    return cute.make_swizzle((row_bytes // 16).bit_length() - 1, 4, 3)


def operand_type(spec: GemmSpec) -> Any:
    return cutlass.TFloat32 if spec.dtype == "float32" else ELEMENT_TYPES[spec.dtype]


def pinned(pointer: cute.Pointer, element: Any, alignment: int) -> cute.Pointer:
    """The same address, held in a register. Else ptxas rebuilds it from a slow special register inside the K loops."""
    address = cute.arch.make_warp_uniform(cutlass.Int32(pointer.toint()))
    return cute.make_ptr(element, address, pointer.memspace, assumed_align=alignment)


@dataclass(frozen=True)
class Stages:
    """Equal buffers, one after another, each made of TMA boxes."""

    start: cute.Pointer  # to bytes
    element: Any
    box: Box
    count: int

    def rows(self, stage: Index, box: int = 0, first: Index = 0, count: int | None = None) -> cute.Tensor:
        """Rows of one box, as (row, column)."""
        rows, columns, boxes = self.box
        start = self._bytes_at(((stage * boxes + box) * rows + first) * columns)
        return self._swizzled(start, cute.make_layout((count or rows, columns), stride=(columns, 1)))

    def matrix(self, k_major: bool, first: Index, extent: int) -> cute.Tensor:
        """`extent` of an operand's M or N, from `first`, as (m or n, k, stage)."""
        rows, columns, boxes = self.box
        stage = boxes * rows * columns
        if k_major:
            layout = cute.make_layout((extent, columns, self.count), stride=(columns, 1, stage))
        else:
            shape = ((columns, extent // columns), rows, self.count)
            layout = cute.make_layout(shape, stride=((1, rows * columns), columns, stage))
        start = self._bytes_at(first * (columns if k_major else rows))
        return self._swizzled(pinned(start, cutlass.Uint8, 8 * self._row_bytes), layout)

    @property
    def _row_bytes(self) -> int:
        return self.box.columns * self.element.width // 8

    def _bytes_at(self, elements: Index) -> cute.Pointer:
        """`elements` spans whole groups of eight rows, which keeps the swizzle's phase."""
        offset = elements * (self.element.width // 8)
        return self.start + (offset if isinstance(offset, int) else cute.assume(offset, divby=8 * self._row_bytes))

    def _swizzled(self, start: cute.Pointer, layout: cute.Layout) -> cute.Tensor:
        return cute.make_tensor(cute.recast_ptr(start, swizzle(self._row_bytes), dtype=self.element), layout)


@dataclass(frozen=True)
class Shared:
    spec: GemmSpec
    start: cute.Pointer
    barriers: cute.Pointer

    @classmethod
    def of(cls, spec: GemmSpec) -> "Shared":
        start = cute.arch.get_dyn_smem(cutlass.Uint8, SWIZZLE_PERIOD)
        return cls(spec, start, pinned(start + spec.shared.barriers, cutlass.Int64, 8))

    @property
    def a(self) -> Stages:
        return self._operand(self.spec.shared.a, self.spec.a, self.spec.tile_m)

    @property
    def b(self) -> Stages:
        return self._operand(self.spec.shared.b, self.spec.b, self.spec.tile_n)

    @property
    def ring(self) -> Ring:
        return Ring(self.barriers, self.spec.stages, self.spec.cluster)

    def stores(self, consumer: Index) -> Stages:
        return self._chunks(self.spec.shared.stores, consumer, self.spec.store_stages)

    def residuals(self, consumer: Index) -> Stages:
        return self._chunks(self.spec.shared.residuals, consumer, self.spec.residual_stages)

    def residual_ring(self, consumer: Index) -> Ring:
        stages = self.spec.residual_stages
        return Ring(self.barriers + 2 * (self.spec.stages + consumer * stages), stages)

    def initialise_barriers(self) -> None:
        spec = self.spec
        self.ring.initialise(1 + 128 * spec.gathers, consumer_warps=4 if spec.pingpong else 4 * CONSUMERS)
        for consumer in range(CONSUMERS):
            self.residual_ring(consumer).initialise(1, consumer_warps=4)

    def _operand(self, offset: int, side: GemmInput, extent: int) -> Stages:
        return Stages(self.start + offset, operand_type(self.spec), self.spec.box(side, extent), self.spec.stages)

    def _chunks(self, offset: int, consumer: Index, stages: int) -> Stages:
        spec = self.spec
        own = cute.assume(consumer * (stages * spec.chunk_bytes), divby=SWIZZLE_PERIOD)
        return Stages(self.start + offset + own, ELEMENT_TYPES[spec.result_dtype], Box(SLAB, spec.chunk, 1), stages)
