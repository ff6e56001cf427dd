from collections import Counter

import pytest

from cute_kernels.registry import Registry
from cute_kernels.registry.build import Kernel
from tools import audit
from tools.sass import rules

pytest.importorskip("cutlass")

LAYER = ["--op", "conv", "--input", "2,64,7,9", "--weight", "64,64,3,3", "--arch", "sm_90a", "--jobs", "1"]


def status_of(*arguments):
    with pytest.raises(SystemExit) as ending:
        audit.main([*arguments])
    return ending.value.code


def test_a_table_and_the_exit_status(capsys, monkeypatch):
    assert status_of(*LAYER) == 0
    (row,) = (line.split() for line in capsys.readouterr().out.splitlines() if "im2col2d" in line)
    assert (row[0], row[2], row[3], row[-1], len(row)) == ("sm_90a", "168", "0", "kept", 9)

    monkeypatch.setattr(rules, "REGISTER_FILE", 60_000)
    assert status_of(*LAYER) == 1
    printed = capsys.readouterr()
    assert "BROKEN" in printed.out and "im2col2d" in printed.err and "registers: 64512" in printed.err


def test_a_narrow_float16_layer_on_sm_100(capsys):
    layer = ["--op", "conv", "--input", "2,32,128,128,128", "--weight", "3,32,1,1,1", "--dtype", "float16"]
    assert status_of(*layer, "--backward", "--arch", "sm_100a", "--jobs", "1") == 0
    assert "x8x" in capsys.readouterr().out


def test_only_the_sample_is_compiled(tmp_path, capsys):
    assert status_of(*LAYER, "--backward", "--sample", "1", "--registry", str(tmp_path)) == 0
    assert "Audited 1 kernel: 0 faults" in capsys.readouterr().out
    assert len([*Registry(tmp_path).entries]) == 1 and not [*Registry(tmp_path).requests]


def test_a_sample_follows_its_seed_and_is_shared_among_architectures():
    kernels = [Kernel(number, arch) for arch, count in (("a", 200), ("b", 20), ("c", 2)) for number in range(count)]
    sample = audit.sample_of(kernels, 12, seed=0)
    assert Counter(kernel.arch for kernel in sample) == {"a": 5, "b": 5, "c": 2}
    assert sample == audit.sample_of(kernels[::-1] * 2, 12, seed=0) != audit.sample_of(kernels, 12, seed=1)
    assert len({*sample} - {*audit.sample_of([*kernels, Kernel("new", "a")], 12, seed=0)}) <= 1
    assert sorted(audit.sample_of(kernels, 1000, seed=0)) == sorted(kernels)


def test_an_unknown_workload(capsys):
    assert status_of("resnet51") == 2
    assert "resnet51: no such file" in capsys.readouterr().err
