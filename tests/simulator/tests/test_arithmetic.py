"""Scalar instructions against the ISA's definitions in plain Python, on uniform registers and on per-lane ones."""

import math
import re
import struct

import numpy as np
import pytest
import torch

from tests.simulator import simulated_gpu

from .harness import kernel, launch

EDGES = [0, 1, 2, 7, 31, 32, 33, 64, 0x7FFF, 0x8000, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 5, 2**64 - 1]
REGISTERS = {"h": 16, "r": 32, "d": 64}


def execute(statement, rows):
    """Register 0 of some width after the statement, for each row of values of registers 1 to 3 of every width."""
    narrow = "".join(f"cvt.u32.u64 %r{n}, %d{n}; cvt.u16.u64 %h{n}, %d{n};" for n in (1, 2, 3))
    result = re.search(r"%([hrd])0", statement)[1]
    tail = f"{narrow} {statement}; mad.wide.u32 %d4, %t, 8, %out; st.global.b{REGISTERS[result]} [%d4], %{result}0;"
    loads = "".join(f"ld.global.b64 %d{n + 1}, [%d4+{8 * n}];" for n in range(3))
    table = torch.from_numpy(np.array([[*row, 0, 0][:3] for row in rows], np.uint64).view(np.int64))
    out = torch.zeros(len(rows), dtype=torch.int64)
    each_lane = f"setp.ge.u32 %p7, %t, {len(rows)}; @%p7 ret; mad.wide.u32 %d4, %t, 24, %table; {loads} {tail}"
    one_by_one = f"""mov.u32 %t, 0; next: mad.wide.u32 %d4, %t, 24, %table; {loads} {tail}
        add.u32 %t, %t, 1; setp.lt.u32 %p7, %t, {len(rows)}; @%p7 bra next;"""
    results = []
    with simulated_gpu() as gpu:
        for body in (each_lane, one_by_one):
            launch(gpu, kernel(body, "table out"), [table, out.zero_()], threads=64)
            results.append(out.numpy().view(np.uint64).tolist())
    assert results[0] == results[1]
    return results[0]


def signed(value, bits=32):
    value %= 2**bits
    return value - 2**bits if value >> bits - 1 else value


def u32(value):
    return value % 2**32


