"""Whole networks in plain torch, each with the layers of the workload of its name.

The estimates use the libraries' own classes, but the benchmark cannot. Its kernels are built before it goes to a GPU
host, which may lack those libraries, or have versions whose graphs need other kernels.
"""

from collections.abc import Callable
from math import prod

import torch
from torch import Tensor, nn

from cute_kernels.models.conversion import CHANNELS_LAST

from .hifigan import HifiGan
from .resnet import Bottleneck, ResNet
from .unet import UNet3d
from .vae import vae_decoder

# Each with its input's shape: at full size, and small enough for the simulator.
_Sized = tuple[Callable[[], nn.Module], tuple[int, ...]]
_NETWORKS: dict[str, tuple[_Sized, _Sized]] = {
    "resnet50": ((ResNet, (128, 3, 224, 224)), (lambda: ResNet((1,), 8, 8), (4, 3, 16, 16))),
    "hifigan": ((HifiGan, (8, 80, 861)), (lambda: HifiGan(32, (2,), (3, 7), (3,)), (1, 80, 6))),
    "sd_vae": ((vae_decoder, (1, 4, 128, 128)), (lambda: vae_decoder((16, 8), 1, 2), (1, 4, 4, 4))),
    "nnunet": ((UNet3d, (2, 1, 128, 128, 128)), (lambda: UNet3d((8, 16)), (1, 1, 4, 4, 4))),
}
_BRANCH_GAIN = 0.1  # each block starts near the identity, as usual, which keeps rounding errors from compounding


def network(name: str, small: bool, device: torch.device) -> tuple[nn.Module, Tensor]:
    """A model in bfloat16 and an input, both random. Activations stay near unit size, as a trained model's do."""
    torch.manual_seed(0)
    build, shape = _NETWORKS[name][small]
    with device:
        model, x = build(), torch.randn(shape)
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear):
            nn.init.normal_(layer.weight, std=layer.weight[0].numel() ** -0.5)
        elif isinstance(layer, nn.ConvTranspose1d | nn.ConvTranspose3d):
            taps = prod(layer.kernel_size) // prod(layer.stride)  # that meet at each output
            nn.init.normal_(layer.weight, std=(taps * layer.in_channels) ** -0.5)
        elif isinstance(layer, Bottleneck):
            nn.init.constant_(layer.expand.get_parameter("1.weight"), _BRANCH_GAIN)
    if memory_format := CHANNELS_LAST.get(x.dim()):
        model.to(memory_format=memory_format)
        x = x.contiguous(memory_format=memory_format)
    return model.bfloat16().eval().requires_grad_(False), x.bfloat16()
