"""Reads the machine code of every kernel that workloads select, and exits with 1 if one breaks a rule.

python tools/audit.py resnet50 --backward --arch sm_90a,sm_120a
python tools/audit.py --dtype float16 --sample 40
"""

import os
import random
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import PackageNotFoundError
from itertools import chain, zip_longest
from pathlib import Path
from typing import Annotated

import typer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from cute_kernels import workloads
from cute_kernels.architectures import ARCHITECTURES
from cute_kernels.cli.output import BadInput, Failure, complain, console, counted, describe_task, say, table, writing_to
from cute_kernels.cli.selection import Jobs, Selection, with_selection
from cute_kernels.errors import UnsupportedProblem
from cute_kernels.registry import Registry, Request, build
from tools.sass.listing import Listing, nvdisasm
from tools.sass.rules import Compiled

_FIGURES = ("registers", "local bytes", "shared bytes", "instructions", "producer loop", "consumer loop")


@with_selection
def audit(
    selection: Selection,
    jobs: Jobs = None,
    candidates: Annotated[int, typer.Option(min=1, metavar="N", help="Audit each layer's N best plans.")] = 1,
    sample: Annotated[int | None, typer.Option(min=1, metavar="N", help="Compile and audit only N kernels.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Of the sample.")] = 0,
) -> None:
    """Check the machine code of the kernels that workloads select; by default, all the built-in workloads."""
    try:
        nvdisasm()
    except PackageNotFoundError as error:
        raise BadInput("the audit needs nvdisasm: pip install nvidia-cuda-nvdisasm") from error
    if not (selection.names or selection.op):
        selection.names = workloads.built_in_names()
    registry, requests = selection.registry, selection.requests(selection.workload_groups(), candidates)
    try:
        with writing_to(registry):
            if sample is None:
                report = build.precompile(registry, requests, jobs)
            else:
                report = _build_a_sample(registry, requests, sample, seed, jobs)
    except build.BuildError as error:
        raise Failure(str(error)) from error

    faults = [f"{describe_task(one.task)} on {one.arch} is refused: {why}" for one, why in report.refused.items()]
    faults += [f"{kernel.arch} {kernel.spec.name} did not compile: {why}" for kernel, why in report.failed.items()]
    built = sorted(set(report.needed) - set(report.failed), key=lambda kernel: (kernel.arch, kernel.spec.name))
    rows = table("arch", "kernel", *_FIGURES, "rules", numeric=_FIGURES)
    with ThreadPoolExecutor(jobs or os.cpu_count()) as pool:
        for kernel, (figures, broken) in zip(built, pool.map(lambda kernel: _examine(registry, kernel), built)):
            rows.add_row(kernel.arch, kernel.spec.name, *figures, "BROKEN" if broken else "kept")
            faults += [f"{registry.entries.folder(*kernel)}: {fault}" for fault in broken]
    console().print(rows)
    for fault in faults:
        complain(fault)
    say(f"Audited {counted(len(built), 'kernel')}: {counted(len(faults), 'fault')}.")
    if faults:
        raise typer.Exit(1)


def sample_of(kernels: Iterable[build.Kernel], count: int, seed: int) -> list[build.Kernel]:
    """The architectures take turns. Each kernel draws its own lot, so a new one leaves the rest of the sample alone."""
    by_arch: dict[str, list[build.Kernel]] = {}
    for kernel in sorted(set(kernels), key=lambda kernel: random.Random(f"{seed} {kernel}").random()):
        by_arch.setdefault(kernel.arch, []).append(kernel)
    return [kernel for kernel in chain(*zip_longest(*by_arch.values())) if kernel][:count]


def _build_a_sample(
    registry: Registry, requests: Iterable[Request], count: int, seed: int, jobs: int | None
) -> build.Report:
    """Records no request, since the registry would then claim to serve it."""
    kernels, refused = [], {}
    for request in dict.fromkeys(requests):
        try:
            kernels += build.kernels_for(registry, request)
        except UnsupportedProblem as error:
            refused[request] = str(error)
    return replace(build.build(registry, sample_of(kernels, count, seed), jobs), refused=refused)


def _examine(registry: Registry, kernel: build.Kernel) -> tuple[list[str], list[str]]:
    listing = Listing.of(registry.entries.load(*kernel).cubin)
    compiled = Compiled(kernel.spec, ARCHITECTURES[kernel.arch], listing)
    loops = [len(loop) if loop else "" for loop in (compiled.producer_loop, compiled.consumer_loop)]
    figures = (listing.registers, listing.local_bytes, compiled.shared_bytes, len(listing.instructions), *loops)
    return [str(figure) for figure in figures], compiled.broken_rules()


def main(arguments: list[str] | None = None) -> None:
    command = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    command.command()(audit)
    try:
        command(arguments)
    except Failure as failure:
        complain(f"error: {failure}")
        sys.exit(failure.status)


if __name__ == "__main__":
    main()
