"""Add GPU timings to a training run, with a search on every core. The same command goes on where it stopped.

One search keeps a GPU busy for a few percent of its time. Here many propose and build at once, and take turns to time.
"""

import argparse
import contextlib
import functools
import multiprocessing
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from rlsched import Builder, Error, Runner
from rlsched.agents.models.inference import Trained, read_weights
from rlsched.agents.search.guide import Guide
from rlsched.agents.search.strategies import GuidedSearch, RandomSearch, sample
from rlsched.envs.state import State
from rlsched.ir.workload import Workload
from rlsched.measure.records import Records
from rlsched.measure.session import Session, setting_of
from rlsched.targets import resolve
from rlsched.workloads.specs import parse_spec
from rlsched.workloads.suites import suite

_BATCH = 6
_BUILD_SECONDS = 8  # A kernel that takes longer to compile costs the time of dozens.


@functools.cache
def _tools(folder: Path) -> tuple[Builder, Runner, Guide]:
    path = folder / "weights.safetensors"
    guide = Trained("the run's policy", read_weights(path)) if path.exists() else Guide()
    return Builder(workers=1, timeout=_BUILD_SECONDS), Runner(), guide


def visit(folder: Path, batches: int, deadline: float, workload: Workload) -> int:
    """One batch that explores, and then a search. Returns how many kernels were measured."""
    if time.monotonic() > deadline:
        return 0
    (builder, runner, guide), target = _tools(folder), resolve("cuda")
    with contextlib.closing(Records(folder / "records.sqlite")) as records:
        session, start = Session(workload, target, records, builder, runner), State.start(workload, target)
        random, strategy = np.random.default_rng([int(workload.key, 16), len(session.trials)]), GuidedSearch(guide, 24)
        proposed = sample(start, np.linspace(1, 3, _BATCH - 1).tolist(), guide.logits, random)
        proposed += [start.candidate, *RandomSearch().propose(start, session, 2, random)]
        try:
            for done in range(1, 1 + batches):
                session.measure([(candidate.schedule, candidate.choices) for candidate in proposed], deadline)
                if done == batches or time.monotonic() > deadline:
                    break
                proposed = strategy.propose(start, session, _BATCH, random)
        except Error as error:
            print(f"{workload.name}: {error}")
        return session.measured


def collect(folder: Path, workloads: Sequence[Workload], minutes: float, batches: int, processes: int) -> None:
    """The workloads with the fewest records go first."""
    began, setting = time.monotonic(), setting_of(resolve("cuda"))
    with contextlib.closing(Records(folder / "records.sqlite")) as records:
        counts = {workload: len(records.find(workload, setting)) for workload in workloads}
    work = functools.partial(visit, folder, batches, began + 60 * minutes)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        measured = list(pool.map(work, sorted(workloads, key=lambda workload: counts[workload] // (3 * _BATCH))))
    visited, seconds = sum(map(bool, measured)), time.monotonic() - began
    print(f"{sum(measured)} kernels of {visited} workloads in {seconds:.0f} s: {sum(measured) / seconds:.1f} a second")


def collect_into(folder: Path, minutes: float, batches: int = 4) -> None:
    """A new run gets the suite "gpu"."""
    from rlsched.agents.training.runs import Run  # It imports torch, which the searches do without.

    target = resolve("cuda")
    if Run.exists(folder):
        run = Run.open(folder)
        known = run.targets + run.former_targets
        run.targets, run.former_targets = [target], [other for other in known if other.key != target.key]
    else:
        folder.mkdir(parents=True, exist_ok=True)
        run = Run(folder, [target], [], *(list(map(parse_spec, specs)) for specs in suite("gpu")))
    run.figures.pop("ppo/updates", None)  # The weights are now to be learned again.
    run.save()
    collect(folder, run.train, minutes, batches, Builder().workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a training run's folder; its weights, if any, guide the searches")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--batches", type=int, default=4, help=f"of about {_BATCH} kernels, at each visit")
    options = parser.parse_args()
    collect_into(options.out, options.minutes, options.batches)


if __name__ == "__main__":
    main()
