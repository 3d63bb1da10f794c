"""Search strategies, which say what to measure next, and the loop that measures it."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from rlsched.agents.search.guide import Guide
from rlsched.agents.search.ranking import Pool
from rlsched.envs.state import Move, State, without_collection
from rlsched.measure.session import Session
from rlsched.schedule import Schedule
from rlsched.space import Candidate

_PARENTS, _MUTATIONS = 4, 3
_ANALYTIC_SHARE = 1 / 6
_SAMPLES_EACH = 18  # Samples for each candidate requested. More take longer and find no faster kernel.
_HOPELESS_AFTER = 8  # The search gives up after this many trials if all of them failed.
_IDLE_ROUNDS = 5


class Strategy(Protocol):
    def propose(self, start: State, session: Session, count: int, random: np.random.Generator) -> list[Candidate]:
        """Up to `count` candidates that `session` has not measured, the most promising first."""


def _draw(moves: Sequence[Move], logits: np.ndarray, random: np.random.Generator, temperature: float) -> Move:
    """Sample a legal move other than stop. Stop is redundant: choosing each default gives the same schedule."""
    legal = [n for n, move in enumerate(moves) if n and move.is_legal]
    return moves[legal[(logits[legal] + temperature * random.gumbel(size=len(legal))).argmax()]] if legal else moves[0]


def sample(
    start: State,
    temperatures: Sequence[float],
    logits: Callable[[Sequence[State], Sequence[Sequence[Move]]], list[np.ndarray]],
    random: np.random.Generator,
) -> list[Candidate]:
    """Sample one schedule for each temperature, in lockstep, so that equal states are scored only once."""
    states = [start] * len(temperatures)
    while distinct := list(dict.fromkeys(state for state in states if not state.is_complete)):
        moves = [state.moves() for state in distinct]
        offers = dict(zip(distinct, zip(moves, logits(distinct, moves), strict=True), strict=True))
        states = [
            state if state.is_complete else state.after(_draw(*offers[state], random, temperature))
            for state, temperature in zip(states, temperatures, strict=True)
        ]
    return [state.candidate for state in states]


class RandomSearch:
    """Takes each decision uniformly from its unmasked moves."""

    name = "random"

    @without_collection()
    def propose(self, start: State, session: Session, count: int, random: np.random.Generator) -> list[Candidate]:
        found: dict[Schedule, Candidate] = {}
        for _ in range(10 * count):
            candidate, position = start.candidate, 0
            while position < len(candidate.decisions):
                options = candidate.decisions[position].options
                varied = (
                    start.space.vary(candidate, position, options[n], False) for n in random.permutation(len(options))
                )
                candidate, position = next((c for c in varied if not c.reason), candidate), position + 1
            if not session.known(candidate.schedule):
                found[candidate.schedule] = candidate
            if len(found) == count:
                break
        return list(found.values())


class GuidedSearch:
    """Sample from the guide, use it to mutate the best so far, and pick a diverse batch of the most promising.

    `hints` are the choices that won on similar workloads. They get up to half of a batch.
    """

    def __init__(self, guide: Guide, samples: int = 48, hints: Sequence[Mapping[str, Any]] = ()) -> None:
        self.guide, self.name, self._samples, self.hints = guide, guide.name, samples, hints
        self._pool = Pool(guide)

    @without_collection()
    def propose(self, start: State, session: Session, count: int, random: np.random.Generator) -> list[Candidate]:
        space, pool = start.space, self._pool
        pool.follow(session)
        # Each sample costs about the square of the decisions, and a large workload has many.
        share = min(1, (16 / max(1, len(start.candidate.decisions))) ** 2)
        budget = max(2, round(min(self._samples, _SAMPLES_EACH * count) * share))
        samples = max(budget // 4, 2) if pool.fresh else budget
        # A learned guide can be confidently wrong, so some samples are drawn from the analytic prior.
        analytic = round(samples * _ANALYTIC_SHARE) if type(self.guide) is not Guide else 0
        for guide, own in ((self.guide, samples - analytic), (Guide(), analytic)):
            if own:
                pool.add(sample(start, [0.0, *np.linspace(0.6, 1.6, own - 1)], guide.logits, random))
        pool.add(hinted := [space.complete(choices) for choices in self.hints])

        parents = [space.complete(record.choices) for record in session.ranked()[: _PARENTS // 2] if record.choices]
        parents = (parents + pool.pick(_PARENTS - len(parents)))[: max(1, budget // 4)]
        states = [State(space, parent, len(parent.decisions)) for parent in parents if parent.reason is None]
        for _ in range(min(_MUTATIONS, budget // 2) if states else 0):
            moves = [state.moves() for state in states]
            # The guide needs every neighbour analysed anyway, so adding them all to the pool is nearly free.
            pool.add(move.result for own in moves for move in own)
            offers = zip(states, moves, self.guide.logits(states, moves), strict=True)
            states = [state.after(_draw(own, logits, random, 0.5)) for state, own, logits in offers]
        hinted = [candidate for candidate in hinted if candidate.schedule in pool.fresh][: count // 2]
        picked = {candidate.schedule: candidate for candidate in hinted + pool.pick(count)}
        return list(picked.values())[:count] or RandomSearch().propose(start, session, count, random)


def search(
    strategy: Strategy,
    start: State,
    session: Session,
    trials: int,
    random: np.random.Generator,
    deadline: float = np.inf,
    progress: Callable[[], None] = lambda: None,
) -> None:
    """Measure until the session holds `trials` kernels, the deadline passes, or the space has no more."""
    idle = 0
    while (left := trials - len(session.trials)) > 0 and idle < _IDLE_ROUNDS:
        if time.monotonic() > deadline and session.is_out_of_time(deadline):
            break
        done = len(session.trials)
        # Small batches learn sooner; large ones keep the builders busy and spend less on proposing.
        size = max(min(session.builder.workers, trials // 3), min(16, max(4, done // 2)), min(64, done // 4))
        size = min(size, session.builder.workers) if deadline - time.monotonic() < 2 else size
        proposed = [c for c in strategy.propose(start, session, min(left, size), random) if not c.reason][:left]
        session.measure([(candidate.schedule, candidate.choices) for candidate in proposed], deadline, progress)
        idle = 0 if len(session.trials) > done else idle + 1
        if len(session.trials) >= _HOPELESS_AFTER and not session.ranked():
            break
