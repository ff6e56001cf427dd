"""Orders a task's choices by the cost model, and scores no more of them than the caller reads."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

from ..errors import UnsupportedProblem
from ..specs.kernel import KernelSpec
from .plans import Choice

MARGIN = 1.15  # a kernel that exists is as good as the best, if its time is within this factor

Kernels = frozenset[KernelSpec]


class Candidate(NamedTuple):
    seconds: float
    choice: Choice


class Prospect(NamedTuple):
    """Candidates that are not scored yet."""

    at_least: float  # seconds, of each of them
    candidates: Callable[[], Iterable[Candidate]]


class Way(Protocol):
    """One route with one kind of kernel."""

    def prospects(self, plausible: bool) -> Iterable[Prospect]:
        """The choices that could be the best, or all that are worth compiling."""

    def prospects_among(self, kernels: Kernels) -> Iterable[Prospect]:
        """The choices that run on one of these kernels, though it may have been built for another size."""

    def seconds(self, choice: Choice) -> float | None:
        """None if the choice is another way's. Raises ValueError if it is illegal."""

    def is_plausible(self, choice: Choice) -> bool:
        """Whether it is among this way's plausible choices. False is always safe, but slower."""


class OnlyWay(NamedTuple):
    """Of a task that leaves nothing to choose. The cost model does not cover it."""

    route: str

    def prospects(self, plausible: bool) -> Iterable[Prospect]:
        return [Prospect(0.0, lambda: [Candidate(0.0, Choice(self.route))])]

    def prospects_among(self, kernels: Kernels) -> Iterable[Prospect]:
        return self.prospects(True)

    def seconds(self, choice: Choice) -> float | None:
        return 0.0 if choice == Choice(self.route) else None

    def is_plausible(self, choice: Choice) -> bool:
        return True


class Ranking:
    def __init__(self, ways: Sequence[Way]) -> None:
        self._ways = ways

    @cached_property
    def best(self) -> Candidate:
        for candidate in self:
            return candidate
        raise UnsupportedProblem("no tile has room for all the channels that the epilogue normalises")

    def __iter__(self) -> Iterator[Candidate]:
        """The plausible choices, best first. Then the rest."""
        seen = set()
        for plausible in (True, False):
            for candidate in _best_first(each for way in self._ways for each in way.prospects(plausible)):
                if candidate.choice not in seen:
                    yield candidate
                    seen.add(candidate.choice)
        if not seen:
            raise UnsupportedProblem("no tile can hold this epilogue; one over the channels takes at most 256 of them")

    def among(self, kernels: Kernels) -> Iterator[Candidate]:
        """The choices whose tensor-core kernel, if they have one, is one of these. Best first."""
        return _best_first(each for way in self._ways for each in way.prospects_among(kernels))

    def near_best(self, kernels: Kernels) -> Iterator[Choice]:
        """Of `among`, the best choice of all if it is there, then those within the margin of it."""
        for number, (seconds, choice) in enumerate(self.among(kernels)):
            # A plausible choice that leads is the best, or shows that the best is absent: the search can be spared.
            leads = number == 0 and any(way.is_plausible(choice) for way in self._ways)
            if number == 0 and not leads and self.best.choice.kernel in kernels:
                yield self.best.choice
            if self._has_under(seconds / MARGIN) if leads else seconds > MARGIN * self.best.seconds:
                return
            yield choice

    def seconds(self, choice: Choice) -> float:
        for way in self._ways:
            if (seconds := way.seconds(choice)) is not None:
                return seconds
        raise ValueError(f"{choice} cannot run this problem")

    def regret(self, seconds: float) -> float:
        """A time as a multiple of the best."""
        return seconds / self.best.seconds if seconds else 1.0

    def _has_under(self, limit: float) -> bool:
        prospects = (each for way in self._ways for each in way.prospects(True) if each.at_least < limit)
        return any(candidate.seconds < limit for each in prospects for candidate in each.candidates())


def _best_first(prospects: Iterable[Prospect]) -> Iterator[Candidate]:
    """Equal times keep the order in which they were offered."""
    scored: list[tuple[float, int, int, Candidate]] = []
    for number, prospect in sorted(enumerate(prospects), key=lambda pair: pair[1].at_least):
        while scored and scored[0][0] < prospect.at_least:
            yield heapq.heappop(scored)[-1]
        for place, candidate in enumerate(prospect.candidates()):
            heapq.heappush(scored, (candidate.seconds, number, place, candidate))
    while scored:
        yield heapq.heappop(scored)[-1]
