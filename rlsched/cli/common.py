"""What the commands share."""

from typing import Annotated

import typer

Spec = Annotated[str, typer.Argument(help="A spec string, such as matmul:m=512,n=512,k=512. See `rlsched ops`.")]
TargetName = Annotated[str, typer.Option(help="auto, cpu, cpu:avx2,threads=1, cuda, cuda:1 or cuda:sm_90.")]
