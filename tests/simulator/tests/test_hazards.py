"""The smallest kernel that shows each hazard, beside the same kernel made right."""

import pytest
import torch

from tests.simulator import (
    AccumulatorInFlight,
    Deadlock,
    IllegalOperation,
    MissingGridWait,
    MissingProxyFence,
    OperandInFlight,
    OverwrittenInUse,
    PrematureExit,
    ReadBeforeWait,
    simulated_gpu,
)

from .harness import kernel, launch, wait

SEEDS = range(12)
OWN_WORD = "mad.lo.u32 %r0, %t, 4, %s;"
OTHER_WARPS_WORD = "xor.b32 %r1, %r0, 128;"
FIRST_THREAD = "setp.eq.u32 %p0, %t, 0;"
CLUSTER_BARRIER = "barrier.cluster.arrive; barrier.cluster.wait;"
INITIALISE = f"{FIRST_THREAD} @%p0 mbarrier.init.shared.b64 [%s+4096], 1;"
BULK_LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
EXPECT = "@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%s+4096], 256;"
LOAD = f"{EXPECT} @%p0 {BULK_LOAD} [%s], [%data], 256, [%s+4096];"
STORE = "@%p0 cp.async.bulk.global.shared::cta.bulk_group [%data], [%s], 256; cp.async.bulk.commit_group;"
WRITE, READ = "st.shared.b32 [%r0], %t;", "ld.shared.b32 %r2, [%r1];"
WGMMA = """shr.u32 %r3, %s, 4; cvt.u64.u32 %d0, %r3; wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r4, %r5, %r6, %r7}, %d0, %d0, 0, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned;"""
COMMIT = "wgmma.commit_group.sync.aligned;"
A_REGISTERS = "{%r10, %r11, %r12, %r13}"
WGMMA_OF_REGISTERS = WGMMA.replace("%d0, %d0, 0, 1, 1, 0, 0", f"{A_REGISTERS}, %d0, 0, 1, 1, 0")
WGMMA_WAIT = "wgmma.wait_group.sync.aligned 0;"
PEER = "mov.u32 %r3, %cluster_ctarank; xor.b32 %r3, %r3, 1; mapa.shared::cluster.u32 %r3, %s, %r3;"
SIGNAL_PEER = f"{PEER} @%p0 mbarrier.arrive.shared::cluster.b64 _, [%r3+4096];"
INITIALISED_FOR_PEER = f"{INITIALISE} fence.mbarrier_init.release.cluster; {CLUSTER_BARRIER}"
INVALIDATE = "@%p0 mbarrier.inval.shared.b64 [%s+8];"
RANKLESS = "mov.b32 %r9, %s; and.b32 %s, %s, 0xFFFFFF;"
WITH_RANK = "mov.b32 %s, %r9;"


def hazard(before, cure, after, error, **geometry):
    return before, cure, after, error, {"threads": 64, "grid": 2, "shared_bytes": 4104, **geometry}


def over_an_mbarrier(access):
    before = f"{INITIALISE} @%p0 mbarrier.init.shared.b64 [%s+8], 1;"
    return hazard(before, INVALIDATE, f"fence.proxy.async; bar.sync 0; {access}", IllegalOperation, threads=128)


def over_a_in_registers(before, cure, write):
    return hazard(before, cure, write + COMMIT + WGMMA_WAIT, OperandInFlight, threads=128)


def without_the_rank(access, error=IllegalOperation):
    """In the CTA of rank 1, the masked address is one of the other CTA."""
    before = f"{INITIALISED_FOR_PEER} {RANKLESS}"
    return hazard(before, WITH_RANK, f"{access} {CLUSTER_BARRIER}", error, cluster=2)


