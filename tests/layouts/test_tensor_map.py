from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cute_kernels.layouts.tensor_map import Box, Im2colMap, TensorMapError, is_addressable, tiled_map

TILED = tiled_map("bfloat16", (72, 100, 3), (1, 80, 8000), Box(64, 128, 2))
IM2COL = Im2colMap(
    element="float16",
    extents=(64, 9, 7, 2),
    strides=(128, 1152, 8064),
    element_strides=(1, 2, 1, 1),
    lower=(-1, -2),
    upper=(-1, 0),
    channels=32,
    pixels=128,
    swizzle=64,
)


@pytest.mark.parametrize(
    ("legal", "changes", "rule"),
    [
        (TILED, {"element": "int4"}, "element type"),
        (TILED, {"driver_type": "tfloat32"}, "as wide as"),
        (TILED, {"driver_type": "uint16", "nan_fill": True}, "NaN fill"),
        (TILED, {"extents": (8,) * 6}, "rank"),
        (TILED, {"extents": (72, 0, 3)}, "extents"),
        (TILED, {"extents": (72, 2**32 + 1, 3)}, "extents"),
        (TILED, {"strides": (160,)}, "2 strides"),
        (TILED, {"strides": (160, 2**40)}, "strides must be 1 to"),
        (TILED, {"strides": (0, 160)}, "strides must be 1 to"),
        (TILED, {"strides": (254, 25600)}, "multiples of 16"),
        (TILED, {"element_strides": (1, 9, 1)}, "1 to 8"),
        (TILED, {"element_strides": (2, 1, 1)}, "first element stride"),
        (TILED, {"interleave": 8}, "interleave"),
        (TILED, {"interleave": 32}, "swizzle 32"),
        (TILED, {"interleave": 32, "swizzle": 32, "strides": (176, 17600)}, "multiples of 32"),
        (TILED, {"interleave": 16, "extents": (8, 8), "strides": (16,), "element_strides": (1, 1)}, "at least 3"),
        (TILED, {"swizzle": 16}, "swizzle"),
        (TILED, {"swizzle": 64, "swizzle_atom": 32}, "32 in a span of 128"),
        (TILED, {"l2_promotion": 32}, "L2 promotion"),
        (TILED, {"box": (64, 257, 1)}, "1 to 256"),
        (TILED, {"box": (64, 8)}, "3 extents"),
        (TILED, {"box": (12, 8, 1), "swizzle": 0}, "multiple of 16"),
        (TILED, {"box": (128, 8, 1)}, "swizzle span"),
        (TILED, {"box": (32, 8, 1)}, "swizzle span"),
        (IM2COL, {"extents": (64, 9), "strides": (128,), "element_strides": (1, 1)}, "at least 3"),
        (IM2COL, {"lower": (-129, 0)}, "-128 to 127"),
        (IM2COL, {"upper": (0, 128)}, "-128 to 127"),
        (IM2COL, {"upper": (0,)}, "2 values"),
        (IM2COL, {"upper": (-1, -9)}, "bounding box"),
        (IM2COL, {"channels": 264, "swizzle": 0}, "channels per pixel"),
        (IM2COL, {"channels": 128, "swizzle": 128}, "swizzle span"),
        (IM2COL, {"pixels": 1025}, "pixels per load"),
    ],
)
def test_names_the_broken_rule(legal, changes, rule):
    with pytest.raises(TensorMapError, match=rule):
        replace(legal, **changes)


def test_the_last_legal_values_pass():
    assert replace(TILED, extents=(2**32, 1, 1), strides=(2**40 - 16, 16), box=(64, 256, 1)).span_bytes == 2**33
    assert replace(IM2COL, lower=(-128, -128), upper=(127, 127), pixels=1024).rank == 4
    TILED.check_address(48)
    with pytest.raises(TensorMapError, match="multiple of 16"):
        TILED.check_address(40)


def test_an_extent_of_one_gets_a_legal_stride():
    assert tiled_map("float16", (20, 1, 5, 1), (1, 3, 24, 0), Box(8, 8, 2)).strides == (48, 48, 240)


@given(st.lists(st.tuples(st.integers(1, 4), st.sampled_from([0, 4, 8, 16, 24, 40, 96, 400])), min_size=1, max_size=3))
def test_addressable_tensors_are_aligned_and_never_overlap(modes):
    extents, strides = (12, *(extent for extent, _ in modes)), (1, *(stride for _, stride in modes))
    offsets = torch.arange(4096).as_strided(extents, strides)
    if is_addressable("bfloat16", extents, strides, 16):
        assert offsets.unique().numel() == offsets.numel()
        assert (offsets[0] % 8 == 0).all()
        assert tiled_map("bfloat16", extents, strides, Box(8, 8, 2)).span_bytes == 2 * (offsets.max() + 1)
    assert not is_addressable("bfloat16", extents, strides, 8)
