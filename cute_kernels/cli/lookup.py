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
from ..problems import Problem
from ..problems.sizes import landmarks, samples
from ..problems.tasks import Product, Task
from ..registry import Lookup, Registry, advice
from ..workloads import Layer
from ..workloads.descriptions import describe_task, pass_of
from .output import complain, console, counted, say, table
from .selection import Group, Selection, with_selection


@dataclass(frozen=True)
class _Answer:
    task: Task
    lookup: Lookup
    estimate: planning.Estimate | None


@dataclass(frozen=True)
class _Row:
    layer: Layer
    sizes: list[list[_Answer]]  # one list per size, largest first; each list starts with the forward pass

    @property
    def answers(self) -> list[_Answer]:
        return [answer for size in self.sizes for answer in size]

    @property
    def found(self) -> bool:
        return all(answer.lookup for answer in self.answers)


@with_selection
def lookup(
    selection: Selection, as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False
) -> None:
    """Show what would run for each layer with compilation off. This compiles nothing."""
    groups = selection.workload_groups()
    results = [(group, [_row(selection, layer, group.gpu) for layer in group.layers]) for group in groups]
    misses = [(group, a) for group, rows in results for row in rows for a in row.answers if not a.lookup]
    if as_json:
        print(json.dumps({"layers": [_to_json(row) for _, rows in results for row in rows]}, indent=1))
        for group, answer in misses:
            complain(f"miss: {describe_task(answer.task)} on {group.gpu.arch.name}: {answer.lookup.reason}")
    else:
        for group, rows in results:
            _show(group, rows)
    for line in _remedies(selection, [(group, answer) for group, answer in misses if answer.lookup.plan]):
        (complain if as_json else say)(line)
    if misses:
        raise typer.Exit(1)


def _row(selection: Selection, layer: Layer, gpu: Gpu) -> _Row:
    """Looks up a layer. For a range, shows its landmark sizes, plus one other size if that has a worse status."""

    def answers(problem: Problem) -> list[_Answer]:
        return [_ask(selection.registry, task, gpu) for task in selection.tasks(problem)]

    def severity(size: list[_Answer]) -> int:  # 0 if found, 1 for a fallback, 2 for a miss
        return max(bool(answer.lookup.reason) + (not answer.lookup) for answer in size)

    sizes = list(map(answers, landmarks(layer.problem, layer.smallest)))
    worst = max(map(severity, sizes))
    if layer.smallest and all(answer.lookup for size in sizes for answer in size):
        others = max(map(answers, samples(layer.problem, layer.smallest)), key=severity)
        sizes += [others] * (severity(others) > worst)
    return _Row(layer, sizes)


def _ask(registry: Registry, task: Task, gpu: Gpu) -> _Answer:
    found = registry.lookup(task, gpu.arch.name, sm_count=gpu.sm_count)
    return _Answer(task, found, planning.estimate(task, found.plan, gpu) if found.plan else None)


def _to_json(row: _Row) -> dict[str, Any]:
    fields = {**_size_to_json(row.sizes[0]), "found": row.found, "count": row.layer.count}
    if row.layer.smallest:
        inputs = (size[0].task.problem.input for size in row.sizes if isinstance(size[0].task, Product))
        fields["sizes"] = [{"input": input, **_size_to_json(size)} for input, size in zip(inputs, row.sizes)]
    return fields


def _size_to_json(answers: list[_Answer]) -> dict[str, Any]:
    return {
        "found": all(answer.lookup for answer in answers),
        "flops": 2 * answers[0].task.macs,
        "fill": answers[0].estimate.fill if answers[0].estimate else None,
        "launches": [
            {
                "pass": pass_of(answer.task),
                "route": answer.lookup.route,
                "kernel": launch.spec.name,
                "family": launch.spec.family,
                "purpose": launch.purpose,
                "grid": launch.grid,
                "macs": launch.macs,
                "l2_bytes": launch.traffic.l2_bytes,
                "shared_memory_bytes": launch.traffic.shared_bytes,
            }
            for answer in answers
            for launch in answer.lookup.launches
        ],
    }


def _show(group: Group, rows: list[_Row]) -> None:
    dtypes = ", ".join(dict.fromkeys(layer.problem.dtype for layer in group.layers))
    say(f"{group.name}: {dtypes} on {group.gpu.arch.name} with {group.gpu.sm_count} SMs")
    console().print(_table(rows))
    found = sum(row.found for row in rows)
    say(f"Found {found} of {counted(len(rows), 'layer')}.{_totals(rows)}")
    say(f"* Estimates from the plan and the peak rates of the {group.gpu.chip.name}, not measurements.\n")


def _table(rows: list[_Row]) -> Table:
    numeric = ("count", "fill*", "roofline us*")
    shown = table("layer", "count", "status", "route", "kernels", "fill*", "roofline us*", "bound*", numeric=numeric)
    for row in rows:
        for number, (forward, *others) in enumerate(row.sizes):
            name, count = describe_task(forward.task), str(row.layer.count)
            shown.add_row(*((f" or {name}", "") if number else (name, count)), *_cells(forward))
            for answer in others:
                shown.add_row(f"  {pass_of(answer.task)}", "", *_cells(answer))
    return shown


def _cells(answer: _Answer) -> list[str | Text]:
    found, estimate = answer.lookup, answer.estimate
    if not found:
        status, kernels = Text("miss", "red"), found.reason.replace("; ", "\n") if found.plan else found.reason
    else:
        status = Text("fallback", "yellow") if found.reason else Text("tuned" if found.tuned else "found", "green")
        uses = Counter(launch.spec.name for launch in found.launches)
        kernels = "\n".join(name + f" x{count}" * (count > 1) for name, count in uses.items())
    if found.tuned:
        where = "" if found.tuned.task == answer.task else f" for {describe_task(found.tuned.task)}:"
        kernels += f"\nmeasured{where} {found.tuned.ours_us:.1f} us; torch {found.tuned.torch_us:.1f} us"
    if estimate is None:
        return [status, "", kernels]
    fill = "-" if estimate.fill is None else f"{estimate.fill:.0%}"
    return [status, found.route or "", kernels, fill, f"{estimate.roofline_seconds * 1e6:.1f}", estimate.bound]


def _totals(rows: list[_Row]) -> str:
    """Sums the forward pass's roofline time and fill, counting each layer as often as it runs."""
    forward = [(row.layer, estimate) for row in rows if (estimate := row.sizes[0][0].estimate)]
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
