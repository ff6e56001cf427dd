"""The smallest tcgen05 kernels: each fault beside its cure, and the layouts that no other compiler's kernel shows."""

import pytest
import torch

from cute_kernels.layouts.tensor_map import TiledMap
from tests.simulator import (
    Deadlock,
    IllegalOperation,
    InvalidLaunch,
    Misaligned,
    MissingProxyFence,
    MissingThreadSyncFence,
    OutOfBounds,
    OverwrittenInUse,
    PrematureExit,
    SharedMemoryRace,
    TensorMemoryLeak,
    TensorMemoryRace,
    UnsupportedInstruction,
    simulated_gpu,
)

from .harness import kernel, launch, wait

SEEDS = range(6)
FULL, DONE, FREE, ADDRESS = (f"%s+{16384 + 8 * slot}" for slot in range(4))
BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
ALLOCATE = f"@%p1 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [{ADDRESS}], 32;"
DEALLOCATE = "@%p1 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r0, 32;"
RELINQUISH = "@%p1 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
LOAD, LOADED = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r2}, [%r1];", "tcgen05.wait::ld.sync.aligned;"
STORE, STORED = "tcgen05.st.sync.aligned.32x32b.x1.b32 [%r1], {%t};", "tcgen05.wait::st.sync.aligned;"
COMMIT = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster"
CLUSTER_BARRIER = "barrier.cluster.arrive; barrier.cluster.wait;"
FILL = f"""@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [{FULL}], 4096;
    @%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%s], [%data], 4096, [{FULL}];"""

# Warp 4 (%p1) allocates and its first thread (%p0) issues. %r0 is the allocation, and %r1 each warp's quarter of it.
ROLES = f"""setp.eq.u32 %p0, %t, 128; setp.ge.u32 %p1, %t, 128;
    @%p0 mbarrier.init.shared.b64 [{FULL}], 1; @%p0 mbarrier.init.shared.b64 [{DONE}], 1;
    @%p0 mbarrier.init.shared.b64 [{FREE}], 2; fence.mbarrier_init.release.cluster;"""
START = f"""{ROLES} {ALLOCATE} {CLUSTER_BARRIER}
    ld.shared.b32 %r0, [{ADDRESS}]; and.b32 %r1, %t, 96; mad.lo.u32 %r1, %r1, 65536, %r0;"""
END = f"{LOADED} {STORED} {BEFORE} bar.sync 0; {DEALLOCATE}"


def instruction(rows=128, columns=8, types=1, mn_major=0):
    return 1 << 4 | types << 7 | types << 10 | mn_major << 15 | columns // 8 << 17 | rows // 16 << 24


def matrix(swizzle=0, leading=128, stride=256):
    return leading >> 4 << 16 | stride >> 4 << 32 | 1 << 46 | swizzle << 61


def multiply(form=None, operand=None, kind="f16", accumulate=0, target="%r0"):
    """Both factors start at the first byte of shared memory."""
    return f"""bfe.u32 %r3, %s, 4, 14; cvt.u64.u32 %d0, %r3; add.u64 %d0, %d0, {operand or matrix()};
        @%p0 tcgen05.mma.cta_group::1.kind::{kind} [{target}], %d0, %d0, {form or instruction()}, {accumulate};"""


def commit(barrier=DONE):
    return f"@%p0 {COMMIT}.b64 [{barrier}];"


def finished(product=None, parity=0):
    return f"{product or multiply()} {commit()} {wait(DONE, parity)}"


def readers(code):
    return f"{{ @%p1 bra skip; {code} skip: }}"


def run(body, seed=0, data=None, **geometry):
    data = torch.zeros(4096, dtype=torch.int32) if data is None else data
    with simulated_gpu("sm_100a", seed=seed) as gpu:
        ptx = kernel(body, "data", arch="sm_100a")
        return launch(gpu, ptx, [data], **{"threads": 160, "shared_bytes": 16416, **geometry})


def hazard(before, cure, after, error, match=None, **geometry):
    return START + before + cure + after + END, START + before + after + END, error, match, geometry


def mistake(right, wrong, error, match, body=START + "{}" + END):
    return body.replace("{}", right), body.replace("{}", wrong), error, match, {}


def bad_product(match, right=None, **fields):
    return mistake(finished(right), finished(multiply(**fields)), IllegalOperation, match)


