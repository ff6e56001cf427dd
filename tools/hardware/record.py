"""The folder of a check's results. It is all that resuming on another machine takes.

The steps' outcomes hold for any GPU that the kernels were prepared for, since it runs the same code in the same
launches. Times and tuned choices are kept apart for each model of GPU.
"""

import shutil
from pathlib import Path

from cute_kernels.registry import Registry
from cute_kernels.stored import from_json, to_json

from ..measuring.results import PUBLISHED, BadInput, Row, file_name, read_json, read_results, write_json
from .ledger import FAILED as FAILED_TEST
from .ledger import Ledger

PASSED, FAILED, SKIPPED, BLOCKED, UNFINISHED = "passed", "FAILED", "skipped", "blocked", "unfinished"
_FILES = ("check.json", "log.txt", "tests.jsonl")
_TIMES = "times-"  # and the GPU's name


class Record:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._check, self.log, self.tests = (self.folder / name for name in _FILES)
        self.data: Row = {}

    def load(self) -> None:
        self.data = read_json(self._check, "commit", "target", "rehearsal", "gpus", "steps", "tuned")

    def begin(self, header: Row, gpu: str, earlier: Path, restart: bool) -> None:
        """Goes on from this folder's results, or with none from those in `earlier`."""
        if restart:
            self._clear()
        elif not self._check.exists():
            self.copy_from(Record(earlier))
        self.data = {**header, "gpus": [], "steps": [], "tuned": []}
        if self._check.exists():
            self.load()
        for name, value in header.items():
            if self.data[name] != value:
                raise BadInput(
                    f"the results in {self.folder} are of {name} {self.data[name]}, and this run of {value}; "
                    "replace them with --restart"
                )
        self.data["gpus"] = [*(other for other in self.data["gpus"] if other != gpu), gpu]
        write_json(self._check, self.data)

    def copy_from(self, other: "Record") -> None:
        """Replaces this folder's results with the other's. The copies are writable, even if the originals are not."""
        if other.folder != self.folder and other._check.exists():
            self._clear()
            self.folder.mkdir(parents=True, exist_ok=True)
            for path in other._files():
                shutil.copyfile(path, self.folder / path.name)

    @property
    def gpu(self) -> str:
        """The name of the GPU of the latest run."""
        return self.data["gpus"][-1]

    def benchmark(self, gpu: str) -> Path:
        return self.folder / f"{_TIMES}{file_name(gpu)}"

    def ledger(self, step: str) -> Ledger:
        return Ledger(self.tests, step)

    def row(self, step: str) -> Row:
        return next((row for row in self.data["steps"] if row["step"] == step), {})

    def outcome(self, step: str) -> str | None:
        return self.row(step).get("outcome")

    def put(self, step: str, outcome: str, seconds: float, detail: str) -> None:
        """Stores a step's outcome, and adds the seconds to those of its earlier runs."""
        seconds = round(seconds + self.row(step).get("seconds", 0))
        rows = {row["step"]: row for row in self.data["steps"]}
        rows[step] = {"step": step, "outcome": outcome, "gpu": self.gpu, "seconds": seconds, "detail": detail}
        self.data["steps"] = list(rows.values())
        write_json(self._check, self.data)

    def forget(self, step: str) -> None:
        self.data["steps"] = [row for row in self.data["steps"] if row["step"] != step]
        self.ledger(step).forget()
        write_json(self._check, self.data)

    def save_tunings(self, registry: Registry) -> None:
        others = [tuned for tuned in self.data["tuned"] if tuned["device"] != self.gpu]
        self.data["tuned"] = others + [to_json(tuned) for tuned in registry.tunings]
        write_json(self._check, self.data)

    def restore_tunings(self, registry: Registry) -> None:
        for tuned in self.data["tuned"]:
            if tuned["device"] == self.gpu:
                registry.tunings.put(from_json(tuned))

    def combined(self, gpu: str) -> Row:
        """One GPU's times, with the steps' outcomes. A failed step is among the failures."""
        data: Row = {"gpu": gpu, **{name: self.data[name] for name in ("commit", "rehearsal", "steps")}}
        data |= {"planned": {}, "failures": [], "models": [], "layers": []}
        if self.benchmark(gpu).exists():
            data |= read_results(self.benchmark(gpu))
        steps = self.data["steps"]
        failed = [row for row in steps if row["outcome"] == FAILED or self.ledger(row["step"]).tests(FAILED_TEST)]
        data["failures"] += [{"key": f"step/{row['step']}", "error": row["detail"]} for row in failed]
        return data

    def publish(self) -> list[Path]:
        paths = {gpu: PUBLISHED / file_name(gpu) for gpu in self.data["gpus"]}
        for gpu, path in paths.items():
            data, chart = self.combined(gpu), self.benchmark(gpu).with_suffix(".png")
            if data["rehearsal"] or self.data["rehearsal"]:
                raise BadInput(f"{PUBLISHED} is for runs on a GPU, and {self.folder} holds a rehearsal")
            write_json(path, data)
            path.with_suffix(".png").unlink(missing_ok=True)
            if chart.exists():
                shutil.copyfile(chart, path.with_suffix(".png"))
        return list(paths.values())

    def _files(self) -> list[Path]:
        return [
            path for pattern in (*_FILES, f"{_TIMES}*.json", f"{_TIMES}*.png") for path in self.folder.glob(pattern)
        ]

    def _clear(self) -> None:
        for path in self._files():
            path.unlink()
