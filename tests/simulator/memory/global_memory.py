"""The host memory that stands for the GPU's: the bytes of a launch's tensors, and no others."""

import ctypes
from bisect import bisect_right

import numpy as np

from ..errors import Misaligned, OutOfBounds
from ..values import UNIT

_WIDEST_ACCESS = max(UNIT)


class Span:
    """Where a tensor lies: runs of `run` bytes, repeated along `axes` of (stride, extent), widest stride first."""

    def __init__(self, start, element_bytes, shape=(), strides=()):
        axes = sorted((stride * element_bytes, size) for size, stride in zip(shape, strides) if size > 1 and stride)
        self.start, self.run, self.axes = start, element_bytes, []
        reach = element_bytes
        for stride, size in axes:
            overlaps, reach = stride < reach, reach + stride * (size - 1)
            if overlaps or (stride == self.run and not self.axes):  # a view that overlaps itself counts as dense
                self.run, self.axes = reach, []
            else:
                self.axes.insert(0, (stride, size))
        self.stop = start + reach

    def holds(self, addresses, size):
        offsets = addresses - self.start
        inside = offsets >= 0
        for stride, extent in self.axes:
            index, offsets = np.divmod(offsets, stride)
            inside &= index < extent
        return inside & (offsets + size <= self.run)


class Region:
    """Overlapping spans, seen as one array. It starts at `base`, so that every aligned access is one element."""

    def __init__(self, spans):
        self.start, self.stop = spans[0].start, max(span.stop for span in spans)
        self.spans_with_gaps = spans if any(span.axes for span in spans) else None
        self.base = self.start - self.start % _WIDEST_ACCESS
        length = -(-(self.stop - self.base) // _WIDEST_ACCESS) * _WIDEST_ACCESS
        self.bytes = np.frombuffer((ctypes.c_char * length).from_address(self.base), np.uint8)

    def check_write(self, addresses, size):
        if self.spans_with_gaps:
            inside = np.logical_or.reduce([span.holds(addresses, size) for span in self.spans_with_gaps])
            if not inside.all():
                offset = addresses[~inside][0] - self.start
                raise OutOfBounds(f"a write of {size} bytes at byte {offset} of a strided tensor reaches into a gap")


class GlobalMemory:
    def __init__(self, spans):
        groups, stop = [], 0
        for span in sorted(spans, key=lambda span: span.start):
            if span.start >= stop:
                groups.append([])
            groups[-1].append(span)
            stop = max(stop, span.stop)
        self._regions = [Region(group) for group in groups]
        self._starts = [region.start for region in self._regions]

    def region(self, start, stop):
        """The region that holds all of bytes `start` to `stop`."""
        if not self._regions:
            raise OutOfBounds("a global access by a launch that was given no tensors")
        region = self._regions[bisect_right(self._starts, start) - 1]
        if region.start <= start and stop <= region.stop:
            return region
        near = min(self._regions, key=lambda region: max(region.start - start, start - region.stop + 1))
        raise OutOfBounds(
            f"global access to bytes {start - near.start} to {stop - near.start} of the nearest tensor, "
            f"which has {near.stop - near.start} at {near.start:#x}"
        )

    def load(self, addresses, size):
        parts = self._resolve(addresses, size)
        data = np.empty(len(addresses), UNIT[size]) if len(parts) > 1 else None
        for region, which, units in parts:
            found = region.bytes.view(UNIT[size]).take(units)
            if data is None:
                return found
            data[which] = found
        return data

    def store(self, addresses, data):
        for region, which, units in self._resolve(addresses, data.itemsize):
            region.check_write(addresses.view(np.int64)[which], data.itemsize)
            region.bytes.view(data.dtype)[units] = data[which]

    def _resolve(self, addresses, size):
        """For each region touched: the region, which of the accesses go there, and their element numbers."""
        addresses = addresses.view(np.int64)
        if np.bitwise_or.reduce(addresses) & size - 1:
            raise Misaligned(f"global address {addresses[addresses % size != 0][0]:#x} is not a multiple of {size}")
        low, high = addresses.item(addresses.argmin()), addresses.item(addresses.argmax())
        region, shift = self.region(low, low + size), size.bit_length() - 1
        if high + size <= region.stop:
            return [(region, slice(None), addresses - region.base >> shift)]
        parts, owners = [], np.searchsorted(self._starts, addresses, side="right")
        for owner in np.unique(owners):
            which = owners == owner
            last = int(addresses[which].max())
            region = self.region(last, last + size)
            parts.append((region, which, addresses[which] - region.base >> shift))
        return parts
