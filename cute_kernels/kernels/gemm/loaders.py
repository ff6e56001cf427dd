"""Operand loaders. Each fills one stage of A or B, box by box, from wherever its view points."""

from dataclasses import dataclass
from typing import Any, ClassVar

import cutlass
import cutlass.cute as cute
from cutlass import Uint32
from cutlass.cute.nvgpu import cpasync

from ...layouts.arithmetic import Index
from ...layouts.device import im2col_box, image_layout, tiled_box
from ...layouts.linear import VECTOR_BYTES
from ...layouts.tensor_map import Box
from ...specs.gemm import GemmInput, GemmSpec
from ...specs.gemm_arguments import GemmArguments, Memory
from ...specs.mainloops import WARPGROUP
from .. import access
from ..assembly import inline
from . import tma
from .scheduler import Tile
from .shared import Shared, Stages, operand_type


@dataclass(frozen=True)
class Loader:
    spec: GemmSpec
    side: GemmInput
    arguments: GemmArguments
    memory: Memory
    stages: Stages
    rank: Index  # within the cluster
    first_gate: Index | None = None  # where the lower box of a stage starts, if not right below the upper
    uses_tma: ClassVar[bool] = True

    @property
    def tma_bytes(self) -> int:
        """That arrive in one stage, the peer's half included."""
        return self.stages.stage.nbytes * self.uses_tma

    def load(self, tile: Tile, origin: Index, k: Index, stage: Index, barrier: cute.Pointer) -> None:
        """`origin` is the tile's first M for A, or its first N for B. Under multicast, CTA i loads box i for both."""
        box, panels, boxes = self.stages.stage
        for panel in range(panels):
            for own in [self.rank] if self.side.multicast else range(boxes):
                below = own * (box.rows if self.first_gate is None else self.first_gate)
                mn, depth = (origin + panel * self.side.run, k + below) if self.side.run else (origin + below, k)
                self.fill(self.stages.box(stage, panel, own), tile, mn, depth, barrier)

    def fill(self, shared: cute.Tensor, tile: Tile, mn: Index, k: Index, barrier: cute.Pointer) -> None:
        tma.load_box(self.memory, self.box(tile, mn, k, *shared.shape), shared, barrier, 1 + self.side.multicast)

    def box(self, tile: Tile, mn: Index, k: Index, rows: int, columns: int) -> cute.Tensor:
        raise NotImplementedError

    def im2col_coordinate(self, tile: Tile, mn: Index, k: Index) -> tuple[Index, ...]:
        assert tile.im2col is not None
        if self.side.run:  # wgrad sums over pixels, and its last tile of N may pass the last tap
            return tile.im2col.coordinate(k, mn, tile.group, check_tail=True)
        return tile.im2col.coordinate(mn, k, tile.group)


def _holds_filters(spec: GemmSpec) -> bool:
    """Whether the tiled operand is a convolution's weights, whose K counts taps too."""
    return spec.a.loader != "tiled"


class TiledLoader(Loader):
    @staticmethod
    def atom(spec: GemmSpec, side: GemmInput, box: Box) -> cute.CopyAtom:
        op = cpasync.CopyBulkTensorTileG2SMulticastOp() if side.multicast else cpasync.CopyBulkTensorTileG2SOp()
        return tma.tiled_atom(op, operand_type(spec), 3 + _holds_filters(spec), box)

    def box(self, tile: Tile, mn: Index, k: Index, rows: int, columns: int) -> cute.Tensor:
        outer: tuple[Index, ...] = (tile.group,)
        if _holds_filters(self.spec) and tile.im2col is not None:
            tap = tile.im2col.tap(k)
            k, outer = tap.channel, (tap.filter, tile.group)
        return tiled_box((mn, k, *outer) if self.side.run else (k, mn, *outer), rows, columns)


class Im2colLoader(Loader):
    @staticmethod
    def atom(spec: GemmSpec, side: GemmInput, box: Box) -> cute.CopyAtom:
        op = cpasync.CopyBulkTensorIm2ColG2SMulticastOp() if side.multicast else cpasync.CopyBulkTensorIm2ColG2SOp()
        return tma.im2col_atom(op, operand_type(spec), spec.axes, box)

    def box(self, tile: Tile, mn: Index, k: Index, rows: int, columns: int) -> cute.Tensor:
        return im2col_box(self.im2col_coordinate(tile, mn, k), rows, columns)


class GatherLoader(Loader):
    """The im2col view beyond TMA's limits. The whole producer warpgroup copies it, 16 bytes a thread."""

    uses_tma = False

    def fill(self, shared: cute.Tensor, tile: Tile, mn: Index, k: Index, barrier: cute.Pointer) -> None:
        rows, columns = shared.shape
        vector = VECTOR_BYTES // self.spec.element_bytes
        across = columns // vector
        thread = Uint32(cute.arch.thread_idx()[0])
        vectors = cute.zipped_divide(shared, (1, vector))
        # A box of fewer than 128 vectors is written twice over, with the same values.
        places = [
            (cutlass.Int32((thread // across + first) % rows), cutlass.Int32(thread % across))
            for first in range(0, rows, WARPGROUP // across)
        ]
        loaded = []
        for row, column in places:
            mn_step, k_step = (column * vector, row) if self.side.run else (row, column * vector)
            loaded.append(self._read(self.im2col_coordinate(tile, mn + mn_step, k + k_step), shared.element_type))
        for place, values in zip(places, loaded):
            cute.autovec_copy(values, cute.coalesce(vectors[None, place]))

    def _read(self, coordinate: tuple[Index, ...], element: Any) -> cute.Tensor:
        bounds = self.arguments.gathered
        assert bounds is not None
        position, inside = bounds.locate(coordinate)
        words = cute.make_rmem_tensor(4, cutlass.Int32)
        for index, word in enumerate(access.load(self.memory + image_layout(bounds)(position), VECTOR_BYTES, inside)):
            words[index] = _rounded_to_tf32(word) if self.spec.tf32 else word
        return cute.recast_tensor(words, element)


def _rounded_to_tf32(word: cutlass.Int32) -> cutlass.Int32:
    """As TMA does, with ties to even. The tensor cores alone would truncate."""
    return inline("cvt.rn.tf32.f32 $0, $1;", "=r,f", [word.bitcast(cutlass.Float32)], [cutlass.Int32])[0]


LOADERS: dict[str, Any] = {"tiled": TiledLoader, "im2col": Im2colLoader, "gather": GatherLoader}


def loaders_of(spec: GemmSpec, arguments: GemmArguments, shared: Shared, rank: Index) -> tuple[Loader, Loader]:
    return (
        LOADERS[spec.a.loader](spec, spec.a, arguments, arguments.a, shared.a, rank),
        LOADERS[spec.b.loader](spec, spec.b, arguments, arguments.b, shared.b, rank, arguments.first_gate),
    )
