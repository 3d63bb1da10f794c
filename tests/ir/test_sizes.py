"""Arithmetic on sizes that vary, against plain numbers at every value in their ranges."""

import itertools
import json
import operator
import pickle
import random

import pytest

from rlsched.errors import Error
from rlsched.ir.expr import TRUE, as_expr, const
from rlsched.ir.rewrite import substitute
from rlsched.ir.sizes import Undecided, divided, least, most, value_at, varying, within
from rlsched.ir.stage import make_axes
from rlsched.ir.workload import Workload
from rlsched.workloads.specs import parse_spec

A, B = varying(0, 1, 6), varying(1, 2, 9)
POINTS = [{A.expr: a, B.expr: b} for a in range(1, 7) for b in range(2, 10)]


def random_formula(rng, depth=3):
    """A function of two sizes, which may be symbolic or plain."""
    if not depth or rng.random() < 0.2:
        number = rng.randint(1, 5)
        return rng.choice([lambda a, b: a, lambda a, b: b, lambda a, b: number])
    op, left = rng.choice(["add", "add", "sub", "mul", "mul", "floordiv", "mod"]), random_formula(rng, depth - 1)
    right = random_formula(rng, 0 if op in ("floordiv", "mod") else depth - 1)
    return lambda a, b: getattr(operator, op)(left(a, b), right(a, b))


def test_formulas_have_the_values_of_plain_arithmetic_and_lie_within_their_bounds():
    rng = random.Random(0)
    for formula in (random_formula(rng) for _ in range(400)):
        size = formula(A, B)
        for point in POINTS:
            assert least(size) <= value_at(size, point) == formula(*point.values()) <= most(size), size


def test_an_order_holds_in_the_whole_range_or_is_refused():
    rng, decided = random.Random(1), 0
    for a, b in ((random_formula(rng, 2)(A, B), random_formula(rng, 2)(A, B)) for _ in range(400)):
        try:
            is_less = a < b
        except Undecided:
            continue
        if a != 1 and b != 2:  # A size that can exceed 1 counts as more.
            decided += 1
            assert {value_at(a, point) < value_at(b, point) for point in POINTS} == {is_less}, (a, b)
    assert 100 < decided < 380


def test_symbols_cancel_and_nothing_takes_a_size_for_its_bound():
    assert (A * B * 4 // (B * 2), (A + 1) * B - A * B - B, A * B % A) == (A * 2, 0, 0)
    for use in (range, float, lambda size: 1 / size, lambda size: [0] * size):
        with pytest.raises(TypeError):
            use(A)


def test_an_index_is_divided_and_bounded_at_every_size():
    rng, proved = random.Random(2), 0
    i, j = make_axes([A, B + 1])
    for _ in range(150):
        index = i * rng.choice([1, B, B + 1, (B + 1) * 2]) + j * rng.choice([1, 1, -1, 2]) + rng.choice([0, 0, -1, B])
        size = rng.choice([B, B + 1, A * (B + 1), A * B + A + 1])
        (quotient, rest), inside = divided(index, size.expr), within([index], [size])
        proved += inside is TRUE
        for point in POINTS[::5]:
            for x, y in itertools.product(range(point[A.expr]), range(point[B.expr] + 1)):
                values = {var: const(n) for var, n in {**point, i: x, j: y}.items()}
                number, length = substitute(index, values).lo, value_at(size, point)
                assert (substitute(quotient, values).lo, substitute(rest, values).lo) == divmod(number, length)
                assert (substitute(inside, values) is TRUE) == (0 <= number < length)
    assert proved > 5 and divided(i * (B + 1) + j, as_expr(B + 1)) == (i, j)


@pytest.mark.parametrize(
    "spec",
    [
        "conv2d:n=1..4,h=5..40,w=3..33,ci=2,co=3,kernel=3,stride=2",
        "attention:b=2,seq=1..9,dim=4,keys=1..70",
        "layer_norm:m=1..9,n=5",
    ],
)
def test_a_range_needs_no_masks_is_stored_whole_and_is_the_fixed_workload_at_each_size(spec):
    workload = parse_spec(spec)
    assert workload.name == spec and all(load.mask is TRUE for stage in workload.stages for load in stage.loads)
    assert Workload.from_json(json.loads(json.dumps(workload.to_json()))) == workload
    assert pickle.loads(pickle.dumps(workload)).key == workload.key
    fixed = spec
    for symbol in workload.symbols:
        fixed = fixed.replace(f"{symbol.lo}..{symbol.hi}", str(symbol.hi - 1))
    assert workload.at({symbol: symbol.hi - 1 for symbol in workload.symbols}).key == parse_spec(fixed).key


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("linear:m=9..2,n=3,k=4", "not a range"),
        ("linear:m=0..2,n=3,k=4", "not a range"),
        ("linear:m=1...2,n=3,k=4", "not a range"),
        ("linear:m=2,n=1..3,k=4", "no constant"),
        ("conv1d:n=1,w=9,ci=1..4,co=2,kernel=3", "ci cannot vary"),
        ("conv1d:n=1,w=1..9,ci=4,co=2,kernel=3", "narrow its range"),
        ("matmul:m=1..99999999999,n=64,k=64", "past the limit"),
    ],
)
def test_a_range_that_cannot_be_is_refused(spec, message):
    with pytest.raises(Error, match=message):
        parse_spec(spec)
