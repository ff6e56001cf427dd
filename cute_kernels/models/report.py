"""What became of each layer of a converted or compiled model."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import UnsupportedProblem
from ..problems import Problem
from .costs import cost_of

_log = logging.getLogger("cute_kernels")


class _Decision(NamedTuple):
    layer: str
    problem: Problem | None  # None if the call is no problem that the kernels know
    reason: str | None = None  # why the layer stays on torch; None if it runs on these kernels
    fused: tuple[str, ...] = ()  # the operations that went into its epilogue


class Fate(_Decision):
    """A decision, and what one forward call costs under it."""

    @cached_property
    def _cost(self) -> tuple[int, int]:
        return (0, 0) if self.problem is None or self.reason else cost_of(self.problem)

    @property
    def launches(self) -> int:
        return self._cost[0]

    @property
    def copied_bytes(self) -> int:
        return self._cost[1]

    @property
    def outcome(self) -> str:
        if self.reason is not None:
            return f"torch: {self.reason}"
        return "cute_kernels" + (f", with {', '.join(self.fused)}" if self.fused else "")

    def placed(self, input: Tensor, weight: Tensor, device: torch.device | None = None) -> "Fate":
        """With the cost for tensors that lie as these do. Without this, they are taken to be dense."""
        if self.problem is None or self.reason:
            return self
        return self._costing(*cost_of(self.problem, (input, weight), device or input.device))

    def with_copy(self, copied_bytes: int) -> "Fate":
        return self._costing(self.launches + 1, self.copied_bytes + copied_bytes)

    def named(self, layer: str) -> "Fate":
        fate = Fate(layer, *self[1:])
        vars(fate).update(vars(self))
        return fate

    def _costing(self, launches: int, copied_bytes: int) -> "Fate":
        fate = Fate(*self)
        fate._cost = launches, copied_bytes
        return fate


class Report:
    """Give one to `convert` or to the compile backend. It gains a `Fate` for each layer and shape as the model runs."""

    def __init__(self) -> None:
        self._fates: dict[Fate, Fate | None] = {}  # the latest of equal fates, whose cost may differ; None from 0.1
        self._waiting: dict[str, Fate] = {}

    def __iter__(self) -> Iterator[Fate]:
        return iter([*(latest or first for first, latest in self._fates.items()), *self._waiting.values()])

    def __len__(self) -> int:
        return len(self._fates) + len(self._waiting)

    def __str__(self) -> str:
        fates = list(self)
        rows = [
            (
                fate.layer,
                str(list(fate.problem.input)) if fate.problem else "",
                "" if fate.reason else _spent([fate]),
                fate.outcome,
            )
            for fate in fates
        ]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths) if width).rstrip() for row in rows]
        moved = [fate for fate in fates if fate.reason is None]
        total = f"{len(moved)} of {len(fates)} on cute_kernels"
        return "\n".join([*lines, f"{total}: {_spent(moved)}" if moved else total])

    def expect(self, layer: str) -> None:
        self._waiting[layer] = Fate(layer, None, "its forward has not made a convolution or linear call yet")

    def add(self, fate: Fate) -> None:
        self._waiting.pop(fate.layer, None)
        self._fates[fate] = fate


def _spent(fates: list[Fate]) -> str:
    launches, copied = sum(fate.launches for fate in fates), sum(fate.copied_bytes for fate in fates)
    return f"{launches} launch{'es' * (launches != 1)}" + (f", {copied:,} bytes copied" if copied else "")


def announce(fate: Fate, report: Report | None, strict: bool) -> None:
    if report is not None:
        report.add(fate)
    _log.debug("%s: %s", fate.layer, fate.outcome)
    if strict and fate.reason is not None:
        raise UnsupportedProblem(f"layer {fate.layer} would stay on torch: {fate.reason}")
