"""Convolution weights in the layout that the kernels read, and the ways back to the one that a program expects."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..problems.tensor_type import dense_strides
from .layers import are_plain

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def preferred_strides(shape: Sequence[int], groups: int) -> tuple[int, ...]:
    """Those that need no copy. Channels lie innermost, and a depthwise weight's channels are its first axis."""
    if groups > 1 and tuple(shape[:2]) == (groups, 1):
        return (1, 1, *(groups * stride for stride in dense_strides(shape[2:])))
    return dense_strides(shape, channels_last=True)


def has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    return all(extent == 1 or have == want for extent, have, want in zip(tensor.shape, tensor.stride(), strides))


def ordinary_weights(model: nn.Module) -> dict[nn.Module, Tensor]:
    """The convolutions whose weight is a contiguous parameter, with no other tensor in its storage."""
    tensors = [tensor for tensor in chain(model.parameters(), model.buffers()) if are_plain(tensor)]
    tenants = Counter(tensor.untyped_storage()._cdata for tensor in tensors)
    weights = {layer: layer._parameters.get("weight") for layer in model.modules() if isinstance(layer, CONVOLUTIONS)}
    return {
        layer: weight
        for layer, weight in weights.items()
        if weight is not None and are_plain(weight) and weight.is_contiguous()
        if tenants[weight.untyped_storage()._cdata] == 1
    }


def weights_to_lay_out(model: nn.Module) -> dict[nn.Module, Tensor]:
    """Of the ordinary weights, those that only torch's own layers compute with, in eval mode."""
    plain = {layer for layer in model.modules() if type(layer) in CONVOLUTIONS and not layer.training}
    plain -= set(_parts_of_layers(model))
    holders = defaultdict(set)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            holders[id(parameter)].add(module)
    return {layer: weight for layer, weight in ordinary_weights(model).items() if holders[id(weight)] <= plain}


def _parts_of_layers(model: nn.Module) -> Iterator[nn.Module]:
    """A module that has a weight of its own, as an adapter does, may well compute with those of its parts."""
    for module in model.modules():
        if "weight" in module._parameters or hasattr(type(module), "weight"):
            yield from (part for part in module.modules() if part is not module)


def restride(weight: Tensor, strides: Sequence[int]) -> None:
    """Keeps the parameter's identity, and so its ties and its optimizer."""
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        weight.data = _with_strides(weight, strides)
        if weight.grad is not None:
            weight.grad = _with_strides(weight.grad, strides)


def align_state(weight: Tensor, state: dict[str, Any]) -> None:
    """A fused optimizer pairs elements by address. Its state may come from a checkpoint in another layout."""
    for name, value in state.items():
        if are_plain(weight, value) and value.shape == weight.shape and not has_strides(value, weight.stride()):
            state[name] = _with_strides(value, weight.stride())


def _with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.detach())


class Loans:
    """Copies of one weight that stand for it in state dicts.

    A write to a state dict is meant for the model, as when a moving average is updated. So a changed copy is written
    back when it is dropped, or at `collect`.
    """

    def __init__(self) -> None:
        self._open: dict[int, tuple[Tensor, Tensor, int]] = {}  # the weight, its copy, and the copy's version

    def lend(self, weight: Tensor, strides: Sequence[int]) -> Tensor:
        self.collect()
        with torch.inference_mode(False):  # where tensors have versions
            copy = _with_strides(weight, strides)
            lent = copy.detach()
        self._open[id(copy)] = weight, copy, copy._version
        weakref.finalize(lent, self._close, id(copy)).atexit = False
        return lent

    def collect(self) -> None:
        for key, (weight, copy, version) in list(self._open.items()):
            if copy._version != version:
                with torch.inference_mode(weight.is_inference()), torch.no_grad():
                    weight.copy_(copy)
                self._open[key] = weight, copy, copy._version

    def _close(self, key: int) -> None:
        self.collect()
        del self._open[key]
