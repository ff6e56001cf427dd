"""Ordinary loads and stores in every state space, atomics, and cp.async."""

from dataclasses import dataclass

import numpy as np

from ..decoding import instruction
from ..errors import IllegalOperation, Misaligned, MissingGridWait, OutOfBounds
from ..memory.shared_memory import RANK_SHIFT
from ..threads import Lanes
from ..values import BITS, SIGNED, UNIT, UNSIGNED, collapsed, reader, writer

# The top byte of a generic address names its state space.
WINDOW_SHIFT = 56
WINDOWS = {"global": 0, "const": 0, "shared": 1, "shared::cluster": 1, "local": 2, "param": 3}
_SPACE_OF_WINDOW = ("global", "shared::cluster", "local", "param")
_SHARED = ("shared", "shared::cluster")
SPACES = r"global const local param(::entry)? shared(::cta|::cluster)?"
_HINTS = r"L1::\w+ L2::\w+ nc ca cg cs lu cv wb wt weak volatile relaxed acquire release acq_rel cta cluster gpu sys"


def space_of(ins):
    """None for generic addressing."""
    spaces = (space for part in ins.parts if (space := part.partition("::")[0]) in WINDOWS)
    return ins.has("shared::cluster") or next(spaces, None)


def _resolve(space, lanes, value, bits):
    """The state space of an access, and each lane's address in it."""
    addresses = lanes.pick(value, bits)
    if space is None:
        window = lanes.uniform(value >> WINDOW_SHIFT, "the state space of a generic address")
        if window >= len(_SPACE_OF_WINDOW):
            raise OutOfBounds(f"the generic address {addresses[0]:#x} is in no state space")
        space, addresses = _SPACE_OF_WINDOW[window], addresses & (1 << WINDOW_SHIFT) - 1
    return space, addresses.astype(np.uint32 if space in _SHARED else np.uint64, copy=False)


def _shared_memory(path, space, addresses):
    cta, _ = path.team.cta.resolve(addresses.item(0), space == "shared::cluster")
    if cta is not path.team.cta:
        cta.note_visit(path.team, path.lanes)
    return cta.shared


def _check_read_only(path, addresses):
    """ld.global.nc and ldu promise that the data is constant while the kernel runs, so ptxas may move them anywhere."""
    launch = path.team.launch
    if launch.geometry.dependent:
        first, last = int(addresses.min()), int(addresses.max())
        if not any(0 <= first - t.ctypes.data <= last - t.ctypes.data < t.nbytes for t in launch.program.tables):
            raise MissingGridWait("a dependent launch has a non-coherent load, which may pass griddepcontrol.wait")


def _private_units(addresses, size, limit, space):
    if np.any(addresses % size):
        raise Misaligned(f"a {space} address is not a multiple of {size}")
    if int(addresses.max()) + size > limit:
        raise OutOfBounds(f"{space} byte {addresses.max()} is not within the kernel's {limit}")
    return addresses.astype(np.intp) // size


