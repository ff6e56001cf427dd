"""The estimate of whole models, on models whose bytes and multiply-adds can be counted by hand."""

import pytest
from torch import nn

from tools.estimating.models import Case
from tools.traffic import estimate

pytestmark = pytest.mark.slow

SHAPE = (8, 64, 56, 56)
IMAGE_BYTES, WEIGHT_BYTES, BIAS_BYTES = 2 * 8 * 64 * 56 * 56, 2 * 64 * 64 * 9, 2 * 64
FLOPS = 2 * 8 * 56 * 56 * 64 * 64 * 9


def totals(charges):
    return tuple(sum(column) for column in zip(*(charge[1:] for charge in charges)))


def test_a_fused_activation_saves_one_pass():
    stock, ours = estimate(Case(lambda: nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()), [SHAPE]))
    assert totals(stock) == (4 * IMAGE_BYTES + WEIGHT_BYTES + BIAS_BYTES, FLOPS, 2)
    assert totals(ours) == (2 * IMAGE_BYTES + WEIGHT_BYTES + BIAS_BYTES, FLOPS, 1)


def test_a_launch_hidden_in_an_op_is_charged():
    stock, ours = estimate(Case(lambda: nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False), [(8, 3, 224, 224)]))
    assert len(ours) > len(stock) == 1
    assert totals(ours)[0] > totals(stock)[0] and totals(ours)[1] == totals(stock)[1]
