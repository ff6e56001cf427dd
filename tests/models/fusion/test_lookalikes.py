"""Graphs that only look like something that can be fused, because their extents or their numbers happen to fit."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cute_kernels as ck
from cute_kernels import planning
from cute_kernels.models.compile import graph_pass
from cute_kernels.models.compile.check.rule import objections
from tests.harness import on_gpu, random_normal
from tests.models.modelling import Compiled, assert_matches, fused_on_meta, in_float64, relative_error


class Square(nn.Module):
    """Layers with 8 channels, for tensors whose other extents are 8 too."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.line, self.image, self.linear = nn.Conv1d(8, 8, 1), nn.Conv2d(8, 8, 1), nn.Linear(8, 8)
        self.norm, self.gain = nn.GroupNorm(2, 8), nn.Parameter(torch.rand(8) + 0.5)
        for parameter in self.norm.parameters():
            parameter.data.uniform_(0.5, 1.5)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def by_backend(model, inputs):
    return Compiled(model, fullgraph=True)


def by_fuse(model, inputs):
    return ck.fuse(torch.export.export(model, inputs)).module()


def centred_on_other_axes(m, x):
    grouped = m.image(x).float().view(2, 1, 8, 16).view(2, 1, 2, 64)
    return m.image((grouped - torch.var_mean(grouped, (2, 3), correction=0)[1]).view(x.shape).to(x.dtype))


def scaled_by_one_number(m, x):
    y = m.image(x)
    mean = torch.var_mean(y.float(), (2, 3), correction=0, keepdim=True)[1]
    return (y - mean) * m.gain[0].float()


LOOKALIKES = {
    "a line seen as an image": (lambda m, x: m.image(m.norm(m.line(x).view(1, 8, 8, 4))), (1, 8, 32)),
    "an image seen as a line": (lambda m, x: m.line(m.norm(m.image(x).flatten(2))), (2, 8, 8, 4)),
    "samples seen as channels": (lambda m, x: m.image(m.norm(m.line(x).view(2, 8, 8, 2))), (8, 8, 4)),
    "a mean that lost its axes": (centred_on_other_axes, (2, 8, 4, 4)),
    "a scale with no axes": (scaled_by_one_number, (2, 8, 4, 4)),
    "its own transpose": (lambda m, x: (y := m.linear(x)) + y.mT, (8, 8)),
    "an outer product": (lambda m, x: ((y := m.linear(x))[:, :, None] * y[:, None]).sum(2, keepdim=True), (8, 8)),
    "a gain along the other axis": (lambda m, x: m.line(x).mT * m.gain, (8, 8, 8)),
    "a gain along part of an axis": (lambda m, x: m.line(x).view(8, 8, 2, 8) * m.gain, (8, 8, 16)),
    "a norm of shuffled channels": (
        lambda m, x: m.norm(m.line(x).view(8, 2, 4, 8).transpose(1, 2).flatten(1, 2)),
        (8, 8, 8),
    ),
    "a norm of swapped samples": (lambda m, x: F.instance_norm(m.line(x).transpose(0, 1)), (8, 8, 8)),
    "a mean of another axis": (lambda m, x: (y := m.linear(x)) - y.mean(1), (8, 8)),
}


