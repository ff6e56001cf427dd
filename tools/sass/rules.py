"""What a kernel's machine code must show. Each rule yields the ways in which it is broken."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from cute_kernels.architectures import Architecture
from cute_kernels.layouts.arithmetic import round_up
from cute_kernels.sass.listing import Instruction, Listing
from cute_kernels.specs.gemm import GemmSpec
from cute_kernels.specs.kernel import KernelSpec
from cute_kernels.specs.mainloops import WARPGROUP

from .flow import Flow

REGISTER_FILE = 65536  # per SM
REGISTER_GRANULE = 8  # per thread
# What NVIDIA's persistent Hopper GEMM example takes under the same DSL.
LARGE_TILE, LARGE_STEP_INSTRUCTIONS = (128, 256, 64), 58
ISSUING_INSTRUCTIONS, INSTRUCTIONS_PER_MMA = 40, 8  # of a tcgen05 K step: its ring, and each MMA's descriptors
# Integer division is a reciprocal and its corrections, or at 64 bits a call.
_DIVISION = r"MUFU\.RCP\w*|U?I2F(\.\w+)*\.RP|CALL"
_FRAGMENT_LOAD = "LDSM|LDS"
_A_REGISTERS = 4  # of a wgmma that takes A from registers
_MOST_GROUPS = 8  # a wait leaves fewer groups of wgmmas running than this
_BARRIER_WAIT = r"SYNCS\.PHASECHK"
_GRID_WAIT, _GRID_RELEASE = "ACQBULK", "PREEXIT"  # griddepcontrol's wait and launch_dependents
# A generic address may be a global one. A tensor map's prefetch, UTMACCTL, reads only the kernel's parameters.
_GLOBAL_ACCESS = "LDG|STG|LDGSTS|ATOMG|REDG|LD|ST|ATOM|RED|UTMA(LDG|STG|REDG|PF)|UBLK(CP|RED|PF)"
_STATIC_SHARED = re.compile(r"\.section\s+\.nv\.shared\.(?!reserved)(?:(?!\.section\s).)*?\.zero\s+(\d+)", re.DOTALL)
_RESERVED_SHARED = 1024  # bytes that the system keeps ahead of a kernel's own
_NO_RESULT = "[IFDH]SETP2?|FCHK|R2UR|R2P|BAR|WARPSYNC|NANOSLEEP"  # their first register is a source
_WIDE_RESULTS = {r"\.128|^LDSM.*\.4$": 4, r"^LD.*\.64|\.WIDE|^LDSM.*\.2$|^CS2R$": 2}  # in registers


@dataclass(frozen=True)
class Compiled:
    spec: KernelSpec
    arch: Architecture
    listing: Listing

    @property
    def shared_bytes(self) -> int:
        static = (max(0, int(size) - _RESERVED_SHARED) for size in _STATIC_SHARED.findall(self.listing.text))
        return self.spec.shared_bytes + sum(static)

    @cached_property
    def flow(self) -> Flow:
        return Flow(self.listing)

    @cached_property
    def consumer_loop(self) -> range | None:
        """One K step of MMAs. A weight gradient's halo kernel also has other loops, for tiles at the image's edge."""
        if isinstance(self.spec, GemmSpec) and self.spec.wgrad_halo:
            return max(self.flow.loops_around(self.spec.loop.opcode), key=len, default=None)
        return min(self.flow.loops_around("HGMMA|HMMA|UTCHMMA"), key=len, default=None)

    @cached_property
    def producer_loop(self) -> range | None:
        """One K step of loads. It lies within the loop over tiles, where a residual's loads are."""
        return max(self.flow.loops_around("UTMALDG"), key=self.flow.depth, default=None)

    def before_the_wait(self, pattern: str) -> list[str]:
        """The opcodes of such instructions that can run while the previous kernel still does."""
        early = (self.listing.instructions[position] for position in self.flow.reached_without(_GRID_WAIT))
        return [instruction.opcode for instruction in early if instruction.matches(pattern)]

    def broken_rules(self) -> list[str]:
        faults = [fault for rule in RULES for fault in rule(self)]
        if isinstance(self.spec, GemmSpec):
            faults += [fault for gemm_rule in GEMM_RULES for fault in gemm_rule(self, self.spec)]
        return faults


def no_spills(kernel: Compiled) -> Iterator[str]:
    listing = kernel.listing
    stores, loads = listing.find("STL"), listing.find("LDL")
    if listing.local_bytes or stores or loads:
        yield f"spills: {listing.local_bytes} bytes of local memory, {len(stores)} stores and {len(loads)} loads"


def fits_an_sm(kernel: Compiled) -> Iterator[str]:
    if kernel.shared_bytes > kernel.arch.shared_bytes:
        yield f"shared memory: {kernel.shared_bytes} bytes, of {kernel.arch.shared_bytes}"
    if _allocation(kernel) > REGISTER_FILE:
        yield f"registers: {_allocation(kernel)} for the CTA, of {REGISTER_FILE}"


