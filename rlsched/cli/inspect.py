"""`rlsched show`, `rlsched ops` and `rlsched doctor`."""

import importlib.metadata
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import rlsched
from rlsched.cli.common import TargetName, Tuned
from rlsched.errors import Error
from rlsched.tuning.progress import duration


def show(
    workload: Tuned,
    target: TargetName = "auto",
    policy: Annotated[Path | None, typer.Option(help="The training run whose confidence to show.")] = None,
    source: Annotated[bool, typer.Option(help="Print the generated source too.")] = True,
    phases: Annotated[bool, typer.Option(help="Print the lowered program after each pass.")] = False,
) -> None:
    """Print a tuned workload's loop nest, moves and source."""
    from rlsched.lower import steps
    from rlsched.schedule.trace import format_trace
    from rlsched.tuning.explain import describe_moves, describe_roofline, find_tuned
    from rlsched.tuning.tune import load_guide

    tuned = find_tuned(workload, target, policy)
    guide = load_guide(policy, tuned.target)
    timing = "not timed here" if tuned.latency is None else duration(tuned.latency)
    share = describe_roofline(tuned)
    print(f"{tuned.schedule.workload.name} on {tuned.target}: {timing}" + (f", {share}" if share else ""))
    sections = [
        ("loop nest", str(tuned.schedule)),
        ("moves", "\n".join([f"confidence of: {guide.name}", *describe_moves(tuned, guide)])),
        ("primitives", format_trace(tuned.schedule)),
    ]
    if phases:
        sections += [(f"after {name}", str(program)) for name, program in steps(tuned.schedule, tuned.target)]
    for title, text in sections + [("source", tuned.source)] * source:
        print(f"\n== {title} ==\n{text}")


def ops() -> None:
    """List the operators that spec strings can name, with an example of each."""
    from rlsched.workloads.operators import OPERATORS

    for name, operator in OPERATORS.items():
        print(f"{name}: {operator.summary}\n    {operator.example}")


def doctor() -> None:
    """Build and check a small kernel on each kind of device, and say what is missing."""
    from rlsched.measure.records import home
    from rlsched.targets.cuda import device_count, driver_version, install_advice, is_exclusive

    def works(target: str) -> str:
        kernel = rlsched.tune("row_sum:m=8,n=64", target=target, trials=0, strategy="random")
        return f"{kernel.report['target']} builds a kernel that gives the right result"

    def driver() -> str:
        if (version := driver_version()) is None:
            raise Error('no NVIDIA driver with a device was found; target="cuda:sm_90" still gives source')
        notes = [
            f"; cuda:{n} admits one process, so a program that holds tensors on it can tune only under MPS"
            for n in range(device_count())
            if is_exclusive(n)
        ]
        return f"CUDA {version[0]}.{version[1]}, devices: {device_count()}{''.join(notes)}"

    def cupy() -> str:
        try:
            return importlib.import_module("cupy").__version__
        except ImportError as error:
            cause = "not installed" if error.name == "cupy" else f"broken ({' '.join(str(error).split())[:300]})"
            raise Error(f"it is {cause}; {install_advice()}") from None

    def compiles() -> str:
        from rlsched.backends.cuda.nvrtc import compile_source

        compile_source('extern "C" __global__ void nothing() {}', "sm_80")
        return "compiles"

    for package in ("torch", "llvmlite", "gymnasium"):
        print(f"{package}: {importlib.metadata.version(package)}")
    print(f"records: {home()}")
    checks: dict[str, Callable[[], str]] = {
        "cpu": lambda: works("cpu"),
        "driver": driver,
        "cupy": cupy,
        "nvrtc": compiles,
        "cuda": lambda: works("cuda"),
    }
    for name, check in checks.items():
        try:
            print(f"{name}: {check()}")
        except Error as error:
            print(f"{name}: not usable: {error}")
            if name == "cpu":
                raise typer.Exit(1) from None
