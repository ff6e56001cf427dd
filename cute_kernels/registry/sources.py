"""The source code that shapes a binary, and its digest. None of it is run here, so no DSL is needed."""

import functools
import hashlib
import re
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import PurePosixPath

from .. import snapshot
from ..snapshot import Sources

_FOLDERS = ("kernels/", "layouts/", "specs/")

# A registry is built on one Python and served on another, and what `ast` and `tokenize` give differs between them.
_STRING = "|".join(rf"{q * 3}(?:[^{q}\\]+|\\.|{q}(?!{q}{q}))*+{q * 3}|{q}(?:[^{q}\\]+|\\.)*+{q}" for q in "\"'")
_PIECE = re.compile(rf"(?P<string>{_STRING})|(?P<comment>#[^\n]*)|(?P<end>\n)|(?:[^\"'#\\\n]+|\\.)+", re.DOTALL)
_DOCSTRING = re.compile(rf"\s*r?(?:{_STRING})", re.DOTALL)
_IMPORT = re.compile(r"\s*from (\.+)([\w.]*) import (.*)")

_mixed = False


class SourcesChanged(RuntimeError):
    """This process has loaded parts of two versions of the package."""


def source_digest() -> str:
    """Of the version that this process imported, whatever is on the disk now."""
    if _mixed:
        raise SourcesChanged(
            f"cute-kernels changed on disk ({snapshot.PACKAGE}) after this process began to import it, "
            "so no kernel is known to match the code that it has loaded; restart the process"
        )
    return _digest_at_import()


def note_import() -> None:
    """For the parts of the package that load on first use, perhaps long after the rest, and depend on the kernels."""
    global _mixed
    now = snapshot.read_sources()
    _mixed |= now != snapshot.AT_IMPORT and digest(now) != _digest_at_import()


@functools.cache
def _digest_at_import() -> str:
    return digest(snapshot.AT_IMPORT)


def digest(package: Sources) -> str:
    modules = sorted(kernel_sources(package).items())
    return hashlib.sha256("\0".join(f"{name}\0" + "\n".join(code(text)) for name, text in modules).encode()).hexdigest()


def kernel_sources(package: Sources) -> Sources:
    """The modules of _FOLDERS, and all that importing them runs but the top __init__.py. A compiler gets no other."""
    pending = [name for name in package if name.startswith(_FOLDERS)]
    found: Sources = {}
    while pending:
        name = pending.pop()
        if name in package and name not in found and name != "__init__.py":
            found[name] = package[name]
            pending.extend(_imported(PurePosixPath(name), found[name]))
    return found


def _imported(path: PurePosixPath, source: bytes) -> Iterator[str]:
    """The files that importing a module may run directly."""
    yield from (str(folder / "__init__.py") for folder in path.parents)
    for dots, module, names in (match.groups() for match in map(_IMPORT.match, code(source)) if match):
        base = path.parents[len(dots) - 1].joinpath(*module.split("."))
        for target in (base, *(base / name for name in re.findall(r"\w+", names))):
            yield from (f"{target}.py", f"{target}/__init__.py")


@functools.lru_cache(maxsize=512)
def code(source: bytes) -> tuple[str, ...]:
    """A module's logical lines, without comments, docstrings, blank lines or carriage returns."""
    lines, line, depth = [], "", 0
    for piece in _PIECE.finditer(decode_source(source) + "\n"):
        text = piece[0]
        if piece.lastgroup == "string":
            line += text
        elif piece.lastgroup is None:
            line += text
            depth += sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))
        elif piece.lastgroup == "end":
            line = line.rstrip()
            if not depth:
                lines.append(line)
                line = ""
    return tuple(line for line in (*lines, line) if line and not _DOCSTRING.fullmatch(line))