def loads_are_coherent(kernel: Compiled) -> Iterator[str]:
    """`ld.global.nc` promises that nothing writes the memory while the kernel runs, and the previous kernel may."""
    if found := kernel.listing.find(r"LDG\..*CONSTANT"):
        yield f"non-coherent load: {kernel.listing.instructions[found[0]].opcode}"


def waits_before_global_memory(kernel: Compiled) -> Iterator[str]:
    if found := kernel.before_the_wait(_GLOBAL_ACCESS):
        yield f"global access before the grid wait: {found[0]}"


def waits_before_releasing(kernel: Compiled) -> Iterator[str]:
    """A kernel that released first would let a whole stream start early, and fill the SMs with waiting CTAs."""
    if kernel.before_the_wait(_GRID_RELEASE):
        yield "release before the grid wait: its dependents can start before its predecessor ends"


def instructions_of_the_spec(kernel: Compiled, spec: GemmSpec) -> Iterator[str]:
    wanted = {
        spec.loop.opcode: True,
        r"UTMALDG\..*IM2COL": "im2col" in (spec.a.loader, spec.b.loader),
        r"UTMALDG\..*MULTICAST": spec.cluster > 1,
        "LDTM": spec.mainloop == "tcgen05",
        "UTMASTG": spec.store_stages > 0,
    }
    for pattern, needed in wanted.items():
        if needed and not kernel.listing.find(pattern):
            yield "missing instruction: " + pattern.replace(r"\..*", "...")
    if not (kernel.consumer_loop and kernel.producer_loop):
        yield "missing K loop: the MMAs or the TMA loads lie in none"


def register_split(kernel: Compiled, spec: GemmSpec) -> Iterator[str]:
    """The warps' register counts must fit the CTA's allocation, or `setmaxnreg` waits for ever."""
    if spec.register_split is None:
        return
    found = [_targets(kernel.listing, action) for action in ("DEALLOC", "TRY_ALLOC")]
    if found != [{target} for target in spec.register_split]:
        yield f"setmaxnreg: the spec has {spec.register_split}, the code {[sorted(targets) for targets in found]}"
    producer, consumer = spec.register_split
    at_launch = _allocation(kernel) // spec.threads
    producers = spec.threads // WARPGROUP - spec.loop.consumers
    wanted = (producers * producer + spec.loop.consumers * consumer) * WARPGROUP
    if wanted > _allocation(kernel) or not producer <= at_launch <= consumer:
        yield f"setmaxnreg budget: {spec.register_split} cannot be had from {at_launch} registers a thread"


def wgmma_overlaps(kernel: Compiled, spec: GemmSpec) -> Iterator[str]:
    """Where ptxas cannot prove overlap safe, it makes each wgmma a group of its own and drains it at once."""
    if spec.mainloop != "wgmma" or not kernel.consumer_loop:
        return
    step = [kernel.listing.instructions[position] for position in kernel.consumer_loop]
    groups = sum(one.matches("HGMMA") and "gsb" in one.operands for one in step)
    drains = sum(one.matches(r"WARPGROUP\.DEPBAR") and one.operands.endswith("0x0") for one in step)
    if groups != sum(spec.loop.groups(spec)) or drains:
        yield f"serialised wgmma: {groups} groups and {drains} full waits in a K step"


def producer_never_divides(kernel: Compiled, spec: GemmSpec) -> Iterator[str]:
    if kernel.producer_loop and (found := kernel.listing.find(_DIVISION, kernel.producer_loop)):
        yield f"division in the producer's K loop: {kernel.listing.instructions[found[0]].opcode}"


def taps_only_shift(kernel: Compiled, spec: GemmSpec) -> Iterator[str]:
    """A halo's tap loop finds its pixels without dividing, and loads each of a warp's lines once."""
    if not (spec.a.loader == "halo" and kernel.consumer_loop):
        return
    if found := kernel.listing.find(_DIVISION, kernel.consumer_loop):
        yield f"division in the tap loop: {kernel.listing.instructions[found[0]].opcode}"
    if spec.halo is None:
        return
    loads, lines = len(kernel.listing.find("LDSM", kernel.consumer_loop)), spec.halo.lines(spec.slabs)
    steps = len(spec.loop.groups(spec)) * spec.mma_steps
    if spec.mainloop == "wgmma" and loads != lines * steps:
        yield f"fragments not reused: {loads} loads in the tap loop, for {lines} lines and {steps} steps"


