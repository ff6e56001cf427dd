"""Fits the cost model's rates to timings, with no GPU: `python -m tools.fit FILE`. docs/planning.md has the method.

It prints the rates for cute_kernels/chips.py, and changes no file.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from cute_kernels.architectures import DEFAULT_ARCHITECTURE, Gpu
from cute_kernels.chips import Rates
from cute_kernels.errors import UnsupportedProblem

from .command import run_command
from .fitting.rates import fit, halves, ratios
from .fitting.timings import Timing, read_benchmark, read_table
from .measuring.results import BadInput

FEWEST_SHAPES = 20


def main(
    file: Annotated[Path, typer.Argument(help="A CSV table with columns m, n, k and times, or a results file.")],
    column: Annotated[str | None, typer.Option(help="The table's column of times, such as h100_us.")] = None,
    arch: Annotated[str | None, typer.Option(help=f"Of the table's GPU; {DEFAULT_ARCHITECTURE} if none.")] = None,
    sm_count: Annotated[int | None, typer.Option(min=1, help="Of the table's GPU.")] = None,
) -> None:
    try:
        gpu, timings = _read(file, column, arch, sm_count)
        if (shapes := len({timing.task for timing in timings})) < FEWEST_SHAPES:
            raise BadInput(f"{file} has times for {shapes} shapes, and a fit needs {FEWEST_SHAPES}")
        report(timings, gpu)
    except (BadInput, UnsupportedProblem) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None


def _read(file: Path, column: str | None, arch: str | None, sm_count: int | None) -> tuple[Gpu, list[Timing]]:
    if file.suffix.lower() == ".json":
        if column or arch or sm_count:
            raise BadInput("a results file names its own GPU and times, so it takes no options")
        return read_benchmark(file)
    try:
        gpu = Gpu.named(arch or DEFAULT_ARCHITECTURE, sm_count)
    except ValueError as error:
        raise BadInput(str(error)) from None
    return gpu, read_table(file, column)


def report(timings: Sequence[Timing], gpu: Gpu) -> None:
    used, held_out = halves(timings)
    fitted = replace(gpu, trial_rates=fit(used, gpu))
    print(f"{gpu.arch.name} with {gpu.sm_count} SMs, taken for the {gpu.chip.name}\n")
    print(f"{'':34}{'present':>10}{'fitted':>10}")
    for name, present, new in zip(Rates._fields, gpu.rates, fitted.rates):
        print(f"{name:34}{present:10.3g}{new:10.3g}")
    for label, rows in (("fitted", used), ("held out", held_out)):
        print(f"\n{len(rows)} timings {label}")
        errors = [abs(ratios(rows, each) - 1) for each in (gpu, fitted)]
        for name, quantile in (("median error", 0.5), ("90th percentile", 0.9)):
            print(f"  {name:32}" + "".join(f"{np.quantile(each, quantile):10.1%}" for each in errors))
    if timings[0].choice is None:
        print("\nThis fit describes a good kernel on each shape. It is no measurement of ours.")


if __name__ == "__main__":
    run_command(main)
