"""The command line: thin commands over the Python API. Each imports what it needs, so that `--help` is quick."""

import sys
from collections.abc import Sequence

import typer

from rlsched.cli import evaluate, export, inspect, records, train, tune
from rlsched.errors import Error

app = typer.Typer(
    help="A reinforcement-learning scheduler for tensor programs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (tune.tune, train.train, evaluate.evaluate, inspect.show, export.export, inspect.ops, inspect.doctor):
    app.command()(command)
app.add_typer(records.app, name="records")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="rlsched")
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
