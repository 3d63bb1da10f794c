"""What the policy learns from: along an episode, a few moves of each state, and the reward that each leads to.

Moves are compared from one state and finished in the same way, so a difference in reward is due to the move alone.
This runs in the workers, without torch.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlsched.agents.models.inference import Trained
from rlsched.agents.search.tree import Node, follow, roll_out, sample
from rlsched.agents.training.settings import Settings
from rlsched.cost.analysis import analysis_of
from rlsched.envs.state import State
from rlsched.ir.collection import without_collection
from rlsched.ir.workload import Workload
from rlsched.space import Candidate, Extensions
from rlsched.targets import Target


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
    """One of a task's fastest kernels. `surprise` is what its timing adds to the cost model's log seconds."""

    choices: Mapping[str, Any]
    log_seconds: float
    surprise: float


class Episode(NamedTuple):
    """One to play. `fastest` begins with the best, and one of them is followed if the episode `imitates`."""

    task: Task
    imitates: bool
    fastest: Sequence[Fast]
    seed: int


class Comparison(NamedTuple):
    """Moves of one state: the row of each, and the log speed that it leads to, less the best one's."""

    rows: np.ndarray
    rewards: np.ndarray
    shown: np.ndarray  # 1 for a move to imitate


class Experience(NamedTuple):
    """`reward` is that of a sampled episode, less that of its task's fastest kernel."""

    comparisons: list[Comparison]
    reward: float | None = None


def _rewards(actor: Actor, episode: Episode, candidates: Sequence[Candidate]) -> np.ndarray:
    analyses, settings = [analysis_of(own, episode.task.target) for own in candidates], actor.settings
    mean, spread = actor.agent.predict(analyses)
    doubts = settings.pessimism * spread
    for n, choices in enumerate([own.choices for own in candidates] if episode.fastest else ()):
        doubts[n] = next((own.surprise for own in episode.fastest if own.choices == choices), doubts[n])
    costs = settings.code_cost * np.array([analysis.statements for analysis in analyses])
    if actor.agent.is_free:
        costs += settings.primitive_cost * np.array([len(own.decisions) for own in candidates])
    return -mean - doubts - costs


def _imitated(root: Node, fastest: Sequence[Fast], within: float, random: np.random.Generator) -> Experience:
    scores = [-own.log_seconds / within for own in fastest] + random.gumbel(size=len(fastest))
    comparisons = []
    for node, taken in follow(root, fastest[int(scores.argmax())].choices).steps:
        shown = (np.arange(len(node.moves)) == taken).astype(np.float32)
        comparisons.append(Comparison(node.rows, 0 * shown, shown))
    return Experience(comparisons)


def _finished(node: Node, random: np.random.Generator) -> Candidate:
    """By the likeliest moves. Verifying each would take most of the time, so that waits until the result is refused."""
    unverified = None if node.state.is_free else roll_out(node, lambda own: int(own.logits.argmax())).candidate
    return unverified if unverified and not unverified.reason else sample(node, random, 0).candidate


def _endings(node: Node, settings: Settings, random: np.random.Generator) -> dict[int, list[Candidate]]:
    """By their numbers, some of a state's moves, and where the policy's likeliest moves lead from each.

    A primitive may also be the last, so that it counts before the policy has learned to stop.
    """
    drawn = np.argsort(-node.logits / settings.temperature - random.gumbel(size=len(node.moves))).tolist()
    # Among so many primitives, stop would seldom be drawn.
    legal = filter(node.is_legal, dict.fromkeys([0] * node.state.is_free + drawn))
    endings = {n: [_finished(node.child(n), random)] for n in itertools.islice(legal, settings.moves)}
    for number in endings if node.state.is_free else ():
        endings[number].append(node.moves[number].result)
    return endings


def _experience(actor: Actor, episode: Episode) -> Experience:
    (task, imitates, fastest, seed), settings = episode, actor.settings
    root, random = actor.root(task), np.random.default_rng(seed)
    if imitates:
        return _imitated(root, fastest, settings.imitated_within, random)
    path = sample(root, random)
    nodes = [path.steps[n][0] for n in random.permutation(len(path.steps))[: settings.states]]
    endings = [_endings(node, settings, random) for node in nodes]
    candidates = list(dict.fromkeys([path.candidate, *(c for own in endings for ends in own.values() for c in ends)]))
    reward_of = dict(zip(candidates, _rewards(actor, episode, candidates), strict=True))
    comparisons = []
    for node, own in zip(nodes, endings, strict=True):
        rewards = np.array([max(map(reward_of.__getitem__, ends)) for ends in own.values()], np.float32)
        if len(rewards) > 1:
            comparisons.append(Comparison(node.rows[[*own]], rewards - rewards.max(), 0 * rewards))
    return Experience(comparisons, reward_of[path.candidate] + fastest[0].log_seconds if fastest else None)


@without_collection()
def experience(_: object, request: tuple[Actor, Sequence[Episode]]) -> list[Experience]:
    """A job for `Cores`."""
    actor, episodes = request
    return [_experience(actor, episode) for episode in episodes]
