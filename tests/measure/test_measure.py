"""The builder, the runner and the session, on real worker processes.

Hooks are lambdas and closures, which travel by value: a worker would have to import this module for any other.
"""

import contextlib
import ctypes
import dataclasses
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from rlsched import Builder, Error, Graph, Runner, backends, targets
from rlsched.backends.artifact import Artifact
from rlsched.backends.cpu.llvm import compile_module
from rlsched.lower.program import Store, map_statements
from rlsched.measure.pool import Failure
from rlsched.measure.records import Records
from rlsched.measure.session import Session
from rlsched.schedule import Schedule, annotate, cache_read, split
from rlsched.targets import resolve
from rlsched.workloads.specs import parse_spec

CPU = targets.resolve("cpu:threads=1")


def addition(size):
    g = Graph()
    a, b = g.input((size,)), g.input((size,))
    return g.workload(g.compute((size,), lambda i: a[i] + b[i]))


ADD = addition(1024)
PLAIN = Schedule.of(ADD)


def tiled(factor):
    return split(PLAIN, "out0", "i", (None, factor))


def by_hand(body):
    source = f"""target triple = "{CPU.triple}"
        define void @rlsched_setup(ptr %frame) {{ ret void }}
        define void @rlsched_run(ptr %frame) {{ {body} }}"""
    return Artifact(source, compile_module(source, CPU), (), (0,))


GOOD = backends.build(PLAIN, CPU)
SEGFAULT = by_hand("store volatile i32 1, ptr inttoptr (i64 8 to ptr)\n ret void")
ENDLESS = by_hand("br label %again\n again: br label %again")


def measure(session, *schedules):
    return session.measure([(schedule, {}) for schedule in schedules])


