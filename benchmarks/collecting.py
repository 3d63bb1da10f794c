"""Training's collecting mode: kernels checked and timed a second, and how well two collections of them agree in rank.

The kernels are those of the package's policy, on all the cores. Each is then collected again in another order.
"""

import argparse
import contextlib
import statistics
import time

import numpy as np

from rlsched.agents.models.inference import shipped_guide
from rlsched.agents.training.held_out import ranking_quality
from rlsched.agents.training.rollouts import Actor, Task
from rlsched.agents.training.runs import Run
from rlsched.agents.training.settings import Settings
from rlsched.agents.training.visits import Visit, visit
from rlsched.measure.batches import Batches, Setup
from rlsched.measure.cores import Cores
from rlsched.schedule import replay
from rlsched.space import Extensions
from rlsched.targets import resolve
from rlsched.workloads.specs import parse_spec
from rlsched.workloads.suites import suite


def again(batches: Batches, request: tuple[Task, list]) -> list[float]:
    task, traces = request
    timings = batches.measure(*task, [replay(task.workload, trace) for trace in reversed(traces)], least=0)
    return [timing.seconds for timing in reversed(timings)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", default="all")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--workloads", type=int, default=24)
    parser.add_argument("--policy", help="a training run's folder")
    options = parser.parse_args()
    target, settings = resolve(options.target), Settings()
    agent = Run.open(options.policy).agent().frozen() if options.policy else shipped_guide(target.kind)
    tasks = [Task(parse_spec(spec), target) for spec in suite(options.suite).train[: options.workloads]]
    # A known code makes it a later visit, which does not begin with the plainest schedule.
    visits = [Visit(Actor(agent, Extensions(), settings), task, [], {""}, settings.visit_seconds, 0) for task in tasks]
    with contextlib.closing(Cores(Setup())) as cores:
        cores.run_all(visit, [own._replace(seconds=0) for own in visits[: cores.workers]], target)
        start = time.monotonic()
        first = [result.records for result in cores.run_all(visit, visits, target)]
        seconds, count = time.monotonic() - start, sum(map(len, first))
        second = cores.run_all(
            again, [(task, [r.trace for r in own]) for task, own in zip(tasks, first, strict=True)], target
        )
    print(f"{count} kernels of {len(tasks)} workloads on {cores.workers} workers: {count / seconds:.1f} a second")
    logs = [
        (np.log([record.latency for record in a]), np.log(b)) for a, b in zip(first, second, strict=True) if len(a) > 3
    ]
    qualities = [ranking_quality(*pair) for pair in logs]
    correlations = [quality["rank_correlation"] for quality in qualities]
    errors = np.concatenate([a - b - np.median(a - b) for a, b in logs])
    print(f"rank correlation: median {statistics.median(correlations):.2f}, least {min(correlations):.2f}")
    print(f"one kernel's two times differ by {np.median(abs(errors)):.1%} (median), without each workload's drift")
    print(f"the first's winner loses {statistics.mean(own['top1_regret'] for own in qualities):.1%} in the second")


if __name__ == "__main__":
    main()
