"""Finding a kernel for each distinct workload of a graph, and deciding whether it beats PyTorch."""

import contextlib
import functools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlsched.agents.search.guide import Guide
from rlsched.agents.search.strategies import GuidedSearch
from rlsched.backends.artifact import Artifact
from rlsched.backends.cpu.eviction import can_evict
from rlsched.envs.state import State
from rlsched.errors import Error
from rlsched.graph import cache
from rlsched.graph.cache import Comparison
from rlsched.graph.fusion import Group
from rlsched.graph.pytorch import Tensors
from rlsched.graph.scheduler import ROUND, Task, schedule
from rlsched.graph.timing import time_beside_pytorch
from rlsched.ir.workload import Workload
from rlsched.measure.pool import Failure
from rlsched.measure.records import Records
from rlsched.measure.runner import Runner
from rlsched.measure.session import Session
from rlsched.measure.stalls import Stalled
from rlsched.measure.workers import shared_workers
from rlsched.schedule import Schedule, annotate, replay
from rlsched.space.postprocs.annotations import apply_parallel
from rlsched.space.rules.cpu_marking import JOBS_PER_CORE
from rlsched.targets import CpuTarget, Target
from rlsched.tuning.found import Found, join, untimed
from rlsched.tuning.pieces import pieces_of
from rlsched.tuning.progress import progress_bar
from rlsched.tuning.reuse import finder_of, hints_for
from rlsched.tuning.tune import load_guide

# A model has many workloads, so each draws fewer schedules from the policy than `tune` does.
_SAMPLES, _UNTIMED_SAMPLES = 24, 4
_NO_TIME = "the budget of seconds ran out first"


def are_cold(weight_bytes: int, target: Target) -> bool:
    """Whether each call of a model finds its weights in main memory, as they do not fit the cache."""
    return isinstance(target, CpuTarget) and can_evict(target) and 2 * weight_bytes > target.caches[2]


@dataclass
class Search:
    """How a graph's workloads are tuned. `seconds` is the whole model's budget, and `deadline` ends this graph's part.

    `weight_bytes` are those of all the graph's weights.
    """

    target: Target
    trials: int
    seconds: float | None
    deadline: float
    policy: str | None
    weight_bytes: int

    @functools.cached_property
    def guide(self) -> Guide:
        return load_guide(self.policy, self.target)

    @functools.cached_property
    def policy_key(self) -> str:
        """A run that has trained on is another policy."""
        return "" if self.policy is None else finder_of(GuidedSearch(self.guide)).key


@dataclass(eq=False)
class Entry:
    """One distinct workload, and the groups that are it."""

    workload: Workload
    groups: list[Group]
    paths: list[Path]
    comparison: Comparison
    artifact: Artifact | None = None
    measured: int = 0


def by_workload(groups: Iterable[Group]) -> dict[Workload, list[Group]]:
    alike = defaultdict[Workload, list[Group]](list)
    for group in groups:
        if group.translation:
            alike[group.translation.workload].append(group)
    return alike


def kernels_of(entries: Iterable[Entry]) -> dict[Group, Artifact]:
    """For each group that is not left to PyTorch."""
    return {
        g: entry.artifact for entry in entries if entry.artifact and not entry.comparison.reason for g in entry.groups
    }


def choose(groups: Sequence[Group], constants: Callable[[], Tensors], search: Search) -> list[Entry]:
    target, trials, seconds = search.target, search.trials, search.seconds
    entries, stored, fresh = list[Entry](), list[Entry](), list[Entry]()
    for workload, own in by_workload(groups).items():
        paths = cache.paths_of(workload, target, search.policy_key)
        found = next((known for path in paths if (known := cache.read(path)) and known.covers(trials, seconds)), None)
        entries.append(entry := Entry(workload, own, paths, Comparison(trials, seconds)))
        if found:
            entry.comparison = found
        (stored if entry.comparison is found else fresh).append(entry)
    for entry in _rebuild(stored, target):
        entry.comparison = Comparison(trials, seconds)
        fresh.append(entry)
    if not fresh:
        return entries
    # The runner is closed, since it holds the reference results, which can be larger than the model.
    is_cold = are_cold(search.weight_bytes, target)
    with contextlib.closing(Runner(flush_cache=True) if is_cold else shared_workers()[1]) as runner:
        _search(fresh, search, runner)
    compared = [entry for entry in fresh if trials and entry.artifact]
    if kernels := {group: entry.artifact for entry in compared if entry.artifact for group in entry.groups}:
        times = time_beside_pytorch(kernels, constants(), target)
        compared = [entry for entry in compared if all(group in times for group in entry.groups)]
        for entry in compared:
            if steady := [times[g] for g in entry.groups if not any(isinstance(own, Stalled) for own in times[g])]:
                entry.comparison.before, entry.comparison.after = map(statistics.fmean, zip(*steady, strict=True))
    for entry in fresh:
        # A failure is not stored, as its cause may pass. Nor is a comparison that another process spoiled.
        if (
            entry.artifact and (entry.comparison.before or entry not in compared)
        ) or entry.comparison.problem == _NO_TIME:
            entry.comparison.threads = getattr(target, "threads", 0)
            for path in entry.paths:
                cache.write(path, entry.comparison)
    return entries


