import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from cute_kernels.layouts.fast_divmod import INDEX_LIMIT, FastDivmod, unravel

near_powers_of_two = st.builds(lambda power, step: 2**power + step, st.integers(1, 30), st.integers(-1, 1))


@given(st.integers(1, INDEX_LIMIT - 1) | near_powers_of_two, st.integers(0, INDEX_LIMIT - 1))
@example(1, 0)
@example(INDEX_LIMIT - 1, INDEX_LIMIT - 2)
def test_matches_divmod(divisor, dividend):
    fast = FastDivmod.of(divisor)
    last_multiple = (INDEX_LIMIT - 1) // divisor * divisor  # a rounded reciprocal errs most just below it
    for value in (dividend, last_multiple - 1, last_multiple, INDEX_LIMIT - 1):
        assert fast.divmod(value) == divmod(value, divisor)
    assert fast.multiplier < 2**32 and fast.shift < 64


@pytest.mark.parametrize("divisor", [0, -3, INDEX_LIMIT])
def test_refuses_a_divisor_out_of_range(divisor):
    with pytest.raises(ValueError, match="fast divisor"):
        FastDivmod.of(divisor)


def test_unravel_gives_the_innermost_coordinate_first():
    expected = zip(*(axis.tolist() for axis in reversed(torch.unravel_index(torch.arange(105), (3, 5, 7)))))
    assert [unravel(index, (FastDivmod.of(7), FastDivmod.of(5))) for index in range(105)] == list(expected)
