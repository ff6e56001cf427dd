"""One launch: its parameters, its memory, and the record that it leaves."""

import ctypes
from collections import Counter, deque
from dataclasses import dataclass, field
from math import prod

import numpy as np

from cute_kernels.runtime.driver import Geometry

from .cluster import Cluster, coordinate
from .errors import InvalidLaunch
from .memory.global_memory import GlobalMemory, Span
from .threads import WARP
from .traffic import Traffic

_BATCH_THREADS = 8192  # enough to hide the cost of a numpy call, few enough to stay in cache


@dataclass(frozen=True, kw_only=True)
class ShapedGeometry(Geometry):
    """For other people's kernels, whose grids and clusters have three axes. CTAs are numbered cluster by cluster."""

    grid_shape: tuple[int, int, int]
    cluster_shape: tuple[int, int, int]


@dataclass
class LaunchRecord:
    """Counts cover the CTAs that ran."""

    symbol: str
    geometry: Geometry
    traffic: Traffic = field(default=None, compare=False)
    macs: int = 0  # multiply-adds issued to the tensor cores
    bank_conflicts: Counter = field(default_factory=Counter)  # extra wavefronts, by "ld.shared", "stmatrix", ...
    phases: Counter = field(default_factory=Counter)  # for each mbarrier of the first CTA, how many it completed
    instructions: Counter = field(default_factory=Counter)  # issues by a warp, by whole opcode

    def count(self, prefix):
        """How often a warp issued an opcode that starts with these dotted parts, such as "cp.async.bulk"."""
        return sum(count for opcode, count in self.instructions.items() if f"{opcode}.".startswith(f"{prefix}."))


class Launch:
    def __init__(self, program, geometry, parameters, tensors, random, lists_accesses=False):
        self.grid_shape = getattr(geometry, "grid_shape", (geometry.grid, 1, 1))
        self.cluster_shape = getattr(geometry, "cluster_shape", (geometry.cluster, 1, 1))
        _check_geometry(program, geometry, self.grid_shape, self.cluster_shape)
        self.cluster_counts = [ctas // size for ctas, size in zip(self.grid_shape, self.cluster_shape)]
        self.program, self.geometry, self.random = program, geometry, random
        self.cooperative = program.cooperative or geometry.cluster > 1
        self.shared_bytes = program.static_shared_bytes + geometry.shared_bytes
        self.parameters = _read_parameters(program, parameters)
        spans = [Span(t.data_ptr(), t.element_size(), t.shape, t.stride()) for t in tensors if t.numel()]
        self.memory = GlobalMemory(spans + [Span(table.ctypes.data, table.nbytes) for table in program.tables])
        self.tensor_maps = {}  # by address
        self.record = LaunchRecord(program.symbol, geometry, Traffic(lists_accesses))
        self.visits = [0] * len(program.blocks)  # by warps
        self._unstarted = deque()

    def run(self, blocks):
        """Runs the CTAs `blocks` and the rest of their clusters, one cluster or batch after another."""
        size = self.geometry.cluster
        if self.cooperative:
            groups = [range(first, first + size) for first in sorted({block - block % size for block in blocks})]
        else:
            size = _BATCH_THREADS // self.geometry.threads
            groups = [blocks[first : first + size] for first in range(0, len(blocks), size)]
        self.random.shuffle(groups)
        self._unstarted.extend(groups)
        with np.errstate(all="ignore"):
            while self._unstarted:
                Cluster(self, self._unstarted.popleft()).run()
        for block, visits in zip(self.program.blocks, self.visits):
            if visits:
                self.record.instructions.update({opcode: count * visits for opcode, count in block.opcodes.items()})
        return self.record

    def cancel_a_cluster(self):
        """The (x, y, z) of the first CTA of a cluster that now will not start, or None if all have."""
        if not self._unstarted:
            return None
        number = self._unstarted.popleft()[0] // self.geometry.cluster
        return [coordinate(number, self.cluster_counts, axis) * size for axis, size in enumerate(self.cluster_shape)]


def _check_geometry(program, geometry, grid, cluster):
    required = {name: prod(values) for name, values in program.directives.items()}
    required_cluster = (*program.directives.get("reqnctapercluster", cluster), 1, 1)[:3]
    rules = {
        "the grid must have 1 to 2^31 - 1 CTAs along x": 0 < grid[0] < 2**31,
        "the grid must have 1 to 65535 CTAs along y and z": all(0 < ctas < 2**16 for ctas in grid[1:]),
        "a CTA must have 1 to 32 whole warps": 0 < geometry.threads <= 1024 and geometry.threads % WARP == 0,
        "a cluster must have 1 to 8 CTAs": 0 < geometry.cluster <= 8,
        "the grid must be whole clusters": all(ctas % max(size, 1) == 0 for ctas, size in zip(grid, cluster)),
        "the threads must match .reqntid": geometry.threads == required.get("reqntid", geometry.threads),
        "the threads must not pass .maxntid": geometry.threads <= required.get("maxntid", 1024),
        "the cluster must match .reqnctapercluster": cluster == required_cluster,
    }
    for rule, holds in rules.items():
        if not holds:
            raise InvalidLaunch(f"{program.symbol}: {rule}: {geometry}")


def _read_parameters(program, pointers):
    space = bytearray(sum(program.parameters[-1]) if program.parameters else 0)
    for index, (offset, size) in enumerate(program.parameters):
        pointer = ctypes.c_void_p.from_address(pointers + index * ctypes.sizeof(ctypes.c_void_p)).value
        if not pointer:
            raise InvalidLaunch(f"{program.symbol}: the pointer to parameter {index} is null")
        space[offset : offset + size] = ctypes.string_at(pointer, size)
    return bytes(space)
