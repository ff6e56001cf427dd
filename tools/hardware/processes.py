"""Runs one command with a time limit, and keeps what it prints."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..measuring.results import CHECKOUT

GRACE_SECONDS = 5  # between the interrupt and the kill


class Ending(NamedTuple):
    status: int | None  # None if it ran out of time
    output: str


def run_logged(command: Sequence[str], environment: Mapping[str, str], timeout: float | None, log: Path) -> Ending:
    """Output goes straight to the log, so it survives whatever ends the run. No child of the command outlives it."""
    with log.open("ab") as file:
        file.write(f"\n$ {' '.join(command)}\n".encode())
        file.flush()
        start = file.tell()
        process = subprocess.Popen(
            command, cwd=CHECKOUT, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file, process_group=0
        )
    status = None
    try:
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(timeout)
    finally:
        for ending in (signal.SIGINT, signal.SIGKILL):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, ending)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
    return Ending(status, log.read_bytes()[start:].decode(errors="replace"))
