"""Collecting timings: handing visits to the workers, and storing what comes back."""

import collections
import math
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rlsched.agents.training import visits
from rlsched.agents.training.data import Data, Timed
from rlsched.agents.training.learner import Learner
from rlsched.agents.training.rollouts import Task
from rlsched.agents.training.visits import Result, Visit
from rlsched.backends.artifact import Artifact
from rlsched.cost.analysis import analysis_of
from rlsched.errors import Error
from rlsched.measure import retiming
from rlsched.measure.cores import Cores
from rlsched.measure.locks import sharing_the_cpu
from rlsched.measure.pool import Failure
from rlsched.measure.records import Records
from rlsched.measure.session import Session
from rlsched.measure.stalls import Stalled

# Makes a task's session with the user's builder, runner, passes and extensions, on a store or on none.
Sessions = Callable[[Task, Records | None], Session]
_FAILURE_KINDS = [f"{role} {how}" for role in ("build", "run") for how in ("error", "timeout", "crash")]
_FAILURE_KINDS += ["wrong result", "stalled"]
_SMALL = {"cpu": 3e7, "cuda": 5e10}  # points, beyond which a workload's kernels take longer to time than to build
_FEWEST_VISITS = 5  # of a worker in a round. A short run learns more from more workloads than from longer visits.
_HOPELESS_AFTER = 8  # Training gives up after this many failed kernels if none has worked.


