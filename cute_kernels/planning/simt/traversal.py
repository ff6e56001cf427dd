"""Walking regions of one shape together: in the fewest modes, and in patches that a kernel's flat index can count."""

from collections.abc import Iterator, Sequence
from itertools import product

from ...layouts.arithmetic import Wide
from ...layouts.linear import VECTOR_BYTES, JointView, widest_vector
from ...specs.simt import Rows
from ..region import Region

LAUNCH_LIMIT = 2**30  # flat indices in one launch; the last CTA's overrun then stays far below 2^31
BUSY_THREADS = 1024  # per SM: with a few vectors in flight from each, enough to cover the latency of memory

Patch = tuple[tuple[int, int], ...]  # a (start, length) for each axis


def simplified(regions: Sequence[Region], keep_last: bool = False) -> list[Region]:
    """The same elements in the first region's memory order, with unit axes dropped and others merged where all allow.

    With `keep_last`, the last axis stays as it is, and its extent may differ between the regions.
    """
    leader = regions[0]
    axes = [axis for axis in range(len(leader.shape) - keep_last) if leader.shape[axis] != 1]
    modes: list[tuple[int, list[int]]] = []
    for axis in sorted(axes, key=lambda axis: -leader.strides[axis] or -(2**63)):
        extent, strides = leader.shape[axis], [region.strides[axis] for region in regions]
        if modes and modes[-1][1] == [stride * extent for stride in strides]:
            extent *= modes.pop()[0]
        modes.append((extent, strides))
    if not modes and not keep_last:
        modes = [(1, [1] * len(regions))]
    return [
        region._replace(
            shape=(*(extent for extent, _ in modes), *(region.shape[-1:] if keep_last else ())),
            strides=(*(strides[index] for _, strides in modes), *(region.strides[-1:] if keep_last else ())),
        )
        for index, region in enumerate(regions)
    ]


def patches(shape: Sequence[int], rank: int, limit: int) -> Iterator[Patch]:
    """Covers a shape with patches of at most `limit` elements that extend along its last `rank` axes only."""
    lengths = []
    for depth, extent in enumerate(reversed(shape)):
        lengths.append(max(min(extent, limit), 1) if depth < rank else 1)
        limit //= lengths[-1]
    per_axis = [
        [(start, min(length, extent - start)) for start in range(0, extent, length)]
        for extent, length in zip(shape, reversed(lengths))
    ]
    return product(*per_axis)


def cropped(region: Region, patch: Patch, rank: int) -> Region:
    """The part of a region that lies in a patch, without the unit axes before the last `rank`."""
    for axis, (start, length) in enumerate(patch):
        region = region.narrow(axis, start, max(min(length, region.shape[axis] - start), 0))
    return region._replace(shape=region.shape[-rank:], strides=region.strides[-rank:])


def per_launch(regions: Sequence[Region], rank: int) -> Iterator[list[Region]]:
    """The regions' parts for each launch of a kernel whose views have `rank` modes."""
    for patch in patches(regions[0].shape, rank, LAUNCH_LIMIT):
        yield [cropped(region, patch, rank) for region in regions]


def has_aligned_rows(region: Region) -> bool:
    """Whether the last axis is dense, and starts on a 16-byte boundary in every row."""
    vector = VECTOR_BYTES // region.element_bytes
    return widest_vector((*region.shape[:-1], vector), region.strides, region.element_bytes, region.alignment) == vector


def rows_of(region: Region) -> Rows:
    return Rows(region.pointer, Wide(region.strides[-1]), int(has_aligned_rows(region)))


def view_of(regions: Sequence[Region], rank: int, vector: int = 1) -> JointView:
    return JointView.of(regions[0].shape, [region.strides for region in regions], rank, vector)
