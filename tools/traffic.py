"""Estimates whole models under stock Inductor and under our backend, with no GPU: `python -m tools.traffic`.

The ratio is what fusion and saved work can give, less what our plans' own copies, partial sums and merges cost, and
what our kernels' machine code rules out. docs/is-it-worth-it.md has the method. Nothing here is a measurement.
"""

from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import typer

from cute_kernels.architectures import Gpu
from cute_kernels.cli.selection import Jobs
from cute_kernels.evaluation.charges import Charge, seconds
from cute_kernels.evaluation.estimation import estimated
from cute_kernels.evaluation.schedule import on_meta
from cute_kernels.evaluation.step import Step
from cute_kernels.registry import Registry
from cute_kernels.sass.bound import Bounds

from .command import run_command
from .library_models import CASES, FURTHER_CASES

H100 = Gpu.named("sm_90a")
MODELS = CASES | FURTHER_CASES


def _summary(charges: list[Charge]) -> str:
    nbytes, flops, launches = (sum(column) for column in zip(*((c.bytes, c.flops, c.launches) for c in charges)))
    return f"{seconds(charges) * 1e3:8.3f} ms {nbytes / 1e9:6.2f} GB {flops / 1e12:6.2f} TFLOP {launches:5} launches"


def _show_kinds(charges: list[Charge]) -> None:
    kinds = defaultdict(list)
    for charge in charges:
        kinds[charge.kind + ", by FMAs" * (charge.arithmetic == "fma") + ", ours" * bool(charge.planned)].append(charge)
    for kind, alike in sorted(kinds.items(), key=lambda item: -seconds(item[1])):
        print(f"        {_summary(alike)}  {kind}")


def _show_losses(charges: list[Charge], bounds: Bounds, detail: bool) -> None:
    """What the bound adds to each kernel's charges, largest first."""
    losses: dict[str, list[float]] = defaultdict(list)
    for charge in charges:
        if charge.bound > charge.roofline:
            slowest = max(charge.planned, key=lambda launch: bounds.of(launch).seconds)
            losses[f"{slowest.spec.name}, by {bounds.of(slowest).cause}"].append(charge.bound - charge.roofline)
    launches = [launch for charge in charges for launch in charge.planned]
    undecided = sum(bounds.of(launch).undecided > 0 for launch in launches)
    print(
        f"  of which {sum(map(sum, losses.values())) * 1e3:.3f} ms is added by the machine code of "
        f"{len({launch.spec for launch in launches})} kernels"
        + f", and may be too little for {undecided} launches with undecided branches"
        * bool(undecided)
    )
    for name, each in sorted(losses.items(), key=lambda item: -sum(item[1])) if detail else ():
        print(f"        {sum(each) * 1e3:8.3f} ms {len(each):5} times  {name}")


def main(
    models: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(MODELS)}; all if none.")] = None,
    detail: Annotated[bool, typer.Option(help="Show each kind of launch, and each kernel's loss.")] = False,
    bound: Annotated[bool, typer.Option(help="Charge our kernels' machine code, which compiles them.")] = True,
    chart: Annotated[Path | None, typer.Option(help="Draw the first model's times into this file.")] = None,
    jobs: Jobs = None,
) -> None:
    if unknown := set(models or ()) - MODELS.keys():
        raise typer.BadParameter(f"there is no model {', '.join(sorted(unknown))}; there are {', '.join(MODELS)}")
    ratios: dict[str, float] = {}
    bounds = Bounds(Registry.default(), H100)
    for name in models or MODELS:
        result = estimated(Step(*MODELS[name].empty(), {}, on_meta), bounds, bound, jobs)
        if chart and not ratios:
            result.chart(chart)
        ratios[name] = result.speedup
        print(f"{name}: estimated {result.speedup:.2f}x" + ", outside the mean" * (name not in CASES))
        for side, charges in (("stock", result.inductor), ("ours", result.ours)):
            print(f"  {side:5} {_summary(charges)}", flush=True)
            if detail:
                _show_kinds(charges)
        if any(charge.bound for charge in result.ours):
            _show_losses(result.ours, bounds, detail)
        print(result if detail else "\n".join(f"  {note}" for note in result.notes[1:]), flush=True)
    if bound:
        print(f"{len(bounds.kernels)} kernels in all, of which {bounds.compiled} had to be compiled")
    if counted := [ratio for name, ratio in ratios.items() if name in CASES]:
        print(f"geometric mean of {len(counted)}: {geometric_mean(counted):.2f}x")


if __name__ == "__main__":
    run_command(main)
