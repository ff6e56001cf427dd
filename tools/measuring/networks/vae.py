"""The decoder of Stable Diffusion's autoencoder."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn


def _norm(channels: int, groups: int) -> nn.GroupNorm:
    return nn.GroupNorm(groups, channels, eps=1e-6)


def _norm_conv(inputs: int, outputs: int, groups: int) -> nn.Sequential:
    return nn.Sequential(_norm(inputs, groups), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_norm_conv(inputs, outputs, groups), _norm_conv(outputs, outputs, groups))
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.branch(x)
        return self.shortcut(x) + y


class Attention(nn.Module):
    """Of every pixel to every other, with one head."""

    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        self.norm = _norm(channels, groups)
        self.query, self.key, self.value, self.out = (nn.Linear(channels, channels) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        pixels = self.norm(x).flatten(2).transpose(1, 2)
        heads = [project(pixels).unsqueeze(1) for project in (self.query, self.key, self.value)]
        return self.out(F.scaled_dot_product_attention(*heads).squeeze(1)).transpose(1, 2).reshape(x.shape) + x


def vae_decoder(widths: Sequence[int] = (512, 512, 256, 128), depth: int = 3, groups: int = 32) -> nn.Sequential:
    channels = widths[0]
    layers = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, channels, 3, padding=1))
    layers.extend([Residual(channels, channels, groups), Attention(channels, groups)])
    layers.append(Residual(channels, channels, groups))
    for stage, width in enumerate(widths):
        if stage:
            layers.extend([nn.Upsample(scale_factor=2), nn.Conv2d(channels, channels, 3, padding=1)])
        for _ in range(depth):
            layers.append(Residual(channels, width, groups))
            channels = width
    return layers.append(_norm_conv(channels, 3, groups))
