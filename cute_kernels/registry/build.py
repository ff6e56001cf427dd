"""Compiling ahead of time: which kernels requests need, and building them in parallel."""

import os
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .. import planning
from ..architectures import Gpu
from ..errors import UnsupportedProblem
from ..planning import cover
from ..planning.ranking import Kernels
from ..problems.sizes import extremes, landmarks, samples
from ..problems.tasks import Product, Task
from ..specs.kernel import Binary, KernelSpec
from . import compiler, notices, worker
from .files import State
from .records import Request
from .registry import Registry

MOST_AUTOMATIC_JOBS = 8  # for compiling inside a user's program, where every rank of a training job may compile too


class Kernel(NamedTuple):
    spec: KernelSpec
    arch: str


class BuildError(RuntimeError):
    """Nothing more can be compiled. What was finished is in the registry."""


@dataclass
class Report:
    needed: list[Kernel] = field(default_factory=list)
    compiled: list[Kernel] = field(default_factory=list)
    failed: dict[Kernel, str] = field(default_factory=dict)
    refused: dict[Request, str] = field(default_factory=dict)


Progress = Callable[[int, int], None]  # takes how many kernels are done, and of how many


def precompile(
    registry: Registry, requests: Iterable[Request], jobs: int | None = None, progress: Progress | None = None
) -> Report:
    """Records the requests, and builds their best kernels and whatever else the same layers need at other sizes.

    Raises OSError if the registry cannot be written.
    """
    kernels: list[Kernel] = []
    refused, accepted = {}, []
    for request in sorted(dict.fromkeys(requests), key=lambda request: bool(request.smallest)):
        try:
            kernels += kernels_for(registry, request)
            if request.smallest:
                kernels += _further_kernels(cover.covering, request.sizes(samples), request, kernels)
        except UnsupportedProblem as error:
            refused[request] = str(error)
        else:
            registry.remember(request)
            accepted.append(request)
    kernels = list(dict.fromkeys(kernels))
    for request in accepted:
        if isinstance(task := request.task, Product):
            others: list[Task] = [replace(task, problem=problem) for problem in extremes(task.problem)]
            kernels += _further_kernels(cover.completing, others, request, kernels)
    return replace(build(registry, kernels, jobs, progress), refused=refused)


def _further_kernels(
    choose: Callable[[list[Task], Gpu, Kernels], list[KernelSpec]],
    tasks: list[Task],
    request: Request,
    kernels: list[Kernel],
) -> list[Kernel]:
    built = frozenset(spec for spec, arch in kernels if arch == request.arch)
    return [Kernel(spec, request.arch) for spec in choose(tasks, request.gpu, built)]


def recorded_requests(registry: Registry) -> list[Request]:
    """All that the registry was built or tuned for."""
    return [*registry.requests, *(Request(tuned.task, tuned.arch, tuned.sm_count) for tuned in registry.tunings)]


def kernels_for(registry: Registry, request: Request) -> list[Kernel]:
    """The kernels of the best choices and of the tuned one, and the copies that another memory layout would need.

    A range is planned at its landmark sizes. Its best choices count only if it is to be tuned, since `precompile`
    otherwise covers it with fewer kernels.
    """
    gpu, specs = request.gpu, []
    for task in request.sizes(landmarks):
        covered = request.smallest and request.candidates == 1
        choices = [] if covered else planning.tuning_candidates(task, gpu, request.candidates)
        if tuned := registry.tuned(task, gpu):
            choices.append(tuned.choice)
        specs += [spec for choice in choices for spec in planning.plan(task, gpu, choice).kernels]
    for dtype in dict.fromkeys(tensor.dtype for tensor in (*task.inputs, *task.outputs)):
        specs.extend(planning.copy_kernels(dtype))
    return [Kernel(spec, request.arch) for spec in specs]


def build(
    registry: Registry, kernels: Iterable[Kernel], jobs: int | None = None, progress: Progress | None = None
) -> Report:
    """Compiles and stores those that are absent or damaged. One kernel's failure does not stop the others."""
    report = Report(needed=list(dict.fromkeys(kernels)))
    absent = []
    for kernel in report.needed:
        if fault := registry.entries.fault(*kernel):
            if fault.state in (State.NEWER, State.UNREADABLE) and os.path.isdir(registry.entries.folder(*kernel)):
                report.failed[kernel] = f"its entry is {fault}"
            else:
                absent.append(kernel)
    if absent and progress:
        progress(0, len(absent))
    with closing(_compile_all(absent, jobs or _usable_cores())) as outcomes:
        for done, (kernel, outcome) in enumerate(outcomes, 1):
            if isinstance(outcome, Binary):
                registry.entries.save(*kernel, outcome)
                report.compiled.append(kernel)
            else:
                report.failed[kernel] = outcome
            if progress:
                progress(done, len(absent))
    return report


def compile_missing(registry: Registry, tasks: Iterable[Task], gpu: Gpu) -> None:
    """Compiles in parallel what calls of these tasks would compile one by one. What fails is left for its call."""
    missing = registry.missing(tasks, gpu)
    if missing and registry.can_compile():
        compile_announced(registry, (spec for specs in missing.values() for spec in specs), gpu.arch.name)
        with registry.writing_if_possible():
            for task in missing:
                registry.remember(Request(task, gpu.arch.name, gpu.sm_count))


def compile_announced(registry: Registry, specs: Iterable[KernelSpec], arch: str) -> dict[KernelSpec, Binary | str]:
    """Compiles with progress on standard error. Returns each binary or why it failed, and stores them if it can."""
    kernels = [Kernel(spec, arch) for spec in dict.fromkeys(specs)]
    finished: dict[KernelSpec, Binary | str] = {}
    with (
        notices.compiling_many(len(kernels), arch, registry.path) as progress,
        closing(_compile_all(kernels, min(_usable_cores(), MOST_AUTOMATIC_JOBS))) as outcomes,
    ):
        for kernel, outcome in outcomes:
            if isinstance(outcome, Binary):
                with registry.writing_if_possible():
                    registry.entries.save(*kernel, outcome)
            finished[kernel.spec] = outcome
            progress(len(finished))
    return finished


def _compile_all(kernels: list[Kernel], jobs: int) -> Generator[tuple[Kernel, Binary | str], None, None]:
    jobs = max(1, min(jobs, len(kernels)))
    futures: dict[Future[Binary | str], Kernel] = {}
    with compiler.processes(jobs), ThreadPoolExecutor(jobs) as threads:
        try:
            futures.update((threads.submit(_compile_one, kernel), kernel) for kernel in kernels)
            for future in as_completed(futures):
                yield futures.pop(future), future.result()
        except KeyboardInterrupt:
            threads.shutdown(wait=False, cancel_futures=True)
            while any(future.running() for future in futures):  # a thread may be about to start its worker
                worker.kill_all()
                time.sleep(0.01)
            raise
        finally:
            threads.shutdown(cancel_futures=True)


def _compile_one(kernel: Kernel) -> Binary | str:
    try:
        if compiler.is_installed():
            return compiler.compile_binary(*kernel)
    except worker.CompileError as error:
        return str(error)
    raise BuildError(f"{kernel.spec.name} must be built, but {compiler.MISSING}")


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
