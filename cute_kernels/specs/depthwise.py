"""The depthwise kernels' specs and arguments.

A thread owns eight channels of a tile: a few outputs along one axis, the *line*, spaced so that their windows share
pixels. The other axes are *walked* one tap at a time, with all their geometry in run-time values.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..epilogue import OPERATIONS, Epilogue
from ..layouts.arithmetic import Index
from ..layouts.fast_divmod import FastDivmod
from ..layouts.linear import JointView
from ..stored import stored
from .kernel import KernelSpec

MOST_TAPS = 7  # whose weights, or sums, a thread keeps in registers beside a tile


@stored("stencil")
@dataclass(frozen=True)
class Stencil:
    """Which pixel of the line each output of a tile reads under each tap."""

    taps: int
    stride: int
    tile: int
    transposed: bool = False  # the outputs are the strided side

    @property
    def name(self) -> str:
        return f"r{self.taps}{'t' if self.transposed else 's'}{self.stride}x{self.tile}"

    @property
    def chunk(self) -> int:
        """Taps that are applied together. Every chunk has the same pattern, `chunk_shift` pixels after the last."""
        # A longer row gets at least two whole chunks: with no loop, ptxas hoists the whole row's loads and spills.
        most = min(MOST_TAPS, self.taps // 2) if self.taps > MOST_TAPS else MOST_TAPS
        return self.stride * max(most // self.stride, 1) if self.transposed else most

    @property
    def chunk_shift(self) -> int:
        return -self.chunk // self.stride if self.transposed else self.chunk

    def readers(self, taps: int) -> dict[int, list[tuple[int, int]]]:
        """For each pixel, the (output, tap) pairs that read it, among the first `taps` taps."""
        readers: dict[int, list[tuple[int, int]]] = {}
        for output in range(self.tile):
            for tap in range(taps):
                pixel, missed = (
                    divmod(output - tap, self.stride) if self.transposed else (output * self.stride + tap, 0)
                )
                if not missed:
                    readers.setdefault(pixel, []).append((output, tap))
        return dict(sorted(readers.items()))


def _resident_ctas(dtype: str, stencil: Stencil, walks: int) -> int:
    """Three CTAs of 128 threads get 168 registers a thread, enough for the usual shapes. Two get all 255."""
    usual = (stencil.taps == 3 and stencil.stride <= 2) or (stencil.taps, stencil.stride) == (7, 1)
    return 3 if usual and dtype != "float32" and walks <= 1 else 2


@stored("depthwise")
@dataclass(frozen=True)
class DepthwiseSpec(KernelSpec):
    """The features from the image, or the image from the features."""

    dtype: str
    stencil: Stencil
    walks: int
    epilogue: Epilogue
    operands: tuple[str, ...]  # dtypes

    family = "depthwise"
    threads = 128

    @property
    def name(self) -> str:
        return f"depthwise_{self.walks + 1}d_{self.stencil.name}_{self.dtype}"

    @property
    def resident_ctas(self) -> int:
        light = all(OPERATIONS[node.op].light for expr in self.epilogue for node in expr.nodes())
        light = light and self.operands in ((), (self.dtype,))
        return _resident_ctas(self.dtype, self.stencil, self.walks) if light else 2


@stored("depthwise_filters")
@dataclass(frozen=True)
class DepthwiseFiltersSpec(KernelSpec):
    """Float32 partials of the weight gradient. A thread sums one chunk of taps, which is all that the stencil has."""

    dtype: str
    stencil: Stencil
    walks: int

    family = "depthwise_filters"
    module = "simt.depthwise_wgrad"
    threads = 128

    @property
    def name(self) -> str:
        return f"depthwise_filters_{self.walks + 1}d_{self.stencil.name}_{self.dtype}"

    @property
    def resident_ctas(self) -> int:
        if self.walks == 0 and self.stencil.taps == MOST_TAPS:
            return 2  # ptxas needs more than 168 registers for these
        return _resident_ctas(self.dtype, self.stencil, self.walks)


class Line(NamedTuple):
    """A tensor, and the stride of its line's axis. Its channels are whole, aligned vectors."""

    pointer: Any
    pitch: Index


class Ruler(NamedTuple):
    """Where tiles lie along the line of one side. Under dilation, tiles of several phases interleave."""

    origin: Index
    per_phase: Index
    per_tile: Index
    step: Index  # between the pixels of one tile
    extent: Index

    def position(self, phase: Index, tile: Index) -> Index:
        return self.origin + phase * self.per_phase + tile * self.per_tile


class Walk(NamedTuple):
    """Under tap r, output q reads the source at (q * stride + r * dilation - padding) / spacing, if that is whole."""

    taps: Index
    stride: Index
    dilation: Index
    padding: Index
    spacing: FastDivmod
    extent: Index
    pitch: Index  # of the source
    filter_pitch: Index

    def reach(self, output: Index, tap: Index) -> Index:
        return output * self.stride + tap * self.dilation - self.padding


class DepthwiseArguments(NamedTuple):
    source: Line
    filters: Line
    results: tuple[Line, ...]
    operands: tuple[Line, ...]
    # Of the four above. From the innermost: channels, each walk's output, channel group, phase, tile, batch.
    threads: JointView
    count: Index
    reads: Ruler
    writes: Ruler
    walks: tuple[Walk, ...]  # innermost first


class DepthwiseFiltersArguments(NamedTuple):
    image: Line
    features: Line
    partials: Line
    threads: JointView  # of the three above. From the innermost: channels, each walk's tap, chunk, part
    count: Index
    tiles: JointView  # of the image and the features. From the innermost: each walk's output, phase, tile, batch
    tile_count: Index
    parts: Index  # a thread takes every `parts`-th tile
    pixels: Ruler
    outputs: Ruler
    walks: tuple[Walk, ...]
