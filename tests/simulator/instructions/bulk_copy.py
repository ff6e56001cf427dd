"""TMA: cp.async.bulk, with or without a tensor map."""

from functools import partial

import numpy as np

from ..clocks import NEVER
from ..decoding import instruction
from ..errors import IllegalOperation, Misaligned, SimulationError
from ..memory.shared_memory import CHUNK
from ..tensor_copy import bind
from ..threads import WARP
from ..values import as_signed, in_lane
from .memory import WINDOW_SHIFT, WINDOWS
from .synchronisation import shared_address

_MODIFIERS = (
    "[1-5]d shared::cta shared::cluster global tile im2col im2col_no_offs mbarrier::complete_tx::bytes bulk_group "
    "multicast::cluster L2::cache_hint cta_group::1"
)


class LinearCopy:
    """A run of global memory, with the interface of a TensorCopy."""

    def __init__(self, memory, address, size):
        if (address | size) % CHUNK:
            raise Misaligned(f"a bulk copy of {size} bytes at {address:#x} is not in whole 16-byte chunks")
        self.memory, self.bytes = memory, size
        self._addresses = np.arange(address, address + size, CHUNK, dtype=np.uint64)

    def check(self, shared_address, coordinates):
        if shared_address % CHUNK:
            raise Misaligned(f"the shared address {shared_address:#x} is not a multiple of {CHUNK}")

    def check_store(self, coordinates):
        pass

    def load(self, coordinates, offsets):
        return self.memory.load(self._addresses, CHUNK)

    def store(self, coordinates, chunks):
        self.memory.store(self._addresses, chunks)


def _global_operand(ins, operand):
    """A function from (r, launch, lane) to the copy and its coordinates."""
    address = ins.address(operand)
    if not ins.has("tensor"):
        size = ins.source(2, "u32")
        return lambda r, launch, lane: (
            LinearCopy(launch.memory, in_lane(address(r), lane), in_lane(r[size], lane)),
            (),
        )
    coordinates, im2col = ins.sources(ins.elements(operand)[1], "s32"), bool(ins.has("im2col", "im2col_no_offs"))

    def resolve(r, launch, lane):
        place = in_lane(address(r), lane)
        if place not in launch.tensor_maps:
            window, offset = divmod(place, 1 << WINDOW_SHIFT)
            if window != WINDOWS["param"] or offset % 64:
                raise IllegalOperation("a tensor map must be a 64-byte aligned kernel parameter, by generic address")
            launch.tensor_maps[place] = bind(launch.parameters[offset : offset + 128], launch.memory)
        copy = launch.tensor_maps[place]
        if copy.im2col != im2col:
            raise IllegalOperation("the instruction and the tensor map disagree on im2col mode")
        return copy, tuple([as_signed(in_lane(r[slot], lane)) for slot in coordinates])

    return resolve


def _later(ins, team, lanes, work):
    """Errors in deferred work still name the instruction that began it."""
    try:
        return work()
    except SimulationError as error:
        raise error.locate(f"{team.program.symbol}, {team.describe(lanes)}", ins) from None


@instruction("cp.async.bulk", "cp.async.bulk.tensor", modifiers=_MODIFIERS)
def _bulk_copy(ins):
    ins.cooperative = True
    return _store(ins) if ins.has("bulk_group") else _load(ins)


