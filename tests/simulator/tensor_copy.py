"""What TMA moves: the boxes of a tiled map and the walk of an im2col map."""

import struct
from functools import lru_cache
from math import prod

import numpy as np

from cute_kernels.layouts.tensor_map import Im2colMap

from .errors import IllegalOperation, InvalidLaunch, Misaligned
from .memory.shared_memory import CHUNK, swizzled
from .values import UNIT, round_to_tf32

# An encoded map is a token of our own, which names a description by number. It is nothing like the driver's bits.
_TOKEN = struct.Struct("<16sQQ96x")
_MARK = b"simulated TMA   "
_numbers, _descriptions = {}, []
_OFFSET_LIMIT = {3: 65535, 4: 255, 5: 31}  # by rank


def token(description, address):
    if address % CHUNK:
        raise Misaligned(f"a tensor map's address must be a multiple of {CHUNK}, not {address:#x}")
    if description.interleave:
        raise InvalidLaunch("interleaved tensor maps are not simulated")
    if description not in _numbers:
        _numbers[description] = len(_descriptions)
        _descriptions.append(description)
    return _TOKEN.pack(_MARK, _numbers[description], address)


def read_token(data):
    if len(data) != _TOKEN.size or not data.startswith(_MARK):
        raise InvalidLaunch("no tensor map was encoded here")
    _, number, address = _TOKEN.unpack(data)
    return _descriptions[number], address


def bind(data, memory):
    description, address = read_token(data)
    return (Im2colCopy if isinstance(description, Im2colMap) else TiledCopy)(description, address, memory)


@lru_cache(256)
def _swizzle_order(chunks, span, atom):
    """A swizzle is its own inverse, so this serves loads and stores."""
    return swizzled(np.arange(chunks) * CHUNK, span, atom) // CHUNK


