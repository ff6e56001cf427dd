"""The folder of a check's results. Its five files are all that resuming on another machine takes."""

import shutil
from pathlib import Path

from cute_kernels.registry import Registry
from cute_kernels.stored import from_json, to_json

from ..measuring.results import PUBLISHED, BadInput, Row, file_name, read_json, read_results, write_json

PASSED, FAILED, SKIPPED, UNFINISHED = "passed", "FAILED", "skipped", "unfinished"
_FILES = ("check.json", "log.txt", "benchmark.json", "benchmark.png", "tuned.json")


class Record:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._check, self.log, self.benchmark, self._chart, self._tuned = (self.folder / name for name in _FILES)
        self.data: Row = {}

    def load(self) -> None:
        self.data = read_json(self._check, "gpu", "commit", "rehearsal", "steps")

    def begin(self, header: Row, earlier: Path, restart: bool) -> None:
        """Goes on from this folder's results, or with none from those in `earlier`."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if restart:
            for name in _FILES:
                (self.folder / name).unlink(missing_ok=True)
        elif not self._check.exists():
            for name in _FILES:
                if (earlier / name).exists() and earlier.resolve() != self.folder:
                    shutil.copyfile(earlier / name, self.folder / name)
        self.data = {**header, "steps": []}
        if self._check.exists():
            self.load()
        for name in ("gpu", "commit"):
            if self.data[name] != header[name]:
                raise BadInput(
                    f"the results in {self.folder} are of {name} {self.data[name]}, and this run of {header[name]}; "
                    "replace them with --restart"
                )

    def outcome(self, step: str) -> str | None:
        return next((row["outcome"] for row in self.data["steps"] if row["step"] == step), None)

    def put(self, step: str, outcome: str, seconds: float, detail: str) -> None:
        rows = {row["step"]: row for row in self.data["steps"]}
        rows[step] = {"step": step, "outcome": outcome, "seconds": round(seconds), "detail": detail}
        self.data["steps"] = list(rows.values())
        write_json(self._check, self.data)

    def save_tunings(self, registry: Registry) -> None:
        write_json(self._tuned, {"tuned": [to_json(tuned) for tuned in registry.tunings]})

    def restore_tunings(self, registry: Registry) -> None:
        for tuned in read_json(self._tuned, "tuned")["tuned"] if self._tuned.exists() else ():
            registry.tunings.put(from_json(tuned))

    def combined(self) -> Row:
        """The benchmark's results with the steps' outcomes. A failed step is among the failures."""
        data: Row = self.data | {"planned": {}, "failures": [], "models": [], "layers": []}
        if self.benchmark.exists():
            data |= read_results(self.benchmark)
        failed = [row for row in self.data["steps"] if row["outcome"] == FAILED]
        data["failures"] += [{"key": f"step/{row['step']}", "error": row["detail"]} for row in failed]
        return data

    def publish(self) -> Path:
        data = self.combined()
        if data["rehearsal"] or self.data["rehearsal"]:
            raise BadInput(f"{PUBLISHED} is for runs on a GPU, and {self.folder} holds a rehearsal")
        path = PUBLISHED / file_name(data["gpu"])
        write_json(path, data)
        path.with_suffix(".png").unlink(missing_ok=True)
        if self._chart.exists():
            shutil.copyfile(self._chart, path.with_suffix(".png"))
        return path
