"""The depthwise kernels' specs and arguments.

A thread owns eight channels of a strip: a few outputs along one axis, the *line*, spaced so that their windows share
pixels. The *outer* axes go one tap at a time, with all their geometry in run-time values.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..epilogue import OPERATIONS
from ..epilogue.results import Results
from ..layouts.arithmetic import Index
from ..layouts.fast_divmod import FastDivmod
from ..layouts.im2col import AxisView
from ..layouts.linear import JointView
from ..layouts.strips import Ruler
from ..stored import stored
from .kernel import KernelSpec
from .statistics import Blocks, EpilogueSpec, Statistic

MOST_TAPS = 7  # taps whose weights, or sums, a thread can keep in registers beside its strip


@stored("stencil")
@dataclass(frozen=True)
class Stencil:
    """Which pixel of the line each output of a strip reads under each tap."""

    taps: int
    stride: int
    strip: int
    transposed: bool = False  # the outputs are the strided side

    @property
    def name(self) -> str:
        return f"r{self.taps}{'t' if self.transposed else 's'}{self.stride}x{self.strip}"

    @property
    def chunk(self) -> int:
        """How many taps are applied together. Each chunk repeats the pattern `chunk_shift` pixels after the last."""
        # A longer row gets at least two whole chunks: with no loop, ptxas hoists the whole row's loads and spills.
        most = min(MOST_TAPS, self.taps // 2) if self.taps > MOST_TAPS else MOST_TAPS
        return self.stride * max(most // self.stride, 1) if self.transposed else most

    @property
    def chunk_shift(self) -> int:
        return -self.chunk // self.stride if self.transposed else self.chunk

    def readers(self, taps: int) -> dict[int, list[tuple[int, int]]]:
        """For each pixel, the (output, tap) pairs that read it, among the first `taps` taps."""
        readers: dict[int, list[tuple[int, int]]] = {}
        for output in range(self.strip):
            for tap in range(taps):
                pixel, missed = (
                    divmod(output - tap, self.stride) if self.transposed else (output * self.stride + tap, 0)
                )
                if not missed:
                    readers.setdefault(pixel, []).append((output, tap))
        return dict(sorted(readers.items()))


def _resident_ctas(dtype: str, stencil: Stencil, outer_axes: int) -> int:
    """Three CTAs of 128 threads get 168 registers a thread, enough for the usual shapes. Two get all 255."""
    usual = (stencil.taps == 3 and stencil.stride <= 2) or (stencil.taps, stencil.stride) == (7, 1)
    return 3 if usual and dtype != "float32" and outer_axes <= 1 else 2


@stored("depthwise")
@dataclass(frozen=True)
class DepthwiseSpec(EpilogueSpec):
    """Fprop or dgrad."""

    dtype: str
    stencil: Stencil
    outer_axes: int
    results: Results
    operands: tuple[str, ...]  # dtypes
    statistics: tuple[Statistic, ...] = ()

    family = "depthwise"
    threads = 128

    @property
    def name(self) -> str:
        suffix = "_statistics" if self.statistics else ""
        return f"depthwise_{self.outer_axes + 1}d_{self.stencil.name}_{self.dtype}{suffix}"

    @property
    def resident_ctas(self) -> int:
        light = all(OPERATIONS[node.op].light for expr in self.epilogue for node in expr.nodes())
        light = light and self.operands in ((), (self.dtype,)) and not self.statistics
        return _resident_ctas(self.dtype, self.stencil, self.outer_axes) if light else 2


@stored("depthwise_filters")
@dataclass(frozen=True)
class DepthwiseWgradSpec(KernelSpec):
    """Float32 partials of wgrad. A thread sums one chunk of taps, and `stencil` describes only that chunk."""

    dtype: str
    stencil: Stencil
    outer_axes: int

    family = "depthwise_filters"
    module = "simt.depthwise_wgrad"
    threads = 128

    @property
    def name(self) -> str:
        return f"depthwise_wgrad_{self.outer_axes + 1}d_{self.stencil.name}_{self.dtype}"

    @property
    def resident_ctas(self) -> int:
        if self.outer_axes == 0 and self.stencil.taps == MOST_TAPS:
            return 2  # ptxas needs more than 168 registers for these
        return _resident_ctas(self.dtype, self.stencil, self.outer_axes)


class Line(NamedTuple):
    """A tensor, and the stride of its line's axis. Its channels are whole, aligned vectors."""

    pointer: Any
    pitch: Index


class OuterAxis(NamedTuple):
    """Under a tap, an output reads the source at the view's position divided by `spacing`, if that is whole."""

    view: AxisView
    spacing: FastDivmod
    extent: Index
    pitch: Index  # of the source
    filter_pitch: Index


class DepthwiseArguments(NamedTuple):
    source: Line
    filters: Line
    results: tuple[Line, ...]
    operands: tuple[Line, ...]
    # Of the four above. From the innermost: channels, each outer axis's output, channel group, phase, strip, batch.
    threads: JointView
    count: Index
    reads: Ruler
    writes: Ruler
    outer: tuple[OuterAxis, ...]  # innermost first
    scalars: tuple[Any, ...]
    blocks: Blocks | None  # for statistics; all the channels are then one group


class DepthwiseWgradArguments(NamedTuple):
    image: Line
    features: Line
    partials: Line
    threads: JointView  # of the three above. From the innermost: channels, each outer axis's tap, chunk, part
    count: Index
    # Of the image and the features. From the innermost: each outer axis's output, phase, strip, batch.
    strips: JointView
    strip_count: Index
    parts: Index  # a thread takes every `parts`-th strip
    pixels: Ruler
    outputs: Ruler
    outer: tuple[OuterAxis, ...]
