"""Which step gets how long, so that no step can use up the time of those after it."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from .ledger import SMOKE
from .steps import Step

BUDGET = 540  # seconds of one command, to end within a limit of ten minutes
OVERHEAD = 15  # of those, to unpack the kernels, find the GPU and report


def turns(
    steps: Sequence[Step], spent: Callable[[Step], float | None], left: Callable[[], float]
) -> Iterator[tuple[Step, float]]:
    """The steps of one command, each with its limit. `spent` is None for a step that has finished.

    First each gets what remains of its slot, and the time that those before it did not need. Whatever is then left goes
    to the unfinished ones, in order.
    """
    owed = {step: step.slot - so_far for step in steps if (so_far := spent(step)) is not None}
    owed = {step: seconds for step, seconds in owed.items() if seconds >= step.least_seconds}
    # What is to be left when a step ends: the later slots, as far as this command can hold them.
    reserve = min(left(), sum(owed.values()))
    for step, seconds in owed.items():
        if left() < step.least_seconds:
            return
        reserve = max(0, reserve - seconds)
        # Later steps must know which features to avoid, so the smoke tests are never cut short for their sake.
        yield step, left() if step.name == SMOKE else min(left(), max(seconds, left() - reserve))
    for step in steps:
        if spent(step) is not None and left() >= step.least_seconds:
            yield step, left()


def first_run(steps: Sequence[Step]) -> list[Mapping[str, float]]:
    """The seconds of each step in each command, until all have had their slots, if each needs the whole of its own."""
    spent = dict.fromkeys(steps, 0.0)
    commands: list[Mapping[str, float]] = []

    def unless_done(step: Step) -> float | None:
        return spent[step] if spent[step] < step.slot else None

    while any(unless_done(step) is not None for step in steps):
        commands.append({})
        for step, limit in turns(steps, unless_done, lambda: BUDGET - OVERHEAD - sum(commands[-1].values())):
            seconds = min(limit, step.slot - spent[step])
            spent[step] += seconds
            commands[-1] = {**commands[-1], step.name: seconds}
    return commands
