"""ResNet-50, with the stride in the 3x3 convolution."""

from collections.abc import Sequence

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
