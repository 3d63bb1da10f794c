"""What fine-tuning gains: a model compiled with the shipped policy, and with one that has trained on its operators.

Each compiles from an empty store. "Weights alone" is the run without the kernels that it timed. The training resumes.
"""

import argparse
import functools
import os
import shutil
import statistics
import tempfile
from pathlib import Path

import torch
from models import load, timed
from timing import own_core, side_by_side

import rlsched
from rlsched.agents.training.runs import Run
from rlsched.graph.training import operators_and_runner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name that models.py takes")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--trials", type=int, default=16, help="of a search to compare with")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--out", type=Path, help="runs/fine-tuning/MODEL-BATCH by default")
    options = parser.parse_args()
    out = options.out or Path("runs/fine-tuning", f"{options.model}-{options.batch}")
    model, inputs = load(options.model, options.batch)
    if not Run.exists(out) or (run := Run.open(out)).spent < run.budget:
        operators, runner = operators_and_runner(model, inputs)
        run = rlsched.train(out, operators, held_out=(), runner=runner, start_from="shipped", minutes=options.minutes)
    print(f"{run.figures['records']:.0f} timings of {len(run.train)} operators")

    bare = out.with_name(f"{out.name}-weights")
    shutil.copytree(out, bare, ignore=shutil.ignore_patterns(run.records_path.name), dirs_exist_ok=True)
    policies = {"shipped": None, "fine-tuned": str(out), "weights alone": str(bare)}
    contenders = [*((name, 0) for name in policies), ("shipped", options.trials)]
    torch.set_grad_enabled(False)
    expected, calls, first = model(*inputs), {}, {}
    for name, trials in dict.fromkeys(contenders):
        with tempfile.TemporaryDirectory() as home:
            os.environ["RLSCHED_HOME"], label = home, f"{name}, {trials} trials"
            fast = torch.compile(model, backend="rlsched", options={"trials": trials, "policy": policies[name]})
            calls[label] = call = functools.partial(fast, *inputs)
            first[label] = timed(call)
            torch.testing.assert_close(call(), expected, rtol=0, atol=1e-3 * float(expected.abs().max()))
    with own_core():
        times = side_by_side(list(calls.values()), options.rounds, 0.05)
    for label, own in zip(calls, times, strict=True):
        low, ratio, high = statistics.quantiles([base / seconds for base, seconds in zip(times[0], own, strict=True)])
        speed = f"{statistics.median(own) * 1e3:.2f} ms, {ratio:.2f}x (quartiles {low:.2f} and {high:.2f})"
        print(f"{label}: {speed}, after a first call of {first[label]:.0f} s")


if __name__ == "__main__":
    main()
