"""The folder that goes to the GPU host: a manifest, and the kernels in one compressed archive."""

import tarfile
from contextlib import suppress
from pathlib import Path

from cute_kernels.atomic import replacing
from cute_kernels.registry import Registry
from cute_kernels.registry.files import State
from cute_kernels.registry.sources import source_digest

from ..measuring.results import (
    CHECKOUT,
    BadInput,
    Row,
    current_commit,
    dirty,
    git,
    package_digest,
    read_json,
    write_json,
)

UPLOAD_LIMIT = 64 << 20
_MANIFEST, _ARCHIVE = "manifest.json", "kernels.tar.xz"
_FIELDS = ("arch", "sm_count", "commit", "package", "sources", "steps", "workloads", "quota")


def pack(folder: Path, registry: Registry, manifest: Row) -> int:
    """Packs the registry's current kernels, and returns their number. A rehearsal needs every architecture's."""
    entries = [entry for entry in registry.entries if entry.state is State.OK]
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / _ARCHIVE) as private, tarfile.open(private, "w:xz") as archive:
        for entry in entries:
            archive.add(entry.path, entry.path.relative_to(registry.path).as_posix())
    code = {"commit": _commit_to_record(folder), "package": package_digest(), "sources": source_digest()}
    write_json(folder / _MANIFEST, manifest | code | {"kernels": len(entries)})
    return len(entries)


def read_manifest(folder: Path) -> Row:
    if not (folder / _MANIFEST).exists():
        raise BadInput(f"{folder} is not prepared; where the DSL is installed, run tools/gpu_check.py prepare {folder}")
    return read_json(folder / _MANIFEST, *_FIELDS)


def unpack(folder: Path, destination: Path) -> Row:
    """Extracts the kernels, and returns the manifest. That names the commit, since an uploaded copy has no history."""
    manifest = read_manifest(folder)
    if manifest["sources"] != source_digest():
        raise BadInput(f"the kernels' source has changed since {folder} was prepared; prepare it again")
    try:
        with tarfile.open(folder / _ARCHIVE) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.11.4 and newer
            archive.extractall(destination)
    except (tarfile.TarError, EOFError) as error:
        raise BadInput(f"{folder / _ARCHIVE} is damaged ({error}); prepare it again") from error
    return manifest if manifest["package"] == package_digest() else manifest | {"commit": dirty(manifest["commit"])}


def upload_bytes(folder: Path) -> int:
    """The size of the folder, plus that of the checkout's files that git does not ignore."""
    listed = git("ls-files", "-z", "--cached", "--others", "--exclude-standard") or ""
    paths = {CHECKOUT / name for name in listed.split("\0")} | set(folder.resolve().rglob("*"))
    return sum(path.stat().st_size for path in paths if path.is_file())


def _commit_to_record(folder: Path) -> str:
    """Keeps the earlier commit if the package is unchanged, so that fixing a test does not discard the results."""
    with suppress(BadInput):
        earlier = read_manifest(folder)
        if earlier["package"] == package_digest() and "dirty" not in earlier["commit"]:
            return earlier["commit"]
    return current_commit() or dirty("unknown")
