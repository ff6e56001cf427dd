"""Ranks the legal choices for a contraction by the cost model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ...architectures import Gpu
from ...layouts.arithmetic import ceil_div, round_up
from ...layouts.linear import VECTOR_BYTES
from ...specs.gemm import GemmSpec
from ..contraction import Contraction, Pass
from ..plans import Choice, PlanBuilder
from .configurations import Configuration, b_run, configurations, mainloops, multicasts, spec_for
from .cost import GemmCost, pass_seconds
from .launches import is_partial
from .lowering import Lowering
from .routes import Route, route_names, take_route
from .tiling import Tiling

MIN_SPLIT_STEPS = 4  # fewer would not even fill the ring
MAX_PARTIAL_GROWTH = 2  # of the splits' float32 sums, over the contraction's tensors


class _Candidate(NamedTuple):
    seconds: float
    name: str
    route: Route
    config: Configuration
    splits: int


def ranked_choices(contraction: Contraction, gpu: Gpu) -> Iterator[Choice]:
    """The plausible choices, best first. Then the rest: only a registry that lacks the former ever asks for them."""
    routes = {name: take_route(PlanBuilder(gpu, 0), contraction, name) for name in route_names(contraction)}
    seen = set()
    for plausible in (True, False):
        names = [name for name in routes if not (plausible and name == "im2col" and "gemm" in routes)]
        candidates = [each for name in names for each in _candidates(name, routes[name], gpu, plausible)]
        for _, name, route, config, splits in sorted(candidates, key=lambda candidate: candidate.seconds):
            if (name, config, splits) not in seen:
                seen.add((name, config, splits))
                partial = is_partial(route.lowerings, splits)
                yield Choice(name, spec_for(route.lowerings[0].demands, gpu.arch, config, partial), splits)


def _candidates(name: str, route: Route, gpu: Gpu, plausible: bool) -> Iterator[_Candidate]:
    lowering = route.lowerings[0]
    cost = GemmCost(lowering, gpu)
    every = (config for loop in mainloops(lowering, gpu.arch) for config in configurations(lowering, gpu.arch, loop))
    for tile in _plausible_configurations(lowering, gpu) if plausible else every:
        spec = spec_for(lowering.demands, gpu.arch, tile)
        assert spec is not None
        alone, before = Tiling.of(lowering, gpu, tile, 1), _preparing_seconds(route, gpu, tile)
        for splits in _split_counts(lowering, gpu, alone, cost):
            # With few CTAs, L2 has bandwidth to spare and multicast only couples them.
            crowded = 2 * alone.total * splits > gpu.sm_count
            for multicast in multicasts(lowering, gpu, tile) if crowded or not plausible else ("",):
                config = tile._replace(multicast=multicast)
                seconds = cost.seconds(spec, config, Tiling.of(lowering, gpu, config, splits), splits)
                yield _Candidate(before + len(route.lowerings) * seconds, name, route, config, splits)


def choice_seconds(contraction: Contraction, gpu: Gpu, choice: Choice) -> float:
    """The time by which `ranked_choices` ranks this one."""
    route = take_route(PlanBuilder(gpu, 0), contraction, choice.route)
    lowering, config = route.lowerings[0], Configuration.of(check_choice(route, gpu, choice))
    spec, tiling = spec_for(lowering.demands, gpu.arch, config), Tiling.of(lowering, gpu, config, choice.splits)
    assert spec is not None
    seconds = GemmCost(lowering, gpu).seconds(spec, config, tiling, choice.splits)
    return _preparing_seconds(route, gpu, config) + len(route.lowerings) * seconds


def _preparing_seconds(route: Route, gpu: Gpu, config: Configuration) -> float:
    """Of unfolding, or of the copy that pads channels: to 16 bytes, or in groups to a whole box."""
    if route.unfolded_bytes:
        return pass_seconds(route.unfolded_bytes, gpu)
    lowering = route.lowerings[0]
    contraction, channels = lowering.contraction, lowering.viewed_channels
    multiple = VECTOR_BYTES // lowering.element_bytes
    if contraction.groups > 1 and not lowering.is_plain:
        multiple = config.run if lowering.computes is Pass.WGRAD else config.tile_k
    if channels % multiple == 0:
        return 0.0
    viewed = contraction.features if lowering.computes is Pass.DGRAD else contraction.image
    return pass_seconds(2 * viewed.nbytes * round_up(channels, multiple) // channels, gpu)


def _plausible_configurations(lowering: Lowering, gpu: Gpu) -> Iterator[Configuration]:
    """Leaves out tiles that are mostly padding, K steps that a longer one beats, and a slower mainloop."""
    fewest: dict[tuple[int, int, bool], int] = {}
    every = mainloops(lowering, gpu.arch)
    for loop in (loop for loop in every if type(loop) is type(every[0])):
        for config in configurations(lowering, gpu.arch, loop):
            m, n = lowering.extents(config.run)
            if config.tile_m > max(2 * m, 64) or config.tile_n > max(2 * n, config.run, 8):
                continue
            tile = (config.tile_m, config.tile_n, config.pingpong)
            depth = 0 if lowering.computes is Pass.WGRAD else lowering.steps(config.tile_k) * config.tile_k
            if tile not in fewest or depth < fewest[tile]:
                fewest[tile] = depth
                yield config


def _split_counts(lowering: Lowering, gpu: Gpu, alone: Tiling, cost: GemmCost) -> list[int]:
    """One, and the counts that just fill one, two or three waves."""
    if lowering.phases > 1 or alone.total >= 2 * gpu.sm_count:
        return [1]
    most = min(alone.steps // MIN_SPLIT_STEPS, MAX_PARTIAL_GROWTH * cost.tensor_bytes // (4 * cost.result_size))
    wanted = (min(waves * gpu.sm_count // alone.total, most) for waves in (1, 2, 3))
    return sorted({1, *(_without_empty_splits(alone.steps, count) for count in wanted if count > 1)})


def _without_empty_splits(steps: int, splits: int) -> int:
    return ceil_div(steps, ceil_div(steps, splits))


def check_choice(route: Route, gpu: Gpu, choice: Choice) -> GemmSpec:
    """A choice may come from a file. It is legal if planning could have made it, whatever its stage counts."""
    spec, lowering, splits = choice.kernel, route.lowerings[0], choice.splits
    if isinstance(spec, GemmSpec) and splits >= 1:
        config = Configuration.of(spec)
        expected = spec_for(lowering.demands, gpu.arch, config, is_partial(route.lowerings, splits))
        steps = [piece.steps(spec.tile_k) for piece in route.lowerings]
        if (
            expected is not None
            and replace(expected, stages=spec.stages) == spec
            and spec.shared_bytes <= gpu.arch.shared_bytes
            and config.run == b_run(lowering, spec.tile_n)
            and config.multicast in multicasts(lowering, gpu, config)
            and (
                splits == 1 or (lowering.phases == 1 and all(_without_empty_splits(n, splits) == splits for n in steps))
            )
        ):
            return spec
    raise ValueError(f"{choice} cannot run this problem")
