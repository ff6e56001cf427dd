"""`cute-kernels tune`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ..architectures import Gpu
from ..errors import KernelNotFound, UnsupportedProblem
from ..problems.tasks import Product, Task
from ..registry import Registry
from ..workloads.descriptions import describe_task
from .output import BadInput, complain, counted, say, writing_to
from .precompile import build_and_report
from .selection import Jobs, Selection, local_gpu, with_selection

if TYPE_CHECKING:
    from ..tuning.timer import Timer


@with_selection
def tune(
    selection: Selection,
    candidates: Annotated[int, typer.Option(min=1, metavar="N", help="How many of each layer's plans to time.")] = 6,
    jobs: Jobs = None,
    resume: Annotated[bool, typer.Option("--resume", help="Skip layers that are tuned already.")] = False,
) -> None:
    """Time each layer's best plans on this GPU beside torch, and store the fastest right one."""
    registry, groups = selection.registry, selection.workload_groups()
    gpu, timer = _gpu_and_timer()
    selection.require_only(gpu)
    requests = [
        request
        for request in selection.requests(groups, candidates)
        if isinstance(task := request.task, Product) and task.macs and not (resume and registry.tuned(task, gpu))
    ]
    if requests and registry.can_compile() and not build_and_report(registry, requests, jobs):
        raise typer.Exit(1)
    tasks = dict.fromkeys(request.task for request in requests)
    outcomes = [_tune_one(task, registry, timer, candidates) for task in tasks]
    say(f"Tuned {sum(outcomes)} of {counted(len(tasks), 'task')} without a fault. Registry: {registry.path}")
    if not all(outcomes):
        raise typer.Exit(1)


def _gpu_and_timer() -> tuple[Gpu, "Timer"]:
    gpu = local_gpu()
    if gpu is None:
        raise BadInput(
            "tune times kernels on a GPU, and torch finds no supported one here. "
            "Build the candidates with `precompile --candidates N`, and tune on the machine that has the GPU"
        )
    from ..tuning.timer import GraphClock, Timer

    return gpu, Timer(GraphClock())


def _tune_one(task: Task, registry: Registry, timer: "Timer", candidates: int) -> bool:
    import torch

    from ..tuning.tuner import tune_task

    try:
        with writing_to(registry):
            outcome = tune_task(task, registry, timer, candidates)
    except (KernelNotFound, UnsupportedProblem, torch.OutOfMemoryError) as error:
        complain(f"{describe_task(task)}: {error}")
        return False
    for choice, mismatch in outcome.wrong.items():
        complain(f"{describe_task(task)}: WRONG RESULT from {choice}: {mismatch}")
    if tuned := outcome.tuned:
        rank = list(outcome.times_us).index(tuned.choice) + 1
        say(
            f"{describe_task(task)}: {tuned.ours_us:.1f} us, torch {tuned.torch_us:.1f} us "
            f"({tuned.torch_us / tuned.ours_us:.2f}x); candidate {rank} of {len(outcome.times_us)}"
        )
    return not outcome.wrong
