"""Holds each audited kernel's bound against the time that the planner expects of it."""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from cute_kernels import planning
from cute_kernels.architectures import Gpu
from cute_kernels.errors import UnsupportedProblem
from cute_kernels.planning.plans import Launch
from cute_kernels.problems.tasks import Sum, Task, WeightGradient, computed_shape
from cute_kernels.registry import Request
from cute_kernels.registry.build import Kernel
from cute_kernels.sass.bound import Program, bound_of
from cute_kernels.sass.listing import Listing

# A bound is well above a prediction when it passes it by both of these.
SLOW_RATIO, SLOW_SECONDS = 1.25, 2e-6
_EFFORT = 20_000  # enough for two figures


class Use(NamedTuple):
    """One launch of a kernel, and what is expected of the whole plan that it belongs to."""

    task: Task
    gpu: Gpu
    launch: Launch
    expected_seconds: float


class Pace(NamedTuple):
    instructions: float  # for each output element
    ratio: float  # of the bound to the expected time
    complaint: str  # empty unless the kernel is slow


def elements_of(task: Task) -> int:
    """The elements of the output. For a weight's gradient or a sum, whose output is small, those of the input."""
    if isinstance(task, WeightGradient | Sum):
        return prod(task.inputs[0].shape)
    return prod(computed_shape(task))


def largest_uses(requests: Iterable[Request]) -> dict[Kernel, Use]:
    """For each kernel, its launch in the plan that is expected to take longest."""
    uses: dict[Kernel, Use] = {}
    for request in dict.fromkeys(requests):
        task, gpu = request.task, request.gpu
        # The cost model knows only the tensor cores. Any other plan should be as fast as memory.
        moving = sum(each.nbytes for each in (*task.inputs, *task.outputs)) / gpu.chip.memory_bytes_per_second
        try:
            plans = [
                planning.plan(task, gpu, each) for each in planning.tuning_candidates(task, gpu, request.candidates)
            ]
        except UnsupportedProblem:
            continue  # the audit reports it
        for plan in plans:
            expected = planning.predicted_seconds(task, gpu, plan.choice) or moving
            for launch in plan.launches:
                kernel = Kernel(launch.spec, request.arch)
                if kernel not in uses or expected > uses[kernel].expected_seconds:
                    uses[kernel] = Use(task, gpu, launch, expected)
    return uses


def pace_of(use: Use, listing: Listing) -> Pace:
    bound, expected = bound_of(use.launch, Program(listing), use.gpu, _EFFORT), use.expected_seconds
    slow = bound.seconds > max(SLOW_RATIO * expected, expected + SLOW_SECONDS)
    complaint = f"at least {bound.seconds * 1e6:.1f} us by {bound.cause}, where {expected * 1e6:.1f} us is predicted"
    return Pace(bound.instructions / max(1, elements_of(use.task)), bound.seconds / expected, complaint * slow)
