"""Each intrinsic through its own description on any host, as machine code for its own CPU, and natively if it can."""

import dataclasses
import json

import numpy as np
import pytest

import rlsched
from rlsched import backends
from rlsched.backends.cpu import self_test
from rlsched.backends.cpu.llvm import compile_module
from rlsched.ir.reference import evaluate
from rlsched.lower import lower
from rlsched.schedule import Schedule, compute_at, reorder, replay, split, tensorize, unroll, vectorize
from rlsched.space import Space
from rlsched.space.free import offers
from rlsched.targets import INTRINSICS, Intrinsic, resolve
from rlsched.workloads.specs import parse_spec
from tests.backends.cpu.harness import HOST, ISAS, check, run

SHIPPED = list(INTRINSICS.values())
each_intrinsic = pytest.mark.parametrize("intrinsic", SHIPPED, ids=lambda own: own.name)
needs_avx2 = pytest.mark.skipif("avx2" not in ISAS, reason="needs AVX2")
PLAIN = resolve(f"cpu:{ISAS[-1]}" if ISAS[-1] == "sse" else "cpu")


def having(intrinsic):
    """A CPU with the intrinsic, which may not be this one."""
    target = resolve(f"cpu:{intrinsic.isa}")
    features = ",".join(f"+{own}" for own in intrinsic.features)
    cpu = {"avx2": "x86-64-v3", "avx512": "x86-64-v4", "neon": "generic"}[intrinsic.isa]
    return dataclasses.replace(target, llvm_cpu=cpu, llvm_features=features, runnable=False)


def suited_to(intrinsic):
    a, b = (own.dtype for own in intrinsic.operands)
    if "uint4" in (a, b) or (a, b) == ("int8", "uint8"):
        return parse_spec("quantized_linear:m=19,n=45,k=128,bits=4,group=32,dynamic=1")
    g = rlsched.Graph()
    x, w = (g.input((size, 150), own.replace("int16", "int8")) for size, own in ((37, a), (45, b)))
    return g.workload(g.reduce("sum", (37, 45), (150,), lambda i, j, k: x[i, k] * w[j, k]), constants=[1])


def by_the_rules(intrinsic, monkeypatch, workload=None):
    monkeypatch.setattr("rlsched.space.rules.cpu_instructions.works", lambda own, _: own is intrinsic)
    space, random = Space(workload or suited_to(intrinsic), having(intrinsic)), np.random.default_rng(0)

    def pick(options):
        return intrinsic.name if intrinsic.name in options else options[random.integers(len(options))]

    candidates = [space.default, *(space.draw(pick) for _ in range(6))]
    assert not any(own.reason for own in candidates) and intrinsic.name in str(space.default.schedule)
    return [own.schedule for own in candidates if intrinsic.name in str(own.schedule)]


@each_intrinsic
def test_its_description_gives_exact_sums_with_tails(intrinsic):
    inputs = self_test.exact_inputs(schedule := self_test.example(intrinsic))
    assert intrinsic.name not in str(lower(schedule, PLAIN)) or intrinsic.runs_on(PLAIN)
    (actual,) = run(schedule, PLAIN, inputs, instrumented=True)
    np.testing.assert_array_equal(actual, evaluate(schedule.workload, inputs)[0])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * bool(n % 3)) for n, name in enumerate(INTRINSICS)]
)
def test_the_rules_schedules_are_right_anywhere_and_compile_to_the_instruction(name, monkeypatch):
    schedules = by_the_rules(intrinsic := INTRINSICS[name], monkeypatch)[:2]
    drawn = schedules[-1]
    check(replay(drawn.workload, json.loads(json.dumps(drawn.trace))), HOST, instrumented=True)
    source = backends.build(schedules[0], having(intrinsic)).source
    assert intrinsic.name.split(".")[1] in compile_module(source, having(intrinsic), assembly=True).decode()


@each_intrinsic
def test_it_passes_its_self_test_where_the_host_has_it(intrinsic):
    target = HOST if intrinsic.isa == HOST.isa else resolve(f"cpu:{intrinsic.isa}")
    if not (target.runnable and intrinsic.runs_on(target)):
        pytest.skip(f"needs {intrinsic.isa} with {intrinsic.features}")
    assert self_test.works(dataclasses.replace(intrinsic, is_proven=False), target)


