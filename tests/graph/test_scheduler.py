"""The task scheduler, on imagined timings."""

import math
import time

import numpy as np

from rlsched.agents.search.strategies import RandomSearch
from rlsched.envs.state import State
from rlsched.graph.scheduler import Task, schedule
from rlsched.workloads.specs import parse_spec
from tests.agents.imagined import TARGET, ImaginedSession


def tasks(trials, *sizes_and_counts):
    made = []
    for size, count in sizes_and_counts:
        workload = parse_spec(f"matmul:m={size},n={size},k={size}")
        start, random = State.start(workload, TARGET), np.random.default_rng(0)
        made.append(Task(ImaginedSession(workload), count, trials, RandomSearch(), start, random))
    return made


def test_each_gets_its_trials_unless_its_time_is_negligible():
    schedule(own := tasks(10, (600, 1), (12, 1), (450, 3)), math.inf, lambda: None)
    assert [len(task.session.trials) for task in own] == [10, 4, 10]


def test_under_a_deadline_the_rounds_go_where_the_time_is(monkeypatch):
    own = tasks(100, (120, 1), (120, 12))
    monkeypatch.setattr(time, "monotonic", lambda: sum(len(task.history) for task in own))
    schedule(own, 8, lambda: None)
    rare, common = (len(task.history) for task in own)
    assert rare + common == 8 and 1 <= rare <= 2
