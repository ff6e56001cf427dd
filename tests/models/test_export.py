"""`ck.fuse`, on exported programs."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import cute_kernels as ck
from tests.harness import on_gpu, random_normal

from .fusion.test_fusion import geglu, snake, tokens_to_image
from .modelling import Block, assert_matches, calls, in_float64
from .test_backend import residual_block


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def flattened(m, x):
    return residual_block(m, x).view(x.shape[0], -1).softmax(1)


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (flattened, [("a", "batch_norm", "add", "relu"), ("b", "batch_norm")]),
        (snake, [("a", "mul", "sin", "pow", "add")]),
        (tokens_to_image, [("linear", "contiguous", "add")]),
        (geglu, [("wide", "gelu", "mul")]),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_fused_program_is_saved_and_serves_any_size(function, fused):
    with on_gpu() as gpu:
        model, report = Block(function).to(gpu.device, torch.bfloat16), ck.Report()
        example = random_normal((2, 16, 5, 6), device=gpu.device)
        sizes = {0: Dim("batch", max=64), 3: 2 * Dim("half", min=2, max=64)}
        program = torch.export.export(model, (example,), dynamic_shapes={"x": sizes})
        served = saved_and_loaded(ck.fuse(program, strict=True, report=report)).module()
        for x in (example, random_normal((3, 16, 5, 4), device=gpu.device)):
            gpu.launches.clear()
            assert_matches(served(x), in_float64(model)(in_float64(x)), roundings=3)
            assert len(gpu.launches) == len(fused)
    assert [(decision.layer, *decision.fused) for decision in report] == fused


def on_meta(function):
    model = Block(function).to("meta", torch.bfloat16)
    return model, torch.export.export(model, (torch.empty(2, 16, 5, 6, device="meta").bfloat16(),))


def test_the_original_is_left_alone_and_channels_last_weights_need_no_copy():
    model, program = on_meta(residual_block)
    before, fused = str(program), ck.fuse(program)
    assert calls(fused.graph).count("clone") == 2  # the input and the 3x3 weight
    assert str(program) == before and model.a.weight.is_contiguous()
    with on_gpu() as gpu:
        model = Block(residual_block).to(gpu.device, torch.bfloat16, memory_format=torch.channels_last)
        x = random_normal((2, 16, 5, 6), device=gpu.device).to(memory_format=torch.channels_last)
        assert "clone" not in calls(ck.fuse(torch.export.export(model, (x,))).graph)


def test_fused_program_shares_every_weight_with_the_model():
    with on_gpu() as gpu, torch.no_grad():
        model = Block(residual_block).to(gpu.device, torch.bfloat16)
        x = random_normal((2, 16, 5, 6), device=gpu.device)
        served = ck.fuse(torch.export.export(model, (x,))).module()
        model.load_state_dict(
            {name: value.flip(0) if value.ndim else value for name, value in model.state_dict().items()}
        )
        model.b.weight.data.neg_()
        assert_matches(served(x), in_float64(model)(in_float64(x)), roundings=3)


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.linear(x.flatten(1).unflatten(1, (30, 16))),
        lambda m, x: m.a(x) + x.tanh().flatten(1).sum(1)[:, None, None, None],
        lambda m, x: m.linear(x.reshape(-1, 16)).relu(),
    ],
)
def test_fused_program_takes_another_layout_than_its_example(function):
    with on_gpu() as gpu, torch.no_grad():
        model, x = Block(function).to(gpu.device, torch.bfloat16), random_normal((2, 16, 5, 6), device=gpu.device)
        served = ck.fuse(torch.export.export(model, (x,))).module()
        for other in (x.contiguous(memory_format=torch.channels_last), x.mT.contiguous().mT):
            assert_matches(served(other), in_float64(model)(in_float64(x)), roundings=3)


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("norm", [nn.RMSNorm(16), nn.RMSNorm(16, 1e-3, False), nn.LayerNorm(16, bias=False)], ids=repr)
def test_norm_after_a_linear_layer(norm):
    torch.manual_seed(0)
    with on_gpu() as gpu, torch.no_grad():
        model, report = nn.Sequential(nn.Linear(16, 16, bias=False), norm).to(gpu.device, torch.bfloat16), ck.Report()
        x = random_normal((2, 5, 16), device=gpu.device, scale=0.05)  # small enough for a wrong epsilon to show
        fused = ck.fuse(torch.export.export(model, (x,)), report=report)
        assert_matches(fused.module()(x), in_float64(model)(in_float64(x)))
    assert [decision.fused for decision in report] == [("norm",)]


def test_other_ops_stay_as_the_model_called_them():
    def function(m, x):
        h = F.interpolate(m.a(F.group_norm(x, 4)), scale_factor=2)
        return F.scaled_dot_product_attention(h, h, h)

    left = set(calls(ck.fuse(on_meta(function)[1]).graph)) - {"clone"}
    assert left == {"conv", "group_norm", "upsample_nearest2d", "scaled_dot_product_attention"}


def test_fusing_twice_changes_nothing():
    once = ck.fuse(on_meta(residual_block)[1])
    assert calls(ck.fuse(once).graph).count("conv") == calls(once.graph).count("conv") == 2


def test_program_that_cannot_run_says_so():
    program = torch.export.export(torch.nn.Linear(8, 8).double(), (torch.zeros(2, 8, dtype=torch.float64),))
    with pytest.warns(RuntimeWarning, match="stays on torch.*float64"):
        ck.fuse(program)
    with pytest.raises(ck.UnsupportedProblem, match="float64"):
        ck.fuse(program, strict=True)
    with pytest.raises(TypeError, match="not Linear"):
        ck.fuse(torch.nn.Linear(8, 8))
