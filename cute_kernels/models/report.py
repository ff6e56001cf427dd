"""What became of each layer of a converted or compiled model."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import UnsupportedProblem
from ..problems import Problem

_log = logging.getLogger("cute_kernels")


class Fate(NamedTuple):
    layer: str
    problem: Problem | None  # None if the call is no problem that the kernels know
    reason: str | None = None  # why the layer stays on torch; None if it runs on these kernels
    fused: tuple[str, ...] = ()  # the operations that went into its epilogue

    @property
    def outcome(self) -> str:
        if self.reason is not None:
            return f"torch: {self.reason}"
        return "cute_kernels" + (f", with {', '.join(self.fused)}" if self.fused else "")


class Report:
    """Give one to `convert` or to the compile backend. It gains a `Fate` for each layer and shape as the model runs."""

    def __init__(self) -> None:
        self._fates: dict[Fate, None] = {}
        self._waiting: dict[str, Fate] = {}

    def __iter__(self) -> Iterator[Fate]:
        return iter([*self._fates, *self._waiting.values()])

    def __len__(self) -> int:
        return len(self._fates) + len(self._waiting)

    def __str__(self) -> str:
        rows = [(fate.layer, str(list(fate.problem.input)) if fate.problem else "", fate.outcome) for fate in self]
        names, shapes = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
        lines = [f"{layer:{names}}  {shape:{shapes}}  {outcome}" for layer, shape, outcome in rows]
        return "\n".join([*lines, f"{sum(fate.reason is None for fate in self)} of {len(self)} on cute_kernels"])

    def expect(self, layer: str) -> None:
        self._waiting[layer] = Fate(layer, None, "its forward has not made a convolution or linear call yet")

    def add(self, fate: Fate) -> None:
        self._waiting.pop(fate.layer, None)
        self._fates[fate] = None


def announce(fate: Fate, report: Report | None, strict: bool) -> None:
    if report is not None:
        report.add(fate)
    _log.debug("%s: %s", fate.layer, fate.outcome)
    if strict and fate.reason is not None:
        raise UnsupportedProblem(f"layer {fate.layer} would stay on torch: {fate.reason}")
