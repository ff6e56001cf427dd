"""ResNet-50 and the HiFi-GAN V1 generator in plain torch, with the layers of the workloads of those names.

They are written here so that the graph, and with it the fused kernels, does not depend on a library's version.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _conv_norm(inputs: int, outputs: int, taps: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.reduce = _conv_norm(inputs, width, 1)
        self.spatial = _conv_norm(width, width, 3, stride)
        self.expand = _conv_norm(width, 4 * width, 1)
        self.shortcut = nn.Identity() if inputs == 4 * width else _conv_norm(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.expand(self.spatial(self.reduce(x).relu_()).relu_())
        y += self.shortcut(x)
        return y.relu_()


class ResNet(nn.Module):
    def __init__(self, depths: Sequence[int] = (3, 4, 6, 3), width: int = 64, classes: int = 1000) -> None:
        super().__init__()
        self.stem, self.blocks, channels = _conv_norm(3, width, 7, 2), nn.Sequential(), width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                self.blocks.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
                channels = 4 * width << stage
        self.classifier = nn.Linear(channels, classes)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classifier(self.blocks(F.max_pool2d(self.stem(pixels).relu_(), 3, 2, 1)).mean((2, 3)))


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


def network(name: str, small: bool, device: torch.device) -> tuple[nn.Module, Tensor]:
    """A model in bfloat16 and an input, both random. Activations stay near unit size, as a trained model's do."""
    torch.manual_seed(0)
    model: nn.Module
    with device:
        if name == "resnet50":
            model = ResNet((1,), 8, 8) if small else ResNet()
            x = torch.randn((1, 3, 16, 16) if small else (128, 3, 224, 224))
            x = x.contiguous(memory_format=torch.channels_last)
        else:
            model = HifiGan(32, (2,), (3, 7), (3,)) if small else HifiGan()
            x = torch.randn((1, 80, 6) if small else (8, 80, 861))
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear):
            nn.init.normal_(layer.weight, std=layer.weight[0].numel() ** -0.5)
        elif isinstance(layer, nn.ConvTranspose1d):
            nn.init.normal_(layer.weight, std=(2 * layer.in_channels) ** -0.5)  # two taps meet at each output
    if name == "resnet50":
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model.bfloat16().eval().requires_grad_(False), x.bfloat16()
