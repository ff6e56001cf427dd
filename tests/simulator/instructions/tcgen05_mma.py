"""tcgen05.mma and tcgen05.commit. Products are computed at the commit; only its barrier lets anyone know of them."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from ..decoding import instruction
from ..errors import IllegalOperation, SimulationError
from ..matrices import DEPTH_BYTES, Matrix, operand
from ..memory.tensor_memory import COLUMNS, LANE_SHIFT, LANES, Access
from ..threads import WARP
from ..values import in_lane
from .bulk_copy import multicast_ranks
from .synchronisation import shared_address
from .tcgen05 import CTA_GROUP, for_one_cta
from .warp import fragment_values

_SWIZZLES = {0: (0, 16), 1: (128, 32), 2: (128, 16), 4: (64, 16), 6: (32, 16)}  # span and atom, by code
_MATRIX_FIELDS = 0xE00E_3FFF_3FFF_3FFF  # all other bits are fixed
_MATRIX_VERSION = 1 << 46
_INSTRUCTION_FIELDS = 0x1F7F_FFB0  # those of a dense product of floats
_INPUT_TYPES = {"kind::f16": {0: "f16", 1: "bf16"}, "kind::tf32": {2: "tf32"}}


class Form(NamedTuple):
    kind: str
    rows: int
    columns: int
    a_mn_major: bool
    b_mn_major: bool
    negated: bool


@cache
def _form(descriptor, family):
    def field(shift, bits):
        return descriptor >> shift & (1 << bits) - 1

    kind, rows, columns = _INPUT_TYPES[family].get(field(7, 3)), 16 * field(24, 5), 8 * field(17, 6)
    rules = {
        "sets a bit that is reserved, or is for sparse or integer products": not descriptor & ~_INSTRUCTION_FIELDS,
        "has an accumulator other than float32": field(4, 2) == 1,
        f"does not give A and B one type of {family}": kind and field(7, 3) == field(10, 3),
        f"has M = {rows}, and one CTA takes 64 or 128": rows in (64, 128),
        f"has N = {columns}, outside 8 to 256": 8 <= columns <= 256,
    }
    for fault, holds in rules.items():
        if not holds:
            raise IllegalOperation(f"the instruction descriptor {descriptor:#x} {fault}")
    return Form(kind, rows, columns, bool(field(15, 1)), bool(field(16, 1)), field(13, 1) != field(14, 1))


def _matrix(descriptor):
    if descriptor & ~_MATRIX_FIELDS != _MATRIX_VERSION or descriptor >> 61 not in _SWIZZLES:
        raise IllegalOperation(
            f"the matrix descriptor {descriptor:#x} must have 1 in bits 46 to 48, a swizzle code among "
            f"{list(_SWIZZLES)} from bit 61, and no reserved bit set"
        )
    return Matrix.of(descriptor, *_SWIZZLES[descriptor >> 61])


@lru_cache(4096)
def _operand(descriptors, rows, kind, mn_major):
    if any((_matrix(each).atom == 32) != (mn_major and kind == "tf32") for each in descriptors):
        raise IllegalOperation("MN-major TF32, and no other operand, takes the 128-byte swizzle with 32-byte atoms")
    return operand(_matrix, descriptors, rows, kind, mn_major)


@cache
def _accumulator_lanes(rows, first):
    """A quarter of the rows lies in each warp's lanes, so 64 rows take either half of them."""
    if first not in range(0, WARP, rows // 4):
        raise IllegalOperation(f"an accumulator of {rows} rows cannot start at lane {first}")
    return sum((1 << rows // 4) - 1 << first + quarter for quarter in range(0, LANES, WARP))


class Run:
    """Like MMAs on one accumulator, issued with no synchronisation between. They act as one with a longer K."""

    def __init__(self, ins, form, address, accumulate, known):
        self.ins, self.form, self.accumulate = ins, form, accumulate
        self.lane, self.column = divmod(address, 1 << LANE_SHIFT)
        self.known, self.known_bytes = known.copy(), known.tobytes()
        self.a, self.b = [], []  # descriptors

    def finish(self, cta, agent, time):
        """Checks and records the reads, by what was known at issue. A write since then is a race either way."""
        form, factors = self.form, []
        for descriptors, rows, mn_major in (
            (self.a, form.rows, form.a_mn_major),
            (self.b, form.columns, form.b_mn_major),
        ):
            place = _operand(tuple(descriptors), rows, form.kind, mn_major)
            cta.shared.begin_asynchronous_read(*place, self.known, agent, time)
            values = fragment_values(cta.shared.chunks.take(place.chunks).view(np.uint32), form.kind)
            factors.append(values.T if mn_major else values)
        product = ((-factors[0] if form.negated else factors[0]) @ factors[1].T).reshape(4, -1, form.columns)
        quarters = cta.tensor_memory.cells.view(np.float32).reshape(4, WARP, COLUMNS)
        accumulator = quarters[:, self.lane : self.lane + form.rows // 4, self.column : self.column + form.columns]
        if self.accumulate:
            accumulator += product
        else:
            accumulator[...] = product


class Issuer:
    """A thread that issues MMAs. As an agent, its time is the number of its commits."""

    def __init__(self, team, lanes):
        self.team, self.lanes, self.warp = team, lanes, lanes.warps.item(0)
        self.agent = team.cluster.clocks.agent(self, f"the MMAs of {team.describe(lanes)}")
        self.commits = 0
        self._runs, self._latest = [], {}  # since the last commit: all in order, and the last on each accumulator

    def multiply(self, ins, form, address, a, b, accumulate):
        team, run = self.team, self._latest.get(address)
        known = team.clock[self.warp]
        if not (run and accumulate and run.form == form and run.known_bytes == known.tobytes()):
            run = self._latest[address] = Run(ins, form, address, accumulate, known)
            lanes, time = _accumulator_lanes(form.rows, run.lane), self.commits + 1
            access = Access(ins.name, lanes, run.column, run.column + form.columns, self.agent, time, time)
            team.cta.tensor_memory.write(team, self.warp, access, pipelined=True)
            self._runs.append(run)
        run.a.append(a)
        run.b.append(b)

    def commit(self, barriers):
        team, cta = self.team, self.team.cta
        self.commits += 1
        for run in self._runs:
            try:
                run.finish(cta, self.agent, self.commits)
            except SimulationError as error:
                raise error.locate(f"{team.program.symbol}, {team.describe(self.lanes)}", run.ins) from None
        self._runs, self._latest = [], {}
        for barrier in barriers:
            if barrier.cta is cta:
                cta.obligations[self.agent] = self.commits
            else:  # nothing says that a cluster barrier covers an arrival that is still on its way
                barrier.cta.obligations[barrier.agent] = barrier.phase + 1
            barrier.announce(self.agent, self.commits)
            barrier.arrive(team, self.lanes, 1)


def _issuers(path):
    team, issuers = path.team, path.team.cta.tensor_memory.issuers
    for lane in path.lanes.listed:
        if (team, lane) not in issuers:
            issuers[team, lane] = Issuer(team, path.lanes.only(lane))
        yield lane, issuers[team, lane]


@instruction("tcgen05.mma", modifiers=f"{CTA_GROUP} kind::f16 kind::tf32 collector::a::discard")
def _multiply(ins):
    for_one_cta(ins)
    masked, family = ins.operands[4].startswith("{"), ins.has(*_INPUT_TYPES)
    if ins.operands[1].startswith("[") or len(ins.operands) != 5 + masked:
        raise ins.unsupported("A in tensor memory and a scaled accumulator are not simulated")
    address, a, b, descriptor = ins.address(0), ins.source(1, "b64"), ins.source(2, "b64"), ins.source(3, "b32")
    disabled_lanes, (enable, negated) = ins.sources(4, "b32") if masked else [], ins.predicate(-1)
    depth = DEPTH_BYTES // (4 if family == "kind::tf32" else 2)

    def step(r, path):
        for lane, issuer in _issuers(path):
            if any(in_lane(r[slot], lane) for slot in disabled_lanes):
                raise ins.unsupported("disabled output lanes are not simulated")
            form = _form(in_lane(r[descriptor], lane), family)
            accumulate = (r[enable] if type(r[enable]) is bool else r[enable].item(lane)) != negated
            issuer.multiply(ins, form, in_lane(address(r), lane), in_lane(r[a], lane), in_lane(r[b], lane), accumulate)
            path.team.launch.record.macs += form.rows * form.columns * depth

    return step


@instruction("tcgen05.commit", modifiers=f"{CTA_GROUP} mbarrier::arrive::one shared::cluster multicast::cluster")
def _commit(ins):
    for_one_cta(ins)
    address, mask = shared_address(ins, 0), ins.source(1, "u16") if ins.has("multicast::cluster") else None

    def step(r, path):
        team = path.team
        for lane, issuer in _issuers(path):
            cta, offset = team.cta.resolve(in_lane(address(r), lane), may_be_remote=True)
            ranks = [cta.rank] if mask is None else multicast_ranks(in_lane(r[mask], lane))
            issuer.commit([team.cluster.cta(rank).mbarrier(team, issuer.lanes, offset) for rank in ranks])

    return step
