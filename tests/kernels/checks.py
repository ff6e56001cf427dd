"""Runs a task on guarded tensors and holds it to float64 torch."""

from dataclasses import replace
from math import inf, nan
from random import Random

from cute_kernels import planning
from cute_kernels.planning.gemm.configurations import Configuration
from cute_kernels.problems.tasks import Forward, InputGradient, WeightGradient
from cute_kernels.runtime import bind
from cute_kernels.specs.gemm import PARTIAL_SUMS
from tests.harness import assert_exact, reference, task_inputs


def three_passes(problem):
    return Forward(problem), InputGradient(problem.bare()), WeightGradient(problem.bare())


def check_exact(gpu, task, choice=None, inputs=None, seed=0, scalars=()):
    inputs = inputs or task_inputs(task, gpu.device, seed=seed)
    results = bind(task, inputs, choice=choice)(inputs, scalars)
    for actual, expected in zip(results, reference(task, inputs, scalars), strict=True):
        assert_exact(actual, expected)


def spoil_edges(tensor):
    """Puts a NaN or an infinity in each channel of the first sample: at two corners, and then at or near the edges."""
    random = Random(0)
    for channel in range(tensor.shape[1]):
        near = [random.choice([0, 0, 1, 2, extent // 2, -3, -2, -1, -1]) % extent for extent in tensor.shape[2:]]
        pixel = [-channel] * len(near) if channel < 2 else near
        tensor[(0, channel, *pixel)] = random.choice([nan, inf, -inf])


def choice_with(task, gpu, route=None, splits=1, stages=None, **wanted):
    """The best choice with no halo or patch that has the wanted fields, with another split or stage count if given."""
    wanted = {"multicast": "", **wanted}
    for choice in planning.choices(task, gpu.description):
        if choice.kernel.a.loader == "halo" or choice.kernel.patch:
            continue
        config = Configuration.of(choice.kernel)
        if route in (None, choice.route) and all(getattr(config, name) == value for name, value in wanted.items()):
            kernel = replace(choice.kernel, stages=stages or choice.kernel.stages)
            if splits > 1:
                bare = {
                    "results": PARTIAL_SUMS,
                    "operands": (),
                    "statistics": (),
                    "store_stages": 0,
                    "residual_stages": 0,
                }
                return replace(choice, kernel=replace(kernel, **bare), splits=splits)
            if choice.splits == 1:
                return replace(choice, kernel=kernel)
    raise LookupError(f"no choice has {wanted}")


def halo_choice(task, gpu, route="halo", **wanted):
    """The best choice with a halo whose kernel, or whose halo, has the wanted fields."""

    def field(spec, name):
        return getattr(spec.halo if hasattr(spec.halo, name) else spec, name)

    for choice in planning.choices(task, gpu.description):
        if choice.route == route and all(field(choice.kernel, name) == value for name, value in wanted.items()):
            return choice
    raise LookupError(f"no halo kernel has {wanted}")
