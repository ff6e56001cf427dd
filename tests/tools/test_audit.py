from collections import Counter
from typing import NamedTuple

import pytest

from cute_kernels import LinearProblem
from cute_kernels.epilogue import ACCUMULATOR as Y
from cute_kernels.epilogue import MEAN, Result
from cute_kernels.registry import Registry
from cute_kernels.registry.build import Kernel
from cute_kernels.workloads import Layer, Workload
from tools import audit
from tools.command import run_command
from tools.sass import rules, slowness

pytest.importorskip("cutlass")

LAYER = ["--op", "conv", "--input", "2,64,7,9", "--weight", "64,64,3,3", "--arch", "sm_90a", "--jobs", "1"]
NORM = Result(Y, "bfloat16", "channels", Y - MEAN)


def status_of(*arguments):
    with pytest.raises(SystemExit) as ending:
        run_command(audit.audit, arguments)
    return ending.value.code


def test_a_table_and_the_exit_status(capsys, monkeypatch):
    assert status_of(*LAYER, "--sample", "1") == 0
    (row,) = (line.split() for line in capsys.readouterr().out.splitlines() if "im2col2d" in line)
    assert (row[0], row[2], row[3], row[-1], len(row)) == ("sm_90a", "168", "0", "kept", 11)

    monkeypatch.setattr(rules, "REGISTER_FILE", 60_000)
    assert status_of(*LAYER, "--sample", "1") == 1
    printed = capsys.readouterr()
    assert "BROKEN" in printed.out and "im2col2d" in printed.err and "registers: 64512" in printed.err


@pytest.mark.slow
def test_a_kernel_that_cannot_keep_up_with_its_prediction_is_flagged(capsys, monkeypatch):
    layer = ["--op", "conv", "--input", "8,64,56,56", "--weight", "64,64,1,1", "--arch", "sm_90a", "--jobs", "1"]
    assert status_of(*layer) == 0
    assert "slow:" not in capsys.readouterr().err

    monkeypatch.setattr(slowness.planning, "predicted_seconds", lambda *_: 1e-8)
    monkeypatch.setattr(slowness, "SLOW_SECONDS", 0)
    assert status_of(*layer) == 0
    assert "slow: sm_90a gemm" in capsys.readouterr().err


@pytest.mark.slow
def test_a_narrow_float16_layer_on_sm_100(capsys):
    layer = ["--op", "conv", "--input", "2,32,128,128,128", "--weight", "3,32,1,1,1", "--dtype", "float16"]
    assert status_of(*layer, "--backward", "--arch", "sm_100a", "--jobs", "1") == 0
    assert "x8x" in capsys.readouterr().out


def test_only_the_sample_is_compiled(tmp_path, capsys):
    assert status_of(*LAYER, "--backward", "--sample", "1", "--registry", str(tmp_path)) == 0
    assert "Audited 1 kernel: 0 faults" in capsys.readouterr().out
    assert len([*Registry(tmp_path).entries]) == 1 and not [*Registry(tmp_path).requests]


class Spec(NamedTuple):
    name: str
    family: str = "gemm"


def test_a_sample_follows_its_seed_and_is_shared_among_architectures():
    counts = {"a": 200, "b": 20, "c": 2}
    kernels = [Kernel(Spec(f"gemm_{tile}x8"), arch) for arch, count in counts.items() for tile in range(count)]
    sample = audit.sample_of(kernels, 12, seed=0)
    assert Counter(kernel.arch for kernel in sample) == {"a": 5, "b": 5, "c": 2}
    assert sample == audit.sample_of(kernels[::-1] * 2, 12, seed=0) != audit.sample_of(kernels, 12, seed=1)
    assert len({*sample} - {*audit.sample_of([*kernels, Kernel(Spec("gemm_1x1"), "a")], 12, seed=0)}) <= 1
    assert sorted(audit.sample_of(kernels, 1000, seed=0)) == sorted(kernels)


def test_a_small_sample_has_each_rare_feature():
    rare = ["gemm_bfloat16_8x8_norm", "gemm_float16_8x8", "gemm_float32_8x8", "halo_prologue"]
    kernels = [Kernel(Spec(name), "a") for name in [*(f"gemm_bfloat16_{tile}x8" for tile in range(200)), *rare]]
    assert sorted(kernel.spec.name for kernel in audit.sample_of(kernels, 4, seed=0)) == rare


def test_a_spill_fails_the_audit(tmp_path, capsys, monkeypatch):
    Workload([Layer(LinearProblem((40, 64), (48, 64), epilogue=(NORM,)))]).save(tmp_path / "layer.json")
    monkeypatch.setattr(rules, "RULES", [lambda kernel: ["spills: 8 bytes"]])
    assert status_of(str(tmp_path / "layer.json"), "--sample", "1", "--jobs", "1") == 1
    printed = capsys.readouterr()
    assert "BROKEN" in printed.out and "spills: 8 bytes" in printed.err


@pytest.mark.slow
def test_a_model_s_kernels_are_those_that_the_backend_selects(capsys, monkeypatch):
    """Of the estimated models only the SD UNet has a gate, and tracing all of it takes too long for CI."""
    from diffusers.models.attention import FeedForward

    from tools.library_models import CASES, Case

    monkeypatch.setitem(CASES, "feed_forward", Case(lambda: FeedForward(320), [(8, 4096, 320)]))
    assert status_of("--models", "feed_forward", "--arch", "sm_90a,sm_100a,sm_120a", "--sample", "6") == 0
    assert capsys.readouterr().out.count("_gated") == 3
    assert status_of("--models", "llama_mpl") == 2
    assert "there is no model llama_mpl" in capsys.readouterr().err


def test_an_unknown_workload(capsys):
    assert status_of("resnet51") == 2
    assert "resnet51: no such file" in capsys.readouterr().err
