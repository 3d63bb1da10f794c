"""The error of the polynomial exp, log, tanh and erf, in units in the last place, and their special values."""

import math

import numpy as np
import pytest

from rlsched.ir.expr import call
from rlsched.ir.workload import Graph
from rlsched.schedule import replay
from rlsched.targets import resolve
from tests.backends.cpu.harness import ISAS, run

EXACT = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf)}
EXACT["exp of at most 0"] = lambda x: np.exp(np.minimum(x, 0))
MOST_ULP = 3
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 1e-45, -1e-45, 3.4e38, -3.4e38, 88.72, 88.73, -103.9, -104.1]

pytestmark = pytest.mark.parametrize("isa", ISAS)


def apply(function, isa, data):
    graph = Graph()
    x = graph.input(data.shape)
    workload = graph.workload(graph.compute(data.shape, lambda i: function(x[i])))
    schedule = replay(workload, [("split", "out0", "i", (None, 16)), ("vectorize", "out0", "i.1")])
    return run(schedule, resolve(f"cpu:{isa}"), [data])[0]


@pytest.mark.parametrize("name", EXACT)
def test_error_and_special_values(name, isa):
    every_scale = np.arange(0, 1 << 32, 40009, dtype=np.uint64).astype(np.uint32).view(np.float32)
    parts = [SPECIAL, every_scale, np.linspace(-5, 5, 200001), np.linspace(-105, 89, 50001)]
    with np.errstate(all="ignore"):
        data = np.concatenate(parts, dtype=np.float32)
        exact = EXACT[name](data.astype(np.float64))
        rounded = exact.astype(np.float32)
    actual = apply(lambda x: call("exp", call("min", x, 0.0)) if " " in name else call(name, x), isa, data)
    finite, zero = np.isfinite(rounded), exact == 0
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    assert not actual[zero].any()
    np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(exact[zero]))
    errors = np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite])).astype(np.float64)
    assert errors.max() <= MOST_ULP, data[finite][errors.argmax()]


def test_one_plus_erf_is_as_close_as_the_sum_would_be_and_reaches_its_limits(isa):
    data = np.concatenate([SPECIAL, np.linspace(-12, 12, 200001), np.logspace(-40, 38, 999)], dtype=np.float32)
    actual, exact = apply(lambda x: 1.0 + call("erf", x), isa, data), np.vectorize(math.erfc)(-data.astype(np.float64))
    np.testing.assert_allclose(actual, exact, rtol=0, atol=MOST_ULP * 2.0**-24 + 2.0**-24)
    assert (actual[data < -4] == 0).all() and (actual[data > 4] == 2).all() and (actual[data == 0] == 1).all()
