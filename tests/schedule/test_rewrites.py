"""Other algorithms for the same result: Winograd's convolution, col2im, blocked attention, and a user's."""

import functools
import json
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rlsched
from rlsched import backends
from rlsched.errors import Error, ScheduleError
from rlsched.ir.expr import Call
from rlsched.lower import For, lower, map_statements, walk
from rlsched.measure.comparison import mismatch
from rlsched.schedule import Schedule, compute_at, fall_back, replay, rewrite, split
from rlsched.space import Extensions, Rewrite, Space, Topic
from rlsched.targets import resolve
from rlsched.workloads.specs import parse_spec
from rlsched.workloads.tracing import trace
from tests.backends.cpu.harness import HOST, check, random_inputs, run

CONVOLUTION = "conv2d:n=2,h=14,w=11,ci=16,co=24,kernel=3,padding=1"


def rewrites(space):
    return {own.key.partition(".")[2]: own for own in space.default.decisions if own.topic is Topic.REWRITE}


def with_rewrite(workload, value, target=HOST):
    space = Space(workload, target)
    (decision,) = rewrites(space).values()
    return space.complete({decision.key: value}).schedule


def traced(function, *inputs):
    return trace(function, inputs).workload


@pytest.mark.parametrize(
    ("spec", "tile"),
    [
        (CONVOLUTION + ",bias=1,activation=relu", 4),
        (CONVOLUTION + ",residual=1,channels_last=1", 2),
        ("conv2d:n=1,h=10,w=10,ci=26,co=28,kernel=3,groups=2", 4),
        ("conv2d:n=1,h=9,w=12,ci=13,co=17,kernel=5,padding=2", 2),
        ("conv1d:n=3,w=37,ci=12,co=20,kernel=3,padding=1", 4),
        ("conv3d:n=1,d=4,h=8,w=7,ci=12,co=12,kernel=3,padding=1", 4),
        ("conv2d:n=1..3,h=4..19,w=4..19,ci=12,co=16,kernel=3,padding=1", 4),
        ("conv2d:n=2,h=23,w=20,ci=12,co=16,kernel=3,stride=2,padding=1", 2),
        ("conv2d:n=1,h=4..24,w=16,ci=12,co=16,kernel=4,stride=2,padding=1,channels_last=1", 2),
        ("conv1d:n=2,w=81,ci=12,co=20,kernel=3,stride=2", 4),
        ("conv1d:n=1,w=64,ci=12,co=20,kernel=5,stride=2,padding=2", 4),
        ("conv_transpose2d:n=2,h=7,w=8,ci=12,co=13,kernel=4,stride=2,padding=1", 4),
        ("conv_transpose2d:n=1,h=6,w=5,ci=12,co=13,kernel=4,stride=2,channels_last=1", 2),
        ("conv_transpose2d:n=1,h=8,w=8,ci=12,co=13,kernel=3,padding=1", 4),
    ],
)
def test_winograd_agrees_with_the_direct_sum(spec, tile):
    schedule = with_rewrite(workload := parse_spec(spec), tile)
    assert replay(workload, json.loads(json.dumps(schedule.trace))) == schedule
    inputs = random_inputs(workload)
    (ours,), (direct,) = check(schedule, inputs=inputs, instrumented=True), run(schedule.fallback(), HOST, inputs)
    assert not np.array_equal(ours, direct), "ordinary inputs fell back"


@pytest.mark.parametrize(
    "spec",
    [
        "conv2d:n=1,h=14,w=14,ci=32,co=32,kernel=3,stride=3",
        "conv2d:n=1,h=14,w=14,ci=32,co=32,kernel=2,stride=2",
        "conv_transpose2d:n=1,h=7,w=7,ci=32,co=32,kernel=2,stride=2",
        "conv2d:n=1,h=14,w=14,ci=32,co=32,kernel=3,dilation=2",
        "conv2d:n=1,h=14,w=14,ci=32,co=32,kernel=1",
        "conv2d:n=1,h=14,w=14,ci=32,co=32,kernel=7",
        "conv2d:n=1,h=14,w=14,ci=32,co=32,kernel=3,dtype=bfloat16",
        "depthwise_conv2d:n=1,h=14,w=14,c=32,kernel=3",
        "matmul:m=32,n=32,k=32",
        "softmax:m=32,n=32",
    ],
)
def test_a_rewrite_is_not_offered_where_it_does_not_apply(spec):
    workload = parse_spec(spec)
    assert not rewrites(Space(workload, HOST))
    heaviest = max(workload.stages, key=lambda stage: stage.points).name
    for algorithm in (("winograd", 2), ("winograd", 4), ("col2im",), ("attention",)):
        with pytest.raises(ScheduleError, match="do not fit"):
            rewrite(Schedule.of(workload), heaviest, *algorithm)


