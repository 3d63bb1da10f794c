"""`rlsched evaluate`."""

import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rlsched.cli.common import TargetName, imported
from rlsched.errors import Error, suggest
from rlsched.files import check_overwrite, read_versioned, sole_writer, starts_with, write_whole

if TYPE_CHECKING:
    from rlsched.evaluation.comparison import Method
    from rlsched.targets import Target

FORMAT = "rlsched evaluation"
FORMAT_VERSION = 1


def evaluate(
    specs: Annotated[list[str] | None, typer.Argument(help="Spec strings; by default, the test set.")] = None,
    file: Annotated[Path | None, typer.Option(help="A file of spec strings, one a line.")] = None,
    out: Annotated[Path, typer.Option(help="The results' folder. It is resumed.")] = Path("runs/evaluation"),
    policy: Annotated[Path | None, typer.Option(help="A training run's folder; by default, the package's.")] = None,
    method: Annotated[
        list[str] | None,
        typer.Option(help="A built-in method, a training run, or module:name of your strategy; may be repeated."),
    ] = None,
    target: TargetName = "auto",
    trials: Annotated[int, typer.Option(min=1, help="The most trials of each search.")] = 32,
    seeds: Annotated[int, typer.Option(min=1, help="Searches for each method and workload.")] = 3,
    baseline_seeds: Annotated[
        int | None, typer.Option(min=1, help="Fewer for the built-in methods other than policy and random.")
    ] = None,
    long_trials: Annotated[int, typer.Option(min=2, help="Of the evolution that looks for the best kernel.")] = 512,
) -> None:
    """Compare search methods, your own too, by the speed that they reach against trials and against seconds."""
    from rlsched import backends, targets
    from rlsched.agents.search.guide import Guide
    from rlsched.agents.training.runs import open_for
    from rlsched.evaluation import comparison, curves
    from rlsched.tuning.tune import load_guide
    from rlsched.workloads import suites
    from rlsched.workloads.specs import parse_spec, read_specs

    workloads = [*map(parse_spec, specs or ()), *(read_specs(file) if file else ())]
    backends.require_device(device := targets.resolve(target))
    named = {workload.name: workload for workload in workloads or map(parse_spec, suites.unseen(device.kind))}
    run = open_for(policy, device.kind) if policy else None
    if run and (seen := [name for name, workload in named.items() if workload in run.train]):
        raise Error(f"{policy} was trained on {seen[0]}; evaluate it on other workloads")
    guide = run.agent() if run else load_guide(None, device)
    learned = None if type(guide) is Guide else guide
    built_in, budgets = comparison.built_in_methods(learned, run), comparison.budgets_up_to(trials)
    path = out / "results.json"
    stored = _results(path)
    names = method or (stored["setting"]["methods"] if stored else built_in)
    methods = {name: _method(name, built_in, device) for name in names}
    counts = {n: baseline_seeds or seeds if n in built_in.keys() - {"policy", "random"} else seeds for n in methods}
    setting: dict[str, object] = {"target": device.key, "policy": run and f"{policy}, round {run.rounds}"}
    setting["methods"] = list(methods)
    setting |= {"trials": trials, "seeds": seeds, "baseline_seeds": baseline_seeds, "long_trials": long_trials}
    results = stored or {"format": FORMAT, "version": FORMAT_VERSION, "setting": setting, "rows": {}}
    for key, value in setting.items():
        if (found := results["setting"].get(key)) != value:
            raise Error(f"{path} was made with {key} {found}, not {value}; give another --out")
    check_overwrite(out / "report.md", "rlsched evaluation's report", starts_with("Share of the best known speed"))
    check_overwrite(out / "curves.svg", "rlsched evaluation's chart", lambda _: stored is not None)
    guides = {"analytic": Guide(), **({"learned": learned} if learned else {})}
    with sole_writer(out):
        if _results(path) != stored:
            raise Error(f"another command has just written {path}; run this one again")
        try:
            for number, (name, workload) in enumerate(named.items(), 1):
                if name not in results["rows"]:
                    print(f"{number} of {len(named)}: {name}", file=sys.stderr)
                    row = comparison.compare(workload, device, methods, guides, budgets, counts, long_trials)
                    results["rows"][name] = row
                    write_whole(path, json.dumps(results).encode())
        except KeyboardInterrupt:
            print(f"interrupted: finished workloads are saved in {out}, and the same command resumes", file=sys.stderr)
            raise typer.Exit(130) from None
        rows = [results["rows"][name] for name in named]
        write_whole(out / "report.md", (report := f"{curves.tables(rows, budgets)}\n").encode())
        write_whole(out / "curves.svg", curves.chart(rows, budgets))
    print(f"{report}\nThe tables and a chart are in {out}.")


def _results(path: Path) -> dict[str, Any] | None:
    return read_versioned(path, FORMAT, FORMAT_VERSION) if path.exists() else None


def _method(name: str, built_in: "dict[str, Callable[[], Method]]", target: "Target") -> "Method":
    from rlsched.agents.search.strategies import GuidedSearch
    from rlsched.tuning.tune import load_guide

    if name in built_in:
        return built_in[name]()
    if os.path.isdir(name):
        return functools.partial(GuidedSearch, load_guide(name, target))
    if ":" in name:
        return _users(name)
    others = "Your own is a training run or module:name" + ("" if "nearest" in built_in else ", and some need --policy")
    raise Error(f"unknown method {name!r}; {suggest(name, built_in)} ({others})")


def _users(name: str) -> "Method":
    make = imported(name, "your strategy's class")
    try:
        is_strategy = hasattr(make(), "propose")
    except (AttributeError, TypeError, ValueError) as error:
        raise Error(f"cannot make a strategy from {name}: {error}; name a class that takes no arguments") from error
    if not is_strategy:
        raise Error(f"what {name} makes has no method `propose`; write a strategy as docs/extending.md shows")
    return make
