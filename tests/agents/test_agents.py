import itertools
import math
import time

import gymnasium
import numpy as np
import pytest
import torch

from rlsched.agents.models import cost_model
from rlsched.agents.models.agent import Agent, one_thread
from rlsched.agents.models.policy import Policy, masked_log_softmax, stack
from rlsched.agents.search.evolution import EvolutionarySearch
from rlsched.agents.search.guide import Guide
from rlsched.agents.search.strategies import GuidedSearch, RandomSearch, sample, search
from rlsched.agents.training import ppo
from rlsched.agents.training.imitation import examples_of, imitate
from rlsched.cost.analysis import analyse, analysis_of
from rlsched.envs.observation import IS_DECISION, SHAPES, SIZE, observe
from rlsched.envs.state import State
from rlsched.measure.records import Record
from rlsched.targets.cpu import CpuTarget
from rlsched.workloads.specs import parse_spec

# Not the host, so that nothing here depends on the machine.
TARGET = CpuTarget("described", "avx512", "x86-64-v4", "", (32 << 10, 1 << 20, 32 << 20), 4, runnable=False)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with one_thread():
        yield


class Maze(gymnasium.Env):
    """Three choices among five moves in random slots, one of them masked. `payoff` scores the sizes chosen."""

    def __init__(self, seed, payoff):
        self.random, self.payoff = np.random.default_rng(seed), payoff

    def reset(self, *, seed=None, options=None):
        self.chosen = []
        return self.observe(), {}

    def observe(self):
        observation = {name: np.zeros(shape, np.float32) for name, shape in SHAPES.items()}
        self.sizes = self.random.permutation(5) - 2
        observation["moves"][:5, IS_DECISION] = self.sizes != 2
        observation["moves"][:5, SIZE] = self.sizes * (self.sizes != 2)
        observation["state"][len(self.chosen)] = 1
        return observation

    def step(self, action):
        assert action < 5 and self.sizes[action] != 2
        self.chosen.append(self.sizes[action])
        done = len(self.chosen) == 3
        return self.observe(), self.payoff(self.chosen, self.random) if done else 0.0, done, False, {}


def train_in_maze(payoff, best_of, updates=70, rate=5e-3, entropy_weight=0.003):
    policy, config = Policy(32), ppo.Config(best_of=best_of, entropy_floor=0, entropy_weight=entropy_weight, epochs=4)
    optimizer, envs = torch.optim.Adam(policy.parameters(), rate), [Maze(n, payoff) for n in range(48)]
    for _ in range(updates):
        figures = ppo.update(policy, optimizer, ppo.best_of_k(ppo.rollouts(policy, envs, {}), best_of), config)
        assert all(map(math.isfinite, figures.values()))
    chosen = []
    for _ in range(5):
        ppo.rollouts(policy, envs, {})
        chosen += [list(env.chosen) for env in envs]
    return np.array(chosen)


def test_ppo_finds_a_known_optimum():
    def payoff(sizes, _):
        return float(sizes[0] - sizes[1] + sizes[2])

    chosen = train_in_maze(payoff, best_of=1, updates=90, rate=3e-3, entropy_weight=0.05)
    assert (chosen == [1, -2, 1]).all(1).mean() > 0.9


def test_best_of_k_takes_the_gamble_that_the_mean_refuses():
    def payoff(sizes, random):
        return 3.0 * (random.random() < 0.25) - 1.5 if sizes[0] > 0 else 0.0

    assert (train_in_maze(payoff, best_of=1)[:, 0] > 0).mean() < 0.1
    assert (train_in_maze(payoff, best_of=3)[:, 0] > 0).mean() > 0.4


def test_best_of_k_is_each_episodes_mean_contribution():
    returns = [0.3, -1.0, 2.0, 0.3, 0.9]
    shaped = ppo.best_of_k([ppo.Episode([], [], [], [], [0.1, r - 0.1]) for r in returns], 3)
    for n, episode in enumerate(shaped):
        pairs = list(itertools.combinations(returns[:n] + returns[n + 1 :], 2))
        expected = np.mean([max(returns[n], *pair) - max(pair) for pair in pairs])
        assert episode.rewards == pytest.approx([0, expected])


def test_centring_keeps_only_how_episodes_differ():
    episodes = [ppo.Episode([], [], [], [], rewards) for rewards in ([1.0, 2.0], [7.0])]
    assert [episode.rewards for episode in ppo.centred(episodes)] == [[1, -3], [2]]


def test_advantages_bootstrap_from_the_last_value():
    assert ppo.advantages([1, 0, 2], [0.5, 1, 1, 0], 1.0) == pytest.approx([2.5, 1, 1])
    assert ppo.advantages([1, 0, 2], [0.5, 1, 1, 4], 0.0) == pytest.approx([1.5, 0, 5])
    assert ppo.advantages([1, 0, 2], [0.5, 1, 1, 4], 0.5) == pytest.approx([2.75, 2.5, 5])


