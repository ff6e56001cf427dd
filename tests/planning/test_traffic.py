"""The plans' counts of bytes, held to the simulator's."""

from dataclasses import replace
from itertools import product

import pytest

from cute_kernels import planning
from cute_kernels.architectures import ARCHITECTURES, Gpu
from cute_kernels.epilogue import ACCUMULATOR
from cute_kernels.layouts.im2col import Axis
from cute_kernels.problems import ConvProblem
from cute_kernels.problems.tasks import Forward, InputGradient, WeightGradient
from cute_kernels.runtime import bind
from cute_kernels.tuning.samples import sample_choices
from cute_kernels.tuning.trial import with_scalars
from tests.harness import task_inputs
from tests.kernels.test_reductions import ROUTES, with_norm
from tests.simulator import simulated_gpu

H100 = Gpu.named("sm_90a")


def check_counts(arch, task, choice):
    with simulated_gpu(arch, sm_count=4) as gpu:
        gpu.lists_accesses = True
        inputs = task_inputs(task)
        bound = bind(task, inputs, choice=choice)
        with_scalars(task, bound)(inputs)
    for planned, ran in zip(bound.plan.launches, gpu.launches, strict=True):
        spec, counted = planned.spec, (ran.traffic.l2_bytes, ran.traffic.shared_bytes)
        expected = planned.traffic.l2_bytes, planned.traffic.shared_bytes
        rewrites = getattr(spec, "halo", None) and spec.halo.prologue not in (None, ACCUMULATOR)
        if rewrites:  # the plan counts the padding that the prologue skips
            assert counted[0] == expected[0] and 0.9 * expected[1] < counted[1] < expected[1]
        elif getattr(spec, "mainloop", "") == "tcgen05":  # the plan leaves out the word that holds its allocation
            assert counted[0] == expected[0] and 0 < counted[1] - expected[1] <= 4 * spec.threads * planned.grid
        else:
            assert counted == expected, spec.name


@pytest.mark.sampled(ci=1)
@pytest.mark.parametrize(
    "arch", [pytest.param(name, marks=[pytest.mark.slow] * (name != "sm_90a")) for name in ARCHITECTURES]
)
def test_every_kind_of_kernel(arch):
    for task, choice in sample_choices(ARCHITECTURES[arch], "bfloat16"):
        check_counts(arch, task, choice)


@pytest.mark.sampled(default=1, ci=4)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])
@pytest.mark.parametrize("taps", [(3, 3), (5,)])
def test_a_halo_s_weight_gradient_at_the_edges(arch, taps):
    for pixels, padding in (((27, 18), 1), ((16, 5), 0), ((3, 9), 3)) if len(taps) > 1 else (((300,), 2), ((128,), 2)):
        task = WeightGradient(ConvProblem((2, 32, *pixels), (32, 32, *taps), padding=padding))
        choices = planning.choices(task, Gpu.named(arch, 4))
        check_counts(arch, task, next(choice for choice in choices if choice.route == "halo"))


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("route", ["im2col", "halo", "phased", "depthwise"])
def test_statistics(route):
    check_counts("sm_90a", with_norm(ROUTES[route][0], group=4), None)


@pytest.mark.parametrize(
    "problem",
    [
        ConvProblem((2, 32, 128, 128, 128), (32, 32, 3, 3, 3), padding=1, bias=True),
        ConvProblem((128, 64, 56, 56), (64, 64, 3, 3), padding=1, bias=True),
        *(ConvProblem((8, 64, 110208), (64, 64, 11), padding="same", dilation=d, bias=True) for d in (1, 3, 5)),
    ],
)
def test_narrow_layers_move_at_most_twice_their_tensors(problem):
    for task in (Forward(problem), InputGradient(problem.bare())):
        (launch,) = planning.plan(task, H100).launches
        assert 1 < launch.traffic.l2_bytes / (task.inputs[0].nbytes + task.outputs[0].nbytes) <= 2


@pytest.mark.parametrize(
    ("shape", "most"), [((1, 256, 512, 512), 4.1), ((2, 64, 64, 64, 64), 3.2), ((2, 40, *[128] * 3), 2)]
)
def test_wider_layers_share_their_weights_or_slide(shape, most):
    task = Forward(ConvProblem(shape, (shape[1], shape[1], *[3] * (len(shape) - 2)), padding=1))
    (launch,) = planning.plan(task, H100).launches
    assert launch.traffic.l2_bytes / (task.inputs[0].nbytes + task.outputs[0].nbytes) <= most


def test_the_inputs_that_an_axis_reads():
    for axis in map(Axis._make, product((1, 7, 20), (1, 2, 6), (1, 2, 5), (1, 2, 3, 7), (1, 2, 9), (-3, 0, 1, 12))):
        reached = {
            q * axis.stride + r * axis.dilation - axis.padding for q in range(axis.outputs) for r in range(axis.taps)
        }
        assert axis.inputs_read == len(reached & set(range(axis.extent)))


def test_a_strided_1x1_layer_s_roofline_leaves_out_the_pixels_that_it_skips():
    strided = ConvProblem((128, 64, 56, 56), (64, 64, 1, 1), stride=2)
    dense = replace(strided, input=(128, 64, 28, 28), stride=1)

    def roofline(task):
        return planning.estimate(task, planning.plan(task, H100), H100).roofline_seconds

    for kind in (Forward, WeightGradient):
        assert roofline(kind(strided)) == roofline(kind(dense))
    assert roofline(InputGradient(strided)) > 2 * roofline(InputGradient(dense))  # which writes every pixel
