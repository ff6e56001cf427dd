"""Copies between any two layouts."""

from collections.abc import Sequence
from math import prod

from ...layouts.arithmetic import Wide, ceil_div
from ...layouts.linear import PITCHED, STRIDED, VECTOR_BYTES, JointView, cheapest_rank
from ...problems.tensor_type import DTYPE_BYTES
from ...specs.kernel import KernelSpec
from ...specs.simt import CopyArguments, CopySpec, Matrix, TransposeArguments, TransposeSpec
from ..plans import PlanBuilder, Traffic
from ..region import Region
from .traversal import LAUNCH_LIMIT, cropped, has_aligned_rows, patches, per_launch, rows_of, simplified, view_of

# Rows this short span a sector or two, so neighbouring threads coalesce without shared memory.
_SHORT_ROW = 16


def copy_kernels(dtype: str) -> tuple[KernelSpec, ...]:
    """Every kernel that `copy` can choose. Types of one size share them."""
    size = DTYPE_BYTES[dtype]
    linear = (CopySpec(size, rank, vectorised) for rank in (PITCHED, STRIDED) for vectorised in (True, False))
    return (*linear, TransposeSpec(size))


def copy(builder: PlanBuilder, source: Region, destination: Region, purpose: str) -> None:
    """The destination's last axis may be longer than the source's. The excess is filled with zeros."""
    padded = source.shape[-1:] < destination.shape[-1:]
    shapes_agree = source.shape[:-1] == destination.shape[:-1] if padded else source.shape == destination.shape
    if source.dtype != destination.dtype or not shapes_agree:
        raise ValueError(f"cannot copy {source.dtype} {source.shape} to {destination.dtype} {destination.shape}")
    if destination.size == 0:
        return
    destination, source = simplified((destination, source), keep_last=padded)
    axis = transposed_axis(source, destination)
    if axis is None:
        for destination_part, source_part in per_launch((destination, source), STRIDED):
            _copy_linearly(builder, source_part, destination_part, purpose)
    else:
        _transpose(builder, source.move(axis, -2), destination.move(axis, -2), purpose)


def reordered(builder: PlanBuilder, source: Region, order: Sequence[int], purpose: str) -> Region:
    """A dense copy of the same shape, whose axes lie in memory in the given order."""
    staged = builder.workspace(source.permute(order).shape, source.dtype)
    copy(builder, source.permute(order), staged, purpose)
    return staged.permute([order.index(axis) for axis in range(len(order))])


def transposed_axis(source: Region, destination: Region) -> int | None:
    """The source's dense axis, if walking the destination's rows would waste most of each sector of the source."""
    if destination.strides[-1] != 1 or source.strides[-1] <= 1 or destination.shape[-1] <= _SHORT_ROW:
        return None
    modes = enumerate(zip(source.shape[:-1], source.strides))
    return next((axis for axis, (extent, stride) in modes if stride == 1 and extent > _SHORT_ROW), None)


def _copy_linearly(builder: PlanBuilder, source: Region, destination: Region, purpose: str) -> None:
    *outer, columns = destination.shape
    spec = CopySpec(source.element_bytes, cheapest_rank(len(destination.shape)), has_aligned_rows(destination))
    count = prod(outer) * ceil_div(columns, spec.vector)
    view = JointView.of(destination.shape, (source.strides, destination.strides), spec.rank, spec.vector)
    arguments = CopyArguments(rows_of(source), rows_of(destination), view, count, source.shape[-1], columns)
    per_cta = spec.threads * (1 if spec.vectorised else spec.elements_per_thread)
    builder.launch(spec, ceil_div(count, per_cta), arguments, purpose, Traffic.of((source, destination)))


def _transpose(builder: PlanBuilder, source: Region, destination: Region, purpose: str) -> None:
    spec = TransposeSpec(source.element_bytes)
    for *outer, rows, columns in patches(_tiles(destination, spec.tile).shape, STRIDED, LAUNCH_LIMIT // spec.threads):
        patch = (*outer, *((start * spec.tile, length * spec.tile) for start, length in (rows, columns)))
        written, read = cropped(destination, patch, STRIDED), cropped(source, patch, STRIDED)
        tiles = [_tiles(region._replace(shape=written.shape), spec.tile) for region in (read, written)]
        arguments = TransposeArguments(_matrix(read.move(-1, -2)), _matrix(written), view_of(tiles, STRIDED))
        turned = Traffic(shared_bytes=2 * tiles[0].size * spec.tile**2 * spec.element_bytes)
        builder.launch(spec, tiles[0].size, arguments, purpose, Traffic.of((read, written)) + turned)


def _tiles(region: Region, side: int) -> Region:
    """The corners of the squares that cover the last two axes."""
    shape = (*region.shape[:-2], *(ceil_div(extent, side) for extent in region.shape[-2:]))
    return region._replace(shape=shape, strides=(*region.strides[:-2], *(side * step for step in region.strides[-2:])))


def _matrix(region: Region) -> Matrix:
    rows, columns = region.shape[-2:]
    aligned = has_aligned_rows(region) and columns * region.element_bytes % VECTOR_BYTES == 0
    return Matrix(region.pointer, Wide(region.strides[-2]), rows, columns, int(aligned))
