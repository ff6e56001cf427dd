"""The implicit GEMM's choices for a contraction, and their times by the cost model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from ...architectures import Gpu
from ...layouts.arithmetic import ceil_div, round_up
from ...layouts.linear import VECTOR_BYTES
from ...specs.gemm import GemmSpec
from ..contraction import Contraction, Pass
from ..plans import Choice, PlanBuilder
from ..ranking import Candidate, IllegalChoice, Kernels, Unscored
from ..simt.copies import copy
from .configurations import Configuration
from .cost import GemmCost, pass_seconds
from .families import Family, Variant, Variants
from .launches import is_partial, plan_gemm, writes_partials
from .lowering import Lowering
from .routes import Offered, Pieces, possible_routes, take_route
from .tiling import Tiling

MIN_SPLIT_STEPS = 4  # fewer would not even fill the ring
MAX_PARTIAL_GROWTH = 2  # the splits' float32 sums may be this many times the contraction's tensors


def most_splits(cost: GemmCost, steps: int) -> int:
    """With more splits than this, each would be too short or their sums too large."""
    room = MAX_PARTIAL_GROWTH * cost.tensor_bytes // (4 * cost.result_size)
    return min(steps // MIN_SPLIT_STEPS, room)


def gemm_routes(contraction: Contraction, gpu: Gpu, feeding: float) -> dict[str, "GemmRoute"]:
    routes = possible_routes(contraction)
    return {name: GemmRoute(name, offered, contraction, gpu, feeding) for name, offered in routes.items()}


@dataclass
class GemmRoute:
    name: str
    offered: Offered
    contraction: Contraction
    gpu: Gpu
    feeding: float  # the seconds of the passes that make the input

    def unscored(self, plausible: bool) -> Iterable[Unscored]:
        if self.offered is Offered.FOR_REUSE or (plausible and self.offered is Offered.FOR_TUNING):
            return []
        return self._unscored(self.family.plausible if plausible else self.family.every, plausible)

    def unscored_among(self, kernels: Kernels) -> Iterable[Unscored]:
        return self._unscored(self.family.among(kernels), False)

    def seconds(self, choice: Choice) -> float:
        spec = checked(self.pieces, self.gpu, choice)
        config, in_parts = Configuration.of(spec), writes_partials(self.pieces.lowerings, spec, choice.splits)
        return self._seconds(self.family.holding(Variant(config, spec, spec)), config, spec, choice.splits, in_parts)

    def is_plausible(self, choice: Choice) -> bool:
        if self.offered is not Offered.ALWAYS or not isinstance(choice.kernel, GemmSpec):
            return False
        config = Configuration.of(choice.kernel)._replace(multicast="")
        variants = next((each for each in self.family.plausible if each.config == config), None)
        if variants is None or _is_mostly_padding(config, *self.lowering.extents(config.run)):
            return False
        return any((choice.kernel, choice.splits) == option[1:3] for option in self._options(variants, True))

    def plan(self, builder: PlanBuilder, fed: Contraction, choice: Choice) -> None:
        """Adds the choice's launches. `fed` is the contraction after the passes that make its input."""
        pieces = take_route(builder, fed, self.name)
        plan_gemm(builder, pieces.lowerings, checked(pieces, self.gpu, choice), choice.splits)
        if pieces.staged_result is not None:
            copy(builder, pieces.staged_result, self.contraction.results[0], "copy out the result")

    @cached_property
    def pieces(self) -> Pieces:
        return take_route(PlanBuilder(self.gpu, 0, rehearses=True), self.contraction, self.name)

    @cached_property
    def lowering(self) -> Lowering:
        return self.pieces.lowerings[0]

    @cached_property
    def longest(self) -> Lowering:
        return self.pieces.longest

    @cached_property
    def family(self) -> Family:
        return Family.of(self.lowering, self.gpu)

    @cached_property
    def cost(self) -> GemmCost:
        return GemmCost(self.lowering, self.gpu)

    def _unscored(self, offer: list[Variants], plausible: bool) -> Iterator[Unscored]:
        lowering, pieces = self.lowering, len(self.pieces.lowerings)
        layers, facts = lowering.phases * lowering.groups, {}
        for variants in offer:
            config = variants.config
            box = config.tile_k, config.run
            if box not in facts:
                before = self.feeding + self._preparing_seconds(config)
                must_split = self.longest.least_splits(config.tile_k) > 1
                facts[box] = (*lowering.extents(config.run), lowering.steps(config.tile_k), before, must_split)
            m, n, steps, before, must_split = facts[box]
            if not (plausible and _is_mostly_padding(config, m, n)):
                count = -(-m // config.tile_m) * -(-n // config.tile_n) * layers
                splitting = must_split or self._may_gain_from_splits(count, steps)
                at_least = self.cost.at_least(variants.step_floor, steps, count, splitting)
                yield Unscored(before + pieces * at_least, partial(self._candidates, variants, plausible))

    def _seconds(self, variants: Variants, config: Configuration, spec: GemmSpec, splits: int, in_parts: bool) -> float:
        lowerings, tiling = self.pieces.lowerings, Tiling.of(self.lowering, self.gpu, config, splits)
        if in_parts:
            pieces_only = splits == 1 and is_partial(lowerings, 1) and not self.lowering.defers_epilogue
            each = self.cost.seconds(variants.spec, config, tiling, splits, not pieces_only)
        else:
            each = self.cost.seconds(variants.spec, config, tiling, splits, False) + self.cost.expanding_seconds(spec)
        return self.feeding + self._preparing_seconds(config) + len(lowerings) * each

    def _candidates(self, variants: Variants, plausible: bool) -> Iterator[Candidate]:
        for config, spec, splits, in_parts in self._options(variants, plausible):
            yield Candidate(self._seconds(variants, config, spec, splits, in_parts), Choice(self.name, spec, splits))

    def _options(self, variants: Variants, plausible: bool) -> Iterator[tuple[Configuration, GemmSpec, int, bool]]:
        alone = Tiling.of(self.lowering, self.gpu, variants.config, 1)
        for splits in self._split_counts(alone, variants.config.tile_k):
            must_part = is_partial(self.pieces.lowerings, splits)
            # With few CTAs, L2 has bandwidth to spare and multicast only couples them.
            crowded = 2 * alone.total * splits > self.gpu.sm_count
            for config, whole, parted in variants.all if crowded or not plausible else variants.all[:1]:
                in_parts = must_part or (whole is None and may_split(self.lowering))
                if spec := parted if in_parts else whole:
                    yield config, spec, splits, in_parts

    def _may_gain_from_splits(self, tiles: int, steps: int) -> bool:
        return tiles < 2 * self.gpu.sm_count and steps >= 2 * MIN_SPLIT_STEPS

    def _split_counts(self, alone: Tiling, tile_k: int) -> list[int]:
        """Split counts to try: the fewest that accuracy allows, and those that fill its last wave or waves 1 to 3."""
        least, sm_count = self.longest.least_splits(tile_k), self.gpu.sm_count
        if least == 1 and not (self._may_gain_from_splits(alone.total, alone.steps) and may_split(self.lowering)):
            return [1]
        most = most_splits(self.cost, alone.steps)
        waves = (1, 2, 3, ceil_div(least * alone.total, sm_count))
        counts = (least, *(min(each * sm_count // alone.total, most) for each in waves))
        return sorted({self.longest.filled_splits(tile_k, count) for count in counts if count >= least})

    def _preparing_seconds(self, config: Configuration) -> float:
        """The time to unfold, or to copy with padded channels: to 16 bytes, or with groups to a whole box."""
        if self.pieces.unfolded_bytes:
            return pass_seconds(self.pieces.unfolded_bytes, self.gpu)
        lowering = self.lowering
        contraction, channels = lowering.contraction, lowering.viewed_channels
        multiple = VECTOR_BYTES // lowering.element_bytes
        if contraction.groups > 1 and not lowering.is_plain:
            multiple = config.run if lowering.computes is Pass.WGRAD else config.tile_k
        if channels % multiple == 0:
            return 0.0
        viewed = contraction.features if lowering.computes is Pass.DGRAD else contraction.image
        return pass_seconds(2 * viewed.nbytes * round_up(channels, multiple) // channels, self.gpu)


def _is_mostly_padding(config: Configuration, m: int, n: int) -> bool:
    return (config.tile_m > 2 * m and config.tile_m > 64) or (
        config.tile_n > 2 * n and config.tile_n > max(config.run, 8)
    )


def may_split(lowering: Lowering) -> bool:
    """Whether to consider float32 sums that a second launch finishes, where accuracy does not demand them."""
    return lowering.phases == 1 and not lowering.contraction.finish


def checked(pieces: Pieces, gpu: Gpu, choice: Choice) -> GemmSpec:
    """Validates a choice, which may come from a file.

    It is legal if planning could have made it, stage counts aside.
    """
    spec, lowerings, splits = choice.kernel, pieces.lowerings, choice.splits
    if isinstance(spec, GemmSpec) and splits >= 1:
        in_parts, least = writes_partials(lowerings, spec, splits), pieces.longest.least_splits(spec.tile_k)
        expected = Family.of(lowerings[0], gpu).kernel_like(spec, in_parts)
        if (
            expected is not None
            and (expected == spec or replace(expected, stages=spec.stages) == spec)
            and spec.shared_bytes <= gpu.arch.shared_bytes
            and (not in_parts or may_split(lowerings[0]) or least > 1)
            and least <= splits == pieces.longest.filled_splits(spec.tile_k, splits)
        ):
            return spec
    raise IllegalChoice(choice)
