"""Untuned layers that the cost model expects to lose stay on torch."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import cute_kernels as ck
from cute_kernels import planning
from cute_kernels.architectures import Gpu
from cute_kernels.models import estimates
from cute_kernels.models.estimates import estimated_loss
from cute_kernels.problems import ConvProblem, LinearProblem
from cute_kernels.problems.tasks import Forward, InputGradient
from cute_kernels.registry import Registry
from cute_kernels.registry.records import Tuned
from tests.harness import on_gpu, random_normal
from tests.simulator import simulated_gpu

from .modelling import Compiled, assert_matches, in_float64

CPU, B200 = torch.device("cpu"), Gpu.named("sm_100a")
LARGE = LinearProblem((8192, 4096), (4096, 4096))
POINTWISE = ConvProblem((32, 64, 56, 56), (256, 64, 1, 1))
NARROW = ConvProblem((32, 64, 56, 56), (64, 64, 3, 3), padding=1)
WIDE_TF32 = ConvProblem((32, 256, 56, 56), (256, 256, 3, 3), padding=1, dtype="float32")
NCHW = {"input", "weight", "product"}


@pytest.mark.parametrize(
    ("arch", "task", "strided", "stays"),
    [
        ("sm_100a", Forward(LARGE), set(), True),
        ("sm_100a", Forward(replace(LARGE, bias=True)), set(), True),  # cuBLAS adds a bias for nothing
        ("sm_100a", InputGradient(LARGE), set(), True),
        ("sm_100a", Forward(LinearProblem((32768, 1024), (4096, 1024), residual=True)), set(), False),
        ("sm_90a", Forward(LARGE), set(), False),
        ("sm_120a", Forward(LARGE), set(), False),
        ("sm_90a", Forward(POINTWISE), {"input", "product"}, True),
        ("sm_90a", Forward(POINTWISE), set(), False),
        ("sm_90a", Forward(replace(POINTWISE, input=(1, 64, 56, 56))), {"input", "product"}, False),  # under 10 us
        ("sm_90a", Forward(NARROW), NCHW, False),  # cuDNN makes the same copies
        ("sm_90a", Forward(WIDE_TF32), NCHW, True),
        ("sm_90a", Forward(replace(NARROW, weight=(64, 1, 3, 3), groups=64)), NCHW, False),  # it has no estimate
        ("sm_90a", Forward(ConvProblem((32, 58, 56, 56), (58, 1, 3, 3), groups=58)), set(), True),  # all is copied
    ],
)
def test_what_stays(arch, task, strided, stays):
    with simulated_gpu(arch, Gpu.named(arch).sm_count):
        assert bool(estimated_loss([task], CPU, strided)) == stays


def test_tuning_overrules_the_estimate():
    task = Forward(LARGE)
    with simulated_gpu("sm_100a", B200.sm_count):
        choice = planning.rank(task, B200).best.choice
        Registry.default().tunings.put(Tuned(task, "sm_100a", B200.sm_count, choice, 1.0, 2.0, "B200"))
        assert estimated_loss([task], CPU) is None


@pytest.fixture
def any_loss_counts(monkeypatch):
    """The simulator can run only layers that take a few microseconds."""
    monkeypatch.setattr(estimates, "TOLERATED_SECONDS", 0.0)


class Shortcut(nn.Module):
    """The first layer takes the sum into its epilogue, unless it stays on torch."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(16, 16, 1, bias=False), nn.Conv2d(16, 16, 3, padding=1, bias=False)

    def forward(self, x):
        return (self.first(x) + self.second(x)).relu()


def outcomes(report):
    return {decision.layer: decision.outcome.partition(",")[0] for decision in report}


def test_convert_decides_by_the_layout_of_each_call(any_loss_counts):
    with on_gpu() as gpu:
        layer, x = nn.Conv2d(16, 16, 1, bias=False).bfloat16(), random_normal((2, 16, 6, 7), device=gpu.device)
        report, expected = ck.Report(), layer(x)
        assert torch.equal(ck.convert(layer, report=report)(x), expected) and not gpu.launches
        with torch.no_grad():
            layer(x)
            assert ["with its gradients" in decision.reason for decision in report] == [True, False]
            assert all(decision.reason.startswith("estimated, not measured") for decision in report)
            layer(x.contiguous(memory_format=torch.channels_last))
            assert len(gpu.launches) == 1
            ck.convert(layer, strict=True)(x)
            assert len(gpu.launches) == 3


def test_a_graph_runs_only_what_was_recorded(any_loss_counts):
    with on_gpu() as gpu, torch.no_grad():
        model, x = Shortcut().bfloat16(), random_normal((2, 16, 6, 7), device=gpu.device)
        compiled = Compiled(model)
        assert_matches(compiled(x), in_float64(model)(in_float64(x)), roundings=3)
        assert outcomes(compiled.report) == {"first": "torch: estimated", "second": "cute_kernels"}
        ran = {decision.problem for decision in compiled.report if not decision.reason}
        with ck.record() as workload:
            compiled(x)
        recorded = {layer.problem for layer in workload.layers}
        assert len(recorded) == 2 and ran < recorded


@pytest.mark.parametrize(("strict", "outcome"), [(False, "torch: estimated"), (True, "cute_kernels")])
def test_fuse_judges_a_dynamic_graph_by_its_example(strict, outcome):
    model = nn.Sequential(nn.Linear(4096, 4096), nn.Identity(), nn.Linear(4096, 8)).bfloat16()
    example, report = (torch.empty(8192, 4096, dtype=torch.bfloat16),), ck.Report()
    program = torch.export.export(model, example, dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    with simulated_gpu("sm_100a", B200.sm_count):
        fused = ck.fuse(program, strict=strict, report=report)
    assert outcomes(report) == {"0": outcome, "2": "cute_kernels"}
    assert fused.range_constraints == program.range_constraints


def test_a_compiled_gradient_is_judged_alone(monkeypatch):
    compare = planning.compare_with_torch

    def slow_dgrad(task, *arguments):
        return compare(task, *arguments)._replace(**{"our_seconds": 1.0} if isinstance(task, InputGradient) else {})

    monkeypatch.setattr(planning, "compare_with_torch", slow_dgrad)
    with on_gpu() as gpu:
        compiled = Compiled(nn.Linear(16, 16, bias=False).bfloat16())
        compiled(random_normal((8, 16), device=gpu.device).requires_grad_())
    forward, backward = (" ".join(str(node.target) for node in graph.nodes) for graph in compiled.graphs)
    assert "cute_kernels" in forward and backward.count("cute_kernels") == backward.count("aten.mm") == 1
