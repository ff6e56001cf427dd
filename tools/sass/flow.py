"""The control flow of a kernel's machine code: its loops, and what can run after what."""

import re
from functools import cached_property

from cute_kernels.sass.listing import Listing

_TARGET = re.compile(r"`\((\.L_x_\d+)\)")


class Flow:
    """Instructions are known by their positions in the listing."""

    def __init__(self, listing: Listing) -> None:
        self._listing, self._instructions, self._labels = listing, listing.instructions, listing.labels

    @cached_property
    def loops(self) -> list[range]:
        """The loops, shortest first. Each runs from a label to the last branch back to it.

        A loop is entered only at its top. That excludes the jump back from a barrier's retry, which ptxas puts out of
        line.
        """
        targets = {at: _TARGET.search(self._instructions[at].operands) for at in self._listing.find("BRA")}
        branches = [(position, self._labels[target[1]]) for position, target in targets.items() if target]
        ends = {
            start: end
            for end, start in branches
            if start < end and not any(source < start < target <= end for source, target in branches)
        }
        return sorted((range(start, end + 1) for start, end in ends.items()), key=len)

    def loops_around(self, pattern: str) -> list[range]:
        """The innermost loop around each such instruction."""
        innermost = (next((loop for loop in self.loops if at in loop), None) for at in self._listing.find(pattern))
        return [loop for loop in dict.fromkeys(innermost) if loop]

    def depth(self, loop: range) -> int:
        return sum(loop[0] in other and loop[-1] in other for other in self.loops)

    def reached_without(self, pattern: str) -> list[int]:
        """The positions reachable from the entry without running such an instruction. A predicated one may not run."""
        reached, frontier = set(), [0]
        while frontier:
            position = frontier.pop()
            if position not in reached and position < len(self._instructions):
                instruction = self._instructions[position]
                if instruction.guard or not instruction.matches(pattern):
                    reached.add(position)
                    frontier += self.successors(position)
        return sorted(reached)

    def successors(self, position: int) -> list[int]:
        instruction, labels = self._instructions[position], self._labels
        if instruction.matches("BRXU?|JMXU?"):  # through a table, so to any label
            return [position + 1, *labels.values()]
        target = _TARGET.search(instruction.operands)
        jumps = [labels[target[1]]] if target and not instruction.matches("BSSY") else []  # BSSY only names a place
        # A branch's other operands are conditions too.
        leaves = instruction.matches("EXIT|RET") or (instruction.matches("BRA") and target and not target.start())
        return jumps if leaves and not instruction.guard else [position + 1, *jumps]
