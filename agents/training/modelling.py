"""Training for a GPU that is absent: the analytic model's estimates stand in for timings, and are never stored."""

import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rlsched.agents.training.data import Data, Timed, succeeded
from rlsched.agents.training.learner import Learner
from rlsched.agents.training.rollouts import Task
from rlsched.agents.training.visits import Proposals, Visit
from rlsched.cost.analysis import analysis_of
from rlsched.measure.cores import Cores
from rlsched.measure.records import Record


def _estimated(_: object, request: Visit) -> Timed:
    """A job for `Cores`."""
    proposals = Proposals(request)
    list(proposals)
    seconds = [sum(analysis_of(own, request.task.target).seconds) for own in proposals.made]
    records = [Record("", [], own.choices, estimate) for own, estimate in zip(proposals.made, seconds, strict=True)]
    return Timed(records, proposals.tables)


class Modeller:
    """Adds to `data`, in place of a `Collector`. The workloads take turns."""

    is_done, no_kernel = False, None

    def __init__(self, tasks: Sequence[Task], data: Data, learner: Learner, cores: Cores) -> None:
        self._tasks, self._data, self._learner, self._cores, self._turn = tasks, data, learner, cores, 0

    def collect(self, seconds: float, random: np.random.Generator, progress: Callable[[], object]) -> dict[str, float]:
        for request, result in self._cores.map(_estimated, self._requests(time.monotonic() + seconds, random)):
            (new,), old = succeeded([result]), self._data.get(request.task, Timed([], []))
            self._data[request.task] = Timed([*old.records, *new.records], [*old.tables, *new.tables])
            progress()
        return {}

    def _requests(self, deadline: float, random: np.random.Generator) -> Iterator[Visit]:
        actor = self._learner.actor
        while not self._data or time.monotonic() < deadline:
            task, self._turn = self._tasks[self._turn % len(self._tasks)], self._turn + 1
            yield Visit(actor, task, (), (), 0, int(random.integers(1 << 62)))
