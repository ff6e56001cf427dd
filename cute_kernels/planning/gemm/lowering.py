"""A contraction seen as a GEMM: which operands are views of what, and how large M, N and K are."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from ...layouts.arithmetic import ceil_div, round_up
from ...layouts.im2col import Axis, Walk, exceeded_limit
from ...layouts.phases import phase_walk
from ...problems.tensor_type import DTYPE_BYTES
from ...specs.gemm import GemmOperand
from ..contraction import Contraction, Pass


def identity_axis(extent: int) -> Axis:
    return Axis(extent, extent, taps=1, stride=1, dilation=1, padding=0)


def is_pointwise(axes: tuple[Axis, ...]) -> bool:
    """Whether the im2col matrix is the image itself."""
    return all(axis == identity_axis(axis.extent) for axis in axes)


@dataclass(frozen=True)
class Lowering:
    """
    | computes | M                    | N               | K                | the im2col view is |
    |----------|----------------------|-----------------|------------------|--------------------|
    | features | output pixels        | features        | (tap, channel)   | A, over the image  |
    | image    | one phase's pixels   | channels        | (tap, feature)   | A, over features   |
    | filters  | features             | (tap, channel)  | output pixels    | B, over the image  |
    """

    contraction: Contraction
    route: str  # "gemm", "swapped" (the same with A and B exchanged), "im2col" or "gather"

    @property
    def computes(self) -> Pass:
        return self.contraction.computes

    @property
    def element_bytes(self) -> int:
        return DTYPE_BYTES[self.contraction.dtype]

    @property
    def is_plain(self) -> bool:
        return self.route in ("gemm", "swapped")

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """Innermost first."""
        return () if self.is_plain else self.contraction.axes[::-1]

    @cached_property
    def phases(self) -> int:
        return prod(axis.stride for axis in self.axes) if self.computes is Pass.IMAGE else 1

    @cached_property
    def walks(self) -> tuple[Walk, ...]:
        backward = phase_walk if self.phases > 1 else Walk.backward
        return tuple(map(backward if self.computes is Pass.IMAGE else Walk.forward, self.axes))

    @property
    def exceeded_limit(self) -> str | None:
        return exceeded_limit(self.walks)

    @cached_property
    def pixels(self) -> int:
        """The im2col matrix's rows."""
        shape = self.contraction.features.shape
        return prod(shape[:-1]) if self.is_plain else shape[0] * prod(walk.outputs for walk in self.walks)

    @cached_property
    def taps(self) -> int:
        return self.contraction.taps

    @cached_property
    def viewed_channels(self) -> int:
        """Of one group of the tensor under the im2col view."""
        contraction = self.contraction
        return contraction.group_features if self.computes is Pass.IMAGE else contraction.group_channels

    @cached_property
    def result_channels(self) -> int:
        contraction = self.contraction
        return contraction.group_features if self.computes is Pass.FEATURES else contraction.group_channels

    def extents(self, run: int) -> tuple[int, int]:
        """M and N, when B is loaded in runs of this many channels."""
        if self.computes is Pass.FILTERS:
            return self.contraction.group_features, self.taps * round_up(self.viewed_channels, run)
        return (self.result_channels, self.pixels) if self.route == "swapped" else (self.pixels, self.result_channels)

    def steps(self, tile_k: int) -> int:
        """Along K, over all phases together."""
        if self.computes is Pass.FILTERS:
            return ceil_div(self.pixels, tile_k)
        return self.taps * ceil_div(self.viewed_channels, tile_k)

    @cached_property
    def stores_by_tma(self) -> bool:
        return self.element_bytes == 2 and self.phases == 1 and self.route != "swapped"

    @cached_property
    def operands(self) -> tuple[GemmOperand, ...]:
        """The cheapest access that each operand's shape allows. Its strides must not change the kernel."""
        contraction, chosen = self.contraction, []
        ring_is_free = self.stores_by_tma and self.route != "gather"
        for region, full_size in zip(contraction.operands, contraction.full_size):
            if full_size and ring_is_free and region.dtype == contraction.dtype:
                access, ring_is_free = "tile", False
            elif region.shape[-1] == 1 and not full_size:
                access = "pixel"
            else:
                access = "strided" if full_size or prod(region.shape[:-1]) > 1 else "channel"
            chosen.append(GemmOperand(region.dtype, access))
        return tuple(chosen)