def _local_units(path, addresses, size):
    limit = path.team.program.local_bytes
    return _private_units(addresses, size, limit, "local") + path.lanes.index * (limit // size)


def load(path, space, addresses, size):
    team = path.team
    if space in _SHARED:
        return _shared_memory(path, space, addresses).load(team, path.lanes, addresses, size, "ld.shared")
    if space == "local":
        return team.local.view(UNIT[size]).take(_local_units(path, addresses, size))
    if space == "param":
        data = team.launch.parameters
        units = _private_units(addresses, size, len(data), space)
        return np.frombuffer(data, UNIT[size], len(data) // size).take(units)
    if space == "global":
        team.cluster.check_global_access(team, path.lanes)
    team.launch.record.traffic.note("load", addresses, size)
    return team.launch.memory.load(addresses, size)


def store(path, space, addresses, data):
    team = path.team
    if space in _SHARED:
        _shared_memory(path, space, addresses).store(team, path.lanes, addresses, data, "st.shared")
    elif space == "local":
        team.local.view(data.dtype)[_local_units(path, addresses, data.itemsize)] = data
    elif space == "global":
        team.cluster.check_global_access(team, path.lanes)
        team.launch.record.traffic.note("store", addresses, data.itemsize)
        team.launch.memory.store(addresses, data)
    else:
        raise IllegalOperation(f"a store to {space} memory")


def addressing(ins, operand, space):
    """A function from (r, path) to the state space and the active lanes' addresses."""
    address = ins.address(operand)
    bits = ins.bits(ins.reads[-1])
    return lambda r, path: _resolve(space, path.lanes, address(r), bits)


@instruction("ld", "ldu", modifiers=f"{SPACES} {_HINTS} v2 v4 v8")
def _load(ins):
    targets, space, bits = ins.targets(), space_of(ins), BITS[ins.type]
    address, locate = ins.address(1), addressing(ins, 1, space)
    width = max([ins.bits(d) for d, name in zip(targets, ins.elements(0)) if name != "_"], default=bits)
    signed, read_only = ins.type[0] == "s", ins.has("nc", "ldu")
    size, dtype, held = bits // 8 * len(targets), (SIGNED if signed else UNSIGNED)[bits], UNSIGNED[width]

    def step(r, path):
        uniform, (found, addresses) = type(address(r)) is int, locate(r, path)
        if read_only:
            _check_read_only(path, addresses)
        columns = load(path, found, addresses, size).view(dtype).astype(held, copy=False).reshape(-1, len(targets))
        if uniform and not np.count_nonzero(columns != columns[0]):
            values = columns[0].tolist()
        else:
            values = path.lanes.spread(columns)
        for place, d in enumerate(targets):
            r[d] = values[place]

    d, loaded = targets[0], (None, None)

    def parameter(r, path):
        """The compiler reloads parameters inside loops, so the value is kept for as long as the launch lasts."""
        nonlocal loaded
        data, value = loaded
        if data is not path.team.launch.parameters:
            step(r, path)
            loaded = path.team.launch.parameters, (value := r[d])
        r[d] = value

    named = ins.elements(1)[0].partition("+")[0] in ins.registers.symbols
    return parameter if space == "param" and named and len(targets) == 1 else step


@instruction("st", modifiers=f"{SPACES} {_HINTS} v2 v4 v8")
def _store(ins):
    locate, sources, bits = addressing(ins, 0, space_of(ins)), ins.sources(1), BITS[ins.type]
    size, widths = bits // 8 * len(sources), [ins.bits(a) for a in sources]
    if space_of(ins) in (*_SHARED, None):
        ins.shared_store_bytes = size

    def step(r, path):
        lanes = path.lanes
        columns = np.empty((lanes.count, len(sources)), UNSIGNED[bits])
        for place, a in enumerate(sources):
            columns[:, place] = lanes.pick(r[a], widths[place])
        store(path, *locate(r, path), columns.view(UNIT[size]).ravel())

    return step


@instruction("cvta", modifiers=f"{SPACES} to")
def _convert_address(ins):
    d, a, window = ins.target(), ins.source(1), WINDOWS[space_of(ins)] << WINDOW_SHIFT

    def step(r, path):
        r[d] = r[a] ^ window if window else r[a]

    return step


@instruction("mapa", modifiers="shared::cluster")
def _map_to_peer(ins):
    d, a, rank, bits = ins.target(), ins.source(1), ins.source(2, "u32"), BITS[ins.type]
    read, read_rank, write = reader(ins.type), reader("u32"), writer(ins.type)
    keep = (1 << bits) - 1 ^ 0xFF << RANK_SHIFT

    def step(r, path):
        if type(r[a]) is int and type(r[rank]) is int:
            r[d] = r[a] & keep | (r[rank] & 0xFF) << RANK_SHIFT
        else:
            r[d] = write(read(r[a]) & keep | (read_rank(r[rank]) & 0xFF) << RANK_SHIFT)

    return step


@instruction("prefetch", "prefetchu", modifiers=f"{SPACES} tensormap L1 L2 L2::\\w+")
@instruction("nanosleep")
def _hint(ins):
    return lambda r, path: None


@instruction("createpolicy", modifiers=r"fractional L2::\w+")
def _cache_policy(ins):
    d = ins.target()

    def step(r, path):
        r[d] = 0

    return step


_ATOMIC = {
    "add": lambda old, b: old + b,
    "min": min,
    "max": max,
    "and": lambda old, b: old & b,
    "or": lambda old, b: old | b,
    "xor": lambda old, b: old ^ b,
    "exch": lambda old, b: b,
    "inc": lambda old, b: 0 if old >= b else old + 1,
    "cas": lambda old, b, c: c if old == b else old,
}


@instruction(
    "atom",
    "red",
    types=("b32", "u32", "s32", "f32", "b64", "u64", "s64"),
    modifiers=f"global {_HINTS} " + " ".join(_ATOMIC),
)
def _atomic(ins):
    """In global memory only. Lanes take their turns in random order."""
    first = int(ins.name == "atom")
    d, locate = ins.target(0 if first else "_"), addressing(ins, first, space_of(ins))
    sources = [ins.source(index) for index in range(first + 1, len(ins.operands))]
    update, read, bits = _ATOMIC[ins.has(*_ATOMIC)], reader(ins.type), BITS[ins.type]

    def step(r, path):
        lanes, (space, addresses) = path.lanes, locate(r, path)
        if space != "global":
            raise ins.unsupported("atomics are simulated in global memory only")
        operands = [read(lanes.pick(r[a], bits)) for a in sources]
        before = np.empty((lanes.count, 1), UNSIGNED[bits])
        for lane in path.team.launch.random.sample(range(lanes.count), lanes.count):
            cell = load(path, space, addresses[lane : lane + 1], bits // 8)
            before[lane] = cell
            read(cell)[0] = update(read(cell)[0], *(operand[lane] for operand in operands))
            store(path, space, addresses[lane : lane + 1], cell)
        r[d] = collapsed(lanes.spread(before)[0])

    return step


@dataclass
class _Copy:
    """A cp.async whose data has not reached the lanes in `waiting`. The arrays have an element per lane of `lanes`."""

    lanes: Lanes
    group: np.ndarray
    units: np.ndarray
    data: np.ndarray
    waiting: np.ndarray


@instruction("cp.async.ca", "cp.async.cg", modifiers=r"shared(::cta)? global L2::\w+")
def _copy(ins):
    target, source = addressing(ins, 0, "shared"), addressing(ins, 1, "global")
    size = ins.shared_store_bytes = int(ins.operands[2], 0)
    limited = len(ins.operands) - bool(ins.has("L2::cache_hint")) > 3
    limit = ins.source(3 if limited else 2, "u32")
    limit_is_ignore_flag = ins.bits(limit) == 1

    def step(r, path):
        team, lanes = path.team, path.lanes
        counts = lanes.pick(r[limit], ins.bits(limit))
        counts = ~counts * size if limit_is_ignore_flag else counts
        if counts.max() > size:
            raise IllegalOperation(f"cp.async reads {counts.max()} bytes for a copy of {size}")
        addresses, data = source(r, path)[1], np.zeros(lanes.count, UNIT[size])
        if (whole := counts == size).any():
            data[whole] = load(path, "global", addresses[whole], size)
        for byte in range(counts.max(initial=0, where=~whole)):
            some = ~whole & (counts > byte)
            data.view(np.uint8)[byte::size][some] = load(path, "global", addresses[some] + byte, 1)
        units = team.cta.shared.reserve(team, lanes, target(r, path)[1], size, "cp.async")
        team.cta.shared.copies_under_way += 1
        team.copies.append(_Copy(lanes, team.copy_groups[lanes.index], units, data, lanes.mask))

    return step


@instruction("cp.async.commit_group")
def _commit_copies(ins):
    def step(r, path):
        path.team.copy_groups += path.lanes.mask

    return step


@instruction("cp.async.wait_group", "cp.async.wait_all")
def _wait_for_copies(ins):
    newest = int(ins.operands[0], 0) if ins.operands else -1

    def step(r, path):
        team, shared = path.team, path.team.cta.shared
        for copy in team.copies:
            due = copy.waiting & path.lanes.mask
            due[copy.lanes.index] &= copy.group < team.copy_groups[copy.lanes.index] - newest
            if lanes := Lanes.of(due):
                copy.waiting, which = copy.waiting & ~due, due[copy.lanes.index]
                shared.copies_under_way -= not copy.waiting.any()
                shared.fill(team, lanes, copy.units[which], copy.data[which])
        team.copies = [copy for copy in team.copies if copy.waiting.any()]

    return step
