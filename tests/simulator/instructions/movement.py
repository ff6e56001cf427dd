"""Moves, comparisons and selection."""

import operator

import numpy as np
from numpy import ndarray

from ..decoding import instruction, lanewise
from ..values import BITS, FLOATS, INTEGERS, UNSIGNED, reader, select, writer

_ORDERED = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_INTEGER_TESTS = _ORDERED | {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
_FLOAT_TESTS = _ORDERED | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_COMBINE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


@instruction("mov")
def _move(ins):
    if ins.operands[0].startswith("{"):
        return _unpack(ins)
    if ins.operands[1].startswith("{"):
        return _pack(ins)
    d, a = ins.target(), ins.source(1)
    if ins.bits(a) != ins.bits(d):
        raise ins.unsupported("a move between registers of different widths")

    def step(r, path):
        r[d] = r[a]

    return step


def _unpack(ins):
    targets, a = ins.targets(), ins.source(1)
    bits = BITS[ins.type] // len(targets)

    def step(r, path):
        value = r[a]
        if type(value) is int:
            parts = [value >> bits * place & (1 << bits) - 1 for place in range(len(targets))]
        else:
            parts = value.view(UNSIGNED[bits]).reshape(-1, len(targets)).T.copy()
        for place, d in enumerate(targets):
            r[d] = parts[place]

    return step


def _pack(ins):
    bits = BITS[ins.type] // len(ins.elements(1))
    d, sources = ins.target(), ins.sources(1, f"b{bits}")

    def step(r, path):
        parts = [r[a] for a in sources]
        if ndarray not in map(type, parts):
            r[d] = sum(part << bits * place for place, part in enumerate(parts))
            return
        packed = np.empty(path.team.size * len(parts), UNSIGNED[bits])
        for place, part in enumerate(parts):
            packed[place :: len(parts)] = part
        r[d] = packed.view(UNSIGNED[BITS[ins.type]])

    def pair(r, path):
        low, high = r[sources[0]], r[sources[1]]
        if type(low) is int and type(high) is int:
            r[d] = high << bits | low
        else:
            step(r, path)

    return pair if len(sources) == 2 else step


@instruction("selp")
def _select(ins):
    d, a, b, (p, negated), bits = ins.target(), ins.source(1), ins.source(2), ins.predicate(3), BITS[ins.type]
    if negated:
        a, b = b, a

    def step(r, path):
        holds = r[p]
        r[d] = select(holds, r[a], r[b], bits) if type(holds) is ndarray else r[a] if holds else r[b]

    return step


@instruction("setp", types=(*INTEGERS, *FLOATS), modifiers=" ".join([*_INTEGER_TESTS, *_FLOAT_TESTS, *_COMBINE, "ftz"]))
def _compare(ins):
    tests = _INTEGER_TESTS if ins.type in INTEGERS else _FLOAT_TESTS
    test, read, write = tests[ins.has(*tests)], reader(ins.type), writer("pred")
    (p, *q), a, b = ins.targets(), ins.source(1), ins.source(2)
    integer, sign = ins.type in INTEGERS, 1 << BITS[ins.type] - 1 if ins.type[0] == "s" else 0

    def compare(r, path):
        x, y = r[a], r[b]
        if integer and type(x) is int and type(y) is int:
            r[p] = test(x ^ sign, y ^ sign)
        else:
            r[p] = write(test(read(x), read(y)))

    def compare_pairs(r, path):
        r[p], r[q[0]] = map(write, test(read(r[a]), read(r[b])).T.copy())

    combine = _COMBINE.get(ins.has(*_COMBINE))
    if ins.type.endswith("x2"):
        if combine:
            raise ins.unsupported()
        return compare_pairs
    if not q and not combine:
        return compare
    c, negated = ins.predicate(3 if combine else "1")
    combine = combine or operator.and_

    def step(r, path):
        other = r[c] ^ negated
        compare(r, path)
        for slot in q:
            r[slot] = combine(r[p] ^ True, other)
        r[p] = combine(r[p], other)

    return step


@instruction("set", modifiers=" ".join([*_INTEGER_TESTS, *_FLOAT_TESTS, "ftz"]))
def _compare_to_number(ins):
    result, source = ins.types
    tests = _INTEGER_TESTS if source in INTEGERS else _FLOAT_TESTS
    test = tests[ins.has(*tests)]
    if result in FLOATS:
        return lanewise(ins, lambda a, b: test(a, b).astype(np.float32), [source] * 2, result)
    ones = UNSIGNED[16 if source.endswith("x2") else BITS[result]]
    return lanewise(ins, lambda a, b: (-test(a, b).astype(ones)).view(UNSIGNED[BITS[result]]).ravel(), None, result)