HAZARDS = {
    "read of another warp's write": hazard(WRITE, "bar.sync 0;", READ, ReadBeforeWait),
    "write over another warp's read": hazard(READ, "bar.sync 0;", WRITE, OverwrittenInUse),
    "write over another warp's write": hazard(WRITE, "bar.sync 1, 64;", "st.shared.b8 [%r1+3], 0;", OverwrittenInUse),
    "read of a cp.async": hazard(
        "cp.async.ca.shared.global [%r0], [%data], 4; cp.async.commit_group;",
        "cp.async.wait_group 0;",
        f"bar.sync 0; {READ}",
        ReadBeforeWait,
    ),
    "read of a TMA load": hazard(f"{INITIALISE} bar.sync 0; {LOAD}", wait("%s+4096", 0), READ, ReadBeforeWait),
    "refill after an ordinary read": hazard(
        f"{INITIALISE} {READ}", "fence.proxy.async;", f"bar.sync 0; {LOAD} {wait('%s+4096', 0)}", MissingProxyFence
    ),
    "fence by one lane of the writers": hazard(
        f"{FIRST_THREAD} {WRITE} setp.eq.u32 %p1, %laneid, 0; @%p1 fence.proxy.async;",
        "@!%p1 fence.proxy.async;",
        f"bar.sync 0; {STORE} cp.async.bulk.wait_group.read 0;",
        MissingProxyFence,
    ),
    "write under a store that another warp waited for": hazard(
        f"{FIRST_THREAD} {STORE} cp.async.bulk.wait_group.read 0;", "bar.sync 0;", WRITE, OverwrittenInUse
    ),
    "exit under a store": hazard(FIRST_THREAD + STORE, "cp.async.bulk.wait_group.read 0;", "", PrematureExit),
    "exit under a load": hazard(f"{INITIALISE} bar.sync 0; {LOAD}", wait("%s+4096", 0), "", PrematureExit),
    "wgmma of an ordinary write": hazard(
        WRITE, "fence.proxy.async;", f"bar.sync 0; {WGMMA} {WGMMA_WAIT}", MissingProxyFence, threads=128
    ),
    "write under wgmma": hazard(WGMMA, WGMMA_WAIT, WRITE, OverwrittenInUse, threads=128),
    "copy of an accumulator": hazard(
        f"{WGMMA} mov.b32 %r8, %r5;", WGMMA_WAIT, "add.f32 %r8, %r8, %r8;", AccumulatorInFlight, threads=128
    ),
    "store of an accumulator": hazard(
        WGMMA, WGMMA_WAIT, "st.global.b32 [%data], %r4;", AccumulatorInFlight, threads=128
    ),
    "move over A": over_a_in_registers(WGMMA_OF_REGISTERS, WGMMA_WAIT, "mov.b32 %r13, %t;"),
    "ldmatrix over A": over_a_in_registers(
        WGMMA_OF_REGISTERS, WGMMA_WAIT, f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {A_REGISTERS}, [%s];"
    ),
    "write over A after a wait that precedes the commit": over_a_in_registers(
        WGMMA_OF_REGISTERS.replace(COMMIT, ""), COMMIT, f"{WGMMA_WAIT} add.u32 %r10, %t, 1;"
    ),
    "write over A of the group that a wait leaves running": over_a_in_registers(
        WGMMA_OF_REGISTERS, COMMIT, "wgmma.wait_group.sync.aligned 1; add.u32 %r11, %t, 1;"
    ),
    "write over A by one thread": over_a_in_registers(
        FIRST_THREAD + WGMMA_OF_REGISTERS, "setp.eq.u32 %p0, %t, 128;", "@%p0 add.u32 %r12, %t, 1;"
    ),
    "exit before a peer's arrival": hazard(
        INITIALISED_FOR_PEER + SIGNAL_PEER, wait("%s+4096", 0), "", PrematureExit, cluster=2
    ),
    "multicast over a peer's read": hazard(
        f"{INITIALISED_FOR_PEER} {READ} fence.proxy.async; bar.sync 0; {EXPECT}",
        CLUSTER_BARRIER,
        f"""setp.eq.and.u32 %p1, %cluster_ctarank, 0, %p0;
        @%p1 {BULK_LOAD}.multicast::cluster [%s], [%data], 256, [%s+4096], 3; {wait("%s+4096", 0)}""",
        (OverwrittenInUse, ReadBeforeWait),
        cluster=2,
    ),
    "peer's use of an unfenced mbarrier": hazard(
        INITIALISE,
        "fence.mbarrier_init.release.cluster;",
        f"{CLUSTER_BARRIER} {SIGNAL_PEER} {CLUSTER_BARRIER}",
        IllegalOperation,
        cluster=2,
    ),
    "phase that nobody saw": hazard(
        f"{INITIALISE} bar.sync 0; @%p0 mbarrier.arrive.shared.b64 _, [%s+4096];",
        wait("%s+4096", 0) + "bar.sync 0;",
        "@%p0 mbarrier.arrive.shared.b64 _, [%s+4096];",
        IllegalOperation,
    ),
    "barrier that one warp skips": hazard(
        "setp.lt.u32 %p1, %t, 32;", "@!%p1 bar.arrive 3, 64;", "@%p1 bar.sync 3, 64;", Deadlock
    ),
    "access before the previous grid ends": hazard(
        "", "griddepcontrol.wait;", "ld.global.b32 %r2, [%data];", MissingGridWait, dependent=True
    ),
    "TMA load over an mbarrier": over_an_mbarrier(LOAD + wait("%s+4096", 0)),
    "TMA store of an mbarrier": over_an_mbarrier(f"{STORE} cp.async.bulk.wait_group.read 0;"),
    "wgmma of an mbarrier": over_an_mbarrier(WGMMA + WGMMA_WAIT),
    "write over an mbarrier": over_an_mbarrier(WRITE),
    "read of an mbarrier": over_an_mbarrier(READ),
    "mbarrier under a TMA load": hazard(
        f"{INITIALISE} bar.sync 0; {LOAD}",
        wait("%s+4096", 0),
        "@%p0 mbarrier.init.shared.b64 [%s+8], 1;" + wait("%s+4096", 0),
        OverwrittenInUse,
    ),
    "mbarrier over another warp's read": hazard(
        FIRST_THREAD + READ, "bar.sync 0;", "@%p0 mbarrier.init.shared.b64 [%s+8], 1;", OverwrittenInUse
    ),
    "write that may precede mbarrier.inval": hazard(
        f"{FIRST_THREAD} @%p0 mbarrier.init.shared.b64 [%s+8], 1; bar.sync 0; {INVALIDATE}",
        "bar.sync 0;",
        "setp.eq.u32 %p1, %t, 128; @%p1 st.shared.b32 [%s+8], 0;",
        (IllegalOperation, OverwrittenInUse),
        threads=256,
    ),
    "read without the rank": without_the_rank("ld.shared.b32 %r2, [%s];"),
    "ldmatrix without the rank": without_the_rank("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r2}, [%s];"),
    "wait without the rank": without_the_rank(wait("%s+4096", 1)),
    "arrival without the rank": without_the_rank("@%p0 mbarrier.arrive.shared.b64 _, [%s+4096];"),
    "TMA store without the rank": without_the_rank(f"{STORE} cp.async.bulk.wait_group.read 0;"),
    "TMA load without the rank": without_the_rank(
        f"{EXPECT.replace('%s', '%r9')} @%p0 {BULK_LOAD} [%s], [%data], 256, [%r9+4096]; {wait('%r9+4096', 0)}"
    ),
    "cluster-wide arrival without the rank": without_the_rank(
        f"@%p0 mbarrier.arrive.shared::cluster.b64 _, [%s+4096]; {wait('%r9+4096', 0)}", (IllegalOperation, Deadlock)
    ),
    "one barrier with two thread counts": hazard(
        "setp.lt.u32 %p1, %t, 128; @%p1 bar.sync 1, 128;",
        "bar.sync 0;",
        "@!%p1 bar.sync 1, 256;",
        IllegalOperation,
        threads=384,
    ),
    "one barrier for two warpgroups": hazard(
        "setp.lt.u32 %p1, %t, 128; @%p1 bar.sync 1, 128;",
        "bar.sync 0;",
        "@!%p1 bar.sync 1, 128;",
        IllegalOperation,
        threads=256,
    ),
}


