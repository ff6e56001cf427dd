"""Norms, upsampling and prologues in whole graphs, held to float64."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cute_kernels as ck
from cute_kernels import planning
from cute_kernels.models.compile.backend import compile_graph
from tests.harness import on_gpu, random_normal
from tests.models.modelling import Block, Compiled, assert_matches, calls, check, fused_on_meta, in_float64, layout_of

REDUCTIONS = {"var_mean", "mean", "sum", "group_norm", "instance_norm", "layer_norm", "rms_norm", "linalg_vector_norm"}


@pytest.fixture(autouse=True)
def feeding(monkeypatch):
    """Whether a prologue pays is the cost model's affair. Here it does not, until a test calls this."""
    monkeypatch.setattr(planning, "feeding_pays", lambda *_: False)
    return partial(monkeypatch.setattr, planning, "feeding_pays", lambda *_: True)


def group_norm(m, x, groups=4):
    return F.group_norm(x, groups, m.gain, m.norm.bias)


def instance_norm(m, x):
    return F.instance_norm(x, weight=m.gain, bias=m.norm.bias)


def last(x):
    return x.permute(0, 2, 3, 1)


def first(x):
    return x.permute(0, 3, 1, 2)


def written_out(x):
    centred = x - x.mean(1, keepdim=True)
    return centred / (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()


def two_readers(m, x):
    y = m.a(x)
    return group_norm(m, y), F.group_norm(torch.cat((y, m.b(x) + x), 1), 1)


NORMS = {
    "group": (lambda m, x: m.b(F.silu(group_norm(m, m.a(x)))), ["statistics", ""]),
    "residual": (lambda m, x: group_norm(m, m.a(x) + x), ["add statistics"]),
    "no affine": (lambda m, x: F.group_norm(m.a(x), 4), ["statistics"]),
    "one channel a group": (lambda m, x: group_norm(m, m.a(x), 16), ["statistics"]),
    "instance": (lambda m, x: m.b(F.leaky_relu_(instance_norm(m, m.a(x)))), ["statistics", ""]),
    "after a linear layer": (lambda m, x: group_norm(m, first(m.linear(last(x))) + x), ["add statistics"]),
    "rms": (lambda m, x: F.silu(F.normalize(m.a(x), dim=1) * m.gain[:, None, None]), ["norm"]),
    "rms, with the sum kept": (lambda m, x: (y := m.a(x) + x, F.rms_norm(last(y), (16,), m.gain, 1e-6)), ["add norm"]),
    "layer": (lambda m, x: F.layer_norm(last(m.a(x)), (16,), m.gain, m.norm.bias), ["norm"]),
    "written out": (lambda m, x: written_out(m.a(x).float() if x.itemsize < 4 else m.a(x)).to(x.dtype), ["norm"]),
}


@pytest.mark.sampled(default=2)
@pytest.mark.parametrize("name", NORMS)
def test_no_reduction_is_left(name):
    compiled, _ = check(*NORMS[name])
    assert REDUCTIONS.isdisjoint(calls(compiled.graphs[0]))


def test_a_norm_of_a_cat_pools_the_statistics_of_its_parts():
    compiled, _ = check(two_readers, ["statistics", "add statistics"])
    reduced = [node.args[0].meta["val"] for node in compiled.graphs[0].nodes if "var_mean" in node.name]
    assert reduced and all(each.numel() <= 2 * 32 for each in reduced)


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda m, x: F.layer_norm(m.b(x), (6,)), (2, 16, 5, 6)),
        (lambda m, x: m.b(instance_norm(m, x)), (2, 16, 5, 6)),
        (lambda m, x: group_norm(m, m.b(x).transpose(1, 2)), (2, 16, 16, 3)),
    ],
    ids=["over a row", "before any product", "across the product's channels"],
)
def test_other_norms_stay_on_torch(function, shape):
    check(function, [""], shape)


@pytest.mark.slow
def test_a_group_norm_of_one_pixel_is_a_norm_over_groups_of_channels():
    check(lambda m, x: group_norm(m, m.b(x), 2), ["norm"], (2, 16, 1, 1))


def test_an_empty_batch_and_torch_s_errors():
    assert not any(fused_on_meta(lambda m, x: group_norm(m, m.a(x)), shape=(0, 16, 5, 6)).fused)
    with pytest.raises(Exception, match="more than 1 spatial element"):
        fused_on_meta(lambda m, x: instance_norm(m, m.b(x)), shape=(2, 16, 1, 1))


def sandwich(norm):
    torch.manual_seed(0)
    for parameter in norm.parameters():
        parameter.data.uniform_(0.5, 1.5)
    return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, bias=False), norm, nn.SiLU(), nn.Conv2d(16, 16, 1, bias=False))


