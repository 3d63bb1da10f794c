"""`rlsched.dataset`: a run's timings as rows, and the archives of timings that the package carries."""

import contextlib
import os
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rlsched.agents.models.inference import shipped_weights
from rlsched.agents.training.runs import Run
from rlsched.ir.workload import Workload
from rlsched.schedule import Schedule, replay
from rlsched.targets import Target

_KINDS = ("cpu", "cuda")


class Row(NamedTuple):
    """A kernel that passed the check, and its measured seconds. Compare those only within one workload and target."""

    workload: Workload
    schedule: Schedule
    target: Target
    seconds: float


def dataset(run: str | os.PathLike[str] | None = None) -> Iterator[Row]:
    """The timings of a training run's folder, or with none those that the package's policies learned from."""
    return _shipped_rows() if run is None else _rows(Run.open(run))


def _rows(run: Run) -> Iterator[Row]:
    with contextlib.closing(run.records()) as records:
        data = run.data(records)
    for (workload, target), own in data.items():
        for record in own:
            yield Row(workload, replay(workload, record.trace), target, record.latency or 0)


def _shipped_rows() -> Iterator[Row]:
    for kind in _KINDS:
        if shipped_records(kind).exists():
            with tempfile.TemporaryDirectory() as folder:
                yield from _rows(unpack(kind, Path(folder)))


def shipped_records(kind: str) -> Path:
    """A run's run.json and records.sqlite, compressed. The file may not exist."""
    return shipped_weights(kind).with_name(f"{kind}-records.tar.xz")


def unpack(kind: str, folder: Path) -> Run:
    with tarfile.open(shipped_records(kind)) as archive:
        archive.extractall(folder, filter="data")
    return Run.open(folder)
