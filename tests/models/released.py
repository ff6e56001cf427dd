"""A model of common chains. Run under release 0.1, this file recorded data/compiled_by_0_1.json."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import cute_kernels as ck

SHAPE = (2, 16, 6, 8)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
        self.even, self.gain = nn.Conv2d(16, 16, 2, padding="same"), nn.Parameter(torch.rand(16))
        self.up, self.down, self.gate = nn.Linear(16, 32), nn.Linear(32, 16), nn.Linear(16, 32)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x):
        x = F.relu(self.norm(self.conv(x)) + x)
        h = F.hardswish(self.even(F.pad(x, (1, 0))))[..., 1:].permute(0, 2, 3, 1)
        x = x + (self.gain * self.down(F.gelu(self.up(h)))).permute(0, 3, 1, 2)
        tokens = x.flatten(2).mT.contiguous()
        value, gate = self.gate(tokens).chunk(2, -1)
        tokens = value * F.silu(gate)
        return self.attention(tokens, tokens, tokens, need_weights=False)[0]


if __name__ == "__main__":
    with torch.device("meta"):
        model, x = Model().bfloat16().eval(), torch.empty(SHAPE, dtype=torch.bfloat16)
    with ck.record() as workload, torch.no_grad():
        torch.compile(model, backend="cute_kernels")(x)
    workload.save(sys.argv[1])
