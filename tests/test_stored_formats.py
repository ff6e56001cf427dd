"""Version 0.1 wrote data/format_1. Never regenerate those files: every later version must open them whole."""

from pathlib import Path

import cute_kernels as ck
from cute_kernels import workloads
from cute_kernels.architectures import Gpu
from cute_kernels.epilogue import ACCUMULATOR, apply, operand
from cute_kernels.problems.tasks import Forward
from cute_kernels.problems.tensor_type import TensorType
from cute_kernels.registry.build import kernels_for

FORMAT_1 = Path(__file__).parent / "data" / "format_1"
CONV = ck.ConvProblem(
    (8, 64, 28, 30), (128, 64, 3, 3), padding=((1, 0), 1), stride=2, bias=True, residual=True, activation="relu"
)
TRANSPOSED = ck.ConvProblem(
    (2, 32, 100),
    (32, 16, 4),
    stride=2,
    transposed=True,
    dtype="float16",
    memory_format="contiguous",
    epilogue=(ACCUMULATOR, apply("max", ACCUMULATOR, ACCUMULATOR * operand(0) * 0.5)),
    operands=(TensorType((16, 1), "float32"),),
)
LINEAR = ck.LinearProblem((4, 7, 96), (384, 96), bias=True, activation="gelu")


def test_a_workload_opens():
    layers = workloads.load(FORMAT_1 / "workload.json").layers
    assert [(layer.problem, layer.count) for layer in layers] == [(CONV, 1), (TRANSPOSED, 2), (LINEAR, 3)]


def test_every_request_can_be_refreshed():
    registry = ck.Registry(FORMAT_1 / "registry")
    requests = list(registry.requests)
    assert len(requests) == 7 and not registry.unusable_records()
    assert {Forward(CONV), Forward(TRANSPOSED), Forward(LINEAR, keep_preactivation=True)} < {r.task for r in requests}
    assert all(kernels_for(registry, request) for request in requests)


def test_a_tuned_choice_still_applies():
    tuned = ck.Registry(FORMAT_1 / "registry").tuned(Forward(CONV), Gpu.named("sm_90a"))
    assert tuned.choice.kernel.name == "im2col2d_nn_bfloat16_64x32x64x12_pingpong_multicast_b_fused"
