"""Sums over pixels in the epilogue, the scales that they lead to, and batch norm after a linear layer."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cute_kernels as ck
from cute_kernels import planning
from tests.harness import on_gpu, random_normal
from tests.models.modelling import (
    Block,
    Compiled,
    assert_matches,
    calls,
    check,
    fused_on_meta,
    in_float64,
    randomize_norms,
)

from .test_norms import REDUCTIONS, first, last


@pytest.fixture(autouse=True)
def everything_pays(monkeypatch):
    monkeypatch.setattr(planning, "feeding_pays", lambda *_: True)


def squeeze_and_excite(m, x):
    y = F.silu(m.a(x))
    return m.b(y * m.linear(F.adaptive_avg_pool2d(y, 1).flatten(1)).sigmoid()[:, :, None, None])


def response_norm(m, x):
    y = F.gelu(m.linear(last(x)))
    response = torch.linalg.vector_norm(y, dim=(1, 2), keepdim=True)
    return m.wide(m.gain * (y * (response / response.mean(-1, keepdim=True))) + m.norm.bias + y)


POOLINGS = {
    "global": (lambda m, x: m.a(x).relu().mean((2, 3)), ["relu sums"]),
    "of a residual": (lambda m, x: (y := m.a(x) + x, y.flatten(2).sum(-1)), ["add sums"]),
    "over the batch too": (lambda m, x: (y := m.a(x).abs(), y.float().mean((0, 2, 3))), ["abs sums"]),
    "after a linear layer": (lambda m, x: first(m.linear(last(x))).exp().mean((-2, -1), True), ["exp sums"]),
    "two at once": (lambda m, x: (y := m.a(x).relu(), y.mean((2, 3)), (y * x.abs()).sum((2, 3))), ["relu sums"]),
    "squeeze and excitation": (squeeze_and_excite, ["silu sums", "sigmoid", "prologue"]),
}


@pytest.mark.sampled(default=2)
@pytest.mark.parametrize("name", POOLINGS)
def test_no_reduction_is_left(name):
    compiled, _ = check(*POOLINGS[name])
    assert REDUCTIONS.isdisjoint(calls(compiled.graphs[0]))


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("route", ["backend", "fuse"])
@pytest.mark.parametrize("function", [response_norm, squeeze_and_excite])
def test_a_scale_for_each_sample_goes_into_the_next_prologue(function, route):
    with on_gpu() as gpu, torch.no_grad():
        model, x = Block(function).to(gpu.device, torch.bfloat16), random_normal((3, 16, 5, 6), device=gpu.device)
        run = compiled = Compiled(model, fullgraph=True)
        if route == "fuse":
            run = ck.fuse(torch.export.export(model, (x,)), report=compiled.report).module()
        assert_matches(run(x), in_float64(model)(in_float64(x)), roundings=3)
    assert compiled.fused[0].endswith("sums") and compiled.fused[-1] == "prologue"


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.a(x).mean(2),
        lambda m, x: m.a(x).mean((1, 2)),
        lambda m, x: m.a(x).transpose(1, 2).mean((2, 3)),
        lambda m, x: m.a(x).view(16, 16, 4, 64).sum(-1),
        lambda m, x: m.a(x).amax((2, 3)),
    ],
)
def test_other_reductions_stay_with_torch(function):
    assert fused_on_meta(function, shape=(16, 16, 16, 16)).fused == [""]


def test_a_result_that_is_only_pooled_is_never_stored():
    compiled = fused_on_meta(POOLINGS["global"][0])
    (op,) = (node for node in compiled.graphs[0].nodes if node.name.startswith("conv_"))
    assert [(each.shape, each.dtype) for each in op.meta["val"]] == [((2, 16), torch.bfloat16)]


@pytest.mark.parametrize(("pixels", "fused"), [((1, 2), ""), ((56, 56), "sums")])
def test_sums_stay_with_torch_where_they_do_not_pay(pixels, fused):
    """A tile spans dozens of samples of two pixels, and would reduce each by itself."""
    shape = (2**21 // (pixels[0] * pixels[1]), 16, *pixels)
    assert fused_on_meta(lambda m, x: (y := m.b(x), y.mean((2, 3))), shape=shape).fused == [fused]


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("route", ["backend", "fuse"])
@pytest.mark.parametrize(("features", "groups"), [(64, 4), (512, 8)])
def test_group_norm_after_a_linear_layer(features, groups, route):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, features), nn.SiLU(), nn.GroupNorm(groups, features), nn.Tanh())
    for parameter in model[2].parameters():
        parameter.data.uniform_(0.5, 1.5)
    with on_gpu() as gpu, torch.no_grad():
        model, x = model.to(gpu.device, torch.bfloat16), random_normal((groups, 16), device=gpu.device)
        run = compiled = Compiled(model, fullgraph=True)
        if route == "fuse":
            run = ck.fuse(torch.export.export(model, (x,)), report=compiled.report).module()
        assert_matches(run(x), in_float64(model)(in_float64(x)))
    assert compiled.fused == ["silu norm"]


class Tokens(nn.Sequential):
    def forward(self, x):
        linear, norm = self
        return norm(linear(x).mT)


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize(
    ("container", "between", "shape"),
    [(nn.Sequential, [], (40, 16)), (nn.Sequential, [nn.Flatten(0, 1)], (4, 16, 16)), (Tokens, [], (4, 16, 16))],
    ids=["rows", "flattened", "transposed"],
)
def test_training_batch_norm_after_a_linear_layer(container, between, shape):
    def step(model, run, x):
        y = run(x.requires_grad_())
        gradients = torch.autograd.grad(y, (x, model[0].weight), random_normal(y.shape, seed=1).to(y))
        return y, gradients, model[-1].running_mean, model[-1].running_var

    torch.manual_seed(0)
    with on_gpu() as gpu:
        model = randomize_norms(container(nn.Linear(16, 16), *between, nn.BatchNorm1d(16)))
        model, x = model.to(gpu.device, torch.bfloat16), random_normal(shape, device=gpu.device)
        compiled, exact = Compiled(model, fullgraph=True), in_float64(model)
        assert_matches(step(model, compiled, x), step(exact, exact, in_float64(x)), roundings=3)
    assert compiled.fused == ["statistics"] and "var_mean" not in calls(compiled.graphs[0])
