"""One visit to a workload: propose kernels with the policy, and time them. This runs in the workers, without torch."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlsched.agents.search.tree import Node, restart, sample
from rlsched.agents.training.rollouts import Actor, Task
from rlsched.cost.analysis import analysis_of
from rlsched.envs.state import State
from rlsched.ir.collection import without_collection
from rlsched.measure.batches import Batches
from rlsched.measure.records import Record
from rlsched.schedule import replay
from rlsched.space import Candidate

_OVERSAMPLING = 2  # For each kernel that the cost model picks, it sees this many.
_FEWEST = 6  # new kernels in a visit, however long they take


class Visit(NamedTuple):
    """`again` are earlier records to time beside the new kernels, which shows how far the machine has drifted."""

    actor: Actor
    task: Task
    fastest: Sequence[Mapping[str, Any]]  # the choices of the task's best kernels
    again: Sequence[Record]
    known: Collection[str]  # the codes of all its kernels
    seconds: float
    seed: int


class Proposal(NamedTuple):
    """`on_policy` are the candidates that are plain samples of the policy, and `masked` a share of the moves tried."""

    candidates: list[Candidate]
    on_policy: set[Candidate]
    masked: float


class Result(NamedTuple):
    """`times` has the seconds of every kernel by its code, and `on_policy` the codes of the policy's plain samples."""

    records: list[Record]
    tables: list[np.ndarray]
    times: dict[str, float]
    on_policy: list[str]
    masked: float


@without_collection()
def propose(visit: Visit) -> Proposal:
    """In the order to time them, so that any first few are a mix. A first visit begins with the plainest schedule."""
    (actor, task, fastest, *_), random = visit, np.random.default_rng(visit.seed)
    settings, root, agent = actor.settings, actor.root(task), actor.agent
    ranked = round(settings.ranked_share * settings.visit_kernels)
    tried: set[Node] = set()

    def drawn(start: Node, temperature: float = 1) -> Candidate:
        steps, candidate = sample(start, random, temperature, settings.explore * bool(temperature))
        tried.update(node for node, _ in steps)
        return candidate

    def near_the_best() -> Candidate:
        choices = fastest[int(random.integers(min(3, len(fastest))))]
        parent = root.state.space.complete(choices)
        if agent.is_free or random.random() < 0.5 or not (mutations := root.state.space.mutations(parent)):
            return drawn(restart(root, choices, random), 1.5)
        return root.state.space.vary(parent, *mutations[random.integers(len(mutations))][1:], True)

    count = settings.visit_kernels + (_OVERSAMPLING - 1) * ranked
    restarts = random.random(count) < settings.restart_share * bool(fastest)
    found = [near_the_best() if restarted else drawn(root) for restarted in restarts]
    on_policy = {candidate for candidate, restarted in zip(found, restarts, strict=True) if not restarted}
    found = list({own.schedule: own for own in found if not own.reason}.values())
    plain, rest = found[: settings.visit_kernels - ranked], found[settings.visit_kernels - ranked :]
    if rest:
        # Optimism sends the timings to where the ensemble disagrees.
        mean, spread = agent.predict([analysis_of(candidate, task.target) for candidate in rest])
        rest = [rest[n] for n in (mean - spread).argsort()[:ranked]]
    mixed = sorted(
        [(n / len(own), candidate) for own in (plain, rest) for n, candidate in enumerate(own)], key=lambda p: p[0]
    )
    first = [] if visit.known else [State.start(*task, actor.extensions, agent.is_free, plain=True).candidate]
    masked = sum(len(node.masked) for node in tried)
    candidates = [*first, drawn(root, 0), *(candidate for _, candidate in mixed)]
    return Proposal(candidates, on_policy, masked / max(1, masked + len(tried)))


def visit(batches: Batches, request: Visit) -> Result:
    """A job for `Cores`."""
    (workload, target), (candidates, on_policy, masked) = request.task, propose(request)
    again = [replay(workload, record.trace) for record in request.again]
    schedules = [*again, *(candidate.schedule for candidate in candidates)]
    least = len(again) + _FEWEST
    timings = batches.measure(workload, target, schedules, request.known, request.seconds, least)
    fresh = [own for own in timings if own.position >= len(again) and own.code not in request.known]
    new = [(own, candidates[own.position - len(again)]) for own in {own.code: own for own in fresh}.values()]
    return Result(
        [Record(own.code, list(candidate.schedule.trace), candidate.choices, own.seconds) for own, candidate in new],
        [analysis_of(candidate, target).table for _, candidate in new],
        {own.code: own.seconds for own in timings},
        [own.code for own, candidate in new if candidate in on_policy],
        masked,
    )
