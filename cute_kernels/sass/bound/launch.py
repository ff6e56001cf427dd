"""Combines the walks of a launch's warps into a lower bound on its time."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from math import ceil, gcd
from statistics import fmean

from ...architectures import Gpu
from ...layouts.arithmetic import round_up
from ...planning.gemm.cost import SHARED_BYTES_PER_CYCLE
from ...planning.plans import Launch
from ...planning.region import Pointer
from .operands import WORD, State, constant
from .pipes import PIPES, SCHEDULERS, WARP, cycles_of, macs_of, name_of, pipe_named, pipe_of
from .timeline import Timeline
from .walk import Program, Visit

EFFORT = 100_000  # instructions to emulate before extrapolating from the CTAs walked so far
_BUFFER_SPACING = 1 << 44  # between the addresses that the buffers are given
# A warp's role is the first of these whose instructions it runs. Only a kernel with TMA and MMAs has roles.
_ROLES = {
    "consumer": "HGMMA|HMMA|LDTM",
    "MMA issuer": "UTCHMMA",
    "prologue": "LDS",
    "gather": "LDG|LDGSTS",
    "loader": "UTMALDG",
}


@dataclass
class Role:
    """The warps of a launch that do one job."""

    opcodes: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # issues of each, over all warps
    cycles: float = 0  # of the slowest warp
    beside_mmas: float = 0  # the cycles in which none of that warp's own MMAs runs
    trips: int = 0  # the most dependent trips to L2 of any warp

    @property
    def instructions(self) -> dict[str, float]:
        """The issues to each pipe."""
        return {pipe: sum(n for name, n in self.opcodes.items() if pipe_named(name) == pipe) for pipe in PIPES}


@dataclass(frozen=True)
class Bound:
    limits: dict[str, float]  # for each cause, the seconds that it alone would take
    roles: dict[str, Role]
    macs: float  # that the MMAs in the code add up to
    walked: int  # CTAs
    undecided: int  # branches whose condition was unknown

    @property
    def seconds(self) -> float:
        return max(self.limits.values())

    @property
    def cause(self) -> str:
        return max(self.limits, key=self.limits.__getitem__)

    @property
    def instructions(self) -> float:
        """Over all threads: a warp's instruction counts 32 times."""
        return WARP * sum(sum(role.opcodes.values()) for role in self.roles.values())


def bound_of(launch: Launch, program: Program, gpu: Gpu, effort: float = EFFORT) -> Bound:
    sample = _Sample(launch, program, gpu)
    for cta in _scattered(launch.grid):
        sample.add(cta)
        if sample.evaluated > effort:
            break
    scale, sms = launch.grid / len(sample.busy), min(launch.grid, gpu.sm_count)
    cycles = {}
    for cause in dict.fromkeys(cause for busy in sample.busy for cause in busy):
        # The CTAs of an SM share its pipes, so pipe times add up, but the latencies of resident warps overlap.
        places = sms * (_resident_ctas(launch, program, gpu) if cause.endswith("warp") else 1)
        each = [busy[cause] for busy in sample.busy]
        cycles[cause] = max(*each, fmean(each) * launch.grid / places, min(each) * ceil(launch.grid / places))
    if launch.macs and not sample.macs:
        halved = getattr(launch.spec, "dtype", "") == "float32"
        cycles["tensor"] = launch.macs * (1 + halved) / sms / gpu.chip.peak_macs_per_cycle
    cycles["shared bytes"] = launch.traffic.shared_bytes / sms / SHARED_BYTES_PER_CYCLE
    l2_rate = min(sms * gpu.chip.load_bytes_per_cycle, gpu.rates.l2_bytes_per_second / gpu.chip.clock_hz)
    cycles["L2 bytes"] = launch.traffic.l2_bytes / l2_rate
    for role in sample.roles.values():
        role.opcodes = {name: count * scale for name, count in role.opcodes.items()}
    limits = {cause: count / gpu.chip.clock_hz for cause, count in cycles.items() if count}
    return Bound(limits, dict(sample.roles), sample.macs * scale, len(sample.busy), sample.undecided)