def test_winograd_is_found_in_a_convolution_that_a_user_wrote():
    g = rlsched.Graph()
    x, w = g.input((16, 12, 13)), g.input((3, 20, 3, 16))
    out = g.reduce("sum", (13, 20, 12), (3, 16, 3), lambda b, f, a, s, c, r: w[r, f, s, c] * x[c, a + r - 1, s + b - 1])
    check(with_rewrite(g.workload(out, constants=(1,)), 4))


def test_outliers_and_infinities_spoil_only_the_outputs_whose_windows_have_them():
    schedule = with_rewrite(workload := parse_spec(CONVOLUTION), 4)
    kernel, (x, w) = rlsched.build(schedule, target="cpu"), map(torch.from_numpy, random_inputs(workload))

    def changed(tensor, index, value):
        return tensor.clone().index_put_(tuple(map(torch.tensor, index)), torch.tensor(value))

    images = [changed(x, (1, 3, 5, 6), value) for value in (300.0, 1e4, 1e9, 1e30, math.inf, -math.inf, math.nan)]
    patch = x.clone()
    patch[0, :, :5, :6] = -99999.0
    cases = [(image, w) for image in (*images, patch, x * 1e25, x * 1e-25, x * 0, x)]
    cases += [(x.relu(), changed(w, (2, 1, 1, 1), value)) for value in (1e3, 1e7)] + [(x, w)]
    scales = torch.tensor([1e4] + [1.0] * 15)[:, None, None]
    cases.append((images[1] * scales, w / scales))
    for image, weight in cases:
        exact = F.conv2d(image.double(), weight.double(), padding=1).float()
        assert not mismatch(kernel(image, weight).numpy(), exact.numpy())


@pytest.mark.parametrize(
    ("function", "shape", "tile"),
    [
        (functools.partial(F.conv2d, stride=2, padding=1), (16, 16, 3, 3), 2),
        (functools.partial(F.conv_transpose2d, stride=2, padding=1), (16, 16, 4, 4), 4),
        (functools.partial(F.conv_transpose2d, stride=2, padding=1), (16, 16, 3, 3), 1),
    ],
)
def test_outliers_stay_in_their_windows_at_a_stride_too(function, shape, tile):
    x, w = torch.randn(1, 16, 16, 16), torch.randn(shape)
    kernel = rlsched.build(with_rewrite(traced(function, x, w), tile), target="cpu")
    for value in (1.0, 100.0, 400.0, 1e9, math.inf, math.nan):
        x[0, 3, 5, 6] = value
        assert not mismatch(kernel(x, w).numpy(), function(x.double(), w.double()).float().numpy())


@pytest.mark.parametrize(
    "options",
    [
        "n=2,h=5,w=6,kernel=3,stride=2,padding=1,output_padding=1",
        "n=1,h=4,w=3,kernel=5,stride=3,padding=1,channels_last=1,dtype=bfloat16",
        "n=1..3,h=2..9,w=4,kernel=3,stride=2",
    ],
)
def test_col2im_multiplies_no_zero_and_agrees_with_the_direct_sum(options):
    schedule = with_rewrite(workload := parse_spec(f"conv_transpose2d:ci=16,co=10,{options}"), 1)
    x, w = workload.inputs
    assert schedule.nests["out0_columns" if "out0_columns" in schedule.nests else "t1_columns"].stage.points == (
        x.size * w.size // 16
    )
    check(schedule, instrumented=True)


def test_col2im_follows_groups_and_dilation():
    function = functools.partial(F.conv_transpose1d, stride=2, padding=2, groups=2, dilation=3)
    check(with_rewrite(traced(function, torch.randn(2, 8, 9), torch.randn(8, 3, 4)), 1), instrumented=True)


