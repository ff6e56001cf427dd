"""The transposed 3D convolution that the graph pass makes of a convolution and a `pixel_shuffle`."""

import pytest

from cute_kernels import ConvProblem, planning
from cute_kernels.epilogue import ACCUMULATOR, operand
from cute_kernels.problems.tasks import Forward
from cute_kernels.problems.tensor_type import TensorType
from tests.harness import on_gpu

from .checks import check_exact


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("factor", [2, 3])
def test_each_row_of_a_shuffle_is_a_phase_with_its_own_bias(factor):
    channels = 8 * factor
    geometry = {"stride": (1, factor, 1), "padding": (1, 0, 1), "transposed": True}
    bias = {"epilogue": (ACCUMULATOR + operand(0),), "operands": (TensorType((channels, 1, factor, 1), "bfloat16"),)}
    task = Forward(ConvProblem((2, 16, 7, 1, 9), (16, channels, 3, factor, 3), **geometry, **bias))
    with on_gpu(sm_count=4) as gpu:
        routes = {}
        for choice in planning.choices(task, gpu.description):
            routes.setdefault(choice.route, choice)
        for choice in routes.values():
            check_exact(gpu, task, choice)
