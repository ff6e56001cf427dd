"""The documented commands, with hosts that keep nothing. The steps are stand-ins that use no GPU."""

import json
import shutil
import sys

import pytest

from cute_kernels import LinearProblem
from cute_kernels.planning.plans import Choice
from cute_kernels.problems.tasks import Forward
from cute_kernels.registry import Registry, Tuned
from tools import gpu_check
from tools.hardware import bundle, record, runner, steps
from tools.hardware.ledger import Ledger
from tools.hardware.processes import Ending
from tools.measuring.results import Results, read_results

H100, H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"
STEPS = [steps.Tests("first", (), 60), steps.Timings("timed", "bare", 120), steps.Timings("rest", "bare", 0)]


class Host:
    """Runs out of time after two measurements, of the three that there are."""

    def __init__(self, gpu):
        self.gpu, self.done, self.tuned_on = gpu, [], set()

    def __call__(self, command, variables, timeout, log):
        with log.open("a") as file:
            print(self.gpu, file=file)
        if command[:3] == [sys.executable, "-m", "pytest"]:
            Ledger(log.with_name("tests.jsonl"), "first").note("passed", "test_it")
            self.done.append("tests")
            return Ending(0, "")
        options = dict(word.split("=") for word in command if "=" in word)
        header = {"gpu": self.gpu, "commit": options["--commit"], "rehearsal": False}
        results, registry = (
            Results(log.parent / options["--results"], header),
            Registry(variables["CUTE_KERNELS_REGISTRY"]),
        )
        self.tuned_on |= {tuned.device for tuned in registry.tunings}
        elsewhere = read_results(log.parent / options["--after"])["layers"] if "--after" in options else []
        for key in "abc":
            if not results.holds(key) and key not in [row["key"] for row in elsewhere]:
                if len({*self.done} - {"tests"}) == 2:
                    return Ending(3, "")
                self.done.append(key)
                row = {"workload": "net", "variant": "bare", "count": 1, "ours_us": 1, "torch_us": 1}
                results.put("layers", {"key": key, **row})
                task = Forward(LinearProblem((ord(key), 8), (8, 8)))
                registry.tunings.put(Tuned(task, "sm_90a", 132, Choice("gemm"), 1, 1, self.gpu))
        return Ending(0, "")


@pytest.fixture
def visit(tmp_path, monkeypatch):
    prepared = tmp_path / "check"
    manifest = {"arch": "sm_90a", "sm_count": 132, "steps": [step.name for step in STEPS], "workloads": [], "quota": 1}
    bundle.pack(prepared, Registry(tmp_path / "empty"), manifest)
    monkeypatch.setattr(gpu_check, "steps_named", lambda names: STEPS)

    def on_a_bare_host(gpu):
        host, there, back = Host(gpu), tmp_path / "host", tmp_path / "back"
        shutil.copytree(prepared, there / "check")
        with monkeypatch.context() as patch:
            patch.setattr(runner, "run_logged", host)
            patch.setattr(gpu_check, "local_gpu_name", lambda manifest: gpu)
            patch.setattr(record, "PUBLISHED", there / "published")
            host.status = gpu_check.main(["run", str(there / "check"), "--results", str(there / "out")])
        shutil.move(there / "out", back)
        shutil.rmtree(there)
        for path in back.iterdir():
            path.chmod(0o444)
        monkeypatch.setattr(record, "PUBLISHED", tmp_path / "published")
        assert gpu_check.main(["publish", str(back), "--resume", str(prepared)]) == 0
        shutil.rmtree(back)
        return host

    return on_a_bare_host


def published(tmp_path):
    files = [json.loads(path.read_text()) for path in (tmp_path / "published").iterdir()]
    return {data["gpu"]: "".join(row["key"] for row in data["layers"]) for data in files}


def test_a_second_machine_of_the_same_kind_goes_on(visit, tmp_path):
    first, second = visit(H100), visit(H100)
    assert (first.status, first.done, second.status, second.done) == (3, ["tests", "a", "b"], 0, ["c"])
    assert second.tuned_on == {H100} and published(tmp_path) == {H100: "abc"}
    assert all(path.stat().st_mode & 0o200 for path in (tmp_path / "check" / "results").iterdir())


def test_a_failed_measurement_counts_before_its_step_has_finished(visit, monkeypatch):
    put = Results.put
    monkeypatch.setattr(Results, "put", lambda self, section, row: put(self, "failures", row | {"error": "wrong"}))
    assert visit(H100).status == 4


def test_an_h200_goes_on_from_an_h100_and_their_times_stay_apart(visit, tmp_path):
    _, second = visit(H100), visit(H200)
    assert second.done == ["c", "a"]  # first what the H100 left of its step, and then the rest of its own
    assert second.tuned_on == {H200} and published(tmp_path) == {H100: "ab", H200: "ca"}
    steps = json.loads((tmp_path / "published" / "h200.json").read_text())["steps"]
    assert [(row["outcome"], row["gpu"]) for row in steps] == [("passed", H100), ("passed", H200), ("unfinished", H200)]

    third = visit(H100)
    assert (third.status, third.done, third.tuned_on) == (0, ["c"], {H100})
    assert {*(tmp_path / "check" / "results" / "log.txt").read_text().splitlines()} == {H100, H200}
