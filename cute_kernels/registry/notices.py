"""Says on standard error that kernels are being compiled, so that a cold start does not look like a hang."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_on_demand = itertools.count(1)


@contextmanager
def compiling_many(count: int, arch: str, registry: Path) -> Iterator[Callable[[int], None]]:
    """Announces a batch of kernels. Yields a function to call with the number that are done."""
    _say(f"compiling {count} kernel{'s' * (count != 1)} for {arch}; later runs will find them in {registry}")
    with _status_line() as show:
        show(f"compiled 0 of {count}")
        yield lambda done: show(f"compiled {done} of {count}")


@contextmanager
def compiling_one(arch: str, registry: Path) -> Iterator[None]:
    """For a call that misses. How many more will follow is unknown, so a log gets one line for them all."""
    _say_once(f"compiling kernels for {arch} as calls need them; later runs will find them in {registry}")
    with _status_line() as show:
        show(f"compiling kernel {next(_on_demand)}")
        yield


@contextmanager
def _status_line() -> Iterator[Callable[[str], None]]:
    """A line that only a terminal shows. Each text overwrites the last, and the end of the block erases it."""
    erase = "\r\x1b[K"
    try:
        yield lambda text: _write(f"{erase}cute_kernels: {text}", only_to_terminal=True)
    finally:
        _write(erase, only_to_terminal=True)


def _say(text: str) -> None:
    _write(f"cute_kernels: {text}\n")


_say_once = functools.cache(_say)


def _write(text: str, only_to_terminal: bool = False) -> None:
    with suppress(AttributeError, OSError, ValueError):  # a daemon's standard error may be None, broken or closed
        if not only_to_terminal or sys.stderr.isatty():
            sys.stderr.write(text)
            sys.stderr.flush()
