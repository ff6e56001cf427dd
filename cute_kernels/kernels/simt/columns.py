"""What the sliding kernels share: where a thread's column lies, and loading and storing its rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from ...layouts.arithmetic import Index, Wide, choose
from ...layouts.fast_divmod import FastDivmod
from ...layouts.linear import JointView
from ...layouts.strips import Ruler
from ...specs.sliding import PAIR, Plane, Track, Tracks, Window
from .. import access
from ..assembly import inline
from ..types import example_pointer
from .lines import EXAMPLE_RULER

_EXAMPLE_TRACK = Track(EXAMPLE_RULER, EXAMPLE_RULER, FastDivmod.of(1))
EXAMPLE_TRACKS = Tracks(_EXAMPLE_TRACK, _EXAMPLE_TRACK, 0)


def example_plane(dtype: str) -> Plane:
    return Plane(example_pointer(dtype, 4), Wide(0), Wide(0), 0)


class Span(NamedTuple):
    """Evenly spaced positions on one axis, numbered from the one at `first`. Those from `low` up to `high` exist."""

    first: Index
    step: Index
    low: Index
    high: Index

    @classmethod
    def of(cls, ruler: Ruler, dilation: FastDivmod, place: Sequence[Index], count: Index) -> "Span":
        first = ruler.start(*place)

        def count_before(position: Index) -> Index:
            steps, _ = dilation.divmod(cutlass.max(position - first, 0) + ruler.step - 1)
            return cutlass.min(Int32(steps), count)

        return cls(first, ruler.step, count_before(0), count_before(ruler.extent))

    def has(self, number: Index) -> Any:
        return (number >= self.low) & (number < self.high)

    @property
    def mask(self) -> Index:
        return bits(self.low, self.high)


def bits(low: Index, high: Index) -> Index:
    """A mask of the bits from `low` up to `high`."""
    return (Int32(1) << high) - (Int32(1) << low)


class Area(NamedTuple):
    """A column's outputs, or the pixels under them."""

    down: Span
    across: Span


def locate(window: Window, tracks: Tracks, view: JointView, index: Index) -> tuple[Area, Area, list[Index]]:
    """A column's pixels and outputs, and the offset of its image and channels in each tensor."""
    channels, *place, image = view.coordinate(index)
    down, across, height = tracks
    strip = Span.of(across.outputs, across.dilation, place[:2], window.strip)._replace(low=0)
    rows = Span.of(down.outputs, down.dilation, place[2:], height)._replace(low=0)
    pixel_rows = Span.of(down.pixels, down.dilation, place[2:], rows.high + window.rows - 1)
    pixels = Area(pixel_rows, Span.of(across.pixels, across.dilation, place[:2], window.pixels))
    return pixels, Area(rows, strip), view.offsets((channels, 0, 0, 0, 0, image))


class Column(NamedTuple):
    """One tensor's part of a column, as rows of `width` pairs of channels."""

    pointer: Any
    row_pitch: Index
    gap: Index
    width: int
    mask: Index  # a bit for each pixel of a row that exists

    @classmethod
    def over(cls, plane: Plane, offset: Index, area: Area, width: int) -> "Column":
        pointer = plane.pointer + (offset + area.down.first * plane.row_pitch + area.across.first * plane.pitch)
        return cls(pointer, area.down.step * plane.row_pitch, plane.gap, width, area.across.mask)

    @classmethod
    def whole(cls, plane: Plane, offset: Index, width: int) -> "Column":
        """A column that starts at the plane's corner and has no bounds checks."""
        return cls(plane.pointer + offset, plane.row_pitch, plane.gap, width, Int32(-1))

    def load(self, row: Index, wanted: Any = True, otherwise: access.Words | None = None) -> access.Words:
        """Loads a row. Pixels that are not loaded keep the words of `otherwise`, or are zeros."""
        count = self.width * self._words
        kept = otherwise or [Int32(0)] * count
        constraints = ",".join(["=r"] * count + ["l,r,r"] + [str(word) for word in range(count)])
        text = self._for_each_pixel("ld.global.{kind} {words}, [address]", 0, count)
        return inline(text, constraints, [*self._row(row, wanted), *kept], [Int32] * count, True)

    def store(self, row: Index, values: Sequence[Any]) -> None:
        words = access.from_floats(values, self.pointer.dtype)
        text = self._for_each_pixel("st.global.{kind} [address], {words}", 3, 0)
        inline(text, "l,r,r" + ",r" * len(words), [*self._row(row, True), *words], [], True)

    def floats(self, words: access.Words) -> list:
        return access.to_floats(words, self.pointer.dtype)

    @property
    def _words(self) -> int:
        """The number of 32-bit words in one pixel's pair of channels."""
        return PAIR * access.element_bytes(self.pointer) // 4

    def _row(self, row: Index, wanted: Any) -> list:
        mask = self.mask if wanted is True else choose(wanted, self.mask, 0)
        return [Int64((self.pointer + row * self.row_pitch).toint()), Int32(self.gap), Int32(mask)]

    def _for_each_pixel(self, instruction: str, first_word: int, first_of_row: int) -> str:
        """PTX that accesses each pixel of a row. As one block, it keeps addresses and predicates short-lived."""
        start, gap, mask = (f"${first_of_row + at}" for at in range(3))
        lines = [".reg .pred exists; .reg .b32 bit, low, high; .reg .b64 address;"]
        for pixel in range(self.width):
            word = first_word + pixel * self._words
            kind, words = ("b32", f"${word}") if self._words == 1 else ("v2.b32", f"{{${word}, ${word + 1}}}")
            lines.append(f"and.b32 bit, {mask}, {1 << pixel}; setp.ne.u32 exists, bit, 0; mov.b64 address, {start};")
            if pixel:  # ptxas makes one IMAD.WIDE of these, but three instructions of the equivalent `mad.wide`
                lines.append(f"mov.b64 {{low, high}}, address; mad.lo.cc.s32 low, {gap}, {pixel}, low;")
                lines.append(f"madc.hi.s32 high, {gap}, {pixel}, high; mov.b64 address, {{low, high}};")
            lines.append(f"@exists {instruction.format(kind=kind, words=words)};")
        return "{\n\t" + "\n\t".join(lines) + "\n\t}"


def pairs(values: list, first: int, count: int = 1) -> list:
    """From a row's values, those of `count` pixels."""
    return values[PAIR * first : PAIR * (first + count)]


@cute.jit
def computed_if(condition: Any, compute: cutlass.Constexpr, otherwise: list) -> Any:
    """`compute()` if the condition holds, else `otherwise`. It branches: a predicated-off instruction still issues."""
    values = otherwise
    if condition:
        values = compute()
    return values