def _load(ins):
    rest = iter(range(2 if ins.has("tensor") else 3, len(ins.operands)))
    target, source, signal = shared_address(ins, 0), _global_operand(ins, 1), shared_address(ins, next(rest))
    offsets = ins.sources(next(rest), "u16") if ins.has("im2col") else []
    mask = ins.source(next(rest), "u16") if ins.has("multicast::cluster") else None
    may_be_remote = ins.has("shared::cluster")

    def land(copy, coordinates, filter_offsets, start, barriers):
        chunks = copy.load(coordinates, filter_offsets)
        for barrier in barriers:
            barrier.cta.shared.end_asynchronous_write(start, chunks, barrier.phase + 1)
            barrier.loads_under_way -= 1
            barrier.cta.obligations[barrier.agent] = NEVER if barrier.loads_under_way else barrier.phase + 1
            barrier.add_bytes(-copy.bytes)

    def step(r, path):
        team, lanes = path.team, path.lanes
        team.cluster.check_global_access(team, lanes)
        for lane in lanes.listed:
            copy, coordinates = source(r, team.launch, lane)
            cta, start = team.cta.resolve(in_lane(target(r), lane), may_be_remote)
            signalled, place = team.cta.resolve(in_lane(signal(r), lane), may_be_remote)
            copy.check(start, coordinates)
            ranks = [cta.rank] if mask is None else multicast_ranks(in_lane(r[mask], lane))
            if signalled is not cta:
                raise IllegalOperation(f"a load's target has rank {cta.rank}, and its mbarrier rank {signalled.rank}")
            barriers = [team.cluster.cta(rank).mbarrier(team, lanes, place) for rank in ranks]
            team.launch.record.traffic.box_bytes += copy.bytes
            for barrier in barriers:
                shared = barrier.cta.shared
                shared.begin_asynchronous_write(start, start + copy.bytes, team.clock[lane // WARP], barrier.agent)
                barrier.loads_under_way += 1
                barrier.cta.obligations[barrier.agent] = NEVER
            filter_offsets = tuple([in_lane(r[slot], lane) for slot in offsets])
            work = partial(land, copy, coordinates, filter_offsets, start, barriers)
            team.cluster.loads.append(partial(_later, ins, team, lanes, work))

    return step


def multicast_ranks(mask):
    if not mask:
        raise IllegalOperation("a multicast to no CTA")
    return [rank for rank in range(mask.bit_length()) if mask >> rank & 1]


class StoreQueue:
    """The bulk stores of a warp's `lanes`. Each reads shared memory, and then writes global, as late as it may."""

    def __init__(self, team, lanes):
        self.agent = team.cluster.clocks.agent(self, f"a TMA store ({team.describe(lanes)})")
        self.clock = team.clock[lanes.warps[0]]
        self.commits = 0
        self.unread, self.unwritten = [], []  # of (group, ...)
        self._shared, self._random = team.cta.shared, team.launch.random

    def read_through(self, group):
        while self.unread and self.unread[0][0] <= group:
            number, chunks, write = self.unread.pop(0)
            self.unwritten.append((number, partial(write, self._shared.chunks[chunks].copy())))

    def write_through(self, group):
        due = [write for number, write in self.unwritten if number <= group]
        del self.unwritten[: len(due)]
        self._random.shuffle(due)
        for write in due:
            write()

    def write_all(self):
        self.write_through(NEVER)


def _store(ins):
    target, source = _global_operand(ins, 0), shared_address(ins, 1)
    operands = list(ins.reads)

    def step(r, path):
        team = path.team
        team.cluster.check_global_access(team, path.lanes)
        for warp in path.lanes.by_warp:
            if warp not in team.store_queues:
                team.store_queues[warp] = StoreQueue(team, warp)
            # The DSL has every lane of a warp issue the same store. One copy has the effect of them all.
            for lanes, *_ in warp.grouped(*[r[slot] for slot in operands]):
                issue(r, team, lanes, team.store_queues[warp])

    def issue(r, team, lanes, queue):
        lane = lanes.listed[0]
        (copy, coordinates), start = target(r, team.launch, lane), team.cta.shared.offset(in_lane(source(r), lane))
        copy.check(start, coordinates)
        copy.check_store(coordinates)
        stop, group = start + copy.bytes, queue.commits + 1
        chunks = slice(start // CHUNK, stop // CHUNK)
        team.cta.shared.begin_asynchronous_read(chunks, start, stop, queue.clock, queue.agent, group)
        team.cta.obligations[queue.agent] = group
        team.launch.record.traffic.box_bytes += copy.bytes
        queue.unread.append((group, chunks, partial(write, team, lanes, copy, coordinates)))

    def write(team, lanes, copy, coordinates, chunks):
        _later(ins, team, lanes, partial(copy.store, coordinates, chunks))

    return step


def _queues(path):
    return [queue for lanes, queue in path.team.store_queues.items() if not lanes.bits & ~path.lanes.bits]


@instruction("cp.async.bulk.commit_group")
def _commit(ins):
    def step(r, path):
        for queue in _queues(path):
            queue.commits += 1

    return step


@instruction("cp.async.bulk.wait_group", modifiers="read")
def _wait(ins):
    newest, only_reads = int(ins.operands[0], 0), ins.has("read")

    def step(r, path):
        for queue in _queues(path):
            group = queue.commits - newest
            queue.read_through(group)
            queue.clock[queue.agent] = max(queue.clock[queue.agent], group)
            if not only_reads:
                queue.write_through(group)

    return step


@instruction("cp.async.bulk.prefetch", "cp.async.bulk.prefetch.tensor", modifiers=f"L2 {_MODIFIERS}")
def _prefetch(ins):
    return lambda r, path: None
