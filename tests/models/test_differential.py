"""Random small programs, compiled and eager: the same results, gradients, buffers and updates of the input."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import on_gpu, random_normal

from .modelling import Compiled, layout_of, relative_error

# Each makes a (2, 8, 4, 6) tensor {n} from earlier ones, {a} and {b}. None has a kink, where one rounding would matter.
LAYERS = [
    "{n} = m.conv({a}.to(x.dtype))",
    "{n} = m.point({a}.to(x.dtype))",
    "{n} = m.linear({a}.to(x.dtype).movedim(1, -1)).movedim(-1, 1)",
    "{n} = F.conv2d(F.pad({a}.to(x.dtype), (2, 0, 1, 1)), m.conv.weight)",
    "{n} = F.glu(m.wide({a}.to(x.dtype)), 1)",
]
STEPS = [
    "{n} = F.silu({a})",
    "{n} = {a}.tanh()",
    "{n} = {a} + {b}",
    "{n} = {a} * {b}.sigmoid()",
    "{n} = {a} * m.gain[:, None, None]",
    "{n} = {a} - {b}.mean((0, 2), keepdim=True) / 2",
    "{n} = {a} + {b}[:1, :, :, :1].expand(2, -1, -1, 6) / 2",
    "{n} = torch.where(mask, {a}, {b})",
    "{n} = {a} * (x0 > 0)",
    "{n} = {a}.float()",
    "{n} = {a}.float().sin().to(x.dtype)",
    "{n} = m.frozen({a}.to(x.dtype))",
    "{n} = m.norm({a}.to(x.dtype))",
    "{n} = ({a}.flatten(2) * m.gain[:, None]).unflatten(2, (4, 6))",
    "{n} = ({a}.permute(0, 2, 3, 1) + m.gain).permute(0, 3, 1, 2)",
    "{n} = ({a}.reshape(16, 24) + {b}.reshape(16, 24)).reshape(2, 8, 4, 6)",
    "{n} = ({a}.mT.reshape(2, 8, 4, 6) + {b})",
    "{n} = {a}[:, None].contiguous().squeeze(1)",
    "{n} = torch.cat([{a}, {b}], 1)[:, 4:12] * 1.5",
    "{n} = {a}.clone(); {n} += {b}",
    "{n} = {a} + 1; {n}[:, :3].mul_(0.5)",
    "{n} = {a} * 2; {n}.unsqueeze_(0).squeeze_(0)",
    "{n} = {a}; m.seen.add_({a}.detach().mean((0, 2, 3)).abs())",
]
WITHOUT_GRADIENTS = ["{n} = {a}.mul_(0.5)", "{n} = {a}; {a}[1].tanh_()", "{n} = {a}; x.add_({a} / 4)"]


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.point, self.wide = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 16, 1)
        self.linear, self.gain = nn.Linear(8, 8), nn.Parameter(torch.rand(8) + 0.5)
        self.norm, self.frozen = nn.BatchNorm2d(8, eps=0.1), nn.BatchNorm2d(8).eval()
        self.frozen.running_mean.normal_()
        self.seen = nn.Buffer(torch.ones(8))


def program(seed, training):
    chance, names, lines = random.Random(seed), ["x"], ["x0 = x.detach().clone()"]
    for position in range(chance.randint(4, 9)):
        kinds = LAYERS if position == 0 or chance.random() < 0.2 else STEPS + WITHOUT_GRADIENTS * (not training)
        latest = names[-1] if chance.random() < 0.8 else chance.choice(names)
        lines.append(chance.choice(kinds).format(n=f"t{position}", a=latest, b=chance.choice(names)))
        names.append(f"t{position}")
    returned = [names[-1], *chance.sample(names[1:], chance.randint(0, 2))]
    return "\n    ".join(["def run(m, x, mask):", *lines, f"return [{', '.join(returned)}]"])


def outcome(run, layers, x, training):
    layers, x = copy.deepcopy(layers).to(x.dtype), x.clone().requires_grad_(training)
    with torch.set_grad_enabled(training):
        results = run(layers, x, random_normal((4, 6), device=x.device) > 0)
    if training:
        upstream = [random_normal(each.shape, seed=seed).to(each) for seed, each in enumerate(results)]
        torch.autograd.backward(results, upstream)
    gradients = [each.grad.flatten() for each in layers.parameters() if each.grad is not None]
    # One vector, since a bias before a norm has a gradient of nothing but rounding errors.
    effects = [x, *layers.buffers(), *([x.grad, torch.cat([x.new_ones(1), *gradients])] if training else [])]
    return results, effects


def compare(seed, device, compile=Compiled):
    training = seed % 2 == 1
    source, namespace = program(seed, training), {"torch": torch, "F": F, "__name__": __name__}
    print(source)
    exec(source, namespace)
    torch.manual_seed(seed)
    layers, x = Layers().to(device, torch.float16), random_normal((2, 8, 4, 6), "float16", device, seed)
    x = x.contiguous(memory_format=torch.channels_last) if seed % 3 == 0 else x
    run = namespace["run"]
    ours, eager = (outcome(each, layers, x, training) for each in (compile(run, dynamic=seed % 5 == 4), run))
    exact = outcome(run, layers, x.float(), training)
    for actual, theirs in zip(ours[0], eager[0], strict=True):
        assert (actual.shape, actual.dtype, actual.requires_grad) == (theirs.shape, theirs.dtype, theirs.requires_grad)
        assert layout_of(actual) == layout_of(theirs) or "F.pad" in source  # whose layout torch's own tracing changes
    assert aliasing(ours[0]) == aliasing(eager[0])
    for actual, expected in zip((*ours[0], *ours[1]), (*exact[0], *exact[1]), strict=True):
        assert relative_error(actual, expected.double().cpu()) < 5 * torch.finfo(torch.float16).eps


def aliasing(tensors):
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return list(map(storages.index, storages))


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 32))])
def test_random_program_matches_eager_torch(seed):
    with on_gpu() as gpu:
        compare(seed, gpu.device)
