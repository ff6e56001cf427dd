"""Reads PTX text into declarations and statements. It knows the syntax, and the meaning of no instruction."""

import re
from dataclasses import dataclass, field

from .errors import InvalidLaunch, UnsupportedInstruction

_IGNORED = re.compile(r"//[^\n]*|/\*.*?\*/|^[ \t]*\.(?:loc|file)\s[^\n]*", re.DOTALL | re.MULTILINE)
_ITEM = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+)\s*:(?!:)|(?P<statement>[^;]*);)")
_STATEMENT = re.compile(r"(?:@\s*(!?[%\w$]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_VARIABLE = re.compile(
    r"\.(?P<space>param|shared|local|global|const)\s+(?:\.align\s+(?P<align>\d+)\s+)?\.[a-z]+(?P<bits>\d+)\s+"
    r"(?:\.ptr\s*(?:\.(?:global|shared|const|local)\s*)?(?:\.align\s+\d+\s+)?)?"
    r"(?P<name>[\w$]+)\s*(?:\[(?P<count>\d*)\])?(?:\s*=\s*\{?(?P<values>[^;}]*))?"
)


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    alignment: int
    element_bytes: int
    size: int  # 0 for dynamic shared memory
    values: tuple[str, ...]


@dataclass(eq=False)
class Scope:
    """A pair of braces. Inline assembly declares registers and labels that are private to one."""

    parent: "Scope | None"
    registers: dict[str, int] = field(default_factory=dict)  # name, or prefix of a numbered range -> bits
    labels: dict[str, int] = field(default_factory=dict)  # -> index of the next statement

    def register(self, name):
        """The scope that declares the register and its width, or None."""
        bits = self.registers.get(name) or self.registers.get(name.rstrip("0123456789") + "<>")
        if bits:
            return self, bits
        return self.parent and self.parent.register(name)

    def label(self, name):
        return self.labels[name] if name in self.labels or not self.parent else self.parent.label(name)


@dataclass(frozen=True)
class Statement:
    line: int
    guard: str | None
    opcode: str
    operands: list[str]
    scope: Scope


@dataclass(frozen=True)
class Entry:
    symbol: str
    target: str
    directives: dict[str, tuple[int, ...]]  # such as "reqntid": (128, 1, 1)
    variables: list[Variable]  # the parameters come first, in order
    statements: list[Statement]


def split_operands(text):
    return [operand.strip() for operand in _OPERAND.findall(text)]


def parse_entry(ptx, symbol):
    text = _IGNORED.sub(lambda comment: "\n" * comment[0].count("\n"), ptx)
    head = re.search(rf"\.entry\s+{re.escape(symbol)}\s*\(([^)]*)\)([^{{]*)\{{", text)
    if head is None:
        raise InvalidLaunch(f"the PTX has no kernel named {symbol}")
    directives = {
        name: tuple(map(int, re.findall(r"\d+", values))) for name, values in re.findall(r"\.(\w+)([\d,\s]*)", head[2])
    }
    variables = _variables(head[1]) + [v for v in _variables(text[: head.start()]) if v.space != "param"]
    statements = _parse_body(text, head.end(), variables)
    return Entry(symbol, re.search(r"\.target\s+(\w+)", text)[1], directives, variables, statements)


def _variables(text):
    variables = []
    for found in _VARIABLE.finditer(text):
        width = int(found["bits"]) // 8
        values = tuple(split_operands(found["values"] or ""))
        count = 1 if found["count"] is None else int(found["count"] or len(values))
        alignment = int(found["align"] or width)
        variables.append(Variable(found["space"], found["name"], alignment, width, count * width, values))
    return variables


def _parse_body(text, position, variables):
    statements, scope = [], Scope(None)
    line, counted = 1, 0
    while scope:
        item = _ITEM.match(text, position)
        position, start = item.end(), item.start(item.lastgroup)
        line, counted = line + text.count("\n", counted, start), start
        statement = item["statement"]
        if item["brace"]:
            scope = Scope(scope) if item["brace"] == "{" else scope.parent
        elif item["label"]:
            scope.labels[item["label"]] = len(statements)
        elif statement.startswith(".reg"):
            kind, names = re.match(r"\.reg\s*\.(\w+)\s*(.*)", statement, re.DOTALL).groups()
            bits = 1 if kind == "pred" else int(re.search(r"\d+", kind)[0]) * (2 if kind.endswith("x2") else 1)
            scope.registers.update((re.sub(r"<\d+>", "<>", name), bits) for name in split_operands(names))
        elif statement.startswith((".shared", ".local")):
            variables += _variables(statement)
        elif statement.startswith(".") and not statement.startswith(".pragma"):
            raise UnsupportedInstruction(f"unknown directive at PTX line {line}: {statement}")
        elif statement and not statement.startswith("."):
            guard, opcode, operands = _STATEMENT.match(statement).groups()
            statements.append(Statement(line, guard, opcode, split_operands(operands), scope))
    return statements
