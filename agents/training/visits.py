"""One visit to a workload: propose kernels with the policy, and time them. This runs in the workers, without torch."""

import itertools
import json
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlsched.agents.search.tree import Node, sample
from rlsched.agents.training.rollouts import Actor, Task
from rlsched.backends.artifact import Artifact
from rlsched.cost.analysis import analysis_of
from rlsched.envs.state import State
from rlsched.ir.collection import without_collection
from rlsched.measure import retiming
from rlsched.measure.batches import Batches
from rlsched.measure.records import Record
from rlsched.schedule import Schedule, replay
from rlsched.space import Candidate

_FEWEST = 4  # new kernels in a visit, however long they take
_ATTEMPTS = 3  # for each kernel of a visit, as a small space soon has no new ones
_WARMING, _HOTTEST = 1.05, 3.0  # of the temperature, at each sample that repeats an earlier kernel


def trace_key(trace: Sequence[Any]) -> int:
    """Known before a kernel is built, as its code is not."""
    return zlib.crc32(json.dumps(trace).encode())


class Visit(NamedTuple):
    """`again` are earlier kernels, built if they are at hand. Timing them shows how far the machine has drifted."""

    actor: Actor
    task: Task
    again: Sequence[tuple[Record, Artifact | None]]
    known: Collection[str]  # the codes of all its kernels
    seconds: float
    seed: int
    tried: Collection[int] = ()  # the `trace_key` of each, and of those that did not work


class Result(NamedTuple):
    """`times` has the seconds of every kernel by its code, and `on_policy` the codes of the policy's plain samples."""

    records: list[Record]
    tables: list[np.ndarray]
    times: dict[str, float]
    artifacts: dict[str, Artifact]
    on_policy: list[str]
    masked: float  # a share of the moves that were tried


class Proposals:
    """A visit's candidates, made as they are asked for. A first visit begins with the plainest schedule."""

    def __init__(self, visit: Visit) -> None:
        self._visit, self._random = visit, np.random.default_rng(visit.seed)
        self._root, self._tried = visit.actor.root(visit.task), set[Node]()
        self._temperature = 1.0
        self.made: list[Candidate] = []
        self.tables: list[np.ndarray] = []
        self.on_policy: set[Candidate] = set()

    def __iter__(self) -> Iterator[Schedule]:
        (agent, extensions, settings), seen = self._visit.actor, set(self._visit.tried)
        first = (
            []
            if self._visit.known
            else [State.start(*self._visit.task, extensions, agent.is_free, plain=True).candidate]
        )
        others = (self._next() for _ in range(_ATTEMPTS * settings.visit_kernels))
        greedy = [own for own in [self._sampled(0)] if trace_key(own.schedule.trace) not in seen]
        for candidate in itertools.chain(first, greedy, others):
            if (key := trace_key(candidate.schedule.trace)) in seen:
                self._temperature = min(_WARMING * self._temperature, _HOTTEST)
            elif not candidate.reason:
                seen.add(key)
                self.made.append(candidate)
                # Now, as another worker may be timing by the time that the features are sent.
                self.tables.append(analysis_of(candidate, self._visit.task.target).table)
                yield candidate.schedule
                if len(self.made) == settings.visit_kernels:
                    return

    @property
    def masked(self) -> float:
        masked = sum(len(node.masked) for node in self._tried)
        return masked / max(1, masked + len(self._tried))

    @without_collection()
    def _next(self) -> Candidate:
        agent, _, settings = self._visit.actor
        is_ranked, candidate = self._random.random() < settings.ranked_share, self._sampled(self._temperature)
        others = (self._sampled(self._temperature) for _ in range(settings.tournament - 1))
        if is_ranked and (valid := [own for own in (candidate, *others) if not own.reason]):
            # Optimism sends the timings to where the ensemble disagrees.
            mean, spread = agent.predict([analysis_of(own, self._visit.task.target) for own in valid])
            return valid[(mean - spread).argmin()]
        if self._temperature == 1:
            self.on_policy.add(candidate)
        return candidate

    def _sampled(self, temperature: float) -> Candidate:
        explore = self._visit.actor.settings.explore * bool(temperature)
        steps, candidate = sample(self._root, self._random, temperature, explore)
        self._tried.update(node for node, _ in steps)
        return candidate


def to_time_again(earlier: Sequence[Record]) -> list[Record]:
    """Up to two baselines, and then the fastest kernels, whose times are biased low."""
    return list({own.code: own for own in (*retiming.baselines(earlier)[:2], *retiming.fastest(earlier, 2))}.values())


def visit(batches: Batches, request: Visit) -> Result:
    """A job for `Cores`."""
    (workload, target), proposals = request.task, Proposals(request)
    again = (artifact or replay(workload, record.trace) for record, artifact in request.again)
    kernels: Iterable[Schedule | Artifact] = itertools.chain(again, proposals)
    first = len(request.again)
    timings = batches.measure(workload, target, kernels, request.known, request.seconds, first + _FEWEST)
    times = {own.artifact.digest: own.seconds for own in timings}
    places = {own.artifact.digest: own.position - first for own in timings if own.position >= first}
    new = {code: proposals.made[place] for code, place in places.items() if code not in request.known}
    records = [Record(code, list(own.schedule.trace), own.choices, times[code]) for code, own in new.items()]
    # Artifacts are most of a result's bytes, so only those go back that the coordinator lacks and is likely to want.
    wanted = {own.code for own in to_time_again(records)} | {own.code for own, built in request.again if not built}
    return Result(
        records,
        [proposals.tables[places[code]] for code in new],
        times,
        {own.artifact.digest: own.artifact for own in timings if own.artifact.digest in wanted},
        [code for code, candidate in new.items() if candidate in proposals.on_policy],
        proposals.masked,
    )
