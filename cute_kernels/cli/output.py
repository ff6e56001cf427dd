"""What the commands print, and how they fail."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..registry import Registry
from ..registry.build import BuildError
from ..registry.files import Unusable
from ..registry.sources import SourcesChanged

_UNWRAPPED = 1000  # columns, for a pipe or a file


class Failure(Exception):
    """Ends a command with a message and no traceback."""

    status = 1


class BadInput(Failure):
    status = 2


class _EscapingConsole(Console):
    """Escapes unprintable characters, since file names and contents may hold terminal control codes or invalid text."""

    def render_str(self, text: str, **options: Any) -> Text:
        shown = (letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)
        return super().render_str("".join(shown), **options)


def console(stderr: bool = False) -> Console:
    """A console with markup off, since paths and shapes hold brackets."""
    created = _EscapingConsole(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not created.is_terminal:
        created.width = _UNWRAPPED
    return created


def say(text: str) -> None:
    console().print(text, soft_wrap=True)


def complain(text: str) -> None:
    console(stderr=True).print(text, soft_wrap=True)


def table(*columns: str, numeric: Iterable[str] = ()) -> Table:
    created = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        created.add_column(column, justify="right" if column in numeric else "left", overflow="fold")
    return created


@contextmanager
def ending_on_failure() -> Iterator[None]:
    try:
        yield
    except (Failure, SourcesChanged) as error:
        complain(f"error: {error}")
        sys.exit(error.status if isinstance(error, Failure) else Failure.status)


@contextmanager
def writing_to(registry: Registry) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(f"cannot write to the registry {registry.path}: {error.strerror or error}") from error
    except (Unusable, BuildError) as error:
        raise Failure(str(error)) from error


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count} {singular if count == 1 else plural or singular + 's'}"
