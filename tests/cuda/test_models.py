"""Reduced versions of the estimated models: recorded with no GPU, precompiled, and run with compilation off."""

from collections import defaultdict
from functools import partial
from math import exp, log, sqrt
from statistics import fmean, stdev

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

from tests.models.fusion.test_normed_models import joined
from tests.models.modelling import in_float64, relative_error
from tools.measuring.networks.unet import UNet3d

from .deploying import Job, compiled, precompile, problems_of, recorded, serving
from .process import on_cuda

pytestmark = pytest.mark.slow

TORCHS_LAYERS = (
    "extern_kernels.convolution",
    "convolution_backward.default(",
    "extern_kernels.mm",
    "extern_kernels.addmm",
)

# In bfloat16 we round less often than eager does, and one draw of weights and inputs shows it. Under autocast both
# round at the same places. One draw's ratio of errors then scatters by up to 10%, so the mean of several is tested.
DRAWS = {"bfloat16": 1, "autocast": 12}
LARGEST_STANDARD_ERROR = 0.03  # so that scattered errors cannot widen their own limit


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=16, hidden_sizes=[64], depths=[1], num_labels=64)
    return ResNetForImageClassification(config), [(4, 3, 16, 16)]


def convnext():
    from transformers import ConvNextConfig, ConvNextForImageClassification

    config = ConvNextConfig(
        num_stages=1, hidden_sizes=[16], depths=[1], num_labels=64, layer_scale_init_value=0.5, initializer_range=0.2
    )
    return ConvNextForImageClassification(config), [(24, 3, 8, 8)]  # each image gives only 16 independent errors


def sd_vae():
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 2, (16, 16), layers_per_block=0, norm_num_groups=4), [(2, 4, 4, 4)]


def wan_vae():
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d

    return WanDecoder3d(16, 4, [1, 1], num_res_blocks=0, temperal_upsample=[True]), [(1, 4, 2, 4, 4)]


def sd_unet():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        block_out_channels=(16,),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=16,
        use_linear_projection=True,
    )
    return model, [(2, 4, 4, 4), (2,), (2, 8, 16)]


def hifigan():
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    blocks = {"resblock_kernel_sizes": [3, 3], "resblock_dilation_sizes": [[1], [3]], "initializer_range": 0.1}
    rising = {"upsample_initial_channel": 32, "upsample_rates": [2], "upsample_kernel_sizes": [4]}
    return SpeechT5HifiGan(SpeechT5HifiGanConfig(model_in_dim=16, **rising, **blocks)), [(2, 32, 16)]


def unet3d():
    return UNet3d((16, 16)), [(2, 1, 4, 4, 4)]


def llama_mlp():
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaMLP

    return LlamaMLP(LlamaConfig(hidden_size=32, intermediate_size=64)), [(24, 32)]


def as_estimated(build):
    """With channels-last weights. Its norms get random parameters, since a scale of 1 would hide a wrong one."""
    model, shapes = build()
    for module in model.modules():
        if isinstance(module, nn.GroupNorm | nn.LayerNorm | nn.InstanceNorm3d | nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.uniform_(module.bias, -0.5, 0.5)
        elif isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.to(memory_format=torch.channels_last)
        elif isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
            module.to(memory_format=torch.channels_last_3d)
    return model, shapes


@on_cuda
def served(job, draws):
    """The problems that ran, and our error and eager's against float64, for each draw's results and gradients."""
    errors = defaultdict(list)
    with serving() as (report, problems):
        for seed in range(draws):
            exact = job.step(*map(in_float64, job.drawn("cpu", seed)))
            eager = job.step(*job.drawn("cuda", seed), job.autocast)
            model, inputs = job.drawn("cuda", seed)
            step = partial(job.step, compiled(model, report), inputs, job.autocast)
            if seed:
                with torch.compiler.set_stance("fail_on_recompile"):  # so that the code that was checked runs
                    ours = step()
            else:
                ours, codes = run_and_get_code(step)
                assert codes and not [name for name in TORCHS_LAYERS for code in codes if name in code]
            for name in exact:
                errors[name].append([relative_error(joined(each[name]), joined(exact[name])) for each in (ours, eager)])
    return problems, errors


def is_no_worse(errors):
    """Whether our errors are at most eager's, in the geometric mean and within three of its standard errors."""
    logs = [log(ours / eager) for ours, eager in errors]
    standard_error = stdev(logs) / sqrt(len(logs)) if len(logs) > 1 else 0
    print(f"{exp(fmean(logs)):.3f} times eager's, with a standard error of {standard_error:.3f}")
    return fmean(logs) <= 3 * min(standard_error, LARGEST_STANDARD_ERROR)


def check(build, precision, training, folder, monkeypatch):
    job = Job(partial(as_estimated, build), precision == "autocast", training)
    workload = recorded(job, arch="sm_90a")
    precompile(workload, folder, monkeypatch, "--arch", "sm_90a", *["--backward"] * training)
    problems, errors = served(job, DRAWS[precision])
    assert problems == problems_of(workload.layers)
    for name, pairs in errors.items():
        assert max(map(max, pairs)) < 0.5 and is_no_worse(pairs), name


@pytest.mark.sampled(default=0, ci=4)
@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
@pytest.mark.parametrize("build", [resnet, convnext, sd_vae, wan_vae, sd_unet, hifigan, unet3d, llama_mlp])
def test_inference(build, precision, tmp_path, monkeypatch):
    check(build, precision, False, tmp_path, monkeypatch)


@pytest.mark.sampled(default=0, ci=2)
@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
@pytest.mark.parametrize("build", [resnet, convnext, unet3d])
def test_training(build, precision, tmp_path, monkeypatch):
    check(build, precision, True, tmp_path, monkeypatch)
