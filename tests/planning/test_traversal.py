"""Splitting work into launches, above all for tensors of more than 2^31 elements."""

from functools import partial
from math import prod

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cute_kernels import planning
from cute_kernels.architectures import Gpu
from cute_kernels.epilogue import operand
from cute_kernels.errors import UnsupportedProblem
from cute_kernels.layouts.arithmetic import Unsigned, Wide
from cute_kernels.layouts.im2col import Axis
from cute_kernels.planning.region import Pointer, Region
from cute_kernels.planning.simt.copies import copy
from cute_kernels.planning.simt.traversal import patches
from cute_kernels.planning.simt.unfold import unfold
from cute_kernels.problems import ConvProblem
from cute_kernels.problems.tasks import Forward, Pointwise, Sum
from cute_kernels.problems.tensor_type import TensorType, dense_strides
from tests.kernels.checks import three_passes
from tests.kernels.steps import plan_step

GPU = Gpu.named("sm_90a")


def dense(buffer, shape, channels_last=False):
    return Region(buffer, "bfloat16", shape, dense_strides(shape, channels_last))


def assert_fits_32_bits(plan):
    for launch in plan.launches:
        assert 0 < launch.grid * launch.spec.threads < 2**31
        narrow = [value for value in launch.arguments if not isinstance(value, Wide | Unsigned | Pointer)]
        assert all(-(2**31) <= value < 2**31 for value in narrow)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(1, 4), st.integers(1, 50))
def test_patches_cover_a_shape_once(shape, rank, limit):
    visits = torch.zeros(shape)
    for patch in patches(shape, rank, limit):
        lengths = [length for _, length in patch]
        assert prod(lengths) == prod(lengths[-rank:]) <= limit
        visits[tuple(slice(start, start + length) for start, length in patch)] += 1
    assert (visits == 1).all()


@pytest.mark.parametrize(
    ("source", "destination"),
    [
        (dense(0, (2**33 + 5,)), dense(1, (2**33 + 5,))),
        (dense(0, (2**30, 3)), dense(1, (2**30, 8))),
        (dense(0, (3, 64, 2**25)), dense(1, (3, 64, 2**25), channels_last=True)),
        (dense(0, (1, 20, 2**31 + 8), channels_last=True), dense(1, (1, 20, 2**31 + 8))),
    ],
)
def test_huge_copies(source, destination):
    plan = plan_step(GPU, partial(copy, purpose="test"), [source, destination])
    assert_fits_32_bits(plan)
    assert 0 < len(plan.launches) <= 2 * destination.size / 2**30


@pytest.mark.parametrize("result", [(1, 1, 1), (1, 64, 1), (5, 1, 2**25), (1, 64, 2**25)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_huge_sums_and_pointwise(result, channels_last):
    source, small = TensorType((5, 64, 2**25), "bfloat16"), TensorType(result, "bfloat16")
    product = Pointwise(source.shape, (operand(0) * operand(1),), (source, small), ("bfloat16",), channels_last)
    for task in (Sum(source, small, channels_last), product):
        plan = planning.plan(task, GPU)
        assert_fits_32_bits(plan)
        assert len(plan.kernels) == 1


def test_huge_unfold():
    axis = Axis(2**32, 2**30, 7, 4, 1, 3)
    plan = plan_step(GPU, partial(unfold, axes=(axis,)), [dense(0, (1, 2**32, 1)), dense(1, (1, 2**30, 8))])
    assert_fits_32_bits(plan)
    assert len(plan.launches) == 8


def test_huge_depthwise():
    for task in three_passes(ConvProblem((2**14, 96, 224, 224), (96, 1, 7, 7), padding=3, groups=96)):
        assert_fits_32_bits(planning.plan(task, GPU))
    with pytest.raises(UnsupportedProblem, match=r"2\^30 pixels"):
        planning.plan(Forward(ConvProblem((1, 2, 2**30), (2, 1, 3), groups=2)), GPU)


def test_copy_refuses_a_mismatch():
    for destination in (dense(1, (3, 7)), dense(1, (4, 8)), dense(1, (3, 8))._replace(dtype="float16")):
        with pytest.raises(ValueError, match="cannot copy"):
            plan_step(GPU, partial(copy, purpose="test"), [dense(0, (3, 8)), destination])


def test_kernels_do_not_depend_on_the_batch_or_the_image():
    def kernels(batch, side):
        problem = ConvProblem((batch, 96, side, side), (96, 1, 7, 7), padding=3, groups=96, bias=True)
        bias_gradient = Sum(TensorType(problem.output, "bfloat16"), TensorType((1, 96, 1, 1), "bfloat16"), True)
        plans = [planning.plan(task, GPU) for task in (*three_passes(problem), bias_gradient)]
        return {spec for plan in plans for spec in plan.kernels} | set(planning.copy_kernels("bfloat16"))

    assert kernels(1, 1) == kernels(3, 7) == kernels(256, 56)
