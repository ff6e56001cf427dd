"""Vector clocks: what each warp of a cluster knows to have happened.

An agent is anything that acts in its own order: a warp, a warp's proxy fences, a warpgroup's wgmma groups, a thread's
bulk stores, the phases of an mbarrier. A clock holds, for each agent, the latest of its times that is known. Barriers
pass clocks on. Two accesses race unless the clock of the second covers the first, whichever order they ran in here.
"""

import numpy as np

NEVER = np.iinfo(np.int32).max  # the time of work that is still under way
_ASYNCHRONOUS_AGENTS = 128


class Clocks:
    """Columns: the warps, the same warps as of their last proxy fence, the previous grid, asynchronous agents."""

    def __init__(self, warps, copies, cooperative):
        self.warps = warps
        self.previous_grid = 2 * warps
        self.names = [f"warp {warp}" for warp in range(warps)] * 2 + ["the previous grid"]
        self.width = len(self.names) + (_ASYNCHRONOUS_AGENTS if cooperative else 0)
        self.of_warps = np.zeros((warps * copies, self.width), np.int32)
        self._now = 0
        self._agents = {}

    def blank(self):
        return np.zeros(self.width, np.int32)

    def agent(self, key, name):
        if key not in self._agents:
            assert len(self.names) < self.width, "raise _ASYNCHRONOUS_AGENTS"
            self._agents[key] = len(self.names)
            self.names.append(name)
        return self._agents[key]

    def tick(self, team, lanes):
        """A new time, for something that these lanes' warps do now."""
        self._now += 1
        team.clock[lanes.warps, team.agents[lanes.rows]] = self._now
        return self._now


def known_to_all(team, lanes):
    clocks = team.clock[lanes.rows]
    return clocks[0] if lanes.warp_count == 1 else np.minimum.reduce(clocks)


def release(team, lanes, clock):
    """Adds what these lanes know to `clock`."""
    clocks = team.clock[lanes.rows]
    np.maximum(clock, clocks[0] if lanes.warp_count == 1 else np.maximum.reduce(clocks), out=clock)


def acquire(team, lanes, clock):
    team.clock[lanes.rows] = np.maximum(team.clock[lanes.rows], clock)
