"""The kernels that use no tensor core: each one's spec, and the arguments that planning hands it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..epilogue.results import Results, reads_gate
from ..layouts.arithmetic import Index
from ..layouts.fast_divmod import FastDivmod
from ..layouts.im2col import Im2colView, ImageBounds
from ..layouts.linear import PITCHED, STRIDED, VECTOR_BYTES, JointView
from ..stored import stored
from .kernel import KernelSpec
from .statistics import Blocks, EpilogueSpec, Statistic

RUN = 8  # elements of a row that one thread computes on: a vector of 16-bit values


class Rows(NamedTuple):
    """A tensor that is read or written in runs along its innermost mode."""

    pointer: Any
    step: Index  # between the elements of a run
    aligned: Index  # 1 if every run is dense and starts on a 16-byte boundary


@stored("copy")
@dataclass(frozen=True)
class CopySpec(KernelSpec):
    """A thread stores one 16-byte vector if `vectorised`; else single elements, next to its neighbours'."""

    element_bytes: int
    rank: int
    vectorised: bool

    family = "copy"
    threads = 256
    elements_per_thread = 8  # if not vectorised

    @property
    def name(self) -> str:
        unit = "vectors" if self.vectorised else "elements"
        return f"copy_{unit}_{'pitched' if self.rank == PITCHED else 'strided'}_b{8 * self.element_bytes}"

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.element_bytes if self.vectorised else 1


class CopyArguments(NamedTuple):
    source: Rows
    destination: Rows
    view: JointView  # of the source and the destination
    count: Index  # of flat indices
    source_columns: Index
    columns: Index


@stored("transpose")
@dataclass(frozen=True)
class TransposeSpec(KernelSpec):
    """A CTA turns one square tile, 128 bytes wide, in shared memory."""

    element_bytes: int

    family = "transpose"
    threads = 256

    @property
    def name(self) -> str:
        return f"copy_transposing_b{8 * self.element_bytes}"

    @property
    def tile(self) -> int:
        return 128 // self.element_bytes

    @property
    def shared_bytes(self) -> int:
        return self.tile * 132 + 16  # with the padding of `kernels.simt.transpose`


class Matrix(NamedTuple):
    """One side of a transposing copy. Its rows are dense."""

    pointer: Any
    pitch: Index
    rows: Index
    columns: Index
    aligned: Index  # 1 if every row is made of whole, aligned 16-byte vectors


class TransposeArguments(NamedTuple):
    source: Matrix
    destination: Matrix  # has a row for each column of the source, and at least a column for each row
    tiles: JointView  # of both; the two innermost modes run along and across the destination's rows


@stored("copies")
@dataclass(frozen=True)
class CopiesSpec(KernelSpec):
    """Several independent copies in one launch. Each has its own range of CTAs, which may be empty."""

    element_bytes: int

    family = "copies"
    threads = 256
    each_kind = 2  # so many vectorised copies, and so many transposing ones

    @property
    def name(self) -> str:
        return f"copy_several_b{8 * self.element_bytes}"

    @property
    def linear(self) -> CopySpec:
        return CopySpec(self.element_bytes, STRIDED, vectorised=True)

    @property
    def transposing(self) -> TransposeSpec:
        return TransposeSpec(self.element_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.transposing.shared_bytes


class CopiesArguments(NamedTuple):
    linear: tuple[CopyArguments, ...]
    transposing: tuple[TransposeArguments, ...]
    ends: tuple[Index, ...]  # of each one's CTAs, in the same order


@stored("pointwise_kernel")
@dataclass(frozen=True)
class PointwiseSpec(EpilogueSpec):
    """Evaluates an epilogue, over the sum of float32 partials if it `accumulates`."""

    results: Results
    operands: tuple[str, ...]  # dtypes
    accumulates: bool
    statistics: tuple[Statistic, ...] = ()

    family = "pointwise"
    threads = 128

    @property
    def name(self) -> str:
        parts = ["reduce_partials" if self.accumulates else "pointwise", *(each.dtype for each in self.results[:1])]
        return "_".join(parts) + "_statistics" * bool(self.statistics)

    @property
    def sums(self) -> int:
        """How many sums it reads: none, the accumulator's, or with a gate the gate's too."""
        return self.accumulates << reads_gate(self.results)


class Partials(NamedTuple):
    rows: tuple[Rows, ...]  # for each sum
    count: Index
    pitch: Index  # from one partial to the next
    sharing: Index  # log2 of the threads of a warp that share the partials of one run


class PointwiseArguments(NamedTuple):
    results: tuple[Rows, ...]
    operands: tuple[Rows, ...]
    partials: Partials | None
    view: JointView  # of the three above, in that order
    count: Index  # of runs
    columns: Index
    scalars: tuple[Any, ...]
    blocks: Blocks | None  # for statistics; the view's two innermost modes are then a group's channels, and the groups


@stored("sum_kernel")
@dataclass(frozen=True)
class SumSpec(KernelSpec):
    """A sum. Its source or result may be float32 partials, so one kernel serves any size in one launch or two."""

    source: str  # dtype
    result: str

    family = "sum"
    threads = 256
    shared_bytes = threads * RUN * 4
    rank = 4  # of the kept axes, and of the summed ones

    @property
    def name(self) -> str:
        return f"sum_{self.source}_to_{self.result}"


class SumArguments(NamedTuple):
    source: Rows
    result: Rows
    reads_partials: Index  # 1 if the source is float32, whatever the spec says
    writes_partials: Index
    kept: JointView  # of the source and the result
    summed: JointView  # of the source
    kept_count: Index
    summed_count: Index
    along_rows: Index  # 1 if the source's runs lie along a summed axis, 0 if along a kept one
    columns: Index  # the extent of that axis
    depth: Index  # log2 of the threads of a CTA that share a kept index
    splits: FastDivmod  # CTAs that share a kept index; each writes its own partial
    split_pitch: Index


@stored("unfold")
@dataclass(frozen=True)
class UnfoldSpec(KernelSpec):
    element_bytes: int
    rank: int  # spatial axes

    family = "unfold"
    threads = 128

    @property
    def name(self) -> str:
        return f"unfold_{self.rank}d_b{8 * self.element_bytes}"


class UnfoldArguments(NamedTuple):
    image: Any
    destination: Any
    view: Im2colView
    bounds: ImageBounds
    vectors: FastDivmod  # in a row of the destination
    pixel_step: Index  # between the pixels of one thread