def run(body, seed=0, **geometry):
    with simulated_gpu(seed=seed) as gpu:
        launch(gpu, kernel(OWN_WORD + OTHER_WARPS_WORD + body, "data"), [torch.zeros(64)], **geometry)


@pytest.mark.parametrize("name", HAZARDS)
def test_a_hazard_is_reported_and_its_cure_accepted(name):
    before, cure, after, error, geometry = HAZARDS[name]
    for seed in SEEDS:
        run(before + cure + after, seed, **geometry)
        with pytest.raises(error):
            run(before + after, seed, **geometry)


@pytest.mark.parametrize("load", ["ld.global.nc.b32", "ldu.global.b32"])
def test_a_dependent_launch_may_load_non_coherently_only_from_the_kernels_own_tables(load):
    body = f"griddepcontrol.wait; {load} %r2, [%data];"
    run(body)
    with pytest.raises(MissingGridWait, match="non-coherent"):
        run(body, dependent=True)
    data = torch.zeros(1, dtype=torch.int32)
    ptx = kernel(f"griddepcontrol.wait; {load} %r2, [table+4]; st.global.b32 [%data], %r2;", "data")
    with simulated_gpu() as gpu:
        launch(gpu, ptx.replace(".visible", ".global .b32 table[2] = {5, 7}; .visible"), [data], dependent=True)
    assert data.item() == 7


