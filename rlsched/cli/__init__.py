"""The command line: thin commands over the Python API. Each imports what it needs, so that `--help` is quick."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import rlsched
from rlsched.cli import evaluate, export, inspect, model, records, train, tune
from rlsched.errors import Error

app = typer.Typer(
    help="A reinforcement-learning scheduler for tensor programs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_TUNING = (tune.tune, model.model, train.train, evaluate.evaluate)
for command in (*_TUNING, inspect.show, export.export, inspect.ops, inspect.doctor):
    app.command()(command)
app.add_typer(records.app, name="records")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"rlsched {rlsched.__version__}")
        raise typer.Exit()


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="rlsched")
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