def kinds(records):
    return [record.failure and record.failure.kind for record in records]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def soon(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture(scope="module")
def runner():
    with contextlib.closing(Runner()) as runner:
        yield runner


def test_builds_come_back_in_the_order_given(closing):
    def build(schedule, target, constants):
        time.sleep(0.3 * ("(None, 2)" in str(schedule.trace)))
        return backends.build(schedule, target)

    schedules = [tiled(factor) for factor in (2, 4, 8, 16)]
    built = closing(Builder(workers=2, build=build)).build(schedules, CPU)
    assert [artifact.source for artifact in built] == [backends.build(s, CPU).source for s in schedules]


def test_a_build_that_raises_crashes_or_hangs_costs_one_trial(closing, runner, tmp_path):
    def build(schedule, target, constants):
        factor = schedule.trace[0][-1][-1]
        (tmp_path / str(factor)).write_text(str(os.getpid()))
        if factor == 4:
            raise KeyError("no such register")
        if factor == 8:
            ctypes.string_at(8)
        if factor == 16:
            compiler = subprocess.Popen(["sleep", "60"])
            (tmp_path / "compiler").write_text(str(compiler.pid))
            compiler.wait()
        return backends.build(schedule, target)

    store = closing(Records())
    session = Session(ADD, CPU, store, closing(Builder(workers=1, timeout=1, build=build)), runner)
    records = measure(session, *map(tiled, (2, 4, 8, 16, 32)))
    assert kinds(records) == [None, "build error", "build crash", "build timeout", None]
    assert "KeyError: 'no such register'" in records[1].failure.message
    assert "Segmentation fault" in records[2].failure.message
    assert store.find(ADD, session.setting) == records
    pids = {name: (tmp_path / name).read_text() for name in ("2", "4", "8", "16", "32", "compiler")}
    assert pids["2"] == pids["4"] == pids["8"]
    assert len({pids["8"], pids["16"], pids["32"]}) == 3
    assert soon(lambda: not any(is_running(pids[name]) for name in ("8", "16", "compiler")))


@pytest.mark.parametrize(
    ("bad", "kind"),
    [(SEGFAULT, "run crash"), (ENDLESS, "run timeout"), (dataclasses.replace(GOOD, binary=b"junk"), "run error")],
    ids=["crash", "hang", "exception"],
)
def test_only_the_guilty_run_fails_and_its_worker_is_replaced(closing, bad, kind):
    runner = closing(Runner(timeout=1))
    assert runner.run(GOOD, ADD, CPU) > 0
    first = runner.warm_up(CPU).process.pid
    assert runner.run(bad, ADD, CPU).kind == kind
    assert not is_running(first)
    assert runner.run(GOOD, ADD, CPU) > 0


@pytest.mark.slow
def test_a_slow_build_does_not_use_up_the_time_to_run(closing):
    builder = closing(Builder(export=lambda artifact: time.sleep(0.8) or artifact))
    session = Session(ADD, CPU, None, builder, closing(Runner(timeout=0.7, evaluate=lambda run: [1.0])))
    assert measure(session, PLAIN)[0].latency == 1.0


def test_no_worker_outlives_a_killed_parent(tmp_path):
    script = """
import os, sys, time, rlsched
from rlsched import targets
from rlsched.schedule import Schedule
from rlsched.workloads.specs import parse_spec

folder = sys.argv[1]

def hang(*_):
    open(f"{folder}/{os.getpid()}.pid", "w").close()
    while True: pass

workload, cpu = parse_spec("row_sum:m=2,n=2"), targets.resolve("cpu")
runner = rlsched.Runner(allocate=hang)
runner.prepare(workload, cpu)
if not (child := os.fork()):
    time.sleep(60)
    os._exit(0)
print(child, flush=True)
rlsched.Builder(build=hang).build([Schedule.of(workload)], cpu)
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as parent:
        child = int(parent.stdout.readline())
        try:
            assert soon(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
            parent.kill()
            assert soon(lambda: not any(is_running(path.stem) for path in tmp_path.glob("*.pid")))
        finally:
            parent.kill()
            os.kill(child, signal.SIGKILL)


def test_the_build_hook_gets_the_constants_and_the_export_hook_its_result(closing):
    builder = Builder(
        build=lambda s, t, constants: dataclasses.replace(backends.build(s, t), log=str(constants["in1"].tolist())),
        export=lambda artifact: dataclasses.replace(artifact, log=artifact.log + " exported"),
    )
    (artifact,) = closing(builder).build([PLAIN], CPU, constants={"in1": np.arange(3)})
    assert artifact.log == "[0, 1, 2] exported"
    with pytest.raises(Error, match="build hook does its own lowering"):
        builder.build([PLAIN], CPU, [(0, lambda program: program)])


def test_the_runners_hooks_are_used_and_cleanup_always_runs(closing, tmp_path):
    log = tmp_path / "log"

    def note(word):
        with log.open("a") as file:
            print(word, file=file)

    def evaluate(run):
        run()
        note("evaluate")
        return [3.0, 1.0, 2.0] if log.read_text().count("evaluate") == 1 else [0.0]

    ones = lambda workload: [np.ones(1024), np.full(1024, 2)]  # noqa: E731
    runner = closing(Runner(allocate=ones, evaluate=evaluate, cleanup=lambda: note("cleanup")))
    assert runner.run(GOOD, ADD, CPU) == 2.0
    assert "must return a list of positive seconds" in runner.run(GOOD, ADD, CPU).message
    assert runner.run(by_hand("ret void"), ADD, CPU).message.endswith("should be 3.0")
    assert log.read_text().split() == ["evaluate", "cleanup", "evaluate", "cleanup", "cleanup"]


def test_hooks_that_give_the_wrong_thing_are_told_so(closing):
    (failure,) = closing(Builder(export=lambda artifact: None)).build([PLAIN], CPU)
    assert "a hook returned NoneType" in failure.message
    with pytest.raises(Error, match=r"shapes \[\(1,\), \(1,\)\]; it must give \[\(1024,\), \(1024,\)\]"):
        closing(Runner(allocate=lambda workload: [np.ones(1)] * 2)).run(GOOD, ADD, CPU)
    lock = threading.Lock()
    with pytest.raises(Error, match="cannot be sent to a worker"):
        Session(ADD, CPU, None, runner=Runner(cleanup=lambda: lock.locked()))


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [(Builder, "workers", 0), (Builder, "workers", 1.5), (Builder, "build", "gcc"), (Runner, "evaluate", 3)]
    + [(kind, "timeout", value) for kind in (Builder, Runner) for value in (0, None, float("nan"), float("inf"))],
)
def test_bad_options_are_refused(kind, name, value):
    with pytest.raises(Error, match=f"cannot have {name}="):
        kind(**{name: value})


@pytest.mark.parametrize(
    ("size", "reason"), [(512, "out0[512] is 8.4"), (1040, "it wrote outside out0")], ids=["partial", "overrun"]
)
def test_a_kernel_must_write_all_of_its_output_and_no_more(runner, size, reason):
    other = backends.build(Schedule.of(addition(size)), CPU)
    assert runner.check(GOOD, ADD, CPU) is None
    failure = runner.run(other, ADD, CPU)
    assert failure.kind == "wrong result"
    assert failure.message.startswith(reason)


def test_a_kernel_must_leave_its_inputs_alone(runner):
    vandal = by_hand("%a = load ptr, ptr %frame\n store float 7.0, ptr %a\n ret void")
    assert runner.run(vandal, ADD, CPU) == Failure("wrong result", "it changed its input in0")
    assert runner.check(GOOD, ADD, CPU) is None


@pytest.mark.parametrize("constants", [(), (1,)], ids=["scratch", "folded"])
def test_values_left_by_the_last_kernel_do_not_stand_in_for_missing_work(runner, constants):
    def skip_the_copy(program):
        is_copy = lambda s: isinstance(s, Store) and s.place.buffer.name == "in1_copy"  # noqa: E731
        return program.mapped(lambda body: map_statements(body, lambda s: () if is_copy(s) else (s,)))

    workload = addition(4096).with_constants(constants)
    schedule = cache_read(Schedule.of(workload), "out0", "in1")
    whole, lazy = backends.build(schedule, CPU), backends.build(schedule, CPU, [(0, skip_the_copy)])
    assert bool(whole.folded) == bool(constants)
    assert runner.check(whole, workload, CPU) is None
    assert runner.check(lazy, workload, CPU).message.startswith("out0[0] is nan")


def scripted(times):
    """A runner whose n-th timing is `times[n]`."""
    return Runner(evaluate=lambda run: [times.pop(0)])


def test_the_best_wins_though_the_clock_ran_slow_while_it_was_first_timed(closing):
    calls, true_times = [], {}

    def evaluate(run):
        digest = run.func.__self__._artifact.digest
        calls.append(digest)
        return [true_times[digest] * (1.3 if len(calls) == 1 or 4 < len(calls) <= 10 else 1)]

    schedules = [tiled(factor) for factor in (2, 4, 8, 16)]
    true_times.update(zip((backends.build(s, CPU).digest for s in schedules), (1.0, 1.1, 1.15, 1.2), strict=True))
    session = Session(ADD, CPU, closing(Records()), runner=closing(Runner(evaluate=evaluate)))
    assert [record.latency for record in measure(session, *schedules)] == [1.3, 1.1, 1.15, 1.2]
    record, schedule, _ = session.winner()
    assert (record.retimed, schedule.trace) == (1.0, schedules[0].trace)
    assert session.best() == record == Session(ADD, CPU, session.records, runner=session.runner).best()


@pytest.mark.slow
def test_a_finalist_that_crashes_when_timed_again_gives_way(closing, tmp_path):
    flaky = backends.build(tiled(2), CPU).digest

    def evaluate(run):
        if run.func.__self__._artifact.digest != flaky:
            return [1.2]
        if (tmp_path / "timed").exists():
            os.abort()
        (tmp_path / "timed").touch()
        return [1.0]

    session = Session(ADD, CPU, None, runner=closing(Runner(evaluate=evaluate)))
    assert kinds(measure(session, tiled(2), tiled(4))) == [None, None]
    record, schedule, _ = session.winner()
    assert (record.retimed, schedule.trace) == (1.2, tiled(4).trace)
    assert session.failures() == {"run crash": 1}


def test_identical_code_is_timed_once(closing):
    session = Session(ADD, CPU, None, runner=closing(scripted([1.0, 2.0])))
    twin = annotate(PLAIN, None, None, "unroll", 0)
    assert [record.latency for record in measure(session, PLAIN, twin, tiled(2), PLAIN)] == [1.0, 1.0, 2.0, 1.0]
    assert (session.measured, len(session.trials)) == (2, 2)


def test_a_passed_deadline_ends_the_batch_once_one_kernel_works(runner):
    session = Session(ADD, CPU, None, runner=runner)
    assert kinds(session.measure([(tiled(factor), {}) for factor in (2, 4, 8)], deadline=0)) == [None]


@pytest.mark.slow
def test_an_abandoned_reference_does_not_hold_up_or_fail_the_next_workload(closing):
    def allocate(workload):
        time.sleep(60 * (workload.inputs[0].shape != (1024,)))
        return [np.ones(1024)] * 2

    runner = closing(Runner(allocate=allocate))
    runner.prepare(addition(8), CPU)
    assert runner.check(GOOD, ADD, CPU) is None


def test_ctrl_c_during_a_run_leaves_no_answer_for_the_next(closing, tmp_path):
    parent = os.getpid()

    def evaluate(run):
        if (tmp_path / "sent").exists():
            return [2.0]
        (tmp_path / "sent").touch()
        os.kill(parent, signal.SIGINT)
        time.sleep(0.5)
        return [1.0]

    runner = closing(Runner(evaluate=evaluate))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            runner.run(GOOD, ADD, CPU)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert runner.run(GOOD, ADD, CPU) == 2.0


def test_passes_run_in_a_worker_in_order(runner, tmp_path):
    log, parent = tmp_path / "log", os.getpid()

    def noting(word):
        def note(program):
            with log.open("a") as file:
                print(word, os.getpid() != parent, file=file)
            return program

        return note

    passes = ((phase, noting(word)) for phase, word in [(7, "d"), (1, "b"), (3, "e"), (0, "a"), (1, "c")])
    assert kinds(measure(Session(ADD, CPU, None, runner=runner, passes=passes), PLAIN)) == [None]
    assert log.read_text().splitlines() == [f"{word} True" for word in "abcde"]


def test_a_pass_that_raises_is_named_and_one_that_changes_the_result_is_caught(runner):
    def broken(program):
        raise KeyError("lost")

    def doubling(program):
        double = lambda s: (s._replace(value=s.value * 2.0) if isinstance(s, Store) else s,)  # noqa: E731
        return program.mapped(lambda body: map_statements(body, double))

    failures = [Session(ADD, CPU, None, runner=runner, passes=[(1, p)]).checked(PLAIN) for p in (broken, doubling)]
    assert failures[0] == Failure("build error", "the lowering pass broken raised KeyError: 'lost'")
    assert failures[1].kind == "wrong result"


@pytest.mark.parametrize("passes", [[(-1, print)], [("1", print)], [print], (0, print), print])
def test_a_bad_phase_or_pair_is_refused_at_once(passes):
    with pytest.raises(Error, match="phase"):
        Session(ADD, CPU, None, passes=passes)


def test_an_edited_pass_has_another_key_and_is_the_one_that_runs(closing, runner, tmp_path, monkeypatch):
    builder = closing(Builder(workers=1))
    builder.warm_up(1)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    settings = set()
    for word in ("first", "second"):
        (tmp_path / "my_pass.py").write_text(f"def inner(): raise KeyError({word!r})\ndef run(program): inner()")
        session = Session(ADD, CPU, None, builder, runner, [(0, importlib.import_module("my_pass").run)])
        assert word in session.checked(PLAIN).message
        settings.add(session.setting)
        del sys.modules["my_pass"]
    assert len(settings) == 2


PASSES = """
import functools
import numpy as np
from rlsched.measure.fingerprint import fingerprint
LIMIT, NAMES = 4, {"a", "b", "c"}
def helper(x): return x in {"p", "q", "r"} and x in NAMES and helper(LIMIT)
class Widen:
    def __init__(self, by): self.by = np.array([by])
    def __call__(self, program): return program + 10
def plain(program, depth=20): return [helper(x) for x in program]
result = fingerprint(plain, Widen(30), functools.partial(plain, depth=40), (lambda n: lambda p: n)(50))
"""


def digest_of(source):
    exec(source, names := {"__name__": "my_passes"})
    return names["result"]


def test_the_key_of_a_pass_is_the_same_in_any_process_and_at_any_line():
    found = {
        subprocess.check_output(
            [sys.executable, "-c", "\n" * seed + PASSES + "print(result)"],
            env=os.environ | {"PYTHONHASHSEED": str(seed)},
        )
        for seed in (1, 2, 3)
    }
    assert len(found) == 1


@pytest.mark.parametrize("part", ["4,", '"b"', '"q"', "10", "20", "30", "40", "50"])
def test_any_edit_to_a_pass_changes_its_key(part):
    edited = PASSES.replace(part, part[0] + "9" + part[1:], 1)
    assert digest_of(PASSES) == digest_of(PASSES) != digest_of(edited)


def test_trials_kept_apart_are_found_only_with_the_same_extras(closing, runner):
    store = closing(Records())
    measure(Session(ADD, CPU, store, runner=runner, apart=[min]), PLAIN)
    assert [len(Session(ADD, CPU, store, apart=apart).trials) for apart in ([min], [max], [])] == [1, 0, 0]


def test_the_phase_is_part_of_the_key():
    assert len({Session(ADD, CPU, None, passes=p).setting for p in ([], [(0, print)], [(1, print)], [(1, id)])}) == 4


def test_steps_are_taken_while_the_builders_work_and_none_while_a_kernel_is_timed():
    def steps():
        while True:
            yield events.append("step")

    workload, events = parse_spec("matmul:m=8,n=8,k=8"), []
    session = Session(workload, resolve("cpu"), None)
    session.measure([(Schedule.of(workload), {})], progress=lambda: events.append("timed"), meanwhile=steps())
    assert events.pop() == "timed" and set(events) == {"step"}
