"""The GEMM's shared memory, as swizzled CuTe tensors and barrier rings."""

from dataclasses import dataclass, replace
from typing import Any, Self

import cutlass
import cutlass.cute as cute
from cutlass.cute.nvgpu import tcgen05, warpgroup

from ...layouts.arithmetic import Index
from ...layouts.linear import VECTOR_BYTES
from ...layouts.patch import BANK_ROW
from ...layouts.tensor_map import Box
from ...specs.gemm import SWIZZLE_PERIOD, GemmSpec, Stage
from ...specs.rings import first_barriers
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


def patch_block(spec: GemmSpec) -> Box:
    """The smallest box, which needs no swizzle. A patch's place in shared memory is counted in these."""
    return Box(VECTOR_BYTES // spec.element_bytes, BANK_ROW // VECTOR_BYTES, spec.element_bytes)


def pinned(pointer: cute.Pointer, element: Any, alignment: int) -> cute.Pointer:
    """The same address, held in a register. Otherwise ptxas rereads a slow special register in each K step."""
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
        """One box of a stage, as a (row, column) tensor."""
        shape, panels, boxes = self.stage
        start = self._bytes_at(((stage * panels + panel) * boxes + box) * (shape.rows * shape.columns))
        return self._tensor(start, box_layout(self.element, shape))

    def rows(self, stage: Index, first: int, count: int) -> cute.Tensor:
        """Some rows of a buffer that is one box. Both numbers are multiples of 8."""
        box = self.stage.box
        start = self._bytes_at((stage * box.rows + first) * box.columns)
        return self._tensor(start, box_layout(self.element, box._replace(rows=count)))

    def stacked(self, count: int, k_major: bool) -> "Stages":
        """The same memory, with each `count` neighbouring buffers joined along M or N into one."""
        box, panels, boxes = self.stage
        stage = Stage(box, panels, boxes * count) if k_major else Stage(box, panels * count, boxes)
        return replace(self, stage=stage, count=self.count // count)

    def matrix(self, k_major: bool, first: Index, extent: int) -> cute.Tensor:
        """`extent` of an operand's M or N, from `first`, as (m or n, k, stage)."""
        box, rows = self.stage.box, self.stage.rows
        mn, k = (rows, box.columns) if k_major else (self.stage.panels * box.columns, rows)
        whole = _swizzled(self.element, box, (mn, k, self.count), k_major)
        start = pinned(self._bytes_at(first * k), cutlass.Uint8, self._period)
        return cute.composition(self._tensor(start, whole), (extent, None, None))

    def view(self, layout: cute.Layout) -> cute.Tensor:
        """The buffers' elements, in any layout that keeps groups of eight rows whole."""
        swizzle = box_layout(self.element, self.stage.box).inner
        return self._tensor(
            pinned(self.start, cutlass.Uint8, self._period), cute.make_composed_layout(swizzle, 0, layout)
        )

    def addresses(self) -> cute.ComposedLayout:
        """From (row, 16-byte vector, stage) to a swizzled address, for a reader that may start at any row."""
        return self.swizzled_bytes(cutlass.Int32(pinned(self.start, cutlass.Uint8, VECTOR_BYTES).toint()))

    def swizzled_bytes(self, origin: Index) -> cute.ComposedLayout:
        """The layout of `addresses`, for buffers that start at `origin`."""
        box = self.stage.box
        shape = (self.stage.rows, box.swizzle // VECTOR_BYTES, self.count)
        in_bytes = cute.make_layout(shape, stride=(box.swizzle, VECTOR_BYTES, self.stage.nbytes))
        return cute.make_composed_layout(box_layout(self.element, box).inner, origin, in_bytes)

    @property
    def _period(self) -> int:
        """The bytes after which the swizzle repeats: eight rows."""
        return 8 * self.stage.box.nbytes // self.stage.box.rows

    def _bytes_at(self, elements: Index) -> cute.Pointer:
        """A pointer `elements` from the start. That must be whole swizzle periods, to keep the swizzle's phase."""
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
        return Stages(self.start + self.spec.shared.a, operand_type(self.spec), self.spec.a_stage, self.spec.stages)

    @property
    def b(self) -> Stages:
        return Stages(self.start + self.spec.shared.b, operand_type(self.spec), self.spec.b_stage, self.spec.b_buffers)

    @property
    def patches(self) -> Stages:
        """The ring of patches, as a sequence of the smallest boxes."""
        spec, shared = self.spec, self.spec.shared
        blocks = (shared.barriers - shared.patches) // BANK_ROW
        return Stages(self.start + shared.patches, operand_type(spec), Stage(patch_block(spec)), blocks)

    def ring(self, name: str, copy: Index = 0) -> Ring:
        ring = self.spec.rings[name]
        return Ring(self.barriers + (first_barriers(self.spec.rings)[name] + 2 * ring.stages * copy), ring)

    def stores(self, consumer: Index, dtype: str) -> Stages:
        return self._chunks(self.spec.shared.stores, consumer, self.spec.store_stages, dtype)

    def residuals(self, consumer: Index) -> Stages:
        return self._chunks(self.spec.shared.residuals, consumer, self.spec.residual_stages, self.spec.dtype)

    def scratch(self, consumer: Index) -> cute.Pointer:
        """Where a consumer's warps exchange their partial statistics."""
        own = cute.assume(consumer * self.spec.scratch_bytes, divby=4)
        return cute.recast_ptr(self.start + self.spec.shared.scratch + own, dtype=cutlass.Float32)

    def initialise_barriers(self) -> None:
        for name, ring in self.spec.rings.items():
            for copy in range(ring.copies):
                self.ring(name, copy).initialise()

    def _chunks(self, offset: int, consumer: Index, count: int, dtype: str) -> Stages:
        stage = self.spec.chunk_stage
        own = cute.assume(consumer * (count * stage.nbytes), divby=SWIZZLE_PERIOD)
        return Stages(self.start + offset + own, ELEMENT_TYPES[dtype], stage, count)
