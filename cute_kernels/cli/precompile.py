"""`cute-kernels precompile`."""

import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from ..problems.tasks import Product
from ..registry import Registry, Request, build
from ..registry.files import State
from ..workloads import Layer
from ..workloads.descriptions import describe_task
from .output import BadInput, complain, console, counted, say, writing_to
from .selection import Group, Jobs, Selection, parse_task, with_selection


@with_selection
def precompile(
    selection: Selection,
    jobs: Jobs = None,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Build all that the registry was built for before.")
    ] = False,
    candidates: Annotated[int, typer.Option(min=1, metavar="N", help="Build each layer's N best plans, for tune.")] = 1,
    task: Annotated[
        str | None, typer.Option(metavar="JSON", help="One task, as a KernelNotFound error gives it.")
    ] = None,
) -> None:
    """Compile the kernels that workloads need. This takes no GPU."""
    registry = selection.registry
    groups, requests = selection.workload_groups(required=not (refresh or task)), []
    if task:
        parsed = parse_task(task)
        requests += [Request(parsed, gpu.arch.name, gpu.sm_count, candidates) for gpu in selection.gpus]
        if selection.backward and isinstance(parsed, Product):
            groups += [Group("--task", gpu, [Layer(parsed.problem)]) for gpu in selection.gpus]
    requests += selection.requests_to_serve(groups, candidates)
    unusable = refresh and _report_unusable_records(registry)
    if refresh:
        requests += build.recorded_requests(registry)
    if not requests and not unusable:
        raise BadInput(f"the registry {registry.path} has no records to refresh from; name a workload")
    if not build_and_report(registry, requests, jobs) or unusable:
        raise typer.Exit(1)


def build_and_report(registry: Registry, requests: list[Request], jobs: int | None) -> bool:
    """Returns whether every request now has its kernels."""
    return report_build(registry, partial(build.precompile, registry, requests, jobs))


def report_build(registry: Registry, run: Callable[[build.Progress], build.Report]) -> bool:
    """Runs a build under a progress bar, and says what came of it."""
    started = time.monotonic()
    screen = console(stderr=True)
    columns = ("Compiling", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with (
        writing_to(registry),
        Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar,
    ):
        row = bar.add_task("", total=None)
        report = run(lambda done, of: bar.update(row, completed=done, total=of))

    for request, reason in report.refused.items():
        complain(f"refused: {describe_task(request.task)} on {request.arch}: {reason}")
    for kernel, reason in report.failed.items():
        complain(f"failed: {kernel.spec.name} for {kernel.arch}: {reason}")
    present = len(report.needed) - len(report.compiled) - len(report.failed)
    say(
        f"Compiled {_kernels(report.compiled)} in {time.monotonic() - started:.1f} s; "
        f"{present} already present{f', {len(report.failed)} failed' if report.failed else ''}."
    )
    archs = ", ".join(dict.fromkeys([kernel.arch for kernel in report.needed] + [each.arch for each in report.refused]))
    say(f"Needed for {archs}: {_kernels(report.needed)}. Registry: {registry.path}")
    return not (report.refused or report.failed)


def _kernels(kernels: list[build.Kernel]) -> str:
    return f"{counted(len(kernels), 'kernel')} ({sum(kernel.spec.family == 'gemm' for kernel in kernels)} GEMM)"


def _report_unusable_records(registry: Registry) -> bool:
    """Prints the records that cannot be used. Returns whether any is faulty, as opposed to merely stale."""
    faults = registry.unusable_records()
    for path, fault in faults.items():
        complain(f"skipped: {path} is {fault}")
    return any(fault.state is not State.STALE for fault in faults.values())