class Collector:
    """Adds to `data` and to `records`. Small workloads and seldom visited ones go first."""

    def __init__(
        self, tasks: Sequence[Task], data: Data, records: Records, learner: Learner, cores: Cores, sessions: Sessions
    ) -> None:
        self._tasks, self._data, self._records = tasks, data, records
        self._learner, self._cores, self._sessions = learner, cores, sessions
        self._visits = collections.Counter({task: -(-len(own.records) // 32) for task, own in data.items()})
        self._artifacts: dict[Task, dict[str, Artifact]] = {}
        self._failed: dict[Task, set[int]] = {}
        self.no_kernel: Error | None = None  # why, while none has worked
        self.timings = sum(len(own.records) for own in data.values())

    @property
    def is_done(self) -> bool:
        return 0 < self._learner.settings.max_timings <= self.timings

    def collect(self, seconds: float, random: np.random.Generator, progress: Callable[[], object]) -> dict[str, float]:
        """For about `seconds`, which the targets share. Returns figures by their TensorBoard tags."""
        start, before, targets = (
            time.monotonic(),
            self.timings,
            list(dict.fromkeys(task.target for task in self._tasks)),
        )
        failures: collections.Counter[str] = collections.Counter()
        rewards, masked = list[float](), list[float]()
        for n, target in enumerate(targets, 1):
            tasks = [task for task in self._tasks if task.target == target]
            requests = self._requests(tasks, start + seconds * n / len(targets), random)
            for request, result in self._cores.map(visits.visit, requests, target):
                if isinstance(result, Failure):
                    result = self._one_at_a_time(request, failures)
                failures["stalled"] += sum(isinstance(record.latency, Stalled) for record in result.records)
                with sharing_the_cpu():
                    rewards += self._store(request, result)
                masked.append(result.masked)
                progress()
        return {
            **({"measured/reward": float(np.mean(rewards))} if rewards else {}),
            "measured/per_second": (self.timings - before) / (time.monotonic() - start),
            "measured/share_of_moves_masked": float(np.mean(masked or [0])),
            **{f"failures/{kind.replace(' ', '_')}": failures[kind] for kind in _FAILURE_KINDS},
        }

    def _requests(self, tasks: Sequence[Task], deadline: float, random: np.random.Generator) -> Iterator[Visit]:
        """With fewer workloads than workers, several visit one workload at once."""
        actor, settings = self._learner.actor, self._learner.settings
        sizes = np.array([task.workload.largest_timed.points for task in tasks]) / _SMALL[tasks[0].target.kind]
        costs = 1 + 16 * sizes if actor.agent.is_free else np.sqrt(1 + sizes)  # Plain loops are slow.
        seconds = min(settings.visit_seconds, max(0.1, (deadline - time.monotonic()) / _FEWEST_VISITS))
        while not self.is_done:
            turns = costs * [self._visits[task] + 0.5 for task in tasks]
            task = tasks[int((turns * random.uniform(0.5, 1, len(tasks))).argmin())]
            self._visits[task] += 1
            earlier = timed.records if (timed := self._data.get(task)) else []
            again = [(own, self._artifacts.get(task, {}).get(own.code)) for own in visits.to_time_again(earlier)]
            known, tried = {own.code for own in earlier}, {visits.trace_key(own.trace) for own in earlier}
            yield Visit(
                actor, task, again, known, seconds, int(random.integers(1 << 62)), tried | self._failed_of(task)
            )
            if time.monotonic() > deadline - seconds / 3:
                return

    def _failed_of(self, task: Task) -> set[int]:
        """No kernel is tried twice: each failure costs a worker, and a visit's kernels measured one at a time."""
        if task not in self._failed:
            stored = self._records.find(task.workload, self._sessions(task, None).setting)
            self._failed[task] = {visits.trace_key(record.trace) for record in stored if record.failure}
        return self._failed[task]

    def _one_at_a_time(self, request: Visit, failures: collections.Counter[str]) -> Result:
        """Measure a visit's kernels with a build and a run of their own, which tells which of them fail."""
        proposals, session = visits.Proposals(request), self._sessions(request.task, None)
        schedules, candidates = list(proposals), proposals.made
        pairs = [(schedule, own.choices) for schedule, own in zip(schedules, candidates, strict=True)]
        session.measure(pairs, time.monotonic() + request.seconds)
        for schedule in schedules:
            if (record := session.known(schedule)) and record.failure and not record.failure.was_killed:
                self._failed[request.task].add(visits.trace_key(schedule.trace))
        if not (session.ranked() or self._data):
            self.no_kernel = session.no_kernel()
            # After a timeout the other kernels were not tried, and a later visit may find a faster one.
            if all(map(session.known, schedules)) or sum(map(len, self._failed.values())) >= _HOPELESS_AFTER:
                raise self.no_kernel
        failures += session.failures()
        lasting = [own for own in session.trials.values() if own.failure and not own.failure.may_pass]
        lasting = [own for own in lasting if own.code not in request.known]
        self._records.add_all(request.task.workload, session.setting, lasting)
        found = {record.code: (record, own) for own in candidates if (record := session.known(own.schedule))}
        new = [(record, own) for record, own in found.values() if record.latency]
        tables = [analysis_of(candidate, request.task.target).table for _, candidate in new]
        return Result([record for record, _ in new], tables, {own.code: own.latency or 0 for own, _ in new}, {}, [], 0)

    def _store(self, request: Visit, result: Result) -> list[float]:
        """Returns the log speed-up of each of the policy's own samples over the task's first, plainest kernel."""
        timed = self._data.get(request.task) or Timed([], [])
        places = {record.code: n for n, record in enumerate(timed.records)}
        pairs = zip(result.records, result.tables, strict=True)
        new = [(own, table) for own, table in pairs if own.code not in places and not isinstance(own.latency, Stalled)]
        again = [timed.records[places[record.code]] for record, _ in request.again]
        revised = retiming.revised([own for own, _ in new], again, again[:2], result.times)
        self._records.add_all(request.task.workload, self._sessions(request.task, None).setting, revised)
        records = {record.code: record for record in (*timed.records, *revised)}
        if records:
            self._data[request.task] = timed = Timed(list(records.values()), [*timed.tables, *(own for _, own in new)])
        built = self._artifacts.get(request.task, {}) | result.artifacts
        self._artifacts[request.task] = {
            own.code: built[own.code] for own in visits.to_time_again(timed.records) if own.code in built
        }
        self.timings += len(new)
        return [
            math.log((timed.records[0].latency or 1) / (own.latency or 1))
            for own in revised
            if own.code in result.on_policy
        ]
