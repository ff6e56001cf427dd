"""Straight-line float32 PTX, written with Python's operators.

Tracing costs the DSL about as much for a whole block of assembly as for one addition, and an epilogue is traced once
for every accumulator that a thread holds.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Int32
from cutlass._mlir.dialects import llvm


def inline(text: str, constraints: str, inputs: Sequence[Any], results: Sequence[Any], volatile: bool = False) -> list:
    """Emits PTX in which `$0`, `$1`, ... are the results, of the given DSL types, and then the inputs."""
    types = [result.mlir_type for result in results]
    returned = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    values = [value.ir_value() for value in inputs]
    output = llvm.inline_asm(returned, values, text, constraints, has_side_effects=volatile)
    if len(types) == 1:
        return [results[0](output)]
    return [result(llvm.extractvalue(result.mlir_type, output, [index])) for index, result in enumerate(results)]


def has_bit(mask: Any, bit: int, volatile: bool = True) -> Boolean:
    """Tests a bit, in the one form that lets ptxas combine several tests into a single R2P instruction.

    A volatile test is not moved out of its loop, where its result would occupy one of the few predicate registers.
    """
    text = f"{{ .reg .b32 bit; and.b32 bit, $1, {1 << bit}; setp.ne.u32 $0, bit, 0; }}"
    return inline(text, "=b,r", [Int32(mask)], [Boolean], volatile)[0]


@dataclass(frozen=True)
class Register:
    """A register of a block, and its value if that is known. `test` gives a predicate."""

    block: "Block"
    name: str
    constant: float | None = None

    def apply(self, opcode: str, *others: "Register | float | str") -> "Register":
        return self.block.emit(opcode, self, *others)

    def fma(self, factor: "Register | float", addend: "Register | float") -> "Register":
        return self.apply("fma.rn.f32", factor, addend)

    def test(self, relation: str, other: "Register | float") -> "Register":
        return self.apply(f"setp.{relation}.f32", other)

    def select(self, if_true: "Register | float", if_false: "Register | float") -> "Register":
        return self.block.emit("selp.f32", if_true, if_false, self)

    def __add__(self, other: "Register | float") -> "Register":
        return self.apply("add.f32", other)

    def __sub__(self, other: "Register | float") -> "Register":
        return self.apply("sub.f32", other)

    def __rsub__(self, other: float) -> "Register":
        return self.block.emit("sub.f32", other, self)

    def __mul__(self, other: "Register | float") -> "Register":
        return self.apply("mul.f32", other)

    def __neg__(self) -> "Register":
        return self.apply("neg.f32")

    def __abs__(self) -> "Register":
        return self.apply("abs.f32")

    def __and__(self, other: "Register") -> "Register":
        return self.apply("and.pred", other)

    def __or__(self, other: "Register") -> "Register":
        return self.apply("or.pred", other)


class Block:
    """Collects instructions. A repeated instruction is not emitted again, and reuses the earlier result."""

    def __init__(self) -> None:
        self._registers: dict[tuple[str, str], str] = {}

    def emit(self, opcode: str, *sources: Register | float | str) -> Register:
        kind = "p" if opcode.startswith("setp") or opcode.endswith("pred") else "v"
        key = (opcode, ", ".join(map(_operand, sources)))
        return Register(self, self._registers.setdefault(key, f"{kind}{len(self._registers)}"))

    def constant(self, value: float) -> Register:
        return Register(self, self.emit("mov.f32", value).name, value)

    def text(self, results: Sequence[Register]) -> str:
        count = len(self._registers)
        lines = [f".reg .b32 v<{count}>;", f".reg .pred p<{count}>;"]
        lines += [f"{opcode} {register}, {sources};" for (opcode, sources), register in self._registers.items()]
        lines += [f"mov.f32 ${index}, {result.name};" for index, result in enumerate(results)]
        return "{\n\t" + "\n\t".join(lines) + "\n\t}"


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """Coefficients start at the constant term."""
    total = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = total.fma(x, coefficient)
    return total


def _operand(source: Register | float | str) -> str:
    if isinstance(source, Register):
        return source.name
    return source if isinstance(source, str) else "0f" + struct.pack(">f", source).hex().upper()
