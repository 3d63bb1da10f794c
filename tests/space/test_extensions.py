"""A user's own operators, rules, mutators and postprocessors, and the mistakes that they can make in them."""

import dataclasses
import math

import gymnasium
import numpy as np
import pytest

import rlsched
from rlsched.ir.expr import select
from rlsched.ir.reference import evaluate
from rlsched.schedule import annotate, split
from rlsched.space import Extensions, Space, Topic
from rlsched.targets import resolve
from rlsched.workloads.specs import parse_spec

DATA = np.arange(-4, 5, dtype=np.float32).reshape(3, 3)


def computed(element):
    graph = rlsched.Graph()
    x = graph.input((3, 3))
    return evaluate(graph.workload(graph.compute((3, 3), lambda i, j: element(x, i, j))), [DATA])[0]


@pytest.mark.parametrize(
    ("element", "expected"),
    [
        (lambda x, i, j: select(i == j, 1.0, 0.0), np.eye(3)),
        (lambda x, i, j: x[i, j] * (i != j), DATA * (1 - np.eye(3))),
        (lambda x, i, j: (x[i, j] == 2) | (x[i, j] != x[j, i]), (DATA == 2) | (DATA != DATA.T)),
        (lambda x, i, j: abs(x[i, j]) ** 1.5 + x[i, j] ** 2 + 2 ** x[i, j], abs(DATA) ** 1.5 + DATA**2 + 2**DATA),
        (lambda x, i, j: np.float32(0.5) * x[i, j] + x[np.int64(0), j] * np.float32(2), DATA / 2 + DATA[0] * 2),
    ],
)
def test_pythons_operators_mean_what_they_do_on_numbers(element, expected):
    np.testing.assert_allclose(computed(element), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda g, x: g.compute((3, 3), lambda i, j: 1.0 if i == j else 0.0), r"no truth value.*select\(\)"),
        (lambda g, x: g.compute((3, 3), lambda i: x[i, i]), "its 2 axes.*one argument for each"),
        (lambda g, x: g.reduce("sum", (3,), (3,), lambda i: x[i, i]), "its 2 axes"),
        (lambda g, x: g.compute((3,), lambda i: math.exp(x[i, i])), "with call and select"),
        (lambda g, x: g.compute((3,), lambda i: x + 1), r"elements such as x\[i\]"),
        (lambda g, x: g.reduce(max, (), (3,), lambda k: x[k, k]), "unknown reducer"),
        (lambda g, x: g.input((3,), np.float32), "unknown dtype"),
        (lambda g, x: g.workload([x, x]), "argument of its own"),
    ],
)
def test_a_mistake_in_an_operator_is_explained(write, message):
    graph = rlsched.Graph()
    x = graph.input((3, 3))
    with pytest.raises(rlsched.Error, match=message):
        write(graph, x)
    assert x[0, 0] not in [x[0, 1]]  # Nodes compare as nodes again.


def finished(**extensions):
    options = {"workloads": "matmul:m=32,n=32,k=32", "target": "cpu", "reward": "model", **extensions}
    env = gymnasium.make("rlsched.envs:rlsched/Schedule-v0", **options)
    env.reset(seed=0)
    while env.moves[1].kind == "decide":
        env.step(1)
    return env


def asking(topic, options, default):
    def rule(schedule, stage, choose):
        choose(topic, stage, "mine", options, default)
        return schedule

    return {"rules": [rule]}


@pytest.mark.parametrize(
    ("extensions", "message"),
    [
        (asking(Topic.OTHER, (), 1), "out0.mine has no options"),
        (asking("tile", (1, 2), 1), "give an rlsched.space.Topic"),
        (asking(Topic.OTHER, ((1, 2), (2, 1)), (1, 2)), "strings alone, or Python ints"),
        (asking(Topic.OTHER, (-1, 1), 1), "from 0 up"),
        (asking(Topic.OTHER, ("a", "b"), "c"), "give one of its options"),
        ({"rules": [lambda schedule: schedule]}, "make it take .'schedule', 'stage', 'choose'"),
        ({"rules": [lambda schedule, stage, choose: None]}, "return the schedule"),
        ({"rules": [lambda schedule, stage, choose: split(schedule, stage, "z", (2, None))]}, "no loop 'z'"),
        ({"mutators": [lambda schedule, decisions, target: schedule]}, "gave a Schedule.*"),
        ({"mutators": [lambda schedule, decisions, target: ["unroll"]]}, "yield pairs"),
        ({"mutators": [lambda schedule, decisions, target: [("out0.unrol", 16)]]}, "did you mean 'out0.unroll'"),
        ({"postprocessors": [lambda schedule: schedule]}, "make it take .'schedule', 'target'"),
        ({"postprocessors": [lambda schedule, target: False]}, "return the schedule, or raise"),
    ],
)
def test_a_mistake_in_an_extension_is_explained(extensions, message):
    with pytest.raises(rlsched.Error, match=message):
        finished(**extensions)


def test_a_rules_own_parallel_decision_keeps_to_its_options():
    env = finished(**asking(Topic.PARALLEL, ("rows", "columns"), "rows"))
    assert {move.result.choices["out0.mine"] for move in env.moves} == {"rows", "columns"}


def test_a_rule_that_sets_one_root_annotation_leaves_the_other_to_the_search():
    def unrolled(schedule, stage, choose):
        return annotate(schedule, None, None, "unroll", 16)

    target = dataclasses.replace(resolve("cpu"), threads=4)
    space = Space(parse_spec("matmul:m=64,n=64,k=64"), target, Extensions(rules=(unrolled,)))
    assert dict(space.default.unfinished.notes) == {"unroll": 16}
    assert "out0.parallel" in space.default.choices and "out0.unroll" not in space.default.choices
