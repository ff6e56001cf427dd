"""`cute-kernels lookup`."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from .. import planning
from ..architectures import Gpu
from ..problems.tasks import Task
from ..registry import Lookup, Registry, advice
from ..workloads import Layer
from .output import complain, console, counted, describe, describe_task, pass_of, say, table
from .selection import Group, Selection, with_selection


@dataclass(frozen=True)
class _Answer:
    task: Task
    lookup: Lookup
    estimate: planning.Estimate | None


_Row = tuple[Layer, list[_Answer]]  # the forward pass first


@with_selection
def lookup(
    selection: Selection, as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False
) -> None:
    """Show what would run for each layer with compilation off. This compiles nothing."""
    registry = selection.registry
    results = [
        (
            group,
            [(layer, [_ask(registry, task, group.gpu) for task in selection.tasks(layer)]) for layer in group.layers],
        )
        for group in selection.workload_groups()
    ]
    misses = [(group, a) for group, rows in results for _, answers in rows for a in answers if not a.lookup]
    if as_json:
        print(json.dumps({"layers": [_to_json(*row) for _, rows in results for row in rows]}, indent=1))
        for group, answer in misses:
            complain(f"miss: {describe_task(answer.task)} on {group.gpu.arch.name}: {answer.lookup.reason}")
    else:
        for group, rows in results:
            _show(group, rows)
    for line in _remedies(selection, [(group, answer) for group, answer in misses if answer.lookup.plan]):
        (complain if as_json else say)(line)
    if misses:
        raise typer.Exit(1)


def _ask(registry: Registry, task: Task, gpu: Gpu) -> _Answer:
    found = registry.lookup(task, gpu.arch.name, sm_count=gpu.sm_count)
    return _Answer(task, found, planning.estimate(task, found.plan, gpu) if found.plan else None)


def _to_json(layer: Layer, answers: list[_Answer]) -> dict[str, Any]:
    return {
        "found": all(answer.lookup for answer in answers),
        "flops": 2 * layer.problem.macs,
        "fill": answers[0].estimate.fill if answers[0].estimate else None,
        "count": layer.count,
        "launches": [
            {
                "pass": pass_of(answer.task),
                "route": answer.lookup.route,
                "kernel": launch.spec.name,
                "family": launch.spec.family,
                "purpose": launch.purpose,
                "grid": launch.grid,
                "macs": launch.macs,
            }
            for answer in answers
            for launch in answer.lookup.launches
        ],
    }


def _show(group: Group, rows: list[_Row]) -> None:
    dtypes = ", ".join(dict.fromkeys(layer.problem.dtype for layer in group.layers))
    say(f"{group.name}: {dtypes} on {group.gpu.arch.name} with {group.gpu.sm_count} SMs")
    console().print(_table(rows))
    found = sum(all(answer.lookup for answer in answers) for _, answers in rows)
    say(f"Found {found} of {counted(len(rows), 'layer')}.{_totals(rows)}")
    say(f"* Estimates from the plan and the peak rates of the {group.gpu.arch.chip}, not measurements.\n")


def _table(rows: list[_Row]) -> Table:
    numeric = ("count", "fill*", "roofline us*")
    shown = table("layer", "count", "status", "route", "kernels", "fill*", "roofline us*", "bound*", numeric=numeric)
    for layer, (forward, *others) in rows:
        shown.add_row(describe(layer.problem), str(layer.count), *_cells(forward))
        for answer in others:
            shown.add_row(f"  {pass_of(answer.task)}", "", *_cells(answer))
    return shown


def _cells(answer: _Answer) -> list[str | Text]:
    found, estimate = answer.lookup, answer.estimate
    if not found:
        status, kernels = Text("miss", "red"), found.reason.replace("; ", "\n") if found.plan else found.reason
    else:
        status = Text("stand-in", "yellow") if found.reason else Text("tuned" if found.tuned else "found", "green")
        uses = Counter(launch.spec.name for launch in found.launches)
        kernels = "\n".join(name + f" x{count}" * (count > 1) for name, count in uses.items())
    if found.tuned:
        kernels += f"\nmeasured {found.tuned.ours_us:.1f} us; torch {found.tuned.torch_us:.1f} us"
    if estimate is None:
        return [status, "", kernels]
    fill = "-" if estimate.fill is None else f"{estimate.fill:.0%}"
    return [status, found.route or "", kernels, fill, f"{estimate.roofline_seconds * 1e6:.1f}", estimate.bound]


def _totals(rows: list[_Row]) -> str:
    """Over the forward pass, counting each layer as often as it runs."""
    forward = [(layer, estimate) for layer, answers in rows if (estimate := answers[0].estimate)]
    if len(forward) < len(rows):
        return ""
    seconds = sum(layer.count * estimate.roofline_seconds for layer, estimate in forward)
    fills = [(layer.count * layer.problem.macs, fill) for layer, estimate in forward if (fill := estimate.fill)]
    total = f" Forward roofline* {seconds * 1e3:.3g} ms"
    if fills:
        total += (
            f", FLOP-weighted fill* {sum(macs * fill for macs, fill in fills) / sum(macs for macs, _ in fills):.0%}"
        )
    return total + "."


def _remedies(selection: Selection, misses: list[tuple[Group, _Answer]]) -> list[str]:
    registry = selection.registry
    lines = []
    if any(registry.entries.has_stale(arch) for arch in {group.gpu.arch.name for group, _ in misses}):
        lines.append(f"The registry has stale entries. To rebuild them: {advice.refresh_command(registry.path)}")
    lines += [f"To build what is missing: {selection.precompile_command(group)}" for group, _ in misses]
    return list(dict.fromkeys(lines))
