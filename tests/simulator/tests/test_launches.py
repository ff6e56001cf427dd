"""The driver's refusals, bounds, poison, control flow and counters."""

import mmap
from itertools import product
from operator import floordiv

import pytest
import torch

from cute_kernels.layouts.tensor_map import TiledMap
from tests.simulator import InvalidLaunch, Misaligned, OutOfBounds, UnsupportedInstruction, simulated_gpu

from .harness import kernel, launch

# %r0 is the thread's number in the grid, and %d0 its word of `out`.
PLACE = "mad.lo.u32 %r0, %ctaid.x, %ntid.x, %t; mad.wide.u32 %d0, %r0, 4, %out;"


def run(body, out=None, arch="sm_90a", directives="", **geometry):
    with simulated_gpu(arch) as gpu:
        out = torch.zeros(1024) if out is None else out
        return launch(gpu, kernel(PLACE + body, "out", arch, directives), [out], **geometry)


@pytest.mark.parametrize(
    ("body", "options", "error", "message"),
    [
        ("frobnicate.b32 %r1, %r0;", {}, UnsupportedInstruction, "PTX line 10: frobnicate"),
        ("add.sat.s32 %r1, %r0, 1;", {}, UnsupportedInstruction, "add.sat"),
        ("wgmma.fence.sync.aligned;", {"arch": "sm_100a"}, UnsupportedInstruction, "sm_100a has no wgmma"),
        ("", {"arch": "sm_120a", "shared_bytes": 101377}, InvalidLaunch, "101376"),
        ("", {"directives": ".reqntid 64, 1, 1"}, InvalidLaunch, "reqntid"),
        ("", {"grid": 3, "cluster": 2}, InvalidLaunch, "whole clusters"),
        ("", {"grid": (2, 3, 2), "cluster": (1, 2, 1)}, InvalidLaunch, "whole clusters"),
        ("", {"grid": (1, 65536, 1)}, InvalidLaunch, "65535"),
        ("", {"grid": 2, "cluster": 2, "directives": ".reqnctapercluster 1, 2"}, InvalidLaunch, "reqnctapercluster"),
        ("ld.global.b32 %r1, [%d0+3972];", {}, OutOfBounds, "4096 to 4100"),
        ("st.global.b32 [%d0+-4], 0;", {}, OutOfBounds, "-4 to 0"),
        ("ld.global.v2.b32 {%r1, %r2}, [%d0];", {}, Misaligned, "multiple of 8"),
        ("st.shared.b32 [%s+64], 0;", {"shared_bytes": 64}, OutOfBounds, "64 to 68"),
        ("ld.shared.b32 %r1, [%s+2];", {"shared_bytes": 64}, Misaligned, "multiple of 4"),
    ],
)
def test_refusals(body, options, error, message):
    with pytest.raises(error, match=message):
        run(body, **options)


def test_ptx_for_another_architecture_is_refused():
    with simulated_gpu("sm_120a") as gpu, pytest.raises(InvalidLaunch, match="compiled for sm_90a"):
        launch(gpu, kernel(""), [])


def test_float32_parameters_are_read_anew_by_each_launch():
    body = "ld.param.f32 %r1, [a]; ld.param.b32 %r2, [b]; fma.rn.f32 %r1, %r1, 0f40000000, %r2; st.f32 [%out], %r1;"
    ptx, out = kernel(body, "out").replace("test(", "test(.param .f32 a, .param .f32 b, "), torch.zeros(1)
    with simulated_gpu() as gpu:
        for a, b in ((1.5, 0.25), (-4.0, 0.5)):
            launch(gpu, ptx, [a, b, out])
            assert out.item() == 2 * a + b


def test_a_tensor_map_needs_an_aligned_slot_and_address():
    description = TiledMap(element="float32", extents=(4,), strides=(), element_strides=(1,), box=(4,))
    memory = torch.zeros(128)
    slot = memory.data_ptr() + -memory.data_ptr() % 128
    with simulated_gpu() as gpu:
        for slot_offset, address in ((64, 4096), (0, 4104)):
            with pytest.raises(Misaligned):
                gpu.encode(slot + slot_offset, description, address)


def test_the_gaps_of_a_view_may_be_read_but_not_written():
    view = torch.zeros(4, 12)[:, :8]
    run("ld.global.b32 %r1, [%d0];", view)
    run("setp.lt.u32 %p0, %t, 8; @%p0 st.global.b32 [%d0+48], 0f3F800000;", view)
    assert view.sum(dim=1).tolist() == [0, 8, 0, 0]
    with pytest.raises(OutOfBounds, match="gap"):
        run("st.global.b32 [%d0], 0;", view)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_what_was_never_written_is_nan(dtype):
    for body in ("", "ld.shared.b32 %r1, [%s];"):
        out = torch.zeros(32).view(dtype)
        run(f"{body} st.global.b32 [%d0], %r1;", out, shared_bytes=4)
        assert out.isnan().all()
    with simulated_gpu() as gpu:
        assert gpu.empty((3, 5), (1, 3), dtype, torch.device("cpu")).isnan().all()


