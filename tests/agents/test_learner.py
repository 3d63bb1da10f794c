"""The learner, from random weights and at its real settings, on imagined timings."""

import contextlib
import dataclasses
import json
import math

import numpy as np
import pytest
import torch

from rlsched import targets
from rlsched.agents.models.agent import Agent, Sizes, one_thread
from rlsched.agents.models.forward import Nests
from rlsched.agents.models.inference import shipped_guide
from rlsched.agents.search.tree import sample
from rlsched.agents.training import ppo
from rlsched.agents.training.data import Timed
from rlsched.agents.training.held_out import ranking_quality
from rlsched.agents.training.learner import Learner
from rlsched.agents.training.muon import Muon
from rlsched.agents.training.rollouts import Actor, Comparison, Episode, Fast, Task, experience
from rlsched.agents.training.settings import Settings
from rlsched.agents.training.visits import Proposals, Visit, trace_key
from rlsched.cost.analysis import analysis_of
from rlsched.measure.batches import Setup
from rlsched.measure.cores import Cores
from rlsched.measure.records import Record
from rlsched.space import Extensions
from rlsched.workloads.specs import parse_spec
from tests.agents.imagined import TARGET, drawn, hidden_truth

SEEN = [f"matmul:m={m},n={n},k={k}" for m, n, k in [(64, 200, 96), (300, 128, 70), (96, 96, 400), (200, 330, 150)]]
UNSEEN = ["matmul:m=150,n=170,k=190", "matmul:m=80,n=256,k=120", "matmul:m=240,n=100,k=64"]
GPU = targets.resolve("cuda:sm_90")


@pytest.fixture(scope="module")
def cores():
    with one_thread(), contextlib.closing(Cores(Setup())) as cores:
        yield cores


def timed(candidates, target):
    analyses = [analysis_of(candidate, target) for candidate in candidates]
    records = [
        Record(str(n), own.schedule.trace, own.choices, math.exp(hidden_truth(analysis)))
        for n, (own, analysis) in enumerate(zip(candidates, analyses, strict=True))
    ]
    return Timed(records, [analysis.table for analysis in analyses])


def random_timings(target=TARGET, count=60):
    return {Task(parse_spec(spec), target): timed(drawn(spec, count, target)[1], target) for spec in SEEN}


def new_learner(cores, kind="cpu", seed=0, **changes):
    settings = dataclasses.replace(Settings(), **changes)
    agent = Agent("test", kind, Sizes(*(getattr(settings, name) for name in Sizes._fields)), seed)
    return Learner(agent, settings, Extensions(), cores, [seed], 1.0)


def learn(learner, data, updates):
    for update in range(updates):
        assert all(map(math.isfinite, learner.update(data, list(data), update / updates).values()))
    return learner.agent


def sampled_log_seconds(learner, target, temperature):
    random, roots = np.random.default_rng(0), [learner.actor.root(Task(parse_spec(s), target)) for s in UNSEEN]
    rollouts = [sample(root, random, temperature) for root in roots for _ in range(10 if temperature else 1)]
    return np.mean([hidden_truth(analysis_of(own.candidate, target)) for own in rollouts])


@pytest.mark.parametrize("target", [TARGET, pytest.param(GPU, marks=pytest.mark.slow)], ids=["cpu", "cuda"])
def test_the_policy_improves_on_unseen_shapes_until_it_beats_most_random_schedules(cores, target):
    """In the median of three seeds, as about one in ten settles on a poor schedule in so short a run."""
    data, gains, greedy = random_timings(target), [], []
    best_tenth = np.mean([np.quantile(timed(drawn(s, 40, target)[1], target).log_seconds, 0.1) for s in UNSEEN])
    for seed in range(3):
        if seed == 2 and min(gains) > 0.5 and max(greedy) < best_tenth:
            break  # The third cannot change the verdict.
        learner = new_learner(cores, target.kind, seed)
        before = sampled_log_seconds(learner, target, 1)
        learn(learner, data, 12)
        gains.append(before - sampled_log_seconds(learner, target, 1))
        greedy.append(sampled_log_seconds(learner, target, 0))
    assert np.median(gains) > 0.5 and np.median(greedy) < best_tenth


def test_muon_steps_equally_far_in_a_strong_and_a_weak_direction_of_each_member():
    weights = torch.nn.Parameter(torch.zeros(2, 3, 4))
    weights.grad = torch.tensor([[5.0, -0.5, 0], [0, 1e-3, 2e-2]])[..., None] * torch.eye(3, 4)
    optimizer = Muon([weights], weight_decay=0)
    optimizer.param_groups[0]["lr"] = 2.5
    optimizer.step()
    torch.testing.assert_close(weights.data, -weights.grad.sign(), atol=0.35, rtol=0)


