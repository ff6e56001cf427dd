"""What a warp does together: shuffles, votes, ldmatrix, stmatrix and mma.sync."""

from functools import cache, lru_cache

import numpy as np
from numpy import ndarray

from ..decoding import instruction
from ..errors import IllegalOperation
from ..memory.shared_memory import CHUNK
from ..threads import WARP, WHOLE_WARPS, Lanes
from ..values import HALF_TO_FLOAT, UNIT, collapsed, literal, poison, reader, truncate_to_tf32
from .memory import addressing


def _among(ins, operand, step):
    """With a member mask of all lanes the warp converges first. Otherwise the lanes present are taken as members."""
    text = ins.operands[operand]
    return (WHOLE_WARPS, step) if text[0] in "-0123456789" and literal(text, "b32") == 0xFFFF_FFFF else step


def _each_lane(path, value, kind="b32"):
    """A value as an array of (warp, lane)."""
    return np.broadcast_to(reader(kind)(value), path.team.size).reshape(-1, WARP)


def _uniform_if_possible(lanes, values):
    agreed = collapsed(lanes.pick(values, 32))
    return values if type(agreed) is ndarray else agreed


def require_whole_warps(lanes):
    if not lanes.whole_warps:
        raise IllegalOperation("some lanes of the warp have exited")


@instruction("bar.warp.sync")
def _synchronise_warp(ins):
    return _among(ins, 0, lambda r, path: None)


@lru_cache(256)
def _leaders(lanes):
    by_warp = lanes.mask.reshape(-1, WARP)
    leader = by_warp.argmax(axis=1).astype(np.uint32).repeat(WARP)
    return collapsed(leader), np.arange(len(leader)) % WARP == leader


@instruction("elect.sync")
def _elect(ins):
    d, p = ins.targets()

    def step(r, path):
        r[d], r[p] = _leaders(path.lanes)

    return _among(ins, 1, step)


@instruction("shfl.sync", modifiers="up down bfly idx")
def _shuffle(ins):
    (d, *p), (a, b, c) = ins.targets(), (ins.source(index) for index in (1, 2, 3))
    mode = ins.has("up", "down", "bfly", "idx")

    def route(size, selector, control):
        thread = np.arange(size)
        lane, selector, segment = thread % WARP, selector & 31, control >> 8 & 31
        edge = lane & segment | control & 31 & ~segment
        source = {
            "up": lane - selector,
            "down": lane + selector,
            "bfly": lane ^ selector,
            "idx": lane & segment | selector & (31 ^ segment),
        }[mode]
        valid = source >= edge if mode == "up" else source <= edge
        return np.where(valid, thread - lane + source, thread), valid

    uniform_route = lru_cache(64)(route)

    def step(r, path):
        value, lanes = r[a], path.lanes
        sources, valid = (uniform_route if type(r[b]) is type(r[c]) is int else route)(path.team.size, r[b], r[c])
        if type(value) is not int:
            value = value if lanes.whole_warps else np.where(lanes.mask, value, poison(32))
            value = _uniform_if_possible(lanes, value.take(sources))
        r[d] = value
        for slot in p:
            r[slot] = valid

    return _among(ins, 4, step)


def _ballot(path, votes):
    return np.packbits(votes & path.lanes.mask, bitorder="little").view(np.uint32).repeat(WARP)


@instruction("vote.sync", modifiers="all any uni ballot")
def _vote(ins):
    d, (p, negated), mode = ins.target(), ins.predicate(1), ins.has("all", "any", "uni", "ballot")

    def step(r, path):
        ayes, everyone = _ballot(path, r[p] ^ negated), _ballot(path, True)
        outcomes = {"all": ayes == everyone, "any": ayes != 0, "uni": (ayes == 0) | (ayes == everyone), "ballot": ayes}
        r[d] = _uniform_if_possible(path.lanes, outcomes[mode])

    return _among(ins, 2, step)


@instruction("activemask")
def _active_mask(ins):
    d = ins.target()

    def step(r, path):
        r[d] = _uniform_if_possible(path.lanes, _ballot(path, True))

    return step


_REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or}


@instruction("redux.sync", types=("b32", "u32", "s32"), modifiers=" ".join(_REDUCTIONS))
def _reduce(ins):
    d, a, function = ins.target(), ins.source(1), _REDUCTIONS[ins.has(*_REDUCTIONS)]

    def step(r, path):
        require_whole_warps(path.lanes)
        values = _each_lane(path, r[a], ins.type)
        totals = function.reduce(values, axis=1, dtype=values.dtype)
        r[d] = _uniform_if_possible(path.lanes, totals.view(np.uint32).repeat(WARP))

    return _among(ins, 2, step)


# An 8x8 matrix of 16-bit elements: lane l holds elements 2l and 2l + 1 in row-major order, or with .trans in
# column-major order. Lanes 8i to 8i + 7 give the row addresses of matrix i.


