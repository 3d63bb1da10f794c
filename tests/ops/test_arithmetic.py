"""Every elementwise rule, compiled for the CPU and for the CUDA emulator, against PyTorch on awkward values."""

import functools
import itertools
import math
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rlsched
from rlsched import backends
from rlsched.errors import Error
from rlsched.frontend import aten
from rlsched.ir.reference import evaluate
from rlsched.ops import elementwise
from rlsched.schedule import Schedule, inline
from rlsched.space import Space
from rlsched.workloads.tracing import trace
from tests.backends.cpu.harness import HOST, run
from tests.backends.cuda.emulator import SM_90, emulate
from tests.graph.common import compiled

INF, LOWEST = math.inf, torch.finfo(torch.float32).min
_SIZES = [0, 1e-45, 1e-38, 1e-20, 1e-7, 0.009, 0.1, 0.3, 0.5, 0.7, 0.9999999, 1, 1.0000001, 1.5, 2, 2.5, 3, 6, 7, 20.5]
_SIZES += [88.5, 89, 104, 1e4, 2**23 + 1, 2**24 + 2, 2**31, 3e9, 1e20, -LOWEST, INF]
_WHOLE = [0, 1, 2, 3, 7, 10, 46341, 2**24 + 1, 2**31 - 1]
AWKWARD = {
    "float32": [math.nan, *(sign * float(size) for size in _SIZES for sign in (1, -1))],
    "int32": [-(2**31), *_WHOLE, *(-n for n in _WHOLE)],
    "int64": [-(2**63), *(sign * n for n in [*_WHOLE, 2**31, 2**53 + 1, 2**62 + 3, 2**63 - 1] for sign in (1, -1))],
    "bool": [False, True],
}
ROWS = 4096 + 515
WHOLE_DIVISIONS = ("div floor", "div trunc", "floor_divide", "remainder", "fmod")
# Whether the product is rounded before the sum shows where the terms cancel or overflow.
FUSED = ("add alpha", "sub alpha", "addcmul", "lerp")

# A rule's name, then any variant. Each takes three tensors.
OTHERS = {
    "add alpha": lambda a, b, c: torch.add(a, b, alpha=2),
    "sub alpha": lambda a, b, c: torch.sub(a, b, alpha=2),
    "div floor": lambda a, b, c: torch.div(a, b, rounding_mode="floor"),
    "div trunc": lambda a, b, c: torch.div(a, b, rounding_mode="trunc"),
    "clamp": torch.clamp,
    "clamp numbers": lambda a, b, c: a.clamp(-2, 7),
    "where": lambda a, b, c: torch.where(c > 0, a, b),
    "masked_fill": lambda a, b, c: a.masked_fill(b > 0, -3),
    "nan_to_num": lambda a, b, c: a.nan_to_num(),
    "threshold": lambda a, b, c: F.threshold(a, 0.5, -2.5),
    "hardtanh numbers": lambda a, b, c: F.hardtanh(a, -1.5, 2.5),
    "gelu tanh": lambda a, b, c: F.gelu(a, approximate="tanh"),
    "logit eps": lambda a, b, c: a.logit(0.01),
    "softplus beta": lambda a, b, c: F.softplus(a, 2, 4),
    "round tenths": lambda a, b, c: a.round(decimals=1),
    "round tens": lambda a, b, c: a.round(decimals=-1),
    "bitwise_not": lambda a, b, c: ~a,
    "addcmul": torch.addcmul,
    "addcdiv": torch.addcdiv,
    "lerp": torch.lerp,
    **{f"pow {n}": lambda a, b, c, n=n: a**n for n in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.5, 2.0)},
    **{f"to {dtype}": lambda a, b, c, dtype=dtype: a.to(getattr(torch, dtype)) for dtype in AWKWARD},
    "floor_divide of a number": lambda a, b, c: 7 // b,
    "remainder of a number": lambda a, b, c: -7 % b,
    "pow of a number": lambda a, b, c: 2.0**a,
    **{
        f"{name} by {n}": lambda a, b, c, name=name, n=n: getattr(torch, name)(a, n)
        for name in ("div", "floor_divide", "remainder", "fmod", "lt")
        for n in (2, -1, -7, 0.1)
    },
    **{f"{op} by rank 0": lambda a, b, c, op=op: getattr(torch, op)(a, b[-1].long()) for op in ("add", "lt")},
}


def function(name):
    if name in OTHERS:
        return OTHERS[name]
    count = 1 if name in (*elementwise.FORMULAS, *elementwise.FLOAT_FORMULAS, *elementwise.ROUNDINGS) else 2
    return lambda *operands: getattr(torch.ops.aten, name)(*operands[:count])


def is_for_floats(name):
    return name.split()[0] in {*elementwise.FLOAT_FORMULAS, *elementwise.FLOAT_PAIRS} - {"signbit", "isinf"}


