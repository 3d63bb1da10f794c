"""Comparing search methods: how near each comes to the best known kernel, by trials and by seconds."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlsched.agents.models.agent import Agent, one_thread
from rlsched.agents.search.evolution import EvolutionarySearch
from rlsched.agents.search.guide import Guide
from rlsched.agents.search.strategies import GuidedSearch, RandomSearch, Strategy, search
from rlsched.agents.training.data import analysed
from rlsched.agents.training.learner import Learner
from rlsched.agents.training.runs import Run
from rlsched.backends.artifact import Artifact
from rlsched.cost.analysis import Analysis
from rlsched.envs.state import State
from rlsched.errors import Error
from rlsched.ir.workload import Workload
from rlsched.measure.batches import Setup
from rlsched.measure.cores import Cores
from rlsched.measure.pool import Failure
from rlsched.measure.records import Records, home
from rlsched.measure.session import Session, setting_of
from rlsched.schedule import Schedule, replay
from rlsched.space import Candidate, Extensions, Space
from rlsched.targets import Target
from rlsched.tuning.found import untimed

Method = Callable[[], Strategy]  # Each search gets a new one.
_IMITATION_EPOCHS, _LONG_SHORTLIST, _RETIMED_PER_BATCH = 24, 8, 2
_MOST_IMITATION_UPDATES = 600
_SIDE_BY_SIDE = 24  # The most kernels that are loaded and timed together.
_TIMINGS = 3  # Timings averaged into each figure. Each reloads the kernels, since memory placement affects their times.


class NearestStored:
    """A baseline that proposes the winners of a run's most similar workloads, and the default schedule."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def propose(self, start: State, session: Session, count: int, random: np.random.Generator) -> list[Candidate]:
        known = self._run.targets + self._run.former_targets
        target = next((target for target in known if target.key == session.target.key), known[0])
        with contextlib.closing(self._run.records()) as records:
            winners = records.nearest(session.workload, setting_of(target), 2 * (len(session.trials) + count))
        found = {c.schedule: c for c in map(start.space.complete, [*winners, {}]) if not c.reason}
        return [candidate for schedule, candidate in found.items() if not session.known(schedule)][:count]


