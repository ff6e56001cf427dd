"""From a task to a plan and its binaries."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .. import planning
from ..architectures import DEFAULT_ARCHITECTURE, Gpu
from ..errors import KernelNotFound, UnsupportedProblem
from ..planning.plans import Choice, Launch, Placement, Plan
from ..planning.ranking import Ranking
from ..problems import Problem
from ..problems.tasks import Forward, Task
from ..specs.kernel import Binary, KernelSpec
from . import advice, compiler, loaded, neighbours, notices
from .cache import cache_of
from .entries import Entries
from .files import Unusable
from .records import Records, Request, Tuned

Resolved = tuple[Plan, dict[KernelSpec, Binary]]
Placements = Sequence[Placement] | None

_warned: set[Path] = set()


@dataclass(frozen=True)
class Lookup:
    """What a registry holds for a problem. It is true when the problem can run with nothing compiled."""

    found: bool
    plan: Plan | None  # the one that would run; after a miss, the one to build; None if the problem is unsupported
    reason: str = ""  # why it was not found, or why a plan that is not near the best would run
    tuned: Tuned | None = None  # if the plan is the tuned one, of this size or of a neighbouring one

    def __bool__(self) -> bool:
        return self.found

    @property
    def route(self) -> str | None:
        return self.plan.choice.route if self.plan else None

    @property
    def launches(self) -> tuple[Launch, ...]:
        return self.plan.launches if self.plan else ()


class _Option(NamedTuple):
    """A plan, with those of its kernels that are in the registry and those that are not."""

    plan: Plan
    binaries: dict[KernelSpec, Binary]
    missing: list[KernelSpec]
    tuned: Tuned | None = None


class Registry:
    """A folder of compiled kernels. It need not exist yet, and may be read-only.

    `path` and `jit` default to what CUTE_KERNELS_REGISTRY and CUTE_KERNELS_JIT say.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, jit: bool | None = None) -> None:
        self.path = _located(Path(path or _default_path()))
        self.jit = is_switched_on("CUTE_KERNELS_JIT") if jit is None else jit
        # Whether a present kernel may serve for a slightly better one.
        self.reuse = is_switched_on("CUTE_KERNELS_REUSE")
        self.entries = Entries(self.path)
        self.requests = Records(self.path / "requests", Request)
        self.tunings = Records(self.path / "tuned", Tuned)

    @classmethod
    def default(cls) -> "Registry":
        return cls()

    def __repr__(self) -> str:
        return f"Registry({str(self.path)!r}, jit={self.jit})"

    def lookup(
        self, problem: Problem | Task, arch: str = DEFAULT_ARCHITECTURE, *, sm_count: int | None = None
    ) -> Lookup:
        """What would run with compilation off. Never compiles, and never writes."""
        task = Forward(problem) if isinstance(problem, Problem) else problem
        gpu = Gpu.named(arch, sm_count)
        try:
            ranking = planning.rank(task, gpu)
            preferred = self._preferred(task, gpu, ranking)
        except UnsupportedProblem as error:
            return Lookup(False, None, f"unsupported: {error}")
        if not preferred.missing:
            return Lookup(True, preferred.plan, tuned=preferred.tuned)
        reason = self.faults(preferred.plan, gpu)
        if present := next(self._present(task, gpu, ranking), None):
            return Lookup(True, present.plan, f"falls back from the preferred plan: {reason}")
        return Lookup(False, preferred.plan, reason)

    def tuned(self, task: Task, gpu: Gpu) -> Tuned | None:
        """What tuning chose for this task on such a GPU, unless the choice is no longer legal."""
        tuned = self.tunings.get(task, gpu)
        if tuned is not None:
            try:
                planning.plan(task, gpu, tuned.choice)
            except (ValueError, UnsupportedProblem):
                return None
        return tuned

    def resolve(self, task: Task, gpu: Gpu, placements: Placements = None, choice: Choice | None = None) -> Resolved:
        """The preferred plan, compiled if need be; failing that, the best whose kernels are here.

        With `choice`, that plan or none.
        """
        if choice:
            return self._completed(self._option(task, gpu, choice, placements), task, gpu, choice)
        ranking, cache = planning.rank(task, gpu), cache_of(self.path, gpu.arch.name)
        task_hash = hash((type(task), task, gpu.sm_count, self.jit))
        option = self._preferred(task, gpu, ranking, placements, cache.earlier_choice(task_hash))
        if option.missing and (loaded.has_layer(task) or not self.can_compile()):  # a loaded program must not stall
            option = next(self._present(task, gpu, ranking, placements), option)
        resolved = self._completed(option, task, gpu)
        if self.reuse:
            cache.keep_choice(task_hash, option.plan.choice)
        return resolved

    def missing(self, tasks: Iterable[Task], gpu: Gpu) -> dict[Task, list[KernelSpec]]:
        """What calls of these tasks on dense tensors would compile, in this order, each reusing the earlier ones'."""
        missing: dict[Task, list[KernelSpec]] = {}
        kernels = cache_of(self.path, gpu.arch.name).kernels()
        for task in dict.fromkeys(tasks):
            with suppress(UnsupportedProblem):  # the call itself raises this
                ranking = planning.rank(task, gpu)
                option = self._preferred(task, gpu, ranking)
                may_reuse = option.missing and self.reuse and not option.tuned
                if may_reuse and (near := next(ranking.near_best(kernels), None)):
                    option = self._option(task, gpu, near, None)
                if option.missing:
                    missing[task] = option.missing
                    kernels |= set(option.missing)
        return missing

    def candidates(self, task: Task, gpu: Gpu, count: int) -> list[Choice]:
        """The choices to time. With compilation off, missing ones give way to the best whose kernels are here."""
        wanted = planning.tuning_candidates(task, gpu, count)
        if self.can_compile():
            return wanted
        present = [each.plan.choice for each in self._present(task, gpu, planning.rank(task, gpu))]
        return sorted(present, key=lambda choice: wanted.index(choice) if choice in wanted else count)[:count]

    def can_compile(self) -> bool:
        """Starts a compiler process, so ask only when there is something to compile."""
        return self.jit and compiler.is_installed()

    def remember(self, request: Request) -> None:
        """Records a request for `precompile --refresh`, without forgetting what an earlier one asked for."""
        earlier = self.requests.get(request.task, request.gpu)
        if (joined := earlier.joined(request) if earlier else request) != earlier:
            self.requests.put(joined)

    @contextmanager
    def writing_if_possible(self) -> Iterator[None]:
        """A process can run what it has compiled even if it cannot store that, so this only warns, once."""
        try:
            yield
        except (OSError, Unusable) as error:
            if self.path not in _warned:
                _warned.add(self.path)
                message = f"cannot write to the registry {self.path} ({error}); the next process will compile again"
                warnings.warn(message, RuntimeWarning, stacklevel=3)

    def faults(self, plan: Plan, gpu: Gpu) -> str:
        """Why the plan's kernels cannot be loaded, or an empty text if all can."""
        faults = {spec: self.entries.fault(spec, gpu.arch.name) for spec in plan.kernels}
        return "; ".join(f"{spec.name} is {fault}" for spec, fault in faults.items() if fault)

    def unusable_records(self) -> dict[Path, Unusable]:
        records = (*self.requests.scan(), *self.tunings.scan())
        return {path: found for path, found in records if isinstance(found, Unusable)}

    def _preferred(
        self, task: Task, gpu: Gpu, ranking: Ranking, placements: Placements = None, earlier: Choice | None = None
    ) -> _Option:
        """The plan to run if anything can be compiled."""
        for tuned in neighbours.nearest(self.tunings, task, gpu):
            own = tuned.task == task
            if choice := tuned.choice if own else self.reuse and neighbours.choice_at_this_size(tuned, ranking):
                with suppress(ValueError, UnsupportedProblem):
                    option = self._option(task, gpu, choice, placements)
                    if own or not option.missing:
                        return option._replace(tuned=tuned)
        if self.reuse and earlier:
            with suppress(ValueError):  # two tasks may share a hash
                return self._option(task, gpu, earlier, placements)
        incomplete = None  # it lacks only small kernels, such as a copy
        for choice in ranking.near_best(cache_of(self.path, gpu.arch.name).kernels()) if self.reuse else ():
            option = self._option(task, gpu, choice, placements)
            if not option.missing:
                return option
            incomplete = incomplete or option
        return incomplete or self._option(task, gpu, ranking.best.choice, placements)

    def _present(self, task: Task, gpu: Gpu, ranking: Ranking, placements: Placements = None) -> Iterator[_Option]:
        """The plans whose kernels are all here, best first."""
        for _, choice in ranking.among(cache_of(self.path, gpu.arch.name).kernels()):
            with suppress(UnsupportedProblem):
                option = self._option(task, gpu, choice, placements)
                if not option.missing:
                    yield option

    def _option(self, task: Task, gpu: Gpu, choice: Choice, placements: Placements) -> _Option:
        plan, cache = planning.plan(task, gpu, choice, placements), cache_of(self.path, gpu.arch.name)
        binaries = {spec: binary for spec in plan.kernels if (binary := cache.binary(spec))}
        return _Option(plan, binaries, [spec for spec in plan.kernels if spec not in binaries])

    def _completed(self, option: _Option, task: Task, gpu: Gpu, asked: Choice | None = None) -> Resolved:
        if not option.missing:
            return option.plan, option.binaries
        if not self.can_compile():
            raise self._miss(task, gpu, option.plan, asked)
        return option.plan, option.binaries | self._compile(option.missing, task, gpu)

    def _compile(self, specs: list[KernelSpec], task: Task, gpu: Gpu) -> dict[KernelSpec, Binary]:
        binaries = {}
        for spec in specs:
            with notices.compiling_one(gpu.arch.name, self.path):
                binaries[spec] = compiler.compile_binary(spec, gpu.arch.name)
        with self.writing_if_possible():
            for spec, binary in binaries.items():
                self.entries.save(spec, gpu.arch.name, binary)
            self.remember(Request(task, gpu.arch.name, gpu.sm_count))
        return binaries

    def _miss(self, task: Task, gpu: Gpu, plan: Plan, choice: Choice | None) -> KernelNotFound:
        obstacle = compiler.MISSING if self.jit else "compilation is off"
        diagnosis = f"a kernel for {gpu.arch.name} is needed, and {obstacle}: {self.faults(plan, gpu)}"
        if self.entries.has_stale(gpu.arch.name):
            diagnosis += f". The registry has stale entries, which `{advice.refresh_command(self.path)}` rebuilds"
        return advice.Miss(diagnosis, gpu.arch.name, self.path).error(task, _candidates_to_reach(choice, task, gpu))


def _candidates_to_reach(choice: Choice | None, task: Task, gpu: Gpu) -> int:
    """The value of `--candidates` with which `precompile` builds this choice."""
    if choice is None:
        return 1
    rank = next((rank for rank, other in enumerate(planning.choices(task, gpu), 1) if other == choice), 1)
    return next((count for count in range(rank, 2 * rank) if choice in planning.tuning_candidates(task, gpu, count)), 1)


def _located(path: Path) -> Path:
    try:
        return path.expanduser().absolute()
    except RuntimeError as error:
        raise RuntimeError(f"the registry {path} is in a home folder that does not exist") from error


def _default_path() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.environ.get("CUTE_KERNELS_REGISTRY") or os.path.join(cache, "cute-kernels")


def is_switched_on(switch: str) -> bool:
    """Reads an environment variable that is on by default."""
    return os.environ.get(switch, "").strip().lower() not in ("0", "false", "no", "off")
