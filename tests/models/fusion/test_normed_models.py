"""Reduced models with a norm after almost every convolution: fused, each is as near float64 as eager bfloat16 is."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tests.harness import on_gpu, random_normal
from tests.models.modelling import Compiled, in_float64, relative_error
from tools.measuring.networks.unet import UNet3d

pytestmark = pytest.mark.slow


def sd_vae():
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 2, (16, 32), layers_per_block=1, norm_num_groups=4), [(2, 4, 6, 8)]


def wan_vae():
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d

    return WanDecoder3d(16, 4, [1, 2], num_res_blocks=1, temperal_upsample=[True]), [(1, 4, 2, 6, 8)]


def sd_unet():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=16,
        use_linear_projection=True,
    )
    return model, [(2, 4, 8, 8), (2,), (2, 5, 16)]


def unet3d():
    return UNet3d((16, 32, 32)), [(2, 1, 8, 8, 8)]


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 1], num_labels=64)
    return ResNetForImageClassification(config), [(4, 3, 32, 32)]


def smooth_resnet():
    """One rounding may flip a ReLU or a maximum. Those flips put both sides' gradients about 20% off, by chance."""
    model, shapes = resnet()
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.ReLU | nn.MaxPool2d):
            model.set_submodule(name, nn.SiLU() if isinstance(module, nn.ReLU) else nn.AvgPool2d(3, 2, 1))
    return model, shapes


def prepared(make, device):
    """A new norm scales by 1 and shifts by 0, which would hide a wrong one."""
    torch.manual_seed(0)
    model, shapes = make()
    for module in model.modules():
        if isinstance(module, nn.GroupNorm | nn.LayerNorm | nn.InstanceNorm3d | nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.uniform_(module.bias, -0.5, 0.5)
    return model.to(device, torch.bfloat16), [random_normal(shape, device=device) for shape in shapes]


def joined(tensors):
    return torch.cat([each.detach().double().flatten() for each in tree_leaves(tensors)])


def assert_no_further(ours, eager, exact):
    for name, expected in exact.items():
        errors = [relative_error(joined(each[name]), joined(expected)) for each in (ours, eager)]
        print(f"{name} against float64: {errors[0]:.3%}; eager bfloat16: {errors[1]:.3%}")
        assert errors[0] <= errors[1] < 0.5


def fused_in(compiled):
    return {name for layer in compiled.fused for name in layer.split()}


@pytest.mark.sampled(ci=2)
@pytest.mark.parametrize(
    ("make", "fused"),
    [
        (sd_vae, {"statistics", "upsample"}),
        (wan_vae, {"norm", "upsample"}),
        (sd_unet, {"statistics", "upsample"}),
        (unet3d, {"statistics"}),
    ],
)
def test_inference(make, fused):
    with on_gpu() as gpu, torch.no_grad():
        model, inputs = prepared(make, gpu.device)
        compiled = Compiled(model.eval(), fullgraph=True)
        runs = (compiled, inputs), (model, inputs), (in_float64(model), in_float64(inputs))
        assert_no_further(*({"results": run(*arguments)} for run, arguments in runs))
    assert fused <= fused_in(compiled)


def trained(model, run, batches):
    outcome = {"results": [], "gradients": []}
    for images in batches:
        outcome["results"].append(logits := run(images).logits)
        outcome["gradients"].append(torch.autograd.grad(logits.square().sum(), list(model.parameters())))
    return outcome | {"running statistics": [each for each in model.buffers() if each.is_floating_point()]}


@pytest.mark.sampled(ci=1)
@pytest.mark.parametrize("make", [resnet, smooth_resnet])
def test_training(make):
    with on_gpu() as gpu:
        model, (example,) = prepared(make, gpu.device)
        batches = [random_normal(example.shape, device=gpu.device, seed=seed) for seed in range(4)]
        eager, exact, compiled = copy.deepcopy(model), in_float64(model), Compiled(model, fullgraph=True)
        runs = (model, compiled, batches), (eager, eager, batches), (exact, exact, in_float64(batches))
        ours, theirs, expected = (trained(*run) for run in runs)
    if make is resnet:
        del expected["gradients"]
    assert_no_further(ours, theirs, expected)
    assert "statistics" in fused_in(compiled)
