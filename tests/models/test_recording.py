import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cute_kernels as ck
from cute_kernels import workloads
from tests.harness import on_gpu

from .test_models import convnext, hifigan, vae


def recorded(model, shape, device="meta"):
    torch._dynamo.reset()
    with ck.record() as workload, torch.no_grad():
        model(torch.zeros(shape, dtype=torch.bfloat16, device=device))
    return workload.layers


def test_direct_calls_are_counted_and_saved_with_their_epilogues(tmp_path):
    x, weight, alpha = (torch.empty(shape, device="meta").half() for shape in ((2, 8, 9), (8, 8, 3), (8, 1)))
    with ck.record() as workload:
        for _ in range(3):
            ck.conv1d(x, weight, padding="same", epilogue=lambda y, a: (y, torch.sin(a * y) / 3), operands=(alpha,))
        ck.linear(x.mT, weight[..., 0], activation="gelu")
    ck.conv1d(x, weight)
    assert [(type(layer.problem), layer.count) for layer in workload.layers] == [
        (ck.ConvProblem, 3),
        (ck.LinearProblem, 1),
    ]
    assert len(workload.layers[0].problem.epilogue) == 2
    workload.save(tmp_path / "calls.json")
    assert workloads.load(tmp_path / "calls.json").layers == workload.layers


@pytest.mark.parametrize("make", [convnext, hifigan, vae])
def test_stock_model_records_what_the_converted_one_runs(make):
    with torch.device("meta"):
        model, shape = make()
    stock = recorded(model.bfloat16().eval(), shape)
    assert stock and stock == recorded(ck.convert(model, strict=True), shape)


def test_stock_model_keeps_its_results_and_skips_what_cannot_run():
    layer, x = nn.Conv2d(8, 8, 3).bfloat16(), torch.ones(2, 8, 5, 6).bfloat16()
    with ck.record() as workload:
        result = layer(x)
        F.linear(x.double(), x.double()[0, 0])
    torch.testing.assert_close(result, layer(x), rtol=0, atol=0, check_stride=True)
    assert [type(layer.problem) for layer in workload.layers] == [ck.ConvProblem]


def test_compiled_model_records_its_fused_problems_once():
    with torch.device("meta"):
        model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).bfloat16().eval()
    (layer,) = recorded(torch.compile(model, backend="cute_kernels"), (2, 8, 5, 6))
    assert (str(layer.problem.epilogue), layer.count) == ("(max(0, add(mul(x0, y), x1)),)", 1)


def test_meta_records_what_a_gpu_runs():
    model, shape = hifigan()
    on_meta = recorded(ck.convert(copy.deepcopy(model).to("meta", torch.bfloat16)), shape)
    with on_gpu() as gpu:
        assert recorded(ck.convert(model.to(gpu.device, torch.bfloat16)), shape, gpu.device) == on_meta