def test_a_kernel_whose_fallback_is_wrong_is_refused():
    def spoil_the_direct_sum(program):
        def without_loops(statement):
            return () if isinstance(statement, For) else (statement,)

        return program if program.has_failed.depth > 1 else program.mapped(lambda b: map_statements(b, without_loops))

    with pytest.raises(Error, match="wrong result"):
        rlsched.build(with_rewrite(parse_spec(CONVOLUTION), 2), target="cpu", passes=[(0, spoil_the_direct_sum)])


def test_a_rewrite_by_hand_falls_back_to_plain_loops_and_refuses_what_cannot_work():
    plain = Schedule.of(workload := parse_spec("conv2d:n=1,h=6,w=6,ci=3,co=2,kernel=3"))
    schedule, inputs = rewrite(plain, "out0", "winograd", 2), random_inputs(workload)
    inputs[0][0, 1, 2, 3] = np.inf
    check(schedule, inputs=inputs)
    for step, message in [
        (lambda: rewrite(plain, "out0", "winogard", 2), "winograd"),
        (lambda: rewrite(plain, "out0", "winograd"), "its tile"),
        (lambda: rewrite(plain, "out0", "winograd", 3), "do not fit"),
        (lambda: rewrite(plain, "out0", '{"reads": ["in7"]}'), "do not fit"),
        (lambda: fall_back(plain, []), "nothing can make"),
        (lambda: fall_back(schedule, schedule.trace), "by itself"),
    ]:
        with pytest.raises(ScheduleError, match=message):
            step()
    with pytest.raises(Error, match="only a CPU"):
        backends.build(schedule, resolve("cuda:sm_80"))


