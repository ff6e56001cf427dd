import shlex
from typing import NamedTuple

import pytest

from cute_kernels.cli import main, selection
from tests.registry.support import compiled, registry  # noqa: F401


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(registry, capsys, monkeypatch):  # noqa: F811
    """Runs a command line in this process, on an empty default registry and as if there were no GPU."""
    monkeypatch.setattr(selection, "local_gpu", lambda: None)

    def run(line):
        with pytest.raises(SystemExit) as ended:
            main(shlex.split(line.strip().removeprefix("cute-kernels ")) if isinstance(line, str) else line)
        return Result(ended.value.code, *capsys.readouterr())

    return run
