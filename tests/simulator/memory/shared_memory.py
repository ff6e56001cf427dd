"""A CTA's shared memory, with a record of who last touched each part of it."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..clocks import NEVER, known_to_all
from ..errors import IllegalOperation, Misaligned, MissingProxyFence, OutOfBounds, OverwrittenInUse, ReadBeforeWait
from ..threads import WARP
from ..values import UNIT

SHARED_START = 1024  # the system keeps the first KiB
RANK_SHIFT = 24  # every shared address holds its CTA's rank in the cluster from this bit up
OFFSET_MASK = (1 << RANK_SHIFT) - 1
MBARRIER_BYTES = 8
CHUNK = 16  # the bytes that TMA and the tensor cores move as one
_BANK_ROW = 128


def swizzled(address, span, atom):
    return address ^ (address // _BANK_ROW & span // atom - 1) * atom if span else address


class Footprint(NamedTuple):
    start: int
    stop: int
    units: np.ndarray  # offset // size, for each lane
    bank_conflicts: int


@lru_cache(2048)
def _footprint(address_bytes, size, lanes):
    addresses = np.frombuffer(address_bytes, np.uint32).astype(np.intp)
    if (crooked := addresses[addresses % size != 0]).size:
        raise Misaligned(f"shared address {crooked[0]:#x} is not a multiple of {size}")
    conflicts = _bank_conflicts(addresses, size, lanes)
    return Footprint(int(addresses.min()), int(addresses.max()) + size, (addresses & OFFSET_MASK) // size, conflicts)


def _bank_conflicts(addresses, size, lanes):
    """Extra wavefronts. One serves up to 128 bytes: a warp, or for wider accesses a half or a quarter of one."""
    word = max(size, 4)
    banks = min(_BANK_ROW // word, WARP)
    requests = np.unique((lanes.index // banks << 32) + addresses // word)
    per_bank = np.bincount((requests >> 32) * banks + requests % banks, minlength=len(lanes.mask))
    return int(np.maximum(per_bank.reshape(-1, banks).max(axis=1) - 1, 0).sum())


def _covering(extent, start, stop):
    return range(min(start, extent.start), max(stop, extent.stop)) if extent else range(start, stop)


class SharedMemory:
    """For a batch, `copies` memories lie end to end.

    Ordinary accesses are recorded by granule, the width of the program's narrowest store, and those of TMA and wgmma
    by chunk. Each record is an agent and a time: see clocks.py. Addresses hold the rank; `start` and `stop` do not.
    """

    def __init__(self, rank, size, copies, granule, clocks, traffic):
        self.rank, self.base, self.stop = rank, rank << RANK_SHIFT, SHARED_START + size
        self.pitch = -(-self.stop // _BANK_ROW) * _BANK_ROW
        self.bytes = np.full(self.pitch * copies, 0xFF, np.uint8)  # NaN in every float format
        self.chunks = self.bytes.view(UNIT[CHUNK])
        self.granule, self.clocks, self._traffic = granule, clocks, traffic
        self._ordinary = range(0)  # covers every ordinary access so far
        self._writer = self._written_at = self._read_at = None
        self._last_write, self._last_read = np.zeros((2, clocks.warps), np.int32)  # anywhere, by each warp
        self.copies_under_way = 0  # cp.async instructions between `reserve` and `fill`
        self._loader = self._loaded_at = None
        self._asynchronously_read_at = {}  # by agent
        self._in_mbarrier = np.zeros(self.pitch, bool)
        self._mbarriers = range(0)  # covers every mbarrier so far

    def offset(self, address):
        """For an instruction that reaches only this CTA's memory."""
        if address >> RANK_SHIFT != self.rank:
            raise IllegalOperation(
                f"shared address {address:#x} has rank {address >> RANK_SHIFT} from bit {RANK_SHIFT}, "
                f"and this instruction reaches only the CTA of rank {self.rank}"
            )
        return address & OFFSET_MASK

    def check_range(self, start, stop):
        if start < SHARED_START or stop > self.stop:
            raise OutOfBounds(
                f"shared bytes {start - SHARED_START} to {stop - SHARED_START} are not within the CTA's "
                f"{self.stop - SHARED_START}"
            )

    # An mbarrier owns its bytes from mbarrier.init to mbarrier.inval

    def place_mbarrier(self, team, lanes, start):
        stop = start + MBARRIER_BYTES
        self.check_range(start, stop)
        if start % MBARRIER_BYTES:
            raise Misaligned(f"an mbarrier at {start:#x} is not on a multiple of {MBARRIER_BYTES}")
        if self._ordinary or self._asynchronously_read_at or self._loader is not None:  # mostly nothing came before
            units, known = np.full(lanes.count, start // MBARRIER_BYTES), known_to_all(team, lanes)
            self._check_writes(team, lanes, units, MBARRIER_BYTES, known, OverwrittenInUse)
            self._check_reads(team, lanes, units, MBARRIER_BYTES, known)
        self._in_mbarrier[start:stop] = True
        self._mbarriers = _covering(self._mbarriers, start, stop)

    def remove_mbarrier(self, team, lanes, address):
        """Counts as a store, so that the next use of the bytes must be ordered after it."""
        start = self.offset(address)
        self._in_mbarrier[start : start + MBARRIER_BYTES] = False
        poison = np.full(lanes.count, -1).view(UNIT[MBARRIER_BYTES])
        self.store(team, lanes, np.full(lanes.count, address, np.uint32), poison, "mbarrier.inval")

    def _check_mbarriers(self, units, size, start, stop):
        if start < self._mbarriers.stop and self._mbarriers.start < stop:
            touched = self._in_mbarrier.view(UNIT[size])[units].view(bool)
            if touched.any():
                byte = np.arange(self.pitch).reshape(-1, size)[units].ravel()[touched.argmax()] - SHARED_START
                raise IllegalOperation(f"shared byte {byte} is used for data, and belongs to a live mbarrier")

    # Ordinary accesses

    def load(self, team, lanes, addresses, size, opcode):
        units = self._locate(team, lanes, addresses, size, opcode)
        known, now = known_to_all(team, lanes), self.clocks.tick(team, lanes)
        self._check_writes(team, lanes, units, size, known, ReadBeforeWait)
        rows, width = self._granules(units, size)
        readers = team.agents.take(lanes.warp_of_lane)
        self._read_at.reshape(-1, width)[readers * (self._read_at.shape[1] // width) + rows] = now
        self._last_read[team.agents[lanes.rows]] = now
        return self.bytes.view(UNIT[size]).take(units)

    def store(self, team, lanes, addresses, data, opcode):
        units = self.reserve(team, lanes, addresses, data.itemsize, opcode)
        self.fill(team, lanes, units, data)

    def reserve(self, team, lanes, addresses, size, opcode):
        """Begins a store. Until `fill` ends it, any access to its bytes is a race."""
        units = self._locate(team, lanes, addresses, size, opcode)
        known = known_to_all(team, lanes)
        self._check_writes(team, lanes, units, size, known, OverwrittenInUse)
        self._check_reads(team, lanes, units, size, known)
        rows, width = self._granules(units, size)
        self._writer.reshape(-1, width)[rows] = team.agents.take(lanes.warp_of_lane)[:, None]
        self._written_at.reshape(-1, width)[rows] = NEVER
        self._last_write[team.agents[lanes.rows]] = NEVER
        return units

    def fill(self, team, lanes, units, data):
        now = self.clocks.tick(team, lanes)
        rows, width = self._granules(units, data.itemsize)
        self._written_at.reshape(-1, width)[rows] = now
        if not self.copies_under_way:
            self._last_write[team.agents[lanes.rows]] = now
        team.unfenced |= lanes.mask
        self.bytes.view(data.dtype)[units] = data

    def _locate(self, team, lanes, addresses, size, opcode):
        start, stop, units, conflicts = _footprint(addresses.tobytes(), size, lanes)
        start, stop = self.offset(start), stop - self.base
        self.check_range(start, stop)
        self._check_mbarriers(units, size, start, stop)
        team.launch.record.bank_conflicts[opcode] += conflicts
        self._traffic.shared_bytes += size * lanes.count
        team.unfenced |= lanes.mask
        if not self._ordinary:
            granules = len(self.bytes) // self.granule
            self._writer, self._written_at = np.zeros(granules, np.uint8), np.zeros(granules, np.int32)
            self._read_at = np.zeros((self.clocks.warps, granules), np.int32)
        self._ordinary = _covering(self._ordinary, start, stop)
        if team.cta_of_lane is None:
            return units
        return units + lanes.pick(team.cta_of_lane, 64) * (self.pitch // size)

    def _granules(self, units, size):
        """With the records cut into rows of `width` granules, the row of each access."""
        if size < self.granule:
            return units // (self.granule // size), 1
        return units, size // self.granule

    def _check_writes(self, team, lanes, units, size, known, error):
        if self._loader is not None:
            chunks = units if size == CHUNK else units // (CHUNK // size)
            loaders, times = self._loader.take(chunks), self._loaded_at.take(chunks)
            if np.count_nonzero(times > known.take(loaders)):
                late = times > team.clock[lanes.warp_of_lane, loaders]
                self._refuse(error, late, loaders, units * size, "is written by {}")
        if np.count_nonzero(self._last_write > known[: self.clocks.warps]):
            rows, width = self._granules(units, size)
            writers = self._writer.reshape(-1, width).take(rows, axis=0)
            times = self._written_at.reshape(-1, width).take(rows, axis=0)
            if np.count_nonzero(times > known.take(writers)):
                late = times > team.clock[lanes.warp_of_lane[:, None], writers]
                self._refuse(error, late, writers, units[:, None] * size, "is written by {}")

    def _check_reads(self, team, lanes, units, size, known):
        for agent, read_at in self._asynchronously_read_at.items():
            times = read_at.take(units if size == CHUNK else units // (CHUNK // size))
            if np.count_nonzero(times > known[agent]):
                late = times > team.clock[lanes.warp_of_lane, agent]
                self._refuse(OverwrittenInUse, late, agent, units * size, "is read by {}")
        rows, width = self._granules(units, size)
        for agent in np.flatnonzero(self._last_read > known[: self.clocks.warps]):
            times = self._read_at[agent].reshape(-1, width).take(rows, axis=0)
            late = times > team.clock[lanes.warp_of_lane, agent][:, None]
            self._refuse(OverwrittenInUse, late, agent, units[:, None] * size, "is read by {}")

    # Accesses through the asynchronous proxy

    def begin_asynchronous_read(self, chunks, start, stop, known, agent, time):
        """`chunks` is a slice or an array within bytes `start` to `stop`. The read ends at `agent`'s `time`."""
        self.check_range(start, stop)
        self._check_mbarriers(chunks, CHUNK, start, stop)
        self._traffic.shared_bytes += stop - start if isinstance(chunks, slice) else chunks.size * CHUNK
        self._check_loads(chunks, known, ReadBeforeWait)
        if start < self._ordinary.stop and self._ordinary.start < stop:
            self._check_fenced_writes(chunks, known, ReadBeforeWait)
        if agent not in self._asynchronously_read_at:
            self._asynchronously_read_at[agent] = np.zeros(len(self.chunks), np.int32)
        self._asynchronously_read_at[agent][chunks] = time

    def begin_asynchronous_write(self, start, stop, known, agent):
        self.check_range(start, stop)
        self._traffic.shared_bytes += stop - start
        chunks = slice(start // CHUNK, stop // CHUNK)
        self._check_mbarriers(chunks, CHUNK, start, stop)
        if self._loader is None:
            self._loader, self._loaded_at = np.zeros(len(self.chunks), np.intp), np.zeros(len(self.chunks), np.int32)
        self._check_loads(chunks, known, OverwrittenInUse)
        for reader, read_at in self._asynchronously_read_at.items():
            if np.count_nonzero(late := read_at[chunks] > known[reader]):
                self._refuse(OverwrittenInUse, late, reader, self._addresses(chunks), "is read by {}")
        if start < self._ordinary.stop and self._ordinary.start < stop:
            self._check_fenced_writes(chunks, known, OverwrittenInUse)
            granules, warps = slice(start // self.granule, stop // self.granule), self.clocks.warps
            times = self._read_at[:, granules].max(axis=1)
            self._check_fenced(times, np.arange(warps), known, OverwrittenInUse, start, "read")
            self._written_at[granules] = self._read_at[:, granules] = 0
        self._loader[chunks], self._loaded_at[chunks] = agent, NEVER

    def end_asynchronous_write(self, start, chunks, time):
        where = slice(start // CHUNK, start // CHUNK + len(chunks))
        self.chunks[where], self._loaded_at[where] = chunks, time

    def _check_loads(self, chunks, known, error):
        if self._loader is not None:
            loaders = self._loader[chunks]
            if np.count_nonzero(late := self._loaded_at[chunks] > known.take(loaders)):
                self._refuse(error, late, loaders, self._addresses(chunks), "is written by {}")

    def _check_fenced_writes(self, chunks, known, error):
        warps = self.clocks.warps
        if np.count_nonzero(self._last_write > known[warps : 2 * warps]):
            width = CHUNK // self.granule
            writers, times = (record.reshape(-1, width)[chunks] for record in (self._writer, self._written_at))
            self._check_fenced(times, writers, known, error, self._addresses(chunks)[..., None], "written")

    def _check_fenced(self, times, warps, known, error, addresses, verb):
        unfenced = times > known[self.clocks.warps :].take(warps)
        if np.count_nonzero(unfenced):
            self._refuse(error, times > known.take(warps), warps, addresses, f"is {verb} by {{}}")
            reason = "which runs no fence.proxy.async before it signals"
            self._refuse(MissingProxyFence, unfenced, warps, addresses, f"is {verb} by {{}}", reason)

    def _addresses(self, chunks):
        return CHUNK * (np.arange(chunks.start, chunks.stop) if isinstance(chunks, slice) else chunks)

    def _refuse(self, error, late, agents, addresses, what, reason="and no wait or barrier puts that first"):
        if np.count_nonzero(late):
            agent, address = (np.broadcast_to(values, late.shape)[late][0] for values in (agents, addresses))
            byte = address % self.pitch - SHARED_START
            raise error(f"shared byte {byte} {what.format(self.clocks.names[agent])}, {reason}")
