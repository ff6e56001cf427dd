"""What is recorded with no GPU is what runs on CUDA tensors. The compiler is a fake here, and no kernel is launched."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cute_kernels as ck
from cute_kernels.architectures import ARCHITECTURES
from tests.registry.support import compiled as fake_compiler  # noqa: F401

from .deploying import Job, compiled, converted, precompile, problems_of, problems_served, recorded
from .process import on_cuda

pytestmark = pytest.mark.usefixtures("fake_compiler")

IMAGE, TOKENS = (2, 16, 6, 8), (2, 8, 16)


class Layers(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.conv, self.last_conv, self.conv1d = (
            nn.Conv2d(16, 16, 3, padding=1),
            nn.Conv2d(16, 8, 1),
            nn.Conv1d(8, 8, 3),
        )
        self.linear, self.last_linear = nn.Linear(16, 16), nn.Linear(16, 8)
        self.batch_norm, self.group_norm, self.prelu = nn.BatchNorm2d(16), nn.GroupNorm(4, 16), nn.PReLU(16)
        self.layer_norm, self.rms_norm = nn.LayerNorm(16), nn.RMSNorm(16)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)

    def forward(self, x):
        return self.function(self, x)


def eager_frame(m, x):
    """Dynamo cannot resume inside a loop, so it runs this whole frame eagerly."""
    for _ in range(2):
        x = conv_and_relu(m, x)
        torch._dynamo.graph_break()
        x = x + torch.zeros(x.shape, dtype=x.dtype, device=x.device).exp()
    return x


def conv_and_relu(m, x):
    return m.group_norm(m.conv(x)).relu()


def float32_region(m, x):
    y = m.conv(x)
    with torch.autocast(x.device.type, enabled=False):
        y = y * y.sigmoid().pow(2)
    return m.last_conv(y)


def attention(m, x, masked=False):
    heads = m.linear(x).unflatten(2, (2, 8)).transpose(1, 2)
    mask = x[:, None, :, :8] > 0 if masked else None
    return m.last_linear(F.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2).flatten(2))


def written_attention(m, x):
    query, key = (each.unflatten(2, (2, 8)).transpose(1, 2) for each in (m.linear(x), x))
    return m.last_linear((query @ key.transpose(-2, -1)).div(4.0).softmax(-1).matmul(key).transpose(1, 2).flatten(2))


def transposed_twice(m, x):
    tokens = m.conv(x).flatten(2).transpose(1, 2)
    return m.linear(m.group_norm(tokens.transpose(1, 2)).transpose(1, 2))


def constants(m, x):
    y = m.conv(x) * torch.ones_like(x) + x.new_zeros(16, 1, 1)
    return m.last_conv(y * torch.tensor(0.5, device=x.device)) + x.new_tensor([1.0] * 7 + [2.0])


def channels_last(m, x):
    y = F.max_pool2d(m.conv(x.contiguous(memory_format=torch.channels_last)), 2)
    return m.linear(m.conv(y).permute(0, 2, 3, 1).view(2, -1, 16)).relu()


FUNCTIONS = {
    "batch norm": (lambda m, x: m.last_conv(m.batch_norm(m.conv(x)).relu()), IMAGE),
    "group norm": (lambda m, x: m.last_conv(F.silu(m.group_norm(m.conv(x)))), IMAGE),
    "instance norm": (lambda m, x: m.conv1d(F.instance_norm(m.conv1d(x)).relu()), TOKENS),
    "layer norm": (lambda m, x: m.last_linear(m.layer_norm(m.linear(x) + x)), TOKENS),
    "rms norm": (lambda m, x: m.last_linear(m.rms_norm(m.linear(x))), TOKENS),
    "dropout": (lambda m, x: m.last_linear(F.dropout(F.gelu(m.linear(x)), 0.1, m.training)), TOKENS),
    "channel dropout": (lambda m, x: m.last_conv(F.dropout2d(m.conv(x).relu(), 0.1, m.training)), IMAGE),
    "prelu": (lambda m, x: m.last_conv(m.prelu(m.conv(x))), IMAGE),
    "mish": (lambda m, x: m.last_conv(F.mish(m.conv(x))), IMAGE),
    "ops in float32": (lambda m, x: m.last_linear(F.softplus(m.linear(x)).pow(2)).log_softmax(-1), TOKENS),
    "upsampling": (lambda m, x: m.conv(F.interpolate(m.conv(x), scale_factor=2.0)), IMAGE),
    "masked attention": (partial(attention, masked=True), TOKENS),
    "encoder": (lambda m, x: m.encoder(x), TOKENS),
    **{each.__name__: (each, TOKENS) for each in (attention, written_attention)},
    **{each.__name__: (each, IMAGE) for each in (float32_region, transposed_twice, constants, channels_last)},
}


def layers(name):
    function, shape = FUNCTIONS[name]
    return Layers(function), [shape]


def cases():
    """Each function in all four modes. The default run takes three of them, and CI one of each function."""
    quick = [("batch norm", False, True), ("layer norm", True, False), ("dropout", True, True)]
    for name in FUNCTIONS:
        for autocast, training in ((False, False), (True, False), (False, True), (True, True)):
            marks = [pytest.mark.slow] + [pytest.mark.exhaustive] * (autocast != training)
            label = f"{name}-{'autocast' if autocast else 'bfloat16'}-{'training' if training else 'inference'}"
            job = Job(partial(layers, name), autocast, training)
            marks = [] if (name, autocast, training) in quick else marks
            if name == "constants" and torch.__version__ < "2.12":
                marks.append(pytest.mark.xfail(reason="this torch cannot trace a 0-dim constant on the meta device"))
            yield pytest.param(job, id=label, marks=marks)


@pytest.mark.parametrize("job", list(cases()))
def test_compiled_model_runs_what_was_recorded(job, tmp_path, monkeypatch):
    workload = recorded(job, arch="sm_90a")
    precompile(workload, tmp_path, monkeypatch, "--arch", "sm_90a", *["--backward"] * job.training)
    assert problems_served(job) == problems_of(workload.layers)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batch norm", "group norm", "layer norm"])
def test_a_recorded_forward_pass_is_enough_to_train(name, tmp_path, monkeypatch):
    job = Job(partial(layers, name), training=True)
    model, inputs = job.prepared("meta")
    with ck.record(arch="sm_90a") as workload:
        compiled(model)(*inputs)
    precompile(workload, tmp_path, monkeypatch, "--arch", "sm_90a", "--backward")
    assert problems_served(job) >= problems_of(workload.layers)


@pytest.mark.parametrize("name", ["group norm", "channels_last", "attention", "float32_region"])
def test_converted_model_runs_what_was_recorded_under_autocast(name, tmp_path, monkeypatch):
    job = Job(partial(layers, name), autocast=True, training=True)
    workload = recorded(job, converted)
    precompile(workload, tmp_path, monkeypatch, "--arch", "sm_90a", "--backward")
    assert problems_served(job, converted) == problems_of(workload.layers)


class Special(nn.Module):
    """A stem, pooling, a pixel shuffle, and layers whose results are read contiguous."""

    def __init__(self):
        super().__init__()
        self.stem, self.pooled = nn.Conv2d(3, 64, 7, 2, 3), nn.Conv2d(64, 64, 1)
        self.shuffled, self.planar = nn.Conv2d(64, 256, 3, padding=1), nn.Conv2d(64, 64, 3, padding=1)
        self.pointwise = nn.Conv2d(64, 64, 1)

    def forward(self, image, planes):
        y = self.stem(image).relu()
        shuffled = F.pixel_shuffle(self.shuffled(y), 2).contiguous(memory_format=torch.channels_last)
        return self.pooled(y).relu().mean((2, 3)), shuffled, self.planar(y).contiguous(), self.pointwise(planes)


def special():
    return Special(), [(16, 3, 112, 112), (16, 64, 56, 56)]


@pytest.mark.slow
def test_the_special_routes_run_as_they_were_recorded(tmp_path, monkeypatch):
    workload = recorded(Job(special), arch="sm_90a")
    precompile(workload, tmp_path, monkeypatch, "--arch", "sm_90a")
    problems = problems_served(Job(special))
    assert problems == problems_of(workload.layers)
    choices = [ck.Registry().lookup(problem).plan.choice for problem in problems]
    assert {"patch", "by_sample"} <= {choice.route for choice in choices}
    assert any(choice.kernel.planar for choice in choices if choice.route != "by_sample")
    assert any(choice.kernel.statistics for choice in choices)
    assert any(problem.transposed and problem.rank == 3 for problem in problems)  # the shuffle


def with_an_eager_frame():
    return Layers(eager_frame), [IMAGE]


def converted_and_compiled(model, report=None):
    return compiled(ck.convert(model), report)


@pytest.mark.parametrize("route", [compiled, pytest.param(converted_and_compiled, marks=pytest.mark.slow)])
def test_model_with_a_frame_that_dynamo_runs_eagerly(route, tmp_path, monkeypatch):
    job = Job(with_an_eager_frame, autocast=True)
    workload = recorded(job, route, arch="sm_90a")
    precompile(workload, tmp_path, monkeypatch, "--arch", "sm_90a")
    assert problems_served(job, route) == problems_of(workload.layers)


class WideNorm(nn.Module):
    """Its epilogue needs more shared memory than sm_120 has."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(1024, 256), nn.LayerNorm(256)

    def forward(self, x, skip):
        y = self.linear(x) + skip
        return y, F.silu(self.norm(y))