def test_a_visit_proposes_no_kernel_that_an_earlier_one_tried():
    actor = Actor(shipped_guide("cpu"), Extensions(), Settings(visit_kernels=12))
    visit = Visit(actor, Task(parse_spec(SEEN[0]), TARGET), (), {""}, 1, seed=0)
    first = list(Proposals(visit))
    second = list(Proposals(visit._replace(tried={trace_key(json.loads(json.dumps(own.trace))) for own in first})))
    assert len(first) == len(second) == 12 and not {*first} & {*second}


@pytest.mark.slow
@pytest.mark.parametrize("muon", [0, 1])
def test_the_cost_model_learns_what_the_analytic_one_misses_on_an_unseen_shape(cores, muon):
    agent = learn(new_learner(cores, episodes=1, fit_steps=200, muon=muon), random_timings(), 2)
    analyses = [analysis_of(candidate, TARGET) for candidate in drawn(UNSEEN[0], 60)[1]]
    truth, (predicted, spread) = np.array([*map(hidden_truth, analyses)]), agent.predict(analyses)
    assert np.std(predicted - truth) < 0.7 * np.std([own.log_seconds for own in analyses] - truth)
    assert ranking_quality(predicted, truth)["top8_regret"] == 0 and (spread > 0).all()


@pytest.mark.slow
def test_imitation_alone_reproduces_the_only_kernel_that_it_was_shown(cores):
    (_, (teacher,)), task = drawn(SEEN[0], 1), Task(parse_spec(SEEN[0]), TARGET)
    learner, random = new_learner(cores, imitation_share=1, episodes=1, fit_steps=0), np.random.default_rng(0)
    assert sample(learner.actor.root(task), random, 0).candidate.schedule != teacher.schedule
    learn(learner, {task: timed([teacher], TARGET)}, 100)
    assert sample(learner.actor.root(task), random, 0).candidate.schedule == teacher.schedule


@pytest.mark.slow
def test_the_weights_depend_on_the_seed_and_not_on_the_workers(cores):
    data = random_timings(count=12)
    with contextlib.closing(Cores(Setup(), 1)) as one:
        first, same, other = (
            learn(new_learner(own, seed=seed, cost_model_width=16), data, 2).weights
            for own, seed in [(cores, 0), (one, 0), (cores, 1)]
        )
    assert all(np.array_equal(first[name], same[name]) for name in first)
    assert not np.array_equal(first["policy.weights.0"], other["policy.weights.0"])


def test_numpy_applies_the_weights_as_torch_does(cores):
    learner, (_, candidates) = new_learner(cores), drawn("softmax:m=40,n=300", 6)
    agent, analyses = learner.agent, [analysis_of(candidate, TARGET) for candidate in candidates]
    with torch.no_grad():
        for parameter in agent.networks.parameters():
            parameter += 0.1 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
        agent.cost_model.seen.copy_(torch.tensor([[-0.3], [0.8]]))
        table, owner, count = Nests.of([analysis.table for analysis in analyses])
        members = agent.cost_model(Nests(torch.from_numpy(table), torch.from_numpy(owner), count))
        np.testing.assert_allclose(agent.predict(analyses)[0], members.mean(0), atol=1e-4)
        root = learner.actor.root(Task(candidates[0].schedule.workload, TARGET))
        for node, _ in sample(root, np.random.default_rng(0)).steps:
            np.testing.assert_allclose(node.logits, agent.policy(torch.from_numpy(node.rows)), atol=1e-3, rtol=1e-3)


def test_a_kernel_that_was_timed_faster_than_predicted_earns_that_reward(cores):
    task, actor = Task(parse_spec(SEEN[0]), TARGET), new_learner(cores).actor
    own = sample(actor.root(task), np.random.default_rng(0)).candidate
    episodes = [Episode(task, False, [Fast(own.choices, 0, surprise)], 0) for surprise in (0, -10)]
    predicted, timed_faster = experience(None, (actor, episodes))
    assert timed_faster.reward == pytest.approx(predicted.reward + 10)


def test_the_clip_stops_an_update_from_going_far():
    def moved(clip):
        policy = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False), torch.nn.Flatten(0))
        torch.nn.init.zeros_(policy[0].weight)
        rows, rewards = np.eye(2, dtype=np.float32), np.float32([0, -1])
        batches = [[Comparison(rows, rewards, 0 * rewards)]] * 200
        ppo.update(policy, torch.optim.SGD(policy.parameters(), 0.2), batches, Settings(clip=clip, entropy_weight=0))
        return policy(torch.from_numpy(rows)).softmax(0)[0].item()

    assert moved(0.2) == pytest.approx(0.6, abs=0.02) and moved(5) > 0.9


def test_ranking_quality():
    quality = ranking_quality(np.array([3.0, 2, 1]), np.log([1.0, 2, 4]))
    assert quality == pytest.approx({"rank_correlation": -1, "top1_regret": 0.75, "top8_regret": 0})
