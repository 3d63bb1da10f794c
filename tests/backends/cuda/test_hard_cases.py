"""Small inputs of the kinds that have broken other GPU tuners.

Thread cooperation and special values are in test_reductions, alignment and index width in test_codegen, and fault
isolation in test_fake_device.
"""

import random

import numpy as np
import pytest

from rlsched import backends
from rlsched.envs.state import State
from rlsched.ir.workload import Graph
from rlsched.schedule import replay
from rlsched.space import Space
from rlsched.space.postprocs import postprocess
from rlsched.workloads.specs import parse_spec
from tests.backends.cuda.emulator import SM_90, check
from tests.backends.cuda.fuzz import random_candidate
from tests.backends.cuda.schedules import guided


def finished(workload, *trace):
    return postprocess(replay(workload, trace), SM_90)


@pytest.mark.parametrize(("loop", "scope"), [("i.0", "shared"), ("i.1", "shared"), ("i.1", "local"), ("i.2", "local")])
def test_a_diamond_fused_at_every_level(loop, scope):
    g = Graph()
    a, b = g.input((1024,)), g.input((1024,))
    c = g.compute((1024,), lambda i: a[i] + b[i])
    d = g.compute((1024,), lambda i: c[i] + c[i])
    trace = [("split", "out0", "i", (None, 5, 12)), ("bind", "out0", "i.0", "block.x")]
    trace += [("bind", "out0", "i.1", "thread.x"), *[("compute_at", t, "out0", loop, scope) for t in ("t1", "t0")]]
    x, y = np.arange(2048).reshape(2, 1024)
    (e,) = check(finished(g.workload(g.compute((1024,), lambda i: d[i] + a[i])), *trace), [x, y])
    np.testing.assert_array_equal(e, 3 * x + 2 * y)


def test_a_tail_inside_a_tail():
    g = Graph()
    x = g.input((48,))
    first = g.compute((48,), lambda i: x[i])
    trace = [("split", "out0", "i", (None, 32)), ("split", "out0", "i.1", (None, 10))]
    trace += [("bind", "out0", "i.1.1", "thread.x"), ("compute_at", "t0", "out0", "i.0", "shared")]
    schedule = finished(g.workload(g.compute((48,), lambda i: first[i])), *trace)
    np.testing.assert_array_equal(check(schedule, [np.arange(48)])[0], np.arange(48))


def test_a_whole_window_across_threads():
    pool = parse_spec("avg_pool2d:n=1,h=7,w=7,c=512,kernel=7,stride=7")
    trace = [("fuse", "t0", ("k", "r")), ("split", "t0", "k_r", (49, 1))]
    schedule = finished(pool, *trace, ("bind", "t0", "j", "block.x"), ("bind", "t0", "k_r.0", "thread.x"))
    np.testing.assert_allclose(check(schedule, [np.ones((1, 512, 7, 7))])[0], 1, rtol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_max_keeps_nan_under_the_rules(seed):
    g = Graph()
    x = g.input((4, 33))
    space = Space(g.workload(g.reduce("max", (4,), (33,), lambda i, k: x[i, k])), SM_90)
    values = np.full((4, 33), -2.0)
    values[0, 0] = values[1, 16] = values[2, 32] = np.nan
    (largest,) = check(random_candidate(space, random.Random(seed)).schedule, [values])
    np.testing.assert_array_equal(largest, [np.nan, np.nan, np.nan, -2])


def test_a_large_batch_is_masked_on_block_y_and_z_and_a_legal_move_remains():
    state = State.start(parse_spec("batch_matmul:b=65536,m=2,n=2,k=2"), SM_90, free=True)
    moves = {str(move): move.result for move in state.moves()}
    for axis in "yz":
        assert f"65536 along block.{axis}" in moves[f"bind('out0', 'i', 'block.{axis}')"].reason
    (launch,) = backends.build(moves["bind('out0', 'i', 'block.x')"].schedule, SM_90).launches
    assert launch.grid == (65536, 1, 1)


def test_tiles_that_do_not_divide_are_reachable_and_right():
    check(guided("matmul:m=127,n=127,k=127", register_i=4, register_j=4, threads_i=8, threads_j=8, chunk_k=16))
    check(guided("softmax:m=3,n=1009", threads=128, rows=2))


@pytest.mark.parametrize("free", [False, True])
def test_every_unmasked_move_builds(free):
    g = Graph()
    x = g.input((1, 7))
    outputs = g.reduce("max", (1,), (7,), lambda i, k: x[i, k]), g.compute((7,), lambda i: x[0, 6 - i])
    draw = random.Random(0)
    for workload in (g.workload(*outputs), parse_spec("max_pool2d:n=1,h=5,w=6,c=2,kernel=3,stride=2,padding=1")):
        state = State.start(workload, SM_90, free=free)
        for _ in range(4):
            legal = [move for move in state.moves() if move.is_legal]
            assert all(backends.build(move.result.schedule, SM_90).launches for move in legal)
            state = state.after(draw.choice(legal[1:] or legal))
        check(state.candidate.schedule)


@pytest.mark.parametrize("choices", [{}, {"parts": 1, "across": 0}], ids=["default", "one thread"])
def test_a_very_long_sum(choices):
    (total,) = check(guided("row_sum:m=1,n=1048576", **choices), [np.full((1, 1 << 20), 0.1)])
    assert total == pytest.approx(0.1 * (1 << 20), rel=1e-4)
