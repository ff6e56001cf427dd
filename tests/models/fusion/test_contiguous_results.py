"""A compiled convolution whose result must be contiguous stores it so."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cute_kernels as ck
from cute_kernels.models.compile.graph.nodes import operation
from tests.harness import on_gpu, random_normal
from tests.models.modelling import Compiled, assert_matches, in_float64


class Residual(nn.Module):
    def __init__(self, taps):
        super().__init__()
        self.conv = nn.Conv2d(16, 16, taps, padding=taps // 2)

    def forward(self, x, residual):
        return (self.conv(x) + residual).relu()


def formats(report):
    return [decision.problem.memory_format for decision in report]


@pytest.mark.parametrize(("taps", "copies"), [(1, 0), (3, 2)])  # of the input and the weight
def test_neither_the_result_nor_the_residual_is_copied(taps, copies):
    with on_gpu() as gpu, torch.no_grad():
        model = Residual(taps).to(gpu.device, torch.bfloat16)
        inputs = [random_normal((2, 16, 6, 8), device=gpu.device, seed=seed) for seed in range(2)]
        compiled = Compiled(model)
        result = compiled(*inputs)
    assert_matches(result, in_float64(model)(*map(in_float64, inputs)))
    assert result.is_contiguous() and formats(compiled.report) == ["contiguous"] and len(gpu.launches) == 1
    assert [operation(node) for node in compiled.graphs[0].nodes].count("clone") == copies


@pytest.mark.parametrize(
    ("layout", "expected"),
    [(torch.contiguous_format, ["channels_last", "contiguous"]), (torch.channels_last, ["channels_last"] * 2)],
)
def test_only_the_last_layer_of_a_contiguous_model_stores_planes(layout, expected):
    with ck.record(), torch.device("meta"), torch.no_grad():
        model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 3, padding=1)).bfloat16()
        report, x = ck.Report(), torch.empty(32, 64, 56, 56, dtype=torch.bfloat16, memory_format=layout)
        torch._dynamo.reset()
        torch.compile(model, backend="cute_kernels", options={"report": report})(x)
    assert formats(report) == expected


@pytest.mark.sampled(default=1, ci=3)
@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (lambda y: F.layer_norm(y, y.shape[-1:]), "contiguous"),
        (lambda y: y.flatten(2).softmax(-1), "contiguous"),
        (lambda y: y.softmax(1).sum(1), "channels_last"),
    ],
    ids=["a norm of lines", "a softmax of planes", "a softmax of channels"],
)
def test_a_result_that_is_normalised_along_its_lines_is_stored_as_planes(after, expected):
    conv = nn.Conv2d(64, 64, 3, padding=1, dtype=torch.bfloat16, device="meta")
    with torch.no_grad():
        compiled = Compiled(lambda x: after(conv(x) + 1))
        compiled(torch.empty(32, 64, 56, 56, dtype=torch.bfloat16, device="meta"))
    assert formats(compiled.report) == [expected]


def test_a_stem_reads_a_contiguous_image_where_it_lies():
    with on_gpu() as gpu, torch.no_grad():
        model = nn.Conv2d(3, 16, 3, padding=1).to(gpu.device, torch.bfloat16)
        compiled, x = Compiled(model), random_normal((2, 3, 12, 16), device=gpu.device)
        assert_matches(compiled(x), in_float64(model)(in_float64(x)))
    copied = [node.meta["val"].shape for node in compiled.graphs[0].nodes if operation(node) == "clone"]
    assert x.shape not in copied
