"""A pytest plugin, so that a kernel that hangs or faults costs one test, and a killed run keeps its failures."""

import faulthandler
import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

PATIENCE = "CUTE_KERNELS_TEST_PATIENCE"  # seconds
_output = 2
_is_worker = False  # of xdist, whose controller gets the same reports


def pytest_configure(config: pytest.Config) -> None:
    global _output, _is_worker
    _is_worker = hasattr(config, "workerinput")
    _output = os.dup(2)  # pytest's capture is suspended here, and will take over descriptor 2 during tests


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol() -> Generator[None, Any, Any]:
    if patience := os.environ.get(PATIENCE):
        faulthandler.dump_traceback_later(float(patience), exit=True, file=_output)
    try:
        return (yield)
    finally:
        if _gpu_is_lost():
            os.write(_output, b"\nThe GPU's context is lost, so this process ends.\n")
            os._exit(1)
        faulthandler.cancel_dump_traceback_later()


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _show(report)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    _show(report)


def _show(report: pytest.TestReport | pytest.CollectReport) -> None:
    if report.failed and not _is_worker:
        os.write(_output, f"\n--- {report.nodeid}\n{report.longreprtext[-4000:]}\n".encode())


def _gpu_is_lost() -> bool:
    """After a kernel's fault, every later call in the process fails too."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
