"""Merges partial statistics, and turns them into the reduced results: a mean, a variance, a norm's scale or shift.

A CTA takes one sample and a span of channels. Each thread merges its share of one channel's slots, the shares merge as
a tree, and last each channel merges those of its group.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int64

from ...epilogue import scalar_count
from ...layouts.arithmetic import Index, Wide
from ...layouts.fast_divmod import FastDivmod
from ...specs.statistics import MergeArguments, MergeSpec, PartialStatistics, PerChannel
from .. import access
from ..moments import Moments, finished, first_planes
from ..statistics import example_partials
from ..types import example_pointer

_IN_FLIGHT = 4  # slots


def example_arguments(spec: MergeSpec) -> MergeArguments:
    def tensor(dtype: str) -> PerChannel:
        return PerChannel(example_pointer(dtype, 2), Wide(0), Wide(0))

    one, scalars = FastDivmod.of(1), (0.0,) * scalar_count(spec.finishes)
    results, operands = (tensor("float32"),) * len(spec.finishes), tuple(map(tensor, spec.operands))
    return MergeArguments(example_partials(), one, 0, one, one, 0, results, operands, scalars)


@cute.kernel
def kernel(spec: cutlass.Constexpr, arguments: MergeArguments) -> None:
    access.start(arguments)
    sample, span = arguments.spans.divmod(cute.arch.block_idx()[0])
    share, lane = arguments.lanes.divmod(cute.arch.thread_idx()[0])
    first = span * arguments.span
    end = cutlass.min(first + arguments.span, arguments.partials.channels)

    total = _nothing(spec)
    if share < arguments.depth:
        for channel in cutlass.range(first + lane, end, arguments.lanes.divisor, unroll=1):
            total = _merge_slots(spec, arguments, total, sample, channel, share)
    _merge_shares(spec, arguments, total, share)
    if share == 0:
        total = _merge_group(spec, arguments, lane)
        for channel in cutlass.range(first + lane, end, arguments.lanes.divisor, unroll=1):
            _finish(spec, arguments, total, sample, channel)


def _nothing(spec: MergeSpec) -> Moments:
    return Moments(Float32(0.0), access.zeros(len(spec.centred) + sum(spec.centred)))


@cute.jit
def _merge_slots(
    spec: cutlass.Constexpr, arguments: MergeArguments, total: Moments, sample: Index, channel: Index, share: Index
) -> Any:
    partials = arguments.partials
    first, end = partials.slots.blocks_of(sample)
    for layer in cutlass.range(partials.slots.layers, unroll=1):
        for start in cutlass.range(first + share, end, _IN_FLIGHT * arguments.depth, unroll=1):
            blocks = [start + turn * arguments.depth for turn in range(_IN_FLIGHT)]
            loaded = [_load(spec, partials, partials.slots.slot(layer, at, sample), channel, at < end) for at in blocks]
            total = _merge_all(spec, total, loaded)
    return total


def _merge_all(spec: MergeSpec, total: Moments, others: list[Moments]) -> Moments:
    for other in others:
        total = total.merged(other, spec.centred)
    return total


def _load(spec: MergeSpec, partials: PartialStatistics, slot: Index, channel: Index, wanted: Any) -> Moments:
    planes = len(spec.centred) + sum(spec.centred)
    pointers = [partials.values + ((Int64(slot) * planes + at) * partials.channels + channel) for at in range(planes)]
    count, *rest = (access.load(each, 4, wanted)[0].bitcast(Float32) for each in (partials.counts + slot, *pointers))
    return Moments(count, rest)


def _scratch(spec: MergeSpec) -> cute.Tensor:
    return cute.make_tensor(cute.arch.get_dyn_smem(Float32), (spec.threads, spec.shared_bytes // (4 * spec.threads)))


def _publish(spec: MergeSpec, total: Moments) -> None:
    for plane, value in enumerate((total.count, *total.planes)):
        _scratch(spec)[cute.arch.thread_idx()[0], plane] = value


def _published(spec: MergeSpec, thread: Index) -> Moments:
    scratch = _scratch(spec)
    count, *rest = (scratch[thread, plane] for plane in range(scratch.shape[1]))
    return Moments(count, rest)


@cute.jit
def _merge_shares(spec: cutlass.Constexpr, arguments: MergeArguments, total: Moments, share: Index) -> None:
    """Leaves each lane's total published by share 0. A thread publishes once, so one barrier a level is enough."""
    half = arguments.depth >> 1
    while half > 0:
        if (share >= half) & (share < 2 * half):
            _publish(spec, total)
        cute.arch.sync_threads()
        if share < half:
            other = _published(spec, cute.arch.thread_idx()[0] + half * arguments.lanes.divisor)
            total = _merge_all(spec, total, [other])
        half >>= 1
    if share == 0:
        _publish(spec, total)
    cute.arch.sync_threads()


@cute.jit
def _merge_group(spec: cutlass.Constexpr, arguments: MergeArguments, lane: Index) -> Any:
    first, total = lane - arguments.group_lanes.divmod(lane)[1], _nothing(spec)
    for other in cutlass.range(first, first + arguments.group_lanes.divisor, unroll=1):
        total = _merge_all(spec, total, [_published(spec, other)])
    return total


def _finish(spec: MergeSpec, arguments: MergeArguments, total: Moments, sample: Index, channel: Index) -> None:
    def element(tensor: PerChannel) -> Any:
        return tensor.pointer + (sample * tensor.sample + channel * tensor.channel)

    operands = [
        access.to_floats(access.load(pointer, access.element_bytes(pointer), True), pointer.dtype)[0]
        for pointer in map(element, arguments.operands)
    ]
    for result, source, finish in zip(arguments.results, spec.sources, spec.finishes):
        first = first_planes(spec.centred)[source]
        sums = total.planes[first : first + 1 + spec.centred[source]]
        statistics = [sums[0], *(access.quotient(each, total.count) for each in sums)]
        value = finished(finish, statistics, None, operands, arguments.scalars)
        access.store(element(result), 4, access.from_floats([value], Float32), True)
