"""A store of a million records, and the workers' memory over ten thousand trials."""

import contextlib
import json
import sqlite3
import statistics
import tempfile
import timeit
from pathlib import Path

import numpy as np
import psutil

from rlsched.agents.search.strategies import RandomSearch
from rlsched.envs.state import State
from rlsched.measure.records import Records
from rlsched.measure.session import Session, setting_of
from rlsched.targets import resolve
from rlsched.workloads.specs import parse_spec

TARGET, TRIALS_EACH = resolve("cpu"), 32


def lookups(count: int = 1_000_000) -> None:
    """Every workload has the form of the one that is looked up, which is the worst case for `nearest`."""
    workload, setting = parse_spec("matmul:m=64,n=64,k=64"), setting_of(TARGET)
    candidate = State.start(workload, TARGET).candidate
    trace, choices = json.dumps(candidate.schedule.trace), json.dumps(candidate.choices)
    keys = [workload.key, *(f"{n:024x}" for n in range(1, count // TRIALS_EACH))]
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Records(Path(folder, "store"))) as records:
        with contextlib.closing(sqlite3.connect(records.path)) as db, db:
            definition = json.dumps(workload.to_json())
            db.executemany("INSERT INTO workloads VALUES (?, '', ?)", ((key, definition) for key in keys))
            rows = ((key, setting, f"{n:024x}", trace, choices, 1.0 + n) for key in keys for n in range(TRIALS_EACH))
            db.executemany("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, NULL, NULL, NULL)", rows)
        for name, call in {
            "a workload's trials": lambda: records.find(workload, setting),
            "the most similar workloads' winners": lambda: records.nearest(workload, setting, 2),
        }.items():
            seconds = statistics.median(timeit.repeat(call, number=1, repeat=21))
            print(f"{name}, among {count:,} records: {seconds * 1e3:.1f} ms", flush=True)


def memory(count: int = 10_000) -> None:
    """Print the workers' memory as they build, check and time the same schedules over and over."""
    workload = parse_spec("matmul:m=12,n=32,k=8")
    start, session = State.start(workload, TARGET), Session(workload, TARGET, None)
    schedules = [own.schedule for own in RandomSearch().propose(start, session, 50, np.random.default_rng(0))]
    for done in range(100, count + 1, 100):
        for artifact in session.builder.build((schedules * 100)[:100], TARGET):
            assert isinstance(session.runner.run(artifact, workload, TARGET, 0), float)
        if done % 1000 == 0:
            sizes = [f"{child.memory_info().rss >> 20} MiB" for child in psutil.Process().children()]
            print(f"the workers after {done} trials: {', '.join(sizes)}", flush=True)


if __name__ == "__main__":
    lookups()
    memory()
