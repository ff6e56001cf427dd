"""The patch view: all the inputs under a tile of outputs, of an image with few channels, as they lie in shared memory.

A tile is made of strips of 16 pixels, as a halo's is. TMA loads its patch line by line, in the image's own order: a
pixel's channels side by side, or each channel in a plane of its own. Either way the tile's im2col matrix is a layout
over the patch. For C channels side by side in 2D:

    ((16, strips), (C, S, R)) : ((stride_w * C, stride_h * pitch), (1, dilation_w * C, dilation_h * pitch))

Per-axis tuples are innermost first, as TMA's are.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from math import gcd, prod
from operator import mul

from .arithmetic import Index, ceil_div, round_up
from .dsl import Layout, cute
from .halo import MAX_BOX_EXTENT, STRIP, Halo
from .linear import VECTOR_BYTES
from .tensor_map import Box

BANK_ROW = 128  # the bytes that shared memory serves at once. TMA's destinations are multiples of it too
_STRIPS_AT_ONCE = 8  # strips that the 128 building threads cover at once
_WARP = 32


@dataclass(frozen=True)
class Patch:
    """A patch's geometry, which is compiled into the kernel."""

    strips: int
    channels: int
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: int  # of the innermost axis, modulo a vector: TMA can start a box only at a multiple of 16 bytes
    element_bytes: int

    @cached_property
    def tiles(self) -> Halo:
        """The halo whose tiles have the same outputs."""
        return Halo(self.strips, self.taps, self.dilations)

    @cached_property
    def extents(self) -> tuple[int, ...]:
        """The inputs under a tile, along each axis."""
        axes = zip(self.tiles.tile, self.strides, self.taps, self.dilations)
        return tuple((outputs - 1) * stride + (taps - 1) * dilation + 1 for outputs, stride, taps, dilation in axes)

    @property
    def pixels(self) -> int:
        return self.strips * STRIP

    @property
    def columns(self) -> int:
        """The columns of the im2col matrix."""
        return self.channels * prod(self.taps)

    @property
    def vector(self) -> int:
        """The elements in 16 bytes."""
        return VECTOR_BYTES // self.element_bytes

    @property
    def own_strips(self) -> int:
        """How many neighbouring strips a thread builds the same pixel of. Their windows share lines."""
        return ceil_div(self.strips, _STRIPS_AT_ONCE)

    @property
    def threads(self) -> int:
        return self.pixels // self.own_strips

    def first_pixel(self, thread: Index) -> tuple[Index, Index]:
        """As (pixel, strip)."""
        return thread & (STRIP - 1), (thread >> 4) * self.own_strips

    @cached_property
    def orders(self) -> tuple["PatchOrder", ...]:
        """The memory orders that TMA can load, planar first. An image of one channel has only one."""
        found = (_padded_order(self, planar) for planar in (True, False)[: self.channels])
        return tuple(order for order in found if max(order.box_extents) <= MAX_BOX_EXTENT)


@dataclass(frozen=True)
class PatchOrder:
    """One way in which a patch lies in shared memory. Sizes are in elements, unless their names say bytes."""

    patch: Patch
    planar: bool  # else a pixel's channels lie side by side
    spare: int = 0  # after each line

    @property
    def planes(self) -> int:
        return self.patch.channels if self.planar else 1

    @property
    def per_pixel(self) -> int:
        return self.patch.channels // self.planes

    @property
    def lead(self) -> int:
        """The distance from the start of a line's box to its first input."""
        return -self.patch.padding * self.per_pixel % self.patch.vector

    @cached_property
    def box_extents(self) -> tuple[int, ...]:
        """Of one TMA load, over (line, H, D, plane). In 1D a line is long, and takes several."""
        patch = self.patch
        line = self.lead + patch.extents[0] * self.per_pixel
        if len(patch.taps) == 1:
            return round_up(ceil_div(line, ceil_div(line, MAX_BOX_EXTENT)), BANK_ROW // patch.element_bytes), 1
        return round_up(line, patch.vector) + self.spare, *patch.extents[1:], self.planes

    @property
    def box(self) -> Box:
        return Box(self.box_extents[0], prod(self.box_extents[1:]), self.patch.element_bytes, swizzled=False)

    @property
    def pitch(self) -> int:
        return round_up(self.lead + self.patch.extents[0] * self.per_pixel, self.box_extents[0])

    @cached_property
    def boxes(self) -> tuple[tuple[int, int], ...]:
        """Each load's plane and its start within a line, in the order in which they lie."""
        return tuple(product(range(0, self.planes, self.box_extents[-1]), range(0, self.pitch, self.box_extents[0])))

    @property
    def nbytes(self) -> int:
        return len(self.boxes) * self.box.nbytes

    @property
    def layout(self) -> Layout:
        """From ((pixel, strip), column of the im2col matrix) to an element, counted from the first input."""
        shape = (STRIP, self.patch.strips), (self.patch.channels, *self.patch.taps)
        return cute.make_layout(shape, stride=self._strides)

    @cached_property
    def load_bytes(self) -> int:
        """The widest load for which every thread's window is aligned alike."""
        return gcd(VECTOR_BYTES, self._strides[0][0] * self.patch.element_bytes)

    @cached_property
    def loads(self) -> list[set[int]]:
        """For each vector of columns, the loads that hold it for one thread, numbered by their place in the patch."""
        patch, ((_, per_strip), per_tap) = self.patch, self._strides
        taps = product(*map(range, (*patch.taps[::-1], patch.channels)))
        columns = [self.lead + sum(map(mul, tap[::-1], per_tap)) for tap in taps]
        each = self.load_bytes // patch.element_bytes
        return [
            {(strip * per_strip + column) // each for strip in range(patch.own_strips) for column in vector}
            for vector in (columns[first : first + patch.vector] for first in range(0, len(columns), patch.vector))
        ]

    @cached_property
    def load_count(self) -> int:
        return len(set().union(*self.loads))

    @cached_property
    def registers(self) -> int:
        """The most registers that hold loads at once. A load lives from a vector before its first use to its last."""
        loads = self.loads
        held = (set().union(*loads[: at + 2]) & set().union(*loads[at:]) for at in range(len(loads)))
        return max(map(len, held)) * ceil_div(self.load_bytes, 4)

    @cached_property
    def wavefronts(self) -> int:
        """The passes through shared memory that one load of a warp takes: more where lanes meet in a bank."""
        word = max(self.load_bytes, 4)
        lanes = BANK_ROW // word
        starts = (sum(map(mul, self.patch.first_pixel(lane), self._strides[0])) for lane in range(lanes))
        banks = Counter(each % lanes for each in {start * self.patch.element_bytes // word for start in starts})
        return max(banks.values()) * _WARP // lanes

    @cached_property
    def _strides(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        patch = self.patch
        steps = [self.per_pixel, *(self.pitch * prod(patch.extents[1:axis]) for axis in range(1, len(patch.taps) + 1))]
        across = patch.strides[0] * steps[0]
        down = patch.strides[1] * self.pitch if len(patch.taps) > 1 else STRIP * across
        return (across, down), (steps[-1] if self.planar else 1, *map(mul, patch.dilations, steps))


@lru_cache(maxsize=1024)
def _padded_order(patch: Patch, planar: bool) -> PatchOrder:
    """The order with the least line padding among those with the fewest bank conflicts between a warp's strips."""
    orders = (PatchOrder(patch, planar, spare) for spare in range(0, BANK_ROW // patch.element_bytes, patch.vector))
    return min(orders, key=lambda order: (order.box_extents[0] > MAX_BOX_EXTENT, order.wavefronts))
