"""The halo route, held bit for bit to float64 torch. Every input has NaN around it and in each of its gaps."""

from dataclasses import replace
from math import nan
from random import Random

import pytest
import torch

from cute_kernels import planning
from cute_kernels.epilogue import ACCUMULATOR as Y
from cute_kernels.epilogue import GATE, MEAN, SUM, Result, apply, operand, scalar
from cute_kernels.problems import ConvProblem
from cute_kernels.problems.tasks import Forward, InputGradient
from cute_kernels.problems.tensor_type import TensorType, dense_strides
from cute_kernels.runtime import bind
from tests.harness import (
    VIEWS,
    assert_exact,
    assert_one_rounding,
    guarded,
    on_gpu,
    random_normal,
    reference,
    task_inputs,
    viewed,
)
from tests.kernels.checks import halo_choice
from tests.kernels.test_reductions import with_norm

FUSED = {"bias": True, "residual": True, "activation": "relu"}
NORM = apply("max", Y * operand(0) + operand(1), 0.0)
ARCHITECTURES = pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])


def layer(channels, features, *taps, **options):
    """Its extents are for `resized` to choose."""
    groups = options.get("groups", 1)
    weight = (channels, features // groups) if options.get("transposed") else (features, channels // groups)
    return ConvProblem((2, channels, *[60] * len(taps)), (*weight, *taps), **options)


def resized(problem, batch, *extents, **changes):
    factors = tuple(TensorType((batch, each.shape[1]), "float32") for each in problem.prologue_operands)
    return replace(problem, input=(batch, problem.input[1], *extents), prologue_operands=factors, **changes)


def normed(problem, prologue=NORM):
    return replace(problem, prologue=prologue, prologue_operands=(TensorType(problem.input[:2], "float32"),) * 2)


def bordered(tensor):
    """Channels-last, with NaN beside every row, plane and image."""
    return guarded(
        tensor, dense_strides((len(tensor), -(-tensor.shape[1] // 8) * 8 + 8, *(n + 1 for n in tensor.shape[2:])), True)
    )


def check(gpu, task, choice, inputs=None, scalars=(), seed=0):
    inputs = inputs or [
        bordered(each) if at == 0 else each for at, each in enumerate(task_inputs(task, gpu.device, seed=seed))
    ]
    bound = bind(task, inputs, choice=choice)
    before = len(gpu.launches)
    kinds = getattr(task, "results", [Result(Y, "")])
    for actual, expected, kind in zip(bound(inputs, scalars), reference(task, inputs, scalars), kinds, strict=True):
        (assert_exact if kind.finish in (None, SUM) else assert_one_rounding)(actual, expected)
    for planned, ran in zip(bound.plan.launches, gpu.launches[before:]):
        if gpu.simulated and planned.spec == choice.kernel:
            assert not any(ran.bank_conflicts.values()) and ran.macs == planned.macs
    return bound.plan


# Each is one kernel, which then runs at several sizes and paddings.
KERNELS = {
    "resident": (Forward, layer(64, 64, 3, 3, **FUSED), {"resident": True, "pingpong": False, "tile_m": 256}),
    "turns": (Forward, layer(32, 32, 7, dilation=3, **FUSED), {"pingpong": True, "tile_m": 256}),
    "ring": (InputGradient, layer(136, 200, 3, 3), {"resident": False}),
    "multicast": (Forward, layer(136, 200, 3, 3, **FUSED), {"cluster": 2}),
    "sliding": (Forward, layer(32, 32, 3, 3, 3, bias=True), {"slides": True}),
    "sliding dgrad": (InputGradient, layer(16, 40, 2, 3, 2), {"slides": True}),
    "odd channels": (Forward, layer(35, 3, 2, 5, dilation=(3, 2), dtype="float16", bias=True), {}),
    "dilated depth": (InputGradient, layer(24, 24, 3, 2, 3, dilation=(2, 1, 3)), {}),
    "upsampling": (Forward, layer(64, 32, 4, 4, stride=2, transposed=True, **FUSED), {}),
    "groups of 8": (Forward, layer(72, 72, 3, 3, groups=9, **FUSED), {}),
    "prologue": (Forward, normed(layer(40, 32, 3, 3, bias=True)), {"route": "halo_fed"}),
    "upsampled part": (Forward, layer(104, 32, 3, 3, cat_at=64, cat_scales=(2, 1), **FUSED), {"route": "halo_fed"}),
}
RARER = {
    "long 1D": (InputGradient, layer(24, 72, 11, dilation=5), {"tile_m": 384}),
    "multicast dgrad": (InputGradient, layer(64, 64, 3, 3, 3), {"cluster": 2}),
    "multicast, phases": (Forward, layer(256, 128, 4, 4, stride=2, transposed=True, **FUSED), {"cluster": 2}),
    "multicast, prologue": (Forward, normed(layer(768, 192, 1)), {"route": "halo_fed", "cluster": 2, "tile_n": 192}),
    "sliding, 48 wide": (InputGradient, layer(40, 40, 3, 3, 3), {"slides": True}),
    "upsampling 1D": (Forward, layer(40, 24, 16, stride=8, transposed=True), {}),
    "upsampling 3D": (Forward, layer(16, 16, 3, 4, 4, stride=(1, 2, 2), transposed=True), {}),
    "strided dgrad": (InputGradient, layer(16, 48, 4, 3, stride=(2, 3), dilation=(3, 1)), {}),
    "temporal": (Forward, layer(96, 96, 3, 1, 1), {}),
    "one column": (Forward, layer(32, 16, 7, 1), {}),
    "groups of 12 to 20": (Forward, layer(60, 100, 5, groups=5, dilation=2, dtype="float16"), {}),
    "groups in 3D": (InputGradient, layer(48, 96, 3, 3, 3, groups=6), {}),
    "prologue, groups": (Forward, normed(layer(96, 96, 3, 3, groups=4)), {"route": "halo_fed"}),
    "prologue, sliding": (Forward, normed(layer(64, 16, 3, 3, 3, cat_at=32)), {"route": "halo_fed", "slides": True}),
    "prologue, 1D": (
        Forward,
        normed(layer(32, 32, 3, **FUSED)),
        {"route": "halo_fed", "tile_m": 256, "pingpong": True},
    ),
    "upsampled second part": (
        Forward,
        normed(layer(72, 48, 3, 3, cat_at=32, cat_scales=(1, 2))),
        {"route": "halo_fed"},
    ),
    "upsampled part, 1D": (Forward, layer(96, 64, 5, cat_at=64, cat_scales=(2, 1), dilation=3), {"route": "halo_fed"}),
    "upsampled part, 1x1": (Forward, layer(192, 64, 1, 1, cat_at=128, cat_scales=(2, 1)), {"route": "halo_fed"}),
    "upsampled part, sliding": (
        Forward,
        layer(64, 16, 3, 3, 3, cat_at=32, cat_scales=(1, (2, 1, 2))),
        {"route": "halo_fed", "slides": True},
    ),
    "prologue, 1x1": (Forward, normed(layer(64, 24, 1, 1)), {"route": "halo_fed"}),
    "prologue, upsampling": (Forward, normed(layer(32, 16, 4, 4, stride=2, transposed=True)), {"route": "halo_fed"}),
}


def sizes(random, problem):
    """One pixel, less than a tile, and ragged tiles; with no padding, uneven padding, or more than the taps reach."""
    largest = {1: (700,), 2: (21, 35), 3: (5, 18, 17)}[problem.rank]
    reaches = [(taps - 1) * dilation for taps, dilation in zip(problem.weight[2:], problem.dilation)]
    for extents in ([1] * problem.rank, [random.randint(2, 9) for _ in largest], largest):
        padding = []
        for extent, reach, stride in zip(extents, reaches, problem.stride):
            if problem.transposed:
                spare = min((extent - 1) * stride + reach, 2 * reach)
                padding.append((random.randint(0, spare // 2), random.randint(0, spare // 2)))
            else:
                before = random.randint(0, reach + 2)
                padding.append((before, max(random.randint(0, reach + 1), reach + 1 - extent - before)))
        yield resized(problem, random.randint(1, 2), *extents, padding=padding)


def check_sizes(arch, name, kind, problem, wanted):
    random = Random(name + arch)
    cluster = 1 if arch == "sm_120a" else wanted.get("cluster", 1)
    if arch != "sm_90a":  # its shared memory holds other tiles
        wanted = {field: value for field, value in wanted.items() if field == "route"}
    for seed, sized in enumerate(sizes(random, problem)):
        with on_gpu(arch, sm_count=cluster * random.randint(1, 3), seed=seed) as gpu:
            if seed == 0:
                choice = halo_choice(kind(problem), gpu, **(wanted | {"cluster": cluster}))
            check(gpu, kind(sized), choice, seed=seed)


@pytest.mark.sampled(default=3, ci=10)
@ARCHITECTURES
@pytest.mark.parametrize("name", KERNELS)
def test_one_kernel_serves_every_size_and_padding(name, arch):
    check_sizes(arch, name, *KERNELS[name])


@pytest.mark.slow
@pytest.mark.sampled(ci=4)
@ARCHITECTURES
@pytest.mark.parametrize("name", RARER)
def test_rarer_kernels(name, arch):
    check_sizes(arch, name, *RARER[name])


@pytest.mark.slow
def test_multicast_under_warp_mmas():
    check_sizes("sm_100a", "multicast", *KERNELS["multicast"])


@pytest.mark.slow
@pytest.mark.sampled(ci=1)
@pytest.mark.parametrize("name", ["ring", "sliding"])
def test_every_height_of_tile_under_both_mainloops(name):
    kind, problem, _ = KERNELS[name]
    task = kind(resized(problem, 1, *(4, 35, 18)[-problem.rank :], padding=1))
    with on_gpu(sm_count=2) as gpu:
        choices = [each for each in planning.choices(task, gpu.description) if each.route == "halo"]
        choices = {
            (each.kernel.slabs, each.kernel.mainloop): each
            for each in choices
            if each.kernel.halo.slides == (name == "sliding")
        }
        for choice in choices.values():
            check(gpu, task, choice)
    assert {mainloop for _, mainloop in choices} == {"wgmma", "mma_double"} and len(choices) >= 3


@pytest.mark.sampled(default=2)
@pytest.mark.parametrize("view", VIEWS)
def test_any_layout_of_input_and_residual(view):
    _, problem, wanted = KERNELS["resident"]
    task = Forward(
        resized(problem, 2, 9, 17, padding=1, memory_format="contiguous" if view == "contiguous" else "channels_last")
    )
    with on_gpu(sm_count=2) as gpu:
        input, weight, bias, residual = task_inputs(task, gpu.device)
        inputs = [viewed(input, view), weight, bias, viewed(residual, view)]
        plan = check(gpu, task, halo_choice(Forward(problem), gpu, **wanted), inputs)
    assert (len(plan.launches) == 1) == (view in ("channels_last", "channel_slice"))


@pytest.mark.sampled(default=1, ci=2)
@pytest.mark.parametrize(
    ("width", "arch", "kind"),
    [(4, "sm_90a", Forward), (4, "sm_120a", InputGradient), (24, "sm_90a", InputGradient), (32, "sm_90a", Forward)],
)
def test_narrow_groups_take_one_launch_and_keep_their_nans(width, arch, kind):
    task = kind(resized(layer(6 * width, 6 * width, 3, 3, groups=6), 1, 14, 15, padding=1))
    with on_gpu(arch, sm_count=2) as gpu:
        source, weight = task_inputs(task, gpu.device)
        weight = guarded(weight.contiguous())
        source[0, width : 2 * width, 5, 6] = weight[4 * width + 1, 1, 1, 1] = nan
        plan = check(gpu, task, halo_choice(task, gpu), [source, weight])
    assert len(plan.launches) == 1 and not plan.workspaces


def test_a_prologue_s_shift_leaves_the_padding_zero():
    _, problem, wanted = KERNELS["prologue"]
    task = Forward(resized(problem, 1, 5, 5, padding=2))
    with on_gpu(sm_count=1) as gpu:
        inputs = task_inputs(task, gpu.device)
        for tensor, value in zip(inputs, (0, 1, 0, 1, 1), strict=True):
            tensor.fill_(value)
        (result,) = bind(task, inputs, choice=halo_choice(Forward(problem), gpu, **wanted))(inputs)
    taps_inside = torch.tensor([1, 2, 3, 3, 3, 2, 1])
    assert_exact(result[0, 0], 40 * taps_inside[:, None] * taps_inside)


@pytest.mark.sampled(default=0)
def test_a_fed_kernel_gives_the_bits_of_a_separate_pass():
    """With an activation that rounds, and two parts whose second is ragged."""
    silu = (Y * operand(0) + operand(1)) * apply("sigmoid", Y * operand(0) + operand(1))
    task = Forward(resized(normed(layer(104, 128, 3, 3, cat_at=64, padding=1, **FUSED), silu), 2, 9, 20))
    with on_gpu(sm_count=3) as gpu:
        inputs = task_inputs(task, gpu.device, random_normal)
        fed = halo_choice(task, gpu, "halo_fed", tile_n=128)
        apart = halo_choice(task, gpu, tile_n=128, tile_k=fed.kernel.tile_k)
        (first,) = bind(task, inputs, choice=fed)(inputs)
        assert len(gpu.launches) == 1
        assert_exact(first, bind(task, inputs, choice=apart)(inputs)[0])
    assert_one_rounding(first, reference(task, inputs)[0], float32_error=2**-10)  # an input may round the other way


@pytest.mark.sampled(default=1, ci=2)
@pytest.mark.parametrize("name", ["resident", "sliding", "upsampling", "groups of 8"])
def test_statistics_leave_out_the_overhang(name):
    _, problem, wanted = KERNELS[name]
    problem = resized(problem.bare(), 2, *(3, 5, 18)[-problem.rank :], padding=1)
    with on_gpu(sm_count=2) as gpu:
        for over, group in (("pixels", 4), ("batch", 1)):
            task = with_norm(problem, over, group)
            plan = check(gpu, task, halo_choice(task, gpu, slides=wanted.get("slides", False), tile_m=128))
            assert len(plan.launches) == 2


@pytest.mark.sampled(default=1, ci=2)
@pytest.mark.parametrize("over", ["pixels", "batch"])
@pytest.mark.parametrize("scattered", [False, True])
def test_the_tile_that_only_fills_a_cluster_leaves_no_trace(over, scattered):
    """Three tiles, so the fourth lies in a sample that does not exist. Threads store an upsampling's results."""
    problem = layer(256, 128, 4, 4, stride=2, transposed=True) if scattered else layer(136, 128, 3, 3)
    task = with_norm(resized(problem, 3, 5, 9, padding=1), over, 1)
    with on_gpu(sm_count=2) as gpu:
        check(gpu, task, halo_choice(task, gpu, cluster=2, tile_m=128))


SHAPE = (2, 24, 7, 18)
EPILOGUES = {
    "gate": (48, (Y * GATE + operand(0),), [TensorType((24, 1, 1), "float32")]),
    "two types": (
        24,
        (Y * operand(0) + scalar(0), Result(Y + operand(1) - operand(2), "float32")),
        [TensorType((2, 1, 7, 18), "bfloat16"), TensorType(SHAPE, "float32"), TensorType((2, 24, 1, 1), "bfloat16")],
    ),
    "norm over channels": (24, (Result(Y, "bfloat16", "channels", Y - MEAN),), []),
}


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues(name):
    features, epilogue, operands = EPILOGUES[name]
    task = Forward(ConvProblem((2, 16, 7, 18), (features, 16, 3, 3), padding=1, epilogue=epilogue, operands=operands))
    with on_gpu(sm_count=2) as gpu:
        check(gpu, task, halo_choice(task, gpu, tile_m=128), scalars=(3.0,))


@pytest.mark.parametrize("channels", [16, 32])
def test_a_bare_layer_rounds_its_sums_after_the_last_wgmma(channels):
    """With so short an epilogue, the compiler moves the rounding above the wait unless it is tied to it."""
    task = Forward(resized(layer(channels, channels, 3, 3), 1, 8, 8, padding=1))
    with on_gpu() as gpu:
        check(gpu, task, halo_choice(task, gpu, tile_m=128, tile_n=channels, pingpong=False))
