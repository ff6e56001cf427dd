"""A pytest plugin, so that a kernel that hangs or faults costs one test, and every test is accounted for."""

import faulthandler
import os
import sys
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from . import ledger
from .ledger import REFUSAL

PATIENCE = "CUTE_KERNELS_TEST_PATIENCE"  # seconds
STEP = "CUTE_KERNELS_TEST_STEP"
_SETTLED = "has an outcome from an earlier process"


def pytest_configure(config: pytest.Config) -> None:
    kept = ledger.Ledger(Path(os.environ[ledger.VARIABLE]), os.environ[STEP])
    output = os.dup(2)  # pytest's capture is suspended here, and will take over descriptor 2 during tests
    config.pluginmanager.register(Watchdog(kept, output))
    if not hasattr(config, "workerinput"):  # xdist's controller gets the same reports, and one for each crash
        config.pluginmanager.register(Clerk(kept, output))


class Watchdog:
    """Skips the tests that already have an outcome, and ends the process when a test hangs or loses the GPU."""

    def __init__(self, kept: ledger.Ledger, output: int) -> None:
        self._ledger, self._output = kept, output
        self._settled = {test for test, state in kept.states().items() if state not in ledger.OPEN}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        # Not left out of the collection, since xdist wants a new worker to collect what the first ones did.
        if item.nodeid in self._settled:
            pytest.skip(_SETTLED)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._ledger.note(ledger.RUNNING, item.nodeid)
        if patience := os.environ.get(PATIENCE):
            faulthandler.dump_traceback_later(float(patience), exit=True, file=self._output)
        try:
            return (yield)
        finally:
            if _gpu_is_lost():
                self._ledger.note(ledger.FAILED, item.nodeid)
                os.write(self._output, b"\nThe GPU's context is lost, so this process ends.\n")
                os._exit(1)
            faulthandler.cancel_dump_traceback_later()


class Clerk:
    """Writes outcomes to the ledger, and failures to the log, as they happen."""

    def __init__(self, kept: ledger.Ledger, output: int) -> None:
        self._ledger, self._output = kept, output

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.pytest_xdist_node_collection_finished([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        known = self._ledger.states()
        self._ledger.note(ledger.WAITING, *(test for test in ids if test not in known))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and report.when == "call":
            self._ledger.note(ledger.PASSED, report.nodeid)
        self.pytest_collectreport(report)

    def pytest_collectreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed:
            self._ledger.note(ledger.FAILED, report.nodeid)
            os.write(self._output, f"\n--- {report.nodeid}\n{report.longreprtext[-4000:]}\n".encode())
        elif report.skipped and _SETTLED not in report.longreprtext:
            self._ledger.note(ledger.BLOCKED if REFUSAL in report.longreprtext else ledger.SKIPPED, report.nodeid)


def _gpu_is_lost() -> bool:
    """After a kernel's fault, every later call in the process fails too."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
