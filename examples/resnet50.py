"""Classifies one image with pretrained ResNet-50, with every convolution and the classifier on cute_kernels.

    cute-kernels precompile resnet50
    CUTE_KERNELS_JIT=0 python examples/resnet50.py photo.jpg

With no GPU, run it from a checkout in the test suite's simulator, which takes minutes:

    python -m examples.resnet50 --simulate

It needs transformers and pillow, and downloads microsoft/resnet-50. The logits are compared with torch's in float32.
"""

import argparse
import time
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from transformers import ResNetForImageClassification

import cute_kernels as ck

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's colour channels


class FoldedConv(nn.Module):
    """A convolution with the batch norm after it folded into its weight and bias."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        conv = nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization)
        self.weight, self.bias, self.stride, self.padding = conv.weight, conv.bias, conv.stride, conv.padding

    def forward(self, x: Tensor, residual: Tensor | None = None, activation: str | None = "relu") -> Tensor:
        return ck.conv2d(x, self.weight, self.bias, self.stride, self.padding, residual=residual, activation=activation)


class Bottleneck(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.reduce, self.spatial, self.expand = map(FoldedConv, block.layer)
        self.shortcut = None if isinstance(block.shortcut, nn.Identity) else FoldedConv(block.shortcut)

    def forward(self, x: Tensor) -> Tensor:
        residual = x if self.shortcut is None else self.shortcut(x, activation=None)
        return self.expand(self.spatial(self.reduce(x)), residual)  # conv, bias, residual and ReLU in one launch


class FoldedResNet(nn.Module):
    def __init__(self, model: ResNetForImageClassification) -> None:
        super().__init__()
        self.stem = FoldedConv(model.resnet.embedder.embedder)
        self.blocks = nn.Sequential(*(Bottleneck(b) for stage in model.resnet.encoder.stages for b in stage.layers))
        self.weight, self.bias = (nn.Parameter(tensor.detach().clone()) for tensor in model.classifier[1].parameters())

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.blocks(F.max_pool2d(self.stem(pixels), 3, stride=2, padding=1))
        return ck.linear(features.mean((2, 3)), self.weight, self.bias)


class Comparison(NamedTuple):
    ours: Tensor
    float32: Tensor
    torch_bfloat16: Tensor
    seconds: float

    def error(self, logits: Tensor) -> float:
        """Relative to the float32 logits, in the Euclidean norm."""
        return float((logits - self.float32).norm() / self.float32.norm())


def pretrained() -> ResNetForImageClassification:
    return ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()


def pixels_of(path: str | None) -> Tensor:
    """The middle of a picture, or with no path a rendering of the Mandelbrot set, as the model expects it."""
    image = Image.open(path) if path else Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 20)
    image = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (256, 256)).crop((16, 16, 240, 240))
    colours = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(1, 224, 224, 3) / 255
    return ((colours - torch.tensor(MEAN)) / torch.tensor(DEVIATION)).permute(0, 3, 1, 2)


@torch.no_grad()
def compare(model: ResNetForImageClassification, pixels: Tensor, device: torch.device | str) -> Comparison:
    """Leaves `model` in bfloat16."""
    folded = FoldedResNet(model).to(device, torch.bfloat16, memory_format=torch.channels_last)
    start = time.perf_counter()
    ours = folded(pixels.to(device, torch.bfloat16)).float().cpu()
    seconds = time.perf_counter() - start
    return Comparison(ours, model(pixels).logits, model.bfloat16()(pixels.bfloat16()).logits.float(), seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", nargs="?", help="a picture; by default a generated one")
    parser.add_argument("--simulate", action="store_true", help="run the kernels' PTX in the simulator")
    arguments = parser.parse_args()
    if arguments.simulate:
        try:
            from tests.simulator import simulated_gpu
        except ModuleNotFoundError:
            parser.error("the simulator is in the checkout's tests; from there, run python -m examples.resnet50")
    elif not torch.cuda.is_available():
        parser.error("there is no GPU; add --simulate")
    try:
        pixels = pixels_of(arguments.image)
    except OSError as error:
        parser.error(str(error))

    model = pretrained()
    with simulated_gpu() if arguments.simulate else nullcontext():
        result = compare(model, pixels, "cpu" if arguments.simulate else "cuda")
    for index in result.ours[0].topk(5).indices.tolist():
        label = model.config.id2label[index]
        print(f"{result.ours[0, index]:7.2f}  (torch {result.float32[0, index]:7.2f})  {label}")
    ours, theirs = result.error(result.ours), result.error(result.torch_bfloat16)
    print(f"error against float32: {ours:.2%}; of torch's own bfloat16: {theirs:.2%}")
    print(f"the first pass, which loads or compiles the kernels, took {result.seconds:.1f} s")


if __name__ == "__main__":
    main()