def _rebuild(entries: Sequence[Entry], target: Target) -> list[Entry]:
    """Build the stored winners. Returns those whose code is not the one that was checked.

    For another number of threads the code always differs, so it is checked again.
    """
    wanted, threads = [entry for entry in entries if not entry.comparison.reason], getattr(target, "threads", 0)
    schedules: dict[Entry, Schedule] = {}
    for entry in wanted:
        with contextlib.suppress(Error, LookupError, TypeError, ValueError):  # The stored trace may be damaged.
            schedules[entry] = stored = replay(entry.workload, entry.comparison.trace or [])
            if entry.comparison.threads == 1 < threads:
                schedules[entry] = apply_parallel(
                    annotate(stored, None, None, "parallel", threads * JOBS_PER_CORE), target
                )
    results = shared_workers()[0].build(list(schedules.values()), target) if schedules else []
    for entry, built in zip(schedules, results, strict=True):
        is_moved = entry.comparison.threads not in (0, threads)
        if isinstance(built, Failure) or (is_moved and shared_workers()[1].check(built, entry.workload, target)):
            continue
        entry.artifact = built if is_moved or built.digest == entry.comparison.digest else None
    if any(entry.comparison.threads not in (0, threads) for entry in schedules):
        shared_workers()[1].close()
    return [entry for entry in wanted if not entry.artifact]


def _search(entries: Sequence[Entry], search: Search, runner: Runner) -> None:
    target, trials, deadline, guide = search.target, search.trials, search.deadline, search.guide
    finder = finder_of(GuidedSearch(guide))
    with contextlib.ExitStack() as stack:
        records = stack.enter_context(contextlib.closing(Records(optional=True)))
        bar, tasks = stack.enter_context(progress_bar()), dict[Entry, list[Task]]()

        def session_of(workload: Workload) -> Session:
            session = Session(workload, target, records, runner=runner, finder=finder)
            return stack.enter_context(contextlib.closing(session))

        for entry in entries:
            sessions = list(map(session_of, pieces_of(entry.workload, target)))
            share = min(trials, max(ROUND, trials // len(sessions)))
            for session in sessions:
                strategy = GuidedSearch(guide, _SAMPLES if trials else _UNTIMED_SAMPLES, hints_for(session))
                start, random = State.start(session.workload, target), np.random.default_rng(len(session.trials))
                tasks.setdefault(entry, []).append(Task(session, len(entry.groups), share, strategy, start, random))
        every = [task for own in tasks.values() for task in own]
        every[0].session.warm_up(max(1, trials))
        line = bar.add_task(f"tuning {len(entries)} workloads", total=sum(task.trials for task in every) + len(entries))
        if trials:
            schedule(every, deadline, lambda: bar.advance(line))
        for entry in sorted(entries, key=lambda own: -len(own.groups) * own.workload.largest_timed.points):
            try:
                pieces = [_winner(task, deadline) for task in tasks[entry]]
                winner = join(session_of(entry.workload), pieces, False, deadline) if pieces[1:] else pieces[0]
                entry.artifact = winner.artifact
                entry.comparison.trace, entry.comparison.digest = list(winner.schedule.trace), winner.artifact.digest
            except Error as error:
                entry.comparison.problem = _NO_TIME if time.monotonic() > deadline else str(error)
            entry.measured = sum(task.session.measured for task in tasks[entry])
            bar.advance(line)


def _winner(task: Task, deadline: float) -> Found:
    trials, is_late = task.trials, time.monotonic() > deadline
    if is_late and not task.session.best():
        raise Error(_NO_TIME)
    if trials and not is_late and math.isfinite(task.expected_gain):
        return Found.of(task.session, deadline)
    if trials and not task.session.ranked() and task.session.trials:
        raise task.session.no_kernel()
    return untimed(task.strategy, task.start, task.session, task.random, deadline)
