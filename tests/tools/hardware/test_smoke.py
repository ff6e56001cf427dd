"""The first launches on a new GPU. Each test is one kernel, and needs a little more of the hardware than the last."""

import pytest

from cute_kernels.epilogue import operand
from cute_kernels.problems import ConvProblem, LinearProblem
from cute_kernels.problems.tasks import Forward, Pointwise
from cute_kernels.problems.tensor_type import TensorType
from tests.harness import on_gpu
from tests.kernels.checks import check_exact

VECTOR = TensorType((1000,), "bfloat16")
TASKS = {
    "a launch": Pointwise(VECTOR.shape, (operand(0) + operand(1),), (VECTOR, VECTOR), ("bfloat16",), False),
    "tiled TMA and wgmma": Forward(LinearProblem((128, 64), (64, 64))),
    "im2col TMA": Forward(ConvProblem((2, 64, 7, 9), (64, 64, 3, 3), padding=1)),
}


@pytest.mark.parametrize("needs", TASKS)
def test_one_kernel(needs):
    with on_gpu(sm_count=2) as gpu:
        check_exact(gpu, TASKS[needs])
    assert len(gpu.launches) == 1
