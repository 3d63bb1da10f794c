"""A run's timings, with the features of each kernel."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rlsched.agents.training.rollouts import Task
from rlsched.cost.analysis import Analysis
from rlsched.errors import Error
from rlsched.ir.collection import without_collection
from rlsched.measure.cores import Cores
from rlsched.measure.pool import Failure
from rlsched.measure.records import Record
from rlsched.schedule import replay

_TASKS_PER_JOB = 8


class Timed:
    """The kernels of one task that worked, oldest first, and each one's `Analysis.table`."""

    def __init__(self, records: Sequence[Record], tables: Sequence[np.ndarray]) -> None:
        self.records, self.tables = records, tables
        self.log_seconds = np.log([record.latency or 1 for record in records])


Data = dict[Task, Timed]


@without_collection()
def tables_of(_: object, request: Sequence[tuple[Task, Sequence[Any]]]) -> list[list[np.ndarray]]:
    """A job for `Cores`. Kernels are known by their traces, which outlive changes to the rules and the features."""
    return [[Analysis(replay(task.workload, own), task.target).table for own in traces] for task, traces in request]


def analysed(records: Mapping[Task, list[Record]], cores: Cores) -> Data:
    traces = [(task, [record.trace for record in own]) for task, own in records.items()]
    jobs = [traces[start : start + _TASKS_PER_JOB] for start in range(0, len(traces), _TASKS_PER_JOB)]
    tables = [own for result in succeeded(cores.run_all(tables_of, jobs)) for own in result]
    return {task: Timed(own, table) for (task, own), table in zip(records.items(), tables, strict=True)}


def succeeded(results: Iterable[Any]) -> list[Any]:
    """Of jobs that run no kernel, so that a failure is a damaged record or a fault in the user's extensions."""
    results = list(results)
    if failure := next((result for result in results if isinstance(result, Failure)), None):
        raise Error(f"a worker could not make a schedule: {failure.message}")
    return results