@lru_cache(256)
def _address_lanes(lanes, matrices):
    require_whole_warps(lanes)
    return Lanes.of(lanes.mask & (np.arange(len(lanes.mask)) % WARP < 8 * matrices))


def _row_addresses(ins, operand, matrices):
    locate = addressing(ins, operand, "shared" if ins.has("shared", "shared::cta") else None)

    def rows(r, path):
        everyone = path.lanes
        givers = path.lanes = _address_lanes(everyone, matrices)
        addresses = locate(r, path)[1]
        path.lanes = everyone
        return givers, addresses

    return rows


_MATRIX = "sync aligned m8n8 x1 x2 x4 trans shared(::cta)?"


@instruction("ldmatrix", types=("b16",), modifiers=_MATRIX)
def _load_matrices(ins):
    targets, transposed = ins.targets(), ins.has("trans")
    rows = _row_addresses(ins, 1, len(targets))

    def step(r, path):
        team, lanes = path.team, path.lanes
        data = team.cta.shared.load(team, *rows(r, path), CHUNK, "ldmatrix")
        if transposed:
            data = np.ascontiguousarray(data.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1))
        by_register = data.view(np.uint32).reshape(-1, len(targets), WARP).transpose(1, 0, 2).reshape(len(targets), -1)
        values = lanes.spread(by_register.T)
        for place, d in enumerate(targets):
            r[d] = values[place]

    return WHOLE_WARPS, step


@instruction("stmatrix", types=("b16",), modifiers=_MATRIX)
def _store_matrices(ins):
    sources, transposed = ins.sources(1, "b32"), ins.has("trans")
    rows = _row_addresses(ins, 0, len(sources))

    def step(r, path):
        team, lanes = path.team, path.lanes
        givers, addresses = rows(r, path)
        data = np.concatenate([lanes.pick(r[a], 32).reshape(-1, WARP) for a in sources], axis=1)
        if transposed:
            data = np.ascontiguousarray(data.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1))
        team.cta.shared.store(team, givers, addresses, data.reshape(-1).view(UNIT[CHUNK]), "stmatrix")
        team.unfenced |= lanes.mask

    return WHOLE_WARPS, step


@instruction("movmatrix", types=("b16",), modifiers=_MATRIX)
def _transpose_matrix(ins):
    d, a = ins.target(), ins.source(1, "b32")

    def step(r, path):
        matrices = _each_lane(path, r[a]).copy().view(np.uint16).reshape(-1, 8, 8)
        r[d] = matrices.transpose(0, 2, 1).ravel().view(np.uint32)

    return WHOLE_WARPS, step


def stacked(r, slots, size):
    """The registers' bits, one after another."""
    return np.concatenate([r[a] if type(r[a]) is ndarray else np.full(size, int(r[a]), np.uint32) for a in slots])


@cache
def fragment_order(warps, row_blocks, k_blocks, per_register):
    """Where element (warp, row, k) of an operand lies in its stacked registers.

    Each register holds 8 rows by 16 bytes, a row in every four lanes. Registers go down the rows first, then along k.
    """
    places = np.arange(k_blocks * row_blocks * warps * WARP * per_register)
    by_axis = places.reshape(k_blocks, row_blocks, warps, 8, 4 * per_register)
    return by_axis.transpose(2, 1, 3, 0, 4).reshape(warps, 8 * row_blocks, -1).copy()


def fragment_values(bits, kind):
    return truncate_to_tf32(bits) if kind == "tf32" else HALF_TO_FLOAT[kind](bits.view(np.uint16))


@cache
def _product_order(warps):
    """Where each of the four result registers lies in an array of (warp, 16, 8)."""
    value, thread = np.ogrid[:4, : warps * WARP]
    return 128 * (thread // WARP) + 8 * (thread % WARP // 4 + 8 * (value // 2)) + 2 * (thread % 4) + value % 2


@instruction("mma.sync", modifiers="aligned m16n8k16 m16n8k8 m16n8k4 row col")
def _multiply_matrices(ins):
    kind = ins.types[1]
    if ins.types != ["f32", kind, kind, "f32"] or kind not in ("f16", "bf16", "tf32"):
        raise ins.unsupported()
    targets, (a, b, c) = ins.targets(), (ins.sources(index, "f32") for index in (1, 2, 3))
    per_register = 1 if kind == "tf32" else 2

    def step(r, path):
        lanes, size = path.lanes, path.team.size
        require_whole_warps(lanes)
        left = fragment_values(stacked(r, a, size), kind).take(fragment_order(size // WARP, 2, len(b), per_register))
        right = fragment_values(stacked(r, b, size), kind).take(fragment_order(size // WARP, 1, len(b), per_register))
        product = (left @ right.transpose(0, 2, 1)).take(_product_order(size // WARP))
        product += stacked(r, c, size).view(np.float32).reshape(4, size)
        values = product.view(np.uint32)
        for place, d in enumerate(targets):
            r[d] = values[place]
        path.team.launch.record.macs += lanes.warp_count * 16 * 8 * left.shape[2]

    return WHOLE_WARPS, step
