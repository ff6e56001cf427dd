import pytest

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


def test_an_unknown_workload(capsys):
    assert status_of("resnet51") == 2
    assert "resnet51: no such file" in capsys.readouterr().err
