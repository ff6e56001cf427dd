"""What the runner does with steps that pass, fail, hang and lose the GPU. The steps are stand-ins that use none."""

import json
import math
import re
import sys
import time

import pytest

from tools.hardware import record, runner, steps
from tools.hardware.record import Record
from tools.measuring.results import CHECKOUT, BadInput

HEADER = {"gpu": "NVIDIA H100 80GB HBM3", "commit": "abc", "rehearsal": False}
PASSES = "def test_passes(): pass\n"
FAILS = "def test_fails(): assert 'left' == 'right'\n"
HANGS = "def test_hangs(): __import__('time').sleep(600)\n"
LOSES_THE_GPU = """
def test_faults():
    import sys, types
    def synchronize(): raise RuntimeError
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
    assert not "an illegal address"
"""
BENCHMARK = """
import json, pathlib, sys
results, statuses = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])
data = json.loads(results.read_text()) if results.exists() else json.loads(sys.argv[3])
data["layers"].append({})
results.write_text(json.dumps(data))
sys.exit(statuses[len(data["layers"]) - 1])
"""


@pytest.fixture
def run(tmp_path):
    def run_steps(*given, again=False, seconds=math.inf, rehearsal=False):
        kept = Record(tmp_path / "results")
        kept.begin(HEADER | {"rehearsal": rehearsal}, tmp_path / "none", restart=False)
        runner.Runner({"workloads": []}, kept, tmp_path, time.monotonic() + seconds).run(given, again)
        return kept

    return run_steps


@pytest.fixture
def step(tmp_path):
    def make(name, source, **options):
        path = tmp_path / f"test_{name}.py"
        path.write_text(source)
        return steps.Tests(name, (str(path),), **{"timeout": 120, "workers": 0, **options})

    return make


def test_a_hang_or_a_fault_costs_one_test(run, step):
    kept = run(step("mixed", HANGS + LOSES_THE_GPU + PASSES, workers=1, patience=2))
    log = kept.log.read_text()
    assert kept.outcome("mixed") == "FAILED" and "1 passed" in kept.data["steps"][0]["detail"]
    assert "in test_hangs" in log and "an illegal address" in log and "context is lost" in log


def test_a_step_that_hangs_costs_one_step_and_failures_are_published(run, step, tmp_path, monkeypatch):
    given = step("hung", HANGS, timeout=1), step("wrong", FAILS), step("right", PASSES)
    kept = run(*given)
    assert [kept.outcome(one.name) for one in given] == ["FAILED", "FAILED", "passed"]
    assert "'left' == 'right'" in kept.log.read_text()
    assert run(*given).data == kept.data and kept.log.read_text().count("\n$ ") == 3

    monkeypatch.setattr(record, "PUBLISHED", tmp_path / "published")
    path = kept.publish()
    failures = {row["key"]: row["error"] for row in json.loads(path.read_text())["failures"]}
    assert path.name == "h100-80gb-hbm3.json" and failures == {
        "step/hung": "timed out after 1 s",
        "step/wrong": "1 failed",
    }
    assert run(step("wrong", PASSES), again=True).outcome("wrong") == "passed"
    with pytest.raises(BadInput, match="--restart"):
        kept.begin(HEADER | {"commit": "def"}, tmp_path / "none", restart=False)


def test_a_rehearsal_cannot_import_what_a_gpu_host_may_lack(run, step):
    source = "import pytest\n@pytest.mark.parametrize('name', ['cutlass', 'typer', 'hypothesis'])\n"
    source += "def test_absent(name): pytest.raises(ImportError, __import__, name)\n"
    assert run(step("absent", source), rehearsal=True).data["steps"][0]["detail"] == "3 passed"


def test_a_failed_smoke_test_ends_the_run(run, step):
    assert run(step("smoke", FAILS), step("next", PASSES)).outcome("next") is None


def test_a_step_that_the_budget_cuts_short_runs_again(run, step):
    assert run(step("cut", HANGS), seconds=10).outcome("cut") is None
    assert run(step("cut", HANGS, timeout=4), seconds=runner.GRACE_SECONDS + 1).outcome("cut") == "unfinished"
    assert run(step("cut", PASSES)).outcome("cut") == "passed"


def test_the_sanitizers_verdict_counts(run, step, monkeypatch):
    monkeypatch.setattr(runner, "SANITIZER", ("no-such-sanitizer",))
    assert run(step("absent", PASSES, sanitized=True)).outcome("absent") == "skipped"
    monkeypatch.setattr(runner, "SANITIZER", ("sh", "-c", '"$@"; echo "========= ERROR SUMMARY: 2 errors"; exit 9', ""))
    row = run(step("errors", PASSES, sanitized=True)).data["steps"][-1]
    assert (row["outcome"], row["detail"]) == ("FAILED", "1 passed; ERROR SUMMARY: 2 errors")


@pytest.mark.parametrize(
    ("statuses", "outcome"), [([0], "passed"), ([3], "unfinished"), ([1, 1, 4], "FAILED"), ([1] * 4, "FAILED")]
)
def test_the_benchmark_is_started_again_after_a_crash(run, monkeypatch, statuses, outcome):
    def command(self, step, budget):
        empty = HEADER | {"planned": {}, "failures": [], "models": [], "layers": []}
        return [sys.executable, "-c", BENCHMARK, str(self.record.benchmark), json.dumps(statuses), json.dumps(empty)]

    monkeypatch.setattr(runner.Runner, "_benchmark", command)
    kept = run(steps.Timings("timed", "bare", 120))
    assert kept.outcome("timed") == outcome and len(kept.combined()["layers"]) == len(statuses)


def test_every_step_names_tests_that_exist():
    for selected in (each for one in steps.STEPS if isinstance(one, steps.Tests) for each in one.selection):
        path, _, test = selected.partition("::")
        assert (CHECKOUT / path).exists() and (not test or re.search(rf"def {test}\(", (CHECKOUT / path).read_text()))
