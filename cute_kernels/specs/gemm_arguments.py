"""The implicit GEMM's launch arguments. Planning fills them with numbers; the kernel receives the same tuples."""

from typing import Any, NamedTuple, TypeAlias

from ..layouts.arithmetic import Index
from ..layouts.bias import BiasView
from ..layouts.fast_divmod import FastDivmod
from ..layouts.halo import HaloView, UpsampledView
from ..layouts.im2col import Im2colView, ImageBounds
from ..layouts.linear import LinearView
from ..layouts.phases import Phases
from ..layouts.tile_order import TileOrder
from .statistics import PartialStatistics

Memory: TypeAlias = Any  # a tensor map, which the kernel sees as a copy atom, or a pointer
MAX_PLANE_BYTES = 2**32 - 1  # so that one instruction finds a channel's address
ROW_MODES = 4  # of an operand's linear view: a batch and three spatial axes


class OperandArguments(NamedTuple):
    memory: Memory
    rows: LinearView | None
    channels: BiasView | None
    plane_bytes: Index | None = None  # from one channel to the next, if it is read one element at a time


class ResultPlacement(NamedTuple):
    """For a result that is stored through a pointer."""

    row: Index  # strides, in elements
    group: Index
    split: Index
    channels: Index  # of one group, padded to whole vectors


class PlanarPlacement(NamedTuple):
    """For a result with any stride between its channels."""

    pixels: FastDivmod  # of one sample
    pixel: Index  # strides, in elements
    sample: Index
    group: Index
    plane_bytes: Index  # from one channel to the next
    channels: Index  # of one group
    paired: Index  # 1 if every even row and the next lie in one aligned word


class ResultArguments(NamedTuple):
    memory: Memory
    placement: ResultPlacement | PlanarPlacement | None


class BundleFilters(NamedTuple):
    """For a kernel that gathers the weights of its groups itself."""

    groups: Index
    strides: tuple[Index, ...]  # of the channel read, the channel written, the group, and taps down, across and deep


class Factor(NamedTuple):
    """One of a prologue's operands."""

    pointer: Any
    sample: Index  # its stride


class UpsampledPart(NamedTuple):
    """The one of an input's two tensors that threads load, since TMA cannot repeat a pixel."""

    pointer: Any
    view: UpsampledView


class HaloArguments(NamedTuple):
    view: HaloView
    run: Index | None = None  # how many consecutive tiles a CTA takes, if it slides
    filters: BundleFilters | None = None
    appended: Memory = None  # the input's channels from `cat_at` on
    cat_at: Index | None = None
    factors: tuple[Factor, ...] = ()
    bounds: tuple[Index, ...] = ()  # of the input, as (C, W, H, D, N), if there is a prologue
    upsampled: UpsampledPart | None = None


class PatchArguments(NamedTuple):
    view: HaloView
    planar: Index  # which of the patch's orders the image has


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
    first_gate: Index | None  # among B's rows
    results: tuple[ResultArguments, ...]
    operands: tuple[OperandArguments, ...]
    scalars: tuple[Any, ...]
    channels: Index | None = None  # of one group, if anything is reduced
    statistics: PartialStatistics | None = None
    halo: HaloArguments | None = None
    patch: PatchArguments | None = None
