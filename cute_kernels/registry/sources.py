"""A digest of the source code that shapes a binary. It reads files and imports nothing, so it needs no DSL."""

import ast
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


@functools.cache
def source_digest(package: Path = PACKAGE) -> str:
    digest = hashlib.sha256()
    for name, text in sorted(kernel_sources(package).items()):
        digest.update(f"{name}\0{text}\0".encode())
    return digest.hexdigest()


def kernel_sources(package: Path = PACKAGE) -> dict[str, str]:
    """The text of kernels/, layouts/ and every module of the package that they import, with LF line ends."""
    # Each folder is named, since layouts/ is a symbolic link in a checkout and a search from above would skip it.
    pending = [path for folder in ("kernels", "layouts") for path in (package / folder).rglob("[!.]*.py")]
    sources: dict[str, str] = {}
    while pending:
        path = pending.pop()
        name = path.relative_to(package).as_posix()
        if name not in sources:
            sources[name] = path.read_text(encoding="utf-8")
            pending.extend(module for module in _imported(path, sources[name]) if module.is_file())
    return sources


def _imported(path: Path, text: str) -> Iterator[Path]:
    """The files that a module's relative imports may refer to."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            modules = [base / alias.name for alias in node.names] + ([base] if node.module else [])
            for module in modules:
                yield module.with_suffix(".py")
                yield module / "__init__.py"
