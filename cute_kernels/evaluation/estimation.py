"""`estimate`: what a model would cost under Inductor and under our backend, counted with no GPU."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import torch

from ..architectures import DEFAULT_ARCHITECTURE, Gpu
from ..models.meta_device import check_autocast
from ..models.report import Report
from ..registry import Registry
from ..sass.bound import Bounds
from .charges import Charge, bounded, seconds
from .display import LISTED, Bars, chart, shortened, table
from .schedule import on_meta, schedules_of
from .step import Model, Step, users_autocast

_PRODUCTS, _OUR_PASSES = "convolutions and linear layers", "our copies, sums and merges"
_CATEGORIES = {
    "fprop or matmul": _PRODUCTS,
    "dgrad": "their gradients",
    "wgrad": "their gradients",
    "attention": "attention",
    "pointwise": "pointwise passes",
    "reduction": "norms and other reductions",
}


@dataclass(frozen=True, repr=False)
class Estimate:
    """Each side's launches for one step, with the time that each is charged. Nothing in it was measured."""

    subject: str
    gpu: Gpu
    inductor: list[Charge]
    ours: list[Charge]
    report: Report
    notes: tuple[str, ...]

    @property
    def speedup(self) -> float:
        """Inductor's estimated time over ours."""
        return seconds(self.inductor) / seconds(self.ours) if self.ours else 1.0

    def chart(self, path: str | PathLike[str] | None = None) -> Any:
        """Draws where each side's time goes, saves that if there is a path, and returns the matplotlib figure."""
        bars = {name: _by_category(charges) for name, charges in self._sides.items()}
        label = f"estimated ms on one {self.gpu.chip.name}, not measured"
        return chart(f"{self.subject}: estimated {self.speedup:.2f}x", [Bars(label, bars)], path)

    def __repr__(self) -> str:
        return f"<Estimate of {self.subject}: {self.speedup:.2f}x>"

    def __str__(self) -> str:
        sides = [(name, *_totals(charges)) for name, charges in self._sides.items()]
        lines = [
            f"ESTIMATE, not a measurement: {self.subject}, on one {self.gpu.chip.name}",
            *table([("", "est. ms", "GB", "launches"), *sides], "<>>>"),
            f"Estimated speedup over Inductor: {self.speedup:.2f}x",
        ]
        if unfused := list(self._unfused())[:LISTED]:
            lines += [
                "",
                "The largest things left unfused:",
                *table([("est. ms", "GB", "launches", ""), *unfused], ">>><"),
            ]
        return "\n".join([*lines, "", *self.notes])

    @property
    def _sides(self) -> dict[str, list[Charge]]:
        return {"Inductor": self.inductor, "cute_kernels": self.ours}

    def _unfused(self) -> Iterator[tuple[str, ...]]:
        """What torch still runs under our backend, largest first. Launches that do the same work share a row."""
        reasons = {each.layer: each.reason for each in self.report if each.reason}
        alike = defaultdict(list)
        for charge in self.ours:
            if not charge.planned:
                reason = reasons.get(charge.layer)
                alike[f"{charge.layer}: {reason}" if reason else shortened(charge.what or charge.kind)].append(charge)
        for what, charges in sorted(alike.items(), key=lambda item: -seconds(item[1])):
            yield *_totals(charges), what


def estimate(
    model: Model,
    /,
    *inputs: Any,
    arch: str = DEFAULT_ARCHITECTURE,
    autocast: torch.dtype | None = None,
    **keywords: Any,
) -> Estimate:
    """Prints and returns an estimate of `model(*inputs, **keywords)` under Inductor and under our backend.

    It needs no GPU and reads no values, so the model and the inputs may be on any device, meta included. They are left
    as they were. A model in training mode is counted through its backward pass.

    With `autocast`, the model runs as under `torch.autocast("cuda", autocast)`. The default is the type of the caller's
    own autocast block, where the CPU's stands for CUDA's.
    """
    check_autocast(autocast)
    autocast = autocast or users_autocast("cuda") or users_autocast("cpu")
    result = estimated(Step(model, inputs, keywords, on_meta, autocast), Bounds(Registry.default(), Gpu.named(arch)))
    print(result)
    return result


def estimated(step: Step, bounds: Bounds, charge_bounds: bool = True, jobs: int | None = None) -> Estimate:
    """The engine of `estimate`, for a step on the meta device. Several may share `bounds`, which names the GPU."""
    found = schedules_of(step, bounds.gpu)
    if not found.graphs:
        raise ValueError(f"torch.compile finds no graph in {type(step.module).__name__}, so there is nothing to count")
    notes = ["Torch's kernels are taken to reach the GPU's sustained rates. ck.compare measures, on a GPU."]
    why: str | None = None
    if not charge_bounds:
        why = ""
    elif not bounds.can_read(launch for charge in found.ours for launch in charge.planned):
        why = ", since compilation is off or the compiler is missing"
    else:
        try:
            found.ours = bounded(found.ours, bounds, jobs)
        except OSError as error:  # a registry that cannot be written, for example
            why = f" ({error})"
    if why is not None:
        notes.append(f"The bound from our kernels' machine code is not charged{why}, so our time may be too low.")
    if eager := sum(each.launches for each in found.ours if each.eager):
        notes.append(f"The model has graph breaks. Each side is charged for {eager} launches outside the graphs.")
    return Estimate(str(step), bounds.gpu, found.inductor, found.ours, found.report, tuple(notes))


def _totals(charges: Sequence[Charge]) -> tuple[str, str, str]:
    nbytes, launches = sum(each.bytes for each in charges), sum(each.launches for each in charges)
    return f"{seconds(charges) * 1e3:.3f}", f"{nbytes / 1e9:.3f}", str(launches)


def _by_category(charges: Sequence[Charge]) -> dict[str, float]:
    milliseconds = dict.fromkeys([*_CATEGORIES.values(), _OUR_PASSES, "other"], 0.0)
    for charge in charges:
        milliseconds[_CATEGORIES.get(charge.kind, _OUR_PASSES if charge.planned else "other")] += charge.seconds * 1e3
    return milliseconds
