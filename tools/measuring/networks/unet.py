"""A 3D UNet in nnU-Net's manner: instance norm, leaky ReLU, strided and transposed convolutions, concatenated skips."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


def _stage(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    layers = nn.Sequential()
    for conv in (nn.Conv3d(inputs, outputs, 3, stride, 1), nn.Conv3d(outputs, outputs, 3, 1, 1)):
        layers.extend([conv, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(inplace=True)])
    return layers


class UNet3d(nn.Module):
    """With deep supervision: it segments at each resolution of the way up, the finest last."""

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256, 320, 320), classes: int = 3) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            [_stage(1, widths[0]), *(_stage(fine, coarse, 2) for fine, coarse in pairwise(widths))]
        )
        rising = list(pairwise(reversed(widths)))
        self.grow = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for coarse, fine in rising)
        self.up = nn.ModuleList(_stage(2 * fine, fine) for _, fine in rising)
        self.heads = nn.ModuleList(nn.Conv3d(fine, classes, 1) for _, fine in rising)

    def forward(self, x: Tensor) -> list[Tensor]:
        skips, segmentations = [], []
        for stage in self.down:
            skips.append(x := stage(x))
        for grow, stage, head, skip in zip(self.grow, self.up, self.heads, reversed(skips[:-1])):
            x = stage(torch.cat([grow(x), skip], 1))
            segmentations.append(head(x))
        return segmentations
