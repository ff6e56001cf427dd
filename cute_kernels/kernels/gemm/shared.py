"""The GEMM's shared memory, as swizzled CuTe tensors and barrier rings."""

from dataclasses import dataclass, replace
from typing import Any, Self

import cutlass
import cutlass.cute as cute
from cutlass.cute.nvgpu import tcgen05, warpgroup

from ...layouts.arithmetic import Index
from ...layouts.tensor_map import Box
from ...specs.gemm import SWIZZLE_PERIOD, GemmSpec, Stage
from ...specs.mainloops import WARPGROUP
from ...specs.statistics import scratch_bytes
from ..types import ELEMENT_TYPES
from .ring import Ring


def _swizzled(element: Any, box: Box, shape: tuple[int, ...], k_major: bool = True) -> cute.ComposedLayout:
    """Tiles `shape` with eight of the box's rows, swizzled as TMA and the MMAs expect."""
    name = ("K_" if k_major else "MN_") + (f"SW{box.swizzle}" if box.swizzle else "INTER")
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind[name], element)
    if box.swizzle_atom == 32:  # the same rows, swizzled as tcgen05 reads MN-major TF32
        wide = tcgen05.make_smem_layout_atom(tcgen05.SmemLayoutAtomKind.MN_SW128_32B, element)
        atom = cute.make_composed_layout(wide.inner, 0, atom.outer)
    order = (0, 1, 2) if k_major else (1, 0, 2)
    return cute.coalesce(cute.tile_to_shape(atom, shape, order[: len(shape)]), target_profile=(1,) * len(shape))


def box_layout(element: Any, box: Box) -> cute.ComposedLayout:
    """As (row, column)."""
    return _swizzled(element, box, (box.rows, box.columns))


def operand_type(spec: GemmSpec) -> Any:
    return cutlass.TFloat32 if spec.tf32 else ELEMENT_TYPES[spec.dtype]


def pinned(pointer: cute.Pointer, element: Any, alignment: int) -> cute.Pointer:
    """The same address, held in a register. Else ptxas rebuilds it from a slow special register inside the K loops."""
    address = cute.arch.make_warp_uniform(cutlass.Int32(pointer.toint()))
    return cute.make_ptr(element, address, pointer.memspace, assumed_align=alignment)


@dataclass(frozen=True)
class Stages:
    """Equal buffers, one after another, each made of TMA boxes."""

    start: cute.Pointer  # to bytes
    element: Any
    stage: Stage
    count: int

    def box(self, stage: Index, panel: int = 0, box: Index = 0) -> cute.Tensor:
        """As (row, column)."""
        shape, panels, boxes = self.stage
        start = self._bytes_at(((stage * panels + panel) * boxes + box) * (shape.rows * shape.columns))
        return self._tensor(start, box_layout(self.element, shape))

    def strips(self, stage: Index, rows: int) -> list[cute.Tensor]:
        """A buffer of one box, cut into shorter ones."""
        count = self.stage.rows // rows
        cut = replace(self, stage=Stage(self.stage.box._replace(rows=rows), 1, count))
        return [cut.box(stage, 0, strip) for strip in range(count)]

    def matrix(self, k_major: bool, first: Index, extent: int) -> cute.Tensor:
        """`extent` of an operand's M or N, from `first`, as (m or n, k, stage)."""
        box, rows = self.stage.box, self.stage.rows
        mn, k = (rows, box.columns) if k_major else (self.stage.panels * box.columns, rows)
        whole = _swizzled(self.element, box, (mn, k, self.count), k_major)
        start = pinned(self._bytes_at(first * k), cutlass.Uint8, self._period)
        return cute.composition(self._tensor(start, whole), (extent, None, None))

    @property
    def _period(self) -> int:
        """Of the swizzle, in bytes: eight rows."""
        return 8 * self.stage.box.nbytes // self.stage.box.rows

    def _bytes_at(self, elements: Index) -> cute.Pointer:
        """`elements` spans whole periods, which keeps the swizzle's phase."""
        offset = elements * self.stage.box.element_bytes
        return self.start + (offset if isinstance(offset, int) else cute.assume(offset, divby=self._period))

    def _tensor(self, start: cute.Pointer, layout: cute.ComposedLayout) -> cute.Tensor:
        return cute.make_tensor(cute.recast_ptr(start, layout.inner, dtype=self.element), layout.outer)


@dataclass(frozen=True)
class Shared:
    spec: GemmSpec
    start: cute.Pointer
    barriers: cute.Pointer

    @classmethod
    def of(cls, spec: GemmSpec) -> Self:
        start = cute.arch.get_dyn_smem(cutlass.Uint8, SWIZZLE_PERIOD)
        return cls(spec, start, pinned(start + spec.shared.barriers, cutlass.Int64, 8))

    @property
    def a(self) -> Stages:
        return self._operand(self.spec.shared.a, self.spec.a_stage)

    @property
    def b(self) -> Stages:
        return self._operand(self.spec.shared.b, self.spec.b_stage)

    @property
    def ring(self) -> Ring:
        return Ring(self.barriers, self.spec.stages, self.spec.cluster)

    def stores(self, consumer: Index, dtype: str) -> Stages:
        return self._chunks(self.spec.shared.stores, consumer, self.spec.store_stages, dtype)

    def residuals(self, consumer: Index) -> Stages:
        return self._chunks(self.spec.shared.residuals, consumer, self.spec.residual_stages, self.spec.dtype)

    def scratch(self, consumer: Index) -> cute.Pointer:
        """For the statistics."""
        own = cute.assume(consumer * scratch_bytes(self.spec.statistics), divby=4)
        return cute.recast_ptr(self.start + self.spec.shared.scratch + own, dtype=cutlass.Float32)

    def residual_ring(self, consumer: Index) -> Ring:
        stages = self.spec.residual_stages
        return Ring(self.barriers + 2 * (self.spec.stages + consumer * stages), stages)

    @property
    def mainloop_words(self) -> cute.Pointer:
        """The last of shared memory, which the mainloop lays out for itself."""
        return self.barriers + ((self.spec.shared.end - self.spec.shared.barriers) // 8 - self.spec.loop.own_words)

    def initialise_barriers(self) -> None:
        spec, consumers = self.spec, self.spec.loop.consumers
        self.ring.initialise(1 + WARPGROUP * spec.gathers, consumer_warps=spec.loop.releases(spec))
        for consumer in range(consumers):
            self.residual_ring(consumer).initialise(1, consumer_warps=4)

    def _operand(self, offset: int, stage: Stage) -> Stages:
        return Stages(self.start + offset, operand_type(self.spec), stage, self.spec.stages)

    def _chunks(self, offset: int, consumer: Index, count: int, dtype: str) -> Stages:
        stage = self.spec.chunk_stage
        own = cute.assume(consumer * (count * stage.nbytes), divby=SWIZZLE_PERIOD)
        return Stages(self.start + offset + own, ELEMENT_TYPES[dtype], stage, count)
