"""How many threads a kernel gets, and how many builders there are."""

import os
import subprocess
import sys

import pytest
import torch

from rlsched import Builder, targets
from rlsched.targets import threads

CPUS = sorted(os.sched_getaffinity(0))


@pytest.fixture
def large_host(monkeypatch):
    for name in threads._LIMITS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(threads, "usable_cpus", lambda: frozenset(range(64)))
    monkeypatch.setattr(threads, "_cores", lambda cpus: 32)
    monkeypatch.setattr(threads, "_quota", lambda: 64)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)


@pytest.mark.parametrize(
    ("groups", "files", "counts"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, (2, 2)),
        ("0::/", {"cpu.max": "max 100000"}, (32, 64)),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "175000 50000"}, (3, 3)),
        ("0::/", {"cpu.max": "10000 100000"}, (1, 1)),
        ("3:cpu,cpuacct:/host/x\n0::/", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, (4, 4)),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, (32, 64)),
    ],
)
def test_a_containers_quota_limits_threads_and_builders(request, tmp_path, monkeypatch, groups, files, counts):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    quota = threads._quota(tmp_path)
    request.getfixturevalue("large_host")
    monkeypatch.setattr(threads, "_quota", lambda: quota)
    assert (targets.resolve("cpu").threads, Builder().workers) == counts


@pytest.mark.parametrize(
    ("name", "value", "count"),
    [("OMP_THREAD_LIMIT", "3", 3), ("OMP_NUM_THREADS", " 4,2", 4), ("OMP_NUM_THREADS", "0", 32)],
)
def test_openmps_limits_count(large_host, monkeypatch, name, value, count):
    monkeypatch.setenv(name, value)
    assert targets.resolve("cpu").threads == count


def test_torchs_thread_count_is_followed_as_it_changes(large_host, monkeypatch):
    assert targets.resolve("cpu").threads == 32
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert targets.resolve("cpu").threads == 5


BOUND = """
import os
from rlsched.measure.pool import Worker
from rlsched.targets import threads

threads.openmp()  # as importing torch does
print(len(os.sched_getaffinity(0)) < len(threads.usable_cpus()), threads.thread_count(), threads.process_count())
worker = Worker("test", lambda: lambda: len(os.sched_getaffinity(0)), {})
worker.send()
print(worker.receive(60))
"""


@pytest.mark.skipif(threads._cores(frozenset(CPUS)) < 2, reason="there is one core")
@pytest.mark.parametrize(
    "binding", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "cores"}, {"GOMP_CPU_AFFINITY": " ".join(map(str, CPUS))}]
)
def test_binding_does_not_hide_the_other_cores(binding):
    printed = subprocess.check_output([sys.executable, "-c", BOUND], env=os.environ | binding, text=True)
    assert printed.split() == ["True", str(threads.thread_count()), str(threads.process_count()), str(len(CPUS))]
