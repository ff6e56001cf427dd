"""Which driver launches go to."""

from collections.abc import Iterator
from contextlib import contextmanager

from .driver import Driver

_installed: Driver | None = None


def active_driver() -> Driver:
    global _installed
    if _installed is None:
        from .cuda import CudaDriver

        _installed = CudaDriver()
    return _installed


@contextmanager
def use_driver(driver: Driver) -> Iterator[None]:
    """Sends every thread's launches to `driver`; autograd runs on threads of its own."""
    global _installed
    previous, _installed = _installed, driver
    try:
        yield
    finally:
        _installed = previous
