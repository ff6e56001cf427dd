"""Merges partial statistics, and turns them into the reduced results: a mean, a variance, a norm's scale or shift.

A CTA takes one sample and a span of channels. Each thread merges its share of one channel's slots, the shares merge as
a tree, and last each channel merges those of its group. If a sample has too many slots for one CTA, an earlier launch
of the same kernel merges them in parts, into a few new slots.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32

from ...epilogue import scalar_count
from ...layouts.arithmetic import Index, Wide, choose
from ...layouts.fast_divmod import FastDivmod, unravel
from ...specs.statistics import LANES_AT_ONCE, SLOTS_IN_FLIGHT, MergeArguments, MergeSpec, PerChannel
from .. import access
from ..moments import Moments, finished, first_planes, merged, only
from ..statistics import example_partials, value_at, write_slot
from ..types import example_pointer


def example_arguments(spec: MergeSpec) -> MergeArguments:
    def tensor(dtype: str) -> PerChannel:
        return PerChannel(example_pointer(dtype, 2), Wide(0), Wide(0))

    one, scalars = FastDivmod.of(1), (0.0,) * scalar_count(spec.finishes)
    results, operands = tuple(map(tensor, spec.results)), tuple(map(tensor, spec.operands))
    placement = one, 0, one, one, one, one, 0, one
    return MergeArguments(example_partials(), *placement, example_partials(), results, operands, scalars)


@cute.kernel
def kernel(spec: cutlass.Constexpr, arguments: MergeArguments) -> None:
    access.start(arguments)
    span, part, sample = unravel(cute.arch.block_idx()[0], (arguments.spans, arguments.parts))
    thread = cute.arch.thread_idx()[0]
    share, lane = arguments.lanes.divmod(thread)
    first = span * arguments.span
    end = cutlass.min(first + arguments.span, arguments.partials.channels)

    total = _nothing(spec)
    if share < arguments.depth:
        total = _merge_slots(spec, arguments, sample, first + lane, end, part * arguments.depth + share)
    _merge_shares(spec, arguments, total, share)
    if (share < arguments.depth) & (first + thread < end):
        total = _merge_group(spec, arguments, lane)
        if arguments.parts.divisor > 1:
            slot = arguments.merged.slots.slot(0, sample * arguments.parts.divisor + part, sample)
            write_slot(arguments.merged, slot, first + thread, total, True)
        else:
            for channel in cutlass.range(first + thread, end, arguments.depth * arguments.lanes.divisor, unroll=1):
                _finish(spec, arguments, total, sample, channel)


def _nothing(spec: MergeSpec) -> Moments:
    return Moments(Float32(0.0), access.zeros(spec.planes))


@cute.jit
def _merge_slots(
    spec: cutlass.Constexpr, arguments: MergeArguments, sample: Index, channel: Index, end: Index, share: Index
) -> Any:
    """Merges this thread's slots. One index covers channels, phases and blocks, so every round of loads is full."""
    first, last = arguments.partials.slots.blocks_of(sample)
    count = (last - first) * arguments.partials.slots.phases * arguments.steps.divisor
    total, shares = _nothing(spec), arguments.parts.divisor * arguments.depth
    for start in cutlass.range(share, count, SLOTS_IN_FLIGHT * shares, unroll=1):
        indices = [start + turn * shares for turn in range(SLOTS_IN_FLIGHT)]
        loaded = [_load(spec, arguments, sample, first, at, channel, choose(at < count, end, 0)) for at in indices]
        total = merged([total, *loaded], spec.centred)
    return total


def _load(
    spec: MergeSpec, arguments: MergeArguments, sample: Index, first: Index, index: Index, channel: Index, end: Index
) -> Moments:
    partials = arguments.partials
    step, phase, block = unravel(index, (arguments.steps, arguments.phases))
    slot, channel = partials.slots.slot(phase, first + block, sample), channel + step * arguments.lanes.divisor
    pointers = [
        partials.counts + slot,
        *(value_at(partials, slot, spec.planes, at, channel) for at in range(spec.planes)),
    ]
    count, *rest = (access.load(each, 4, channel < end)[0].bitcast(Float32) for each in pointers)
    return Moments(count, rest)


def _scratch(spec: MergeSpec) -> cute.Tensor:
    return cute.make_tensor(cute.arch.get_dyn_smem(Float32), (spec.threads, 1 + spec.planes))


def _publish(spec: MergeSpec, total: Moments) -> None:
    for plane, value in enumerate((total.count, *total.planes)):
        _scratch(spec)[cute.arch.thread_idx()[0], plane] = value


def _published(spec: MergeSpec, thread: Index, wanted: Any = True) -> Moments:
    count, *rest = (only(wanted, _scratch(spec)[thread, plane]) for plane in range(1 + spec.planes))
    return Moments(count, rest)


@cute.jit
def _merge_shares(spec: cutlass.Constexpr, arguments: MergeArguments, total: Moments, share: Index) -> None:
    """Merges the shares as a tree in shared memory, into share 0. Each thread writes once: one barrier per level."""
    half = arguments.depth >> 1
    while half > 0:
        if (share >= half) & (share < 2 * half):
            _publish(spec, total)
        cute.arch.sync_threads()
        if share < half:
            other = _published(spec, cute.arch.thread_idx()[0] + half * arguments.lanes.divisor)
            total = merged([total, other], spec.centred)
        half >>= 1
    if share == 0:
        _publish(spec, total)
    cute.arch.sync_threads()


@cute.jit
def _merge_group(spec: cutlass.Constexpr, arguments: MergeArguments, lane: Index) -> Any:
    first, total = lane - arguments.group_lanes.divmod(lane)[1], _nothing(spec)
    end = first + arguments.group_lanes.divisor
    for start in cutlass.range(first, end, LANES_AT_ONCE, unroll=1):
        lanes = [start + turn for turn in range(LANES_AT_ONCE)]
        total = merged([total, *[_published(spec, cutlass.min(at, end - 1), at < end) for at in lanes]], spec.centred)
    return total


def _finish(spec: MergeSpec, arguments: MergeArguments, total: Moments, sample: Index, channel: Index) -> None:
    def element(tensor: PerChannel) -> Any:
        return tensor.pointer + (sample * tensor.sample + channel * tensor.channel)

    operands = [
        access.to_floats(access.load(pointer, access.element_bytes(pointer), True), pointer.dtype)[0]
        for pointer in map(element, arguments.operands)
    ]
    for pointer, source, finish in zip(map(element, arguments.results), spec.sources, spec.finishes):
        first = first_planes(spec.centred)[source]
        sums = total.planes[first : first + 1 + spec.centred[source]]
        statistics = [sums[0], *(access.quotient(each, total.count) for each in sums)]
        (value,) = finished(finish, [statistics], [None], [[each] for each in operands], arguments.scalars)
        word = access.from_floats([value, value], pointer.dtype)[0]
        access.store(pointer, access.element_bytes(pointer), [word], True)
