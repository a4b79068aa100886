"""The `hooked-tabular` command. Heavy imports wait until a command runs."""

import sys
import warnings
from typing import Annotated

import typer

from hooked_tabular import __version__
from hooked_tabular.cli import influence, inspection, models, studies
from hooked_tabular.cli.options import with_groups
from hooked_tabular.errors import HookedTabularError

app = typer.Typer(
    help="Study what happens inside tabular foundation models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (inspection.inspect, influence.influence, *studies.COMMANDS, *models.COMMANDS):
    app.command()(with_groups(command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hooked-tabular {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """The options that come before any command."""


def main() -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
        try:
            app()
        except HookedTabularError as error:
            sys.exit(f"Error: {error}")
