"""`rlsched train`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import rlsched
from rlsched.cli.common import Cluster
from rlsched.cli.model import model_from
from rlsched.errors import Error
from rlsched.tuning.progress import progress_bar

if TYPE_CHECKING:
    from rlsched.agents.training.runs import Run
    from rlsched.ir.workload import Workload

_SHOWN = {
    "records": "{:.0f} kernels timed",
    "estimates": "{:.0f} modelled",
    "measured/per_second": "{:.1f} a second",
    "measured/reward": "reward {:+.2f}",
    "held_out/policy_over_random": "{:.2f}x random search",
}


def train(
    specs: Annotated[list[str] | None, typer.Argument(help="Your own spec strings to train on.")] = None,
    out: Annotated[Path, typer.Option(help="The run's folder. An existing run is resumed.")] = Path("runs/default"),
    suite: Annotated[str | None, typer.Option(help="matmul, all or gpu. Not needed with workloads.")] = None,
    workload: Annotated[list[str] | None, typer.Option(help="A spec string to train on; may be repeated.")] = None,
    file: Annotated[Path | None, typer.Option(help="A file of spec strings to train on, one a line.")] = None,
    held_out: Annotated[list[str] | None, typer.Option(help="A spec to evaluate on only; may be repeated.")] = None,
    target: Annotated[
        list[str] | None, typer.Option(help="As for tune; may be repeated. By default the run's own, or auto.")
    ] = None,
    start_from: Annotated[
        Path | None, typer.Option(help="The first weights: random, shipped, or a training run's.")
    ] = None,
    mode: Annotated[str | None, typer.Option(help="guided, or free for bare primitives.")] = None,
    minutes: Annotated[float, typer.Option(help="How long to train.")] = 10,
    learning: Annotated[float, typer.Option(help="The share of the time spent learning; 1 measures nothing.")] = 0.5,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A hyperparameter; may be repeated.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="By default the run's own, or 0.")] = None,
    model: Annotated[
        str | None,
        typer.Option(help="module:name of a function that returns (model, inputs), to train on its operators."),
    ] = None,
    ray: Cluster = None,
) -> None:
    """Train a policy and a cost model on real timings. Watch with `tensorboard --logdir runs`."""
    from rlsched.workloads.specs import read_specs

    operators, runner = _operators(model, target[0] if target else "auto", bool(ray)) if model else ([], None)
    own = [*(specs or ()), *(workload or ()), *(read_specs(file) if file else ()), *operators]
    if odd := [text for text in settings or () if "=" not in text]:
        raise Error(f"--set {odd[0]} has no value; write --set NAME=VALUE")
    given = {name.strip(): value for name, _, value in (text.partition("=") for text in settings or ())}
    try:
        with progress_bar() as bar:
            task = bar.add_task("starting", total=1)

            def show(run: "Run", activity: str, done: float) -> None:
                bar.update(task, description=f"{activity:10} {run.figures['records']:.0f} kernels", completed=done)
                if activity == "reporting":
                    print(_line(run), file=sys.stderr)

            options: dict[str, Any] = {
                "suite": suite,
                "held_out": held_out or (() if model and not suite else None),
                "runner": runner,
                "target": target,
                "learning": learning,
                "ray": ray,
            }
            options |= {"mode": mode, "settings": given}
            run = rlsched.train(out, own, start_from=start_from, minutes=minutes, seed=seed, progress=show, **options)
    except KeyboardInterrupt:
        print(f"interrupted: what was done is saved in {out}, and the same command resumes it")
        raise typer.Exit(130) from None
    if "held_out/policy_over_start" in run.figures:
        before, after = (run.figures[f"held_out/gflops_{name}"] for name in ("start", "policy"))
        where = "held-out" if run.held_out else "training"
        speeds = f"{before:.1f} GFLOP/s before, {after:.1f} after, {after / before:.2f}x"
        print(f"greedy kernels on {where} workloads: {speeds}")
    how = " on modelled times, with nothing measured" * run.is_modelled
    print(f"trained{how}: use it with `rlsched tune SPEC --policy {out}`")


def _line(run: "Run") -> str:
    """The greedy share is drawn as a bar, so that the lines make a curve."""
    figures = ", ".join(form.format(run.figures[tag]) for tag, form in _SHOWN.items() if tag in run.figures)
    if (share := run.figures.get("held_out/greedy_share")) is not None:
        figures = f"greedy share {share:.2f} {'#' * min(24, round(20 * share)):24} {figures}"
    return f"round {run.rounds:2}, {run.seconds / 60:4.1f} min: {figures}"


def _operators(name: str, target: str, is_remote: bool) -> "tuple[list[Workload], rlsched.Runner | None]":
    from rlsched.graph.training import operators_and_runner

    # Whether the weights fit the cache depends on the machine that times them, and this one is not a cluster's node.
    model = model_from(name)
    operators, runner = (rlsched.operators(*model), None) if is_remote else operators_and_runner(*model, target)
    if not operators:
        raise Error(f"the model from {name} has no operator that a kernel can compute; give one in float32")
    return operators, runner