class TensorCopy:
    """A tensor map over a launch's memory. Tiles come and go as arrays of chunks in shared memory's order."""

    def __init__(self, description, address, memory, shape):
        self.map, self.address, self.memory, self.shape = description, address, memory, shape
        self.element = UNIT[description.element_bytes]
        self.strides = (self.element.itemsize, *description.strides)
        self.bytes = prod(shape) * self.element.itemsize
        self._order = _swizzle_order(self.bytes // CHUNK, description.swizzle, description.swizzle_atom)

    def check(self, shared_address, coordinates):
        if len(coordinates) != self.map.rank:
            raise IllegalOperation(f"{len(coordinates)} coordinates for a map of rank {self.map.rank}")
        if shared_address % (alignment := 128 * max(1, self.map.swizzle // self.map.swizzle_atom)):
            raise Misaligned(f"the tile's shared address {shared_address:#x} is not a multiple of {alignment}")
        if coordinates[0] * self.element.itemsize % CHUNK:
            raise Misaligned(f"a box that starts at coordinate {coordinates[0]} is not on a 16-byte boundary")

    def _blank(self):
        return np.full(self.shape, np.iinfo(self.element).max if self.map.nan_fill else 0, self.element)

    def _to_shared(self, tile):
        if self.map.encoded_type == "tfloat32":
            tile = round_to_tf32(tile)
        return tile.reshape(-1).view(UNIT[CHUNK]).take(self._order)

    def _from_shared(self, chunks):
        return chunks.take(self._order).view(self.element).reshape(self.shape)

    def _stored_extent(self):
        """Stores clip dimension 0 only at a multiple of 16 bytes."""
        per_chunk = CHUNK // self.element.itemsize
        return -(-self.map.extents[0] // per_chunk) * per_chunk


class TiledCopy(TensorCopy):
    im2col = False

    def __init__(self, description, address, memory):
        self._counts = [-(-box // step) for box, step in zip(description.box, description.element_strides)]
        super().__init__(description, address, memory, tuple(reversed(self._counts)))
        self._steps = tuple(stride * step for stride, step in zip(self.strides, description.element_strides))[::-1]

    def load(self, coordinates, offsets):
        window = self._window(coordinates, self.map.extents)
        if window and window[1].shape == self.shape:
            return self._to_shared(np.ascontiguousarray(window[1]))
        tile = self._blank()
        if window:
            tile[window[0]] = window[1]
        return self._to_shared(tile)

    def check_store(self, coordinates):
        if min(coordinates) < 0:
            raise IllegalOperation(f"a TMA store may not start at the negative coordinates {coordinates}")

    def store(self, coordinates, chunks):
        if window := self._window(coordinates, (self._stored_extent(), *self.map.extents[1:])):
            inside, view, region, start = window
            if region.spans_with_gaps:
                rows = sum(np.ix_(*(np.arange(n) * step for n, step in zip(view.shape[:-1], self._steps))), start)
                region.check_write(np.ravel(rows), view.shape[-1] * view.itemsize)
            view[...] = self._from_shared(chunks)[inside]

    def _window(self, coordinates, extents):
        """The part of the box that is inside the tensor: its slices, a view of it, its region and its address."""
        inside, shape, start, reach = [], [], self.address, self.element.itemsize
        axes = zip(coordinates, extents, self._counts, self.map.element_strides, self.strides)
        for origin, extent, count, step, stride in axes:
            first, stop = max(0, -(origin // step)), min(count, -((origin - extent) // step))
            if first >= stop:
                return None
            inside.append(slice(first, stop))
            shape.append(stop - first)
            start += (origin + first * step) * stride
            reach += (stop - first - 1) * step * stride
        region = self.memory.region(start, start + reach)
        view = np.ndarray(shape[::-1], self.element, region.bytes, start - region.base, self._steps)
        return tuple(inside[::-1]), view, region, start


class Im2colCopy(TensorCopy):
    im2col = True

    def __init__(self, description, address, memory):
        super().__init__(description, address, memory, (description.pixels, description.channels))
        self._last_base = [x - 1 + upper for x, upper in zip(description.extents[1:], description.upper)]
        self._walk = lru_cache(16)(self._walk)
        self._pixels = lru_cache(256)(self._pixels)

    def check(self, shared_address, coordinates):
        super().check(shared_address, coordinates)
        for base, lower, last in zip(coordinates[1:], self.map.lower, self._last_base):
            if not lower <= base <= last:
                raise IllegalOperation(f"the im2col walk starts at {base}, outside its bounding box {lower} to {last}")

    def load(self, coordinates, offsets):
        if max(offsets) >= _OFFSET_LIMIT[self.map.rank]:
            raise IllegalOperation(f"the filter offsets {offsets} do not fit a map of rank {self.map.rank}")
        tile = self._blank()
        if window := self._window(coordinates, offsets, self.map.extents[0]):
            rows, channels, view, starts, _, _ = window
            tile[rows, channels] = view[starts]
        return self._to_shared(tile)

    def check_store(self, coordinates):
        if min(*coordinates, *self.map.lower) < 0 or max(self.map.upper) > 0:
            raise IllegalOperation("an im2col store must start inside the tensor, and its bounding box lie inside it")

    def store(self, coordinates, chunks):
        if window := self._window(coordinates, (0,) * (self.map.rank - 2), self._stored_extent()):
            rows, channels, view, starts, region, start = window
            region.check_write(start + starts * CHUNK, view.shape[1] * view.itemsize)
            view[starts] = self._from_shared(chunks)[rows, channels]

    def _window(self, coordinates, offsets, channel_extent):
        """The rows and channels inside the tensor, a view with a row at every chunk, and each pixel's row in that."""
        channel = coordinates[0]
        first, stop = max(0, -channel), min(self.map.channels, channel_extent - channel)
        rows, starts, lowest, count = self._pixels(coordinates[1:], offsets)
        if first >= stop or not count:
            return None
        size = self.element.itemsize
        start = self.address + lowest + (channel + first) * size
        region = self.memory.region(start, start + (count - 1) * CHUNK + (stop - first) * size)
        view = np.ndarray((count, stop - first), self.element, region.bytes, start - region.base, (CHUNK, size))
        return rows, slice(first, stop), view, starts, region, start

    def _pixels(self, start, offsets):
        """The rows whose pixel exists, their distances in chunks from the lowest, its offset, and the range."""
        positions = self._walk(start) + np.array([*offsets, 0])[:, None]
        exists = (positions.view(np.uint64) < np.array(self.map.extents[1:], np.uint64)[:, None]).all(axis=0)
        rows = np.flatnonzero(exists)
        if not len(rows):
            return rows, rows, 0, 0
        places = (np.array(self.map.strides) @ positions).take(rows)
        lowest = int(places.min())
        starts = (places - lowest) // CHUNK
        return rows, starts, lowest, int(starts.max()) + 1

    def _walk(self, start):
        """The filter base of each row: an array of (w, h, d, n) by pixel."""
        steps, positions = np.arange(self.map.pixels), []
        for base, lower, last, stride in zip(start, self.map.lower, self._last_base, self.map.element_strides[1:]):
            past_first_wrap = steps - ((last - base) // stride + 1)
            wraps, index = np.divmod(past_first_wrap, (last - lower) // stride + 1)
            positions.append(np.where(past_first_wrap < 0, base + steps * stride, lower + index * stride))
            steps = np.where(past_first_wrap < 0, 0, wraps + 1)
        return np.array([*positions, start[-1] + steps * self.map.element_strides[-1]])