def step(model, run, x):
    y = run(x)
    return y, torch.autograd.grad(y, list(model.parameters()), x), [each.double() for each in model.buffers()]


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize(
    "norm",
    [
        partial(nn.BatchNorm2d, 16),
        partial(nn.GroupNorm, 4, 16),
        partial(nn.InstanceNorm2d, 16, affine=True, track_running_stats=True),
    ],
    ids=["batch", "group", "instance"],
)
def test_training_takes_statistics_from_fprop_and_sums_from_dgrad(norm):
    with on_gpu() as gpu:
        model = sandwich(norm()).to(gpu.device, torch.bfloat16)
        exact, x = in_float64(model), random_normal((2, 16, 5, 6), device=gpu.device)
        compiled = Compiled(model, fullgraph=True)
        assert_matches(step(model, compiled, x), step(exact, exact, in_float64(x)), roundings=3)
    assert compiled.fused == ["statistics", ""]
    reduced = (
        node.args[0] for graph in compiled.graphs for node in graph.nodes if node.name.startswith(("sum", "var"))
    )
    assert all(node.meta["val"].numel() <= 2 * 16 for node in reduced)


def test_a_bias_gradient_comes_from_the_dgrad():
    with on_gpu() as gpu:
        model = nn.Sequential(nn.Conv2d(16, 16, 1), nn.Tanh(), nn.Conv2d(16, 16, 1, bias=False))
        model = model.to(gpu.device, torch.bfloat16)
        exact, x = in_float64(model), random_normal((2, 16, 5, 6), device=gpu.device)
        compiled = Compiled(model)
        assert_matches(step(model, compiled, x), step(exact, exact, in_float64(x)), roundings=3)
    assert "sum" not in calls(compiled.graphs[1])


def upsampled(layer, **how):
    torch.manual_seed(0)
    return nn.Sequential(nn.Upsample(**how), layer(), nn.ReLU())


UPSAMPLINGS = {
    "1d": (partial(nn.Conv1d, 16, 16, 3, padding=1), {"scale_factor": 2}, (7,)),
    "2d": (partial(nn.Conv2d, 16, 16, 3, padding=1), {"size": (10, 12), "mode": "nearest-exact"}, (5, 6)),
    "unpadded, in groups": (partial(nn.Conv2d, 16, 32, 3, groups=2), {"scale_factor": 2}, (5, 6)),
    "3d": (partial(nn.Conv3d, 16, 16, 3, padding=1), {"scale_factor": 2}, (2, 3, 2)),
    "some axes": (partial(nn.Conv3d, 16, 16, (2, 3, 3), padding=1), {"scale_factor": (1, 2, 2)}, (3, 3, 2)),
}


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("name", UPSAMPLINGS)
def test_upsampling_is_folded_into_the_weight(name):
    layer, how, pixels = UPSAMPLINGS[name]
    with on_gpu() as gpu, torch.no_grad():
        model = upsampled(layer, **how).to(gpu.device, torch.bfloat16)
        x, compiled = random_normal((2, 16, *pixels), device=gpu.device), Compiled(model)
        actual = compiled(x)
        assert_matches(actual, in_float64(model)(in_float64(x)))
        assert layout_of(actual) == layout_of(model(x))
    assert compiled.fused == ["upsample relu"] and "_unsafe_index" not in calls(compiled.graphs[0])


@pytest.mark.parametrize(("side", "fused"), [(8, "relu"), (32, "upsample relu")])
def test_a_large_weight_is_folded_only_for_a_large_image(side, fused):
    with torch.device("meta"):
        model = upsampled(partial(nn.Conv2d, 1280, 1280, 3, padding=1), scale_factor=2).bfloat16()
    with torch.no_grad():
        compiled = Compiled(model)
        compiled(torch.empty(8, 1280, side, side, dtype=torch.bfloat16, device="meta"))
    assert compiled.fused == [fused]


@pytest.mark.sampled(default=2)
@pytest.mark.parametrize(
    ("how", "training", "options"),
    [
        ({"scale_factor": 3}, False, {}),
        ({"scale_factor": 2.15}, False, {}),  # doubles these sizes, but picks other pixels
        ({"scale_factor": 2, "mode": "bilinear"}, False, {}),
        ({"scale_factor": 2}, True, {}),
        ({"scale_factor": 2}, False, {"fold_upsample": False}),
    ],
)
def test_where_upsampling_stays(how, training, options):
    torch.compiler.reset()
    model, report = upsampled(UPSAMPLINGS["2d"][0], **how).to("meta", torch.bfloat16), ck.Report()
    x = torch.empty(2, 16, 5, 6, dtype=torch.bfloat16, device="meta")
    with torch.set_grad_enabled(training):
        torch.compile(model, backend=compile_graph, options={"report": report, **options})(x)
    if not training:
        ck.fuse(torch.export.export(model, (x,)), report=report, **options)
    assert {decision.fused for decision in report} == {("relu",)}


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize(
    ("function", "fused", "left"),
    [
        (lambda m, x: m.a(F.silu(group_norm(m, m.a(x)))), ["statistics", "prologue"], ["conv", "conv_fed"]),
        (lambda m, x: m.a(F.leaky_relu_(instance_norm(m, m.a(x)))), ["statistics", "prologue"], ["conv", "conv_fed"]),
        (lambda m, x: m.a(F.silu(torch.cat((x[:, :8], x[:, 8:] * 2), 1))), ["cat prologue"], ["mul", "conv_fed"]),
    ],
    ids=["group", "instance", "cat"],
)
def test_the_next_convolution_applies_the_norm(function, fused, left, feeding):
    feeding()
    compiled, _ = check(function, fused)
    assert [name for name in calls(compiled.graphs[0]) if name != "clone"] == left


