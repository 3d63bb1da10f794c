"""Rollouts of a policy on one workload. They share the states that they have in common, and those states' scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlsched.envs.observation import policy_rows
from rlsched.envs.state import PRIMITIVE, STOP, Move, State
from rlsched.schedule import Schedule
from rlsched.space import Candidate
from rlsched.space.decisions import nearest

MOST_PRIMITIVES = 12  # in one rollout of free mode


class Node:
    """A state and its moves. Stop is among them only in free mode: elsewhere some options give the same schedule.

    A primitive that leads back to a schedule on the way here is left out, or the likeliest moves could go in circles.
    """

    def __init__(
        self,
        state: State,
        score: Callable[[Node], np.ndarray],
        is_stopped: bool = False,
        earlier: tuple[Schedule, ...] = (),
    ) -> None:
        self.state, self._score = state, score
        self._visited = (*earlier, state.candidate.schedule) if state.is_free else ()
        self.is_final = (
            is_stopped or len(state.path.decisions) >= MOST_PRIMITIVES if state.is_free else state.is_complete
        )
        self.masked: set[int] = set()  # as far as they have been tried
        self._children: dict[int, Node] = {}

    @functools.cached_property
    def moves(self) -> list[Move]:
        return [Move(self.state, STOP)] * self.state.is_free + self.state.options()

    @functools.cached_property
    def rows(self) -> np.ndarray:
        return policy_rows(self.state, self.moves)

    @functools.cached_property
    def logits(self) -> np.ndarray:
        return self._score(self)

    def is_legal(self, number: int) -> bool:
        if not (move := self.moves[number]).is_legal:
            self.masked.add(number)
            return False
        return move.kind != PRIMITIVE or move.result.schedule not in self._visited

    def child(self, number: int) -> Node:
        if number not in self._children:
            move = self.moves[number]
            self._children[number] = Node(self.state.after(move), self._score, move.kind == STOP, self._visited)
        return self._children[number]

    def draw(self, random: np.random.Generator, temperature: float) -> int:
        """Sample a legal move. Only the moves that are drawn are verified, which gives what masking them all would."""
        noise = random.gumbel(size=len(self.moves)) if temperature else 0
        scores = noise if temperature == math.inf else self.logits + temperature * noise
        return next(
            number for number in np.argsort(np.negative(scores), kind="stable").tolist() if self.is_legal(number)
        )

    def toward(self, choices: Mapping[str, Any]) -> int:
        """The legal move that is nearest to a record's choices."""
        decisions = self.state.path.decisions
        if self.state.is_free:
            wanted = choices.get(str(len(decisions) + 1))
            return next((n for n, move in enumerate(self.moves) if str(move) == wanted and self.is_legal(n)), 0)
        key, _, _, options, standing = decisions[-1]
        if (value := choices.get(key, standing)) not in options:
            value = standing if isinstance(value, str) or isinstance(standing, str) else nearest(options, value)
        return number if self.is_legal(number := options.index(value)) else options.index(standing)


class Rollout(NamedTuple):
    """`steps` has each node on the way, with the number of the move that was taken there."""

    steps: list[tuple[Node, int]]
    candidate: Candidate


def roll_out(node: Node, pick: Callable[[Node], int]) -> Rollout:
    steps = []
    while not node.is_final:
        steps.append((node, number := pick(node)))
        node = node.child(number)
    return Rollout(steps, node.state.candidate)


def sample(node: Node, random: np.random.Generator, temperature: float = 1, explore: float = 0) -> Rollout:
    """At a temperature of 0 it takes the likeliest moves. With the probability `explore`, a move is drawn uniformly."""
    return roll_out(
        node, lambda own: own.draw(random, math.inf if explore and random.random() < explore else temperature)
    )


def follow(node: Node, choices: Mapping[str, Any]) -> Rollout:
    return roll_out(node, lambda own: own.toward(choices))


def restart(root: Node, choices: Mapping[str, Any], random: np.random.Generator) -> Node:
    """A state on the way to a record's choices."""
    steps = follow(root, choices).steps
    return steps[random.integers(len(steps))][0] if steps else root