def imitator(run: Run) -> Agent:
    """An agent with the run's cost model, and a policy trained by imitation alone, without PPO."""
    agent = run.agent()
    fresh = Agent("imitation", run.kind, agent.sizes, run.seed, run.mode == "free")
    fresh.cost_model.load_state_dict(agent.cost_model.state_dict())
    settings = dataclasses.replace(run.settings, imitation_share=1, fit_steps=0)
    with contextlib.closing(run.records()) as records, contextlib.closing(Cores(Setup())) as cores, one_thread():
        data, learner = analysed(run.data(records), cores), Learner(fresh, settings, Extensions(), cores, [run.seed], 1)
        for update in range(
            updates := min(_IMITATION_EPOCHS * len(data) // settings.episodes, _MOST_IMITATION_UPDATES)
        ):
            learner.update(data, list(data), update / updates)
    return fresh


def built_in_methods(learned: Guide | None, run: Run | None) -> dict[str, Callable[[], Method]]:
    """A factory for each method, by name. Calling a factory loads or trains the method's guide, which can be slow."""

    def guided(search: Callable[[Guide], Strategy], load: Callable[[], Guide]) -> Callable[[], Method]:
        return lambda: functools.partial(search, load())

    methods: dict[str, Callable[[], Method]] = {
        "random": lambda: RandomSearch,
        "evolution": guided(EvolutionarySearch, Guide),
        "prior": guided(GuidedSearch, Guide),
    }
    if learned:
        methods["guided-evolution"] = guided(EvolutionarySearch, lambda: learned)
    if run:
        methods["nearest"] = lambda: functools.partial(NearestStored, run)
        methods["imitation"] = guided(GuidedSearch, functools.partial(imitator, run))
    if learned:
        methods["policy"] = guided(GuidedSearch, lambda: learned)
    return methods


def budgets_up_to(trials: int) -> list[int]:
    return [0, *(n for n in (4 << step for step in range(trials.bit_length())) if n < trials), trials]


def compare(
    workload: Workload,
    target: Target,
    methods: Mapping[str, Method],
    guides: Mapping[str, Guide],
    budgets: Sequence[int],
    seeds: Mapping[str, int],
    long_trials: int,
) -> dict[str, Any]:
    """For each method, seed and budget: the share of the best known speed, and the seconds spent.

    A long evolutionary search with no trained guide supplies a reference kernel, and its trials test the cost models of
    `guides`. It depends on no method, so it is stored for later comparisons, separately from the records of `tune`.
    """
    with contextlib.closing(Records(home() / "evaluation.sqlite")) as records:
        session = Session(workload, target, records)
        random = np.random.default_rng([long_trials, len(session.trials)])
        search(EvolutionarySearch(Guide()), State.start(workload, target), session, long_trials, random)
        anchor, ranked = session.winner(_LONG_SHORTLIST)[2], session.ranked()
    schedules = [replay(workload, record.trace) for record in ranked]
    analyses = [Analysis(schedule, target) for schedule in schedules]
    # The search's own timings drift by more than the cost models differ, so each model's top picks are re-timed.
    picks = {
        name: [_checked(session, schedules[n]) for n in guide.predict(analyses)[0].argsort()[:8]]
        for name, guide in guides.items()
    }
    curves = {
        name: [_curve(workload, target, method, budgets, seed) for seed in range(seeds[name])]
        for name, method in methods.items()
    }
    winners = {kernel.digest: kernel for own in curves.values() for curve in own for kernel, _ in curve}
    winners |= {kernel.digest: kernel for own in picks.values() for kernel in own}
    shares = _shares(session, anchor, list((winners | {anchor.digest: anchor}).values()))
    return {
        "long_share": shares[anchor.digest],
        "share": {n: [[shares[kernel.digest] for kernel, _ in curve] for curve in own] for n, own in curves.items()},
        "seconds": {n: [[seconds for _, seconds in curve] for curve in own] for n, own in curves.items()},
        "regret": {
            name: {f"top{k}_regret": 1 - max(shares[kernel.digest] for kernel in own[:k]) for k in (1, 8)}
            for name, own in picks.items()
        },
    }


def _checked(session: Session, schedule: Schedule) -> Artifact:
    if isinstance(built := session.checked(schedule), Failure):
        raise Error(f"a stored kernel for {session.workload.name} failed ({built.kind}): {built.message}")
    return built


def _curve(
    workload: Workload, target: Target, method: Method, budgets: Sequence[int], seed: int
) -> list[tuple[Artifact, float]]:
    """One search's winner at each budget, with the seconds that a search of that budget alone takes."""
    points: list[tuple[Artifact, float]] = []
    for own in (budgets[:1], budgets[1:]):
        began, random = time.monotonic(), np.random.default_rng(seed)
        # Use a new Space: it caches completions, so a shared one would make later methods look quicker.
        space, session, strategy = Space(workload, target), Session(workload, target, None), method()
        start = State.of(space)
        for trials in own:
            search(strategy, start, session, trials, random)
            searched = time.monotonic()
            kernel = session.winner()[2] if trials else untimed(strategy, start, session, random).artifact
            points.append((kernel, time.monotonic() - began))
            began += time.monotonic() - searched
    return points


def _shares(session: Session, anchor: Artifact, kernels: Sequence[Artifact]) -> dict[str, float]:
    """Each kernel's share of the best known speed, by its digest."""
    # The minimum of noisy timings is biased low, so one timing picks the fastest kernels and another gives the figures.
    first = _speeds(session, [anchor], kernels, brief=True)
    fastest = sorted(kernels, key=lambda kernel: -first[kernel.digest])[:_RETIMED_PER_BATCH]
    return {code: min(1.0, speed) for code, speed in _speeds(session, [anchor, *fastest], kernels).items()}


def _speeds(
    session: Session, baselines: Sequence[Artifact], kernels: Sequence[Artifact], brief: bool = False
) -> dict[str, float]:
    """Each kernel's speed relative to the fastest of `baselines`, timed in the same rounds."""
    found: dict[str, float] = {}
    # Noise in the baselines' times shifts a whole group, so every group takes some of each method's kernels.
    for first in range(groups := -(-len(kernels) // _SIDE_BY_SIDE)):
        group = {kernel.digest: kernel for kernel in (*kernels[first::groups], *baselines)}
        timings = [_times(session, list(group.values()), brief) for _ in range(1 if brief else _TIMINGS)]
        seconds = dict(zip(group, np.exp(np.log(timings).mean(0)).tolist(), strict=True))
        best = min(seconds[baseline.digest] for baseline in baselines)
        found |= {kernel.digest: best / seconds[kernel.digest] for kernel in kernels[first::groups]}
    return found


def _times(session: Session, kernels: Sequence[Artifact], brief: bool) -> list[float]:
    if isinstance(times := session.runner.compare(kernels, session.workload, session.target, brief), Failure):
        raise Error(f"timing the winners for {session.workload.name} failed ({times.kind}): {times.message}")
    return times
