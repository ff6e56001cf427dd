"""A CTA's tensor memory: what is allocated, and the accesses that a later one may race with."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ..clocks import NEVER, known_to_all
from ..errors import IllegalOperation, MissingThreadSyncFence, OutOfBounds, TensorMemoryLeak, TensorMemoryRace

LANES, COLUMNS = 128, 512
LANE_SHIFT = 16  # an address is its lane from this bit up, and its column below
_ALLOCATIONS = (32, 64, 128, 256, 512)
_STARVED = "a dependent grid that griddepcontrol.launch_dependents lets in may take the columns first, and never end"


@dataclass(slots=True)
class Access:
    """Another agent may touch its cells once it knows of `agent`'s times `ended` and `fenced`: see clocks.py.

    A warp's load or store ends at its tcgen05.wait, and is fenced by tcgen05.fence::before_thread_sync. An MMA has both
    from the commit that follows it.
    """

    name: str
    lanes: int  # a bit set
    start: int  # this and the next are columns
    stop: int
    agent: int
    ended: int = NEVER
    fenced: int = NEVER

    @property
    def key(self):
        return self.name, self.lanes, self.start, self.stop, self.agent

    def __str__(self):
        return f"{self.name} of columns {self.start} to {self.stop - 1}"


class TensorMemory:
    def __init__(self, cta):
        self._cta, self._clocks = cta, cta.cluster.clocks
        self.cells = np.empty((LANES, COLUMNS), np.uint32)
        self.issuers = {}  # by (team, lane): the threads that issue MMAs
        self._allocated = {}  # first column -> count
        self._allocated_at = self._clocks.blank()
        self._largest_request, self._relinquished, self._dependents_launched = COLUMNS, False, False
        self._reads, self._writes = {}, {}  # by key
        self._unwaited, self._unfenced = defaultdict(list), defaultdict(list)  # by (name, warp), and by warp
        self._known_at_fence = defaultdict(self._clocks.blank)  # by warp

    # Allocation

    def free_places(self, count):
        if count not in _ALLOCATIONS:
            raise IllegalOperation(f"tensor memory comes in {_ALLOCATIONS} columns, not {count}")
        if count > self._largest_request:
            raise IllegalOperation(f"an allocation of {count} columns follows one of {self._largest_request}")
        if self._relinquished:
            raise IllegalOperation("an allocation follows tcgen05.relinquish_alloc_permit")
        if self._dependents_launched:
            raise IllegalOperation(_STARVED)
        taken = {start - start % count + part for start, size in self._allocated.items() for part in range(size)}
        return [start for start in range(0, COLUMNS, count) if start not in taken]

    def allocate(self, team, warp, count):
        """Any free place, since another CTA on the SM may hold column 0."""
        start = team.launch.random.choice(self.free_places(count))
        self._allocated[start] = self._largest_request = count
        self._allocated_at[team.agents[warp.rows]] = self._clocks.tick(team, warp)
        self.cells[:, start : start + count] = 0xFFFF_FFFF  # NaN
        return start

    def relinquish(self, team, lanes):
        self._relinquished = True
        if np.count_nonzero(self._allocated_at > known_to_all(team, lanes)):
            raise IllegalOperation("no barrier puts the CTA's allocation before tcgen05.relinquish_alloc_permit")

    def launch_dependents(self, team, lanes):
        self._dependents_launched = True
        if np.count_nonzero(self._allocated_at > known_to_all(team, lanes)):
            raise IllegalOperation(_STARVED)

    def free(self, team, warp, start, count):
        if self._allocated.get(start) != count:
            raise IllegalOperation(f"no allocation has {count} columns at the address {start:#x}")
        access = Access("tcgen05.dealloc", (1 << LANES) - 1, start, start + count, team.agents.item(warp))
        known = team.clock[warp]
        for accesses in (self._writes, self._reads):
            self._supersede(accesses, access, known, known)  # it is synchronous, and so needs no fence ahead of it
        del self._allocated[start]

    def check_freed(self):
        if self._allocated:
            columns = sum(self._allocated.values())
            raise TensorMemoryLeak(f"CTA {self._cta.indices[0]} exits with {columns} columns of tensor memory")

    # Accesses. `warp` counts within the team.

    def read(self, team, warp, access):
        known, known_at_fence = self._begin(team, warp, access)
        for earlier in _overlapping(self._writes, access):
            self._check_order(earlier, access, known, known_at_fence)
        self._reads[access.key] = access

    def write(self, team, warp, access, pipelined=False):
        """If `pipelined`, it stays in order with the same agent's like accesses of the same cells."""
        known, known_at_fence = self._begin(team, warp, access)
        if pipelined:
            self._writes.pop(access.key, None)
        for accesses in (self._writes, self._reads):
            self._supersede(accesses, access, known, known_at_fence)
        self._writes[access.key] = access

    def leave_open(self, access):
        """A warp's load or store, which its wait and its fence will close."""
        self._unwaited[access.name, access.agent].append(access)
        self._unfenced[access.agent].append(access)

    def wait(self, team, lanes, name):
        now = self._clocks.tick(team, lanes)
        for agent in team.agents[lanes.rows].tolist():
            for access in self._unwaited.pop((name, agent), ()):
                access.ended = now

    def fence_before_sync(self, team, lanes):
        now = self._clocks.tick(team, lanes)
        for agent in team.agents[lanes.rows].tolist():
            for access in self._unfenced.pop(agent, ()):
                access.fenced = now

    def fence_after_sync(self, team, lanes):
        for warp in lanes.warps.tolist():
            self._known_at_fence[team.agents.item(warp)] = team.clock[warp].copy()

    def _begin(self, team, warp, access):
        if not any(start <= access.start and access.stop <= start + size for start, size in self._allocated.items()):
            held = ", ".join(f"{start} to {start + size - 1}" for start, size in self._allocated.items())
            raise OutOfBounds(f"{access} is not within an allocation of tensor memory; the CTA holds {held or 'none'}")
        return team.clock[warp], self._known_at_fence[team.agents.item(warp)]

    def _supersede(self, accesses, write, known, known_at_fence):
        """What a write covers can be forgotten: whatever follows the write follows that too."""
        for earlier in _overlapping(accesses, write):
            self._check_order(earlier, write, known, known_at_fence)
            if write.start <= earlier.start and earlier.stop <= write.stop and not earlier.lanes & ~write.lanes:
                del accesses[earlier.key]

    def _check_order(self, earlier, access, known, known_at_fence):
        agent = earlier.agent
        if known[agent] < earlier.ended:
            error, lack = TensorMemoryRace, "no wait or barrier puts its end first"
        elif agent == access.agent < self._clocks.warps:
            return
        elif known[agent] < earlier.fenced:
            error, lack = (
                MissingThreadSyncFence,
                "that warp runs no tcgen05.fence::before_thread_sync before it signals",
            )
        elif known_at_fence[agent] < max(earlier.ended, earlier.fenced):
            error, lack = MissingThreadSyncFence, "no tcgen05.fence::after_thread_sync follows the wait for it"
        else:
            return
        raise error(f"{access} meets {earlier} by {self._clocks.names[agent]}, and {lack}")


def _overlapping(accesses, access):
    start, stop, lanes = access.start, access.stop, access.lanes
    return [other for other in accesses.values() if other.start < stop and start < other.stop and other.lanes & lanes]
