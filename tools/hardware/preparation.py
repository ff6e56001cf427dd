"""Builds every kernel that the steps need, with no GPU."""

import importlib
import subprocess
from collections.abc import Sequence
from pathlib import Path

from cute_kernels.architectures import Gpu
from cute_kernels.registry import Registry, Request, build, compiler
from cute_kernels.registry.build import Kernel

from ..measuring.bench import REHEARSAL_SM_COUNT
from ..measuring.results import CHECKOUT, BadInput
from ..measuring.session import Job, by_quota, jobs_for, largest_quota
from . import bundle
from .schedule import first_run
from .steps import REHEARSED_QUOTA, TUNING_CANDIDATES, Step, Tests, Timings, environment


def prepare(
    folder: Path, steps: Sequence[Step], workloads: Sequence[str], gpu: Gpu, registry: Registry, jobs: int
) -> list[str]:
    """Returns what went wrong. Whatever was built is packed all the same."""
    if not compiler.is_installed():
        raise BadInput(f"preparing compiles kernels, but {compiler.MISSING}")
    folder.mkdir(parents=True, exist_ok=True)
    quota = quota_for(steps, workloads, gpu)
    planned = list(dict.fromkeys(k for step in steps for k in _planned(step, workloads, gpu, registry, quota)))
    print(f"Building {len(planned)} kernels that planning names, in {registry.path}", flush=True)
    report = build.build(registry, planned, jobs, _show_progress)
    faults = [f"{kernel.spec.name} did not compile: {reason}" for kernel, reason in report.failed.items()]

    # Only running a test shows which kernels it asks for. The simulator plans as the GPU will.
    for step in steps:
        if isinstance(step, Tests):
            print(f"Simulating the step {step.name}, to build its kernels", flush=True)
            command = step.command(jobs if jobs > 1 and step.workers > 1 else 0)
            if subprocess.run(command, cwd=CHECKOUT, env=environment(registry.path, jit=True, gpu=False)).returncode:
                faults.append(f"the step {step.name} fails in the simulator, so some of its kernels may be missing")

    selected = {"steps": [step.name for step in steps], "workloads": [*workloads], "quota": quota}
    count = bundle.pack(folder, registry, {"arch": gpu.arch.name, "sm_count": gpu.sm_count, **selected})
    size, limit = bundle.upload_bytes(folder), bundle.UPLOAD_LIMIT
    print(f"Packed {count} kernels. The checkout and {folder} come to {size / 2**20:.1f} MiB, of {limit >> 20} MiB.")
    for number, slots in enumerate(first_run(steps), 1):
        print(f"Command {number}:", ", ".join(f"{name} {seconds:.0f} s" for name, seconds in slots.items()))
    if quota:
        print(f"That is expected to time {quota} layers of each variant.")
    return faults + ["that is too much to upload"] * (size > limit)


def _jobs(step: Timings, workloads: Sequence[str], gpu: Gpu, small: bool = False) -> list[Job]:
    return jobs_for(workloads, step.variants.split(","), gpu, TUNING_CANDIDATES, small)


def quota_for(steps: Sequence[Step], workloads: Sequence[str], gpu: Gpu) -> int | None:
    """How many layers of each variant fit the step that goes by quota."""
    for step in steps:
        if isinstance(step, Timings) and step.by_quota:
            return largest_quota(_jobs(step, workloads, gpu), gpu, step.measuring_seconds)
    return None


def _planned(step: Step, workloads: Sequence[str], gpu: Gpu, registry: Registry, quota: int | None) -> list[Kernel]:
    """The kernels of problems too large to simulate, and those of the benchmark's rehearsal."""
    if isinstance(step, Timings):
        jobs, small_gpu = _jobs(step, workloads, gpu), Gpu(gpu.arch, REHEARSAL_SM_COUNT)
        jobs = by_quota(jobs, quota) if step.by_quota and quota else jobs
        rehearsed = by_quota(_jobs(step, workloads, small_gpu, small=True), REHEARSED_QUOTA)
        targets = [*((job, gpu) for job in jobs), *((job, small_gpu) for job in rehearsed)]
        return [kernel for job, target in targets for kernel in job.kernels(registry, target)]
    if step.name == "huge":
        tasks = importlib.import_module("tests.tools.hardware.test_huge").HUGE_TASKS.values()
        return [k for task in tasks for k in build.kernels_for(registry, Request(task, gpu.arch.name, gpu.sm_count))]
    return []


def _show_progress(done: int, total: int) -> None:
    if done % 50 == 0 or done == total:
        print(f"compiled {done} of {total}", flush=True)
