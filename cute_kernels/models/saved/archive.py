"""The stored format: torch's own archive of the unfused program, with one extra file. docs/formats.md has it."""

import base64
import io
import json
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch.export import ExportedProgram

from ... import __version__
from ...atomic import write_whole
from ...problems import Problem
from ...registry.sources import source_digest
from ...specs.kernel import Binary, KernelSpec
from ...stored import from_json, to_json

FORMAT = 1
EXTRA_FILE = "cute_kernels.json"


class Build(NamedTuple):
    """What a file holds for one architecture."""

    problems: frozenset[Problem]  # the fusions that were chosen
    binaries: dict[KernelSpec, Binary]


class Contents(NamedTuple):
    program: ExportedProgram
    builds: dict[str, Build | None]  # by architecture; None where another version of this package made it


def write(path: Path, program: ExportedProgram, builds: Mapping[str, Build]) -> None:
    described = {arch: _described(build) for arch, build in builds.items()}
    document = {"format": FORMAT, "version": __version__, "sources": source_digest(), "architectures": described}
    write_whole(path, _serialized(program, {EXTRA_FILE: json.dumps(document)}).getbuffer())


def read(path: Path, arch: str | None) -> Contents:
    """Checks the whole file, and decodes only the kernels of `arch`. The other architectures are listed with None."""
    with path.open("rb") as file:
        text = _extra_file(file, path)
        with _reporting_damage(path):
            document = json.loads(text)
            is_newer = document["format"] > FORMAT
        if is_newer:
            raise ValueError(
                f"{path} is in format {document['format']}, but this version reads format {FORMAT}; "
                "upgrade cute-kernels"
            )
        with _reporting_damage(path):
            builds: dict[str, Build | None] = dict.fromkeys(document["architectures"])
            if arch and arch in builds and (document["version"], document["sources"]) == (__version__, source_digest()):
                builds[arch] = _build(document["architectures"][arch])
        file.seek(0)
        try:
            return Contents(torch.export.load(file), builds)
        except (RuntimeError, KeyError) as error:  # torch logs the cause, and raises an error that does not give it
            raise ValueError(
                f"{path} passes its checksums, but torch {torch.__version__} cannot open the program in it. Use the "
                "version of torch that saved it, and first import any library whose classes it takes or returns"
            ) from error


def as_loaded(program: ExportedProgram) -> ExportedProgram:
    """A copy that has been through torch's format, and so is the very program that `read` will give."""
    return torch.export.load(_serialized(program))


def _serialized(program: ExportedProgram, extra_files: dict[str, str] | None = None) -> io.BytesIO:
    """Serialises the program in memory, since torch's writer may end the process when a disk is full."""
    content = io.BytesIO()
    with warnings.catch_warnings():
        # Torch says this of every channels-last weight, but it matters only for a part of a tensor on a GPU.
        if all(each.nbytes == each.untyped_storage().nbytes() for each in program.state_dict.values() if each.is_cuda):
            warnings.filterwarnings("ignore", "No complete tensor")
        torch.export.save(program, content, extra_files=extra_files)
    content.seek(0)
    return content


def _extra_file(file: BinaryIO, path: Path) -> bytes:
    """Reads our extra file, after checking every member's checksum. Torch does not, and would load bad weights."""
    with _reporting_damage(path), zipfile.ZipFile(file) as archive:
        # The example inputs are a zip file inside this one. In a truncated file, `zipfile` may open that instead.
        if not any(each.header_offset == 0 for each in archive.infolist()):
            raise zipfile.BadZipFile("its list of members is missing")
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged!r} fails its checksum")
        for name in archive.namelist():
            if name.partition("/")[2] == f"extra/{EXTRA_FILE}":
                return archive.read(name)
    raise ValueError(
        f"{path} has no kernels inside, so cute_kernels.save did not write it. "
        "If it is an exported program, open it with torch.export.load, and give that to cute_kernels.save"
    )


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    """Reports a damaged file. Damage can raise any of these errors, as when the zip seems to be encrypted."""
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is damaged, truncated or not a .pt2 file ({type(error).__name__}: {error}). "
            "Copy it again, or write it again with cute_kernels.save"
        ) from error


def _described(build: Build) -> dict[str, Any]:
    kernels = [
        {
            "spec": to_json(spec),
            "symbol": binary.symbol,
            "parameter_bytes": binary.parameter_bytes,
            "compiler": binary.compiler,
            "toolkit": binary.toolkit,
            "cubin": _packed(binary.cubin),
            "ptx": _packed(binary.ptx.encode()),
        }
        for spec, binary in build.binaries.items()
    ]
    return {"problems": sorted(map(to_json, build.problems), key=json.dumps), "kernels": kernels}


def _build(described: dict[str, Any]) -> Build:
    binaries = {
        from_json(each["spec"]): Binary(
            each["symbol"],
            _unpacked(each["cubin"]),
            _unpacked(each["ptx"]).decode(),
            tuple(each["parameter_bytes"]),
            each["compiler"],
            each["toolkit"],
        )
        for each in described["kernels"]
    }
    return Build(frozenset(map(from_json, described["problems"])), binaries)


def _packed(content: bytes) -> str:
    """Compresses and encodes as base64, since torch's extra files are text."""
    return base64.b64encode(zlib.compress(content)).decode()


def _unpacked(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text, validate=True))
