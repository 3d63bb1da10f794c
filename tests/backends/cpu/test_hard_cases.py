"""Small inputs of the kinds that have broken other tensor compilers."""

import random
import re

import numpy as np
import pytest

from rlsched import backends
from rlsched.ir.expr import call
from rlsched.ir.workload import Graph
from rlsched.schedule import Schedule, replay
from rlsched.space import Space
from rlsched.workloads.specs import parse_spec
from tests.backends.cpu.harness import HOST, TARGETS, check, run
from tests.backends.cpu.random_schedules import free_schedule, guided_schedule

each_target = pytest.mark.parametrize("target", TARGETS, ids=str)


def schedules(workload, target):
    rng = random.Random(str(target))
    default = Space(workload, target).default.schedule
    return [default, guided_schedule(rng, workload, target), free_schedule(rng, workload, target)]


def reduction(reducer, length):
    graph = Graph()
    x = graph.input((length,))
    return graph.workload(graph.reduce(reducer, (), (length,), lambda k: x[k]))


@pytest.mark.parametrize("loop", ["i.0", "i.1", "i.2"])
def test_a_diamond_fused_at_every_level(loop):
    """Both ways: the producer into the consumer's loops, and the consumer into the producer's."""
    graph = Graph()
    a, b = graph.input((1024,)), graph.input((1024,))
    c = graph.compute((1024,), lambda i: a[i] + b[i])
    d = graph.compute((1024,), lambda i: c[i] + c[i])
    workload = graph.workload(graph.compute((1024,), lambda i: d[i] + a[i]))
    trace = [("split", "out0", "i", (None, 5, 12)), ("compute_at", "t1", "out0", loop), ("split", "t1", "i", (None, 7))]
    x, y = np.arange(2048, dtype=np.float32).reshape(2, 1024)
    traces = [[*trace, ("compute_at", "t0", *site)] for site in [("out0", "i.0"), ("t1", "i.0"), ("t1", "i.1")]]
    traces.append([("split", "t1", "i", (None, 5, 12)), ("reverse_compute_at", "out0", "t1", loop)])
    for steps in traces:
        np.testing.assert_array_equal(run(replay(workload, steps), HOST, [x, y], instrumented=True)[0], 3 * x + 2 * y)


@each_target
def test_a_tail_inside_a_tail(target):
    graph = Graph()
    x = graph.input((48,))
    first = graph.compute((48,), lambda i: x[i])
    workload = graph.workload(graph.compute((48,), lambda i: first[i]))
    trace = [("split", "out0", "i", (None, 32)), ("compute_at", "t0", "out0", "i.0"), ("split", "t0", "i", (None, 10))]
    data = np.arange(48, dtype=np.float32)
    for marks in ([], [("vectorize", "t0", "i.1"), ("vectorize", "out0", "i.1")]):
        np.testing.assert_array_equal(run(replay(workload, trace + marks), target, [data], instrumented=True)[0], data)


@pytest.mark.parametrize("mark", ["parallel", "unroll", "vectorize"])
def test_a_scalar_output_split_into_twenty(mark):
    trace = [("split", "out0", "unit", (None, 20)), ("reorder", "out0", ("k", "unit.1")), (mark, "out0", "unit.1")]
    for steps in (trace[:1], trace):
        assert run(replay(reduction("sum", 10), steps), HOST, [np.arange(1, 11)])[0] == 55


