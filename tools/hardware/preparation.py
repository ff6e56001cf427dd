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
from ..measuring.session import jobs_for
from . import bundle
from .steps import TUNING_CANDIDATES, Step, Tests, Timings, environment


def prepare(
    folder: Path, steps: Sequence[Step], workloads: Sequence[str], gpu: Gpu, registry: Registry, jobs: int
) -> list[str]:
    """Returns what went wrong. Whatever was built is packed all the same."""
    if not compiler.is_installed():
        raise BadInput(f"preparing compiles kernels, but {compiler.MISSING}")
    folder.mkdir(parents=True, exist_ok=True)
    planned = list(dict.fromkeys(kernel for step in steps for kernel in _planned(step, workloads, gpu, registry)))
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

    selected = {"steps": [step.name for step in steps], "workloads": [*workloads]}
    count = bundle.pack(folder, registry, {"arch": gpu.arch.name, "sm_count": gpu.sm_count, **selected})
    size, limit = bundle.upload_bytes(folder), bundle.UPLOAD_LIMIT
    print(f"Packed {count} kernels. The checkout and {folder} come to {size / 2**20:.1f} MiB, of {limit >> 20} MiB.")
    return faults + ["that is too much to upload"] * (size > limit)


def _planned(step: Step, workloads: Sequence[str], gpu: Gpu, registry: Registry) -> list[Kernel]:
    """The kernels of problems too large to simulate, and those of the benchmark's rehearsal."""
    if isinstance(step, Timings):
        kernels = []
        for small, target in ((False, gpu), (True, Gpu(gpu.arch, REHEARSAL_SM_COUNT))):
            jobs = jobs_for(workloads, step.variants.split(","), target, TUNING_CANDIDATES, small)
            kernels += [kernel for job in jobs[: step.measurements(small)] for kernel in job.kernels(registry, target)]
        return kernels
    if step.name == "huge":
        tasks = importlib.import_module("tests.tools.hardware.test_huge").HUGE_TASKS.values()
        return [k for task in tasks for k in build.kernels_for(registry, Request(task, gpu.arch.name, gpu.sm_count))]
    return []


def _show_progress(done: int, total: int) -> None:
    if done % 50 == 0 or done == total:
        print(f"compiled {done} of {total}", flush=True)