def truncated_quotient(a, b):
    return -(-a // b) if (a < 0) != (b < 0) else a // b


def signed_field(a, start, length):
    bits = [u32(a) >> min(start + min(place, length - 1), 31) & 1 if length else 0 for place in range(32)]
    return sum(bit << place for place, bit in enumerate(bits))


def permuted(a, b, selectors):
    pool = struct.pack("<II", u32(a), u32(b))
    picks = [selectors >> 4 * place & 15 for place in range(4)]
    return int.from_bytes([(pool[pick & 7] >> 7) * 255 if pick & 8 else pool[pick] for pick in picks], "little")


INTEGER_DEFINITIONS = {
    "sub.s16 %h0, %h1, %h2": lambda a, b, c: a - b,
    "neg.s32 %r0, %r1": lambda a, b, c: -a,
    "abs.s32 %r0, %r1": lambda a, b, c: abs(signed(a)),
    "not.b64 %d0, %d1": lambda a, b, c: ~a,
    "mad.lo.s32 %r0, %r1, %r2, %r3": lambda a, b, c: a * b + c,
    "mul.hi.s32 %r0, %r1, %r2": lambda a, b, c: signed(a) * signed(b) >> 32,
    "mad.hi.u32 %r0, %r1, %r2, %r3": lambda a, b, c: (u32(a) * u32(b) >> 32) + c,
    "mul.hi.u64 %d0, %d1, %d2": lambda a, b, c: a * b >> 64,
    "mul.hi.s64 %d0, %d1, %d2": lambda a, b, c: signed(a, 64) * signed(b, 64) >> 64,
    "mad.wide.s32 %d0, %r1, %r2, %d3": lambda a, b, c: signed(a) * signed(b) + c,
    "mul.wide.u16 %r0, %h1, -3": lambda a, b, c: a % 2**16 * 65533,
    "or.b32 %r2, %r2, 1; div.s32 %r0, %r1, %r2": lambda a, b, c: truncated_quotient(signed(a), signed(b | 1)),
    "mad.lo.cc.u32 %r4, %r1, %r2, %r3; madc.hi.u32 %r5, %r1, %r2, 0; mov.b64 %d0, {%r4, %r5}": (
        lambda a, b, c: u32(a) * u32(b) + u32(c)
    ),
    "sub.cc.u32 %r4, %r1, %r2; subc.cc.u32 %r4, %r3, %r3; subc.u32 %r0, 7, 0": lambda a, b, c: 7 - (u32(a) < u32(b)),
    "rem.s32 %r0, %r1, -7": lambda a, b, c: int(math.fmod(signed(a), -7)),
    "div.u64 %d0, %d1, 3": lambda a, b, c: a // 3,
    "min.s32 %r0, %r1, %r2": lambda a, b, c: min(signed(a), signed(b)),
    "max.u32 %r0, %r1, %r2": lambda a, b, c: max(u32(a), u32(b)),
    "shl.b64 %d0, %d1, %r2": lambda a, b, c: a << min(u32(b), 64),
    "shl.b16 %h0, %h1, 3": lambda a, b, c: a * 8,
    "shr.u32 %r0, %r1, %r2": lambda a, b, c: u32(a) >> u32(b),
    "shr.s32 %r0, %r1, %r2": lambda a, b, c: signed(a) >> u32(b),
    "shr.s64 %d0, %d1, 70": lambda a, b, c: signed(a, 64) >> 70,
    "shf.l.wrap.b32 %r0, %r1, %r2, %r3": lambda a, b, c: (u32(b) << 32 | u32(a)) << c % 32 >> 32,
    "shf.r.clamp.b32 %r0, %r1, %r2, %r3": lambda a, b, c: (u32(b) << 32 | u32(a)) >> min(u32(c), 32),
    "bfe.u32 %r0, %r1, %r2, %r3": lambda a, b, c: (u32(a) >> b % 256) % 2 ** (c % 256),
    "bfe.u64 %d0, %d1, 5, 40": lambda a, b, c: (a >> 5) % 2**40,
    "bfe.s32 %r0, %r1, %r2, %r3": lambda a, b, c: signed_field(a, b % 256, c % 256),
    "bfi.b32 %r0, %r1, %r2, 28, 8": lambda a, b, c: b % 2**28 | a << 28,
    "prmt.b32 %r0, %r1, %r2, %r3": permuted,
    "prmt.b32 %r0, %r1, %r2, 0x7632U": lambda a, b, c: permuted(a, b, 0x7632),
    "prmt.b32 %r0, %r1, %r2, 0x1054U": lambda a, b, c: permuted(a, b, 0x1054),
    "lop3.b32 %r0, %r1, %r2, %r3, 0x6A": lambda a, b, c: a & b ^ c,
    "add.s16x2 %r0, %r1, %r2": lambda a, b, c: (a + b) % 2**16 + (((a >> 16) + (b >> 16)) % 2**16 << 16),
    "popc.b64 %r0, %d1": lambda a, b, c: a.bit_count(),
    "clz.b32 %r0, %r1": lambda a, b, c: 32 - u32(a).bit_length(),
    "bfind.u32 %r0, %r1": lambda a, b, c: u32(a).bit_length() - 1,
    "brev.b32 %r0, %r1": lambda a, b, c: int(f"{u32(a):032b}"[::-1], 2),
    "szext.wrap.s32 %r0, %r1, 5": lambda a, b, c: signed(a, 5),
    "set.gt.u32.s32 %r0, %r1, %r2": lambda a, b, c: -(signed(a) > signed(b)),
    "cvt.s64.s32 %d0, %r1": lambda a, b, c: signed(a),
    "cvt.s32.s8 %r0, %r1": lambda a, b, c: signed(a, 8),
    "cvt.u64.u16 %d0, %h1": lambda a, b, c: a % 2**16,
    "cvt.sat.u8.s32 %h0, %r1": lambda a, b, c: min(max(signed(a), 0), 255),
    "mov.b64 {%r4, %r5}, %d1; mov.b64 %d0, {%r5, %r2}": lambda a, b, c: a >> 32 | b << 32,
    "setp.lt.s32 %p0, %r1, %r2; selp.b32 %r0, %r3, 5, %p0": lambda a, b, c: c if signed(a) < signed(b) else 5,
    "setp.hs.u64 %p0|%p1, %d1, %d2; mov.b32 %r0, 9; @%p1 not.b32 %r0, %r0": lambda a, b, c: 9 if a >= b else ~9,
}


@pytest.mark.parametrize("statement", INTEGER_DEFINITIONS)
def test_integers(statement):
    random = np.random.default_rng(0)
    pool = EDGES + random.integers(0, 2**64, 8, np.uint64).tolist()
    rows = [[pool[index] for index in row] for row in random.integers(0, len(pool), (64, 3))]
    modulus = 2 ** REGISTERS[re.search(r"%([hrd])0", statement)[1]]
    assert execute(statement, rows) == [INTEGER_DEFINITIONS[statement](*row) % modulus for row in rows]


def bits(number):
    return number if isinstance(number, int) else struct.unpack("<I", struct.pack("<f", number))[0]


TINY = 2.0**-130  # subnormal
FLOAT_CASES = {  # operands, then the result; an int is raw bits
    "fma.rn.f32 %r0, %r1, %r2, %r3": [(1 + 2**-12, 1 + 2**-12, -1.0, 2**-11 + 2**-24), (2.0, 3.0, 4.0, 10.0)],
    "fma.rm.f32 %r0, %r1, %r2, %r3": [(-(2.0**-30), 1.0, 1.0, 1 - 2**-24), (2.0**-30, 1.0, 1.0, 1.0)],
    "mul.f32 %r0, %r1, 0f40000000": [(TINY, 2 * TINY), (3e38, math.inf)],
    "mul.ftz.f32 %r0, %r1, %r2": [(-TINY, 2.0**20, -0.0), (2.0**-100, 2.0**-30, 0.0)],
    "min.f32 %r0, %r1, %r2": [(math.nan, 1.0, 1.0), (-2.0, 1.0, -2.0)],
    "max.NaN.f32 %r4, %r1, %r2; setp.nan.f32 %p0, %r4, %r4; selp.b32 %r0, 1, %r4, %p0": [
        (math.nan, 1.0, 1),
        (-2.0, 1.0, 1.0),
    ],
    "setp.ne.f32 %p0, %r1, %r2; selp.b32 %r0, 1, 0, %p0": [(math.nan, 1.0, 0), (2.0, 1.0, 1), (0.0, -0.0, 0)],
    "setp.geu.f32 %p0, %r1, %r2; selp.b32 %r0, 1, 0, %p0": [(math.nan, 1.0, 1), (0.5, 1.0, 0)],
    "copysign.f32 %r0, %r1, %r2": [(-1.0, 5.0, -5.0), (0.0, -5.0, 5.0)],
    "ex2.approx.f32 %r0, %r1": [(-130.0, TINY), (3.0, 8.0), (-math.inf, 0.0)],
    "rsqrt.approx.ftz.f32 %r0, %r1": [(TINY, math.inf), (0.25, 2.0)],
    "cvt.rn.bf16.f32 %h0, %r1": [(0x3F808000, 0x3F80), (0x3F818000, 0x3F82), (0x7FFFFFFF, 0x7FFF), (3.4e38, 0x7F80)],
    "cvt.rn.bf16x2.f32 %r0, %r1, %r2": [(1.0, -2.0, 0x3F80C000), (0xFFFFFFFF, 0x3F808001, 0x7FFF3F81)],
    "cvt.rn.relu.f16x2.f32 %r0, %r1, %r2": [(1.0, -2.0, 0x3C000000), (65520.0, 2.0**-24, 0x7C000001)],
    "cvt.f32.f16 %r0, %h1": [(0xC100, -2.5), (0x0001, 2.0**-24)],
    "cvt.rna.tf32.f32 %r0, %r1": [(1 + 2**-11, 1 + 2**-10), (1 + 2**-12, 1.0)],
    "cvt.rn.tf32.f32 %r0, %r1": [(1 + 2**-11, 1.0), (-1 - 3 * 2**-11, -1 - 2**-9), (1 + 2**-11 + 2**-23, 1 + 2**-10)],
    "cvt.rzi.s32.f32 %r0, %r1": [(-2.7, 2**32 - 2), (3e9, 2**31 - 1), (-3e9, 2**31), (math.nan, 0)],
    "cvt.rni.f32.f32 %r0, %r1": [(2.5, 2.0), (-3.5, -4.0)],
    "cvt.sat.f32.f32 %r0, %r1": [(2.5, 1.0), (math.nan, 0.0), (0.5, 0.5)],
    "cvt.rn.f32.s32 %r0, %r1": [(2**32 - 3, -3.0), (2**24 + 1, 2.0**24)],
    "cvt.rz.f32.u32 %r0, %r1": [(2**32 - 1, 2.0**32 - 256), (5, 5.0)],
    "fma.rn.bf16x2 %r0, %r1, %r2, %r3": [(0x40004040, 0x40404080, 0x3F80BF80, 0x40E04130), (0, 0, 0x3F80, 0x3F80)],
}


@pytest.mark.parametrize("statement", FLOAT_CASES)
def test_floats(statement):
    cases = [[bits(number) for number in case] for case in FLOAT_CASES[statement]]
    assert execute(statement, [case[:-1] for case in cases]) == [case[-1] for case in cases]


WARP_DEFINITIONS = {  # of thread t, whose %r1 is t * t
    "shfl.sync.idx.b32 %r0, %r1, 3, 0x181F, -1": lambda t: (t // 8 * 8 + 3) ** 2,
    "shfl.sync.up.b32 %r0, %r1, 2, 0, -1": lambda t: (t - 2 if t % 32 >= 2 else t) ** 2,
    "shfl.sync.down.b32 %r0, %r1, 5, 31, -1": lambda t: (t + 5 if t % 32 < 27 else t) ** 2,
    "redux.sync.max.u32 %r0, %r1, -1": lambda t: (t | 31) ** 2,
    "setp.lt.u32 %p0, %t, 35; vote.sync.ballot.b32 %r0, !%p0, -1": lambda t: 0 if t < 32 else -8,
    "movmatrix.sync.aligned.m8n8.trans.b16 %r0, %t": lambda t: (
        0 if t // 4 % 2 else (t & 32 | t % 4 * 8 + t % 32 // 8) * 0x10001 + (4 << 16)
    ),
    "elect.sync _|%p0, -1; selp.b32 %r0, 1, 0, %p0": lambda t: t % 32 == 0,
}


@pytest.mark.parametrize("statement", WARP_DEFINITIONS)
def test_warp_exchanges(statement):
    out = torch.zeros(64, dtype=torch.int32)
    body = f"mul.lo.u32 %r1, %t, %t; {statement}; mad.wide.u32 %d0, %t, 4, %out; st.global.b32 [%d0], %r0;"
    with simulated_gpu() as gpu:
        launch(gpu, kernel(body, "out"), [out], threads=64)
    assert out.tolist() == [WARP_DEFINITIONS[statement](thread) for thread in range(64)]
