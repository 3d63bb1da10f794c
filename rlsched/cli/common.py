"""What the commands share."""

import os
import pkgutil
import sys
from typing import Annotated, Any

import typer

from rlsched.errors import Error

Spec = Annotated[str, typer.Argument(help="A spec string, such as matmul:m=512,n=512,k=512. See `rlsched ops`.")]
TargetName = Annotated[str, typer.Option(help="auto, cpu, cpu:avx2,threads=1, cuda, cuda:1 or cuda:sm_90.")]
Tuned = Annotated[str, typer.Argument(help="A saved kernel's file, or a spec string: tuned, or for an absent GPU.")]
Cluster = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Build and time on this Ray cluster.")]


def imported(name: str, what: str) -> Any:
    """The user's own `module:name`. The module may be in the current folder."""
    sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise Error(f"cannot import {name!r} ({error!r}); give module:name of {what}") from error
