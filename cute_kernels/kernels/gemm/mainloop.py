"""What the mainloops that accumulate in registers share: their warps' roles, and how a chunk is read."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute

from ...layouts.arithmetic import Index
from ...specs.gemm import GemmSpec
from ...specs.gemm_arguments import GemmArguments
from ...specs.mainloops import SLAB, WARPGROUP
from . import roles
from .ring import Cursor
from .shared import Shared


@dataclass(frozen=True)
class Accumulators:
    """A thread's share of a consumer's tile: slab after slab, each from its first column to its last."""

    spec: GemmSpec
    registers: cute.Tensor
    columns: int = 0  # of a slab, if it has more than the tile

    def read(self, slab: int, column: int) -> list[cutlass.Float32]:
        """The chunk that starts there, in the order of the mainloop's `ownership`."""
        columns = self.columns or self.spec.tile_n
        first, count = (size * SLAB // WARPGROUP for size in (slab * columns + column, self.spec.chunk))
        return [self.registers[first + value] for value in range(count)]


@dataclass(frozen=True)
class RegisterMainloop:
    spec: GemmSpec
    shared: Shared
    first_row: Index  # of this consumer, within the tile

    @staticmethod
    def set_up(spec: GemmSpec, shared: Shared, warp: cutlass.Int32) -> None:
        """What must come before the CTA's first barrier."""

    @classmethod
    def play(cls, spec: GemmSpec, arguments: GemmArguments, warp: cutlass.Int32) -> None:
        """Gives the warp its role, for the rest of the kernel."""
        roles.play(spec, cls, arguments, warp)

    def accumulators(self) -> Accumulators:
        return Accumulators(self.spec, cute.make_rmem_tensor(self.spec.loop.accumulators(self.spec), cutlass.Float32))

    def run(self, accumulators: cute.Tensor, cursor: Cursor, steps: Index, pass_turn: Any) -> Cursor:
        """Multiplies `steps` stages, and calls `pass_turn` once the last MMA is issued."""
        raise NotImplementedError