@needs_avx2
@pytest.mark.parametrize("old, new", [("add <8 x i32>", "sub <8 x i32>"), ("x86.avx2.pmadd.wd", "aarch64.nothing")])
def test_one_that_is_wrong_or_cannot_be_built_is_not_offered(old, new, monkeypatch):
    right = INTRINSICS["avx2.vpmaddwd"]
    wrong = dataclasses.replace(right, name="wrong", llvm=right.llvm.replace(old, new), is_proven=False, cycles=0.1)
    monkeypatch.setitem(INTRINSICS, "wrong", wrong)
    decisions = Space(parse_spec("matmul:m=8,n=16,k=8,dtype=int8"), resolve("cpu:avx2")).default.decisions
    (options,) = [own.options for own in decisions if own.key.endswith(".instruction")]
    assert right.name in options and "wrong" not in options


def tile(dtype="int8", depth=2, width=8):
    schedule = Schedule.of(parse_spec(f"matmul:m=5,n=19,k=13,dtype={dtype}"))
    schedule = split(split(schedule, "out0", "j", (None, width)), "out0", "k", (None, depth))
    schedule = reorder(schedule, "out0", ["j.0", "k.0", "k.1", "j.1"])
    return vectorize(unroll(schedule, "out0", "k.1"), "out0", "j.1")


@pytest.mark.parametrize(
    "schedule, name, reason",
    [
        (tile("float32"), "avx2.vpmaddwd", "not a sum of products in int32"),
        (tile(depth=4), "avx2.vpmaddwd", "split it by 2"),
        (tile(width=4), "avx2.vpmaddwd", "split it by a multiple of 8"),
        (tile(depth=4), "avx2.vpdpbusd", "int8 and int8, which do not fit uint8 and int8"),
        (tile(), "amx.tdpbssd", "must end in an unrolled loop and a vector loop"),
        (tile(), "avx2.vpmaddw", "did you mean 'avx2.vpmaddwd'"),
    ],
)
def test_a_tile_that_does_not_match_is_refused(schedule, name, reason):
    with pytest.raises(rlsched.ScheduleError, match=reason):
        tensorize(schedule, "out0", name)


def test_a_later_primitive_that_breaks_the_match_is_rejected():
    schedule = reorder(tensorize(tile(), "out0", "avx2.vpmaddwd"), "out0", ["k.1", "k.0"])
    assert "cannot tensorize" in Space(schedule.workload, HOST).finish(schedule).reason
    with pytest.raises(rlsched.ScheduleError):
        lower(schedule, HOST)


def test_it_is_a_move_in_free_mode():
    steps = [offer.step for offer in offers(tile(), resolve("cpu:avx2")) if offer.step[0] == "tensorize"]
    assert ("tensorize", "out0", "avx2.vpmaddwd") in steps
    check(replay(tile().workload, [*tile().trace, steps[0]]))


def test_a_description_must_be_a_sum_of_products():
    with pytest.raises(rlsched.Error, match="one sum of a \\* b"):
        Intrinsic("rows", parse_spec("row_sum:m=8,n=4"), "", "avx2")


def test_a_tile_that_starts_before_its_stage_is_computed():
    g = rlsched.Graph()
    a, b = g.input((8, 6), "int8"), g.input((6, 14), "int8")
    product = g.reduce("sum", (8, 14), (6,), lambda i, j, k: a[i, k] * b[k, j])
    workload = g.workload(g.compute((8, 14), lambda i, j: product[i, j - 1] + product[i, j + 1]))
    schedule = split(
        split(compute_at(Schedule.of(workload), "t0", "out0", "i"), "t0", "j", (None, 16)), "t0", "k", (3, 2)
    )
    schedule = vectorize(unroll(reorder(schedule, "t0", ["j.0", "k.0", "k.1", "j.1"]), "t0", "k.1"), "t0", "j.1")
    check(tensorize(schedule, "t0", "avx2.vpmaddwd"))


@pytest.mark.parametrize("sizes", ["k=2048,bits=4,group=32", "k=4096,group=2048"])
def test_many_groups_or_long_ones_have_a_schedule(sizes):
    check(Space(parse_spec(f"quantized_linear:m=2,n=16,dynamic=1,{sizes}"), HOST).default.schedule)
