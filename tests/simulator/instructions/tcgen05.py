"""tcgen05's allocation, loads, stores, waits and fences. Its products are in tcgen05_mma.py."""

from functools import cache

import numpy as np

from ..decoding import Gate, instruction
from ..errors import IllegalOperation, Misaligned, OutOfBounds
from ..memory.tensor_memory import COLUMNS, LANE_SHIFT, Access
from ..threads import WARP, WHOLE_WARPS
from .synchronisation import shared_address
from .warp import require_whole_warps, stacked

CTA_GROUP = "cta_group::[12]"
_TRANSFER = r"sync aligned 32x32b 16x64b 16x128b 16x256b 16x32bx2 x(1|2|4|8|16|32|64|128)"


def for_one_cta(ins):
    ins.cooperative = True
    if ins.has("cta_group::2"):
        raise ins.unsupported("CTA pairs are not simulated")


def _warps(path):
    require_whole_warps(path.lanes)
    return zip(path.lanes.warps.tolist(), path.lanes.by_warp)


@instruction("tcgen05.alloc", modifiers=f"{CTA_GROUP} sync aligned shared::cta")
def _allocate(ins):
    for_one_cta(ins)
    address, columns, ins.shared_store_bytes = shared_address(ins, 0), ins.source(1, "u32"), 4

    def check(r, path):
        team, lanes, memory = path.team, path.lanes, path.team.cta.tensor_memory
        if lanes.count != WARP:
            raise IllegalOperation(f"one whole warp allocates tensor memory, not {lanes.count} threads")
        count = lanes.uniform(r[columns], "the count of columns")
        if not memory.free_places(count):
            return lambda: memory.free_places(count)
        start = np.array([memory.allocate(team, lanes, count)], np.uint32)
        place = np.array([lanes.uniform(address(r), "the shared address")], np.uint32)
        team.cta.shared.store(team, lanes.only(lanes.listed[0]), place, start, "tcgen05.alloc")
        return None

    return WHOLE_WARPS, Gate(check)


@instruction("tcgen05.relinquish_alloc_permit", modifiers=f"{CTA_GROUP} sync aligned")
def _relinquish(ins):
    for_one_cta(ins)
    return WHOLE_WARPS, lambda r, path: path.team.cta.tensor_memory.relinquish(path.team, path.lanes)


@instruction("tcgen05.dealloc", modifiers=f"{CTA_GROUP} sync aligned")
def _free(ins):
    for_one_cta(ins)
    address, columns = ins.source(0, "u32"), ins.source(1, "u32")

    def step(r, path):
        for warp, lanes in _warps(path):
            start, count = lanes.uniform(r[address], "the address"), lanes.uniform(r[columns], "the count of columns")
            path.team.cta.tensor_memory.free(path.team, warp, start, count)

    return WHOLE_WARPS, step


@cache
def _cells(shape, registers, half_offset):
    """The cell of each (register, thread), counted from the address; and how many lanes and columns they span."""
    value, thread = np.ogrid[:registers, :WARP]
    lane, column = {
        "32x32b": (thread, value),
        "16x32bx2": (thread % 16, value + thread // 16 * half_offset),
        "16x64b": (thread // 4 + 8 * (thread % 2), 2 * value + thread // 2 % 2),
        "16x128b": (thread // 4 + 8 * (value % 2), 4 * (value // 2) + thread % 4),
        "16x256b": (thread // 4 + 8 * (value // 2 % 2), 8 * (value // 4) + 2 * (thread % 4) + value % 2),
    }[shape]
    return lane * COLUMNS + column, int(lane.max()) + 1, int(column.max()) + 1


def _transfer(ins, address_operand, registers):
    """A function that checks and records a load or store, and yields the threads and the cells of each warp."""
    ins.cooperative = True
    shape, address = ins.has("32x32b", "16x32bx2", "16x64b", "16x128b", "16x256b"), ins.address(address_operand)
    half_offset = int(ins.operands[address_operand + 1], 0) if shape == "16x32bx2" else 0
    cells, height, width = _cells(shape, registers, half_offset)
    runs = [(0, registers), (half_offset, width)] if half_offset > registers else [(0, width)]  # of columns

    def parts(r, path, record):
        team, addresses = path.team, address(r)
        for warp, lanes in _warps(path):
            lane, column = divmod(lanes.uniform(addresses, "the address in tensor memory"), 1 << LANE_SHIFT)
            if not WARP * warp <= lane <= WARP * (warp + 1) - height:
                raise OutOfBounds(
                    f"warp {warp} of a warpgroup reaches only lanes {WARP * warp} to {WARP * warp + WARP - 1} "
                    f"of tensor memory, not {lane} to {lane + height - 1}"
                )
            if lane % height:
                raise Misaligned(f"nothing confirms an access of {height} lanes that starts at lane {lane}")
            for start, stop in runs:
                access = Access(
                    ins.name, (1 << height) - 1 << lane, column + start, column + stop, team.agents.item(warp)
                )
                record(team, warp, access)
                team.cta.tensor_memory.leave_open(access)
            yield slice(WARP * warp, WARP * (warp + 1)), cells + (lane * COLUMNS + column)

    return parts


@instruction("tcgen05.ld", types=("b32",), modifiers=_TRANSFER)
def _load(ins):
    """The registers may be used at once. It is the columns that are not free until tcgen05.wait::ld."""
    targets = ins.targets()
    parts = _transfer(ins, 1, len(targets))

    def step(r, path):
        memory, values = path.team.cta.tensor_memory, np.zeros((len(targets), path.team.size), np.uint32)
        for threads, cells in parts(r, path, memory.read):
            values[:, threads] = memory.cells.take(cells)
        for d, value in zip(targets, values):
            r[d] = value

    return WHOLE_WARPS, step


@instruction("tcgen05.st", types=("b32",), modifiers=_TRANSFER)
def _store(ins):
    sources = ins.sources(-1)
    parts = _transfer(ins, 0, len(sources))

    def step(r, path):
        memory, values = path.team.cta.tensor_memory, stacked(r, sources, path.team.size).reshape(len(sources), -1)
        for threads, cells in parts(r, path, memory.write):
            memory.cells.put(cells, values[:, threads])

    return WHOLE_WARPS, step


@instruction("tcgen05.wait::ld", "tcgen05.wait::st", modifiers="sync aligned")
def _wait(ins):
    name = ins.name.replace("wait::", "")
    return WHOLE_WARPS, lambda r, path: path.team.cta.tensor_memory.wait(path.team, path.lanes, name)


@instruction("tcgen05.fence::before_thread_sync")
def _fence_before(ins):
    return lambda r, path: path.team.cta.tensor_memory.fence_before_sync(path.team, path.lanes)


@instruction("tcgen05.fence::after_thread_sync")
def _fence_after(ins):
    return lambda r, path: path.team.cta.tensor_memory.fence_after_sync(path.team, path.lanes)
