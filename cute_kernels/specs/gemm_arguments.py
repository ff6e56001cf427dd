"""The implicit GEMM's launch arguments. Planning fills them with numbers; the kernel receives the same tuples."""

from typing import Any, NamedTuple, TypeAlias

from ..layouts.arithmetic import Index
from ..layouts.bias import BiasView
from ..layouts.im2col import Im2colView, ImageBounds
from ..layouts.linear import LinearView
from ..layouts.phases import Phases
from ..layouts.tile_order import TileOrder

Memory: TypeAlias = Any  # a tensor map, which the kernel sees as a copy atom, or a pointer
ROW_MODES = 4  # of an operand's linear view: a batch and three spatial axes


class OperandArguments(NamedTuple):
    memory: Memory
    rows: LinearView | None
    channels: BiasView | None


class ResultStrides(NamedTuple):
    """In elements, for results that are stored through pointers."""

    row: Index
    group: Index
    split: Index


class GemmArguments(NamedTuple):
    """Tiled maps are (contiguous, other, group), with the filter tap before the group in a convolution's weights."""

    a: Memory
    b: Memory
    im2col: Im2colView | None
    phases: Phases | None
    gathered: ImageBounds | None
    order: TileOrder  # of clusters' tiles
    steps: Index  # along K
    split_steps: Index
    rows: Index  # of the results
    channels: Index  # of one group of the results
    results: tuple[Memory, ...]
    result_strides: ResultStrides | None
    operands: tuple[OperandArguments, ...]
