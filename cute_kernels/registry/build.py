"""Compiling ahead of time: which kernels requests need, and building them in parallel."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .. import planning
from ..errors import UnsupportedProblem
from ..specs.kernel import Binary, KernelSpec
from . import compiler
from .files import State
from .records import Request
from .registry import Registry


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
    """Records the requests and builds what they lack. Raises OSError if the registry cannot be written."""
    kernels: list[Kernel] = []
    refused = {}
    for request in dict.fromkeys(requests):
        try:
            kernels += kernels_for(registry, request)
        except UnsupportedProblem as error:
            refused[request] = str(error)
        else:
            registry.remember(request)
    return replace(build(registry, kernels, jobs, progress), refused=refused)


def recorded_requests(registry: Registry) -> list[Request]:
    """All that the registry was built or tuned for."""
    return [*registry.requests, *(Request(tuned.task, tuned.arch, tuned.sm_count) for tuned in registry.tunings)]


def kernels_for(registry: Registry, request: Request) -> list[Kernel]:
    """Those of the best choices and the tuned one, and the copies that an unexpected memory layout would add."""
    task, gpu = request.task, request.gpu
    choices = planning.tuning_candidates(task, gpu, request.candidates)
    if tuned := registry.tuned(task, gpu):
        choices.append(tuned.choice)
    specs = [spec for choice in choices for spec in planning.plan(task, gpu, choice).kernels]
    for dtype in dict.fromkeys(tensor.dtype for tensor in task.inputs):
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
            if fault.state in (State.NEWER, State.UNREADABLE) and registry.entries.may_hold(*kernel):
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


def _compile_all(kernels: list[Kernel], jobs: int) -> Generator[tuple[Kernel, Binary | str], None, None]:
    if min(jobs, len(kernels)) <= 1:
        yield from zip(kernels, map(_compile_one, kernels))
        return
    # Processes, since the DSL traces through globals. Spawned, since a fork would inherit threads and a CUDA context.
    pool = ProcessPoolExecutor(min(jobs, len(kernels)), multiprocessing.get_context("spawn"), _end_with_parent)
    try:
        futures = {pool.submit(_compile_one, kernel): kernel for kernel in kernels}
        for future in as_completed(futures):
            yield futures.pop(future), future.result()
    except BrokenExecutor as error:
        raise BuildError("a compiler process died, perhaps short of memory; run again with fewer jobs") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _compile_one(kernel: Kernel) -> Binary | str:
    if not compiler.is_installed():
        raise BuildError(f"{kernel.spec.name} must be built, but {compiler.MISSING}")
    try:
        return compiler.compile_binary(*kernel)
    except Exception as error:  # as text, since the DSL's exceptions do not all survive the trip between processes
        return f"{type(error).__name__}: {error}"


def _end_with_parent() -> None:
    """A pool's workers would otherwise wait for ever on a parent that was killed."""

    def watch(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, args=(multiprocessing.parent_process(),), daemon=True).start()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
