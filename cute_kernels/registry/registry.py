"""From a task to a plan and its binaries."""

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import planning
from ..architectures import DEFAULT_ARCHITECTURE, Gpu
from ..errors import KernelNotFound, UnsupportedProblem
from ..planning.plans import Choice, Launch, Placement, Plan
from ..problems import Problem
from ..problems.tasks import Forward, Task
from ..specs.kernel import Binary, KernelSpec
from . import advice, compiler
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
    reason: str = ""  # why it was not found, or why a plan other than the preferred one stands in
    tuned: Tuned | None = None  # if the plan is the tuned one

    def __bool__(self) -> bool:
        return self.found

    @property
    def route(self) -> str | None:
        return self.plan.choice.route if self.plan else None

    @property
    def launches(self) -> tuple[Launch, ...]:
        return self.plan.launches if self.plan else ()


class Registry:
    """A folder of compiled kernels. It need not exist yet, and may be read-only.

    `path` and `jit` default to what CUTE_KERNELS_REGISTRY and CUTE_KERNELS_JIT say.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, jit: bool | None = None) -> None:
        self.path = _located(Path(path or _default_path()))
        self.jit = _default_jit() if jit is None else jit
        self.entries = Entries(self.path)
        self.requests = Records(self.path, "requests", Request)
        self.tunings = Records(self.path, "tuned", Tuned)

    @classmethod
    def default(cls) -> "Registry":
        return cls()

    def __repr__(self) -> str:
        return f"Registry({str(self.path)!r}, jit={self.jit})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Registry) and (self.path, self.jit) == (other.path, other.jit)

    def __hash__(self) -> int:
        return hash((self.path, self.jit))

    def lookup(
        self, problem: Problem | Task, arch: str = DEFAULT_ARCHITECTURE, *, sm_count: int | None = None
    ) -> Lookup:
        """What would run with compilation off. Never compiles, and never writes."""
        task = Forward(problem) if isinstance(problem, Problem) else problem
        gpu = Gpu.named(arch, sm_count)
        tuned = self.tuned(task, gpu)
        try:
            preferred = planning.plan(task, gpu, tuned.choice if tuned else None)
        except UnsupportedProblem as error:
            return Lookup(False, None, f"unsupported: {error}")
        reason = self._faults(preferred, gpu)
        if not reason:
            return Lookup(True, preferred, tuned=tuned)
        if present := next(self._present(task, gpu), None):
            return Lookup(True, present[0], f"stands in for the preferred plan: {reason}")
        return Lookup(False, preferred, reason)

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
        """The tuned or else the best plan, compiled if need be; failing that, the best whose kernels are here.

        With `choice`, that plan or none.
        """
        tuned = None if choice else self.tuned(task, gpu)
        plan = planning.plan(task, gpu, tuned.choice if tuned else choice, placements)
        binaries = self._load(plan, gpu)
        missing = [spec for spec in plan.kernels if spec not in binaries]
        if not missing:
            return plan, binaries
        if self.jit and compiler.is_installed():
            return plan, binaries | self._compile(missing, task, gpu)
        if choice is None and (present := next(self._present(task, gpu, placements), None)):
            return present
        obstacle = compiler.MISSING if self.jit else "compilation is off"
        command = advice.build_command(task, gpu.arch.name, self.path, _candidates_to_reach(choice, task, gpu))
        raise KernelNotFound(
            f"a kernel for {gpu.arch.name} is needed, and {obstacle}: {self._faults(plan, gpu)}"
            f"{self._refresh_advice(gpu)}.\nTo build it, run this where the DSL is installed:\n  {command}"
        )

    def candidates(self, task: Task, gpu: Gpu, count: int) -> list[Choice]:
        """The choices to time. With compilation off, the best that are here stand in for any that are not."""
        wanted = planning.tuning_candidates(task, gpu, count)
        if self.jit and compiler.is_installed():
            return wanted
        present = [plan.choice for plan, _ in self._present(task, gpu)]
        return sorted(present, key=lambda choice: choice not in wanted)[:count]

    def remember(self, request: Request) -> None:
        """Records a request for `precompile --refresh`. One for more candidates stays."""
        earlier = self.requests.get(request.task, request.gpu)
        if earlier is None or earlier.candidates < request.candidates:
            self.requests.put(request)

    def unusable_records(self) -> dict[Path, Unusable]:
        records = (*self.requests.scan(), *self.tunings.scan())
        return {path: found for path, found in records if isinstance(found, Unusable)}

    def _load(self, plan: Plan, gpu: Gpu) -> dict[KernelSpec, Binary]:
        """Those of the plan's kernels that are here."""
        binaries = {}
        for spec in plan.kernels:
            try:
                binaries[spec] = self.entries.load(spec, gpu.arch.name)
            except Unusable:
                continue
        return binaries

    def _compile(self, specs: list[KernelSpec], task: Task, gpu: Gpu) -> dict[KernelSpec, Binary]:
        binaries = {spec: compiler.compile_binary(spec, gpu.arch.name) for spec in specs}
        try:
            for spec, binary in binaries.items():
                self.entries.save(spec, gpu.arch.name, binary)
            self.remember(Request(task, gpu.arch.name, gpu.sm_count))
        except (OSError, Unusable) as error:
            if self.path not in _warned:
                _warned.add(self.path)
                message = f"cannot write to the registry {self.path} ({error}); the next process will compile again"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return binaries

    def _present(self, task: Task, gpu: Gpu, placements: Placements = None) -> Iterator[Resolved]:
        """The plans whose kernels are all here, best first."""
        may_hold = self.entries.sieve(gpu.arch.name)
        for choice in planning.choices(task, gpu):
            if choice.kernel is None or may_hold(choice.kernel):
                plan = planning.plan(task, gpu, choice, placements)
                binaries = self._load(plan, gpu)
                if len(binaries) == len(plan.kernels):
                    yield plan, binaries

    def _faults(self, plan: Plan, gpu: Gpu) -> str:
        faults = {spec: self.entries.fault(spec, gpu.arch.name) for spec in plan.kernels}
        return "; ".join(f"{spec.name} is {fault}" for spec, fault in faults.items() if fault)

    def _refresh_advice(self, gpu: Gpu) -> str:
        if not self.entries.has_stale(gpu.arch.name):
            return ""
        return f". The registry has stale entries, which `{advice.refresh_command(self.path)}` rebuilds"


def _candidates_to_reach(choice: Choice | None, task: Task, gpu: Gpu) -> int:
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


def _default_jit() -> bool:
    return os.environ.get("CUTE_KERNELS_JIT", "").strip().lower() not in ("0", "false", "no", "off")
