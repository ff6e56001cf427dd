"""The models of `tools.traffic` and `tools.audit`. All but the 3D UNet are the libraries' own classes, as they ship."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from diffusers import UNet2DConditionModel
from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d
from diffusers.models.autoencoders.vae import Decoder
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.models.llama.modeling_llama import LlamaMLP

from cute_kernels import record
from cute_kernels.models.compile.backend import compile_graph
from cute_kernels.models.conversion import CHANNELS_LAST
from cute_kernels.workloads import Workload

from .measuring.networks.unet import UNet3d


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    shapes: Sequence[tuple[int, ...]]
    training: bool = False

    def empty(self) -> tuple[nn.Module, list[Tensor]]:
        """The model and its inputs in bfloat16, channels-last, on the meta device."""
        with torch.device("meta"):
            model = self.build().bfloat16()
        model.train(self.training).requires_grad_(self.training)
        for parameter in model.parameters():
            parameter.data = _empty(parameter.shape)
        return model, [_empty(shape) for shape in self.shapes]

    def recorded(self, arch: str | None) -> Workload:
        """The problems that the backend selects for one step, on this architecture or on each."""
        model, inputs = self.empty()
        torch.compiler.reset()
        with record(arch=arch) as workload, torch.set_grad_enabled(self.training):
            result = torch.compile(model, backend=compile_graph, fullgraph=True, dynamic=False)(*inputs)
            if self.training:
                tree_leaves(result)[0].sum().backward()
        return workload


def _empty(shape: tuple[int, ...]) -> Tensor:
    layout = CHANNELS_LAST.get(len(shape), torch.contiguous_format)
    return torch.empty(shape, dtype=torch.bfloat16, device="meta", memory_format=layout)


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def _resnet50() -> nn.Module:
    return transformers.ResNetForImageClassification(transformers.ResNetConfig())


def _convnext() -> nn.Module:
    return transformers.ConvNextForImageClassification(transformers.ConvNextConfig())


def _convnext_v2() -> nn.Module:
    return transformers.ConvNextV2ForImageClassification(transformers.ConvNextV2Config())


def _hifigan() -> nn.Module:
    config = transformers.SpeechT5HifiGanConfig(upsample_rates=[8, 8, 2, 2], upsample_kernel_sizes=[16, 16, 4, 4])
    return transformers.SpeechT5HifiGan(config)


def _sd_unet() -> Any:
    return UNet2DConditionModel(
        attention_head_dim=(5, 10, 20, 20), cross_attention_dim=1024, use_linear_projection=True
    )


_IMAGES = [(128, 3, 224, 224)]
CASES = {
    "resnet50": Case(_resnet50, _IMAGES),
    "resnet50_training": Case(_resnet50, _IMAGES, training=True),
    "convnext_t": Case(_convnext, _IMAGES),
    "sd_vae": Case(lambda: Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512)), [(1, 4, 128, 128)]),
    "wan_vae": Case(lambda: WanDecoder3d(96, 16, temperal_upsample=[True, True, False]), [(1, 16, 4, 60, 104)]),
    "sd_unet": Case(_sd_unet, [(8, 4, 64, 64), (8,), (8, 77, 1024)]),
    "hifigan": Case(_hifigan, [(8, 861, 80)]),
    "unet3d": Case(UNet3d, [(2, 1, 128, 128, 128)]),
    "llama_mlp": Case(lambda: _Residual(LlamaMLP(transformers.LlamaConfig(intermediate_size=14336))), [(4096, 4096)]),
}
# A small batch, and a norm over the whole image inside each block. These are no part of the geometric mean.
FURTHER_CASES = {
    "resnet50_training_8": Case(_resnet50, [(8, 3, 224, 224)], training=True),
    "convnext_v2_t": Case(_convnext_v2, _IMAGES),
}