def operands(dtypes):
    """Every pair of awkward values, and then seeded ones of every size."""
    random, columns = np.random.default_rng(0), []
    pairs = list(itertools.product(AWKWARD[dtypes[0]], AWKWARD[dtypes[1]]))
    for n, dtype in enumerate([*dtypes, dtypes[1]]):
        drawn = random.standard_normal(ROWS) * 10 ** random.uniform(-2, {"int64": 18}.get(dtype, 8), ROWS)
        column = np.where(random.random(ROWS) < 0.5, drawn, random.integers(-50, 50, ROWS) / 10)
        column = column > 0 if dtype == "bool" else column.astype(dtype)
        column[: len(pairs)] = [pair[n] for pair in pairs] if n < 2 else random.choice(AWKWARD[dtype], len(pairs))
        columns.append(torch.from_numpy(column))
    return columns


def in_pytorch(name, a, b, c):
    """(result, where it is defined). A division of integers raises on 0, and may crash for the lowest one by -1."""
    is_defined = torch.ones(ROWS, dtype=torch.bool)
    if name in WHOLE_DIVISIONS and not torch.result_type(a, b).is_floating_point:
        is_defined = (b != 0) & ((b != -1) | (a != a.min()))
    elif name.endswith("of a number") and not b.is_floating_point():
        is_defined = b != 0
    elif name.startswith("to int") and a.is_floating_point():
        is_defined = a.abs() < 2.0 ** (int(name[-2:]) - 1)  # Beyond that, PyTorch's result depends on the device.
    elif name == "fmod by -1" and not a.is_floating_point():
        is_defined = a != a.min()
    elif name in FUSED and torch.result_type(a, b).is_floating_point:
        is_defined = (a.double().abs() < 1e15) & (b.double().abs() < 1e15) & (c.double().abs() < 1e15)
    # Strided operands take PyTorch's scalar loops. Its vector ones give NaN for a remainder whose quotient overflows.
    strided = [torch.stack([x.where(is_defined, torch.ones_like(x))] * 2, 1)[:, 0] for x in (a, b, c)]
    return function(name)(*strided).numpy(), is_defined.numpy()


def is_right(name, ours, theirs, first):
    """Divisions are exact, down to the sign of zero."""
    same = (ours == theirs) & (np.signbit(ours) == np.signbit(theirs)) | (np.isnan(ours) & np.isnan(theirs))
    if theirs.dtype.kind != "f" or name.startswith(("div", *WHOLE_DIVISIONS)):
        return same
    # GELU's 1 + erf cancels for a negative input, so each side is good to a rounding of 1, and not of the result.
    share = 1e-6 if name in FUSED else 2.0**-24 * (name == "gelu")
    slack = share * np.abs(first.astype(float)) if share else 0
    with np.errstate(all="ignore"):
        return same | np.isclose(ours, theirs, rtol=2e-5, atol=np.nan_to_num(slack) + 1e-37)


def on_cpu(workload, arrays):
    return run(Space(workload, HOST).complete({}).schedule, HOST, arrays)


def on_cuda(workload, arrays):
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    return emulate(backends.build(Space(workload, SM_90).complete({}).schedule, SM_90), workload, arrays)[0]


@pytest.mark.parametrize(
    ("execute", "dtypes"),
    [
        *itertools.product([on_cpu, on_cuda], ["float32 float32", "int32 int32", "int64 int64"]),
        *itertools.product([on_cpu], ["int64 int32", "int64 float32", "bool bool", "int32 bool"]),
        (evaluate, "int64 int64"),
    ],
)
def test_every_elementwise_rule_matches_pytorch(execute, dtypes):
    inputs, expected, failures = operands(dtypes.split()), {}, []
    names = {**aten.ELEMENTWISE, **OTHERS}
    if dtypes != "float32 float32":  # Other dtypes are converted first, so one function of floats stands for all.
        names = [name for name in names if name == "exp" or not is_for_floats(name)]
    for name in names:
        try:
            answer = in_pytorch(name, *inputs)
        except (RuntimeError, TypeError):
            assert dtypes != "float32 float32" or name.startswith("bitwise"), f"{name} was not tried"
            continue
        if answer[0].dtype.kind == "i" and (name == "pow" or name.startswith("bitwise")):
            with pytest.raises(Error, match=f"^in {name}: "):
                trace(function(name), inputs)
        elif execute is not evaluate or answer[0].dtype.kind == "i":
            expected[name] = answer
    workload = trace(lambda *operands: [function(name)(*operands) for name in expected], inputs).workload
    arrays = [x.numpy() for x in inputs]
    for (name, (theirs, is_defined)), ours in zip(expected.items(), execute(workload, arrays), strict=False):
        if ours.dtype != theirs.dtype:
            failures.append(f"{name} gives {ours.dtype} for {theirs.dtype}")
        for at in np.flatnonzero(is_defined & ~is_right(name, ours, theirs, arrays[0]))[:3]:
            failures.append(f"{name} of {[x[at].item() for x in arrays]} gives {ours[at]} for {theirs[at]}")
    assert not failures, "\n".join(failures)


