"""The results file. It is whole after every measurement, so a run can stop anywhere and be resumed."""

import hashlib
import json
import re
import subprocess
from pathlib import Path
from typing import Any

from cute_kernels.atomic import replacing

CHECKOUT = Path(__file__).resolve().parents[2]
PUBLISHED = CHECKOUT / "docs" / "results"
REHEARSAL = "REHEARSAL in the simulator (no time is real)"  # in place of a GPU's name
SECTIONS = ("failures", "models", "layers")
OUT_OF_TIME_STATUS, FAILED_STATUS = 3, 4  # of a tool; 1 is a crash, and 2 bad input
_PACKAGE_FOLDERS = ("cute_kernels", "layouts")
_FORMER_VARIANTS = {"fragments1": "mma_single", "fragments2": "mma_double"}

Row = dict[str, Any]


class BadInput(Exception):
    """Ends a tool with a message and status 2."""


class Results:
    def __init__(self, path: Path, header: Row, restart: bool = False) -> None:
        """`header` says what is measured and where. An earlier file is continued only if that is the same."""
        if header["rehearsal"] and PUBLISHED in path.resolve().parents:
            raise BadInput(f"{PUBLISHED} is for runs on a GPU, and this is a rehearsal")
        self.path = path
        self.data: Row = {**header, "planned": {}, **{section: [] for section in SECTIONS}}
        if path.exists() and not restart:
            self.data = read_results(path)
            for name in ("gpu", "commit"):
                if self.data[name] != header[name]:
                    raise BadInput(
                        f"{path} is of {name} {self.data[name]}, and this run of {header[name]}; "
                        "name another file, or replace it with --restart"
                    )

    def holds(self, key: str, failures_count: bool = True) -> bool:
        sections = SECTIONS if failures_count else SECTIONS[1:]
        return any(row["key"] == key for section in sections for row in self.data[section])

    def put(self, section: str, row: Row) -> None:
        """Replaces whatever had the row's key."""
        self._drop(row["key"])
        self.data[section].append(row)
        self.save()

    def remove(self, key: str) -> None:
        self._drop(key)
        self.save()

    def save(self) -> None:
        write_json(self.path, self.data)

    def _drop(self, key: str) -> None:
        for section in SECTIONS:
            self.data[section] = [row for row in self.data[section] if row["key"] != key]


def read_json(path: Path, *fields: str) -> Row:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot read {path}: {error}") from error
    if not isinstance(data, dict) or not data.keys() >= {*fields}:
        raise BadInput(f"{path} is some other file: it must have the fields {', '.join(fields)}")
    return data


def read_results(path: Path) -> Row:
    """Reads a results file, and renames the two variants that earlier releases called otherwise."""
    data = read_json(path, "gpu", "commit", "rehearsal", "planned", *SECTIONS)
    for former, variant in _FORMER_VARIANTS.items():
        if former in data["planned"]:
            data["planned"][variant] = data["planned"].pop(former)
        for row in (row for section in SECTIONS for row in data[section] if row.get("variant") == former):
            row.update(variant=variant, key=row["key"].replace(f"/{former}/", f"/{variant}/"))
    return data


def write_json(path: Path, data: Row) -> None:
    """One line for each item of a list, so that two runs can be compared with diff. A kill leaves the earlier file."""

    def lines(value: Any) -> str:
        if not (isinstance(value, list) and value):
            return json.dumps(value)
        return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"

    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as private:
        private.write_text("{\n" + ",\n".join(f'  "{name}": {lines(value)}' for name, value in data.items()) + "\n}\n")


def file_name(gpu: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", gpu.lower().removeprefix("nvidia"))) + ".json"


def git(*arguments: str) -> str | None:
    """None where there is no git or no repository, as in an uploaded copy."""
    try:
        return subprocess.run(["git", *arguments], cwd=CHECKOUT, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None


def current_commit() -> str | None:
    head = git("rev-parse", "HEAD")
    changed = git("status", "--porcelain", "--", *_PACKAGE_FOLDERS)
    return head and (dirty(head.strip()) if changed else head.strip())


def dirty(commit: str) -> str:
    """Names the package as it is now, as a change to that commit."""
    return f"{commit.partition('-')[0]}-dirty-{package_digest()[:6]}"


def package_digest() -> str:
    """A digest of the whole package, whose speed is measured. The registry's digest covers only the kernels."""
    paths = {path.resolve() for folder in _PACKAGE_FOLDERS for path in (CHECKOUT / folder).rglob("*.py")}
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(paths))).hexdigest()
