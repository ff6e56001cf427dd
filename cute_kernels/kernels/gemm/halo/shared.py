"""What the halo adds to the GEMM's shared memory: rows that are read from any start, and the weights' own ring."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Int32

from ....layouts.arithmetic import Index, choose
from ....layouts.linear import VECTOR_BYTES
from ....specs.gemm import Stage
from ....specs.halo import HaloSpec
from ...assembly import inline
from ..ring import Cursor, Ring
from ..shared import Shared, Stages, operand_type, pinned

Words = list[Int32]


class FilledOnce(Ring):
    """Its stages are never released, so every lap finds them as the first did."""

    def next(self, cursor: Cursor) -> Cursor:
        return Cursor(choose(cursor.stage == self.stages - 1, 0, cursor.stage + 1), cursor.lap)

    def release(self, stage: Index, wanted: Index = True) -> None:
        pass

    def release_after_loads(self, stage: Index) -> None:
        pass


@dataclass(frozen=True)
class Pixels:
    """The halo's stages, as 16-byte vectors. A tap starts at any row, so the swizzle is applied to whole addresses."""

    start: Int32
    stage: Stage

    def address(self, stage: Index, row: Index, vector: Index) -> Int32:
        box = self.stage.box
        linear = self.start + vector * VECTOR_BYTES + stage * self.stage.nbytes + row * box.swizzle
        return linear ^ (linear >> 3 & box.swizzle - VECTOR_BYTES)


def _listed(count: int, first: int = 0) -> str:
    return "{" + ", ".join(f"${register}" for register in range(first, first + count)) + "}"


def load_matrices(address: Int32) -> Words:
    """A's fragment of one MMA step. Lane i names row i % 16, and the half i // 16 of its channels."""
    text = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {_listed(4)}, [$4];"
    return inline(text, "=r,=r,=r,=r,r", [address], [Int32] * 4, volatile=True)


def load_words(address: Int32, count: int) -> Words:
    text = f"ld.shared.v{count}.b32 {_listed(count)}, [${count}];"
    return inline(text, "=r," * count + "r", [address], [Int32] * count, volatile=True)


def store_words(address: Int32, words: Words) -> None:
    text = f"st.shared.v{len(words)}.b32 [$0], {_listed(len(words), 1)};"
    inline(text, "r" + ",r" * len(words), [address, *words], [], volatile=True)


@dataclass(frozen=True)
class HaloShared(Shared):
    spec: HaloSpec

    @property
    def pixels(self) -> Pixels:
        return Pixels(self.address(self.spec.shared.a), self.spec.a_stage)

    def address(self, offset: int) -> Int32:
        return Int32(pinned(self.start + offset, operand_type(self.spec), VECTOR_BYTES).toint())

    def eight_rows(self, stage: Index, row: int) -> cute.Tensor:
        """Where a box of the halo starts. Its extents are the tensor map's business."""
        box, rows = self.spec.a_stage.box._replace(rows=8), self.spec.a_stage.rows
        return self._operand(self.spec.shared.a, Stage(box, 1, rows // 8)).box(stage, 0, row // 8)

    @property
    def b(self) -> Stages:
        """A buffer for each vertical tap of each stage, and within that for each plane."""
        return self._weights(self.spec.b_stage, self.spec.planes)

    def stacked_b(self) -> cute.Tensor:
        """The same as (n, k, stage and vertical tap), with the planes side by side in N."""
        spec, one = self.spec, self.spec.b_stage
        beside, below = (spec.planes, 1) if spec.b.run else (1, spec.planes)
        return self._weights(Stage(one.box, one.panels * beside, one.boxes * below), 1).matrix(
            not spec.b.run, 0, spec.columns
        )

    @property
    def weight_ring(self) -> Ring:
        spec = self.spec
        kind: Any = FilledOnce if spec.resident else Ring
        return kind(self.barriers + 2 * (spec.stages + spec.loop.consumers * spec.residual_stages), spec.weight_stages)

    @property
    def ready(self) -> Ring:
        """Its "full" barriers tell the consumers that a stage of the halo may be read."""
        if self.spec.prologue is None:
            return self.ring
        return Ring(self.weight_ring.barriers + 2 * self.spec.weight_stages, self.spec.stages)

    def initialise_barriers(self) -> None:
        spec = self.spec
        super().initialise_barriers()
        self.weight_ring.initialise(spec.halo.taps_along(1) if spec.bundle else 1, 4 * spec.loop.consumers)
        if spec.prologue is not None:
            self.ready.initialise(4, 1)

    def _weights(self, stage: Stage, per_tap: int) -> Stages:
        count = self.spec.weight_stages * self.spec.halo.taps_along(1) * per_tap
        return Stages(self.start + self.spec.shared.b, operand_type(self.spec), stage, count)
