"""Tiles as patches of an image, and their steps as planes and channels of the halo."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, Uint32

from ....layouts.arithmetic import Index, choose
from ....specs.halo import HaloSpec
from ...assembly import inline
from ..scheduler import Scheduler, Tile


class Step(NamedTuple):
    plane: Index  # the depth tap
    channel: Index  # of the input
    origin: tuple[Index, ...]  # the halo's first pixel


@dataclass(frozen=True)
class HaloScheduler(Scheduler):
    """Resident weights need a grid that is a multiple of the phases and columns, so that a CTA never changes its own.

    A CTA that slides takes one run of consecutive tiles, which follow one another in depth.
    """

    spec: HaloSpec

    @property
    def first(self) -> Int32:
        return super().first * self._run if self.spec.slides else super().first

    @property
    def stride(self) -> Int32:
        return Int32(1) if self.spec.slides else super().stride

    @property
    def end(self) -> Int32:
        return cutlass.min(super().end, self.first + self._run) if self.spec.slides else super().end

    def tile(self, index: Index) -> Tile:
        spec, tile, steps = self.spec, super().tile(index), self.arguments.steps
        assert self.arguments.halo is not None
        patch = self.arguments.halo.view.patch(spec.halo, self.arguments.order.coordinate(index).m)
        first_step: Index = 0
        if spec.slides:  # the accumulators already hold all but the last plane, unless a run starts here
            starts = (index == self.first) | (patch.corner[2] == 0)
            first_step = choose(starts, 0, steps - spec.weight_stages // spec.taps[0])
        return tile._replace(first_step=first_step, steps=steps - first_step, patch=patch)

    def step(self, tile: Tile, step: Index) -> Step:
        spec = self.spec
        assert tile.im2col is not None and tile.patch is not None
        plane, channel = tile.im2col.channels.divmod(step * spec.tile_k) if spec.axes == 3 else (0, step * spec.tile_k)
        if spec.bundle:
            channel = self.first_group(tile) * spec.bundle.channels
        return Step(plane, channel, spec.halo.origin(tile.im2col, tile.patch.corner, plane))

    def first_group(self, tile: Tile) -> Int32:
        assert self.spec.bundle is not None
        return Int32(Uint32(tile.n) // self.spec.bundle.features)

    @property
    def _run(self) -> Int32:
        assert self.arguments.halo is not None
        # Volatile for the same reason as `stride`.
        return inline("mov.u32 $0, $1;", "=r,r", [self.arguments.halo.run], [Int32], volatile=True)[0]