def test_factoring_out_a_whole_window():
    graph = Graph()
    x = graph.input((1, 512, 7, 7))
    total = graph.reduce("sum", (1, 512, 1, 1), (49,), lambda n, c, h, w, k: x[n, c, k // 7, k % 7])
    flat = graph.workload(graph.compute(total.shape, lambda *index: total[index] / 49.0))
    pool = parse_spec("avg_pool2d:n=1,h=7,w=7,c=512,kernel=7,stride=7")
    stage = next(stage.name for stage in pool.stages if stage.reducer)
    fused = [("fuse", stage, ("k", "r")), ("split", stage, "k_r", (49, 1))]
    for schedule in (
        replay(flat, [("rfactor", "t0", "k", 49)]),
        replay(pool, fused),
        replay(pool, [*fused, ("rfactor", stage, "k", 7)]),
    ):
        np.testing.assert_allclose(run(schedule, HOST, [np.ones(x.shape)])[0], 1, rtol=1e-6)


@each_target
def test_nan_survives_max_and_relu(target):
    graph = Graph()
    x, y = graph.input((3, 33)), graph.input((2,))
    largest = graph.reduce("max", (3,), (33,), lambda i, k: x[i, k])
    relu = graph.compute((3, 33), lambda i, j: call("max", x[i, j], 0.0))
    workload = graph.workload(largest, relu, graph.compute((2,), lambda i: call("max", y[i], y[1 - i])))
    data = np.ones((3, 33))
    data[[0, 1, 2], [0, 16, 32]] = np.nan
    for schedule in schedules(workload, target):
        results = run(schedule, target, [data, [np.nan, 1]])
        assert np.isnan(results[0]).all() and np.isnan(results[2]).all()
        np.testing.assert_array_equal(results[1], data)


def test_indices_past_32_bits():
    graph = Graph()
    a, b = graph.input((46341,)), graph.input((46341,))
    workload = graph.workload(graph.compute((46341, 46341), lambda i, j: a[i] * b[j]))
    fused = [("fuse", "out0", ("i", "j")), ("split", "out0", "i_j", (None, 16)), ("vectorize", "out0", "i_j.1")]
    for schedule in (Space(workload, HOST).default.schedule, replay(workload, fused)):
        arithmetic = re.findall(r"= (?:add|mul|udiv|urem|phi|getelementptr) .*", backends.build(schedule, HOST).source)
        assert arithmetic and not any("i32" in line for line in arithmetic)


@pytest.mark.parametrize("spec", ["matmul:m=127,n=127,k=127", "softmax:m=3,n=1009"])
def test_prime_sizes_get_vector_tiles_with_tails(spec):
    workload = parse_spec(spec)
    default, guided, _ = schedules(workload, HOST)
    assert all(n.loops[-1].kind == "vector" for n in default.nests.values() if n.stage.points > 1000)
    assert default.nest("out0").loops[-1].extent % HOST.lanes == 0
    for schedule in (default, guided):
        check(schedule)


@each_target
@pytest.mark.parametrize(
    ("reducer", "term", "data"),
    [
        ("max", lambda x: x, -5.0),
        ("min", lambda x: x, 5.0),
        ("prod", lambda x: x, 1.25),
        ("sum", lambda x: call("exp", x), 0.5),
        ("sum", lambda x: 1.0 / x, 2.0),
    ],
)
def test_an_idle_lane_adds_nothing_to_a_reduction(target, reducer, term, data):
    graph = Graph()
    x = graph.input((19,))
    workload = graph.workload(graph.reduce(reducer, (), (19,), lambda k: term(x[k])))
    in_lanes = [("split", "out0", "k", (None, 12)), ("vectorize", "out0", "k.1")]
    for trace in (in_lanes, [("rfactor", "out0", "k", 4), ("vectorize", "out0_parts", "k")]):
        check(replay(workload, trace), target, [np.full(19, data, np.float32)])


def test_inlined_padding_stays_zero():
    graph = Graph()
    x = graph.input((19,))
    grown = graph.compute((19,), lambda i: call("exp", x[i]))
    workload = graph.workload(graph.compute((23,), lambda i: grown[i - 2]))
    (result,) = check(replay(workload, [("inline", "t0"), ("vectorize", "out0", "i")]))
    assert not result[[0, 1, 21, 22]].any()


@pytest.mark.parametrize("spec", ["softmax:m=5,n=37", "row_sum:m=5,n=37", "layer_norm:m=5,n=37"])
def test_infinities_in_fused_reductions(spec):
    workload = parse_spec(spec)
    rows = np.random.default_rng(0).standard_normal((5, 37)).astype(np.float32)
    rows[0, :20], rows[1], rows[2, 36], rows[3, :2] = -np.inf, -np.inf, np.inf, (np.inf, -np.inf)
    inputs = [rows, *(np.ones(buffer.shape) for buffer in workload.inputs[1:])]
    for schedule in schedules(workload, HOST):
        check(schedule, inputs=inputs)


def test_a_very_long_sum_keeps_its_digits():
    workload = reduction("sum", 1 << 24)
    data = np.full(1 << 24, 0.1, np.float32)
    unrolled = [("split", "out0", "k", (None, 64)), ("unroll", "out0", "k.1")]
    in_memory = [("split", "out0", "k", (1024, None)), ("split", "out0", "unit", (2, 1))]
    in_memory += [("reorder", "out0", ("k.0", "unit.0"))]
    for schedule in (Space(workload, HOST).default.schedule, *(replay(workload, t) for t in ([], unrolled, in_memory))):
        assert run(schedule, HOST, [data])[0] == pytest.approx(0.1 * data.size, rel=1e-4)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1)])
def test_nothing_to_schedule(shape):
    graph = Graph()
    x = graph.input(shape)
    workload = graph.workload(x, graph.compute(shape, lambda *_: 2.5), graph.reduce("sum", shape, (), lambda *i: x[i]))
    for schedule in (Schedule.of(workload), *schedules(workload, HOST)):
        check(schedule)
