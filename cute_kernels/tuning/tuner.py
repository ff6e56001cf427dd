"""Finds a task's fastest plan by timing the cost model's best few."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch

from ..planning.plans import Choice
from ..problems.tasks import Task
from ..registry import Registry, Tuned
from ..runtime.active import active_driver
from ..runtime.binding import bind
from ..runtime.cache import forget_plans
from .timer import Contender, Timer
from .torch_equivalent import ProductTask, empty_like_task, integer_reference, torch_equivalent, torch_settings

_FLOAT32_EPILOGUE_ERROR = 2**-16  # relative; both sides approximate functions such as exp and sin


@dataclass(frozen=True)
class Outcome:
    tuned: Tuned | None  # None if no candidate was right
    times_us: dict[Choice, float]  # in the cost model's order
    wrong: dict[Choice, str]


def tune_task(task: Task, registry: Registry, timer: Timer, candidates: int) -> Outcome:
    """Checks and times the best candidates that the registry can serve, and stores the fastest right one."""
    if not isinstance(task, ProductTask) or not task.macs:
        raise ValueError("only a convolution or a linear with something to multiply has plans to choose from")
    device = timer.clock.device
    gpu = active_driver().describe(device)
    inputs = [empty_like_task(task, tensor, device) for tensor in task.inputs]
    # With nothing runnable, binding the default plan raises the error that says what to build.
    choices: list[Choice | None] = [*registry.candidates(task, gpu, candidates)]
    plans = [bind(task, inputs, choice=choice, registry=registry) for choice in choices or [None]]

    generator = torch.Generator(device).manual_seed(0)
    for tensor in inputs:
        tensor.random_(-1, 2, generator=generator)
    expected = integer_reference(task, inputs)
    wrong = {bound.plan.choice: fault for bound in plans if (fault := _mismatch(bound(inputs), expected))}
    del expected
    contenders: dict[Choice | None, Contender] = {b.plan.choice: b for b in plans if b.plan.choice not in wrong}
    if not contenders:
        return Outcome(None, {}, wrong)

    fill_for_timing(task, inputs, generator)
    with torch_settings():
        times = timer.compare({**contenders, None: functools.partial(torch_equivalent, task)}, inputs)
    ours = {choice: time for choice, time in times.items() if choice is not None}
    best = min(ours, key=ours.__getitem__)
    tuned = Tuned(task, gpu.arch.name, gpu.sm_count, best, ours[best], times[None], timer.clock.device_name)
    registry.tunings.put(tuned)
    forget_plans()
    return Outcome(tuned, ours, wrong)


def fill_for_timing(
    task: ProductTask, inputs: Sequence[torch.Tensor], generator: torch.Generator | None = None
) -> None:
    """Normal values that give results of about unit size. Zeros and small integers draw less power, and run faster."""
    terms = max(1, task.macs // max(1, prod(task.outputs[0].shape)))
    for position, tensor in enumerate(inputs):
        tensor.normal_(std=terms**-0.5 if position == 1 else 1.0, generator=generator)


def _mismatch(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> str:
    """Empty if every element is within a rounding of the reference."""
    for result, reference in zip(results, expected, strict=True):
        rounded = reference.to(result.dtype).float()
        relative = max(torch.finfo(result.dtype).eps, _FLOAT32_EPILOGUE_ERROR)
        absolute = _FLOAT32_EPILOGUE_ERROR * rounded.nan_to_num(0, 0, 0).abs_().max().item()
        differs = ~torch.isclose(result.float(), rounded, relative, absolute, equal_nan=True)
        if count := int(differs.count_nonzero()):
            return f"{count} of {result.numel()} elements differ from torch's"
    return ""
