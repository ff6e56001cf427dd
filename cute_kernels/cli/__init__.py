"""The `cute-kernels` command."""

import sys
from collections.abc import Sequence

import typer

from . import lookup, maintenance, precompile, tune
from .output import Failure, complain

app = typer.Typer(
    help="Compile convolution and linear kernels ahead of time, and find them by shape.",
    epilog="Exit status: 0 fine; 1 a miss, a damaged entry or a failed build; 2 bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("precompile")(precompile.precompile)
app.command("lookup")(lookup.lookup)
app.command("tune")(tune.tune)
app.command("list")(maintenance.list_entries)
app.command("verify")(maintenance.verify)
app.command("prune")(maintenance.prune)


def main(arguments: Sequence[str] | None = None) -> None:
    """Always ends in SystemExit."""
    try:
        app(arguments, prog_name="cute-kernels")
    except Failure as failure:
        complain(f"error: {failure}")
        sys.exit(failure.status)
