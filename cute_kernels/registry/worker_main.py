"""The program of a compiler process. It is sent its text, then the kernels' sources, and then one kernel at a time.

It reads no file of the package, so what it builds is its parent's version whatever happens on the disk.
"""

import importlib
import linecache
import os
import pickle
import select
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import decode_source, spec_from_loader
from multiprocessing.connection import Connection
from typing import Any, NoReturn

_scratch = ""  # the temporary folder that the parent made for the latest kernel


class SentPackage(SourceLoader):
    """Finds and loads the package's modules in memory."""

    def __init__(self, package: str, folder: str, sources: dict[str, bytes]) -> None:
        self._package = package
        self._paths: dict[str, str] = {}
        self._contents: dict[str, bytes] = {}
        for name, content in {"__init__.py": b"", **sources}.items():
            module = f"{package}/{name}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            path = self._paths[module] = os.path.join(folder, name)
            self._contents[path] = content
            # The DSL reads a kernel's text again to trace it. Lines with no date are never checked against a file.
            linecache.cache[path] = (len(content), None, decode_source(content).splitlines(keepends=True), path)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in self._paths:
            return spec_from_loader(name, self)
        if name.startswith(f"{self._package}."):
            raise ModuleNotFoundError(f"{name} is not among the sources that a kernel's digest covers", name=name)
        return None

    def get_filename(self, fullname: str) -> str:
        return self._paths[fullname]

    def get_data(self, path: str) -> bytes:
        return self._contents[path]


def serve(parent: Connection) -> NoReturn:
    """Answers each message with a result, or an error as text: the DSL's exceptions do not all survive a pickle."""
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    try:
        sys.path[:], package, folder, sources = parent.recv()
        sys.meta_path.insert(0, SentPackage(package, folder, sources))
        parent.send(_attempt(_has_dsl))
        while True:
            parent.send(_attempt(_compile, package, parent.recv_bytes()))
    except (EOFError, ConnectionError):
        _end_with(parent)


def _has_dsl() -> bool:
    try:
        importlib.import_module("cutlass.cute")
    except ImportError:
        return False
    return True


def _compile(package: str, message: bytes) -> Any:
    global _scratch
    spec, arch, _scratch = pickle.loads(message)
    tempfile.tempdir = os.environ["TMPDIR"] = _scratch
    return importlib.import_module(f"{package}.kernels.compile").compile_kernel(spec, arch)


def _attempt(function: Callable[..., Any], *arguments: object) -> tuple[Any, tuple[str, str] | None]:
    try:
        return function(*arguments), None
    except Exception as error:
        return None, (f"{type(error).__name__}: {error}", traceback.format_exc())


def _end_with(parent: Connection) -> NoReturn:
    """Even in the middle of a kernel, and even if the parent was killed."""
    hangup = select.poll()
    hangup.register(parent, select.POLLHUP)
    hangup.poll()
    if _scratch:
        shutil.rmtree(_scratch, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[-1])))
