"""A contraction seen as a GEMM: which operands are views of what, and how large M, N and K are."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from ...epilogue.results import Results, operands_read
from ...layouts.arithmetic import ceil_div, round_up
from ...layouts.im2col import Axis, Walk, exceeded_limit
from ...layouts.linear import widest_vector
from ...layouts.phases import phase_walk
from ...problems.tensor_type import DTYPE_BYTES
from ...specs.gemm import PARTIAL_SUMS, GemmOperand
from ...specs.statistics import Statistic
from ..contraction import Contraction, Pass
from ..region import Region


def identity_axis(extent: int) -> Axis:
    return Axis(extent, extent, taps=1, stride=1, dilation=1, padding=0)


def is_pointwise(axes: tuple[Axis, ...]) -> bool:
    """Whether the im2col matrix is the image itself."""
    return all(axis == identity_axis(axis.extent) for axis in axes)


def splits_with_steps(steps: int, splits: int) -> int:
    """How many of `splits` equal splits get any steps."""
    return ceil_div(steps, ceil_div(steps, splits))


class Demands(NamedTuple):
    """The parts of a spec that a lowering dictates. They are the same at every batch size and spatial size."""

    dtype: str
    view: str  # the loader of the operand that the im2col view describes
    sums_pixels: bool
    axes: int
    phased: bool
    swapped: bool
    results: Results
    operands: tuple[GemmOperand, ...]
    statistics: tuple[Statistic, ...] = ()
    normalised_columns: int = 0  # all the channels, in whole vectors, if the last result is a norm over them
    planar: bool = False
    by_sample: bool = False  # the groups are samples, which share A
    transposes_a: bool = False

    def holds_norm(self, tile_n: int) -> bool:
        """Whether a tile so wide has all the channels that a norm reduces together."""
        if tile_n >= self.normalised_columns:
            return True
        return self.results[-1].group > 1 and tile_n % self.results[-1].group == 0


@dataclass(frozen=True)
class Lowering:
    """
    | computes | M                  | N              | K              | the im2col view is |
    |----------|--------------------|----------------|----------------|--------------------|
    | fprop    | output pixels      | features       | (tap, channel) | A, over the image  |
    | dgrad    | one phase's pixels | channels       | (tap, feature) | A, over features   |
    | wgrad    | features           | (tap, channel) | output pixels  | B, over the image  |
    """

    contraction: Contraction
    route: str  # "gemm", "swapped" (the same with A and B exchanged), "im2col" or "gather"

    @cached_property
    def computes(self) -> Pass:
        return self.contraction.computes

    @cached_property
    def element_bytes(self) -> int:
        return DTYPE_BYTES[self.contraction.dtype]

    @property
    def tf32(self) -> bool:
        return self.contraction.dtype == "float32"

    @property
    def groups(self) -> int:
        """How many independent products the launch has."""
        return self.contraction.groups

    @property
    def is_plain(self) -> bool:
        return self.route in ("gemm", "swapped")

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """Innermost first."""
        return () if self.is_plain else self.contraction.axes[::-1]

    @cached_property
    def phases(self) -> int:
        return prod(axis.stride for axis in self.axes) if self.computes is Pass.DGRAD else 1

    @cached_property
    def walks(self) -> tuple[Walk, ...]:
        backward = phase_walk if self.phases > 1 else Walk.backward
        return tuple(map(backward if self.computes is Pass.DGRAD else Walk.forward, self.axes))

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
        return contraction.group_features if self.computes is Pass.DGRAD else contraction.group_channels

    @cached_property
    def result_channels(self) -> int:
        contraction = self.contraction
        return contraction.group_features if self.computes is Pass.FPROP else contraction.group_channels

    def extents(self, run: int) -> tuple[int, int]:
        """M and N, when B is loaded in runs of this many channels."""
        if self.computes is Pass.WGRAD:
            return self.contraction.group_features, self.taps * round_up(self.viewed_channels, run)
        return (self.result_channels, self.pixels) if self.route == "swapped" else (self.pixels, self.result_channels)

    def steps(self, tile_k: int) -> int:
        """Along K, over all phases together."""
        if self.computes is Pass.WGRAD:
            return ceil_div(self.pixels, tile_k)
        return self.taps * ceil_div(self.viewed_channels, tile_k)

    def longest_steps(self, tile_k: int) -> int:
        """Along K, in the phase with the most taps. Splits divide these."""
        if self.phases == 1:
            return self.steps(tile_k)
        return prod(walk.taps for walk in self.walks) * ceil_div(self.viewed_channels, tile_k)

    def least_splits(self, tile_k: int) -> int:
        """The fewest splits that keep every accumulator within `MAX_TERMS`, not counting zeros that pad channels."""
        if self.computes is Pass.WGRAD:
            return ceil_div(self.steps(tile_k), self.contraction.max_terms // tile_k)
        # A norm is never split; the routes refuse a long one.
        if self.longest_steps(1) <= self.contraction.max_terms or self.contraction.finish:
            return 1
        return ceil_div(self.longest_steps(tile_k), self.contraction.max_terms // min(tile_k, self.viewed_channels))

    def filled_splits(self, tile_k: int, splits: int) -> int:
        return splits_with_steps(self.longest_steps(tile_k), splits)

    @property
    def defers_epilogue(self) -> bool:
        """Whether a second launch runs the epilogue. When swapped, gates and a channel's rows span tiles and lanes."""
        return self.route == "swapped" and (self.contraction.gated or bool(self.contraction.reductions))

    @cached_property
    def demands(self) -> Demands:
        contraction = self.contraction
        columns = round_up(self.result_channels, 8) if contraction.finish else 0
        fused: tuple[Any, ...] = (contraction.typed_epilogue, self.operands, contraction.statistics, columns)
        fused = (PARTIAL_SUMS, ()) if self.defers_epilogue else fused
        view, sums_pixels = "tiled" if self.is_plain else self.route, self.computes is Pass.WGRAD
        rows = len(self.axes), self.phases > 1, self.route == "swapped"
        return Demands(self.contraction.dtype, view, sums_pixels, *rows, *fused)._replace(
            planar=contraction.planar, transposes_a=sums_pixels
        )

    @cached_property
    def operands(self) -> tuple[GemmOperand, ...]:
        """The cheapest access that each operand's shape allows.

        Strides are ignored: they must not change the kernel.
        """
        contraction, chosen = self.contraction, []
        ring_is_free = True
        for position, (region, full_size) in enumerate(zip(contraction.operands, contraction.full_size)):
            if full_size and ring_is_free and self._fits_the_ring(position):
                access, ring_is_free = "tile", False
            elif region.shape[-1] == 1 and not full_size:
                access = "pixel"
            else:
                access = "strided" if full_size or prod(region.shape[:-1]) > 1 else "channel"
            chosen.append(GemmOperand(region.dtype, access))
        return tuple(chosen)

    @cached_property
    def accesses(self) -> tuple[tuple[str, ...], ...]:
        """Every access that can read each operand, since a reused kernel may have been built for another shape."""
        contraction, legal = self.contraction, []
        for position, region in enumerate(contraction.operands):
            accesses = ["pixel"] * (region.shape[-1] == 1)
            if region.shape[-1] == contraction.output.shape[-1]:
                accesses += ["strided"] + ["channel"] * (prod(region.shape[:-1]) == 1)
                accesses += ["tile"] * self._fits_the_ring(position)
            legal.append(tuple(accesses))
        return tuple(legal)

    def accepts(self, operands: tuple[GemmOperand, ...]) -> bool:
        return (
            [each.dtype for each in operands] == [each.dtype for each in self.demands.operands]
            and all(each.access in legal for each, legal in zip(operands, self.accesses))
            and sum(each.access == "tile" for each in operands) <= 1
        )

    def _fits_the_ring(self, position: int) -> bool:
        """Whether the operand can use the residual ring.

        That gives each chunk once, so not for a norm's second pass.
        """
        contraction = self.contraction
        read_again = contraction.finish and position in operands_read([contraction.finish])
        return self._has_ring and contraction.operands[position].dtype == contraction.dtype and not read_again

    @property
    def _has_ring(self) -> bool:
        """Whether TMA can load one operand, tile by tile."""
        return not (self.tf32 or self.contraction.planar) and self.phases == 1 and self.route in ("gemm", "im2col")

    def stores_pairs(self, result: Region) -> bool:
        """Whether a planar store can write every even pixel and the next as one word."""
        planes = result.move(-1, 1)
        is_aligned = widest_vector(planes.shape, planes.strides, planes.element_bytes, planes.alignment) >= 2
        return self.phases == 1 and planes.shape[-1] % 2 == 0 and is_aligned
