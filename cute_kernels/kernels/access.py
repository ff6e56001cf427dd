"""Memory without TMA: predicated accesses to runs of elements, held as packed 32-bit words."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from ..layouts.arithmetic import Index, Wide
from ..layouts.linear import VECTOR_BYTES, JointView
from ..specs.mainloops import WARPGROUP
from ..specs.simt import Rows
from .assembly import inline
from .types import example_pointer, keep_parameters

Words = list  # of Int32
BITS_DTYPE = {2: "bfloat16", 4: "float32"}  # kernels that only move bits use these for any type of that size


def example_rows(dtype: str) -> Rows:
    return Rows(example_pointer(dtype, 2 if dtype != "float32" else 4), Wide(1), 0)


def example_view(rank: int, tensors: int) -> JointView:
    return JointView.of((1,), [(1,)] * tensors, rank)


def start(arguments: Any) -> None:
    """Waits for the previous kernel and releases the next. Call it before the first access to global memory."""
    keep_parameters(arguments)
    cute.arch.griddepcontrol_wait()
    # Release only after the wait, or a whole chain of kernels could pile up on the SMs behind one that still runs.
    cute.arch.griddepcontrol_launch_dependents()


def thread_index(threads: int) -> Index:
    return cute.arch.block_idx()[0] * threads + cute.arch.thread_idx()[0]


def thread_in_warpgroup() -> Int32:
    return Int32(Uint32(cute.arch.thread_idx()[0]) % WARPGROUP)


def element_bytes(pointer: Any) -> int:
    return pointer.dtype.width // 8


def advanced(pointer: Any, count: Index, pitch: Index) -> Any:
    """The pointer plus `count * pitch` bytes, in one instruction. Both factors are unsigned 32-bit values."""
    inputs = [Int32(count), Int32(pitch), Int64(pointer.toint())]
    (address,) = inline("mad.wide.u32 $0, $1, $2, $3;", "=l,r,r,l", inputs, [Int64])
    return cute.make_ptr(pointer.dtype, address, pointer.memspace, assumed_align=element_bytes(pointer))


def _access(registers: Sequence[int], nbytes: int) -> tuple[str, str]:
    names = ", ".join(f"${register}" for register in registers)
    return (f"v{nbytes // 4}.b32", f"{{{names}}}") if nbytes > 4 else (f"u{8 * nbytes}", names)


def _address(pointer: Any) -> tuple[str, str, Any]:
    """A pointer's PTX state space, its inline-assembly constraint, and its integer value."""
    if pointer.memspace == cutlass.AddressSpace.smem:
        return "shared", "r", Int32(pointer.toint())
    return "global", "l", Int64(pointer.toint())