@pytest.mark.parametrize("mn_major", [0, 1])
@pytest.mark.parametrize(("code", "span"), [(1, 128), (2, 64), (3, 32)])
def test_a_swizzled_descriptor_keeps_to_its_pattern(code, span, mn_major):
    def multiply(shift, stride):
        descriptor = code << 62 | stride >> 4 << 32 | span << 16 | shift >> 4
        body = WGMMA.replace("wgmma.fence", f"add.u64 %d0, %d0, {descriptor}; wgmma.fence")
        run(body.replace("1, 1, 0, 0", f"1, 1, {mn_major}, {mn_major}") + WGMMA_WAIT, threads=128, shared_bytes=16384)

    pattern = 8 * span
    multiply(pattern, pattern)
    if not mn_major:
        multiply(span - 32, pattern)  # the last K step of a row
    for shift, stride in [(span, pattern), (4 * span, pattern), (span - 16, pattern), (0, pattern + span)]:
        with pytest.raises(IllegalOperation, match="middle of the"):
            multiply(shift, stride)


def test_a_deadlock_names_the_wait_and_what_it_lacks():
    ptx = kernel(f"{INITIALISE} bar.sync 0; {EXPECT}\n{wait('%s+4096', 0)}")
    line = next(number for number, text in enumerate(ptx.splitlines(), 1) if "try_wait" in text)
    with (
        simulated_gpu() as gpu,
        pytest.raises(Deadlock, match=rf"line {line}: mbarrier.try.*\n.*0 arrivals and 256 bytes"),
    ):
        launch(gpu, ptx, [], shared_bytes=4104)


def test_a_peek_at_an_mbarrier_fails_without_blocking():
    result = torch.ones(1, dtype=torch.int32)
    peek = "mbarrier.try_wait.parity.shared.b64 %p1, [%s+4096], 0; selp.b32 %r2, 1, 0, %p1; st.global.b32 [%out], %r2;"
    with simulated_gpu() as gpu:
        launch(gpu, kernel(f"{INITIALISE} bar.sync 0; {peek}", "out"), [result], shared_bytes=4104)
    assert result.item() == 0


def test_the_seed_decides_the_order_and_repeats_it():
    take_a_ticket = """rem.u32 %r0, %t, 128; setp.ne.u32 %p0, %r0, 0; bar.sync 0, 384; @%p0 ret;
        atom.global.add.u32 %r1, [%out], 1; mad.wide.u32 %d0, %r1, 4, %out; st.global.b32 [%d0+4], %t;"""

    def order(seed):
        tickets = torch.zeros(4, dtype=torch.int32)
        with simulated_gpu(seed=seed) as gpu:
            launch(gpu, kernel(take_a_ticket, "out"), [tickets], threads=384)
        return tuple(tickets[1:].tolist())

    orders = [order(seed) for seed in range(12)]
    assert len(set(orders)) > 3 and all(sorted(found) == [0, 128, 256] for found in orders)
    assert orders == [order(seed) for seed in range(12)]
