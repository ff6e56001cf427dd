"""The HiFi-GAN V1 generator."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn


class DilatedBlock(nn.Module):
    def __init__(self, channels: int, taps: int, dilation: int) -> None:
        super().__init__()
        self.dilated = nn.Conv1d(channels, channels, taps, padding=dilation * (taps // 2), dilation=dilation)
        self.plain = nn.Conv1d(channels, channels, taps, padding=taps // 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.plain(F.leaky_relu(self.dilated(F.leaky_relu(x, 0.1)), 0.1)) + x


class Upsampling(nn.Module):
    def __init__(self, channels: int, rate: int, taps: Sequence[int], dilations: Sequence[int]) -> None:
        super().__init__()
        self.upsample = nn.ConvTranspose1d(channels, channels // 2, 2 * rate, rate, rate // 2)
        self.branches = nn.ModuleList(
            nn.Sequential(*(DilatedBlock(channels // 2, size, dilation) for dilation in dilations)) for size in taps
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.upsample(F.leaky_relu(x, 0.1))
        total = self.branches[0](x)
        for branch in self.branches[1:]:
            total = total + branch(x)
        return total / len(self.branches)


class HifiGan(nn.Module):
    def __init__(
        self,
        width: int = 512,
        rates: Sequence[int] = (8, 8, 2, 2),
        taps: Sequence[int] = (3, 7, 11),
        dilations: Sequence[int] = (1, 3, 5),
    ) -> None:
        super().__init__()
        self.first = nn.Conv1d(80, width, 7, padding=3)
        self.stages = nn.Sequential(*(Upsampling(width >> at, rate, taps, dilations) for at, rate in enumerate(rates)))
        self.last = nn.Conv1d(width >> len(rates), 1, 7, padding=3)

    def forward(self, mel: Tensor) -> Tensor:
        return self.last(F.leaky_relu(self.stages(self.first(mel)))).tanh()