def load(pointer: Any, nbytes: int, wanted: Any) -> Words:
    """2, 4 or 16 bytes of global or shared memory; zeros, and no access, unless `wanted`."""
    count, (space, constraint, address) = max(nbytes // 4, 1), _address(pointer)
    kind, registers = _access(range(count), nbytes)
    clear = " ".join(f"mov.b32 ${word}, 0;" for word in range(count))
    text = f"{clear} @${count + 1} ld.{space}.{kind} {registers}, [${count}];"
    return inline(text, "=r," * count + f"{constraint},b", [address, Boolean(wanted)], [Int32] * count, True)


def load_shared(address: Int32, offset: int, nbytes: int) -> Words:
    """2 to 16 bytes of shared memory, at a constant distance from an address."""
    count = max(nbytes // 4, 1)
    kind, registers = _access(range(count), nbytes)
    text = f"ld.shared.{kind} {registers}, [${count}+{offset}];"
    return inline(text, "=r," * count + "r", [address], [Int32] * count, True)


def store(pointer: Any, nbytes: int, words: Words, wanted: Any) -> None:
    kind, registers = _access(range(2, 2 + len(words)), nbytes)
    space, constraint, address = _address(pointer)
    inputs = [address, Boolean(wanted), *words]
    inline(f"@$1 st.{space}.{kind} [$0], {registers};", f"{constraint},b" + ",r" * len(words), inputs, [], True)


def start_copy(address: Int32, source: Any, present: Any, wanted: Any) -> None:
    """If `wanted`, starts to copy 16 bytes to shared memory: the source's if `present`, and else zeros."""
    inputs = [address, Int64(source.toint()), Int32(present) * VECTOR_BYTES, Boolean(wanted)]
    inline(f"@$3 cp.async.ca.shared.global [$0], [$1], {VECTOR_BYTES}, $2;", "r,l,r,b", inputs, [], True)


def wait_for_copies() -> None:
    inline("cp.async.wait_all;", "", [], [], True)


def pack(elements: Words, size: int) -> Words:
    """Packs elements of `size` bytes, given one to a word, into full words."""
    if size == 4:
        return elements
    pairs = zip(elements[::2], elements[1::2])
    return [inline("prmt.b32 $0, $1, $2, 0x5410;", "=r,r,r", pair, [Int32])[0] for pair in pairs]


def words_of(fragment: cute.Tensor) -> Words:
    """The registers that hold a fragment."""
    words = cute.recast_tensor(fragment, Int32)
    return [words[index] for index in range(cute.size(words))]


def fragment_of(words: Words, element: Any) -> cute.Tensor:
    """The reverse of `words_of`."""
    registers = cute.make_rmem_tensor(len(words), Int32)
    for index, word in enumerate(words):
        registers[index] = word
    return cute.recast_tensor(registers, element)


def load_vectors(pointer: Any, length: int, wanted: Any) -> Words:
    vector = VECTOR_BYTES // element_bytes(pointer)
    return [word for first in range(0, length, vector) for word in load(pointer + first, VECTOR_BYTES, wanted)]


def store_vectors(pointer: Any, words: Words, wanted: Any) -> None:
    for first in range(0, len(words), 4):
        store(pointer + first * 4 // element_bytes(pointer), VECTOR_BYTES, words[first : first + 4], wanted)


def _gather(pointer: Any, step: Index, length: int, present: Index) -> Words:
    size = element_bytes(pointer)
    return pack([load(pointer + step * index, size, index < present)[0] for index in range(length)], size)


def _scatter(pointer: Any, step: Index, words: Words, present: Index) -> None:
    size = element_bytes(pointer)
    elements = words if size == 4 else [half for word in words for half in (word, word >> 16)]
    for index, element in enumerate(elements):
        store(pointer + step * index, size, [element], index < present)


@cute.jit
def load_runs(rows: Rows, places: list, length: cutlass.Constexpr, present: list) -> list[Words]:
    """Runs of `length` elements, all in flight together. In each, the elements from `present` on are zeros."""
    pointers = [rows.pointer + offset for offset in places]
    ragged = reduce(or_, [(count > 0) & (count < length) for count in present], rows.aligned == 0)
    runs = [load_vectors(pointer, length, ~ragged & (count > 0)) for pointer, count in zip(pointers, present)]
    if ragged:
        runs = [_gather(pointer, rows.step, length, count) for pointer, count in zip(pointers, present)]
    return runs


def load_run(rows: Rows, offset: Index, length: int, present: Index) -> Words:
    return load_runs(rows, [offset], length, [present])[0]


@cute.jit
def store_run(rows: Rows, offset: Index, words: Words, present: Index) -> None:
    """Stores the first `present` elements."""
    if (rows.aligned != 0) & (present >= len(words) * 4 // element_bytes(rows.pointer)):
        store_vectors(rows.pointer + offset, words, True)
    elif present > 0:
        _scatter(rows.pointer + offset, rows.step, words, present)


_WIDEN = {
    cutlass.Float32: "mov.b32 $0, $1;",
    cutlass.BFloat16: "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;",
    cutlass.Float16: "{ .reg .b16 lo, hi; mov.b32 {lo, hi}, $2; cvt.f32.f16 $0, lo; cvt.f32.f16 $1, hi; }",
}


def to_floats(words: Words, dtype: Any) -> list:
    count = 32 // dtype.width
    return [each for word in words for each in inline(_WIDEN[dtype], "=f," * count + "r", [word], [Float32] * count)]


def from_floats(values: Sequence[Any], dtype: Any) -> Words:
    """Rounds to nearest."""
    if dtype is Float32:
        return [value.bitcast(Int32) for value in values]
    text = f"cvt.rn.{'bf16x2' if dtype is cutlass.BFloat16 else 'f16x2'}.f32 $0, $2, $1;"
    return [inline(text, "=r,f,f", pair, [Int32])[0] for pair in zip(values[::2], values[1::2])]


def quotient(dividend: Any, divisor: Any) -> Any:
    """Divides to within two units in the last place. The correctly rounded division would call a subroutine."""
    return inline("div.full.f32 $0, $1, $2;", "=f,f,f", [dividend, divisor], [Float32])[0]


def zeros(length: int) -> list:
    return [Float32(0.0) for _ in range(length)]


def add_runs(total: list, runs: Sequence[Words], dtype: Any) -> list:
    for words in runs:
        total = [left + right for left, right in zip(total, to_floats(words, dtype))]
    return total
