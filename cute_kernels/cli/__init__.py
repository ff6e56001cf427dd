"""The `cute-kernels` command."""

from collections.abc import Sequence
from typing import Annotated

import typer

from .. import __version__
from . import check, lookup, maintenance, precompile, tune
from .output import ending_on_failure, say

app = typer.Typer(
    help="Compile convolution and linear kernels ahead of time, and find them by shape.",
    epilog="Exit status: 0 fine; 1 a miss, a damaged entry, a failed build or a failed check; 2 bad input or no GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("precompile")(precompile.precompile)
app.command("lookup")(lookup.lookup)
app.command("check")(check.check)
app.command("tune")(tune.tune)
app.command("list")(maintenance.list_entries)
app.command("verify")(maintenance.verify)
app.command("prune")(maintenance.prune)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"cute-kernels {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version and exit.")] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    """Always ends in SystemExit."""
    with ending_on_failure():
        app(arguments, prog_name="cute-kernels")