def test_only_the_chosen_blocks_run_and_huge_tensors_stay_untouched():
    out = torch.frombuffer(mmap.mmap(-1, 2**33 + 1024), dtype=torch.int32)
    with simulated_gpu(only_blocks=lambda geometry: [geometry.grid - 1]) as gpu:
        record = launch(gpu, kernel(PLACE + "st.global.b32 [%d0], %t;", "out"), [out], grid=2**24 + 2, threads=128)
    assert out[-256:].tolist() == [0] * 128 + list(range(128))
    assert record.instructions["st.global.b32"] == 4


@pytest.mark.parametrize("cluster", [1, 2], ids=["batched", "by warpgroup"])
def test_lanes_loop_apart_and_meet_again(cluster):
    """Each thread counts its Collatz steps, and swaps the count with a neighbour. The loop has two back edges."""
    body = """add.u32 %r1, %r0, 1; mov.u32 %r2, 0; bra test;
        done: shfl.sync.bfly.b32 %r2, %r2, 1, 31, -1; st.global.b32 [%d0], %r2; ret;
        odd: mad.lo.u32 %r1, %r1, 3, 1;
        test: setp.eq.u32 %p0, %r1, 1; @%p0 bra done;
        add.u32 %r2, %r2, 1; and.b32 %r3, %r1, 1; setp.ne.u32 %p1, %r3, 0; @%p1 bra odd;
        shr.u32 %r1, %r1, 1; bra test;"""

    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    out = torch.zeros(320, dtype=torch.int32)
    record = run(body, out, grid=2, threads=160, cluster=cluster)
    assert out.tolist() == [steps((thread ^ 1) + 1) for thread in range(320)]
    assert record.count("shfl") == 10


@pytest.mark.parametrize("cluster", [(1, 1, 1), (2, 1, 1), (2, 3, 1), (1, 3, 2)])
def test_ctas_know_their_place_in_three_dimensions(cluster):
    names = [f"%{stem}.{axis}" for stem in ("clusterid", "cluster_ctaid", "nclusterid") for axis in "xyz"]
    body = """mad.lo.u32 %r0, %ctaid.z, %nctaid.y, %ctaid.y; mad.lo.u32 %r0, %r0, %nctaid.x, %ctaid.x;
        mad.wide.u32 %d0, %r0, 44, %out;"""
    body += "".join(
        f"st.global.b32 [%d0+{4 * n}], {name};" for n, name in enumerate([*names, "%cluster_ctarank", "%s"])
    )
    grid, out = (4, 3, 2), torch.zeros(2, 3, 4, 11, dtype=torch.int32)
    run(body, out, grid=grid, cluster=cluster)
    for place in product(*map(range, grid)):
        which, (x, y, z) = zip(*map(divmod, place, cluster))
        counts, rank = map(floordiv, grid, cluster), x + cluster[0] * (y + cluster[1] * z)
        assert out[place[::-1]].tolist() == [*which, x, y, z, *counts, rank, rank << 24 | 1024]


def test_each_cta_of_a_batch_has_its_own_shared_memory_and_barrier():
    body = """mad.lo.u32 %r1, %t, 4, %s; xor.b32 %r2, %r1, 128; mov.u32 %r3, %ctaid.x;
        again: st.shared.b32 [%r1], %r0; bar.sync 0; ld.shared.b32 %r0, [%r2]; bar.sync 0;
        setp.ne.u32 %p0, %r3, 0; sub.u32 %r3, %r3, 1; @%p0 bra again;
        st.global.b32 [%d0], %r0;"""
    out = torch.zeros(256, dtype=torch.int32)
    run(body, out, grid=4, threads=64, shared_bytes=256)
    assert out.tolist() == [thread if thread // 64 % 2 else thread ^ 32 for thread in range(256)]


@pytest.mark.parametrize(
    ("access", "pitch", "extra_wavefronts"),
    [
        ("ld.shared.b32 %r2, [%r1]", 4, 0),
        ("ld.shared.b32 %r2, [%r1]", 0, 0),
        ("ld.shared.b32 %r2, [%r1]", 8, 1),
        ("ld.shared.b32 %r2, [%r1]", 128, 31),
        ("ld.shared.b32 %r2, [%r1]", 132, 0),
        ("st.shared.b16 [%r1], 0", 2, 0),
        ("st.shared.v2.b32 [%r1], {0, 0}", 8, 0),
        ("st.shared.v4.b32 [%r1], {0, 0, 0, 0}", 16, 0),
        ("st.shared.v4.b32 [%r1], {0, 0, 0, 0}", 32, 4),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r2, %r3}, [%r1]", 128, 14),
        ("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r1], {%t, %t, %t, %t}", 144, 0),
    ],
)
def test_bank_conflicts(access, pitch, extra_wavefronts):
    record = run(f"mad.lo.u32 %r1, %t, {pitch}, %s; {access};", grid=3, shared_bytes=8192)
    opcode = access.split(".")[0] if "matrix" in access else access[:9]
    assert record.bank_conflicts == {opcode: 3 * extra_wavefronts}
