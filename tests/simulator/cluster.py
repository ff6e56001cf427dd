"""Runs the CTAs that exist at one time: a cluster, or a batch of independent CTAs stepped as one."""

from functools import cached_property, partial
from math import prod

import numpy as np

from .barriers import ClusterBarrier
from .clocks import Clocks, known_to_all
from .errors import Deadlock, IllegalOperation, MissingGridWait, PrematureExit, UnsupportedInstruction
from .memory.shared_memory import OFFSET_MASK, RANK_SHIFT, SHARED_START, SharedMemory
from .memory.tensor_memory import TensorMemory
from .threads import WARP, WARPGROUP, Team
from .values import collapsed

_LONGEST_TURN = 400  # blocks
_MOST_BLOCKS = 20_000_000  # a cluster that runs more is taken to be in an endless loop
_EARLY_COMPLETIONS = 0.1  # the chance in each round that a load lands before every thread is waiting


class Cta:
    """One CTA, or for a batch all of them: `indices` lists their places in the grid."""

    def __init__(self, cluster, rank, indices):
        launch = cluster.launch
        threads = launch.geometry.threads
        self.cluster, self.rank, self.indices, self.copies = cluster, rank, indices, len(indices)
        self.first_warp = rank * threads // WARP
        self.shared = SharedMemory(
            rank,
            launch.shared_bytes,
            self.copies,
            launch.program.narrowest_shared_store,
            cluster.clocks,
            launch.record.traffic,
        )
        self.mbarriers, self.named_barriers = {}, {}
        self.last_barrier_uses = {}  # by number: the last use of a named barrier that ended
        self.spare_registers = 0
        self.obligations = {}  # agent -> the time that some warp must know of before the CTA exits
        self.exited = False
        size = WARPGROUP if launch.cooperative else threads * self.copies
        self.teams = []
        for first in range(0, threads * self.copies, size):
            lanes = np.arange(first, min(first + size, threads * self.copies), dtype=np.uint32)
            self.teams.append(Team(self, first // WARP, len(lanes), partial(self._special_register, lanes)))

    @cached_property
    def tensor_memory(self):
        return TensorMemory(self)

    def living_warps(self):
        return sum(team.alive.warp_count for team in self.teams if team.alive)

    def mbarrier(self, team, lanes, offset):
        """One of this CTA's mbarriers, for lanes that may be a peer's."""
        if self.exited:
            raise PrematureExit(f"CTA {self.indices[0]} has exited, and its peer still signals it")
        if offset not in self.mbarriers:
            raise IllegalOperation(f"CTA {self.indices[0]} has no mbarrier at shared byte {offset - SHARED_START}")
        barrier = self.mbarriers[offset]
        barrier.check_initialised(team, lanes)
        return barrier

    def resolve(self, address, may_be_remote):
        """The CTA that a shared address names, and the offset in its memory."""
        if may_be_remote:
            return self.cluster.cta(address >> RANK_SHIFT), address & OFFSET_MASK
        return self, self.shared.offset(address)

    def note_visit(self, team, lanes):
        """Lanes of a peer are about to touch this CTA, which must not exit until it knows that they have."""
        if self.exited:
            raise PrematureExit(f"CTA {self.indices[0]} has exited, and its peer still uses its shared memory")
        now = self.cluster.clocks.tick(team, lanes)
        self.obligations.update(dict.fromkeys(team.agents[lanes.rows].tolist(), now))

    def threads_exited(self, team, lanes):
        if team.wgmma_open or team.wgmma_groups:
            raise PrematureExit(f"{team.describe(lanes)} exit with wgmma still running")
        for barrier in list(self.named_barriers.values()):
            barrier.open_if_complete()
        self.cluster.barrier.open_if_complete()
        self.exited = not any(team.alive for team in self.teams)
        if self.exited and team.program.allocates_tensor_memory:
            self.tensor_memory.check_freed()
        if self.exited and self.obligations:
            known = np.concatenate([team.clock for team in self.teams]).max(axis=0)
            for agent, time in self.obligations.items():
                if known[agent] < time:
                    name = self.cluster.clocks.names[agent]
                    raise PrematureExit(f"CTA {self.indices[0]} exits while {name} may still use its shared memory")

    def _special_register(self, lanes, name):
        launch, geometry = self.cluster.launch, self.cluster.launch.geometry
        stem, _, letter = name[1:].partition(".")
        axis = "xyz".index(letter or "x")
        within = coordinate(self.rank, launch.cluster_shape, axis)
        if stem in ("ctaid", "clusterid"):
            number = collapsed(np.array(self.indices, np.uint32)[lanes // geometry.threads]) // geometry.cluster
            place = coordinate(number, launch.cluster_counts, axis)
            return place * launch.cluster_shape[axis] + within if stem == "ctaid" else place
        if axis and stem in ("tid", "ntid"):
            return int(stem == "ntid")
        if stem in ("tid", "warpid", "laneid"):
            thread = lanes % geometry.threads
            return thread if stem == "tid" else thread // WARP if stem == "warpid" else thread % WARP
        uniform = {
            "ntid": geometry.threads,
            "nctaid": launch.grid_shape[axis],
            "nclusterid": launch.cluster_counts[axis],
            "cluster_ctaid": within,
            "cluster_ctarank": self.rank,
            "cluster_nctaid": launch.cluster_shape[axis],
            "cluster_nctarank": geometry.cluster,
            "dynamic_smem_size": geometry.shared_bytes,
        }
        if stem not in uniform:
            raise UnsupportedInstruction(f"unknown special register {name}")
        return uniform[stem]


def coordinate(number, shape, axis):
    return number // prod(shape[:axis]) % shape[axis]


class Cluster:
    def __init__(self, launch, indices):
        self.launch = launch
        groups = [[index] for index in indices] if launch.cooperative else [indices]
        self.clocks = Clocks(len(groups) * launch.geometry.threads // WARP, len(groups[0]), launch.cooperative)
        self.loads = []  # functions that land the TMA loads under way
        self.ctas = [Cta(self, rank, group) for rank, group in enumerate(groups)]
        self.teams = [team for cta in self.ctas for team in cta.teams]
        self.barrier = ClusterBarrier(self)

    def cta(self, rank):
        if rank >= len(self.ctas):
            raise IllegalOperation(f"the cluster has no CTA of rank {rank}")
        return self.ctas[rank]

    def check_global_access(self, team, lanes):
        if self.launch.geometry.dependent and not known_to_all(team, lanes)[self.clocks.previous_grid]:
            raise MissingGridWait("a dependent launch touches global memory before griddepcontrol.wait")

    def run(self):
        """Gives the teams turns of random length in random order. Loads land late, in random order too."""
        random, teams, loads, total = self.launch.random, self.teams, self.loads, 0
        while teams := [team for team in teams if team.paths]:
            random.shuffle(teams)
            progress = sum([team.run(1 + int(random.random() * _LONGEST_TURN)) for team in teams])
            total += progress
            if loads and (not progress or random.random() < _EARLY_COMPLETIONS):
                loads.pop(int(random.random() * len(loads)))()
            elif not progress:
                raise self._deadlock("every thread is waiting")
            if total > _MOST_BLOCKS:
                raise self._deadlock(f"still running after {_MOST_BLOCKS} basic blocks")
        for team in self.teams:
            for queue in team.store_queues.values():
                queue.write_all()

    def _deadlock(self, reason):
        program, lines, waits = self.launch.program, [], []
        for team in self.teams:
            for rank, path in team.paths.items():
                waits.append(program.blocks[rank].gate_instruction)
                if hasattr(path.until, "error"):
                    return path.until.error.locate(f"{program.symbol}, {team.describe(path.lanes)}", waits[-1])
                lines.append(f"{team.describe(path.lanes)}, {waits[-1] or 'running'}")
                lines += [f"  for {barrier}" for barrier in getattr(path.until, "barriers", ())]
        lines += [str(barrier) for cta in self.ctas for barrier in cta.named_barriers.values()]
        error = Deadlock("\n  ".join([f"{program.symbol}: {reason}", *lines]))
        error.line = next((ins.line for ins in waits if ins), None)
        return error
