"""The mask of a ReLU's gradient, where it is taken from the batch norm before it and where it is not."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cute_kernels.architectures import Gpu
from cute_kernels.evaluation.schedule import on_meta, schedules_of
from cute_kernels.evaluation.step import Step
from cute_kernels.models.compile import backend
from tests.harness import on_gpu, random_normal
from tests.models.modelling import Block, Compiled, assert_matches, fused_on_meta, in_float64

SHAPE = (2, 16, 5, 6)


def normed(m, x):
    return m.norm(m.a(x))


def shared_norm(m, x):
    y = normed(m, x)
    return m.b(F.relu(y)) * y


RECOMPUTED = {
    "relu": lambda m, x: m.b(F.relu(normed(m, x))),
    "leaky, in place": lambda m, x: m.b(F.leaky_relu_(normed(m, x), 0.25)),
    "two norms": lambda m, x: m.b(F.relu_(normed(m, x) + m.other_norm(m.b(x)))),
}
KEPT = {
    "a residual": lambda m, x: m.b(F.relu(normed(m, x) + x)),
    "a second reader": shared_norm,
    "no norm": lambda m, x: m.b(F.relu(m.a(x))),
    "a group norm": lambda m, x: m.b(F.relu(F.group_norm(m.a(x), 4))),
}


def without_recomputing():
    return mock.patch.object(backend, "recompute_masks", lambda graph: None)


def images_read_by_the_first_dgrad(function):
    """Its epilogue's operands of the result's size."""
    backward = fused_on_meta(function, training=True, shape=SHAPE).graphs[1]
    op = next(node for node in backward.nodes if str(node.target).startswith("cute_kernels.conv.") and node.args[4])
    return sum(operand.meta["val"].shape == SHAPE for operand in op.args[4])


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("name", RECOMPUTED)
def test_the_dgrad_reads_one_image_fewer(name):
    with without_recomputing():
        before = images_read_by_the_first_dgrad(RECOMPUTED[name])
    assert images_read_by_the_first_dgrad(RECOMPUTED[name]) == before - 1


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("name", KEPT)
def test_a_mask_that_would_need_another_image_stays(name):
    with without_recomputing():
        before = [str(graph) for graph in fused_on_meta(KEPT[name], training=True).graphs]
    assert [str(graph) for graph in fused_on_meta(KEPT[name], training=True).graphs] == before


@pytest.mark.slow
def test_a_residual_is_not_recomputed_from_the_block_before():
    def two_blocks(m, x):
        first = F.relu(normed(m, x))
        return m.b(F.relu(m.other_norm(m.b(first)) + first))

    assert images_read_by_the_first_dgrad(two_blocks) == 2  # the saved result, and its own norm's input


@pytest.mark.sampled(default=1, ci=3)
@pytest.mark.parametrize("gain", [1.0, -1.0, 0.0])
@pytest.mark.parametrize("name", RECOMPUTED)
def test_the_gradients_are_those_of_the_saved_mask(name, gain):
    """Rounding flips a few ReLUs against float64, so the same kernels with torch's mask are the sharper reference."""

    def gradients():
        model = Block(RECOMPUTED[name]).to(gpu.device, torch.bfloat16).train()
        with torch.no_grad():
            model.norm.weight.mul_(gain)
            model.norm.bias.copy_(torch.linspace(-1, 1, 16).round(decimals=1) * (torch.arange(16) % 4 > 0))
        return torch.autograd.grad(Compiled(model, fullgraph=True)(x), [model.a.weight, *model.norm.parameters()], x)

    with on_gpu() as gpu:
        x = random_normal(SHAPE, device=gpu.device)
        with without_recomputing():
            expected = in_float64(gradients())
        assert_matches(gradients(), expected, roundings=0.1)


@pytest.mark.slow
def test_a_masked_gradient_that_no_epilogue_takes_is_stored_in_16_bits():
    with torch.device("meta"):
        stem = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        model = nn.Sequential(*stem).to(torch.bfloat16, memory_format=torch.channels_last)
        x = torch.empty(32, 3, 64, 64, dtype=torch.bfloat16, memory_format=torch.channels_last)
    charges = schedules_of(Step(model, (x,), {}, on_meta), Gpu.named("sm_90a")).ours
    image = 32 * 64 * 64 * 64 * 2
    # The gathered gradient is written once. It and the norm's input are then read by the sums and by the last pass.
    moved = sum(each.bytes for each in charges if "backward" in each.what)
    assert 7 * image < moved < 7.5 * image
