"""`cute-kernels check`."""

import platform
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from .. import __version__, planning
from ..architectures import Gpu
from ..planning.plans import Plan
from ..problems.tasks import Task
from ..registry import Registry, advice, build
from ..registry.sources import source_digest
from ..specs.gemm import GemmSpec
from ..tuning.samples import gpus_to_check, sample_choices
from ..workloads.descriptions import describe_task
from .output import BadInput, Failure, complain, counted, say
from .precompile import build_and_report, report_build
from .selection import Group, Jobs, Selection, local_gpu, with_selection

if TYPE_CHECKING:
    import torch

    from ..tuning.self_check import Verdict


class Machine(NamedTuple):
    gpu: Gpu
    name: str
    driver: str
    open_device: Callable[[], "torch.device"]  # called in each checking process


@dataclass(frozen=True)
class _Case:
    task: Task
    gpu: Gpu  # what it is planned for
    plan: Plan | None  # None if the task is unsupported
    obstacle: str  # why it cannot run, if it cannot
    remedy: str  # the command that builds its kernels

    @property
    def family(self) -> str:
        if self.plan is None:
            return "unsupported"
        route, spec = self.plan.choice.route, self.plan.choice.kernel
        return f"{route}, {spec.mainloop}" if isinstance(spec, GemmSpec) else route


@with_selection
def check(
    selection: Selection,
    timeout: Annotated[float, typer.Option(min=1, max=86400, metavar="S", help="Seconds for each kernel.")] = 60,
    jobs: Jobs = None,
    compile_only: Annotated[
        bool, typer.Option("--compile-only", help="Build what the check runs, and stop. This takes no GPU.")
    ] = False,
) -> None:
    """Run kernels on this GPU against torch: those of workloads, or with none, one of every kind."""
    registry, groups = selection.registry, selection.workload_groups(required=False)
    if compile_only:
        raise typer.Exit(0 if _build(selection, groups, jobs) else 1)
    machine = _machine()
    selection.require_only(machine.gpu)
    if registry.can_compile():
        try:
            _build(selection, groups, jobs)
        except Failure as failure:  # what is there can still be checked
            complain(f"note: {failure}")
    cases = list(_workload_cases(selection, groups) if groups else _sample_cases(selection, machine.gpu))
    cases = [case for case in cases if case.plan is None or case.plan.launches]

    for label, text in _facts(machine, registry, cases).items():
        say(f"{label:<13}{text}")
    tally = Counter(str(verdict.status) for verdict in _run_and_show(cases, registry, timeout, machine))
    passed = tally.pop("passed", 0)
    others = "".join(f", {count} {status}" for status, count in tally.items())
    say(f"\n{passed} of {counted(len(cases), 'check')} passed{others}.")
    for remedy in dict.fromkeys(case.remedy for case in cases if case.plan and case.obstacle):
        say(f"To build what is missing, where the DSL is installed: {remedy}")
    if tally:
        raise typer.Exit(1)


def _machine() -> Machine:
    gpu = local_gpu()
    if gpu is None:
        raise BadInput("check runs kernels on a GPU, and torch finds no supported one here")
    import torch

    from ..runtime.cuda import driver_version
    from ..tuning.self_check import open_gpu

    driver = "CUDA {}.{}".format(*driver_version())
    if (module := Path("/sys/module/nvidia/version")).exists():  # not under WSL
        driver = f"{module.read_text().strip()}, {driver}"
    return Machine(gpu, torch.cuda.get_device_name(), driver, open_gpu)


def _build(selection: Selection, groups: list[Group], jobs: int | None) -> bool:
    registry = selection.registry
    if groups:
        return build_and_report(registry, selection.requests_to_serve(groups), jobs)
    plans = [planned for gpu in selection.gpus for planned in _sample_plans(selection, gpu)]
    kernels = [build.Kernel(spec, gpu.arch.name) for _, gpu, plan in plans for spec in plan.kernels]
    return report_build(registry, partial(build.build, registry, kernels, jobs))


def _sample_plans(selection: Selection, gpu: Gpu) -> list[tuple[Task, Gpu, Plan]]:
    samples = dict.fromkeys(sample for dtype in selection.dtypes() for sample in sample_choices(gpu.arch, dtype))
    return [
        (task, part, planning.plan(task, part, choice))
        for task, choice in samples
        for part in gpus_to_check(gpu, choice)
    ]


def _sample_cases(selection: Selection, gpu: Gpu) -> Iterator[_Case]:
    registry, arch = selection.registry, gpu.arch.name
    dtypes = [f"--dtype={dtype}" for dtype in selection.dtype or ()]
    remedy = advice.command_line(["check", "--compile-only", *dtypes, "--arch", arch], registry.path)
    for task, part, plan in _sample_plans(selection, gpu):
        yield _Case(task, part, plan, registry.faults(plan, gpu), remedy)


def _workload_cases(selection: Selection, groups: list[Group]) -> Iterator[_Case]:
    """The plans that calls would run: tuned ones and fallbacks too."""
    group_of = {request.task: group for group in groups for request in selection.requests([group])}
    for task, group in group_of.items():
        found = selection.registry.lookup(task, group.gpu.arch.name, sm_count=group.gpu.sm_count)
        yield _Case(task, group.gpu, found.plan, "" if found else found.reason, selection.precompile_command(group))


def _facts(machine: Machine, registry: Registry, cases: list[_Case]) -> dict[str, str]:
    """The versions and hardware details that a bug report needs."""
    import torch

    from ..runtime.binding import dependent_launches

    arch = machine.gpu.arch.name
    specs = {spec for case in cases if case.plan and not case.obstacle for spec in case.plan.kernels}
    binaries = [registry.entries.load(spec, arch) for spec in specs]
    compilers = {f"{binary.compiler}, CUDA toolkit {binary.toolkit or 'unknown'}" for binary in binaries}
    return {
        "cute-kernels": f"{__version__}, kernel sources {source_digest()[:16]}",
        "GPU": f"{machine.name}, {arch}, {machine.gpu.sm_count} SMs",
        "driver": machine.driver,
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}",
        "system": f"Python {platform.python_version()}, {platform.platform()}",
        "cubins": "; ".join(sorted(compilers)) or "none",
        "PDL": "on" if dependent_launches() else "off",
        "registry": str(registry.path),
    }


def _run_and_show(cases: list[_Case], registry: Registry, timeout: float, machine: Machine) -> Iterator["Verdict"]:
    """Prints each verdict as it comes, so that a machine which locks up still leaves a report."""
    from ..tuning.self_check import Status, Verdict, check_family

    families = defaultdict(list)
    for case in cases:
        families[case.family].append(case)
    for family, members in families.items():
        say(f"\n{family}")
        runnable = [(case.task, case.plan.choice, case.gpu) for case in members if case.plan and not case.obstacle]
        with closing(check_family(runnable, registry, timeout, machine.open_device)) as verdicts:
            for case in members:
                verdict = Verdict(Status.NOT_RUN, case.obstacle) if case.obstacle else next(verdicts)
                _show(case, verdict.status, verdict.detail, machine.gpu)
                yield verdict


def _show(case: _Case, status: str, detail: str, whole: Gpu) -> None:
    kernels = ", ".join(spec.name for spec in case.plan.kernels) if case.plan else "no plan"
    where = "" if case.gpu == whole else f" on {counted(case.gpu.sm_count, 'SM')}"
    say(f"  {status.upper() if detail else status:<9}{describe_task(case.task)}{where}: {kernels}")
    if detail:
        say(textwrap.indent(detail, " " * 11))
