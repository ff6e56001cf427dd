"""Runs a prologue or a concatenation as separate passes, for kernels that cannot fuse them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import prod

from ..architectures import Gpu
from ..epilogue import ACCUMULATOR, operand
from ..layouts.arithmetic import round_up
from ..layouts.linear import VECTOR_BYTES
from .contraction import Contraction, Pass
from .gemm.cost import pass_seconds
from .plans import PlanBuilder
from .region import Region
from .simt.copies import copy
from .simt.pointwise import pointwise


def feeding_seconds(contraction: Contraction, gpu: Gpu) -> float:
    """The cost model's time for `fed_beforehand`."""
    feed = contraction.feed
    if feed is None:
        return 0.0
    return sum(prod(scales) * pass_seconds(2 * part.nbytes, gpu) for part, scales in zip(feed.parts, feed.scales))


def fed_beforehand(builder: PlanBuilder, contraction: Contraction) -> Contraction:
    """Writes the input to a workspace, with a launch for each of its parts, and for each phase of an upsampled one."""
    feed = contraction.feed
    if feed is None:
        return contraction
    *pixels, channels = contraction.source.shape
    pitch = round_up(channels, VECTOR_BYTES // contraction.source.element_bytes)
    whole = builder.workspace((*pixels, pitch), contraction.dtype).narrow(-1, 0, channels)
    spread = [each.unflatten(0, (each.shape[0], *(1,) * len(contraction.axes))) for each in feed.operands]
    for first, part, scales in zip(feed.firsts, feed.parts, feed.scales):
        place, *factors = (each.narrow(-1, first, part.shape[-1]) for each in (whole, *spread))
        for source, destination in _phases(part, place, scales):
            if feed.prologue is None:
                copy(builder, source, destination, "join the inputs")
            else:
                expression = feed.prologue.substitute({ACCUMULATOR: operand(len(factors))})
                pointwise(builder, (expression,), None, [*factors, source], [destination], "apply the prologue")
    if contraction.computes is Pass.DGRAD:
        return replace(contraction, features=whole, feed=None)
    return replace(contraction, image=whole, feed=None)


def _phases(part: Region, place: Region, scales: tuple[int, ...]) -> Iterator[tuple[Region, Region]]:
    """Nearest upsampling copies the part to each phase of its place: the even pixels of an axis, and the odd ones."""
    for starts in product(*map(range, scales)):
        phase = place
        for axis, (start, scale) in enumerate(zip(starts, scales), 1):
            phase = phase.every(axis, start, scale)
        if phase.size:
            yield part._replace(shape=phase.shape), phase
