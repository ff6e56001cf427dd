"""Random layers whose operands follow the input's size, as a model's do."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import cute_kernels as ck
from tests.harness import small_integers

KINDS = (
    "linear",
    "wide linear",
    "pointwise",
    "strided pointwise",
    "plain",
    "strided",
    "far",
    "stem",
    "depthwise",
    "transposed",
)


@dataclass(frozen=True)
class RandomLayer:
    function: str
    weight: tuple
    options: dict
    channels: int
    features: int
    shortest: int  # of the input's spatial axes
    spans: tuple  # for each operand, whether it has each axis of the result
    memory_format: str

    @classmethod
    def of(cls, kind, rng):
        features = rng.choice([1, 8, 24, 64])
        if "linear" in kind:
            channels, features = (2048, 12288) if kind == "wide linear" else (rng.choice([16, 2048]), features)
            return cls("linear", (features, channels), {}, channels, features, 1, _spans(rng, 3), "")
        rank, groups = rng.choice([1, 2, 2, 3]), 1
        channels = 3 if kind == "stem" else rng.choice([8, 40, 256])
        taps = 1 if "pointwise" in kind else rng.choice([2, 3])
        stride = {"pointwise": 1, "plain": 1, "far": 9}.get(kind) or rng.choice(
            [2, 2, 3] if "strided" in kind else [1, 2]
        )
        padding = rng.choice([0, taps // 2])
        if kind == "depthwise":
            groups, features = channels, channels * rng.choice([1, 2])
        options = {"stride": stride, "padding": padding, "groups": groups}
        if kind == "transposed":
            name, weight, shortest = f"conv_transpose{rank}d", (channels, features), 1 + (taps <= 2 * padding)
        else:
            name, weight, shortest = f"conv{rank}d", (features, channels // groups), max(taps - 2 * padding, 1)
        layout = rng.choice(["channels_last", "contiguous"])
        return cls(name, weight + (taps,) * rank, options, channels, features, shortest, _spans(rng, rank + 2), layout)

    def random_size(self, rng, most):
        """The input's shape. Half of its axes are as short as they can be."""
        batch = rng.choice([1, rng.randint(2, most)])
        if self.function == "linear":
            return batch, rng.choice([1, rng.randint(2, most**2)]), self.channels
        extents = (self.shortest + rng.choice([0, rng.randint(1, most)]) for _ in self.weight[2:])
        return batch, self.channels, *extents

    def tensors(self, shape, make):
        """The input, the weight, the bias and the operands."""
        meta = [torch.empty(each, device="meta") for each in (shape, self.weight)]
        result = getattr(F, self.function)(*meta, **self.options).shape
        operands = [[extent if has else 1 for extent, has in zip(result[-len(span) :], span)] for span in self.spans]
        input, *rest = (make(each, seed) for seed, each in enumerate((shape, self.weight, (self.features,), *operands)))
        if self.memory_format == "channels_last":
            input = input.movedim(1, -1).contiguous().movedim(-1, 1)
        return [each.detach().requires_grad_() for each in (input, *rest)]

    def ours(self, input, weight, bias, *operands):
        fused = {"epilogue": _epilogue, "operands": operands} if operands else {"activation": "relu"}
        return getattr(ck, self.function)(input, weight, bias, **self.options, **fused)

    def theirs(self, input, weight, bias, *operands):
        y = getattr(F, self.function)(input, weight, bias, **self.options)
        return _epilogue(y, *operands) if operands else y.relu()


def _spans(rng, rank):
    lengths = [rng.choice([rank, rank, rank - 1]) for _ in range(rng.choice([0, 1, 1, 2]))]
    return tuple(tuple(rng.random() < 0.65 for _ in range(length)) for length in lengths)


def _epilogue(y, scale, *shifts):
    return sum(shifts, y * scale)


def empty_on(device):
    return lambda shape, seed: torch.empty(shape, dtype=torch.bfloat16, device=device)


def integers_on(device):
    return lambda shape, seed: small_integers(shape, device=device, seed=seed, limit=1)
