"""`rlsched tune`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

import rlsched
from rlsched.cli.common import Cluster, Spec, TargetName
from rlsched.errors import Error
from rlsched.files import check_versioned_overwrite
from rlsched.tuning.progress import duration, progress_bar


def tune(
    workload: Spec,
    target: TargetName = "auto",
    trials: Annotated[int, typer.Option(help="The most kernels to measure, resumed ones included; 0 times none.")] = 32,
    seconds: Annotated[float | None, typer.Option(help="A wall-clock budget.")] = None,
    strategy: Annotated[str, typer.Option(help="policy, greedy, evolutionary or random.")] = "policy",
    policy: Annotated[Path | None, typer.Option(help="A training run's folder, or analytic.")] = None,
    seed: int = 0,
    save: Annotated[Path | None, typer.Option(help="Write the kernel here, for rlsched.load.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    ray: Cluster = None,
) -> None:
    """Find a fast, checked kernel for a workload."""
    if save and not save.expanduser().parent.is_dir():
        raise Error(f"cannot write {save}: there is no folder {save.parent}; make it, or save elsewhere")
    if save:
        from rlsched.runtime.kernel import FORMAT

        check_versioned_overwrite(save.expanduser(), FORMAT)  # Now, and not after a long search.
    try:
        with progress_bar() as bar:
            task = bar.add_task("tuning", total=trials)
            kernel = rlsched.tune(
                workload,
                target=target,
                trials=trials,
                seconds=seconds,
                strategy=strategy,
                policy=policy,
                seed=seed,
                ray=ray,
                progress=lambda done: bar.update(task, completed=done),
            )
    except KeyboardInterrupt as interrupt:
        state = "".join(getattr(interrupt, "__notes__", ["the search had not begun"]))
        print(f"interrupted: {state}; the same command resumes", file=sys.stderr)
        raise typer.Exit(130) from None
    if save:
        kernel.save(save)
    report = kernel.report
    if as_json:
        print(json.dumps(report))
        return
    print(f"{report['workload']} on {report['target']}: {duration(kernel.latency) if kernel.latency else 'not timed'}")
    failures = "".join(f", {count} x {kind}" for kind, count in report["failures"].items())
    print(f"{report['trials']} trials ({report['measured']} new{failures}) in {report['tune_seconds']:.1f} s")
    if report["stalled"]:
        print(f"{report['stalled']} were not stored, as other work took the cores while they were timed")
    print(f"guided by: {report['strategy']}")
    if report["guide"] != report["strategy"]:
        print(f"the kernel is a stored one, found by: {report['guide']}")
