"""Search strategies, which say what to measure next, and the loop that measures it."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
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

_PARENTS, _CLIMBS = 2, 2  # measured kernels to mutate, and steps of mutating the most promising unmeasured one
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


class GreedySearch:
    """The guide's likeliest moves, and nothing else: no cost model and no samples."""

    def __init__(self, guide: Guide) -> None:
        self.guide, self.name = guide, f"the likeliest moves of: {guide.name}"

    @without_collection()
    def propose(self, start: State, session: Session, count: int, random: np.random.Generator) -> list[Candidate]:
        candidate = sample(_root(self.guide, start), random, 0).candidate
        return [] if session.known(candidate.schedule) else [candidate]


class GuidedSearch:
    """Sample from the guide, mutate the best so far, and pick a diverse batch of the most promising.

    `hints` are the choices that won on similar workloads. They get up to half of a batch.
    """

    def __init__(self, guide: Guide, samples: int = 48, hints: Sequence[Mapping[str, Any]] = ()) -> None:
        self.guide, self.name, self._samples, self.hints = guide, guide.name, samples, hints
        self._pool = Pool(guide)

    @without_collection()
    def propose(self, start: State, session: Session, count: int, random: np.random.Generator) -> list[Candidate]:
        (pool := self._pool).follow(session)
        space, root = start.space, _root(guide := pool.guide, start)
        # The prior completes every option, so a sample costs it about the square of the decisions.
        share = min(1, _USUAL_DECISIONS / max(1, len(space.default.decisions))) ** (2 if type(guide) is Guide else 1)
        budget = max(2, round(min(self._samples, _SAMPLES_EACH * count) * share))
        temperatures = np.linspace(0.6, 1.6, (max(budget // 4, 2) if session.trials else budget) - 1)
        is_first, sampled = not pool.fresh, [sample(root, random, own).candidate for own in (0, *temperatures)]
        pool.add(sampled)
        if guide.lean and is_first:
            # A learned guide can be wrong, so the prior has its say if that is likely, or if timings can show it.
            _, uncertainty = guide.predict([analysis_of(candidate, space.target) for candidate in sampled])
            is_asked = share > 0.25 and (count > 1 or lean_of(guide, uncertainty) > 0.5)
            pool.add([sample(Node(start, Guide().logits), random, 0).candidate if is_asked else space.default])
        pool.add(hinted := [space.complete(choices) for choices in self.hints])

        parents = [record.choices for record in session.ranked()[:_PARENTS] if record.choices]
        for _ in range(min(_CLIMBS, budget // 4)):
            for choices in [*parents, *(candidate.choices for candidate in pool.pick(1))]:
                pool.add(self._neighbours(root, choices, budget, random))
            parents = []
        hinted = [candidate for candidate in hinted if candidate.schedule in pool.fresh][: count // 2]
        picked = {candidate.schedule: candidate for candidate in hinted + pool.pick(count)}
        return list(picked.values())[:count] or RandomSearch().propose(start, session, count, random)

    def _neighbours(
        self, root: Node, choices: Mapping[str, Any], most: int, random: np.random.Generator
    ) -> list[Candidate]:
        """Mutations, or in free mode rollouts that start part of the way to the choices."""
        if root.state.is_free:
            return [sample(restart(root, choices, random), random).candidate for _ in range(most // 8)]
        space = root.state.space
        mutations = space.mutations(parent := space.complete(choices))
        return [
            space.vary(parent, mutations[n][1], mutations[n][2], True)
            for n in random.permutation(len(mutations))[:most]
        ]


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
