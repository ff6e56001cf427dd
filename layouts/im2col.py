"""The im2col view: from a GEMM's (pixel, k) to a place in an image."""

from typing import NamedTuple


class Axis(NamedTuple):
    """One spatial axis of a convolution: output q, under tap r, reads input `q * stride + r * dilation - padding`."""

    extent: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    padding: int  # before the first input; the padding after the last follows from `outputs`
