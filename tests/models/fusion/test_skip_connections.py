"""An upsampled tensor that is concatenated with another, as in a U-Net's decoder, is read while it is still small."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cute_kernels as ck
from tests.harness import on_gpu, random_normal
from tests.models.modelling import Compiled, assert_matches, calls, in_float64


class Decoder(nn.Module):
    def __init__(self, taps=3, small_first=True, between=nn.Identity, **upsampling):
        super().__init__()
        self.conv, self.between = nn.Conv2d(96, 32, taps, padding=taps // 2), between()
        self.order, self.upsampling = 1 if small_first else -1, upsampling or {"scale_factor": 2}

    def forward(self, small, skip):
        parts = [F.interpolate(small, **self.upsampling), skip]
        return self.conv(self.between(torch.cat(parts[:: self.order], 1))).relu()


def images(device, batch=2, height=8, width=9, scales=(2, 2)):
    shapes = (batch, 64, height, width), (batch, 32, height * scales[0], width * scales[1])
    tensors = (random_normal(shape, seed=seed).to(device) for seed, shape in enumerate(shapes))
    return [each.contiguous(memory_format=torch.channels_last) for each in tensors]


def on(device, model):
    return model.to(device, torch.bfloat16, memory_format=torch.channels_last)


@pytest.mark.sampled(default=1, ci=4)
@pytest.mark.parametrize(
    ("options", "scales", "fused"),
    [
        ({}, (2, 2), "upsample cat relu"),
        ({"taps": 1, "small_first": False}, (2, 2), "upsample cat relu"),
        ({"between": nn.SiLU}, (2, 2), "upsample cat prologue relu"),
        ({"scale_factor": (1, 2)}, (1, 2), "upsample cat relu"),
    ],
)
def test_it_is_one_launch(options, scales, fused):
    with on_gpu(sm_count=3) as gpu, torch.no_grad():
        model, inputs = on(gpu.device, Decoder(**options)), images(gpu.device, scales=scales)
        compiled = Compiled(model)
        result = compiled(*inputs)
    assert_matches(result, in_float64(model)(*in_float64(inputs)))
    assert compiled.fused == [fused] and calls(compiled.graphs[0]) == ["conv_fed"] and len(gpu.launches) == 1


@pytest.mark.slow
def test_one_graph_and_an_exported_program_serve_every_size():
    with on_gpu(sm_count=3) as gpu, torch.no_grad():
        model, examples = on(gpu.device, Decoder()), images(gpu.device)
        sizes = [dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)] * 2
        program = ck.fuse(torch.export.export(model, tuple(examples), dynamic_shapes=sizes)).module()
        compiled = Compiled(model)  # the second call makes its sizes dynamic
        for inputs in (examples, images(gpu.device, 3, 12, 7), images(gpu.device, 2, 2, 3)):
            for run in (compiled, program):
                assert_matches(run(*inputs), in_float64(model)(*in_float64(inputs)))
    assert compiled.fused == ["upsample cat relu"] * 2 and "conv_fed" in calls(program.graph)


@pytest.mark.parametrize(
    ("upsampling", "scales"), [({"scale_factor": 2, "mode": "bilinear"}, (2, 2)), ({"scale_factor": 3}, (3, 3))]
)
def test_other_upsampling_is_left_to_torch(upsampling, scales):
    with torch.no_grad():
        compiled = Compiled(on("meta", Decoder(**upsampling)))
        compiled(*images("meta", 8, 16, 16, scales))
    assert compiled.fused == ["cat relu"]


def test_autocast_s_float32_upsampling_is_recorded_in_16_bits():
    model, inputs = Decoder().to("meta"), images("meta", 8, 16, 16)
    with ck.record(autocast=torch.bfloat16, arch="sm_90a") as workload, torch.no_grad():
        torch.compiler.reset()
        torch.compile(model, backend="cute_kernels")(*inputs)
    assert ((2, 2), (1, 1)) in [layer.problem.cat_scales for layer in workload.layers]
