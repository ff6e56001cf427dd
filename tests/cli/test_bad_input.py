"""Misplaced files, and names that a shell or a terminal would misread."""

import json
import os
import shutil
import subprocess
from itertools import permutations
from pathlib import Path

import pytest

from cute_kernels import planning
from cute_kernels.registry import Registry, Tuned, files
from tests.registry.support import ARCH, GPU, PROBLEM, TASK, gemm_spec, snapshot

from .test_commands import LAYER


@pytest.fixture
def documents(run, compiled, registry):
    run(f"precompile {LAYER}")
    registry.tunings.put(Tuned(TASK, ARCH, GPU.sm_count, planning.plan(TASK, GPU).choice, 10.0, 12.0))
    return {
        "kernel": registry.entries.folder(gemm_spec(), ARCH) / "kernel.json",
        "request": next(registry.requests.scan())[0],
        "tuned": next(registry.tunings.scan())[0],
    }


@pytest.mark.parametrize(("source", "target"), list(permutations(["kernel", "request", "tuned"], 2)))
def test_a_file_copied_over_one_of_another_kind_is_damage(run, documents, source, target):
    shutil.copy(documents[source], documents[target])
    found = run("verify")
    assert found.status == 1 and found.out.count("is damaged") == 1
    assert [run(line).status for line in ("list", "prune", f"precompile {LAYER}", f"lookup {LAYER}")] == [0] * 4
    assert run("verify").status == (target == "tuned")  # only tuning replaces that


@pytest.mark.parametrize("kind", ["kernel", "request", "tuned"])
def test_no_missing_or_mistyped_field_crashes_a_reader(registry, documents, kind):
    path = documents[kind]
    whole = files.read_document(path)
    fields = whole.get("record", whole)
    variants = [{key: value for key, value in fields.items() if key != name} for name in fields]
    variants += [{**fields, name: wrong} for name in fields.keys() - {"format"} for wrong in (None, 5, "x", [], {})]
    damaged = 0
    for variant in variants:
        path.write_bytes(files.encode_document(variant if kind == "kernel" else {"record": variant}))
        damaged += len(registry.unusable_records()) + sum(entry.state != "ok" for entry in registry.entries)
    assert damaged > len(variants) / 2


def test_the_files_that_macos_adds_to_a_copy_are_ignored(run, registry, documents):
    before = run("verify")
    for path in list(registry.path.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    copied = snapshot(registry.path)
    assert run("verify") == before and before.status == 0
    assert "Removed 0 entries" in run("prune").out and snapshot(registry.path) == copied


@pytest.mark.parametrize("command", ["list", "verify", "prune", f"lookup {LAYER}", f"precompile {LAYER}"])
@pytest.mark.parametrize(
    ("path", "message"),
    [("~nouser/x", "~nouser/x is in a home folder"), ("n" * 300, "too long"), (f"{__file__}/x", "Not a directory")],
    ids=["home", "long", "in a file"],
)
def test_an_impossible_registry_is_bad_input(run, monkeypatch, command, path, message):
    monkeypatch.setenv("CUTE_KERNELS_REGISTRY", path)
    for result in (run(command), run(f"{command} --registry '{path}'")):
        assert result.status == 2 and message in result.err


@pytest.mark.parametrize("name", ["~nouser/x", "n" * 300], ids=["home", "long"])
def test_an_impossible_workload_is_bad_input(run, name):
    assert run(f"lookup {name}").status == 2


def test_from_python_a_registry_with_too_long_a_name_is_empty(tmp_path):
    assert "not in the registry" in Registry(tmp_path / ("n" * 300)).lookup(PROBLEM).reason


@pytest.mark.parametrize("name", ["-a.json", "\x1b[2J\a\r1.json", "it's\n\\n é\u202e.json", os.fsdecode(b"\xff.json")])
def test_a_suggested_command_is_safe_to_show_and_works_in_a_shell(run, compiled, monkeypatch, tmp_path, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUTE_KERNELS_REGISTRY", f"kernels of {name}")
    Path(name).write_text(json.dumps({"layers": [{"op": "linear", "input": [64, 64], "weight": [64, 64]}]}))
    missed = run(["lookup", "--", name])
    assert missed.status == 1 and (missed.out + missed.err).replace("\n", "").isprintable()
    command = missed.out.splitlines()[-1].partition(": ")[2]
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"]).split(b"\0")[1:-1]
    assert run([*map(os.fsdecode, words)]).status == run(["lookup", "--", name]).status == 0
