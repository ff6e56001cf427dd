"""nvdisasm's listing of one kernel, as instructions, labels and attributes."""

import importlib.metadata
import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(
    r"^(\.L_x_\d+|\$\S+):|^\s+/\*[0-9a-f]+\*/\s+(@!?\w+)?\s*([A-Z][\w.]*)\s*(.*?)\s*;"
    r"(?:\s+/\* 0x\w+ \*/\s+/\* 0x(\w+) \*/)?",  # the two halves of the encoding
    re.MULTILINE,
)
_PARAMETER = re.compile(
    r"EIATTR_KPARAM_INFO\b.*?\.word\s+0x\w+\s+\S+\s+\.short\s+(0x\w+)\s+\S+\s+\.short\s+(0x\w+)", re.DOTALL
)
_FIRST_PARAMETER = re.compile(r"EIATTR_PARAM_CBANK.*?index@\S+\s+\S+\s+\.short\s+(0x\w+)", re.DOTALL)


class Instruction(NamedTuple):
    opcode: str  # with its modifiers, such as UTMALDG.4D.IM2COL
    operands: str
    guard: str = ""  # such as @!P0
    control: int = 0  # the encoding's top 23 bits, in which ptxas says how long the warp must wait

    def matches(self, pattern: str) -> bool:
        return re.fullmatch(rf"(?:{pattern})(\..*)?", self.opcode) is not None


@dataclass(frozen=True)
class Listing:
    text: str

    @classmethod
    def of(cls, cubin: bytes) -> "Listing":
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.cubin")
            path.write_bytes(cubin)
            command = [nvdisasm(), "--print-instruction-encoding", str(path)]
            return cls(subprocess.run(command, capture_output=True, text=True, check=True).stdout)

    @property
    def registers(self) -> int:
        """Per thread, at launch."""
        return self._attribute("REGCOUNT")

    @property
    def local_bytes(self) -> int:
        return max(self._attribute("FRAME_SIZE"), self._attribute("MIN_STACK_SIZE"))

    @property
    def instructions(self) -> list[Instruction]:
        return self._code[0]

    @property
    def labels(self) -> dict[str, int]:
        """Maps each label to the position of the instruction after it."""
        return self._code[1]

    @cached_property
    def parameter_addresses(self) -> list[int]:
        """Where each of the kernel's parameters lies in constant bank 0."""
        first = _FIRST_PARAMETER.findall(self.text)
        offsets = sorted((int(number, 16), int(offset, 16)) for number, offset in _PARAMETER.findall(self.text))
        return [int(first[0], 16) + offset for _, offset in offsets]

    def find(self, pattern: str, within: range | None = None) -> list[int]:
        positions = range(len(self.instructions)) if within is None else within
        return [position for position in positions if self.instructions[position].matches(pattern)]

    @cached_property
    def _code(self) -> tuple[list[Instruction], dict[str, int]]:
        instructions: list[Instruction] = []
        labels = {}
        for label, guard, opcode, operands, high in _LINE.findall(self.text):
            if label:
                labels[label] = len(instructions)
            else:
                instructions.append(Instruction(opcode, operands, guard, int(high or "0", 16) >> 41))
        return instructions, labels

    def _attribute(self, name: str) -> int:
        found = re.search(rf"EIATTR_{name}\b.*?index@\([^)]*\)\s+/\*\w+\*/\s+\.word\s+(0x\w+)", self.text, re.DOTALL)
        if found is None:
            raise ValueError(f"the listing has no {name} attribute")
        return int(found[1], 16)


def nvdisasm() -> str:
    """The path of nvdisasm. Raises PackageNotFoundError if its wheel is not installed."""
    files = importlib.metadata.files("nvidia-cuda-nvdisasm") or ()
    return next(str(file.locate()) for file in files if file.stem == "nvdisasm")
