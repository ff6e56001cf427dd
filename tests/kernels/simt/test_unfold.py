from math import prod
from random import Random

import pytest
import torch.nn.functional as F

from cute_kernels.layouts.arithmetic import round_up
from cute_kernels.layouts.im2col import Axis
from cute_kernels.planning.simt import unfold as unfolding
from tests.harness import assert_exact, on_gpu, random_normal
from tests.kernels.steps import assert_nothing_else_written, blank, laid_out, random_layout, run_step


def windows(image, axes, columns):
    for number, axis in enumerate(axes, start=1):
        span = (axis.taps - 1) * axis.dilation + 1
        padded = F.pad(image.movedim(number, -1), (axis.padding, axis.outputs * axis.stride + span)).movedim(-1, number)
        image = padded.unfold(number, span, axis.stride).narrow(number, 0, axis.outputs)[..., :: axis.dilation]
    rows = image.movedim(len(axes) + 1, -1).flatten(len(axes) + 1)
    return F.pad(rows, (0, columns - rows.shape[-1]))


def check_unfold(gpu, axes, channels, dtype="bfloat16", spare=0, **layout):
    image = laid_out(random_normal((2, *(axis.extent for axis in axes), channels), dtype, gpu.device), **layout)
    columns = round_up(prod(axis.taps for axis in axes) * channels, 8) + spare
    destination = blank((2, *(axis.outputs for axis in axes), columns), dtype, gpu.device)
    plan = run_step(gpu, unfolding.unfold, image, destination, axes=axes)
    assert_exact(destination, windows(image, axes, columns))
    assert_nothing_else_written(destination)
    return plan


def random_axis(random):
    extent, taps, stride, dilation = (random.randint(1, most) for most in (9, 4, 3, 2))
    return Axis(extent, random.randint(1, extent // stride + 2), taps, stride, dilation, random.randint(0, 3))


@pytest.mark.parametrize("sm_count", [1, 132])
def test_a_resnet_stem(sm_count):
    with on_gpu(sm_count=sm_count) as gpu:
        check_unfold(gpu, (Axis(30, 15, 7, 2, 1, 3), Axis(38, 19, 7, 2, 1, 3)), 3, spare=8, order=(0, 3, 1, 2))
    if gpu.simulated:
        assert gpu.launches[0].count("st.global") == gpu.launches[0].count("st.global.v4")


@pytest.mark.sampled(default=8)
@pytest.mark.parametrize("seed", range(30))
def test_random_windows(seed):
    random = Random(seed)
    axes = tuple(random_axis(random) for _ in range(1 + seed % 3))
    dtype = random.choice(("bfloat16", "float16", "float32"))
    with on_gpu(sm_count=1, seed=seed) as gpu:
        check_unfold(gpu, axes, random.randint(1, 7), dtype, **random_layout(random, len(axes) + 2))


@pytest.mark.parametrize("pixels", [4, 20])
def test_launches_may_end_anywhere(pixels, monkeypatch):
    monkeypatch.setattr(unfolding, "LAUNCH_LIMIT", pixels * 24)
    with on_gpu() as gpu:
        plan = check_unfold(gpu, (Axis(6, 8, 3, 1, 2, 2), Axis(9, 9, 3, 2, 1, 3)), 2)
    assert len(plan.launches) > 4
