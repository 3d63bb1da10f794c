"""Simplified indices against plain integer arithmetic, and workloads through JSON."""

import json
import operator
import pickle
import random
from functools import partial

import numpy as np
import pytest

from rlsched.errors import Error
from rlsched.ir.buffer import GLOBAL, Buffer, packed_layout
from rlsched.ir.expr import FALSE, TRUE, Affine, Call, Const, Var, call, const, select
from rlsched.ir.reference import evaluate
from rlsched.ir.rewrite import nodes, substitute
from rlsched.ir.workload import Graph, Workload
from rlsched.workloads.operators import OPERATORS
from rlsched.workloads.specs import parse_spec

NUMPY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.minimum, "max": np.maximum, "neg": np.negative,
    "abs": np.abs, "floordiv": np.floor_divide, "mod": np.mod,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal,
}  # fmt: skip


def values(expr, points):
    match expr:
        case Var():
            return points[expr]
        case Const():
            return np.int64(expr.value)
        case Affine():
            return sum(values(atom, points) * factor for atom, factor in expr.terms) + expr.offset
        case Call():
            return NUMPY[expr.op](*[values(arg, points) for arg in expr.args])


def random_points(rng):
    """Three variables, each with its value at every point of their grid."""
    axes = [Var(name, rng.choice([1, 2, 3, 4, 6, 8, 12])) for name in "ijk"]
    return dict(zip(axes, np.indices([axis.extent for axis in axes]), strict=True))


def random_index(rng, points, depth):
    """A simplified index, and the values of the arithmetic that it was built from."""
    if depth == 0:
        number = rng.randint(-9, 9)
        return rng.choice([*points.items(), (const(number), np.int64(number))])
    op = rng.choice(["add"] * 4 + ["scale", "floordiv", "mod"] * 2 + ["sub", "mul", "min", "max", "neg", "abs", "join"])
    operands = [random_index(rng, points, depth - 1)]
    number = rng.choice([1, 2, 3, 4, 6, 8, 12, 16])
    if op == "join":
        (index, plain), scale = operands[0], rng.choice([number, 4])
        return index // number * scale + index % number, plain // number * scale + plain % number
    if op in ("scale", "floordiv", "mod"):
        op, operands = op.replace("scale", "mul"), [*operands, (number, number)]
    elif op not in ("neg", "abs"):
        operands.append(random_index(rng, points, rng.randrange(depth)))
    indices, plain = zip(*operands, strict=True)
    return call(op, *indices), NUMPY[op](*plain)


@pytest.mark.parametrize("seed", range(10))
def test_simplifying_keeps_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(300):
        points = random_points(rng)
        index, expected = random_index(rng, points, rng.randint(1, 5))
        assert np.all(values(index, points) == expected)
        for node in nodes([index]):
            assert node.lo <= np.min(values(node, points)) and np.max(values(node, points)) <= node.hi


@pytest.mark.parametrize("op", ["lt", "le", "eq", "ne"])
def test_simplifying_keeps_comparisons(op):
    rng = random.Random(op)
    for _ in range(600):
        points = random_points(rng)
        (a, left), (b, right) = (random_index(rng, points, rng.randint(0, 4)) for _ in range(2))
        assert np.all(values(call(op, a, b), points) == NUMPY[op](left, right))


def test_substituting_a_split_keeps_values():
    rng = random.Random(0)
    for _ in range(600):
        points = random_points(rng)
        index, expected = random_index(rng, points, 4)
        axis = next(iter(points))
        factor = rng.choice([n for n in range(1, 13) if axis.extent % n == 0])
        outer, inner = Var("outer", axis.extent // factor), Var("inner", factor)
        points |= {outer: points[axis] // factor, inner: points[axis] % factor}
        split = substitute(index, {axis: outer * factor + inner})
        assert np.all(values(split, points) == expected)


def test_splits_and_fuses_cancel():
    i, j, fused = Var("i", 5), Var("j", 4), Var("f", 20)
    assert (i * 4 + j) // 4 is i and (i * 4 + j) % 4 is j
    assert fused // 4 * 4 + fused % 4 is fused
    assert (i * 4 + j < 20) is TRUE and (i * 4 + j < 0) is FALSE
    assert (i * 4 + j < 12) is (i < 3)
    assert call("min", j, 3) is j


def test_a_packed_layout_gives_each_element_its_own_place():
    buffer = Buffer("b", (3, 10), "float32", GLOBAL, packed_layout((3, 10), ((1, 4), (0, 1), (1, 1))))
    rows, columns = np.indices((3, 10))
    i, j = Var("i", 3), Var("j", 10)
    offsets = values(buffer.offset([i, j]), {i: rows, j: columns})
    assert np.array_equal(offsets, columns // 4 * 12 + rows * 4 + columns % 4)
    assert buffer.elements == 36


def through_json(workload):
    return Workload.from_json(json.loads(json.dumps(workload.to_json())))


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_survives_json_and_pickle(name):
    workload = parse_spec(OPERATORS[name].example)
    for copy in (through_json(workload), pickle.loads(pickle.dumps(workload))):
        assert (copy, copy.key, copy.name) == (workload, workload.key, workload.name)


def test_masks_tuple_reducers_and_special_numbers_survive_json():
    g = Graph()
    x = g.input((4,))
    shifted = g.compute((6,), lambda i: select(i < 5, x[i - 1], float("-inf")) * -0.0 + x[i % 4])
    best, position = g.reduce_tuple("argmax", (), (5,), lambda k: (shifted[k], k))
    workload = g.workload(shifted, best, position, constants=[0])
    copy = through_json(workload)
    assert copy == workload
    results = evaluate(copy, [[1, 5, 5, 2]])
    np.testing.assert_array_equal(results[0], [1, 5, 5, 2, 1, np.nan])
    assert results[1:] == [5, 1]


def test_key_follows_structure_and_constants_but_not_the_name():
    def build(combine, **options):
        g = Graph()
        x = g.input((4,))
        return g.workload(g.compute((4,), lambda i: combine(x[i], 2.0)), **options).key

    added = partial(build, operator.add)
    assert added(name="a") == added(name="b")
    assert len({added(), added(constants=[0]), build(operator.mul)}) == 3


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda x, i: x[i, i], "takes 1 indices, not 2"),
        (lambda x, i: x[x[i]], "for a tensor's value, use lookup"),
        (lambda x, i: x[i] if i < 2 else 0.0, "use select"),
        (lambda x, i: x[i] // 2, "take an index and a positive whole number"),
        (lambda x, i: x, "index a tensor"),
    ],
)
def test_misuse_of_an_expression_is_explained(value, message):
    g = Graph()
    with pytest.raises(Error, match=message):
        g.compute((4,), partial(value, g.input((4,))))


@pytest.mark.parametrize("index", [lambda i: -1, lambda i: 4, lambda i: -1 - i, lambda i: i + 4, lambda i: i // 9 - 1])
def test_an_index_that_is_always_outside_is_refused(index):
    g = Graph()
    a = g.input((4,))
    with pytest.raises(Error, match="always outside"):
        g.compute((4,), lambda i: a[index(i)])
    with pytest.raises(Error, match="always outside"):
        last = a[-1]
        g.compute((4,), lambda i: a[i] + last)
