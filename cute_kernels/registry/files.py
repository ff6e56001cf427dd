"""What all of a registry's files share: a format version, a checksum, and a private place to be written in."""

import glob
import hashlib
import json
import os
import time
import uuid
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any

FORMAT = 3  # docs/formats.md says how the earlier ones differ
_STAGING = "staging"
_ABANDONED_AFTER_SECONDS = 600  # a live writer needs milliseconds
_CLOCK_TICK_NS = 50_000_000  # above that of local file systems


class State(StrEnum):
    OK = "ok"
    MISSING = "missing"
    STALE = "stale"  # sound, but written by another version of the library
    DAMAGED = "damaged"
    UNREADABLE = "unreadable"  # the system refused; the bytes may be fine
    NEWER = "newer"  # in a later format: never removed or overwritten


class Unusable(Exception):
    """Why a stored file cannot be used. The message completes "it is ..."."""

    def __init__(self, state: State, message: str) -> None:
        super().__init__(message)
        self.state = state


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def fingerprint(data: Any) -> str:
    """The checksum of JSON data, however it is spelled."""
    return checksum(json.dumps(data, sort_keys=True, separators=(",", ":")).encode())


def encode_document(fields: dict[str, Any]) -> bytes:
    document = {"format": FORMAT, **fields}
    return json.dumps({**document, "checksum": fingerprint(document)}, indent=1).encode() + b"\n"


def read_document(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_bytes(path))
        version = document["format"]
        if version > FORMAT:
            message = f"in format {version}, but this version reads format {FORMAT}; upgrade cute-kernels"
            raise Unusable(State.NEWER, message)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise Unusable(State.DAMAGED, f"damaged: {path.name} is not the JSON that was written") from error
    if document.pop("checksum", None) != fingerprint(document):
        raise Unusable(State.DAMAGED, f"damaged: {path.name} fails its checksum")
    return document


@contextmanager
def expecting(path: Path, kind: str) -> Iterator[None]:
    """Reports a missing or mistyped field as damage. The checksum cannot: a file of another kind passes it too."""
    try:
        yield
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise Unusable(State.DAMAGED, f"damaged: {path.name} is not {kind}") from error


def matching(folder: Path, pattern: str) -> list[Path]:
    """Unlike Path.glob, never raises and skips hidden files, such as the `._*` that macOS adds to a copy."""
    return [folder / name for name in sorted(glob.glob(pattern, root_dir=folder))]


def version(folder: str | Path) -> Hashable:
    """A token that changes when an entry of the folder is added, removed or replaced."""
    try:
        status = os.stat(folder)
    except OSError:
        return 0
    if 0 <= time.time_ns() - status.st_mtime_ns < _CLOCK_TICK_NS:  # another change could get the same time
        return object()
    return status.st_ino, status.st_mtime_ns, status.st_nlink


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise Unusable(State.DAMAGED, f"damaged: {path.name} is gone") from error
    except OSError as error:
        raise Unusable(State.UNREADABLE, f"unreadable: {error}") from error


def new_staging_path(root: Path) -> Path:
    """An unused name for a writer's scratch folder, in the place where `prune` looks for abandoned ones."""
    (root / _STAGING).mkdir(parents=True, exist_ok=True)
    return root / _STAGING / uuid.uuid4().hex


def abandoned(root: Path) -> list[Path]:
    """The scratch folders of writers that were killed."""
    cutoff = time.time() - _ABANDONED_AFTER_SECONDS
    return [folder for folder in matching(root / _STAGING, "[0-9a-f]" * 32) if _modified(folder) < cutoff]


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:  # its writer has just finished
        return time.time()
