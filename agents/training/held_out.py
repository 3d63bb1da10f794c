"""Held-out evaluation during training: the policy's greedy kernels, timed beside fixed ones."""

import math
import sys
from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from rlsched.agents.models.inference import Trained, shipped_guide
from rlsched.agents.search.guide import Guide
from rlsched.agents.search.strategies import GuidedSearch, RandomSearch
from rlsched.agents.search.tree import sample
from rlsched.agents.training.rollouts import Actor, Task
from rlsched.backends.artifact import Artifact
from rlsched.cost.analysis import Analysis
from rlsched.envs.state import State
from rlsched.measure.batches import Batches
from rlsched.measure.cores import Cores
from rlsched.measure.pool import Failure
from rlsched.measure.session import Session
from rlsched.schedule import Schedule

_RANDOM_TRIALS, _ROUNDS = 8, 24


class _Request(NamedTuple):
    """`fixed` has the baselines' kernels by name, once they are known. `first` is what a run was told to start from."""

    actor: Actor
    task: Task
    fixed: Mapping[str, Artifact] | None
    first: Trained | None
    has_random: bool = True


class _Result(NamedTuple):
    """`seen` has the features and log seconds of every kernel that was timed."""

    seconds: dict[str, float]
    fixed: Mapping[str, Artifact]
    nest: str
    seen: list[tuple[np.ndarray, float]]


def _baselines(request: _Request) -> dict[str, list[Schedule]]:
    """The fastest of each list is kept for the whole run."""
    (actor, task, _, first, has_random), random = request, np.random.default_rng(0)
    start, session = State.start(*task, actor.extensions), Session(*task, None)
    guides = filter(None, (Guide(), shipped_guide(task.target.kind)))
    found = {"reference": [own for guide in guides for own in GuidedSearch(guide).propose(start, session, 1, random)]}
    if has_random:
        found["random"] = RandomSearch().propose(start, session, _RANDOM_TRIALS, np.random.default_rng(0))
    if first:
        found["start"] = [sample(actor._replace(agent=first).root(task), random, 0).candidate]
    return {name: [candidate.schedule for candidate in own] for name, own in found.items()}


def _evaluate(batches: Batches, request: _Request) -> _Result:
    (actor, (workload, target), fixed, *_), random = request, np.random.default_rng(0)
    lists: dict[str, Sequence[Schedule | Artifact]] = {name: [own] for name, own in (fixed or {}).items()}
    with batches.between_timings():
        lists |= {} if fixed else _baselines(request)
        lists["policy"] = [greedy := sample(actor.root(request.task), random, 0).candidate.schedule]
        kernels = [kernel for own in lists.values() for kernel in own]
        tables = {own: Analysis(own, target).table for own in kernels if isinstance(own, Schedule)}
    timings = {
        kernels[own.position]: own
        for own in batches.measure(workload, target, kernels, least=len(kernels), rounds=_ROUNDS)
    }
    best = {name: min(map(timings.__getitem__, own), key=lambda timing: timing.seconds) for name, own in lists.items()}
    return _Result(
        {name: float(timing.seconds) for name, timing in best.items()},
        {name: timing.artifact for name, timing in best.items() if name != "policy"},
        str(greedy),
        [(table, math.log(timings[own].seconds)) for own, table in tables.items()],
    )


class Evaluation:
    """The measurements stay out of the run's records, so that training never sees them."""

    def __init__(self, tasks: Sequence[Task], cores: Cores, first: Trained | None) -> None:
        self._tasks, self._cores, self._first = tasks, cores, first
        self._earliest: dict[Task, _Result] = {}
        self.nests: dict[str, str] = {}  # the latest greedy schedules, by workload

    def _results(self, actor: Actor) -> dict[Task, _Result]:
        """Of the workloads whose kernels worked. If one of the random kernels fails, a workload does without them."""
        found: dict[Task, _Result] = {}
        fixed = {task: result.fixed for task, result in self._earliest.items()}
        requests = [_Request(actor, task, fixed.get(task), self._first) for task in self._tasks]
        while requests:
            results, again = self._cores.run_all(_evaluate, requests, self._tasks[0].target), []
            for request, result in zip(requests, results, strict=True):
                if not isinstance(result, Failure):
                    found[request.task] = result
                    self._earliest.setdefault(request.task, result)
                    self.nests[request.task.workload.name] = result.nest
                elif request.has_random and not request.fixed:
                    again.append(request._replace(has_random=False))
                else:
                    cause = f"{result.kind}: {result.message.strip().splitlines()[-1]}"
                    print(f"rlsched: this evaluation lacks {request.task.workload.name} ({cause})", file=sys.stderr)
            requests = again
        return found

    def run(self, actor: Actor) -> dict[str, float]:
        """Figures by their TensorBoard tags."""
        timed = [
            (2 * task.workload.timed_points / 1e9, result.seconds) for task, result in self._results(actor).items()
        ]
        figures = {"failures/held_out": float(len(self._tasks) - len(timed))}
        for name in {name for _, seconds in timed for name in seconds}:
            rows = [(work, seconds) for work, seconds in timed if name in seconds]
            figures[f"held_out/gflops_{name}"] = geometric_mean(work / own[name] for work, own in rows)
            if name != "policy":
                tag = "greedy_share" if name == "reference" else f"policy_over_{name}"
                figures[f"held_out/{tag}"] = geometric_mean(own[name] / own["policy"] for _, own in rows)
        # The cost model is tested on the first evaluation's kernels for the whole run. Later kernels are all nearly
        # equally fast and harder to rank, so adding them would make the curves fall while the model improved.
        qualities = [
            ranking_quality(actor.agent.predict_tables([table for table, _ in seen])[0], np.array([s for _, s in seen]))
            for *_, seen in self._earliest.values()
            if len(seen) > 2
        ]
        for name in qualities[0] if qualities else ():
            figures[f"cost_model/held_out_{name}"] = float(np.mean([quality[name] for quality in qualities]))
        return figures


def ranking_quality(predicted: np.ndarray, measured: np.ndarray) -> dict[str, float]:
    """From log seconds: rank correlation, and the share of the best speed lost by measuring only the top 1 or 8."""
    order = predicted.argsort()
    regrets = {f"top{k}_regret": float(1 - np.exp(measured.min() - measured[order[:k]].min())) for k in (1, 8)}
    return {"rank_correlation": float(np.corrcoef(order.argsort(), measured.argsort().argsort())[0, 1]), **regrets}
