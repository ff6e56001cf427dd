"""Where a NaN or an infinity goes, on every route. A zero that only fills a tile or a vector must never meet one.

The convolution's own padding is different: an implicit GEMM multiplies it, a direct convolution skips it, and torch
has both kinds.
"""

from itertools import product
from math import inf, nan
from random import Random

import pytest
import torch

from cute_kernels import planning
from cute_kernels.problems.tasks import Forward, InputGradient, WeightGradient
from cute_kernels.runtime import bind
from tests.harness import assert_exact, on_gpu, reference, task_inputs
from tests.kernels.test_halo import layer, resized

STEM = resized(layer(3, 16, 3, 5, stride=2), 2, 12, 24, padding=1)
POINTWISE = resized(layer(20, 12, 1, 1, memory_format="contiguous"), 2, 3, 8)
BOTH, ALL = (Forward, InputGradient), (Forward, InputGradient, WeightGradient)
# Each is a layer, its route, its passes, and a word in its kernel's name.
CASES = {
    "im2col": (resized(layer(20, 12, 3, 2, stride=(2, 3)), 2, 8, 10, padding=1), "im2col", ALL, ""),
    "groups": (resized(layer(24, 24, 3, groups=2), 2, 9, padding=1), "im2col", ALL, ""),
    "gather": (resized(layer(20, 12, 3, stride=9), 2, 30, padding=1), "gather", (Forward, WeightGradient), ""),
    "halo": (resized(layer(20, 12, 3, 3), 2, 9, 19, padding=1), "halo", ALL, ""),
    "halo, phases": (resized(layer(24, 16, 4, 4, stride=2), 2, 11, 21, padding=1), "halo", [InputGradient], "phased"),
    "halo, sliding": (resized(layer(20, 12, 3, 3, 3), 2, 4, 5, 7, padding=1), "halo", BOTH, "slid"),
    "groups of 4": (resized(layer(20, 20, 3, 3, groups=5), 2, 5, 7, padding=1), "halo", BOTH, ""),
    "groups of 12": (resized(layer(36, 36, 3, groups=3), 2, 19, padding=1), "halo", BOTH, ""),
    "patch": (STEM, "patch", (Forward, WeightGradient), ""),
    "unfold1": (STEM, "unfold1", (Forward, WeightGradient), ""),
    "unfold2": (STEM, "unfold2", (Forward, WeightGradient), ""),
    "by_sample": (POINTWISE, "by_sample", ALL, ""),
    "depthwise": (resized(layer(12, 12, 3, 3, groups=12, stride=2), 2, 8, 12, padding=1), "depthwise", ALL, ""),
    "depthwise, long": (resized(layer(12, 24, 9, groups=12, dilation=2), 2, 29, padding=3), "depthwise", ALL, ""),
    "depthwise, sliding": (resized(layer(12, 12, 5, 5, groups=12), 2, 6, 9, padding=2), "depthwise", ALL, ""),
}


def spoiled(tensor, random):
    """A few elements at or near the edges become NaN or infinite. Returns where."""
    for value in (nan, inf, -inf, nan):
        pixel = [random.choice([0, 0, 1, -2, -1, -1]) % extent for extent in tensor.shape[2:]]
        tensor[(*map(random.randrange, tensor.shape[:2]), *pixel)] = value
    return ~tensor.isfinite().cpu()


@pytest.mark.sampled(default=3, ci=15)
@pytest.mark.parametrize("name", CASES)
def test_only_outputs_that_read_a_non_finite_value_are_spoiled(name):
    problem, route, kinds, word = CASES[name]
    random = Random(name)
    for task, position in product((kind(problem) for kind in kinds), range(2)):
        with on_gpu() as gpu:
            offered = (each for each in planning.choices(task, gpu.description) if each.route == route)
            choice = next(each for each in offered if not word or word in each.kernel.name)
            inputs = task_inputs(task, gpu.device)
            marks = [torch.ones_like(each) for each in inputs]
            marks[position] = spoiled(inputs[position], random)
            actual = bind(task, inputs, choice=choice)(inputs)[0].cpu()
        (expected,), (reads,) = reference(task, inputs), reference(task, marks)
        meets_padding = position == (0 if isinstance(task, WeightGradient) else 1)
        if meets_padding and (route == "depthwise" or isinstance(task, InputGradient)):
            # Here the kernel and the reference differ in which padding they multiply, within the value's channel.
            axis = 0 if isinstance(task, WeightGradient) else 1
            in_channel = reads.sum([each for each in range(reads.dim()) if each != axis], keepdim=True) > 0
            free = in_channel & (reads == 0) & ~(actual.isfinite() & expected.isfinite())
            actual, expected = (each.nan_to_num(nan, nan, nan).masked_fill(free, 0) for each in (actual, expected))
        assert_exact(actual, expected)
