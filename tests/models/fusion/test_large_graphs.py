"""The pass's work grows with the graph and no faster. These count visits, and time nothing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

import cute_kernels as ck
from tests.harness import on_gpu, random_normal
from tests.models.modelling import Block, Compiled, assert_matches, fused_on_meta, in_float64


@pytest.fixture
def visits(monkeypatch):
    """Counts how often any node is asked for its inputs."""
    count, real = [0], Node.all_input_nodes.fget

    def counted(node):
        count[0] += 1
        return real(node)

    monkeypatch.setattr(Node, "all_input_nodes", property(counted))
    return count


def curves(count):
    def function(m, x):
        h = r = m.a(x)
        for _ in range(count):
            h = h + r * (h * h - h)
        return m.b(h), m.b(r)

    return function


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("training", [False, True])
def test_a_value_that_is_reused_at_every_step(training, visits):
    counts = []
    for steps in (5, 10):
        visits[0] = 0
        fused_on_meta(curves(steps), training=training)
        counts.append(visits[0])
    assert 0 < counts[1] < 4 * counts[0]


class Deep(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers
        self.convolution = nn.Conv1d(16, 16, 1)

    def forward(self, x):
        stream = x.float()
        for _ in range(self.layers):
            stream = stream + self.convolution(stream.bfloat16())
        return self.convolution(F.group_norm(stream, 4).bfloat16())


@pytest.mark.slow
@pytest.mark.sampled(ci=1)
@pytest.mark.parametrize("route", ["backend", "fuse"])
def test_400_layers_on_a_float32_stream(route):
    model, x = Deep(400).to("meta", torch.bfloat16), torch.empty(2, 16, 8, dtype=torch.bfloat16, device="meta")
    compiled = Compiled(model, fullgraph=True)
    with torch.no_grad():
        compiled(x) if route == "backend" else ck.fuse(torch.export.export(model, (x,)), report=compiled.report)
    assert len(compiled.report) and not any(decision.reason for decision in compiled.report)


@pytest.mark.parametrize("scale", [1.5, pytest.param(0.75, marks=pytest.mark.slow)])
def test_dynamic_sizes_that_come_from_a_scale_factor(scale):
    def gradients(model, run, x):
        y = run(x.requires_grad_())
        return y, torch.autograd.grad(y, (x, model.a.weight), random_normal(y.shape, seed=1).to(y))

    with on_gpu() as gpu:
        model = Block(lambda m, x: m.a(F.interpolate(x, scale_factor=scale))).to(gpu.device, torch.bfloat16)
        compiled, exact = Compiled(model, dynamic=True), in_float64(model)
        for shape in ((2, 16, 5, 6), (3, 16, 7, 9)):
            x = random_normal(shape, device=gpu.device)
            assert_matches(gradients(model, compiled, x), gradients(exact, exact, in_float64(x)), roundings=3)