def running_wgmmas_keep_their_a(kernel: Compiled, spec: GemmSpec) -> Iterator[str]:
    """The simulator sees only PTX's virtual registers. Before CUDA 13.3, ptxas can reuse the real ones too early."""
    code = kernel.listing.instructions
    for position in kernel.listing.find("HGMMA"):
        if found := re.match(r"R\d+, R(\d+)", code[position].operands):
            a = set(range(int(found[1]), int(found[1]) + _A_REGISTERS))
            for one in _until_it_ends(kernel, position):
                if overwritten := a & _registers_written(one):
                    yield f"fragment overwritten: {one.opcode} writes R{min(overwritten)} while a wgmma reads it"
                    return


def _registers_written(instruction: Instruction) -> set[int]:
    """The numbers of the general registers that it writes. They come first, after any predicate that it sets."""
    found = re.match(r"(?:U?P\w+, )*R(\d+)\b", instruction.operands)
    if not found or instruction.matches(_NO_RESULT):
        return set()
    width = next((count for pattern, count in _WIDE_RESULTS.items() if re.search(pattern, instruction.opcode)), 1)
    return set(range(int(found[1]), int(found[1]) + width))


def _until_it_ends(kernel: Compiled, wgmma: int) -> Iterator[Instruction]:
    """Every instruction that some path runs between a wgmma and the wait that covers it."""
    seen, frontier = set(), [(wgmma, 0)]  # positions, each with the number of groups committed since the wgmma
    while frontier:
        position, groups = state = frontier.pop()
        if state in seen or position == len(kernel.listing.instructions):
            continue
        seen.add(state)
        one = kernel.listing.instructions[position]
        if one.matches(r"WARPGROUP\.DEPBAR") and groups > int(one.operands.split()[-1], 16):
            continue
        yield one
        groups = min(groups + (one.matches("HGMMA") and "gsb" in one.operands), _MOST_GROUPS)
        frontier += [(following, groups) for following in kernel.flow.successors(position)]


def short_consumer_step(kernel: Compiled, spec: GemmSpec) -> Iterator[str]:
    length = len(kernel.consumer_loop or ())
    large = (
        (spec.tile_m, spec.tile_n, spec.tile_k) == LARGE_TILE and spec.mainloop == "wgmma" and spec.a.loader != "halo"
    )
    if large and length > LARGE_STEP_INSTRUCTIONS:
        yield f"long K step: {length} consumer instructions, of {LARGE_STEP_INSTRUCTIONS}"


def short_issuing_loop(kernel: Compiled, spec: GemmSpec) -> Iterator[str]:
    """One thread feeds the tensor cores, so it must take less time over a step than they do."""
    if spec.mainloop != "tcgen05" or not kernel.consumer_loop:
        return
    most = ISSUING_INSTRUCTIONS + INSTRUCTIONS_PER_MMA * spec.slabs * spec.mma_steps
    if len(kernel.consumer_loop) > most:
        yield f"long issuing loop: {len(kernel.consumer_loop)} instructions, of {most}"
    if len(kernel.listing.find("UTCBAR", kernel.consumer_loop)) != 1:
        yield "missing instruction: a K step ends in one commit, UTCBAR"


def fragments_interleave(kernel: Compiled, spec: GemmSpec) -> Iterator[str]:
    """Loads go between MMAs, and the next stage's first loads go before this stage's last MMAs.

    A halo's tap is several times as long as such a step, and loads only its own.
    """
    if spec.mainloop != "mma_double" or not kernel.consumer_loop:
        return
    letters = {"L": _FRAGMENT_LOAD, "M": "HMMA", "W": _BARRIER_WAIT}
    step = [kernel.listing.instructions[position] for position in kernel.consumer_loop]
    order = "".join(letter for one in step for letter, pattern in letters.items() if one.matches(pattern))
    if not re.search("L.*M.*L.*M" if spec.halo else "L.*M.*W.*L.*M", order):
        runs = re.sub(r"(.)\1+", r"\1", order)
        yield f"fragments not interleaved: Loads, MMAs and barrier Waits go {runs}"


RULES: tuple[Callable[[Compiled], Iterator[str]], ...] = (
    no_spills,
    fits_an_sm,
    loads_are_coherent,
    waits_before_global_memory,
    waits_before_releasing,
)
GEMM_RULES: tuple[Callable[[Compiled, GemmSpec], Iterator[str]], ...] = (
    instructions_of_the_spec,
    register_split,
    wgmma_overlaps,
    producer_never_divides,
    taps_only_shift,
    running_wgmmas_keep_their_a,
    short_consumer_step,
    short_issuing_loop,
    fragments_interleave,
)


def _allocation(kernel: Compiled) -> int:
    return round_up(kernel.listing.registers, REGISTER_GRANULE) * kernel.spec.threads


def _targets(listing: Listing, action: str) -> set[int]:
    found = listing.find(rf"USETMAXREG\.{action}")
    return {int(listing.instructions[position].operands.split()[-1], 16) for position in found}
