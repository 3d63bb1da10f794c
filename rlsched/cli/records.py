"""`rlsched records`."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rlsched.errors import Error
from rlsched.tuning.progress import duration

if TYPE_CHECKING:
    from rlsched.measure.records import Records

app = typer.Typer(help="List, export, merge and prune stored trials.", rich_markup_mode=None)
_OTHER_FORMATS = (
    *(".csv", ".tsv", ".txt", ".md", ".html", ".xml", ".json", ".jsonl", ".ndjson", ".yaml", ".yml", ".sql", ".xls"),
    *(".xlsx", ".ods", ".parquet", ".arrow", ".feather", ".npy", ".npz", ".pkl", ".pt", ".zip", ".tar", ".gz", ".xz"),
)
Store = Annotated[Path | None, typer.Option(help="A records file; by default, the one that tune uses.")]
Match = Annotated[str, typer.Option(help="Only those whose workload's name or setting holds this text.")]


@contextlib.contextmanager
def _opened(path: Path | None, must_exist: bool = False) -> Iterator["Records"]:
    from rlsched.measure.records import Records

    if path and path.suffix.lower() in _OTHER_FORMATS and not (must_exist or path.expanduser().exists()):
        raise Error(
            f"records are written as SQLite, and not as {path.suffix}; name the file {path.with_suffix('.sqlite')}, "
            "or print a summary with `rlsched records list --json`"
        )
    with contextlib.closing(Records(path, must_exist=must_exist)) as records:
        yield records


@app.callback(invoke_without_command=True)
def _by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        show()


@app.command("list")
def show(
    store: Store = None,
    match: Match = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON array.")] = False,
) -> None:
    """One line for each workload and setting: its trials, how many failed, and the best time."""
    with _opened(store, must_exist=store is not None) as records:
        rows = records.summary(match)
    if as_json:
        return print(json.dumps([row._asdict() for row in rows]))
    for name, setting, trials, failed, best in rows:
        name, setting = (text if text.isprintable() else repr(text) for text in (name, setting))
        print(f"{name}  {trials} trials, {failed} failed, best {duration(best) if best else 'none'}  ({setting})")
    print(f"{sum(row.trials for row in rows)} trials in {records.path}")


@app.command()
def export(file: Path, store: Store = None, match: Match = "") -> None:
    """Copy trials into a new SQLite file, which `merge` reads on another machine."""
    if file.expanduser().exists():
        raise Error(f"{file} exists; give a new file, or add to it with `rlsched records merge --store {file}`")
    with _opened(store, must_exist=True) as source, _opened(file) as copy:
        print(f"{copy.merge(source, match)} trials were written to {file}")


@app.command()
def merge(files: list[Path], store: Store = None, match: Match = "") -> None:
    """Add the trials of other files. Those that the store already has keep their own times."""
    with contextlib.ExitStack() as stack:
        sources = [stack.enter_context(_opened(file, must_exist=True)) for file in files]
        records = stack.enter_context(_opened(store))
        for source in sources:
            print(f"{records.merge(source, match)} new trials from {source.path}")


@app.command()
def prune(
    keep: Annotated[int, typer.Option(min=0, help="How many of the fastest to keep, the winner first.")],
    store: Store = None,
    match: Match = "",
) -> None:
    """Delete failures and slower trials of each workload and setting, and give back the space."""
    with _opened(store, must_exist=True) as found, _opened(found.path) as records:
        print(f"{records.prune(keep, match)} trials were deleted")
