"""Reads the machine code of every kernel that workloads select, and exits with 1 if one breaks a rule.

python tools/audit.py resnet50 --backward --arch sm_90a,sm_120a
python tools/audit.py --dtype float16 --sample 40
python tools/audit.py --models sd_vae,convnext_t
"""

import os
import random
import re
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import PackageNotFoundError
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Annotated

import typer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from cute_kernels import workloads
from cute_kernels.architectures import ARCHITECTURES
from cute_kernels.cli.output import BadInput, complain, console, counted, say, table, writing_to
from cute_kernels.cli.selection import Group, Jobs, Selection, with_selection
from cute_kernels.errors import UnsupportedProblem
from cute_kernels.registry import Registry, Request, build
from cute_kernels.sass.listing import Listing, nvdisasm
from cute_kernels.specs.kernel import KernelSpec
from cute_kernels.workloads.descriptions import describe_task
from tools.command import run_command
from tools.sass.rules import Compiled
from tools.sass.slowness import Use, largest_uses, pace_of

_FIGURES = (
    "registers",
    "local bytes",
    "shared bytes",
    "instructions",
    "producer loop",
    "consumer loop",
    "instructions an element",
    "bound / predicted",
)


@with_selection
def audit(
    selection: Selection,
    jobs: Jobs = None,
    models: Annotated[
        str | None, typer.Option(metavar="A,B", help="What the backend selects for these estimated models, or `all`.")
    ] = None,
    candidates: Annotated[int, typer.Option(min=1, metavar="N", help="Audit each layer's N best plans.")] = 1,
    sample: Annotated[int | None, typer.Option(min=1, metavar="N", help="Compile and audit only N kernels.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Of the sample.")] = 0,
) -> None:
    """Check the machine code of the kernels that workloads select; by default, all the built-in workloads."""
    try:
        nvdisasm()
    except PackageNotFoundError as error:
        raise BadInput("the audit needs nvdisasm: pip install nvidia-cuda-nvdisasm") from error
    if not (selection.names or selection.op or models):
        selection.names = workloads.built_in_names()
    registry = selection.registry
    requests = selection.requests(selection.workload_groups(required=False), candidates)
    requests += _requests_of_models(models, selection, candidates) if models else []
    with writing_to(registry):
        if sample is None:
            report = build.precompile(registry, requests, jobs)
        else:
            report = _build_a_sample(registry, requests, sample, seed, jobs)

    faults = [f"{describe_task(one.task)} on {one.arch} is refused: {why}" for one, why in report.refused.items()]
    faults += [f"{kernel.arch} {kernel.spec.name} did not compile: {why}" for kernel, why in report.failed.items()]
    built = sorted(set(report.needed) - set(report.failed), key=lambda kernel: (kernel.arch, kernel.spec.name))
    rows = table("arch", "kernel", *_FIGURES, "rules", numeric=_FIGURES)
    slow, uses = [], largest_uses(requests)
    with ThreadPoolExecutor(jobs or os.cpu_count()) as pool:
        examined = pool.map(lambda kernel: _examine(registry, kernel, uses.get(kernel)), built)
        for kernel, (figures, broken, slowness) in zip(built, examined):
            if slowness:
                slow.append(f"slow: {kernel.arch} {kernel.spec.name} on {describe_task(uses[kernel].task)}: {slowness}")
            rows.add_row(kernel.arch, kernel.spec.name, *figures, "BROKEN" if broken else "kept")
            faults += [f"{registry.entries.folder(*kernel)}: {fault}" for fault in broken]
    console().print(rows)
    for fault in [*slow, *faults]:
        complain(fault)
    say(f"Audited {counted(len(built), 'kernel')}: {counted(len(faults), 'fault')}.")
    if faults:
        raise typer.Exit(1)


def _requests_of_models(names: str, selection: Selection, candidates: int) -> Iterator[Request]:
    """Each model runs in bfloat16, and with a backward pass if it is estimated in training."""
    from tools.library_models import CASES  # imports torch and the models' libraries

    chosen = list(CASES) if names == "all" else [name.strip() for name in names.split(",")]
    if unknown := [name for name in chosen if name not in CASES]:
        raise BadInput(f"there is no model {', '.join(unknown)}; there are {', '.join(CASES)}")
    for name in chosen:
        workload = CASES[name].recorded(selection.gpus[0].arch.name if len(selection.gpus) == 1 else None)
        groups = [Group(name, gpu, workload.variants.get(gpu.arch.name, workload.layers)) for gpu in selection.gpus]
        yield from replace(selection, backward=CASES[name].training).requests(groups, candidates)


def sample_of(kernels: Iterable[build.Kernel], count: int, seed: int) -> list[build.Kernel]:
    """The architectures take turns. A kernel's random rank is its own, so adding one barely changes the sample."""
    by_arch: dict[str, list[build.Kernel]] = {}
    for kernel in sorted(set(kernels), key=lambda kernel: random.Random(f"{seed} {kernel}").random()):
        by_arch.setdefault(kernel.arch, []).append(kernel)
    turns = chain.from_iterable(zip_longest(*map(_new_features_first, by_arch.values())))
    return list(islice(filter(None, turns), count))


def _new_features_first(kernels: list[build.Kernel]) -> Iterator[build.Kernel]:
    features = {kernel: _features(kernel.spec) for kernel in kernels}
    seen: set[str] = set()
    while features:
        kernel = max(features, key=lambda kernel: len(features[kernel] - seen))
        seen |= features.pop(kernel)
        yield kernel


def _features(spec: KernelSpec) -> set[str]:
    """The family, and for a GEMM the words of its name: its type, loader, mainloop, prologue and so on."""
    return set(re.findall("[a-z]{2,}(?:16|32)?", spec.name)) if spec.family == "gemm" else {spec.family}


def _build_a_sample(
    registry: Registry, requests: Iterable[Request], count: int, seed: int, jobs: int | None
) -> build.Report:
    """Builds a sample of the requests' kernels. It records no request, since the registry could not serve one."""
    kernels, refused = [], {}
    for request in dict.fromkeys(requests):
        try:
            kernels += build.kernels_for(registry, request)
        except UnsupportedProblem as error:
            refused[request] = str(error)
    return replace(build.build(registry, sample_of(kernels, count, seed), jobs), refused=refused)


def _examine(registry: Registry, kernel: build.Kernel, use: Use | None) -> tuple[list[str], list[str], str]:
    """Its figures, its broken rules, and why it is slow. A kernel that is built only in reserve has no `use`."""
    listing = Listing.of(registry.entries.load(*kernel).cubin)
    compiled = Compiled(kernel.spec, ARCHITECTURES[kernel.arch], listing)
    loops = [len(loop) if loop else "" for loop in (compiled.producer_loop, compiled.consumer_loop)]
    figures = (listing.registers, listing.local_bytes, compiled.shared_bytes, len(listing.instructions), *loops)
    pace = use and pace_of(use, listing)
    paces = (f"{pace.instructions:.1f}", f"{pace.ratio:.2f}") if pace else ("", "")
    return [*map(str, figures), *paces], compiled.broken_rules(), pace.complaint if pace else ""


if __name__ == "__main__":
    run_command(audit)