@pytest.mark.parametrize("legal", [500, 1])
def test_masked_logits_stay_finite_and_are_never_drawn(legal):
    logits = (torch.rand(4, 992) * 100 - 50).requires_grad_()
    mask = torch.rand(4, 992).argsort(1) < legal
    log_probs = masked_log_softmax(masked_log_softmax(logits, mask), mask)
    loss = (log_probs.exp() * log_probs).sum() - log_probs[mask].mean()
    loss.backward()
    assert loss.isfinite() and logits.grad.isfinite().all()
    assert mask.gather(1, torch.multinomial(log_probs.exp(), 2000, replacement=True)).all()
    with pytest.raises(AssertionError, match="bug"):
        masked_log_softmax(logits, torch.zeros_like(mask))


def hidden_truth(analysis):
    """Log seconds on an imaginary machine that the analytic model gets wrong: it dislikes large register tiles."""
    return analysis.log_seconds + 2 * abs(analysis.features[analysis.heaviest].accumulators - 0.25)


class ImaginedSession:
    """Stands in for measurement, with `hidden_truth`."""

    class builder:
        workers = 2

    def __init__(self, workload):
        self.workload, self.target, self.trials = workload, TARGET, {}

    def known(self, schedule):
        return self.trials.get(schedule)

    def ranked(self):
        return sorted(self.trials.values(), key=lambda record: record.latency)

    def measure(self, candidates, *_):
        for schedule, choices in candidates:
            assert not self.known(schedule)
            latency = math.exp(hidden_truth(analyse(schedule, TARGET)))
            self.trials[schedule] = Record(str(len(self.trials)), schedule.trace, choices, latency)


def drawn(spec, count):
    start = State.start(parse_spec(spec), TARGET)
    return start, RandomSearch().propose(start, ImaginedSession(start.space.workload), count, np.random.default_rng(0))


def test_the_cost_model_learns_what_the_analytic_one_misses_on_an_unseen_shape():
    *seen, unseen = (
        [analysis_of(candidate, TARGET) for candidate in drawn(f"matmul:m={m},n={n},k={k}", 40)[1]]
        for m, n, k in [(64, 200, 96), (300, 128, 70), (96, 96, 400), (200, 330, 150), (150, 170, 190)]
    )
    groups = [cost_model.Group.of(own, np.array([*map(hidden_truth, own)])) for own in seen]
    agent, truth = Agent("test"), np.array([*map(hidden_truth, unseen)])
    before = np.std(agent.predict(unseen)[0] - truth)
    cost_model.fit(agent.cost_model, groups, np.random.default_rng(0), time.monotonic() + 1e6, epochs=150)
    predicted, spread = agent.predict(unseen)
    assert np.std(predicted - truth) < before / 2
    assert cost_model.ranking_quality(predicted, truth)["top8_regret"] == 0
    assert (spread > 0).all()


def test_numpy_applies_the_weights_as_torch_does():
    agent, (state, candidates) = Agent("test"), drawn("softmax:m=40,n=300", 6)
    with torch.no_grad():
        for parameter in agent.networks.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        agent.cost_model.seen.copy_(torch.tensor([[-0.3], [0.8]]))
    analyses = [analysis_of(candidate, TARGET) for candidate in candidates]
    members = agent.cost_model(cost_model.Group.of(analyses, np.zeros(6)).nests).detach()
    np.testing.assert_allclose(agent.predict(analyses), [members.mean(0), members.std(0)], atol=1e-4)
    while not state.is_complete:
        moves = state.moves()
        expected = agent.policy(stack([observe(state, moves, 1.0, len(moves))]))[0][0]
        legal = [n for n, move in enumerate(moves) if move.is_legal]
        found = torch.from_numpy(agent.logits([state], [moves])[0][legal]).log_softmax(0)
        torch.testing.assert_close(found, expected[legal], atol=1e-3, rtol=1e-3)
        state = state.after(moves[legal[-1]])


def test_ranking_quality():
    quality = cost_model.ranking_quality(np.array([3.0, 2, 1]), np.log([1.0, 2, 4]))
    assert quality == pytest.approx({"rank_correlation": -1, "top1_regret": 0.75, "top8_regret": 0})


def test_imitation_reproduces_its_teacher():
    start, (teacher,) = drawn("matmul:m=100,n=120,k=140", 1)
    agent, random = Agent("test"), np.random.default_rng(0)
    assert sample(start, [0.0], agent.logits, random)[0].choices != teacher.choices
    imitate(agent.policy, examples_of(start, teacher.choices), math.inf, epochs=200)
    assert sample(start, [0.0], agent.logits, random)[0].schedule == teacher.schedule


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

    error = 0.1

    def logits(self, states, moves):
        return [-own for own in super().logits(states, moves)]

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
