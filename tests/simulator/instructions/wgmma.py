"""wgmma. A product is computed as late as it may be: at the wait that covers it."""

import re
from functools import cache, lru_cache
from itertools import groupby
from operator import is_, itemgetter
from typing import NamedTuple

import numpy as np

from ..clocks import known_to_all
from ..decoding import instruction
from ..errors import AccumulatorInFlight, IllegalOperation
from ..shared_memory import CHUNK, swizzled
from ..threads import WARP, WARPGROUP, WHOLE_WARPGROUP, InFlight
from .warp import fragment_order, fragment_values, stacked

_ROWS = 64
_SWIZZLE_SPAN = (0, 128, 64, 32)  # by the descriptor's code


class Operand(NamedTuple):
    chunks: np.ndarray  # (row, 2) if K-major, else (k, row / 8)
    start: int
    stop: int


@lru_cache(8192)
def _operand(descriptor, rows, mn_major):
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = _SWIZZLE_SPAN[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise IllegalOperation("a matrix descriptor with a base offset is not simulated")
    if mn_major:
        k, chunk = np.ogrid[:16, : rows // 8]
        if span:
            offsets = chunk * CHUNK % span + chunk * CHUNK // span * leading + k % 8 * span + k // 8 * stride
        else:
            offsets = chunk * stride + k % 8 * CHUNK + k // 8 * leading
    else:
        row, chunk = np.ogrid[:rows, :2]
        offsets = row % 8 * (span or CHUNK) + row // 8 * stride + chunk * (CHUNK if span else leading)
    chunks = swizzled(start + offsets, span) // CHUNK
    return Operand(chunks, int(chunks.min()) * CHUNK, (int(chunks.max()) + 1) * CHUNK)


@cache
def _register_order(columns):
    """Where the value of each (register, thread) lies in the 64-row accumulator."""
    value, thread = np.ogrid[: columns // 2, :WARPGROUP]
    row = 16 * (thread // WARP) + thread % WARP // 4 + 8 * (value // 2 % 2)
    return row * columns + 8 * (value // 4) + 2 * (thread % 4) + value % 2


class Accumulator:
    """Stays one matrix while any wgmma on it is outstanding. Its registers hold `tokens` until then."""

    def __init__(self, columns):
        self.matrix = np.empty((_ROWS, columns), np.float32)
        self.tokens = tuple(InFlight(self, position) for position in range(columns // 2))
        self.outstanding = 0


class Form(NamedTuple):
    kind: str
    a_mn_major: bool
    b_mn_major: bool
    sign: int


class Product(NamedTuple):
    accumulator: Accumulator
    form: Form
    accumulate: bool
    a: "Operand | np.ndarray"  # an array if it came from registers
    b: Operand


def _accumulator(r, slots, held, team, accumulate):
    if type(held[0]) is InFlight and all(map(is_, held, tokens := held[0].accumulator.tokens)):
        if len(held) == len(tokens):
            return held[0].accumulator
    if InFlight in map(type, held):
        raise AccumulatorInFlight("these registers are partly those of another wgmma that is still running")
    if not team.wgmma_fenced:
        raise AccumulatorInFlight("no wgmma.fence separates this wgmma from other uses of its registers")
    accumulator = Accumulator(2 * len(slots))
    if accumulate:
        order = _register_order(2 * len(slots)).ravel()
        accumulator.matrix.reshape(-1).view(np.uint32)[order] = stacked(r, slots, WARPGROUP)
    for slot, token in zip(slots, accumulator.tokens):
        r[slot] = token
    return accumulator


@instruction("wgmma.mma_async", modifiers=r"sync aligned m64n\d+k(8|16)")
def _multiply(ins):
    ins.cooperative = True
    kind, (columns, depth) = ins.type, map(int, re.search(r"m64n(\d+)k(\d+)", ins.opcode).groups())
    if ins.types != ["f32", kind, kind] or kind not in ("f16", "bf16", "tf32"):
        raise ins.unsupported()
    slots, a_in_registers = ins.targets(), ins.operands[1].startswith("{")
    ins.sources(0)
    a, b, (scale, negated) = ins.sources(1, "b64"), ins.source(2, "b64"), ins.predicate(3)
    sign_a, sign_b, *transposed = (int(text, 0) for text in ins.operands[4:])
    form = Form(kind, *map(bool, [0, 0, *transposed][-2:]), sign_a * sign_b)
    held = itemgetter(*slots)

    def step(r, path):
        team, lanes = path.team, path.lanes
        if lanes.count != WARPGROUP:
            raise IllegalOperation("wgmma needs all four warps of a warpgroup")
        accumulate = bool(lanes.uniform(r[scale], "scale-d")) != negated
        agent = team.cluster.clocks.agent(team, f"wgmma of warpgroup {team.first_warp // 4}")
        known, shared, group = known_to_all(team, lanes), team.cta.shared, team.wgmma_commits + 1
        right = _operand(lanes.uniform(r[b], "the descriptor of B"), columns, form.b_mn_major)
        shared.begin_asynchronous_read(*right, known, agent, group)
        if a_in_registers:
            order = fragment_order(4, 2, 2, depth // 8)
            left = fragment_values(stacked(r, a, WARPGROUP), kind).take(order).reshape(_ROWS, depth)
        else:
            left = _operand(lanes.uniform(r[a[0]], "the descriptor of A"), _ROWS, form.a_mn_major)
            shared.begin_asynchronous_read(*left, known, agent, group)
        accumulator = _accumulator(r, slots, held(r), team, accumulate)
        accumulator.outstanding += 1
        team.wgmma_open.append(Product(accumulator, form, accumulate, left, right))
        team.launch.record.macs += _ROWS * columns * depth

    return WHOLE_WARPGROUP, step


@instruction("wgmma.fence", modifiers="sync aligned")
def _fence(ins):
    def step(r, path):
        path.team.wgmma_fenced = True

    return WHOLE_WARPGROUP, step


@instruction("wgmma.commit_group", modifiers="sync aligned")
def _commit(ins):
    def step(r, path):
        team = path.team
        team.wgmma_groups.append(team.wgmma_open)
        team.wgmma_open = []
        team.wgmma_commits += 1

    return WHOLE_WARPGROUP, step


@instruction("wgmma.wait_group", modifiers="sync aligned")
def _wait(ins):
    newest = int(ins.operands[0], 0)

    def step(r, path):
        team, due = path.team, {}
        while len(team.wgmma_groups) > newest:
            for product in team.wgmma_groups.popleft():
                due.setdefault(product.accumulator, []).append(product)
        for accumulator, products in due.items():
            _compute(accumulator, products, team.cta.shared)
            accumulator.outstanding -= len(products)
            if not accumulator.outstanding:
                _hand_back(r, team, accumulator)
        if due:
            team.clock[:, team.cluster.clocks.agent(team, None)] = team.wgmma_commits - len(team.wgmma_groups)

    return WHOLE_WARPGROUP, step


def _compute(accumulator, products, shared):
    """A run of like products is one matrix product with their K ranges side by side."""
    restarts = [index for index, product in enumerate(products) if not product.accumulate]
    if restarts:
        accumulator.matrix[:], products = 0, products[restarts[-1] :]
    for (form, _), run in groupby(products, lambda product: (product.form, type(product.a))):
        _, _, _, lefts, rights = zip(*run)
        left = _matrix(lefts, form.kind, form.a_mn_major, shared)
        right = _matrix(rights, form.kind, form.b_mn_major, shared)
        accumulator.matrix += (left if form.sign > 0 else -left) @ right.T


def _matrix(operands, kind, mn_major, shared):
    """The operands side by side, as float32 of (row, k)."""
    if not isinstance(operands[0], Operand):
        return np.concatenate(operands, axis=1)
    chunks = np.concatenate([operand.chunks for operand in operands], axis=0 if mn_major else 1)
    values = fragment_values(shared.chunks.take(chunks).view(np.uint32), kind)
    return values.T if mn_major else values


def _hand_back(r, team, accumulator):
    values = accumulator.matrix.view(np.uint32).take(_register_order(accumulator.matrix.shape[1]))
    for slot in team.program.accumulator_slots:
        if type(token := r[slot]) is InFlight and token.accumulator is accumulator:
            r[slot] = values[token.position]
    team.wgmma_fenced = False
