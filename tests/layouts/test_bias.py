import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cute_kernels.layouts.bias import BiasView


@given(st.integers(1, 4), st.integers(1, 9), st.sampled_from([1, 2, 8]), st.integers(1, 3))
def test_matches_broadcast_to_and_stays_in_bounds(rows, vectors, width, groups):
    channels = vectors * width
    expected = torch.arange(groups * channels).view(groups, channels).broadcast_to(rows, groups, channels)
    view = BiasView.of(channels, width, group_stride=channels)
    for row, group, channel in torch.cartesian_prod(*map(torch.arange, (rows, groups, vectors + 3))).tolist():
        offset = sum(a * b for a, b in zip(view.coordinate(row, channel * width, group), view.strides))
        assert offset == expected[row, group, min(channel, vectors - 1) * width]


def test_refuses_groups_that_would_misalign_a_vector():
    with pytest.raises(ValueError, match="vectors of 2"):
        BiasView.of(5, 2, group_stride=5)