READ = f"{finished()} {AFTER} {readers(LOAD)}"
AGAIN = finished(parity=1)
TF32 = {"kind": "tf32", "form": instruction(types=2, mn_major=3)}
WIDE_ATOMS = matrix(1, 1024, 512)
HALF_LOAD = "tcgen05.ld.sync.aligned.16x64b.x1.b32 {%r2}, [%r1+"
DEPENDENTS = "griddepcontrol.launch_dependents;"
LIFETIME = f"{ROLES} {{}} bar.sync 0; ld.shared.b32 %r0, [{ADDRESS}]; {DEALLOCATE}"

FAULTS = {
    "another warp's quarter": mistake(LOAD, LOAD.replace("%r1", "%r0"), OutOfBounds, "reaches only lanes"),
    "past the quarter": mistake(f"{HALF_LOAD}0x100000];", f"{HALF_LOAD}0x180000];", OutOfBounds, "reaches only lanes"),
    "between its halves": mistake(f"{HALF_LOAD}0];", f"{HALF_LOAD}0x80000];", Misaligned, "starts at lane"),
    "past the allocation": mistake(*(LOAD.replace("%r1", f"%r1+{n}") for n in (31, 32)), OutOfBounds, "allocation"),
    "read before the commit's barrier": hazard(
        multiply() + commit(), wait(DONE, 0), f"bar.sync 0; {AFTER} {LOAD} {wait(DONE, 0)}", TensorMemoryRace, "no wait"
    ),
    "read of an MMA after the commit": mistake(
        f"{finished(multiply() + multiply(accumulate=1))} bar.sync 0; {AFTER} {LOAD}",
        f"{finished()} {multiply(accumulate=1)} bar.sync 0; {AFTER} {LOAD}",
        TensorMemoryRace,
        "no wait",
    ),
    "overwritten before it is read": hazard(
        f"{finished()} bar.sync 0; {AFTER} {readers(LOAD)} {LOADED} {BEFORE}",
        "bar.sync 0;",
        AFTER + AGAIN,
        TensorMemoryRace,
        "no wait",
    ),
    "overwritten under a load": hazard(
        READ, LOADED, f"{BEFORE} bar.sync 0; {AFTER} {AGAIN}", TensorMemoryRace, "no wait"
    ),
    "load under a store": hazard(readers(STORE), STORED, readers(LOAD), TensorMemoryRace, "no wait"),
    "MMAs of two shapes": mistake(
        finished(multiply() + multiply()),
        finished(multiply() + multiply(instruction(columns=16))),
        TensorMemoryRace,
        "no wait",
    ),
    "no fence before a load": hazard(finished(), AFTER, LOAD, MissingThreadSyncFence, "after_thread_sync"),
    "a fence ahead of the wait": hazard(AFTER + finished(), AFTER, LOAD, MissingThreadSyncFence, "after_thread_sync"),
    "no fence after a load": hazard(
        READ + LOADED, BEFORE, f"bar.sync 0; {AFTER} {AGAIN}", MissingThreadSyncFence, "before_thread_sync"
    ),
    "no fence before an MMA": hazard(
        f"{READ} {LOADED} {BEFORE} bar.sync 0;", AFTER, AGAIN, MissingThreadSyncFence, "after_thread_sync"
    ),
    "stage refilled before the commit": mistake(
        finished() + FILL + wait(FULL, 0),
        multiply() + FILL + commit() + wait(DONE, 0) + wait(FULL, 0),
        SharedMemoryRace,
        "TMA load",
    ),
    "stage refilled before the commit's barrier": hazard(
        multiply() + commit(), wait(DONE, 0), FILL + wait(FULL, 0) + wait(DONE, 0), OverwrittenInUse, "the MMAs"
    ),
    "MMA of an ordinary write": hazard(
        "@%p0 st.shared.b32 [%s], 0;", "fence.proxy.async;", finished(), MissingProxyFence
    ),
    "exit under a peer's commit": hazard(
        f"@%p0 {COMMIT}.multicast::cluster.b64 [{FREE}], 3; {finished()}",
        wait(FREE, 0),
        CLUSTER_BARRIER,
        PrematureExit,
        "commit",
        grid=2,
        cluster=2,
    ),
    "exit under its own commit": hazard(commit(), wait(DONE, 0), "", PrematureExit, "the MMAs"),
    "not freed at exit": mistake(DEALLOCATE, "", TensorMemoryLeak, "32 columns", START + "{}"),
    "freed twice": mistake("", DEALLOCATE, IllegalOperation, "no allocation"),
    "freed under an MMA": hazard(multiply() + commit(), wait(DONE, 0), "", TensorMemoryRace, "dealloc"),
    "freed under a load": mistake(
        "bar.sync 0;", "", (TensorMemoryRace, OutOfBounds), None, f"{START} {LOAD} {LOADED} {BEFORE} {{}} {DEALLOCATE}"
    ),
    "48 columns": mistake(ALLOCATE, ALLOCATE.replace(" 32;", " 48;"), IllegalOperation, "not 48", LIFETIME),
    "a larger allocation": mistake("", ALLOCATE.replace(" 32;", " 64;"), IllegalOperation, "follows one of 32"),
    "more than there is": mistake(ALLOCATE, ALLOCATE * 17, Deadlock, "tcgen05.alloc", LIFETIME),
    "no permit": mistake(ALLOCATE + RELINQUISH, RELINQUISH + ALLOCATE, IllegalOperation, "relinquish", LIFETIME),
    "dependents that may allocate first": mistake(
        f"{ALLOCATE} bar.sync 0; {DEPENDENTS}", ALLOCATE + DEPENDENTS, IllegalOperation, "dependent grid", LIFETIME
    ),
    "a pair of CTAs": mistake("", RELINQUISH.replace("::1", "::2"), UnsupportedInstruction, "pairs"),
    "256 rows": bad_product("M = 256", form=instruction(rows=256)),
    "no columns": bad_product("N = 0", form=instruction(columns=0)),
    "types of another kind": bad_product("one type of kind::f16", form=instruction(types=2)),
    "a reserved bit": bad_product("reserved", form=instruction() | 1 << 23),
    "a float16 accumulator": bad_product("float32", form=instruction() ^ 1 << 4),
    "wgmma's matrix descriptor": bad_product("bits 46 to 48", operand=matrix() ^ 1 << 46),
    "an unknown swizzle": bad_product("swizzle code", operand=matrix(3)),
    "a start in mid-pattern": bad_product("middle of the", operand=matrix(2, 16, 1024) + 8),
    "MN-major TF32 in 16-byte atoms": bad_product(
        "32-byte atoms", multiply(operand=WIDE_ATOMS, **TF32), operand=matrix(2, 1024, 1024), **TF32
    ),
    "32-byte atoms for bfloat16": bad_product("32-byte atoms", operand=WIDE_ATOMS),
    "128 rows from lane 16": bad_product(
        "lane 16", multiply(instruction(rows=64), target="%r0+0x100000"), target="%r0+0x100000"
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_reported_and_its_cure_accepted(name):
    right, wrong, error, match, geometry = FAULTS[name]
    for seed in SEEDS:
        run(right, seed, **geometry)
        with pytest.raises(error, match=match):
            run(wrong, seed, **geometry)


def saving(count):
    """Each reader stores %r4 and up as a row of `data`."""
    stores = "".join(f"st.global.b32 [%d1+{4 * place}], %r{4 + place};" for place in range(count))
    return f"mad.wide.u32 %d1, %t, {4 * count}, %data; {stores}"


def registers(count):
    return "{" + ", ".join(f"%r{4 + place}" for place in range(count)) + "}"


def test_unwritten_columns_hold_nan():
    data = torch.zeros(128)
    run(START + readers(LOAD.replace("%r2", "%r4") + saving(1)) + END, data=data)
    assert data.isnan().all()


# CUTLASS's copy traits for two repeats: the (extent, stride) of each axis of the thread and then of the register,
# over cells that are numbered lane by lane.
@pytest.mark.parametrize(
    ("shape", "width", "thread_axes", "register_axes"),
    [
        ("16x32bx2", 4, [(16, 4), (2, 2)], [(2, 1)]),
        ("16x64b", 4, [(2, 32), (2, 1), (8, 4)], [(2, 2)]),
        ("16x128b", 8, [(4, 1), (8, 8)], [(2, 64), (2, 4)]),
        ("16x256b", 16, [(4, 2), (8, 16)], [(2, 1), (2, 128), (2, 8)]),
    ],
)
def test_a_load_spreads_its_cells_as_cutlass_says(shape, width, thread_axes, register_axes):
    fill = "".join(
        f"mad.lo.u32 %r2, %t, {width}, {column}; tcgen05.st.sync.aligned.32x32b.x1.b32 [%r1+{column}], {{%r2}};"
        for column in range(width)
    )
    count, half_offset = width // 2, ", 2" * (shape == "16x32bx2")
    load = f"tcgen05.ld.sync.aligned.{shape}.x2.b32 {registers(count)}, [%r1+0x100000]{half_offset};"
    data = torch.zeros(4, 32 * count, dtype=torch.int32)
    run(START + readers(fill + STORED + load + saving(count)) + END, data=data)
    extents, strides = zip(*reversed(register_axes + thread_axes))
    cells = torch.arange(16 * width).as_strided(extents, strides).flatten()
    assert torch.equal(data, cells + width * (32 * torch.arange(4)[:, None] + 16))


def test_unswizzled_products_add_up_and_are_counted():
    a = torch.randint(-3, 4, (128, 16), generator=torch.Generator().manual_seed(0)).float()
    data = a.bfloat16().view(16, 8, 2, 8).transpose(1, 2).contiguous().view(torch.float32).view(128, 8)  # 8x8 cores
    negated = multiply(instruction() | 1 << 13, accumulate=1)
    load = f"tcgen05.ld.sync.aligned.32x32b.x8.b32 {registers(8)}, [%r1];"
    body = FILL + wait(FULL, 0) + finished(multiply() + negated * 3) + AFTER + readers(load + saving(8))
    record = run(START + body + END, data=data)
    assert torch.equal(data, -2 * a @ a[:8].T)
    assert record.macs == 4 * 128 * 8 * 16


def test_tma_swizzles_32_byte_atoms_from_blackwell_on():
    source, seen = torch.arange(256.0).view(8, 32), torch.zeros(128, 2)
    shape = {"extents": (32, 8), "strides": (128,), "element_strides": (1, 1), "box": (32, 8)}
    arguments = [(TiledMap(element="float32", swizzle=128, swizzle_atom=32, **shape), source), seen]
    load = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    body = f"""{ROLES} bar.sync 0; @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [{FULL}], 1024;
        @%p0 {load} [%s], [%map, {{0, 0}}], [{FULL}]; {wait(FULL, 0)}
        {readers("mad.lo.u32 %r2, %t, 8, %s; ld.shared.v2.b32 {%r4, %r5}, [%r2];" + saving(2))}"""
    with simulated_gpu("sm_100a") as gpu:
        launch(gpu, kernel(body, "map data", "sm_100a"), arguments, threads=160, shared_bytes=16416)
    row, atom = torch.arange(8)[:, None], torch.arange(4)
    assert torch.equal(seen.view(8, 4, 8), source.view(8, 4, 8)[row, atom ^ row % 4])  # CUTLASS's Swizzle<2, 5, 2>
    with simulated_gpu("sm_90a") as gpu, pytest.raises(InvalidLaunch, match="32-byte atoms"):
        launch(gpu, kernel(body, "map data"), arguments, threads=160, shared_bytes=16416)


@pytest.mark.parametrize(
    ("gpu", "targets"),
    [
        ("sm_100a", {"sm_100a", "sm_100f"}),
        ("sm_103a", {"sm_103a", "sm_103f", "sm_100f"}),
        ("sm_120a", {"sm_120a", "sm_120f"}),
        ("sm_121a", {"sm_121a", "sm_120f"}),
    ],
)
def test_a_gpu_runs_its_own_code_and_its_familys(gpu, targets):
    with simulated_gpu(gpu) as simulator:
        for target in ("sm_90a", "sm_100a", "sm_100f", "sm_103a", "sm_103f", "sm_120a", "sm_120f", "sm_121a"):
            if target in targets:
                assert launch(simulator, kernel("", arch=target), []).count("ret") == 1
            else:
                with pytest.raises(InvalidLaunch, match=f"compiled for {target}"):
                    launch(simulator, kernel("", arch=target), [])


@pytest.mark.parametrize("arch", ["sm_90a", "sm_121a"])
def test_other_families_have_no_tensor_memory(arch):
    with simulated_gpu(arch) as gpu, pytest.raises(UnsupportedInstruction, match="has no tcgen05"):
        launch(gpu, kernel(AFTER, arch=arch), [])
