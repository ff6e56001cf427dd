"""What the halo's routes and the patch route share: scoring a short list of kernels, and checking a stored choice."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

from ..architectures import Gpu
from ..layouts.arithmetic import ceil_div
from ..specs.gemm import GemmSpec
from .contraction import Contraction
from .gemm.cost import GemmCost
from .gemm.lowering import Demands, Lowering, splits_with_steps
from .gemm.ranking import most_splits
from .plans import Choice, PlanBuilder
from .ranking import Candidate, IllegalChoice, Kernels, Unscored

T = TypeVar("T")  # the route's description of how a kernel covers the layer


class StripRoute(ABC, Generic[T]):
    """A route whose tiles are strips of an image. It offers one choice for each of its kernels."""

    def __init__(self, name: str, contraction: Contraction, gpu: Gpu, before: float = 0.0) -> None:
        """`before` is the seconds of the passes that make the input."""
        self.name, self.contraction, self._gpu, self._before = name, contraction, gpu, before
        self._lowering = Lowering(contraction, "im2col")  # the same walks, and the same ways to read operands
        self._scored: dict[GemmSpec, tuple[Candidate, bool]] = {}

    def unscored(self, plausible: bool) -> list[Unscored]:
        return [Unscored(self._least_seconds, partial(self._candidates, self._kernels(plausible), plausible))]

    def unscored_among(self, kernels: Kernels) -> list[Unscored]:
        fitting = (spec for spec in kernels if isinstance(spec, GemmSpec) and self._fits(spec))
        return [Unscored(self._least_seconds, partial(self._candidates, sorted(fitting, key=self._precedence), False))]

    def seconds(self, choice: Choice) -> float:
        return self._seconds(self._checked(choice))

    def is_plausible(self, choice: Choice) -> bool:
        own = [spec for spec in self._kernels(True) if spec == choice.kernel]
        return any(each.choice == choice for each in self._candidates(own, True))

    @abstractmethod
    def plan(self, builder: PlanBuilder, fed: Contraction, choice: Choice) -> None: ...

    @abstractmethod
    def _kernels(self, plausible: bool) -> Sequence[GemmSpec]: ...

    @abstractmethod
    def _fits(self, spec: GemmSpec) -> bool:
        """Whether planning could have made the kernel for this layer at some size, stage counts aside."""

    @abstractmethod
    def _tiling(self, spec: GemmSpec, splits: int) -> T | None:
        """None if the launch would exceed a limit, such as 32 bits for a position."""

    @abstractmethod
    def _seconds(self, tiling: T) -> float: ...

    def _is_padded(self, tiling: T) -> bool:
        """Whether so little of the tiles exists that the choice cannot be the fastest."""
        return False

    def _split_work(self, spec: GemmSpec) -> tuple[int, int]:
        """The K steps that splits may share, and the tiles of one split. One step stands for a sum that stays whole."""
        return 1, 1

    def _precedence(self, spec: GemmSpec) -> Any:
        """Orders kernels of equal time, alike in every process."""
        return repr(spec)

    @property
    def _least_seconds(self) -> float:
        return self._before

    @cached_property
    def _cost(self) -> GemmCost:
        return GemmCost(self._lowering, self._gpu)

    def _as_read_by(self, spec: GemmSpec, demands: Demands) -> Demands | None:
        """The demands with the kernel's ways to read operands, which may suit another size. None if they cannot."""
        if spec.results != demands.results:
            return None
        if spec.operands == demands.operands:
            return demands
        return demands._replace(operands=spec.operands) if self._lowering.accepts(spec.operands) else None

    def _candidates(self, specs: Iterable[GemmSpec], plausible: bool) -> Iterator[Candidate]:
        for spec in specs:
            if (scored := self._scored.get(spec)) is None:
                choice = Choice(self.name, spec, self._splits(spec))
                if (tiling := self._tiling(spec, choice.splits)) is None:
                    continue
                scored = self._scored[spec] = Candidate(self._seconds(tiling), choice), self._is_padded(tiling)
            candidate, padded = scored
            if not (plausible and padded):
                yield candidate

    def _splits(self, spec: GemmSpec) -> int:
        """Enough splits to fill the fewest waves that accuracy allows, unless they would be too short or too large."""
        (steps, tiles), sm_count = self._split_work(spec), self._gpu.sm_count
        if steps == 1:
            return 1
        least = self._least_splits(spec, steps)
        filling = ceil_div(least * tiles, sm_count) * sm_count // tiles
        return splits_with_steps(steps, max(least, min(filling, most_splits(self._cost, steps))))

    def _least_splits(self, spec: GemmSpec, steps: int) -> int:
        return ceil_div(steps, self.contraction.max_terms // spec.tile_k)

    def _checked(self, choice: Choice) -> T:
        """Validates a choice, which may come from a file."""
        spec, splits = choice.kernel, choice.splits
        if isinstance(spec, GemmSpec) and self._fits(spec):
            steps, _ = self._split_work(spec)
            is_legal = self._least_splits(spec, steps) <= splits == splits_with_steps(steps, splits)
            if is_legal and (tiling := self._tiling(spec, splits)) is not None:
                return tiling
        raise IllegalChoice(choice)
