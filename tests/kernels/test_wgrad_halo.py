"""The weight gradient with a halo, held bit for bit to float64 torch. Both inputs have NaN in all their gaps."""

from dataclasses import replace
from random import Random

import pytest

from cute_kernels import planning
from cute_kernels.architectures import Gpu
from cute_kernels.problems import ConvProblem
from cute_kernels.problems.tasks import WeightGradient
from cute_kernels.stored import from_json, to_json
from tests.harness import on_gpu, task_inputs
from tests.kernels.checks import spoil_edges
from tests.kernels.test_halo import bordered, check, layer, resized

# Each layer, with the channels and features of its tile on Hopper.
KERNELS = {
    "3D": (layer(32, 32, 3, 3, 3), (32, 32)),
    "2D": (layer(64, 64, 3, 3), (64, 32)),
    "1D, ragged blocks": (layer(40, 72, 11, dilation=3), (32, 64)),
    "odd channels": (layer(35, 3, 2, 5, dilation=(3, 2), dtype="float16"), (16, 16)),
    "dilated depth": (layer(24, 40, 3, 1, 2, dilation=(2, 1, 3)), (32, 32)),
    "transposed": (layer(16, 24, 4, 3, transposed=True, memory_format="contiguous"), (32, 16)),
}


def choices(task, gpu):
    return (choice for choice in planning.choices(task, gpu) if choice.route == "halo")


def sizes(random, problem):
    """Less than a tile and ragged tiles; with no padding, uneven padding, or more than the taps reach."""
    reaches = [(taps - 1) * dilation for taps, dilation in zip(problem.weight[2:], problem.dilation)]
    for extents in ([2 * reach + 1 for reach in reaches], {1: (700,), 2: (21, 35), 3: (9, 10, 17)}[problem.rank]):
        most = [reach // 2 if problem.transposed else reach + 2 for reach in reaches]
        padding = [(random.randint(0, each), random.randint(0, each)) for each in most]
        yield resized(problem, random.randint(1, 2), *extents, padding=padding)


@pytest.mark.sampled(default=1, ci=6)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])
@pytest.mark.parametrize("name", KERNELS)
def test_one_kernel_serves_every_size_and_padding(name, arch):
    (problem, blocks), random = KERNELS[name], Random(name + arch)
    kernels = (choice.kernel for choice in choices(WeightGradient(problem), Gpu.named(arch)))
    kernel = next(each for each in kernels if arch != "sm_90a" or (each.a.run, each.b.run) == blocks)
    for seed, task in enumerate(map(WeightGradient, sizes(random, problem))):
        with on_gpu(arch, sm_count=random.randint(1, 3), seed=seed) as gpu:
            choice = next(each for each in choices(task, gpu.description) if each.kernel == kernel)
            check(gpu, task, choice, list(map(bordered, task_inputs(task, gpu.device, seed=seed))))


# Each is a kernel of KERNELS, with the extents and the padding of a layer.
EDGES = {
    "ragged tiles": ("2D", (21, 19), 1),
    "whole tiles": ("2D", (24, 16), 1),
    "no padding": ("2D", (18, 20), 0),
    "full padding": ("2D", (14, 14), 2),
    "outputs that read only padding": ("2D", (11, 9), [(4, 12), (3, 4)]),
    "3D": ("3D", (2, 9, 17), 1),
    "1D": ("1D, ragged blocks", (150,), [(7, 2)]),
    "pixels that no tap reads": ("odd channels", (5, 10), 0),
    "transposed": ("transposed", (10, 15), 1),
}


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])
@pytest.mark.parametrize("name", EDGES)
def test_nan_and_infinity_reach_the_taps_that_they_reach_in_torch(name, arch):
    kernel, extents, padding = EDGES[name]
    task = WeightGradient(resized(KERNELS[kernel][0], 1, *extents, padding=padding))
    with on_gpu(arch, sm_count=2) as gpu:
        choice = next(choices(task, gpu.description))
        for position in range(2):
            inputs = task_inputs(task, gpu.device)
            spoil_edges(inputs[position])
            check(gpu, task, choice, list(map(bordered, inputs)))


@pytest.mark.parametrize("shape", [(2, 32, 128, 128, 128), (128, 64, 56, 56), (8, 32, 220416)], ids=str)
def test_narrow_layers_move_at_most_three_times_their_tensors(shape):
    task = WeightGradient(ConvProblem(shape, (shape[1], shape[1], *[3] * (len(shape) - 2)), padding=1))
    plan = planning.plan(task, Gpu.named("sm_90a"))
    assert sum(launch.traffic.l2_bytes for launch in plan.launches) <= 3 * sum(each.nbytes for each in task.inputs)


def test_a_stored_choice_is_checked_against_its_layer():
    gpu, problem = Gpu.named("sm_90a"), ConvProblem((2, 32, 128, 128, 128), (32, 32, 3, 3, 3), padding=1)
    choice = planning.plan(WeightGradient(problem), gpu).choice
    assert choice.kernel.wgrad_halo and from_json(to_json(choice)) == choice
    for changes, wrong in [
        ({"dilation": 2}, {}),
        ({"dtype": "float16"}, {}),
        ({}, {"splits": 2}),
        ({}, {"route": "im2col"}),
    ]:
        with pytest.raises(ValueError, match="cannot run this problem"):
            planning.plan(WeightGradient(replace(problem, **changes)), gpu, replace(choice, **wrong))
