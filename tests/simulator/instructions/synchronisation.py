"""Barriers of every kind, fences, setmaxnreg and griddepcontrol."""

from math import prod

import numpy as np

from ..barriers import Mbarrier, NamedBarrier
from ..decoding import Gate, instruction
from ..errors import RegisterBudget
from ..memory.shared_memory import MBARRIER_BYTES, SHARED_START
from ..threads import WARP, WARPGROUP, WHOLE_WARPGROUP, WHOLE_WARPS, whole_ctas
from .memory import WINDOW_SHIFT

_ORDERING = "relaxed acquire release acq_rel sc cta cluster gpu sys"
_MBARRIER = f"shared(::cta|::cluster)? {_ORDERING}"
_REGISTERS_PER_SM = 65536


def shared_address(ins, operand):
    """Like `ins.address`, for an operand that may also be a generic address."""
    address = ins.address(operand)
    return address if ins.bits(ins.reads[-1]) == 32 else lambda r: address(r) & (1 << WINDOW_SHIFT) - 1


@instruction("mbarrier.init", modifiers=_MBARRIER)
def _initialise(ins):
    ins.cooperative = True
    address, count = shared_address(ins, 0), ins.source(1, "u32")

    def step(r, path):
        cta = path.team.cta
        for lanes, place, arrivals in path.lanes.grouped(address(r), r[count]):
            offset = cta.shared.offset(place)
            cta.shared.place_mbarrier(path.team, lanes, offset)
            name = f"the mbarrier at shared byte {offset - SHARED_START} of CTA {cta.indices[0]}"
            cta.mbarriers[offset] = Mbarrier(cta, name, arrivals, path.team, lanes)

    return step


@instruction("mbarrier.inval", modifiers=_MBARRIER)
def _invalidate(ins):
    address, ins.shared_store_bytes = shared_address(ins, 0), MBARRIER_BYTES

    def step(r, path):
        team, cta = path.team, path.team.cta
        for lanes, place in path.lanes.grouped(address(r)):
            offset = cta.shared.offset(place)
            cta.mbarrier(team, lanes, offset)
            cta.shared.remove_mbarrier(team, lanes, place)
            del cta.mbarriers[offset]

    return step


@instruction("mbarrier.arrive", "mbarrier.arrive.expect_tx", "mbarrier.expect_tx", modifiers=_MBARRIER)
def _arrive(ins):
    arrives, expects = ins.has("arrive"), ins.has("expect_tx")
    first = 1 if arrives else 0
    state, address = ins.target(0 if arrives else "_"), shared_address(ins, first)
    amount = ins.source(first + 1 if len(ins.operands) > first + 1 else "1", "u32")
    may_be_remote = ins.has("shared::cluster") or not ins.has("shared", "shared::cta")

    def step(r, path):
        team = path.team
        for lanes, place, count in path.lanes.grouped(address(r), r[amount]):
            cta, offset = team.cta.resolve(place, may_be_remote)
            barrier = cta.mbarrier(team, lanes, offset)
            if cta is not team.cta:
                cta.note_visit(team, lanes)
            r[state] = barrier.phase
            if expects:
                barrier.add_bytes(count * lanes.count)
            if arrives:
                barrier.arrive(team, lanes, lanes.count * (1 if expects else count))

    return step


class _PhaseChange:
    def __init__(self, barriers):
        self.barriers = barriers
        self._phases = [(barrier, barrier.phase) for barrier in barriers]

    def __call__(self):
        for barrier, phase in self._phases:  # noqa: SIM110 (the scheduler's hottest call)
            if barrier.phase != phase:
                return True
        return False


@instruction("mbarrier.try_wait", "mbarrier.test_wait", modifiers=f"parity {_MBARRIER}")
def _test_phase(ins):
    """A test fails once, since it may be only a peek. A thread that comes back to it sleeps instead of spinning."""
    d, address, phase = ins.target(), shared_address(ins, 1), ins.source(2, "u32")

    def check(r, path):
        team, passed, closed = path.team, [], []
        for lanes, place, parity in path.lanes.grouped(address(r), r[phase]):
            barrier = team.cta.mbarrier(team, lanes, team.cta.shared.offset(place))
            if barrier.test(team, lanes, parity & 1):
                passed.append(lanes.mask)
            else:
                closed.append(barrier)
        if passed:
            r[d], path.polls = np.logical_or.reduce(passed) if closed else True, ()
        elif ins in path.polls:
            return _PhaseChange(closed)
        else:
            r[d], path.polls = False, (*path.polls, ins)
        return None

    return (Gate(check),)


