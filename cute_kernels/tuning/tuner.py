"""Finds a task's fastest plan by timing the cost model's best few."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch

from .. import planning
from ..errors import UnsupportedProblem
from ..planning.plans import Choice
from ..problems.tasks import Forward, ProductTask, Task
from ..registry import Registry, Tuned
from ..registry.worker import CompileError
from ..runtime.active import active_driver
from ..runtime.binding import BoundPlan, bind
from ..runtime.cache import forget_plans
from .rival import rival
from .timer import Contender, Timer
from .torch_equivalent import torch_settings
from .trial import Trial, replay_fault, with_scalars


@dataclass(frozen=True)
class Outcome:
    tuned: Tuned | None  # None if no candidate was right
    times_us: dict[Choice, float]  # of the right ones, in the cost model's order
    predicted_us: dict[Choice, float]  # the cost model's, for those of them that it models
    wrong: dict[Choice, str]


def tune_task(task: Task, registry: Registry, timer: Timer, candidates: int) -> Outcome:
    """Measures the task's candidates, and stores the fastest right one."""
    outcome = measure(task, registry, timer, candidates)
    if outcome.tuned:
        registry.tunings.put(outcome.tuned)
        forget_plans()
    return outcome


def measure(task: Task, registry: Registry, timer: Timer, candidates: int) -> Outcome:
    """Checks the best candidates that the registry can serve, times them beside torch, and checks the timed replays."""
    if not isinstance(task, ProductTask) or not task.macs:
        raise ValueError("only a convolution or a linear with something to multiply has plans to choose from")
    device = timer.clock.device
    gpu, trial = active_driver().describe(device), Trial(task, device)
    inputs = trial.inputs
    bound = _bound(task, inputs, registry.candidates(task, gpu, candidates), registry)
    runs = {each.plan.choice: with_scalars(task, each) for each in bound}
    wrong = {choice: fault for choice, run in runs.items() if (fault := trial.fault(run))}
    del trial
    ours = {choice: run for choice, run in runs.items() if choice not in wrong}
    if not ours:
        return Outcome(None, {}, {}, wrong)

    fill_for_timing(task, inputs, torch.Generator(device).manual_seed(0))
    contenders: dict[Choice | None, Contender] = {**ours, None: rival(task, inputs)}  # type: ignore[dict-item]
    with torch_settings(problem=task.problem):
        timings = timer.race(contenders, inputs, checked=ours)
    for choice, run in ours.items():
        if fault := replay_fault(timings[choice].written, run(inputs)):
            wrong[choice] = fault
    times = {choice: timings[choice].us for choice in ours if choice not in wrong}
    if not times:
        return Outcome(None, {}, {}, wrong)

    best = min(times, key=times.__getitem__)
    tuned = Tuned(task, gpu.arch.name, gpu.sm_count, best, times[best], timings[None].us, timer.clock.device_name)
    predicted = {
        choice: 1e6 * seconds for choice in times if (seconds := planning.predicted_seconds(task, gpu, choice))
    }
    return Outcome(tuned, times, predicted, wrong)


def _bound(task: Task, inputs: Sequence[torch.Tensor], choices: list[Choice], registry: Registry) -> list[BoundPlan]:
    """Binds the choices that compile and fit this GPU. If none does, the default plan raises the reason."""
    bound = []
    for choice in choices:
        try:
            bound.append(bind(task, inputs, choice=choice, registry=registry))
        except (CompileError, UnsupportedProblem) as error:
            warnings.warn(f"a candidate is left out: {error}", RuntimeWarning, stacklevel=2)
    return bound or [bind(task, inputs, registry=registry)]


def fill_for_timing(
    task: ProductTask, inputs: Sequence[torch.Tensor], generator: torch.Generator | None = None
) -> None:
    """Fills the inputs with normal values, scaled so that the results are near 1.

    Zeros and small integers would run too fast: they draw less power, so the GPU would keep a higher clock.
    """
    terms = max(
        1, task.macs // max(1, prod(task.problem.product if isinstance(task, Forward) else task.outputs[0].shape))
    )
    for position, tensor in enumerate(inputs):
        tensor.normal_(std=terms**-0.5 if position == 1 else 1.0, generator=generator)
