"""The patch as the source of a GEMM's im2col operand: threads build its tiles from one load of the inputs under them.

In fprop all of a tile's stages of A come from one patch. In wgrad each stage of B, with all the columns, has its own.
"""

from dataclasses import dataclass

from ..layouts.arithmetic import round_up
from ..layouts.patch import BANK_ROW, Patch
from ..stored import stored
from .rings import RingSpec


@stored("gemm_patch")
@dataclass(frozen=True)
class GemmPatch(Patch):
    stages: int = 2

    @property
    def name(self) -> str:
        return f"{self.channels}x{'x'.join(map(str, self.taps))}_stride{'x'.join(map(str, self.strides))}"

    @property
    def warps(self) -> int:
        """The warps that build its tiles."""
        return self.threads // 32

    @property
    def stage_bytes(self) -> int:
        return round_up(max(order.nbytes for order in self.orders), BANK_ROW)

    @property
    def ring(self) -> RingSpec:
        return RingSpec(self.stages, fills=1, releases=self.warps)
