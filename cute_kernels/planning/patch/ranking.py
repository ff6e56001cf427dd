"""The patch route's choices for a contraction, and their times by the cost model."""

from functools import cached_property

from ...architectures import Gpu
from ...layouts.arithmetic import ceil_div
from ...specs.gemm import GemmSpec
from ..contraction import Contraction, Pass
from ..gemm.cost import pass_seconds
from ..gemm.lowering import Lowering
from ..plans import Choice, PlanBuilder
from ..simt.traversal import LAUNCH_LIMIT
from ..strip_route import StripRoute
from .cost import patch_seconds
from .kernels import Stem, fits, kernels_of, takes
from .launches import order_for, plan_patch
from .tiling import PatchTiling, patch_count

PATCH = "patch"


def patch_routes(contraction: Contraction, gpu: Gpu, feeding: float) -> dict[str, "PatchRoute"]:
    """`feeding` is the seconds of the passes that make the input."""
    return {PATCH: PatchRoute(PATCH, contraction, gpu, feeding)} if takes(contraction) else {}


class PatchRoute(StripRoute[PatchTiling]):
    def plan(self, builder: PlanBuilder, fed: Contraction, choice: Choice) -> None:
        plan_patch(builder, Lowering(fed, "im2col"), self._checked(choice))

    @cached_property
    def _stem(self) -> Stem:
        return Stem.of(self._lowering)

    @property
    def _least_seconds(self) -> float:
        return self._before + self._gpu.rates.launch_seconds + self._cost.memory_seconds

    def _kernels(self, plausible: bool) -> tuple[GemmSpec, ...]:
        return kernels_of(self._stem, self._gpu.arch, plausible)

    def _fits(self, spec: GemmSpec) -> bool:
        stem = self._stem
        if spec.patch is None or spec.patch.taps != stem.patch.taps or spec.residual_stages:
            return False
        demands = self._as_read_by(spec, stem.demands)
        return demands is not None and fits(spec, stem._replace(demands=demands), self._gpu.arch)

    def _precedence(self, spec: GemmSpec) -> tuple[bool, str]:
        """The layer's own ways to read its operands come first."""
        return spec.operands != self._stem.demands.operands, repr(spec)

    def _split_work(self, spec: GemmSpec) -> tuple[int, int]:
        assert spec.patch is not None
        steps = patch_count(self._lowering, spec.patch) if self._lowering.computes is Pass.WGRAD else 1
        return steps, ceil_div(self._stem.features, spec.tile_m)

    def _tiling(self, spec: GemmSpec, splits: int) -> PatchTiling | None:
        assert spec.patch is not None
        rows = patch_count(self._lowering, spec.patch) * max(spec.patch.pixels, self._stem.features)
        spans = (walk.extent + 2 * abs(walk.lower) + walk.outputs * walk.stride for walk in self._lowering.walks)
        if max(rows, spec.patch.channels * max(spans)) > LAUNCH_LIMIT:
            return None
        return PatchTiling.of(self._lowering, spec, self._gpu, splits)

    def _seconds(self, tiling: PatchTiling) -> float:
        contraction = self.contraction
        order, lines = order_for(contraction.image, tiling.patch)
        staging = 0.0 if lines else pass_seconds(2 * contraction.image.nbytes, self._gpu)
        return self._before + staging + patch_seconds(self._cost, tiling, order)
