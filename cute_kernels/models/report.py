"""Where each layer of a converted or compiled model runs, and why."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..errors import UnsupportedProblem
from ..problems import Problem
from .costs import cost_of

_log = logging.getLogger("cute_kernels")

_WHY_EMPTY = """\
No convolution or linear layer has been seen. A report fills as the model runs, so run it first.
If it has run, note that torch.compile(model) compiles only `forward`: model.decode(z) or model.generate(...) runs
uncompiled. Compile the method that you call:
  decode = torch.compile(model.decode, backend="cute_kernels", options={"report": report})"""


class Decision(NamedTuple):
    """Where one layer runs at one shape, and what a forward call costs there."""

    layer: str
    problem: Problem | None  # None if the kernels cannot express the call
    reason: str | None = None  # why the layer stays on torch; None if it runs on these kernels
    fused: tuple[str, ...] = ()  # the operations that went into its epilogue
    cost: tuple[int, int] | None = None  # launches and copied bytes; with None, those for dense tensors

    @property
    def launches(self) -> int:
        return self._planned_cost()[0]

    @property
    def copied_bytes(self) -> int:
        return self._planned_cost()[1]

    @property
    def outcome(self) -> str:
        if self.reason is not None:
            return f"torch: {self.reason}"
        return "cute_kernels" + (f", with {', '.join(self.fused)}" if self.fused else "")

    def _planned_cost(self) -> tuple[int, int]:
        if self.problem is None or self.reason:
            return 0, 0
        return self.cost or cost_of(self.problem)


class Fate(Decision):
    """The class that formats 1 and 2 pickled in place of `Decision`. It keeps its cost in an attribute."""


class Report:
    """Give one to `convert` or to the compile backend. As the model runs, it gains a `Decision` per layer and shape."""

    def __init__(self) -> None:
        self._decisions: dict[tuple[Any, ...], Decision] = {}  # by all but the cost, which is the latest call's
        self._waiting: dict[str, Decision] = {}  # for the layers that have not run yet

    def __iter__(self) -> Iterator[Decision]:
        return iter([*self._decisions.values(), *self._waiting.values()])

    def __len__(self) -> int:
        return len(self._decisions) + len(self._waiting)

    def __str__(self) -> str:
        decisions = list(self)
        if not decisions:
            return _WHY_EMPTY
        rows = [_row(decision) for decision in decisions]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths) if width).rstrip() for row in rows]
        moved = [decision for decision in decisions if decision.reason is None]
        total = f"{len(moved)} of {len(decisions)} on cute_kernels"
        return "\n".join([*lines, f"{total}: {_spent(moved)}" if moved else total])

    def expect(self, layer: str) -> None:
        self._waiting[layer] = Decision(layer, None, "its forward has not made a convolution or linear call yet")

    def add(self, decision: Decision) -> None:
        self._waiting.pop(decision.layer, None)
        self._decisions[decision[:4]] = decision

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_fates" in state:  # formats 1 and 2; only the second has the latest of equal decisions
            fates = [latest or first for first, latest in state.pop("_fates").items()]
            state["_decisions"] = {fate[:4]: Decision(*fate)._replace(cost=vars(fate).get("_cost")) for fate in fates}
            state["_waiting"] = {layer: Decision(*fate) for layer, fate in state["_waiting"].items()}
        vars(self).update(state)


def _row(decision: Decision) -> tuple[str, ...]:
    shape = str(list(decision.problem.input)) if decision.problem else ""
    return decision.layer, shape, "" if decision.reason else _spent([decision]), decision.outcome


def _spent(decisions: list[Decision]) -> str:
    launches = sum(decision.launches for decision in decisions)
    copied = sum(decision.copied_bytes for decision in decisions)
    return f"{launches} launch{'es' * (launches != 1)}" + (f", {copied:,} bytes copied" if copied else "")


def announce(decision: Decision, report: Report | None, strict: bool) -> None:
    """Adds the decision to the report and the log. With `strict`, a layer that stays on torch is an error."""
    if report is not None:
        report.add(decision)
    _log.debug("%s: %s", decision.layer, decision.outcome)
    if strict and decision.reason is not None:
        raise UnsupportedProblem(f"layer {decision.layer} would stay on torch: {decision.reason}")
