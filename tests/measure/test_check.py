"""The tolerance: it rejects small errors beside huge or masked outputs, and accepts float32's own rounding."""

import numpy as np
import pytest

from rlsched.ir.expr import call, select
from rlsched.ir.reference import slices_of
from rlsched.ir.workload import Graph
from rlsched.measure import samples
from rlsched.measure.check import Bench, answers_for, inputs_and_answers, random_inputs
from rlsched.measure.comparison import mismatch
from rlsched.schedule import Schedule
from rlsched.workloads.specs import parse_spec
from tests.backends.cpu.harness import HOST, run

LOWEST = np.finfo(np.float32).min


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("shape", [(1, 4), (8, 16), (64, 1000)])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.9, 1])
@pytest.mark.parametrize("mask", [-1e4, -1e9, 1e9, LOWEST, -np.inf])
@pytest.mark.parametrize("size", [1e-3, 1, 10])
def test_an_error_is_seen_however_much_is_masked(shape, share, mask, size):
    logits = normal(*shape) * np.float32(size)
    logits[:, -min(max(int(share * shape[1]), 1), shape[1] - 1) :] += mask
    planted = logits.copy()
    planted[-1, 0] += 1e-3 * size
    assert mismatch(logits, logits) is None
    assert mismatch(planted, logits) == f"[{shape[0] - 1}, 0] is {planted[-1, 0]}, and should be {logits[-1, 0]}"


@pytest.mark.parametrize("size", [1e-3, 1, 1e12])
def test_a_few_huge_outputs_hide_no_error_and_are_checked_themselves(size):
    expected = normal(100, 100) * np.float32(size)
    expected[:, 90:] *= 1e7
    for at, error in [((5, 5), 1e-3 * size), ((5, 95), 3e-4 * expected[5, 95])]:
        planted = expected.copy()
        planted[at] += error
        assert mismatch(planted, expected).startswith(str(list(at)))
    assert mismatch(expected * np.float32(1 + 1e-5), expected) is None


def test_a_long_tail_and_tiny_outputs_hide_no_error():
    for expected, error in [(np.exp(3 * normal(10000)), 0.1), (normal(10000) * np.float32(1e-20), 1e-23)]:
        assert mismatch(expected + np.float32(error), expected)


@pytest.mark.parametrize("ours", [np.nan, np.inf, -np.inf, 0, 3e38])
@pytest.mark.parametrize("theirs", [np.nan, np.inf, -np.inf, 0, 3e38])
def test_special_values_match_only_themselves(ours, theirs):
    assert (mismatch(np.float32([1, ours]), np.float32([1, theirs])) is None) == (ours is theirs or ours == theirs)


def test_integers_match_exactly_in_every_piece(monkeypatch):
    monkeypatch.setattr("rlsched.measure.comparison._PIECE", 4)
    expected = np.full((3, 3), 2**60)
    assert mismatch(expected + (np.arange(9).reshape(3, 3) == 8), expected).startswith("[2, 2] is")


@pytest.mark.parametrize(
    "epilogue",
    [lambda y: y, lambda y: np.maximum(y, 0), lambda y: y / (1 + np.exp(-y)), lambda y: softmax(y / 8)],
    ids=["plain", "relu", "silu", "softmax"],
)
def test_a_chain_of_4096_additions_passes_and_a_lost_term_does_not(epilogue):
    a, b = normal(4096, 64, 1) + np.float32(0.1), normal(4096, 1, 128, seed=1) + np.float32(0.1)
    total = np.zeros((64, 128), np.float32)
    for column, row in zip(a, b, strict=True):
        total += column * row
    with np.errstate(over="ignore"):
        expected = epilogue(a[:, :, 0].T.astype(float) @ b[:, 0].astype(float))
        assert mismatch(epilogue(total), expected) is None
        assert mismatch(epilogue(total - a[-1] * b[-1]), expected)


@pytest.mark.parametrize("mask", [-1e9, float(LOWEST)])
@pytest.mark.parametrize("error", [0.0, 0.01])
def test_a_bench_rejects_a_kernel_whose_masked_logits_are_off(mask, error):
    def logits(offset):
        g = Graph()
        x = g.input((32, 32))
        return g.workload(g.compute((32, 32), lambda i, j: select(j <= i, x[i, j] + offset, mask)))

    inputs, answers = inputs_and_answers(logits(0.0))
    bench = Bench(logits(0.0), inputs, answers, np)
    bench._outputs[0][...] = run(Schedule.of(logits(error)), HOST, inputs)[0]
    assert bool(bench.why_wrong()) == bool(error)


@pytest.mark.parametrize("function", [lambda x: x, lambda x: call("log", x)])
def test_the_checks_inputs_leave_some_outputs_unmasked(function):
    g = Graph()
    x, hidden = g.input((200,)), g.input((200,), "bool")
    workload = g.workload(g.compute((200,), lambda i: select(hidden[i], -np.inf, function(x[i]))))
    (answer,) = inputs_and_answers(workload)[1]
    assert 50 < np.isfinite(answer.values).sum() < 150


LARGE = {
    "elementwise": "gated:m=300,n=500,activation=gelu",
    "rows": "layer_norm:m=700,n=300",
    "narrow": "softmax:b=3,m=200,n=300,dtype=bfloat16",
    "window": "conv2d:n=2,h=70,w=90,ci=3,co=12,kernel=3,stride=2,padding=1",
    "attention": "attention:b=3,seq=300,dim=16,causal=1",
}


@pytest.mark.parametrize("spec", LARGE.values(), ids=LARGE)
def test_a_large_results_samples_are_those_of_the_whole_reference(monkeypatch, spec):
    monkeypatch.setattr(samples, "LARGE", 1 << 15)
    monkeypatch.setattr(samples, "_BOX", 1 << 10)
    inputs = random_inputs(workload := parse_spec(spec))
    (whole,), (sampled,) = (answers_for(workload, inputs, may_sample) for may_sample in (False, True))
    parts = [whole.values[slices_of(box)].ravel() for box in sampled.boxes]
    assert 0 < sampled.values.size < whole.values.size / 2
    assert not mismatch(sampled.values, np.concatenate(parts), None, sampled.slack)


def test_a_sampled_check_sees_a_wrong_end_and_any_unwritten_element(monkeypatch):
    monkeypatch.setattr(samples, "LARGE", 1 << 15)
    monkeypatch.setattr(samples, "_BOX", 1 << 10)
    inputs = random_inputs(workload := parse_spec(LARGE["elementwise"]))
    bench, right = Bench(workload, inputs, answers_for(workload, inputs, True), np), answers_for(workload, inputs)[0]
    (output,), poison = bench._outputs, np.frombuffer(b"~~~~", np.float32)[0]
    for index, value, reason in [
        ((0, 0), 9, "should be"),
        ((-1, -1), 9, "should be"),
        ((123, 45), poison, "unwritten"),
    ]:
        output[...] = right.values
        assert bench.why_wrong() is None
        output[index] = value
        assert reason in bench.why_wrong()
