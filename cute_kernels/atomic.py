"""Writing a file or a folder so that readers see all of it or none, even after a kill or a power cut."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(target: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yields a path to write at, then flushes what is there to the disk and renames it to `target`.

    `scratch` names a new folder on the same file system to write in. The default is a hidden one beside `target`.
    """
    scratch = scratch or target.with_name(f".{uuid.uuid4().hex}")
    scratch.mkdir()  # not mkdtemp, whose permissions would keep other users from pruning it
    try:
        yield scratch / target.name
        for path in filter(Path.is_file, scratch.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file)
        (scratch / target.name).replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_whole(path: str | os.PathLike[str], content: bytes | memoryview) -> None:
    """Writes a file that a user named. An error names that path, and not the hidden folder that is written in."""
    try:
        with replacing(Path(path).expanduser().resolve()) as private:
            private.write_bytes(content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
