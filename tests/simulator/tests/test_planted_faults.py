"""A good convolution kernel, broken in one place at a time. Each fault must be reported under every seed."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import cute_kernels as ck
from cute_kernels import planning
from cute_kernels.layouts.tensor_map import Im2colMap
from cute_kernels.problems.tasks import Forward
from cute_kernels.runtime import bind
from tests.simulator import (
    AccumulatorInFlight,
    Deadlock,
    IllegalOperation,
    MissingProxyFence,
    OperandInFlight,
    OutOfBounds,
    OverwrittenInUse,
    PrematureExit,
    ReadBeforeWait,
    RegisterBudget,
    SharedMemoryRace,
    simulated_gpu,
)

SEEDS = range(3)


def is_exact(seed, route="im2col", **faults):
    """One SM runs several tiles of more K steps than there are stages, so every buffer is used again."""
    generator = torch.Generator().manual_seed(0)
    x, w = (
        torch.randint(-2, 3, shape, generator=generator).bfloat16().contiguous(memory_format=torch.channels_last)
        for shape in ((3, 128, 19, 14), (128, 128, 3, 3))
    )
    task = Forward(ck.ConvProblem(x.shape, w.shape, padding=(1, 0)))
    with simulated_gpu(sm_count=1, seed=seed, **faults) as simulator:
        choices = (each for each in planning.choices(task, simulator.gpu) if each.route == route)
        choice = next(each for each in choices if not (each.kernel.halo and each.kernel.halo.resident))
        (result,) = bind(task, (x, w), choice=choice)((x, w))
    return torch.equal(result, F.conv2d(x.double(), w.double(), padding=(1, 0)).bfloat16())


def replacing(pattern, replacement=""):
    def edit(ptx):
        edited, count = re.subn(pattern, replacement, ptx)
        assert count, f"the kernel has no {pattern}"
        return edited

    return edit


def adding_bytes(change):
    arrival = r"(mbarrier\.arrive\.expect_tx\S*\s+\S+, \S+,) (\S+);"
    return replacing(arrival, rf"{{ .reg .b32 bytes; add.s32 bytes, \2, {change}; \1 bytes; }}")


def skipping_waits(role):
    """Passes every mbarrier wait of the producer, which is in warpgroup 0, or of the consumers."""
    test = {"producer": "lt", "consumer": "ge"}[role]
    skip = rf"{{ .reg .b32 me; mov.u32 me, %tid.x; setp.{test}.u32 \2, me, 128; @!\2 \1 }}"
    return replacing(r"(mbarrier\.try_wait\S*\s+([%\w]+),[^;]*;)", skip)


def adding_an_mbarrier(offset):
    def edit(ptx):
        memory = re.search(r"\.extern \.shared [^;]* ([\w$]+)\[\]", ptx)[1]
        extra = f"mbarrier.init.shared.b64 [{memory}+{offset}], 1;"
        return replacing(r"(?s)\A(.*?mbarrier\.init[^;]*;)", rf"\1 {extra}")(ptx)

    return edit


def shifting_descriptors(rows):
    product = r"(wgmma\.mma_async[^}]*\}),\s*(\S+),([^;]*;)"
    return replacing(product, rf"{{ .reg .b64 shifted; add.s64 shifted, \2, {8 * rows}; \1, shifted, \3 }}")


FAULTS = {
    "no wait for a full stage": (skipping_waits("consumer"), ReadBeforeWait),
    "no wait for an empty stage": (skipping_waits("producer"), (OverwrittenInUse, IllegalOperation)),
    "stage released under wgmma": (replacing(r"(wgmma\.wait_group\S*\s+)1;", r"\g<1>2;"), OverwrittenInUse),
    "no last wgmma wait": (replacing(r"wgmma\.wait_group\S*\s+0;"), (AccumulatorInFlight, OverwrittenInUse)),
    "no wgmma fence": (replacing(r"wgmma\.fence\S*;"), AccumulatorInFlight),
    "no proxy fence": (replacing(r"fence\.proxy\.async\S*;"), MissingProxyFence),
    "no barrier before the store": (replacing(r"bar\.sync\s+[%\w]+, 128;"), SharedMemoryRace),
    "no barrier after initialisation": (replacing(r"bar\.sync\s+0;"), IllegalOperation),
    "no wait between stores": (replacing(r"cp\.async\.bulk\.wait_group\.read\s+[1-9];"), OverwrittenInUse),
    "no wait for the last store": (replacing(r"cp\.async\.bulk\.wait_group\S*\s+0;"), PrematureExit),
    "no release": (replacing(r"mbarrier\.arrive\.shared[^;]*;"), Deadlock),
    "too many bytes expected": (adding_bytes(16), Deadlock),
    "too few bytes expected": (adding_bytes(-16), Deadlock),
    "an mbarrier among the tiles": (adding_an_mbarrier(4096), IllegalOperation),
    "a descriptor one row into its swizzle": (shifting_descriptors(1), IllegalOperation),
    "one barrier for both consumers": (replacing(r"(bar\.sync\s+)[%\w]+, 128;", r"\g<1>9, 128;"), IllegalOperation),
    "too many registers": (replacing(r"(setmaxnreg\.inc\S*\s+)\d+", r"\g<1>256"), RegisterBudget),
}


@pytest.mark.parametrize("seed", SEEDS)
def test_the_kernel_is_good(seed):
    assert is_exact(seed)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_ptx_is_reported(fault):
    edit, expected = FAULTS[fault]
    for seed in SEEDS:
        with pytest.raises(expected):
            is_exact(seed, edit_ptx=edit)


@pytest.mark.parametrize(
    "fault", ["no wait for a full stage", "no wait for an empty stage", "stage released under wgmma", "no proxy fence"]
)
def test_a_fault_in_a_halo_s_two_rings_is_reported(fault):
    edit, expected = FAULTS[fault]
    with pytest.raises(expected):
        is_exact(0, "halo", edit_ptx=edit)


def test_a_halo_that_reloads_its_fragments_under_a_running_wgmma_is_reported():
    with pytest.raises(OperandInFlight):
        is_exact(0, "halo", edit_ptx=replacing(r"(wgmma\.wait_group\S*\s+)1;", r"\g<1>7;"))


def in_the_im2col_map(change):
    return lambda description: (
        replace(description, **change(description)) if isinstance(description, Im2colMap) else description
    )


def test_a_wrong_swizzle_gives_a_wrong_result():
    assert not is_exact(0, edit_map=in_the_im2col_map(lambda good: {"swizzle": 0}))


def test_corners_in_the_wrong_order_are_reported():
    with pytest.raises(IllegalOperation, match="bounding box"):
        is_exact(0, edit_map=in_the_im2col_map(lambda good: {"lower": good.lower[::-1], "upper": good.upper[::-1]}))


def test_a_wrong_upper_corner_gives_a_wrong_result():
    assert not is_exact(0, edit_map=in_the_im2col_map(lambda good: {"upper": (0, good.upper[1])}))


def test_a_map_larger_than_its_tensor_is_reported():
    with pytest.raises(OutOfBounds):
        is_exact(0, edit_map=in_the_im2col_map(lambda good: {"extents": (*good.extents[:-1], good.extents[-1] + 1)}))
