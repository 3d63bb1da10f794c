"""Rollouts for the policy to learn from, rewarded by the cost model. This runs in the workers, without torch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlsched.agents.models.inference import Trained
from rlsched.agents.search.tree import Node, Rollout, follow, restart, sample
from rlsched.agents.training.settings import Settings
from rlsched.cost.analysis import analysis_of
from rlsched.envs.state import State
from rlsched.ir.collection import without_collection
from rlsched.ir.workload import Workload
from rlsched.space import Extensions
from rlsched.targets import Target

SAMPLED, RESTARTED, IMITATED = range(3)


class Task(NamedTuple):
    """A workload on a target. Timings are compared only within one task."""

    workload: Workload
    target: Target


class Actor(NamedTuple):
    """What a worker needs to act for the run."""

    agent: Trained
    extensions: Extensions
    settings: Settings

    def root(self, task: Task) -> Node:
        return Node(State.start(*task, self.extensions, self.agent.is_free), self.agent.logits)


class Fast(NamedTuple):
    """One of a task's fastest kernels. `surprise` is its measured log seconds less the cost model's."""

    choices: Mapping[str, Any]
    log_seconds: float
    surprise: float


class Group(NamedTuple):
    """Rollouts to make. `kind` is SAMPLED, RESTARTED or IMITATED, and `fastest` begins with the best."""

    task: Task
    kind: int
    fastest: Sequence[Fast]
    seed: int


class Experience(NamedTuple):
    """The legal moves of the states that rollouts went through, a row each. A state's rows are together."""

    rows: np.ndarray
    logits: np.ndarray
    advantages: np.ndarray  # summed over the rollouts that took the move
    lengths: np.ndarray  # the rows of each state
    visits: np.ndarray  # the rollouts through each state
    rewards: np.ndarray  # the mean of each SAMPLED group, over that of its task's fastest kernel

    @staticmethod
    def joined(parts: Sequence["Experience"]) -> "Experience":
        return Experience(*map(np.concatenate, zip(*parts, strict=True)))


def weights_for(rewards: np.ndarray, focus: float, sharpness: float) -> np.ndarray:
    """Weights with a mean of 1, as exp(b * reward), where b puts them `focus` from uniform in KL or is `sharpness`.

    A search keeps only its best kernel, so the best rollouts matter and not the mean.
    """
    low, high = 0.0, 2 * sharpness
    for _ in range(12):
        weights = np.exp(min(sharpness, scale := (low + high) / 2) * (rewards - rewards.max()))
        weights /= weights.mean()
        low, high = (scale, high) if np.mean(weights * np.log(weights + 1e-30)) < focus else (low, scale)
    return weights


def _rollouts(actor: Actor, group: Group) -> tuple[list[Rollout], np.ndarray, np.ndarray]:
    """With the reward and the advantage of each."""
    root, settings, random = actor.root(group.task), actor.settings, np.random.default_rng(group.seed)
    if group.kind == IMITATED:
        rewards = -np.array([own.log_seconds for own in group.fastest])
        weights = weights_for(rewards, settings.focus, settings.sharpness) * settings.rollouts / len(rewards) / 2
        return [follow(root, own.choices) for own in group.fastest], rewards, weights
    if group.kind == RESTARTED:
        root = restart(root, group.fastest[int(random.integers(min(3, len(group.fastest))))].choices, random)
    rollouts = [sample(root, random) for _ in range(settings.rollouts)]
    analyses = [analysis_of(own.candidate, group.task.target) for own in rollouts]
    mean, spread = actor.agent.predict(analyses)
    rewards = -mean - settings.pessimism * spread
    for n, rollout in enumerate(rollouts):  # A real timing overrides the model.
        choices = rollout.candidate.choices
        rewards[n] = next((-mean[n] - own.surprise for own in group.fastest if own.choices == choices), rewards[n])
    costs = settings.code_cost * np.array([analysis.statements for analysis in analyses])
    return rollouts, rewards, weights_for(rewards - costs, settings.focus, settings.sharpness) - 1


def _experience(actor: Actor, group: Group) -> Experience | None:
    rollouts, rewards, advantages = _rollouts(actor, group)
    taken: dict[Node, list[tuple[int, float]]] = {}
    for rollout, advantage in zip(rollouts, advantages, strict=True):
        for node, number in rollout.steps:
            taken.setdefault(node, []).append((number, advantage))
    states = []
    for node, moves in taken.items():
        summed, legal = np.zeros(len(node.moves), np.float32), np.ones(len(node.moves), bool)
        for number, advantage in moves:
            summed[number] += advantage
        legal[list(node.masked)] = False
        columns = node.rows, node.logits, summed
        states.append([column[legal] for column in columns] if node.masked else columns)
    if not states:
        return None
    rows, logits, summed = map(np.concatenate, zip(*states, strict=True))
    best = group.fastest[0].log_seconds - group.fastest[0].surprise if group.fastest else np.nan
    reward = np.array([rewards.mean() + best] if group.kind == SAMPLED and group.fastest else [])
    lengths, visits = np.array([len(own[0]) for own in states]), np.array(list(map(len, taken.values())), np.float32)
    return Experience(rows, logits, summed, lengths, visits, reward)


@without_collection()
def experience(_: object, request: tuple[Actor, Sequence[Group]]) -> list[Experience]:
    """A job for `Cores`. A group whose workload has no decision gives nothing."""
    actor, groups = request
    return [own for group in groups if (own := _experience(actor, group))]
