"""A kernel decoded into basic blocks of steps, in an order that makes diverged threads meet again."""

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain

import numpy as np

from .decoding import Gate, Instruction, RegisterFile
from .errors import SimulationError
from .instructions.wgmma import sparing_running_wgmmas  # importing the folder fills the instruction table
from .memory.shared_memory import SHARED_START
from .ptx import parse_entry
from .values import UNIT, literal, select


@dataclass(eq=False, slots=True)
class Block:
    """Threads pass the gate, run the steps, and go to `taken` if `condition` holds, else to `following`."""

    gate: object = None
    gate_instruction: Instruction | None = None
    steps: list = field(default_factory=list)
    instructions: list = field(default_factory=list)  # one for each step
    opcodes: Counter = field(default_factory=Counter)
    condition: int | None = None
    taken: "Block | None" = None
    following: "Block | None" = None  # None: the threads exit
    rank: int = 0
    reads: int = 0  # this and the next two are bit sets of register slots
    kills: int = 0
    live: int = 0

    @property
    def successors(self):
        return [block for block in (self.taken, self.following) if block]

    def note(self, reads, kills=()):
        self.reads |= sum(1 << slot for slot in set(reads)) & ~self.kills
        self.kills |= sum(1 << slot for slot in set(kills))


class Program:
    def __init__(self, ptx, symbol):
        entry = parse_entry(ptx, symbol)
        self.symbol, self.target, self.directives = symbol, entry.target, entry.directives
        shared = {variable.name for variable in entry.variables if variable.space == "shared"}
        self.registers = RegisterFile(self._place_variables(entry.variables), shared)
        self.instructions = [Instruction(statement, self.registers) for statement in entry.statements]
        self.blocks = _in_convergent_order(self._build_blocks())
        _find_live_registers(self.blocks)
        self.block_of_gate = {block.gate: block for block in self.blocks}
        self.cooperative = any(ins.cooperative for ins in self.instructions)
        self.allocates_tensor_memory = any(ins.name == "tcgen05.alloc" for ins in self.instructions)
        self.narrowest_shared_store = min(ins.shared_store_bytes or 16 for ins in self.instructions)
        self.accumulator_slots = self._find_accumulator_slots()
        self._guard_late_reads()

    def _place_variables(self, variables):
        addresses, ends = {}, {"param": 0, "local": 0, "shared": SHARED_START}
        self.parameters, self.tables = [], []
        for variable in sorted(variables, key=lambda variable: variable.size == 0):
            if variable.space in ends:
                address = -(-ends[variable.space] // variable.alignment) * variable.alignment
                ends[variable.space] = address + variable.size
            else:
                table = np.zeros(variable.size // variable.element_bytes, UNIT[variable.element_bytes])
                table[: len(variable.values)] = [literal(text, f"b{8 * table.itemsize}") for text in variable.values]
                self.tables.append(table)
                address = table.ctypes.data
            addresses[variable.name] = address
            if variable.space == "param":
                self.parameters.append((address, variable.size))
        self.local_bytes, self.static_shared_bytes = -(-ends["local"] // 16) * 16, ends["shared"] - SHARED_START
        return addresses

    def _build_blocks(self):
        targets = {ins: ins.statement.scope.label(ins.operands[0]) for ins in self.instructions if ins.name == "bra"}
        labelled = {index: Block() for index in targets.values()}
        first = block = Block()
        for index, ins in enumerate(self.instructions):
            if index in labelled:
                block.following = block = labelled[index]
            try:
                if ins.name in ("bra", "ret", "exit"):
                    block.opcodes[ins.opcode] += 1
                    block = _branch(block, ins, labelled[targets[ins]] if ins in targets else Block(), Block())
                else:
                    block = _append(block, ins)
            except SimulationError as error:
                raise error.locate(self.symbol, ins) from None
        return first

    def _find_accumulator_slots(self):
        """The registers that wgmma writes, and those that the compiler's copies may carry them to."""
        slots = {slot for ins in self.instructions if ins.name == "wgmma.mma_async" for slot in ins.writes}
        moves = [ins for ins in self.instructions if ins.name == "mov" and len(ins.reads) == 1]
        while reached := {ins.writes[0] for ins in moves if ins.reads[0] in slots} - slots:
            slots |= reached
        return sorted(slots)

    def _guard_late_reads(self):
        read_late = {slot for ins in self.instructions for slot in ins.late_reads}
        for block in self.blocks:
            for index, ins in enumerate(block.instructions):
                if slots := read_late.intersection(ins.writes):
                    block.steps[index] = sparing_running_wgmmas(block.steps[index], list(slots))


@lru_cache(256)
def load_program(ptx, symbol):
    return Program(ptx, symbol)


def _branch(block, ins, if_guard_holds, otherwise):
    if ins.statement.guard is None:
        block.following = if_guard_holds
    else:
        block.condition, negated = ins.predicate(ins.statement.guard)
        block.note([block.condition])
        block.taken, block.following = (otherwise, if_guard_holds) if negated else (if_guard_holds, otherwise)
    return otherwise


def _append(block, ins):
    """Adds an instruction, and returns the block that the next one goes in."""
    decoded, guarded, after = ins.decode(), ins.statement.guard is not None, None
    if not isinstance(decoded, tuple):
        decoded = (_guarded(ins, decoded) if guarded else decoded,)
    elif guarded:  # threads that skip the instruction must skip its gates too
        inside = Block()
        after, block, guarded = _branch(block, ins, inside, Block()), inside, False
    for part in decoded:
        if not isinstance(part, Gate):
            block.steps.append(part)
            block.instructions.append(ins)
        elif block.gate is not part.check:
            block.following = block = Block(part.check, ins)
        block.note(ins.reads)
    block.note(ins.writes if guarded else (), ins.writes)
    block.opcodes[ins.opcode] += 1
    block.following = after
    return after or block


def _guarded(ins, step):
    guard, negated = ins.predicate(ins.statement.guard)
    targets = [(slot, ins.bits(slot)) for slot in ins.writes]

    def guarded(r, path):
        holds, everyone = r[guard], path.lanes
        if type(holds) is bool:
            if holds is not negated:
                step(r, path)
            return
        chosen = everyone.split(holds)[negated]
        if chosen is everyone:
            step(r, path)
        elif chosen:
            before = [r[slot] for slot, _ in targets]
            path.lanes = chosen
            step(r, path)
            path.lanes = everyone
            for (slot, bits), old in zip(targets, before):
                r[slot] = select(chosen.mask, r[slot], old, bits)

    return guarded


def _in_convergent_order(first):
    """Every block after those that lead to it, with each loop in one piece and ending in its only backward jump.

    Of a warpgroup's diverged paths the one earliest in this order runs first, so they meet where their branches join.
    """

    def ordered(start, within):
        for component in reversed(_strong_components(start, within)):
            head = component[-1]
            if len(component) == 1 and head not in head.successors:
                yield head
                continue
            latch = Block(following=head)
            for block in component:
                block.taken = latch if block.taken is head else block.taken
                block.following = latch if block.following is head else block.following
            yield from ordered(head, set(component))
            yield latch

    blocks = list(ordered(first, None))
    for rank, block in enumerate(blocks):
        block.rank = rank
    return blocks


def _strong_components(start, within):
    """Tarjan's algorithm without recursion. Components come in reverse topological order, each with its entry last."""
    number, low, unassigned, components = {start: 0}, {start: 0}, [start], []
    trail = [(start, iter(start.successors))]
    while trail:
        block, successors = trail[-1]
        for successor in successors:
            if successor not in number and (within is None or successor in within):
                number[successor] = low[successor] = len(number)
                unassigned.append(successor)
                trail.append((successor, iter(successor.successors)))
                break
        else:
            trail.pop()
            low[block] = min(low[other] for other in chain([block], block.successors) if other in low)
            if low[block] == number[block]:
                components.append([])
                while block in low:
                    components[-1].append(unassigned.pop())
                    del low[components[-1][-1]]
    return components


def _find_live_registers(blocks):
    """Only these need blending when two paths meet."""
    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            live = block.reads
            for successor in block.successors:
                live |= successor.live & ~block.kills
            changed |= live != block.live
            block.live = live
