"""A batch's times stay comparable with earlier ones while the machine's speed drifts."""

import contextlib

import numpy as np
import pytest

from rlsched import Builder, Runner, targets
from rlsched.backends.artifact import Artifact
from rlsched.measure.pool import Failure
from rlsched.measure.records import Records
from rlsched.measure.session import Session
from rlsched.schedule import Schedule, split
from rlsched.workloads.specs import parse_spec

WORKLOAD = parse_spec("row_sum:m=1024,n=64")


class Machine(Builder, Runner):
    """A builder and a runner. The kernel with a tile of n takes n seconds, times `slowness`."""

    hooks, flush_cache, slowness, failure = (), False, 1.0, None

    def __init__(self):
        pass

    def build(self, schedules, *_):
        return [Artifact(str(schedule.nests["out0"].loops[1].extent), b"", (), ()) for schedule in schedules]

    def prepare(self, *_):
        pass

    def run(self, artifact, *_):
        return int(artifact.source) * self.slowness

    def compare(self, artifacts, *_):
        return self.failure or [self.run(artifact) for artifact in artifacts]


class Noisy(Machine):
    """Every kernel takes a second, and each timing is off by about 6%."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def run(self, *_):
        return float(np.exp(self.random.normal(0, 0.06)))


def tiled(*tiles):
    return [(split(Schedule.of(WORKLOAD), "out0", "i", (None, n)), {}) for n in tiles]


def times(machine, *tiles):
    """From a new session, which has only the store to go by."""
    with contextlib.closing(Records()) as records:
        session = Session(WORKLOAD, targets.resolve("cpu"), records, machine, machine)
        measured = session.measure(tiled(*tiles))
        assert records.find(WORKLOAD, session.setting) == list(session.trials.values())
        return [record.latency for record in measured]


@pytest.mark.parametrize("slowness", [0.7, 1.5])
def test_drift_between_batches_is_taken_out(slowness):
    machine = Machine()
    assert times(machine, 10, 12) == [10, 12]
    machine.slowness = slowness
    assert times(machine, 9, 11, 10, 60) == pytest.approx([9, 11, 10, 60])


def test_a_failed_retiming_leaves_the_rough_times():
    machine = Machine()
    times(machine, 10, 12)
    machine.slowness, machine.failure = 1.5, Failure("run crash", "")
    assert times(machine, 9, 11, 10) == [13.5, 16.5, 10]


def test_luck_does_not_add_up_over_a_long_search():
    drifts = []
    for machine in map(Noisy, range(5)):
        session = Session(WORKLOAD, targets.resolve("cpu"), None, machine, machine)
        batches = [[r.latency for r in session.measure(tiled(*range(n, n + 16)))] for n in range(2, 162, 16)]
        drifts.append(np.mean(batches[1:]) / np.mean(batches[0]))
    assert np.mean(drifts) == pytest.approx(1, abs=0.1)


def test_a_quick_kernel_whose_rough_timing_stalled_is_timed_again():
    machine = Machine()
    machine.slowness = 1e-6
    times(machine, 10, 12)
    machine.run = lambda artifact, *_: 500e-6
    machine.compare = lambda artifacts, *_: [int(artifact.source) * 1e-6 for artifact in artifacts]
    assert times(machine, 8, 9) == pytest.approx([8e-6, 9e-6])


def test_the_fastest_kernel_wins_though_luck_put_several_ahead_of_it():
    machine = Machine()
    session = Session(WORKLOAD, targets.resolve("cpu"), None, machine, machine)
    machine.compare = lambda artifacts, *_: [110.0 if a.source == "100" else machine.run(a) for a in artifacts]
    session.measure(tiled(100, *range(109, 140)) + tiled(*range(104, 109)))
    assert [record.latency for record in session.ranked()[:5]] == [104, 105, 106, 107, 108]
    del machine.compare
    assert session.winner()[0].retimed == 100


def test_a_stall_of_the_yardsticks_does_not_flatter_a_kernel_that_it_spared():
    machine = Machine()
    times(machine, 10, 12)
    machine.compare = lambda artifacts, *_: [17.0 if artifact.source == "17" else 700.0 for artifact in artifacts]
    assert times(machine, 17, 9, 10, 12) == pytest.approx([17, 9, 10, 12])


def test_a_stall_in_the_first_batch_does_not_set_the_scale():
    machine = Machine()
    machine.slowness = 40
    times(machine, 10, 12)
    machine.slowness = 1
    assert times(machine, 17, 9, 10, 12) == pytest.approx([17, 9, 10, 12])
