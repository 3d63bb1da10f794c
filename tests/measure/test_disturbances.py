"""Searches beside other processes and threads: busy cores, killed workers, slow references and large ones."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import rlsched
from rlsched import Builder, Error, Runner
from rlsched.measure import locks
from rlsched.measure import runner as running
from rlsched.measure import session as sessions
from rlsched.measure.pool import Failure
from rlsched.measure.records import Record, Records
from rlsched.measure.session import Session
from rlsched.measure.stalls import Stalled, Stopwatch
from tests.measure.test_measure import ADD, CPU, GOOD, PLAIN, is_running, kinds, measure, soon, tiled
from tests.measure.test_retiming import WORKLOAD, Machine
from tests.measure.test_retiming import tiled as row_sums

SPEC = "row_sum:m=4,n=64"


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@contextlib.contextmanager
def python(script):
    """Runs from its first line of output to the end of the block."""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="this kernel does not count waits")
def test_a_timing_that_shares_its_core_is_known_to_have_stalled():
    def work():
        end = time.thread_time() + 0.03
        while time.thread_time() < end:
            pass

    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cpus)])
    try:
        with python("print(flush=True)\nwhile True: pass"):
            assert isinstance(Stopwatch(patience=0).sample(work), Stalled)
    finally:
        os.sched_setaffinity(0, cpus)


def test_a_stalled_sample_is_taken_again(monkeypatch):
    waits, calls = iter([0, 10, 20, 20]), []
    monkeypatch.setattr("rlsched.measure.stalls._waits", lambda: {"1": next(waits)})
    seconds = Stopwatch(patience=100).sample(lambda: calls.append(time.sleep(0.001)))
    assert (len(calls), isinstance(seconds, Stalled)) == (3, False)


def test_a_stalled_time_is_stored_only_once_a_steady_one_replaces_it(closing):
    machine, store = Machine(), closing(Records())
    session = Session(WORKLOAD, CPU, store, machine, machine)
    machine.run = lambda artifact, *_: Stalled(900 - int(artifact.source))
    session.measure(row_sums(10, 12))
    assert session.winner()[0].retimed == 888 and store.find(WORKLOAD, session.setting) == []
    assert len(session.stalled()) == 2
    del machine.run
    assert session.winner()[0].retimed == 10
    assert {(r.latency, r.retimed) for r in store.find(WORKLOAD, session.setting)} == {(10, 10), (12, None)}


HOLDER = """
import time
from rlsched import targets
from rlsched.measure import locks
with locks.{}:
    print(flush=True)
    time.sleep(60)
"""


@pytest.mark.parametrize("held", ["exclusive_use(targets.resolve('cpu'))", "sharing_the_cpu()"])
@pytest.mark.slow
def test_a_timing_waits_for_another_processs_timing_or_build(closing, monkeypatch, tmp_path, held):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(locks._THIS, "waited_in_vain", False)
    runner = closing(Runner(evaluate=lambda run: [1.0]))
    assert runner.check(GOOD, ADD, CPU) is None
    waiting = threading.Thread(target=runner.run, args=(GOOD, ADD, CPU))
    with python(HOLDER.format(held)):
        waiting.start()
        waiting.join(0.3)
        assert waiting.is_alive()
    waiting.join()
    with python(HOLDER.format(held)):  # As if it had been suspended.
        monkeypatch.setattr(locks, "_MOST_CPU_WAIT_SECONDS", 0.01)
        assert runner.run(GOOD, ADD, CPU) == 1.0 and locks._THIS.waited_in_vain


def test_closing_a_runner_waits_for_another_threads_timing(closing, tmp_path):
    runner = closing(Runner(evaluate=lambda run: (tmp_path / "began").touch() or time.sleep(0.3) or [1.0]))
    closer = threading.Thread(target=lambda: soon((tmp_path / "began").exists) and runner.close())
    closer.start()
    with contextlib.closing(Builder(workers=1)) as builder:
        assert measure(Session(ADD, CPU, None, builder, runner), PLAIN)[0].latency == 1.0
    closer.join()


def killed_once(flag, number, then):
    def hook(*arguments):
        if not flag.exists():
            flag.touch()
            os.kill(os.getpid(), number)
        return then(*arguments)

    return hook


def test_a_worker_that_is_killed_from_outside_costs_no_trial(closing, tmp_path):
    builder = closing(Builder(workers=1, export=killed_once(tmp_path / "build", signal.SIGKILL, lambda built: built)))
    allocate = killed_once(tmp_path / "reference", signal.SIGTERM, lambda workload: [np.ones(1024)] * 2)
    runner = closing(Runner(allocate=allocate, evaluate=killed_once(tmp_path / "run", signal.SIGKILL, lambda run: [1])))
    builder.warm_up(1)
    builder._pool[0].process.kill()  # while it starts
    assert kinds(measure(Session(ADD, CPU, None, builder, runner), PLAIN, tiled(2))) == [None, None]
    assert all((tmp_path / name).exists() for name in ("build", "reference", "run"))


def test_stored_failures_whose_cause_may_have_passed_are_tried_again(closing):
    store, setting = closing(Records()), Session(ADD, CPU, None).setting
    store.add(ADD, setting, Record("good", [], {}, 1.0))
    for kind, message in [
        ("build crash", "the worker died: Killed."),
        ("run timeout", "it did not finish in time"),
        ("run error", "MemoryError: Unable to allocate 8 GiB"),
        ("run crash", "the worker died: Segmentation fault."),
        ("wrong result", "out0[0] is nan"),
    ]:
        store.add(ADD, setting, Record(kind, [], {}, None, Failure(kind, message)))
    assert list(Session(ADD, CPU, store).trials) == ["good", "run crash", "wrong result"]


@pytest.mark.slow
def test_seconds_do_not_wait_for_a_slow_reference(closing, monkeypatch, tmp_path):
    def allocate(workload):
        time.sleep(600 * (tmp_path / "slow").exists())
        return [np.ones((4, 64))]

    def tune(**options):
        runner.close()
        return rlsched.tune(SPEC, target="cpu:threads=1", strategy="random", runner=runner, **options)

    runner = closing(Runner(allocate=allocate, evaluate=lambda run: [1.0]))
    monkeypatch.setattr(sessions, "_REFERENCE_GRACE_SECONDS", 0.1)
    (tmp_path / "slow").touch()
    for trials in (0, 4):
        with pytest.raises(Error, match="seconds ran out before the reference result"):
            tune(trials=trials, seconds=0.1)
    (tmp_path / "slow").unlink()
    stored = tune(trials=1)
    (tmp_path / "slow").touch()
    assert tune(trials=4, seconds=1).source == stored.source


def test_a_large_idle_worker_gives_its_memory_back(closing, monkeypatch):
    runner = closing(Runner())
    pid = runner.warm_up(CPU).process.pid
    rlsched.tune(SPEC, target=str(CPU), trials=0, runner=runner)
    assert is_running(pid)
    monkeypatch.setattr(running, "_LARGE_BYTES", 1 << 20)
    rlsched.tune(SPEC, target=str(CPU), trials=0, runner=runner)
    assert not is_running(pid)
    monkeypatch.setattr(running, "_IDLE_CPU_SECONDS", 0.01)
    pid = runner.warm_up(CPU).process.pid
    assert runner.check(GOOD, ADD, CPU) is None
    assert soon(lambda: not is_running(pid))
