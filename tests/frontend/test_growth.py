"""Long chains and deep nesting take time in proportion, or are refused with the limit."""

import functools

import numpy as np
import pytest
import torch

import rlsched
from rlsched.errors import Error
from rlsched.ir.expr import LARGE_INDEX, MAX_DEPTH, call
from rlsched.ir.reference import evaluate
from rlsched.space import Space
from rlsched.targets import resolve
from rlsched.workloads.tracing import trace


def shuffled(count, between):
    def fn(x):
        for _ in range(count):
            x = between(x.reshape(6, 10).T.reshape(4, 15).T)
        return x

    return fn


@pytest.mark.parametrize("between", [lambda x: x, lambda x: x + 1, lambda x: x.roll(7).flip(0)])
def test_indices_stay_small_in_a_long_chain_of_views(between):
    fn, x = shuffled(20, between), torch.arange(60.0)
    workload = trace(fn, [x]).workload
    np.testing.assert_array_equal(evaluate(workload, [x.numpy()])[0], fn(x))
    assert max(stage.values[0].index_size for stage in workload.stages) <= LARGE_INDEX
    scheduled = Space(workload, resolve("cpu")).complete({}).schedule.flow.stages
    assert max(stage.values[0].index_size for stage in scheduled) <= LARGE_INDEX


def nested(depth, step, start=lambda a, i: a[i]):
    g = rlsched.Graph()
    a = g.input((8,))
    return g.workload(g.compute((8,), lambda i: functools.reduce(lambda x, _: step(x), range(depth), start(a, i))))


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_the_deepest_expression_allowed_builds(target):
    kernel = rlsched.tune(nested(MAX_DEPTH - 2, lambda x: x + 1), trials=0, target=target)
    if target == "cpu":
        np.testing.assert_array_equal(kernel(np.zeros(8, np.float32)), MAX_DEPTH - 2)


@pytest.mark.parametrize("depth", [500, 10**9])
@pytest.mark.parametrize("step", [lambda x: x + 1, lambda x: call("tanh", x), lambda x: x * x])
def test_a_deeper_one_is_refused(depth, step):
    with pytest.raises(Error, match="limit of 300 nested operations"):
        nested(depth, step)


def test_so_is_one_that_was_built_before_the_stage():
    g = rlsched.Graph()
    deep = functools.reduce(lambda x, _: x + 1, range(2000), g.input((8,))[0])
    with pytest.raises(Error, match="limit of 300"):
        g.compute((8,), lambda i: deep)


def test_an_index_that_doubles_at_each_step_is_refused():
    with pytest.raises(Error, match="limit of 1000 terms in an index"):
        nested(100, lambda i: (i * 5 + 1) // 3 + i % 7, lambda a, i: i)


@pytest.mark.parametrize("wrap", [lambda y: [y], lambda y: (y,), lambda y: {"y": y}])
def test_a_result_may_be_nested_up_to_a_limit(wrap):
    def wrapped(depth):
        return lambda x: functools.reduce(lambda y, _: wrap(y), range(depth), x + 1)

    x = torch.zeros(())
    assert rlsched.tune(wrapped(100), (x,), trials=0)(x) == wrapped(100)(x)
    with pytest.raises(Error, match="limit of 100 containers"):
        rlsched.tune(wrapped(2000), (x,), trials=0)