@pytest.mark.sampled(default=3, ci=12)
@pytest.mark.parametrize("route", [by_backend, pytest.param(by_fuse, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LOOKALIKES)
def test_equal_extents_prove_nothing(name, route):
    function, shape = LOOKALIKES[name]
    with on_gpu() as gpu, torch.no_grad():
        model, x = Square(function).to(gpu.device, torch.bfloat16), random_normal(shape, device=gpu.device)
        actual, eager = route(model, (x,))(x), model(x)
        assert actual.dtype == eager.dtype
        assert_matches(actual, in_float64(model)(in_float64(x)), roundings=3)


def test_the_check_refuses_a_fusion_whose_labels_or_types_are_wrong(monkeypatch):
    found = []

    def inspect(fusions):
        fusion = next(iter(fusions))
        last, (_, axes) = list(fusion.members.items())[-1]
        swapped = {last: fusion.members[last]._replace(axes=(*axes[:2], axes[3], axes[2]))}
        widened = {last: replace(fusion.written[last], dtype="float32")}
        looped = fusion.operands[0]._replace(node=fusion.product.nodes[0])
        changes = [{}, {"members": fusion.members | swapped}, {"written": widened}, {"operands": (looped,)}]
        found[:] = [next(objections(replace(fusion, **change)), None) for change in changes]
        yield fusion

    monkeypatch.setattr(graph_pass, "checked", inspect)
    fused_on_meta(lambda m, x: m.a(x) + x, shape=(2, 16, 5, 5))
    assert found[0] is None
    assert "axes" in found[1] and "shape and type" in found[2] and "from the product itself" in found[3]


MASKS = {
    "equal": lambda m, x, mask: m.linear(x).masked_fill(mask == -1e4, 0),
    "at most": lambda m, x, mask: m.linear(x).masked_fill(mask <= -1e4, 0),
    "widened first": lambda m, x, mask: m.linear(x).masked_fill(mask.float() == -1e4, 0),
    "a 0-dim tensor": lambda m, x, mask: m.linear(x).masked_fill(mask == m.gain.float()[0] * 0 - 1e4, 0),
    "filled, then tested": lambda m, x, mask: (y := m.linear(x) + mask).masked_fill(y == -1e4, 0),
    "a prologue": lambda m, x, mask: m.line(mask[None].masked_fill(mask[None] == -1e4, 1)),
}


@pytest.mark.sampled(default=2)
@pytest.mark.parametrize("name", MASKS)
def test_a_number_is_compared_in_the_tensors_type(name, monkeypatch):
    """Bfloat16 holds -1e4 as -9984, so here eager is the reference, and float64 is not."""
    monkeypatch.setattr(planning, "feeding_pays", lambda *_: True)
    with on_gpu() as gpu, torch.no_grad():
        model, x = Square(MASKS[name]).to(gpu.device, torch.bfloat16), random_normal((8, 8), device=gpu.device)
        mask = torch.zeros_like(x).masked_fill(x > 0, -1e4)
        assert_matches(Compiled(model, fullgraph=True)(x, mask), in_float64(model(x, mask)), roundings=3)


ACTIVATIONS = {
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "hardtanh": lambda y, s: F.hardtanh(y, -s, s),
    "softplus": F.softplus,
    "threshold": lambda y, s: F.threshold(y, 0.0, s),
    "clamp": lambda y, s: y.clamp(max=s),
}


@pytest.mark.sampled(default=1, ci=3)
@pytest.mark.parametrize(
    "name", [name if name == "leaky_relu" else pytest.param(name, marks=pytest.mark.slow) for name in ACTIVATIONS]
)
def test_an_activation_sees_each_value_of_a_changing_float(name):
    """Through Inductor itself, since its caches are where a fixed value would be met again."""
    torch.compiler.reset()
    with on_gpu() as gpu, torch.no_grad():
        model = Square(lambda m, x, s: ACTIVATIONS[name](m.linear(x * s), s + 0.125)).to(gpu.device, torch.bfloat16)
        x, compiled = random_normal((8, 8), device=gpu.device), torch.compile(model, backend="cute_kernels")
        for s in (0.25, 0.5, 1.5, 0.75):
            assert_matches(compiled(x, s), in_float64(model)(in_float64(x), s), roundings=3)


@pytest.mark.sampled(default=1, ci=3)
@pytest.mark.parametrize(
    ("dtype", "rank", "padding"),
    [
        (torch.bfloat16, 2, 0),
        (torch.bfloat16, 1, 1),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(torch.float16, 2, 0), (torch.bfloat16, 3, 0)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_folded_upsampling_of_an_offset_has_no_checkerboard(dtype, rank, padding, inductor):
    torch.compiler.reset()
    layer = getattr(nn, f"Conv{rank}d")(16, 16, 3, padding=padding, bias=False)
    taps = random_normal(layer.weight.shape, dtype, scale=0.1).flatten(2)
    half = taps[..., : taps.shape[-1] // 2]
    layer.weight.data = torch.cat((half, half[..., :1] * 0, -half.roll(1, -1)), -1).view_as(
        layer.weight
    )  # they sum to zero
    with on_gpu() as gpu, torch.no_grad():
        model, report = nn.Sequential(nn.Upsample(scale_factor=2), layer).to(gpu.device), ck.Report()
        x = random_normal((1, 16, *(4,) * rank), dtype, gpu.device) + 100
        compiled = (
            torch.compile(model, backend="cute_kernels", options={"report": report}) if inductor else Compiled(model)
        )
        inside = (..., slice(padding, -padding or None))  # at a padded border the offset itself is the largest term
        actual, exact = compiled(x)[inside], in_float64(model)(in_float64(x))[inside]
        assert relative_error(actual, exact) < 2 * relative_error(exact.to(dtype), exact)
    assert [decision.fused for decision in (report if inductor else compiled.report)] == [("upsample",)]


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize(
    "function",
    [lambda m, x: x + m.image(F.silu(x)), lambda m, x: m.image(F.interpolate(x, scale_factor=2))],
    ids=["prologue", "folded upsampling"],
)
def test_a_fused_program_has_the_right_gradient_or_refuses(function, monkeypatch):
    monkeypatch.setattr(planning, "feeding_pays", lambda *_: True)
    with on_gpu() as gpu:
        model = Square(function)
        model.image = nn.Conv2d(32, 32, 3, padding=1)
        model, x = model.to(gpu.device, torch.bfloat16), random_normal((1, 32, 16, 16), device=gpu.device)
        served, exact = by_fuse(model, (x,)), in_float64(model)

        def gradients(run, x, weight):
            y = run(x.requires_grad_())
            return torch.autograd.grad(y, (x, weight), random_normal(y.shape, seed=1).to(y))

        if any("conv_fed" in node.name for node in served.graph.nodes):
            with pytest.raises(ck.UnsupportedProblem, match="no gradient"):
                gradients(served, x, model.image.weight)
        else:
            expected = gradients(exact, in_float64(x), exact.image.weight)
            assert_matches(gradients(served, x, model.image.weight), expected, roundings=3)
