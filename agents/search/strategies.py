"""Search strategies, which say what to measure next, and the loop that measures it."""

import collections
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from rlsched.agents.search.guide import Guide
from rlsched.agents.search.ranking import Pool, lean_of
from rlsched.agents.search.tree import Node, restart, sample
from rlsched.cost.analysis import analysis_of
from rlsched.envs.state import State
from rlsched.ir.collection import without_collection
from rlsched.measure.session import Session
from rlsched.schedule import Schedule
from rlsched.space import Candidate

_PARENTS = 2  # measured kernels to mutate
_USUAL_DECISIONS = 20  # A workload with more gets fewer samples.
_SAMPLES_EACH = 18  # Samples for each candidate requested. More take longer and find no faster kernel.
_HOPELESS_AFTER = 8  # The search gives up after this many trials if all of them failed.
_IDLE_ROUNDS = 5


class Strategy(Protocol):
    def propose(self, start: State, session: Session, count: int, random: np.random.Generator) -> list[Candidate]:
        """Up to `count` candidates that `session` has not measured, the most promising first."""


class RandomSearch:
    """Takes each decision uniformly from its unmasked moves."""

    name = "random"

    @without_collection()
    def propose(self, start: State, session: Session, count: int, random: np.random.Generator) -> list[Candidate]:
        found: dict[Schedule, Candidate] = {}
        root = Node(start, Guide().logits)
        for _ in range(10 * count):
            if not session.known((candidate := sample(root, random, math.inf).candidate).schedule):
                found[candidate.schedule] = candidate
            if len(found) == count:
                break
        return list(found.values())


def _root(guide: Guide, start: State) -> Node:
    return Node(State.of(start.space, guide.is_free), guide.logits)


def likeliest(guide: Guide, start: State) -> Candidate:
    return sample(_root(guide, start), np.random.default_rng(0), 0).candidate


class GreedySearch:
    """The guide's likeliest moves, and nothing else: no cost model and no samples."""

    def __init__(self, guide: Guide) -> None:
        self.guide, self.name = guide, f"the likeliest moves of: {guide.name}"

    @without_collection()
    def propose(self, start: State, session: Session, count: int, random: np.random.Generator) -> list[Candidate]:
        candidate = likeliest(self.guide, start)
        return [] if session.known(candidate.schedule) else [candidate]


class GuidedSearch:
    """Sample from the guide, mutate the best so far, and pick a diverse batch of the most promising.

    `hints` are the choices that won on similar workloads. They get up to half of a batch. So do, in the first batch,
    the fastest kernels that the guide's training timed for this very workload.
    """

    def __init__(self, guide: Guide, samples: int = 48, hints: Sequence[Mapping[str, Any]] = ()) -> None:
        self.guide, self.name, self._samples, self.hints = guide, guide.name, samples, hints
        self._pool = Pool(guide)
        self._begun: tuple[Session, Iterator[None]] | None = None

    def prepare(self, start: State, session: Session, count: int, random: np.random.Generator) -> Iterator[None]:
        """In short steps, the part of the next proposal that needs no timing of the batch that is being built."""
        self._begun = session, self._explore(start, max(2, self._budget(start, count) // 4), count, random)
        return self._begun[1]

    @without_collection()
    def propose(self, start: State, session: Session, count: int, random: np.random.Generator) -> list[Candidate]:
        (pool := self._pool).follow(session)
        known = [] if session.trials else self._from_training(start, max(1, count // 2))
        if len(known) == count:
            return known
        begun, self._begun, budget = self._begun, None, self._budget(start, count)
        draws = max(2, budget // 4) if session.trials else budget
        steps = begun[1] if begun and begun[0] is session else self._explore(start, draws, count, random)
        collections.deque(steps, 0)
        parents = [record.choices for record in session.ranked()[:_PARENTS] if record.choices]
        collections.deque(self._climb(start, parents, budget, random), 0)
        collections.deque(self._climb(start, None, budget if budget >= 8 else 0, random), 0)
        pool.add(hinted := [start.space.complete(choices) for choices in self.hints])
        hinted = [candidate for candidate in hinted if candidate.schedule in pool.fresh][: count // 2]
        picked = {candidate.schedule: candidate for candidate in known + hinted + pool.pick(count)}
        return list(picked.values())[:count] or RandomSearch().propose(start, session, count, random)

    def _from_training(self, start: State, most: int) -> list[Candidate]:
        fastest = self.guide.timed(start.space.workload, start.space.target)[:most]
        candidates = [start.space.complete(record.choices) for record in fastest if record.choices]
        return [candidate for candidate in candidates if not candidate.reason]

    def _share(self, start: State) -> float:
        """The prior completes every option, so a sample costs it about the square of the decisions."""
        share = min(1, _USUAL_DECISIONS / max(1, len(start.space.default.decisions)))
        return share**2 if type(self._pool.guide) is Guide else share

    def _budget(self, start: State, count: int) -> int:
        return max(2, round(min(self._samples, _SAMPLES_EACH * count) * self._share(start)))

    def _explore(self, start: State, draws: int, count: int, random: np.random.Generator) -> Iterator[None]:
        """Sample, and mutate the most promising candidate."""
        pool, space = self._pool, start.space
        root, is_first, sampled = _root(guide := pool.guide, start), not pool.fresh, []
        for temperature in (0, *np.linspace(0.6, 1.6, draws - 1)):
            sampled.append(sample(root, random, temperature).candidate)
            yield
        pool.add(sampled)
        if guide.lean and is_first:
            # A learned guide can be wrong, so the prior has its say if that is likely, or if timings can show it.
            _, uncertainty = guide.predict([analysis_of(candidate, space.target) for candidate in sampled])
            is_asked = self._share(start) > 0.25 and (count > 1 or lean_of(guide, uncertainty) > 0.5)
            pool.add([likeliest(Guide(), start) if is_asked else space.default])
        pool.add(space.complete(choices) for choices in self.hints)
        yield from self._climb(start, None, self._budget(start, count), random)

    def _climb(
        self, start: State, parents: Sequence[Mapping[str, Any]] | None, most: int, random: np.random.Generator
    ) -> Iterator[None]:
        """Add up to `most` neighbours of each parent, or with None of the most promising unmeasured candidate."""
        if most < 4:
            return
        root = _root(self._pool.guide, start)
        for choices in [own.choices for own in self._pool.pick(1)] if parents is None else parents:
            for candidate in self._neighbours(root, choices, most, random):
                self._pool.add([candidate])
                if not candidate.reason:
                    analysis_of(candidate, start.space.target).table  # noqa: B018
                yield

    def _neighbours(
        self, root: Node, choices: Mapping[str, Any], most: int, random: np.random.Generator
    ) -> Iterator[Candidate]:
        """Mutations, or in free mode rollouts that start part of the way to the choices."""
        if root.state.is_free:
            return (sample(restart(root, choices, random), random).candidate for _ in range(most // 8))
        space = root.state.space
        mutations = space.mutations(parent := space.complete(choices))
        chosen = random.permutation(len(mutations))[:most]
        return (space.vary(parent, mutations[n][1], mutations[n][2], True) for n in chosen)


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
        batch, later = [(own.schedule, own.choices) for own in proposed], min(left - len(proposed), size)
        ahead = strategy.prepare(start, session, later, random) if later and isinstance(strategy, GuidedSearch) else ()
        session.measure(batch, deadline, progress, ahead)
        idle = 0 if len(session.trials) > done else idle + 1
        if len(session.trials) >= _HOPELESS_AFTER and not session.ranked():
            break
