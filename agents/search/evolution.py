"""Evolutionary search with an online cost model: the baseline that a policy has to beat."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlsched.agents.search.guide import Guide
from rlsched.agents.search.ranking import Pool
from rlsched.agents.search.strategies import RandomSearch
from rlsched.envs.state import State
from rlsched.ir.collection import without_collection
from rlsched.measure.session import Session
from rlsched.schedule import Schedule
from rlsched.space import Candidate, Space

_GENERATIONS, _RETRIES = 6, 10
_FROM_RECORDS, _AT_RANDOM = 0.2, 0.05
# The shares of children made by crossover and by redrawing one decision. The rest come from the space's mutators.
_CROSSED, _REDRAWN = 0.25, 0.3
_TOURNAMENT = 4
# How many of the best records have their neighbours (single mutations) added to each round's population.
_CLIMBERS = 2


class EvolutionarySearch:
    """Each round evolves a population of the best records, the best left from earlier rounds, and random schedules.

    Parents and children are selected together, and the population holds no schedule twice.
    """

    def __init__(self, guide: Guide, population: int = 192) -> None:
        self.guide, self.name = guide, f"evolution, with the cost model of: {guide.name}"
        self._pool, self._population = Pool(guide), population

    @without_collection()
    def propose(self, start: State, session: Session, count: int, random: np.random.Generator) -> list[Candidate]:
        space, pool = start.space, self._pool
        pool.follow(session)
        size = max(16, round(self._population * min(1, 16 / max(1, len(start.candidate.decisions)))))
        best = [space.complete(record.choices) for record in session.ranked()[: int(_FROM_RECORDS * size)]]
        newcomers = [space.default, *best, *pool.pick(size // 16)]
        newcomers += [space.draw(lambda options: _any(options, random)) for _ in range(size - len(newcomers))]
        for parent in best[:_CLIMBERS]:
            mutations = space.mutations(parent)
            for n in random.permutation(len(mutations))[:size]:
                _, position, value = mutations[n]
                newcomers.append(space.vary(parent, position, value, True))
        population = self._fittest(newcomers, size)
        for _ in range(_GENERATIONS):
            population = self._fittest(population + [_child(space, population, random) for _ in range(size)], size)
        wild = int(random.binomial(count - 1, _AT_RANDOM))
        picked = pool.pick(count - wild)
        return picked + RandomSearch().propose(start, session, count - len(picked), random)

    def _fittest(self, candidates: Sequence[Candidate], size: int) -> list[Candidate]:
        """The `size` distinct valid candidates that the cost model predicts to be fastest, fastest first."""
        valid: dict[Schedule, Candidate] = {}
        for candidate in candidates:
            if not candidate.reason:
                valid.setdefault(candidate.schedule, candidate)
        self._pool.add(distinct := list(valid.values()))
        return [distinct[n] for n in self._pool.predict(distinct).argsort(kind="stable")[:size]]


def _any(options: Sequence[Any], random: np.random.Generator) -> Any:
    return options[int(random.integers(len(options)))]


def _child(space: Space, ranked: Sequence[Candidate], random: np.random.Generator) -> Candidate:
    """A valid schedule that differs from its parent, or the parent itself if every retry fails."""
    parent, mate = (ranked[random.integers(len(ranked), size=_TOURNAMENT).min()] for _ in range(2))
    for _ in range(_RETRIES if parent.decisions else 0):
        way = random.random()
        if way < _CROSSED:
            child = space.complete(parent.choices | {k: v for k, v in mate.choices.items() if random.random() < 0.5})
        elif way < _CROSSED + _REDRAWN or not (mutations := space.mutations(parent)):
            # Redraw one decision, since the mutators of sizes take only small steps.
            position = int(random.integers(len(parent.decisions)))
            child = space.vary(parent, position, _any(parent.decisions[position].options, random), True)
        else:
            _, position, value = _any(mutations, random)
            child = space.vary(parent, position, value, True)
        if not child.reason and child.schedule != parent.schedule:
            return child
    return parent
