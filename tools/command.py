"""Runs a tool's function as a command."""

from collections.abc import Callable, Sequence

import typer

from cute_kernels.cli.output import ending_on_failure


def run_command(function: Callable[..., None], arguments: Sequence[str] | None = None) -> None:
    """Typer takes the options from the function's signature. Always ends in SystemExit."""
    command = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    command.command()(function)
    with ending_on_failure():
        command(arguments)
