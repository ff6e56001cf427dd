"""The halo route's choices for a contraction, and their times by the cost model."""

from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

from ...architectures import Gpu
from ...specs.gemm import GemmSpec
from ...specs.halo import HaloLoop
from ..contraction import Contraction
from ..gemm.configurations import Configuration
from ..plans import Choice, PlanBuilder
from ..simt.traversal import LAUNCH_LIMIT
from ..strip_route import StripRoute
from .cost import MAX_PADDING, halo_seconds, padding_seconds
from .kernels import Convolution, kernel_for, kernels_of, suits, takes
from .launches import plan_halo
from .tiling import HaloTiling
from .wgrad import WgradRoute, takes_wgrad

HALO, HALO_FED = "halo", "halo_fed"  # the second applies the prologue, and reads an input's two parts, by itself


def halo_routes(contraction: Contraction, gpu: Gpu, feeding: float) -> dict[str, "HaloRoute | WgradRoute"]:
    """`feeding` is the seconds of the passes that make the input, where the kernel does not."""
    if takes_wgrad(contraction):
        return {HALO: WgradRoute(HALO, contraction, gpu)}
    routes = [HaloRoute(HALO, replace(contraction, feed=None) if contraction.feed else contraction, gpu, feeding)]
    routes += [HaloRoute(HALO_FED, contraction, gpu, 0.0)] if contraction.feed else []
    return {route.name: route for route in routes if takes(route.contraction)}


class HaloRoute(StripRoute[HaloTiling]):
    def plan(self, builder: PlanBuilder, fed: Contraction, choice: Choice) -> None:
        plan_halo(builder, fed, self._checked(choice).spec)

    @cached_property
    def _conv(self) -> Convolution:
        return Convolution.of(self._lowering)

    def _kernels(self, plausible: bool) -> tuple[GemmSpec, ...]:
        return kernels_of(self._conv, self._gpu.arch, plausible)

    def _fits(self, spec: GemmSpec) -> bool:
        conv, arch = self._conv, self._gpu.arch
        if spec.halo is None or spec.halo.taps != conv.taps or not (demands := self._as_read_by(spec, conv.demands)):
            return False
        expected = kernel_for(conv._replace(demands=demands), arch, Configuration.of(spec))
        if expected is None or expected.halo is None or expected == spec:
            return expected == spec
        halo = expected.halo if spec.halo.resident else replace(expected.halo, weight_stages=spec.halo.weight_stages)
        # The epilogue's rings take what room is left, so an earlier release may have given them other lengths.
        rings: dict[str, Any] = {
            name: max(getattr(spec, name), 2) for name in ("store_stages", "residual_stages") if getattr(expected, name)
        }
        return replace(expected, stages=spec.stages, halo=halo, **rings) == spec and suits(spec, arch)

    def _precedence(self, spec: GemmSpec) -> tuple[object, ...]:
        """The layer's own ways to read its operands come first."""
        accesses = [operand.access for operand in spec.operands]
        stages = spec.stages, spec.rings["weights"].stages
        return spec.operands != self._conv.demands.operands, Configuration.of(spec), stages, accesses

    def _is_padded(self, tiling: HaloTiling) -> bool:
        """Whether the tiles are mostly padding. Bundles are exempt, since the other routes would copy their tensors."""
        return tiling.pixels > MAX_PADDING * self._lowering.pixels and not tiling.halo.bundle

    def _tiling(self, spec: GemmSpec, splits: int) -> HaloTiling | None:
        tiling = HaloTiling.of(self._lowering, self._conv, spec, self._gpu)
        tiles, conv = tiling.tiles, self._conv
        sizes = (tiles.total * tiles.cluster * HaloLoop.most_rows, prod(conv.taps) * (conv.groups * conv.channels + 64))
        largest = max(*sizes, *(walk.extent + abs(walk.lower) for walk in self._lowering.walks))
        return tiling if largest <= LAUNCH_LIMIT and tiles.cluster <= self._gpu.sm_count else None

    def _seconds(self, tiling: HaloTiling) -> float:
        before = self._before + padding_seconds(self.contraction.source, self._gpu)
        return before + halo_seconds(self._cost, tiling) + self._cost.expanding_seconds(tiling.spec)