def test_a_tile_read_by_its_quotient_is_computed_once():
    g = rlsched.Graph()
    x = g.input((6,))
    half = g.compute((6,), lambda i: x[i] + 1.0)
    plain = Schedule.of(g.workload(g.compute((24,), lambda i: half[i // 4] * 2.0)))
    for rows, region in ((8, 2), (4, 1), (6, 3), (1, 1)):
        schedule = compute_at(split(plain, "out0", "i", (None, rows)), "t0", "out0", "i.0")
        assert schedule.nests["t0"].sizes == (region,)
        check(schedule, instrumented=True)


def written_out(q, k, v):
    hidden = torch.arange(k.shape[-2]) > torch.arange(q.shape[-2])[:, None]
    return (q @ k.mT / 3).masked_fill(hidden, -math.inf).softmax(-1) @ v


Q, K = torch.randn(2, 4, 29, 12), torch.randn(2, 4, 37, 12)
MASK = torch.rand(2, 1, 29, 37) > 0.3
MASK[0, 0, 3] = False
ATTENTIONS = {
    "plain": (F.scaled_dot_product_attention, Q, K, K + 1),
    "causal": (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), Q, K, K + 1),
    "more queries": (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), K, Q, Q + 1),
    "mask": (F.scaled_dot_product_attention, Q, K, K + 1, MASK),
    "grouped": (lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True, is_causal=True), Q, K[:, :2], K[:, 2:]),
    "bfloat16": (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), *(x.bfloat16() for x in (Q, K, K + 1))),
    "heads merged": (lambda *x: F.scaled_dot_product_attention(*x).transpose(1, 2).contiguous().tanh(), Q, K, K + 1),
    "written out": (written_out, Q, K, K + 1),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_blocked_attention_agrees_with_the_whole(name):
    function, *inputs = ATTENTIONS[name]
    space, draw = Space(workload := traced(function, *inputs), HOST), random.Random(name)
    arrays = random_inputs(workload)[:3] + [MASK.numpy()] * (len(inputs) > 3)
    key = rewrites(space)["queries"].key
    for choices in (space.default.choices, space.draw(draw.choice).choices | {key: 6}):
        candidate = space.complete(choices)
        assert candidate.schedule.rewritten.stages and not candidate.reason
        check(candidate.schedule, inputs=arrays, instrumented=True)


def test_keys_in_the_queries_tensor_are_packed_by_one_copy():
    workload = traced(
        lambda x: F.scaled_dot_product_attention(*x.transpose(1, 2).chunk(3, 1)), torch.randn(2, 40, 6, 16)
    )
    schedule = Space(workload, HOST).default.schedule
    assert [bool(nest.packing) for nest in schedule.roots()] == [True, False]
    check(schedule, instrumented=True)


def test_attention_whose_weights_are_also_returned_is_left_whole():
    def both(q, k):
        return (weights := (q @ k.mT).softmax(-1)) @ k, weights

    assert not rewrites(Space(traced(both, Q, K), HOST))


def test_long_attention_takes_memory_by_its_length():
    def scratch(length):
        space = Space(parse_spec(f"attention:b=2,seq={length},dim=64,causal=1"), HOST)
        assert 0 not in rewrites(space)["queries"].options
        return backends.build(space.default.schedule, HOST).scratch[0]

    short, long = scratch(4096), scratch(16384)
    assert long <= 4.1 * short and long < HOST.threads * (8 << 20) + 2 * 16384 * 64 * 4


@pytest.mark.parametrize("isa", ["avx2", "avx512"])  # The wider vectors run along the queries, across the diagonal.
def test_causal_attention_stops_every_loop_over_the_keys_at_the_diagonal(isa):
    target = resolve(f"cpu:{isa}")

    def static_lengths(causal):
        schedule = with_rewrite(parse_spec(f"attention:b=1,seq=1024,dim=8,causal={causal}"), 24, target)
        (*_, kernel) = lower(schedule, target).kernels
        return [own.extent.hi for own in walk(kernel) if isinstance(own, For) and not own.extent.vars]

    assert max(static_lengths(0)) >= 64 and max(static_lengths(1)) <= 43  # the blocks of queries


def test_a_nan_in_a_hidden_key_or_value_does_not_spread():
    space, draw = Space(workload := parse_spec("attention:b=2,seq=70,dim=3,causal=1"), HOST), random.Random(0)
    key, clean = rewrites(space)["queries"].key, random_inputs(workload)
    spoiled = [x.copy() for x in clean]
    spoiled[1][..., 41, 1] = spoiled[2][..., 41, 1] = math.nan
    candidates = (space.complete(space.draw(draw.choice).choices | {key: 24}) for _ in range(6))
    for schedule in (with_rewrite(workload, 24), *(own.schedule for own in candidates if not own.reason)):
        (expected,), (actual,) = check(schedule, inputs=clean), run(schedule, HOST, spoiled)
        np.testing.assert_array_equal(actual[..., :41, :], expected[..., :41, :])
        assert np.isnan(actual[..., 41:, :]).all()


def pull_out_the_scale(stage, draft):
    match stage.values[0]:
        case Call(op="mul", args=(term, scale)) if stage.reducer and scale.vars.isdisjoint(stage.reduce_axes):
            return draft.reduce("sum", stage.axes, stage.reduce_axes, term) * scale
    return None


def scaled_sums():
    g = rlsched.Graph()
    x, scale = g.input((9, 40)), g.input((9,))
    return g.workload(g.reduce("sum", (9,), (40,), lambda i, k: x[i, k] * scale[i]))


def test_a_users_rewrite_is_a_decision_and_its_kernel_loads_without_it(tmp_path):
    space = Space(workload := scaled_sums(), HOST, Extensions(rules=(Rewrite(pull_out_the_scale),)))
    assert rewrites(space)["pull_out_the_scale"].options == (0, 1)
    assert not space.complete({"out0.pull_out_the_scale": 0}).schedule.rewritten.stages
    assert space.default.schedule.rewritten.stages == {"out0_0"}
    rlsched.build(space.default.schedule, target="cpu").save(tmp_path / "kernel.json")
    x, scale = random_inputs(workload)
    np.testing.assert_allclose(rlsched.load(tmp_path / "kernel.json")(x, scale), x.sum(1) * scale, atol=1e-4)


def test_a_users_rewrite_is_checked_against_the_original():
    def forgets_the_scale(stage, draft):
        return draft.reduce("sum", stage.axes, stage.reduce_axes, stage.values[0].args[0])

    with pytest.raises(Error, match="wrong result"):
        rlsched.build(rewrite(Schedule.of(scaled_sums()), "out0", forgets_the_scale), target="cpu")
    with pytest.raises(Error, match="in the stage's axes"):
        rewrite(Schedule.of(scaled_sums()), "out0", lambda stage, _: stage.values[0])


def test_a_users_rule_sees_the_workloads_own_stages():
    seen = []
    space = Space(parse_spec(CONVOLUTION), HOST, Extensions(rules=(lambda s, stage, _: seen.append(stage) or s,)))
    assert not rewrites(space) and set(seen) == {"t0", "out0"}
