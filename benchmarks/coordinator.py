"""How many candidates a second one coordinator can dispatch, on a Ray cluster whose node services do nothing.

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

from rlsched.agents.search.strategies import GuidedSearch, RandomSearch, search
from rlsched.backends.artifact import Artifact
from rlsched.envs.state import State
from rlsched.measure.node import NodeService
from rlsched.measure.records import Records
from rlsched.measure.session import Session
from rlsched.tuning.tune import load_guide
from rlsched.workloads.specs import parse_spec

sys.path.append(str(Path(__file__).parents[1]))
from tests.measure.cluster.nodes import cluster_of, run_isolated

TRIALS = 256


class Idle(NodeService):
    """A node service that does no work: it returns dummy artifacts of a typical size, and fixed times."""

    def call(self, tool: str, method: str, arguments: bytes) -> Any:
        first = pickle.loads(arguments)[0]
        if method == "build":
            return [Artifact(uuid.uuid4().hex * 2000, bytes(8000), (), (0,)) for _ in first]
        return [1e-3] * len(first) if method == "compare" else 1e-3


def main() -> None:
    import ray

    from rlsched.measure.cluster import Cluster

    with cluster_of(2) as (nodes, _), tempfile.TemporaryDirectory() as folder:
        ray.init(nodes.address, logging_level="ERROR")
        with contextlib.closing(Cluster(None, None, Idle)) as cluster:
            workload, target = parse_spec("linear:m=128,n=3072,k=768,bias=1,activation=gelu"), cluster.resolve("cpu")
            for n, strategy in enumerate((GuidedSearch(load_guide(None, target)), RandomSearch())):
                session = Session(workload, target, Records(Path(folder, str(n))), cluster.builder, cluster.runner)
                start = time.monotonic()
                search(strategy, State.start(workload, target), session, TRIALS, np.random.default_rng(0))
                print(f"{strategy.name}: {session.measured / (time.monotonic() - start):.0f} candidates a second")
        ray.shutdown()


if __name__ == "__main__":
    if __spec__:  # True when run as a module, as `run_isolated` does below.
        main()
    else:
        sys.exit(run_isolated("benchmarks.coordinator").returncode)
