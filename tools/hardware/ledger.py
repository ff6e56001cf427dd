"""What became of each test, a line for each event. Running tests only append to it, so a kill loses nothing."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from cute_kernels.atomic import replacing

VARIABLE = "CUTE_KERNELS_LEDGER"  # gives a step's processes the path
# A test's state is the last of these that any line gives it, so the order of lines from several processes is free.
STATES = ("waiting", "running", "blocked", "skipped", "passed", "failed")
WAITING, RUNNING, BLOCKED, SKIPPED, PASSED, FAILED = STATES
OPEN, NEVER_RAN = (WAITING, RUNNING), "never ran"
SMOKE = "smoke"  # the step whose tests each have the name of a feature of the hardware
REFUSAL = "needs what failed its smoke test"  # the reason for which a blocked test is skipped


class Ledger:
    def __init__(self, path: Path, step: str) -> None:
        self.path, self.step = path, step

    def note(self, state: str, *tests: str) -> None:
        # The line break comes first, to end any line that a kill cut short.
        with self.path.open("ab", buffering=0) as file:
            file.write(_lines([self.step, state, test] for test in tests).encode())

    def states(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for step, state, test in self._events():
            if step == self.step:
                found[test] = max(state, found.get(test, WAITING), key=STATES.index)
        return found

    def tests(self, *states: str) -> list[str]:
        return [test for test, state in self.states().items() if state in states]

    def counts(self) -> dict[str, int]:
        found = Counter(NEVER_RAN if state in OPEN else state for state in self.states().values())
        return {name: found[name] for name in (PASSED, FAILED, SKIPPED, BLOCKED, NEVER_RAN)}

    def forget(self, *states: str) -> None:
        """Removes the step's lines with these states, or by default all of them. Call it only while no test runs."""
        kept = [event for event in self._events() if event[0] != self.step or event[1] not in (states or STATES)]
        with replacing(self.path) as private:
            private.write_text(_lines(kept))

    def _events(self) -> Iterator[list[str]]:
        for line in self.path.read_text().splitlines() if self.path.exists() else ():
            with suppress(ValueError):
                yield json.loads(line)


def feature_of(test: str) -> str:
    """The feature that a smoke test probes, from its node id."""
    return test.partition("[")[0].rpartition("::test_")[2]


def broken_features(path: Path) -> set[str]:
    return {feature_of(test) for test in Ledger(path, SMOKE).tests(FAILED)}


def _lines(events: Iterable[list[str]]) -> str:
    return "".join(f"\n{json.dumps(event)}" for event in events)