def test_no_prologue_where_the_wgrad_reads_the_activated_tensor(feeding):
    feeding()
    assert fused_on_meta(lambda m, x: m.a(m.norm(m.a(x)).relu()), training=True).fused == ["statistics", ""]


def decoder():
    layers = sandwich(nn.GroupNorm(4, 16))
    instance = nn.InstanceNorm2d(16, affine=True), nn.LeakyReLU(inplace=True)
    return nn.Sequential(*layers, *instance, *upsampled(UPSAMPLINGS["2d"][0], scale_factor=2))


def test_one_graph_serves_every_size(feeding):
    feeding()
    with on_gpu() as gpu, torch.no_grad():
        model = decoder().to(gpu.device, torch.bfloat16)
        compiled = Compiled(model, dynamic=True, fullgraph=True)
        for shape in ((2, 16, 5, 6), (3, 16, 4, 7)):
            x = random_normal(shape, device=gpu.device)
            assert_matches(compiled(x), in_float64(model)(in_float64(x)), roundings=3)
    assert compiled.fused == ["statistics", "prologue statistics", "upsample relu"]


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_exported_program_gets_the_same(dynamic):
    with on_gpu() as gpu, torch.no_grad():
        model, report = decoder().to(gpu.device, torch.bfloat16), ck.Report()
        x, auto = random_normal((2, 16, 5, 6), device=gpu.device), torch.export.Dim.AUTO
        sizes = [{0: auto, 2: auto, 3: auto}] if dynamic else None
        fused = ck.fuse(torch.export.export(copy.deepcopy(model), (x,), dynamic_shapes=sizes), report=report)
        x = random_normal((3, 16, 4, 7), device=gpu.device) if dynamic else x
        assert_matches(fused.module()(x), in_float64(model)(in_float64(x)), roundings=3)
    assert [decision.fused for decision in report] == [("statistics",), ("statistics",), ("upsample", "relu")]
    assert REDUCTIONS.isdisjoint(calls(fused.graph))


def by_inductor(model):
    torch.compiler.reset()
    return torch.compile(model, backend="cute_kernels", fullgraph=True)


@pytest.mark.sampled(ci=1)
@pytest.mark.parametrize("fed", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_inductor_lowers_all_that_the_pass_adds(fed, feeding):
    if fed:
        feeding()
    with on_gpu() as gpu, torch.no_grad():
        model, x = decoder().to(gpu.device, torch.bfloat16), random_normal((2, 16, 5, 6), device=gpu.device)
        assert_matches(by_inductor(model)(x), in_float64(model)(in_float64(x)), roundings=3)


def recorded(model, shape, device):
    model = model.to(device, torch.bfloat16)
    with ck.record() as workload, torch.no_grad():
        by_inductor(model)(torch.ones(shape, dtype=torch.bfloat16, device=device))
    return {layer.problem for layer in workload.layers}


def norm_of_tokens(m, x):
    tokens = m.a(x).flatten(2).transpose(1, 2)
    return m.linear(group_norm(m, tokens.transpose(1, 2)).transpose(1, 2))


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("make", [decoder, partial(Block, norm_of_tokens)], ids=["prologues", "transposed twice"])
def test_a_recording_on_the_meta_device_holds_the_problems_that_inductor_runs(make, feeding):
    feeding()
    with on_gpu() as gpu:
        planned, run = (recorded(make(), (2, 16, 5, 6), device) for device in ("meta", gpu.device))
    assert run and planned == run
    assert any(getattr(problem, "prologue_operands", ()) for problem in run) == (make is decoder)


@pytest.mark.slow
@pytest.mark.sampled(ci=1)
@pytest.mark.parametrize("name", UPSAMPLINGS)
def test_inductor_folds_a_weight_that_is_stored_channels_last(name):
    layer, how, pixels = UPSAMPLINGS[name]
    with on_gpu() as gpu, torch.no_grad():
        model = ck.convert(upsampled(layer, **how).to(gpu.device, torch.bfloat16).eval(), channels_last=True)
        x = random_normal((2, 16, *pixels), device=gpu.device)
        assert_matches(by_inductor(model)(x), in_float64(model)(in_float64(x)), roundings=3)


@pytest.mark.slow
def test_inductor_trains_through_a_batch_norm():
    with on_gpu() as gpu:
        model = sandwich(nn.BatchNorm2d(16)).to(gpu.device, torch.bfloat16)
        exact, x = in_float64(model), random_normal((2, 16, 5, 6), device=gpu.device)
        assert_matches(step(model, by_inductor(model), x), step(exact, exact, in_float64(x)), roundings=3)
