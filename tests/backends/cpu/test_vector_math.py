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
MOST_ULP = 3
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 1e-45, -1e-45, 3.4e38, -3.4e38, 88.72, 88.73, -103.9, -104.1]

pytestmark = [pytest.mark.parametrize("isa", ISAS), pytest.mark.parametrize("name", EXACT)]


def apply(name, isa, data):
    graph = Graph()
    x = graph.input(data.shape)
    workload = graph.workload(graph.compute(data.shape, lambda i: call(name, x[i])))
    schedule = replay(workload, [("split", "out0", "i", (None, 16)), ("vectorize", "out0", "i.1")])
    return run(schedule, resolve(f"cpu:{isa}"), [data])[0]


def test_error_and_special_values(name, isa):
    every_scale = np.arange(0, 1 << 32, 40009, dtype=np.uint64).astype(np.uint32).view(np.float32)
    parts = [SPECIAL, every_scale, np.linspace(-5, 5, 200001), np.linspace(-105, 89, 50001)]
    with np.errstate(all="ignore"):
        data = np.concatenate(parts, dtype=np.float32)
        exact = EXACT[name](data.astype(np.float64))
        rounded = exact.astype(np.float32)
    actual = apply(name, isa, data)
    finite, zero = np.isfinite(rounded), exact == 0
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    assert not actual[zero].any()
    np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(exact[zero]))
    errors = np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite])).astype(np.float64)
    assert errors.max() <= MOST_ULP, data[finite][errors.argmax()]