@instruction("bar.sync", "bar.arrive", "barrier.sync", "barrier.arrive", modifiers="aligned")
@instruction("bar.cta.sync", "bar.cta.arrive", "barrier.cta.sync", "barrier.cta.arrive", modifiers="aligned")
def _named_barrier(ins):
    number, wait = ins.source(0, "u32"), ins.has("sync")
    count = ins.source(1, "u32") if len(ins.operands) > 1 else None
    ins.cooperative = count is not None

    def converge(r, path):
        return WHOLE_WARPS.check(r, path) if path.team.launch.cooperative else whole_ctas(path)

    def arrive(r, path):
        team, cta = path.team, path.team.cta
        if not team.launch.cooperative:
            clocks = team.clock.reshape(cta.copies, -1, team.clock.shape[1])
            present = path.lanes.per_warp.reshape(cta.copies, -1).any(axis=1)
            clocks[present] = clocks[present].max(axis=1, keepdims=True)
            return
        threads = None if count is None else path.lanes.uniform(r[count], "a barrier's thread count")
        for lanes, which in path.lanes.grouped(r[number]):
            if which not in cta.named_barriers:
                cta.named_barriers[which] = NamedBarrier(cta, which, threads)
            cta.named_barriers[which].arrive(team, lanes, threads, wait)

    def released(r, path):
        team = path.team
        if not team.held or not (held := team.held & path.lanes.warp_bits):
            return None
        if held != path.lanes.warp_bits:  # the other warps go on alone
            waiting, path.lanes = path.lanes.split((held >> np.arange(team.size) // WARP & 1).astype(bool))
            team.place(path.fork(waiting), team.program.block_of_gate[released])
            return None
        return lambda: team.held & held != held

    return (Gate(converge), arrive, Gate(released)) if wait else (Gate(converge), arrive)


@instruction("barrier.cluster.arrive", modifiers=f"aligned {_ORDERING}")
def _cluster_arrive(ins):
    ins.cooperative = True
    return WHOLE_WARPS, lambda r, path: path.team.cluster.barrier.arrive(path.team, path.lanes)


@instruction("barrier.cluster.wait", modifiers=f"aligned {_ORDERING}")
def _cluster_wait(ins):
    def check(r, path):
        team, lanes, barrier = path.team, path.lanes, path.team.cluster.barrier
        return barrier.leave(team, lanes) if barrier.is_open(team, lanes) else lambda: barrier.is_open(team, lanes)

    return WHOLE_WARPS, Gate(check)


@instruction("fence.proxy.async", modifiers="shared::cta shared::cluster global")
def _proxy_fence(ins):
    def step(r, path):
        team = path.team
        team.unfenced &= ~path.lanes.mask
        warps = path.lanes.warps
        if not path.lanes.whole_warps:  # a warp's accesses are fenced only when each lane that made one has fenced
            warps = warps[~team.unfenced.reshape(-1, WARP).any(axis=1)[warps]]
        agents = team.agents[warps]
        team.clock[warps, agents + team.cluster.clocks.warps] = team.clock[warps, agents]

    return (lambda r, path: None) if ins.has("global") else step


@instruction("fence.mbarrier_init", modifiers=_ORDERING)
def _initialisation_fence(ins):
    def step(r, path):
        for barrier in path.team.cta.mbarriers.values():
            barrier.fenced = True

    return step


@instruction("fence", "membar", modifiers=f"gl {_ORDERING}")
def _already_in_order(ins):
    return lambda r, path: None


@instruction("griddepcontrol.launch_dependents")
def _launch_dependents(ins):
    def step(r, path):
        if path.team.program.allocates_tensor_memory:
            path.team.cta.tensor_memory.launch_dependents(path.team, path.lanes)

    return step


@instruction("griddepcontrol.wait")
def _wait_for_previous_grid(ins):
    def step(r, path):
        path.team.clock[path.lanes.rows, path.team.cluster.clocks.previous_grid] = 1

    return step


def _registers_at_entry(directives):
    """What ptxas gives each thread of a kernel that uses setmaxnreg: all that the launch bounds allow."""
    if "maxnreg" in directives:
        return directives["maxnreg"][0]
    threads = directives.get("reqntid") or directives.get("maxntid")
    if not threads or "minnctapersm" not in directives:
        raise RegisterBudget("ptxas drops setmaxnreg unless .maxnreg or .minnctapersm fixes the count at entry")
    return min(_REGISTERS_PER_SM // (prod(threads) * directives["minnctapersm"][0]) // 8 * 8, 256)


@instruction("setmaxnreg", modifiers="inc dec sync aligned")
def _set_register_limit(ins):
    ins.cooperative = True
    target, increase = int(ins.operands[0], 0), bool(ins.has("inc"))
    if target % 8 or not 24 <= target <= 256:
        raise RegisterBudget("setmaxnreg takes a multiple of 8 from 24 to 256")

    def check(r, path):
        team, cta = path.team, path.team.cta
        growth = target - (team.register_limit or _registers_at_entry(team.program.directives))
        if team.size != WARPGROUP or (growth and (growth > 0) != increase):
            raise RegisterBudget(f"a warpgroup of {team.size} threads cannot go this way from {target - growth}")
        if growth <= cta.spare_registers:
            team.register_limit = target
            cta.spare_registers -= growth
            return None

        def until():
            return growth <= cta.spare_registers

        until.error = RegisterBudget(f"setmaxnreg waits for {growth} registers a thread that no warpgroup gives up")
        return until

    return WHOLE_WARPGROUP, Gate(check)
