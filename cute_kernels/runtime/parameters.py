"""A launch's parameters as the bytes that the driver copies to the GPU."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate

from ..layouts.arithmetic import Unsigned
from ..planning.plans import Argument, MapArgument
from ..planning.region import Pointer
from .driver import TENSOR_MAP_BYTES, Driver

_WORD = 8


class ParameterBlock:
    """Tensor maps, then one word for each other parameter, then the table of their addresses. Not thread-safe."""

    def __init__(self, symbol: str, arguments: Sequence[Argument], sizes: Sequence[int]) -> None:
        if len(arguments) != len(sizes):
            raise ValueError(f"{symbol} takes {len(sizes)} parameters, but its launch has {len(arguments)}")
        for position, (argument, size) in enumerate(zip(arguments, sizes)):
            if not _fits(argument, size):
                raise ValueError(f"parameter {position} of {symbol} has {size} bytes, and cannot hold {argument}")

        # With the maps first, aligning the block aligns every one of them.
        order = sorted(range(len(sizes)), key=lambda position: -sizes[position])
        *starts, table = accumulate((max(sizes[position], _WORD) for position in order), initial=0)
        offsets = [start for _, start in sorted(zip(order, starts))]
        memory = (ctypes.c_char * (table + _WORD * len(sizes) + TENSOR_MAP_BYTES))()
        skipped = -ctypes.addressof(memory) % TENSOR_MAP_BYTES
        base = ctypes.addressof(memory) + skipped
        self._words = memoryview(memory).cast("B")[skipped:][: table + _WORD * len(sizes)].cast("Q")
        self.table = base + table

        self._pointers: list[tuple[int, int, int]] = []
        self._maps: list[_MapSlot] = []
        self._scalars: list[tuple[ctypes.c_float, int]] = []
        for position, (argument, offset) in enumerate(zip(arguments, offsets)):
            self._words[table // _WORD + position] = base + offset
            if isinstance(argument, int):
                self._words[offset // _WORD] = argument % 2**64  # little-endian, so an int32 is the low half
            elif isinstance(argument, MapArgument):
                self._maps.append(_MapSlot(base + offset, argument))
            elif isinstance(argument, Pointer):
                self._pointers.append((offset // _WORD, *argument))
            else:
                self._scalars.append((ctypes.c_float.from_address(base + offset), argument.position))

    def point_at(self, addresses: Sequence[int], driver: Driver, scalars: Sequence[float] = ()) -> None:
        """Aims every pointer and tensor map at the buffers with these addresses, and sets the call's numbers."""
        for number, position in self._scalars:
            number.value = scalars[position]
        words = self._words
        for word, buffer, offset in self._pointers:
            words[word] = addresses[buffer] + offset
        for slot in self._maps:
            address = addresses[slot.buffer] + slot.offset
            if address != slot.address:
                write = driver.encode if slot.address is None else driver.repoint
                slot.address = None  # a failed write leaves the map to be encoded afresh
                write(slot.memory, slot.description, address)
                slot.address = address


class _MapSlot:
    __slots__ = ("address", "buffer", "description", "memory", "offset")

    def __init__(self, memory: int, argument: MapArgument) -> None:
        self.memory = memory
        self.description = argument.description
        self.buffer, self.offset = argument.base
        self.address: int | None = None


def _fits(argument: Argument, size: int) -> bool:
    if isinstance(argument, Unsigned):
        return size == 4 and 0 <= argument < 2**32
    if isinstance(argument, int):
        return -(2**31) <= argument < 2**31 if size == 4 else size == _WORD and -(2**63) <= argument < 2**63
    if isinstance(argument, MapArgument):
        return size == TENSOR_MAP_BYTES
    return size == (_WORD if isinstance(argument, Pointer) else 4)