def wide_norm():
    return WideNorm(), [(65536, 1024), (65536, 256)]  # enough rows for the norm to pay


def test_one_recording_serves_every_architecture(tmp_path, monkeypatch):
    job = Job(wide_norm)
    workload = recorded(job)
    assert problems_of(workload.variants["sm_120a"]) != problems_of(workload.layers)
    precompile(workload, tmp_path, monkeypatch, "--arch", ",".join(ARCHITECTURES))
    for arch in ARCHITECTURES:
        assert problems_served(job, arch=arch) == problems_of(workload.variants.get(arch, workload.layers))


def test_a_recording_for_one_architecture_serves_another_with_less_fused(tmp_path, monkeypatch, capsys):
    job = Job(wide_norm)
    precompile(recorded(job, arch="sm_90a"), tmp_path, monkeypatch, "--arch", "sm_120a")
    assert "unfused on sm_120a" in capsys.readouterr().err
    assert problems_served(job, arch="sm_120a") == {ck.LinearProblem((65536, 1024), (256, 1024), bias=True)}


@on_cuda
def test_meta_tensors_get_the_types_that_autocast_gives_cuda_tensors():
    """For every op in torch's own lists of what autocast covers."""
    from torch.utils._pytree import tree_leaves, tree_map_only

    with mock.patch("torch.backends.disable_global_flags"):  # or no later test in this process could set cuDNN's
        from torch.testing._internal.autocast_test_lists import AutocastTestLists

    def types(op, arguments, options):
        return [each.dtype for each in tree_leaves(op(*arguments, **options))]

    lists, compared = AutocastTestLists(torch.device("cuda")), 0
    owners = {"torch": torch, "nn": torch._C._nn, "linalg": torch._C._linalg}
    for kind in ("torch_fp16", "torch_fp32", "torch_need_autocast_promote", "nn_fp16", "nn_fp32", "linalg_fp16"):
        for name, arguments, *rest in getattr(lists, kind):
            # These run only on CUDA, are listed with no shapes, or have no fake kernel in torch 2.11.
            if not any(word in name for word in ("cudnn", "_cell", "einsum")) and name != "_convolution":
                op, options = getattr(owners[kind.partition("_")[0]], name), next(iter(rest), {})
                with torch._subclasses.FakeTensorMode() as mode, torch.autocast("cuda", torch.float16):
                    expected = types(op, tree_map_only(torch.Tensor, mode.from_tensor, arguments), options)
                on_meta = tree_map_only(torch.Tensor, lambda each: each.to("meta"), arguments)
                with ck.record(autocast=torch.float16):
                    assert types(op, on_meta, options) == expected, name
                compared += 1
    assert compared > 70
