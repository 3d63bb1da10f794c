"""Tuning and training on two nodes, one of which is killed. This module is not importable on them."""

import os
from pathlib import Path

import numpy as np
import pytest

import rlsched
from rlsched.measure.records import Records, home
from tests.measure.cluster import hooks
from tests.measure.cluster.nodes import cluster_of

SPEC = "matmul:m=48,n=64,k=40"


def cores_in(name):
    return (home() / name).read_text().split()


def main():
    os.chdir(home().parent)  # Away from this package, so that the nodes cannot find it.
    with cluster_of(2) as (cluster, (_, second)):
        options = {"target": "cpu", "strategy": "random", "ray": cluster.address}
        before_the_kill = {}
        noting = {"builder": rlsched.Builder(export=hooks.note_collecting), "ray": cluster.address}
        rlsched.train(Path("on both"), ["row_sum:m=8,n=100", "row_sum:m=9,n=90"], minutes=0.02, **noting)
        assert len(set(cores_in("collected"))) == 2

        def kill(trials):
            if trials == 9:
                before_the_kill.update({name: set(cores_in(name)) for name in ("built", "timed")})
                cluster.remove_node(second, allow_graceful=False)

        runner, passes = rlsched.Runner(cleanup=hooks.note_timing), [(1, hooks.note_build)]
        kernel = rlsched.tune(SPEC, trials=24, runner=runner, passes=passes, progress=kill, **options)
        assert (kernel.report["trials"], kernel.report["measured"], kernel.report["failed"]) == (24, 24, 0)
        assert len(before_the_kill["built"]) == len(before_the_kill["timed"]) == 2
        a, b = np.ones((48, 40), np.float32), np.ones((40, 64), np.float32)
        assert (kernel(a, b) == 40).all()
        # This machine has more cores than a node, and the times are stored under the node's hardware.
        assert all("threads=1|" in setting for _, setting in Records().contents())
        with pytest.raises(rlsched.Error, match="no node of the cluster can run cpu:threads=2"):
            rlsched.tune(SPEC, **{**options, "target": "cpu:threads=2"})

        run = rlsched.train(Path("run"), ["row_sum:m=8,n=100"], minutes=0.02, ray=cluster.address)
        assert run.figures["records"] > 1 and run.targets[0].threads == 1


if __name__ == "__main__":
    main()
