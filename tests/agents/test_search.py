"""Search strategies, on imagined timings."""

import itertools

import numpy as np
import pytest

from rlsched.agents.models.inference import Trained
from rlsched.agents.search.evolution import EvolutionarySearch
from rlsched.agents.search.guide import Guide
from rlsched.agents.search.strategies import GuidedSearch, RandomSearch, search
from rlsched.envs.state import State
from rlsched.workloads.specs import parse_spec
from tests.agents.imagined import TARGET, ImaginedSession, drawn


@pytest.mark.parametrize("strategy", [GuidedSearch(Guide(), 16), EvolutionarySearch(Guide(), 64)], ids=lambda s: s.name)
def test_a_search_learns_from_its_own_trials_and_beats_random(strategy):
    workload, best = parse_spec("matmul:m=200,n=256,k=300"), []
    for way in (strategy, RandomSearch()):
        session = ImaginedSession(workload)
        search(way, State.start(workload, TARGET), session, 32, np.random.default_rng(0))
        times = [record.latency for record in session.trials.values()]
        assert len(times) == 32
        best.append((min(times[:4]), min(times)))
    assert best[0][1] < 0.7 * best[0][0]
    assert best[0][1] < best[1][1]


def test_a_search_ends_when_the_space_is_used_up():
    workload = parse_spec("row_sum:m=1,n=4")
    session = ImaginedSession(workload)
    search(GuidedSearch(Guide()), State.start(workload, TARGET), session, 1000, np.random.default_rng(0))
    assert 1 <= len(session.trials) < 10


def test_a_similar_shapes_winner_is_in_the_first_batch_and_never_again():
    start, (hint,) = drawn("matmul:m=100,n=120,k=140", 1)
    strategy, session = GuidedSearch(Guide(), 4, [hint.choices]), ImaginedSession(start.space.workload)
    search(strategy, start, session, 8, np.random.default_rng(0))
    assert next(iter(session.trials)) == hint.schedule and len(session.trials) == 8


class Contrary(Guide):
    """Sure that whatever the analytic prior finds slow is fast."""

    error, lean = Trained.error, Trained.lean

    def logits(self, node):
        return -super().logits(node)

    def predict(self, analyses):
        mean, uncertainty = super().predict(analyses)
        return -0.5 * mean, uncertainty


def test_a_search_recovers_from_a_guide_that_is_sure_and_wrong():
    workload, times = parse_spec("matmul:m=200,n=256,k=300"), []
    for guide in (Contrary(), Guide()):
        session = ImaginedSession(workload)
        search(GuidedSearch(guide, 16), State.start(workload, TARGET), session, 32, np.random.default_rng(0))
        times.append([record.latency for record in session.trials.values()])
    misled, best = times[0], min(times[1])
    assert misled[0] > 3 * best and min(misled) < 1.1 * best


def test_the_next_batch_is_prepared_while_one_builds_however_far_that_gets():
    class Waiting(ImaginedSession):
        def measure(self, candidates, deadline, progress, meanwhile):
            taken.append(len(list(itertools.islice(meanwhile, self.steps))))
            return super().measure(candidates, deadline, progress, ())

    workload, traces, taken = parse_spec("matmul:m=64,n=96,k=80"), [], []
    for steps in (0, 3):
        (session := Waiting(workload)).steps = steps
        search(GuidedSearch(Guide(), 8), State.start(workload, TARGET), session, 12, np.random.default_rng(0))
        traces.append(len(session.trials))
    assert traces == [12, 12] and taken == [0, 0, 0, 3, 3, 0]
