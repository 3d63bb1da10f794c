"""The float64 reference against NumPy."""

import math
import tracemalloc

import numpy as np
import pytest

from rlsched.ir import reference
from rlsched.ir.expr import call
from rlsched.ir.workload import Graph
from rlsched.measure.check import Bench, inputs_and_answers


@pytest.mark.parametrize("chunk", [7, 1 << 22])
def test_results_do_not_depend_on_the_chunk_size(monkeypatch, chunk):
    monkeypatch.setattr(reference, "_CHUNK", chunk)
    g = Graph()
    a, b = g.input((5, 9)), g.input((9, 3))
    workload = g.workload(
        g.reduce("sum", (5, 3), (9,), lambda i, j, k: a[i, k] * b[k, j]),
        g.reduce("min", (5, 3), (9,), lambda i, j, k: a[i, k] + b[k, j]),
        g.reduce("sum", (5, 2), (4,), lambda i, j, k: a[i, 0] * b[0, 0]),
        g.reduce_tuple("argmax", (5,), (9,), lambda i, k: (call("floor", a[i, k]), k))[1],
    )
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(5, 9)), rng.normal(size=(9, 3))
    expected = [x @ y, (x[:, :, None] + y).min(1), np.tile(x[:, :1] * y[0, 0] * 4, 2), np.floor(x).argmax(1)]
    for actual, wanted in zip(reference.evaluate(workload, [x, y]), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-12, strict=True)


def test_a_load_out_of_range_is_zero_even_beside_nan():
    g = Graph()
    x = g.input((2,))
    (actual,) = reference.evaluate(g.workload(g.compute((4,), lambda i: x[i - 1])), [[np.nan, np.inf]])
    np.testing.assert_array_equal(actual, [0, np.nan, np.inf, 0])


def test_float32_inputs_are_summed_in_float64():
    g = Graph()
    x = g.input((2,))
    workload = g.workload(g.reduce("sum", (), (2,), lambda k: x[k]))
    assert reference.evaluate(workload, [np.float32([2**30, 1])]) == [2**30 + 1]


def test_erf_is_as_exact_as_the_c_librarys():
    x = np.concatenate([np.linspace(-7, 7, 20001), [1e-300, np.inf, -np.inf, np.nan]])
    g = Graph()
    a = g.input(x.shape)
    (actual,) = reference.evaluate(g.workload(g.compute(x.shape, lambda i: call("erf", a[i]))), [x])
    np.testing.assert_allclose(actual, list(map(math.erf, x)), rtol=1e-14)


def test_strided_reads_match_numpy_whatever_the_inputs_strides(monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK", 5)
    g = Graph()
    a = g.input((9, 8))
    workload = g.workload(g.compute((4, 3), lambda i, j: a[8 - 2 * i, i + j] + a[i, i] + a[2, 3]))
    x, (i, j) = np.arange(144.0).reshape(8, 18).T[::-2], np.ogrid[:4, :3]
    np.testing.assert_array_equal(reference.evaluate(workload, [x])[0], x[8 - 2 * i, i + j] + x[i, i] + x[2, 3])


def test_the_checks_memory_does_not_grow_with_a_chains_length():
    g = Graph()
    last = x = g.input((1 << 21,))
    for _ in range(6):
        last = g.compute(x.shape, lambda i, last=last: call("tanh", last[i]) * 2 + 1)
    workload = g.workload(last)
    tracemalloc.start()
    try:
        Bench(workload, *inputs_and_answers(workload), np)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * (x.nbytes + last.nbytes)
