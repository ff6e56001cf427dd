"""A `pixel_shuffle` after a convolution is done by the store."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import cute_kernels as ck
from tests.harness import on_gpu, random_normal
from tests.models.modelling import Compiled, assert_matches, calls, fused_on_meta, in_float64


class Upscaler(nn.Module):
    def __init__(self, channels, factor, after, **convolution):
        super().__init__()
        torch.manual_seed(0)
        self.factor, self.after = factor, after
        self.convolution, self.prelu = nn.Conv2d(8, channels * factor**2, **convolution), nn.PReLU()

    def forward(self, x):
        return self.after(self, F.pixel_shuffle(self.convolution(x), self.factor), x)


def with_skip(m, y, x):
    return y + F.interpolate(x, scale_factor=m.factor)


MODELS = {
    "bare": (8, 2, lambda m, y, x: y, {"kernel_size": 3, "padding": 1, "bias": False}),
    "activated": (8, 2, lambda m, y, x: m.prelu(y), {"kernel_size": 3, "padding": 1}),
    "with a skip": (8, 3, with_skip, {"kernel_size": (3, 1), "padding": (1, 0)}),
    "one channel": (1, 4, lambda m, y, x: y.tanh(), {"kernel_size": (2, 3), "padding": (0, 2)}),
}


@pytest.mark.sampled(default=2)
@pytest.mark.parametrize("route", ["backend", "fuse"])
@pytest.mark.parametrize("name", MODELS)
def test_shuffle_is_fused_at_any_size(name, route):
    *arguments, convolution = MODELS[name]
    with on_gpu() as gpu, torch.no_grad():
        model = Upscaler(*arguments, **convolution).to(gpu.device, torch.bfloat16, memory_format=torch.channels_last)
        shapes = (2, 8, 5, 6), (3, 8, 7, 4)
        inputs = [random_normal(shape, device=gpu.device).to(memory_format=torch.channels_last) for shape in shapes]
        run = compiled = Compiled(model, fullgraph=True, dynamic=True)
        if route == "fuse":
            program = torch.export.export(model, (inputs[0],), dynamic_shapes=[dict.fromkeys((0, 2, 3), Dim.AUTO)])
            run = ck.fuse(program, report=compiled.report).module()
        for x in inputs:
            assert_matches(run(x), in_float64(model)(in_float64(x)))
    assert all(fused.endswith("pixel_shuffle") for fused in compiled.fused) and compiled.fused


def test_the_shuffled_image_is_never_copied():
    compiled = fused_on_meta(lambda m, x: m.a(F.pixel_shuffle(m.wide_conv(x), 2).repeat(1, 2, 1, 1)))
    stored = next(node for node in compiled.graphs[0].nodes if node.name.startswith("conv"))
    image = next(node for node in compiled.graphs[0].nodes if getattr(node.meta["val"], "shape", 0) == (2, 8, 10, 12))
    assert image.meta["val"].untyped_storage() is stored.meta["val"][0].untyped_storage()


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.a(x).view(2, 2, 2, 4, 5, 6).permute(0, 3, 4, 1, 5, 2).reshape(2, 4, 10, 12),  # another order
        lambda m, x: m.a(x).view(2, 4, 2, 2, 5, 6).permute(0, 1, 4, 3, 5, 2).reshape(2, 4, 10, 12),
        lambda m, x: m.a(x).reshape(2, 4, 10, 12),
        lambda m, x: (y := m.a(x), F.pixel_shuffle(y, 2)),
    ],
)
def test_what_only_has_a_shuffles_shape_is_left_to_torch(function):
    compiled = fused_on_meta(function)
    assert compiled.fused == [""] and "flip" not in calls(compiled.graphs[0])
