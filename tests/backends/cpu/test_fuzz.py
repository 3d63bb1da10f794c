"""A seeded slice of the fuzzer, what it has found before, and proof that its harness can fail."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from rlsched.errors import ScheduleError
from rlsched.ir.expr import Load, select
from rlsched.ir.workload import GeneratedGraph, Graph
from rlsched.lower import lower
from rlsched.lower.program import Store, map_statements
from rlsched.schedule import Schedule, compute_at, inline, reverse_inline, split, vectorize
from rlsched.space import Space
from rlsched.workloads import suites
from rlsched.workloads.specs import parse_spec
from tests import ROOT
from tests.backends.cpu.harness import HOST, check


def python(*arguments):
    environment = {**os.environ, "OMP_WAIT_POLICY": "passive"}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


def test_random_schedules_match_the_reference():
    result = python("-m", "tests.backends.cpu.fuzz", "--count", "160")
    assert result.stdout.endswith("160 cases from seed 0, 0 failed\n"), result.stdout + result.stderr


@pytest.mark.parametrize("spec", sorted({*suites.RACE.values(), *suites.PAPER.values()}))
def test_every_reported_workload_has_a_default_that_lowers(spec):
    assert all(lower(Space(parse_spec(spec), HOST).default.schedule, HOST).kernels)


def two_stages():
    graph = Graph()
    x = graph.input((4, 8))
    doubled = graph.compute((4, 8), lambda i, j: x[i, j] * 2.0)
    return Schedule.of(graph.workload(graph.compute((4, 8), lambda i, j: doubled[i, j] + 1.0)))


def shifting_stores(name, distance):
    def shift(store):
        if not isinstance(store, Store) or store.place.buffer.name != name:
            return (store,)
        buffer, (index,), mask = store.place.fields
        return store._replace(place=Load(buffer, (index + distance,), mask)), store

    return [(1, lambda program: program.mapped(lambda body: map_statements(body, shift)))]


def test_the_harness_sees_stray_writes():
    with pytest.raises(AssertionError, match="guard value"):
        check(two_stages(), passes=shifting_stores("out0", -1))
    with pytest.raises(AssertionError, match="guard value"):
        check(two_stages(), passes=shifting_stores("t0", -1), apart=True)
    with pytest.raises(AssertionError, match="outside its buffer"):
        check(compute_at(two_stages(), "t0", "out0", "i"), passes=shifting_stores("t0", 1), instrumented=True)


def test_the_harness_faults_past_the_end_and_the_fuzzer_survives():
    result = python(
        "-c",
        "from tests.backends.cpu import fuzz, test_fuzz as t\n"
        "print(fuzz.failure_of(lambda: t.check(t.two_stages(), passes=t.shifting_stores('out0', 1))))",
    )
    assert result.stdout == f"killed by {signal.SIGSEGV.name}\n", result.stderr


_WITH_A_FAULT = """
import sys
from tests.backends.cpu import fuzz
from rlsched.lower import passes
from rlsched.schedule.trace import PRIMITIVES

def broken(*_):
    raise KeyError("planted")

{plant}
kind = next(seed for seed in range(0, 400, 4) if fuzz.kind_of(seed) == "free walk")
sys.argv[1:] = ["--seed", str(kind), "--count", "{count}"]
sys.exit(fuzz.main())
"""


def test_the_fuzzer_fails_on_an_offered_move_that_raises():
    result = python("-c", _WITH_A_FAULT.format(plant="PRIMITIVES['cache_write'] = broken", count=1))
    assert result.returncode == 1 and "planted" in result.stdout and result.stdout.endswith(", 1 failed\n")


def test_the_fuzzer_shrinks_a_wrong_result_to_the_steps_that_it_needs():
    result = python("-c", _WITH_A_FAULT.format(plant="passes.clean_up = lambda body: ()", count=2))
    assert result.returncode == 1 and result.stdout.endswith(", 2 failed\n")
    assert "out0[" in result.stdout and "\ns = " not in result.stdout  # The plain schedule is wrong already.


def test_a_scalar_can_be_split_and_vectorised():
    graph = Graph()
    x = graph.input((3,))
    schedule = split(Schedule.of(graph.workload(graph.compute((), lambda: x[1] * 2.0))), "out0", "unit", (None, 4))
    check(vectorize(schedule, "out0", "unit.1"))


def test_a_stage_that_nothing_reads_cannot_be_placed():
    graph = GeneratedGraph()
    x = graph.input((3,))
    unread = graph.compute((3,), lambda i: x[i] + 1.0)
    schedule = Schedule.of(graph.workload(graph.compute((3,), lambda i: unread[i + 5] + x[i])))
    check(schedule)
    with pytest.raises(ScheduleError):
        compute_at(schedule, "t0", "out0", "i")


def test_an_epilogue_can_drop_a_unit_axis_that_the_reduction_uses_as_a_value():
    graph = Graph()
    x = graph.input((5, 3))
    total = graph.reduce("sum", (5, 1), (3,), lambda i, j, k: x[i, k] + j)
    check(reverse_inline(Schedule.of(graph.workload(graph.compute((5,), lambda i: -total[i, 0]))), "out0", "t0"))


def test_inlining_cannot_change_a_placed_region():
    graph = Graph()
    x = graph.input((8,))
    tested, copy = graph.compute((8,), lambda i: x[i] + 1.0), graph.compute((8,), lambda i: x[i])
    out = graph.compute((8,), lambda i: select(tested[0] > 0.0, copy[i], x[i]) + tested[i] + tested[i + 9 - i // 2])
    schedule = compute_at(Schedule.of(graph.workload(out)), "t0", "out0", "i")
    with pytest.raises(ScheduleError, match="region of t0"):
        inline(schedule, "t1")
    check(inline(Schedule.of(schedule.workload), "t1"), inputs=[np.arange(8, dtype=np.float32)])