class _Sample:
    """The sums over the CTAs that have been walked."""

    def __init__(self, launch: Launch, program: Program, gpu: Gpu) -> None:
        self.busy: list[dict[str, float]] = []  # for each CTA, the cycles that each pipe and each role's warp takes
        self.roles: dict[str, Role] = defaultdict(Role)
        self.macs = self.undecided = self.evaluated = 0
        self._launch, self._program = launch, program
        self._start = _launch_state(launch, program, gpu)
        self._timeline = Timeline(program.instructions, gpu)
        self._tally = cache(partial(_tally, program, gpu))
        self._specialised = bool(program.listing.find("UTMALDG") and program.listing.find("HGMMA|HMMA|UTCHMMA"))

    def add(self, cta: int) -> None:
        busy: dict[str, float] = defaultdict(float)
        cached_lines: set[int] = set()
        for warp in range(ceil(self._launch.spec.threads / WARP)):
            walk = self._program.walk(self._start | _identity(cta, warp, self._launch.spec.cluster), cached_lines)
            self.undecided, self.evaluated = self.undecided + walk.undecided, self.evaluated + walk.evaluated
            tallies = [(self._tally(visit), count) for visit, count in Counter(walk.visits).items()]
            marks = {mark for tally, _ in tallies for mark in tally.roles}
            name = next((each for each in _ROLES if each in marks), "idle") if self._specialised else "every"
            role, (cycles, trips, turns) = self.roles[name], self._timeline.duration(walk.visits)
            role.cycles, role.trips = max(role.cycles, cycles), max(role.trips, trips)
            busy[f"{name} warp"] = max(busy[f"{name} warp"], cycles)
            if name == "consumer":  # ping-pong: one warpgroup at a time issues MMAs, so their turns add up
                busy["turns"] += turns / SCHEDULERS
            own_mmas = SCHEDULERS * sum(count * tally.cycles["tensor"] for tally, count in tallies)
            role.beside_mmas = max(role.beside_mmas, cycles - own_mmas)
            for tally, count in tallies:
                self.macs += count * tally.macs
                busy["issue"] += count * tally.opcodes.total() / SCHEDULERS
                for opcode, issues in tally.opcodes.items():
                    role.opcodes[opcode] += count * issues
                for pipe, filled in tally.cycles.items():
                    busy[pipe] += count * filled
        self.busy.append(busy)


@dataclass
class _Tally:
    """The instruction counts of one visit to a block. A predicated-off access or MMA takes only an issue slot."""

    opcodes: Counter[str] = field(default_factory=Counter)
    cycles: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    macs: int = 0
    roles: set[str] = field(default_factory=set)


def _tally(program: Program, gpu: Gpu, visit: Visit) -> _Tally:
    tally = _Tally()
    for position in visit.block:
        instruction = program.instructions[position]
        pipe = pipe_of(instruction)
        tally.opcodes[name_of(instruction)] += 1
        if position in visit.skipped:
            continue
        tally.cycles[pipe] += cycles_of(instruction, gpu)
        if pipe in ("memory", "tensor", "other"):
            tally.macs += macs_of(instruction)
            tally.roles.update(name for name, pattern in _ROLES.items() if instruction.matches(pattern))
    return tally


def _scattered(count: int) -> Iterator[int]:
    """A permutation of range(count) that starts at 0, and whose every prefix is spread evenly."""
    stride = next(each for each in range(round(0.618 * count), 2 * count + 1) if gcd(each, count) == 1)
    return (turn * stride % count for turn in range(count))


def _resident_ctas(launch: Launch, program: Program, gpu: Gpu) -> int:
    """The most CTAs that can share an SM, given its 2048 threads, 65536 registers and shared memory."""
    threads = round_up(launch.spec.threads, WARP)
    by_registers = 65536 // (threads * round_up(program.listing.registers, 8))
    return max(1, min(2048 // threads, by_registers, gpu.arch.shared_bytes // max(1, launch.spec.shared_bytes)))


def _launch_state(launch: Launch, program: Program, gpu: Gpu) -> State:
    """A thread's state at entry. Registers start as zero, since ptxas packs known bits into ones it has not set."""
    state = dict.fromkeys([*(f"{kind}{number}" for kind in ("R", "UR") for number in range(255))], 0)
    state |= dict.fromkeys([f"{kind}{number}" for kind in ("P", "UP") for number in range(7)], 0)
    # Where the driver puts the CTA's size, the grid's, and a flag that says whether there are clusters.
    threads, ctas, clustered = (0, 0xC, 0x140) if gpu.arch.capability < (10, 0) else (0x360, 0x370, 0x36C)
    state |= {constant(threads): launch.spec.threads, constant(ctas): launch.grid}
    state[constant(clustered)] = launch.spec.cluster > 1
    # The high word of a 32-bit parameter is overwritten by the next parameter, which comes later.
    for address, argument in zip(program.listing.parameter_addresses, launch.arguments, strict=True):
        value = (argument.buffer + 1) * _BUFFER_SPACING + argument.offset if isinstance(argument, Pointer) else argument
        state.pop(constant(address), None)
        if isinstance(value, int):
            state[constant(address)], state[constant(address + 4)] = value & WORD, value >> 32 & WORD
    return state


def _identity(cta: int, warp: int, cluster: int) -> State:
    zeros = ("TID.Y", "TID.Z", "CTAID.Y", "CTAID.Z", "LANEID")
    values = {"TID.X": WARP * warp, "CTAID.X": cta, "CgaCtaId": cta % cluster, **dict.fromkeys(zeros, 0)}
    return {f"SR_{name}": value for name, value in values.items()}