def test_a_remainder_is_exact_at_every_size_of_quotient():
    """Sorted by the quotient, so that whole vectors take the quick path and others the slow one."""
    random = np.random.default_rng(0)
    b = np.float32(random.standard_normal(20000) * 10 ** random.uniform(-20, 10, 20000))
    a = np.float32(b * np.round(2 ** np.linspace(0, 60, b.size)))
    (ours,) = on_cpu(trace(torch.fmod, [torch.empty(b.size)] * 2).workload, [a, b])
    np.testing.assert_array_equal(ours, np.fmod(a, b))


@pytest.mark.parametrize("name", WHOLE_DIVISIONS)
def test_dividing_an_integer_by_zero_raises(name):
    a, b = torch.tensor([2**53 + 1, -7]), torch.tensor([2, 3])
    kernel = rlsched.tune(lambda a, b: function(name)(a, b, None), (a, b), trials=0)
    with pytest.raises(Error, match="divided by zero"):
        kernel(a, torch.tensor([2, 0]))
    assert torch.equal(kernel(a, b), function(name)(a, b, None))
    with pytest.raises(Error, match="divided by zero"):
        trace(lambda a: function(name)(a, 0, None), [a])


@torch.no_grad()
def test_a_whole_model_raises_on_a_zero_divisor_too():
    fast, n = compiled(lambda a, b: a % b), torch.tensor([7, 2])
    assert [fast(n, n - 3).tolist() for _ in range(2)] == [[3, 0]] * 2
    with pytest.raises(Error, match="divided by zero"):
        fast(n, n - 2)


def test_integers_are_exact_outside_elementwise_rules():
    def fn(n):
        padded, steps = F.pad(n, (1, 1), value=2**53 + 1), torch.arange(-(2**60) - 1, 2**60, 2**59)
        return F.max_pool2d(n, 2, 1, 1), padded, steps, n.sum(-1), n.prod(-1), n @ n.mT, *n.min(-1), n.int().sum()

    n = torch.tensor([[[-(2**63), -(2**53) - 1, -(2**40)], [2**63 - 1, 2**63 - 2, 3]]])
    for execute in (on_cpu, on_cuda):
        for ours, theirs in zip(execute(trace(fn, [n]).workload, [n.numpy()]), fn(n), strict=True):
            np.testing.assert_array_equal(ours, theirs.numpy(), strict=True)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_and_cropping_match_pytorch_or_are_refused(mode):
    x = torch.arange(1.0, 13).reshape(1, 1, 4, 3)
    for before, after in itertools.product(range(-4, 5), repeat=2):
        pad = functools.partial(F.pad, pad=(before, after, 1, -1), mode=mode)
        try:
            theirs = pad(x)
        except RuntimeError:
            theirs = None
        # Where circular padding is wider than what cropping leaves, PyTorch may read uninitialised memory.
        wraps_twice = mode == "circular" and max(before, after, 1) > 3 + min(before, after, 0)
        if theirs is None or not theirs.numel() or wraps_twice:
            with pytest.raises(Error):
                trace(pad, [x])
        else:
            np.testing.assert_array_equal(evaluate(trace(pad, [x]).workload, [x.numpy()])[0], theirs)


def by_hand(scores):
    weights = (scores + -scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


@pytest.mark.parametrize(
    "normalize",
    [
        lambda s: s.softmax(-1),
        lambda s: s.log_softmax(-1),
        lambda s: s.logsumexp(-1),
        lambda s: F.softmin(s, -1),
        by_hand,
    ],
)
def test_a_scaled_row_that_is_all_masked_is_uniform(normalize):
    def fn(x, mask):
        return normalize((x + mask) * 0.3)

    x, mask = torch.randn(4, 40, generator=torch.Generator().manual_seed(0)), torch.zeros(4, 40)
    mask[0], mask[1], mask[2, 20:] = LOWEST, -1e12, LOWEST
    workload = trace(fn, [x, mask]).workload
    # With the product inlined, the maximum and the exponent each compute it.
    inlined = Schedule.of(workload)
    for stage in workload.stages[:-1]:
        inlined = inlined if stage.reducer else inline(inlined, stage.name)
    arrays = [x.numpy(), mask.numpy()]
    for ours in (run(inlined, HOST, arrays), on_cpu(workload, arrays)):
        np.testing.assert_allclose(ours[0], fn(x, mask), rtol=1e-5)
    # The emulator fuses nothing, and NVRTC fuses no product into this form.
    source = backends.build(Space(workload, SM_90).complete({}).schedule, SM_90).source
    assert source.count("expf(") == source.count("expf(__fsub_rn(") > 0
