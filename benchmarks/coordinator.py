"""How many candidates a second one coordinator hands out and stores, on a Ray cluster whose nodes do nothing.

It starts a cluster of its own, in a network namespace. Run it from the repository's root.
"""

import contextlib
import pickle
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from rlsched.agents.models.agent import Agent
from rlsched.agents.models.inference import shipped_weights
from rlsched.agents.search.strategies import GuidedSearch, RandomSearch, search
from rlsched.agents.training.collector import Collector
from rlsched.agents.training.learner import Learner
from rlsched.agents.training.rollouts import Task
from rlsched.agents.training.settings import Settings
from rlsched.agents.training.visits import Result, Visit, to_time_again
from rlsched.backends.artifact import Artifact
from rlsched.cost.analysis import analysis_of
from rlsched.envs.state import State
from rlsched.measure.node import NodeService
from rlsched.measure.records import Record, Records
from rlsched.measure.session import Session
from rlsched.space import Extensions
from rlsched.targets import Target
from rlsched.tuning.tune import load_guide
from rlsched.workloads.specs import parse_spec
from rlsched.workloads.suites import suite

sys.path.append(str(Path(__file__).parents[1]))
from tests.measure.cluster.nodes import cluster_of, run_isolated

TRIALS = 256


class Idle(NodeService):
    """A node service that does no work: it returns dummy artifacts of a typical size, and fixed times."""

    def call(self, tool: str, method: str, arguments: bytes) -> Any:
        first, *others = pickle.loads(arguments)
        if tool == "cores":
            return list(map(self._visited, others[0]))
        if method == "build":
            return [Artifact(uuid.uuid4().hex * 2000, bytes(8000), (), (0,)) for _ in first]
        return [1e-3] * len(first) if method == "compare" else 1e-3

    def _visited(self, request: Visit) -> Result:
        """Copies of one real record, under new codes."""
        candidate, codes = (
            State.start(*request.task).candidate,
            [uuid.uuid4().hex for _ in range(Settings.visit_kernels)],
        )
        times = dict(zip(codes, np.random.default_rng().uniform(1e-3, 3e-3, len(codes)).tolist(), strict=True))
        records = [Record(code, list(candidate.schedule.trace), candidate.choices, times[code]) for code in codes]
        artifacts = {own.code: Artifact(own.code * 2000, bytes(8000), (), (0,)) for own in to_time_again(records)}
        return Result(
            records, [analysis_of(candidate, request.task.target).table] * len(codes), times, artifacts, [], 0
        )


def collecting(cluster: Any, target: Target, records: Records) -> float:
    tasks = [Task(parse_spec(spec), target) for spec in suite("matmul").train]
    agent = Agent.read(shipped_weights(target.kind), "shipped", target.kind)
    learner = Learner(agent, Settings(), Extensions(), cluster.cores, [0], 1)
    collector = Collector(tasks, {}, records, learner, cluster.cores, lambda task, store: Session(*task, store))
    collector.collect(1, np.random.default_rng(1), lambda: None)  # The nodes import what they need.
    return collector.collect(10, np.random.default_rng(0), lambda: None)["measured/per_second"]


def main() -> None:
    import ray

    from rlsched.measure.cluster import Cluster

    with cluster_of(2) as (nodes, _), tempfile.TemporaryDirectory() as folder:
        ray.init(nodes.address, logging_level="ERROR")
        with contextlib.closing(Cluster(None, None, Idle)) as cluster:
            workload, target = parse_spec("linear:m=128,n=3072,k=768,bias=1,activation=gelu"), cluster.resolve("cpu")
            rate = collecting(cluster, target, Records(Path(folder, "run")))
            print(f"training's collecting: {rate:.0f} candidates a second")
            for n, strategy in enumerate((GuidedSearch(load_guide(None, target)), RandomSearch())):
                session = Session(workload, target, Records(Path(folder, str(n))), cluster.builder, cluster.runner)
                start = time.monotonic()
                search(strategy, State.start(workload, target), session, TRIALS, np.random.default_rng(0))
                rate = session.measured / (time.monotonic() - start)
                print(f"tune, with {strategy.name}: {rate:.0f} candidates a second")
        ray.shutdown()


if __name__ == "__main__":
    if __spec__:  # True when run as a module, as `run_isolated` does below.
        main()
    else:
        sys.exit(run_isolated("benchmarks.coordinator").returncode)
