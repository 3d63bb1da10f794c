"""`rlsched export`."""

from pathlib import Path
from typing import Annotated

import typer

from rlsched.cli.common import TargetName, Tuned


def export(
    workload: Tuned,
    out: Annotated[Path, typer.Option(help="The folder to write into.")] = Path("."),
    name: Annotated[str, typer.Option(help="Of the files, and the start of each C function's.")] = "kernel",
    target: TargetName = "auto",
) -> None:
    """Write a tuned kernel to run without rlsched: a C header, and an object file or CUDA source."""
    from rlsched.tuning.explain import find_tuned

    for path in find_tuned(workload, target).export(out, name):
        print(path)
