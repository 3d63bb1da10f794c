"""A machine whose times are computed, so that tests of learning and search repeat exactly."""

import math

import numpy as np

from rlsched.agents.search.strategies import RandomSearch
from rlsched.cost.analysis import Analysis
from rlsched.envs.state import State
from rlsched.measure.records import Record
from rlsched.targets.cpu import CpuTarget
from rlsched.workloads.specs import parse_spec

# Not the host, so that nothing here depends on the machine.
TARGET = CpuTarget("described", "avx512", "x86-64-v4", "", (32 << 10, 1 << 20, 32 << 20), 4, runnable=False)


def hidden_truth(analysis):
    """Log seconds that the analytic model gets wrong: this machine dislikes large register tiles."""
    if analysis.target.kind != "cpu":
        return analysis.log_seconds
    return analysis.log_seconds + 2 * abs(analysis.counts[analysis.heaviest].tile.copies / 32 - 0.25)


class ImaginedSession:
    """Stands in for measurement, with `hidden_truth`."""

    class builder:
        workers = 2

    def __init__(self, workload, target=TARGET):
        self.workload, self.target, self.trials = workload, target, {}

    def known(self, schedule):
        return self.trials.get(schedule)

    def ranked(self):
        return sorted(self.trials.values(), key=lambda record: record.latency)

    def measure(self, candidates, *_):
        for schedule, choices in candidates:
            assert not self.known(schedule)
            latency = math.exp(hidden_truth(Analysis(schedule, self.target)))
            self.trials[schedule] = Record(str(len(self.trials)), schedule.trace, choices, latency)


def drawn(spec, count, target=TARGET, is_free=False):
    """The first state, and random candidates."""
    start = State.start(parse_spec(spec), target, free=is_free)
    session = ImaginedSession(start.space.workload, target)
    return start, RandomSearch().propose(start, session, count, np.random.default_rng(0))
