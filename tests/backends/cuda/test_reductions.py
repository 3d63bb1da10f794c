"""Reductions across threads, run in the emulator."""

import numpy as np
import pytest

from rlsched import backends
from rlsched.errors import ScheduleError
from rlsched.ir.expr import call
from rlsched.ir.workload import Graph
from rlsched.schedule import Schedule, bind, split
from rlsched.space import Space
from tests.backends.cuda.emulator import SM_90, check
from tests.backends.cuda.schedules import guided, row_reduction

# Within a warp, a short last warp, whole warps, and rows that straddle warps.
BLOCKS = [(1, 3), (2, 1), (3, 1), (8, 5), (20, 3), (32, 2), (33, 1), (48, 2), (96, 3), (1000, 1), (1024, 1)]


@pytest.mark.parametrize(("across", "rows"), BLOCKS)
def test_sums_with_any_block_and_tails_both_ways(across, rows):
    x = np.random.default_rng(0).integers(-9, 9, (7, 203))
    (total,) = check(row_reduction("sum", 7, 203, across, rows, width=2), [x])
    assert total.tolist() == x.sum(1).tolist()


def test_rows_on_thread_y_and_columns_on_thread_x():
    x = np.arange(16)[:, None] * np.ones(26)
    (total,) = check(row_reduction("sum", 16, 26, across=26, rows=16), [x])
    assert total.tolist() == [26 * i for i in range(16)]


def test_a_third_thread_dimension():
    g = Graph()
    x = g.input((3, 2, 64))
    schedule = Schedule.of(g.workload(g.reduce("sum", (3, 2), (64,), lambda i, j, k: x[i, j, k])))
    for loop, axis in zip("ijk", "zyx", strict=True):
        schedule = bind(schedule, "out0", loop, f"thread.{axis}")
    (total,) = check(schedule, [np.arange(6).reshape(3, 2, 1) * np.ones(64)])
    assert total.ravel().tolist() == [64 * n for n in range(6)]


@pytest.mark.parametrize(("across", "width"), [(1, 4), (8, 1), (11, 2), (64, 1)])
def test_max_keeps_nan_and_pads_with_its_identity(across, width):
    x = -np.arange(1.0, 166).reshape(5, 33)
    x[0, 0] = x[1, 16] = x[2, 32] = np.nan
    x[3] = -np.inf
    (largest,) = check(row_reduction("max", 5, 33, across, 2, width), [x])
    np.testing.assert_array_equal(largest, [np.nan, np.nan, np.nan, -np.inf, -133])


@pytest.mark.parametrize(("across", "width"), [(8, 2), (11, 1), (64, 2)])
def test_argmax_takes_nan_and_the_first_of_equals(across, width):
    x = np.random.default_rng(0).integers(0, 30, (5, 131)).astype(np.float32)
    x[0, [70, 100]], x[1], x[2, -1] = np.nan, -np.inf, 99
    _, position = check(row_reduction("argmax", 5, 131, across, 2, width), [x])
    assert position.tolist() == x.argmax(1).tolist()


def test_elementwise_max_keeps_nan():
    g = Graph()
    a, b = g.input((2,)), g.input((2,))
    outputs = g.compute((2,), lambda i: call("max", a[i], b[i])), g.compute((2,), lambda i: call("max", a[i], 0))
    both, relu = check(Space(g.workload(*outputs), SM_90).default.schedule, [[np.nan, 1], [1, np.nan]])
    np.testing.assert_array_equal([both, relu], [[np.nan, np.nan], [np.nan, 1]])


@pytest.mark.parametrize(("loop", "axis"), [("unit", "thread.x"), ("unit", "block.x"), ("k", "thread.x")])
def test_a_scalar_with_more_threads_than_work(loop, axis):
    g = Graph()
    x = g.input((10,))
    schedule = split(Schedule.of(g.workload(g.reduce("sum", (), (10,), lambda k: x[k]))), "out0", loop, (None, 20))
    assert check(bind(schedule, "out0", f"{loop}.1", axis), [np.arange(1, 11)]) == [55]


@pytest.mark.parametrize("reducer", ["sum", "max", "argmax"])
@pytest.mark.parametrize("across", [1, 4, 64])
def test_a_reduction_across_both_thread_x_and_thread_y(reducer, across):
    g = Graph()
    x = g.input((3, 333))
    outputs = g.reduce_tuple(reducer, (3,), (333,), lambda i, k: [x[i, k], k] if reducer == "argmax" else [x[i, k]])
    schedule = split(Schedule.of(g.workload(*outputs)), "out0", "k", (3, across, None))
    check(bind(bind(schedule, "out0", "k.0", "thread.y"), "out0", "k.1", "thread.x"))


def test_a_reduction_does_not_run_across_thread_z():
    with pytest.raises(ScheduleError, match=r"thread\.x and thread\.y only"):
        bind(row_reduction("sum", 1, 8, 2), "out0", "k.0", "thread.z")


@pytest.mark.parametrize("spec", ["softmax:m=5,n=300", "layer_norm:m=5,n=300"])
def test_row_reductions_join_their_consumer(spec):
    schedule = guided(spec, threads=64, rows=2)
    assert len(schedule.roots()) == 1
    check(schedule)


@pytest.mark.parametrize(
    ("spec", "parts"), [("norm:m=67,n=131", 4), ("row_sum:m=3,n=9001", 16), ("matmul:m=5,n=9,k=512", 8)]
)
def test_a_reduction_to_few_outputs_splits_across_blocks(spec, parts):
    schedule = guided(spec, parts=parts)
    assert [root.stage.name for root in schedule.roots()] == ["out0_parts", "out0"]
    assert backends.build(schedule, SM_90).launches[0].grid[0] > 1
    check(schedule)


def test_a_column_sum_is_split_across_blocks_whose_threads_read_along_rows():
    g = Graph()
    x = g.input((1040, 2048))
    schedule = Space(g.workload(g.reduce("sum", (2048,), (1040,), lambda j, k: x[k, j])), SM_90).default.schedule
    artifact = backends.build(schedule, SM_90)
    assert len(artifact.launches) == 2
    assert "(const float4*)&in0[" in artifact.source
    check(schedule)


def test_softmax_of_a_row_with_infinities():
    x = np.zeros((3, 37))
    x[0, 1:], x[1], x[2, 5] = -np.inf, -np.inf, np.inf
    (y,) = check(guided("softmax:m=3,n=37"), [x])
    assert y[0].tolist() == [1] + [0] * 36
    assert np.isnan(y[1:]).all()
