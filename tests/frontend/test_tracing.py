"""Traced functions, evaluated by the reference, against PyTorch in float64."""

import copy
import json
import math
import queue
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rlsched.errors import Error
from rlsched.frontend.structure import pack
from rlsched.ir.expr import Call
from rlsched.ir.reference import evaluate
from rlsched.ir.rewrite import nodes
from rlsched.ir.workload import Workload
from rlsched.workloads.tracing import trace

INF, NAN = math.inf, math.nan


def tensors(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def check(fn, inputs):
    traced = trace(fn, inputs)
    assert Workload.from_json(traced.workload.to_json()) == traced.workload
    actual = evaluate(traced.workload, [x.detach().numpy() for x in (*inputs, *traced.bound)])
    wide = copy.deepcopy(fn).double() if isinstance(fn, nn.Module) else fn
    with torch.no_grad():
        narrow, expected = fn(*inputs), wide(*[x.double() if x.is_floating_point() else x for x in inputs])
    narrow, expected = ([y] if isinstance(y, torch.Tensor) else y for y in (narrow, expected))
    assert [(b.shape, f"torch.{b.dtype}") for b in traced.workload.outputs] == [(y.shape, str(y.dtype)) for y in narrow]
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted.numpy(), rtol=1e-6, atol=1e-8)
    return traced.workload


def is_affine(stage):
    return not any(isinstance(node, Call) and node.op in ("floordiv", "mod") for node in nodes(stage.values))


def residual_in_place(x):
    y = x * 2
    y += x
    y.relu_().masked_fill_(x > 1, 7)
    return y.view(-1).mul_(3)


def assign_to_slices(x):
    y = x.new_zeros(4, 12)
    y[:, 1:11:2] = x
    y[-1] = 7
    y[1:3, :5] += x[0]
    y[0][2:4].mul_(y[1, 3])
    y[y < -0.5] = 3
    y[x[:, 0] > 1] = -2
    return y


def write_through_views(x):
    y = x + 1
    row, flat = y[1], y.view(-1)
    y.T[0] = 0
    y.diagonal().mul_(3)
    y.T.reshape(-1).zero_()  # This one is a copy.
    torch.einsum("ij->ji", y)[2] += row[:4].clone()
    y.chunk(2, 1)[1].sigmoid_()
    return y, row, flat


M, CUBE, IMAGE = (4, 5), (2, 3, 4), (2, 4, 7, 6)

# A function, then the shapes of its inputs.
CASES = {
    "matmul": (torch.matmul, M, (5, 3)),
    "matmul_broadcast": (torch.matmul, (2, 1, 4, 5), (3, 5, 2)),
    "matmul_vectors": (lambda a, v: (a @ v, v @ a.mT, v @ v, torch.outer(v, v), a[0].mv(v)), (2, 4, 5), (5,)),
    "matmul_of_size_one": (torch.mm, (3, 1), (1, 1)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=3), (3,), M, (5, 3)),
    "linear": (lambda x, w, b: F.linear(x, w, b).relu(), CUBE, (5, 4), (5,)),
    "einsum_chain": (lambda a, b, c: torch.einsum("ij,jk,kl->li", a, b, c), M, (5, 3), (3, 2)),
    "einsum_ellipsis": (lambda a, b: torch.einsum("...ij,...kj", a, b), (2, 1, 3, 4), (5, 2, 4)),
    "einsum_alone": (lambda a: [torch.einsum(e, a) for e in ("ii", "ii->i", "ji", "ij->j", "...j->j")], (4, 4)),
    "tensordot": (lambda a, b: torch.tensordot(a, b, 2), CUBE, (3, 4, 5)),
    "attention": (F.scaled_dot_product_attention, (2, 3, 4), (2, 5, 4), (2, 5, 6)),
    "attention_causal": (lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True), CUBE, (2, 5, 4)),
    "attention_masked": (
        lambda q, m: [F.scaled_dot_product_attention(q, q, q, mask, scale=0.3) for mask in (m, m > 0, m > 9)],
        CUBE,
        (3, 3),
    ),
    "attention_shared_heads": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True),
        (1, 4, 3, 2),
        (1, 2, 5, 2),
    ),
    "conv_same": (lambda x, w: F.conv2d(x, w, padding="same", dilation=(1, 2)), IMAGE, (3, 4, 3, 2)),
    "conv_unbatched": (lambda x, w, b: (F.conv1d(x, w, b), F.conv_transpose1d(x, w, b)), M, (4, 4, 2), (4,)),
    "adaptive_pools": (
        lambda x: (
            *[F.adaptive_avg_pool2d(x, size) for size in (1, (3, 4), (7, 2), (9, None))],
            *F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
            F.adaptive_max_pool1d(x[0], 3),
        ),
        IMAGE,
    ),
    "upsample": (lambda x: F.interpolate(x, scale_factor=(2, 3)) + 1, IMAGE),
    "upsample_exact": (lambda x: F.interpolate(x, scale_factor=(2, 3), mode="nearest-exact"), IMAGE),
    "diagonals": (lambda x: (x.diag(1), x[0].vdot(x[1])), M),
    "softmax": (lambda x: (x.softmax(1), x.log_softmax(-1), x.logsumexp((0, 2)), F.softmin(x, 0)), CUBE),
    "layer_norm": (lambda x, g: (F.layer_norm(x, (3, 4), g, g, 0.1), F.layer_norm(x, (4,))), CUBE, (3, 4)),
    "rms_norm": (lambda x, g: F.rms_norm(x, (4,), g, 1e-3), CUBE, (4,)),
    "group_norm": (lambda x, g: (F.group_norm(x, 2, g, g), F.instance_norm(x, weight=g)), IMAGE, (4,)),
    "batch_norm": (lambda x, m, g: F.batch_norm(x, m, g * g, g, m), IMAGE, (4,), (4,)),
    "sums": (lambda x: (x.sum(), x.sum((0, -1), True), x.mean(1), x.mean(), x.prod(2), (x > 0).sum(1)), CUBE),
    "extremes": (lambda x: (x.max(), *x.max(1), *x.min(-1, True), x.amin((0, 1)), x.argmax(), x.argmin(0)), CUBE),
    "variance": (lambda x: (x.var(), x.var(1, False), x.std((0, 2), keepdim=True), *torch.var_mean(x, -1)), CUBE),
    "norms": (lambda x: (*[x.norm(p, 1) for p in (0, 1, 2, 3, INF, -INF)], x.norm(), F.normalize(x)), CUBE),
    "truth": (lambda x: ((x > 1).any(1), (x > -1).all(-1), x.all()), CUBE),
    "arithmetic": (lambda a, b: (a - b, 2 - a, a / b, 3 / a, a / 8, torch.add(a, b, alpha=2), 2**a), (4, 1), (5,)),
    "ternary": (lambda a, b: (a.addcmul(a, b, value=2), a.addcdiv(a, b), a.lerp(b, 0.3), a.lerp(b, a)), M, M),
    "comparisons": (lambda a, b: (a < b, a >= 0, (a > b) & ~(a <= 1) | (a == b), (a != b) ^ (b > 0)), M, (5,)),
    "where": (lambda a, b: (torch.where(a > b, a, b), torch.where(a > 0, 1, 0), a.masked_fill(b > 0, -INF)), M, (5,)),
    "promotion": (lambda a: ((a > 0) * 2, (a > 0) * a, (a > 0) + (a < 1), (a * 3).int() / 2, -a.long() + 1), M),
    "gates": (lambda x, w: (F.glu(x), F.prelu(x, w)), CUBE, (3,)),
    "factories": (
        lambda x: (
            x + torch.arange(5) * torch.ones_like(x) + torch.eye(4, 5) + torch.full((4, 1), 2) + x.new_zeros(5),
            x * torch.arange(1, 3.5, 0.5) * torch.tensor(2.0) + torch.tensor([1.0, 2, 3, 4, 5]),
        ),
        M,
    ),
    "triangles": (lambda x: (x.tril(), x.triu(1), x.diagonal(1), x.diagonal(-1, 2, 0)), CUBE),
    "views": (lambda x: (x, x, x.permute(2, 0, 1), x[1, :, None, 1::2], x[..., -1].T, x[:1].expand(3, 2, 3, 4)), CUBE),
    "reshapes": (lambda x: (x.mT.reshape(4, 6) + 1, x.flatten(1).sum(1), x.view(3, 8).t().contiguous()), CUBE),
    "scalar": (lambda x: (x.sum(0), x.unsqueeze(0), x.softmax(0), x.exp()), ()),
    "pieces": (lambda x: (*x.chunk(2, -1), *x.split([1, 2], 1), *x.unbind(), x.narrow(2, 1, 2).squeeze()), CUBE),
    "repeats": (lambda x: (x.repeat(2, 1, 2), x.repeat_interleave(2, 1), x.flip(0, 1), x.unfold(1, 2, 2)), M),
    "roll": (lambda x: (x.roll((1, -2), (0, 1)), x.roll(7)), M),
    "pads": (
        lambda x: [F.pad(x, (1, 2, 2, 0), mode) for mode in ("constant", "reflect", "replicate", "circular")],
        CUBE,
    ),
    "pads_of_views": (lambda x: (F.pad(x[:, 1:3], (2, 2)), F.pad(x.view(2, 10), (1, -3, 1, 0), value=5)), M),
    "joins": (lambda a, b: (torch.cat([a, b[:, 1:3], a > 0], 1), torch.stack([a, b, a], -1)), M, M),
    "in_place": (residual_in_place, M),
    "assignments": (assign_to_slices, M),
    "aliases": (write_through_views, M),
    "shuffles": (lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[:, :, 1:], 3), F.channel_shuffle(x, 2)), IMAGE),
    "columns": (lambda x: (F.unfold(x, (3, 2), (1, 2), 1, 2), F.unfold(x[0], 2)), IMAGE),
    "batch_statistics": (lambda x, g: F.batch_norm(x, None, None, g, g, training=True), IMAGE, (4,)),
    "more_sums": (
        lambda x: (x.log().nansum(1), x.relu().count_nonzero(0), x.trace(), *x.aminmax(dim=1), F.mse_loss(x, x * x)),
        M,
    ),
    "steps": (lambda x: (x * torch.linspace(-1, 1, 5), x.round(decimals=1), (x * 50).round(decimals=-1)), M),
    "idle_dropout": (lambda x: F.dropout(x, 0.5, training=False) + F.dropout(x, 0.0), M),
}


@pytest.mark.parametrize("name", CASES)
def test_function_matches_pytorch(name):
    fn, *shapes = CASES[name]
    check(fn, tensors(*shapes))


UNARY = [
    *(torch.exp, torch.log, torch.tanh, torch.erf, torch.sqrt, torch.rsqrt, torch.sin, torch.cos, torch.tan),
    *(torch.sinh, torch.cosh, torch.exp2, torch.expm1, torch.log2, torch.log10, torch.log1p, torch.reciprocal),
    *(torch.neg, torch.abs, torch.sign, torch.square, torch.floor, torch.ceil, torch.trunc, torch.round),
    *(torch.isnan, torch.isinf, torch.isfinite, torch.logical_not, torch.sigmoid),
    *(F.relu, F.relu6, F.silu, F.gelu, F.elu, F.selu, F.celu, F.mish, F.softplus, F.softsign, F.logsigmoid),
    *(F.leaky_relu, F.hardtanh, F.hardsigmoid, F.hardswish, F.hardshrink, F.softshrink, F.tanhshrink),
    *(torch.asin, torch.acos, torch.atan, torch.asinh, torch.acosh, torch.atanh, torch.logit, torch.frac),
    *(torch.isposinf, torch.isneginf, torch.sgn, torch.signbit, torch.erfc, torch.sinc, torch.deg2rad, torch.rad2deg),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.threshold(x, 0.5, 9),
    lambda x: F.softplus(x, 2, 4),
    lambda x: [x**power for power in (0, 1, 3, 4, -1, -2, 1.5)],
    lambda x: (x.clamp(-1, 2), x.clamp(min=0), x.clamp(max=0), x.maximum(x.flip(0)), x.nan_to_num(1, 2, 3)),
]


@pytest.mark.parametrize("fn", UNARY, ids=lambda fn: fn.__name__)
def test_elementwise_function_matches_pytorch_on_special_values(fn):
    check(fn, [torch.tensor([NAN, INF, -INF, 0, 0.009, -0.002, 0.5, 1.5, 2.5, -0.5, -1, -2.75, 7, 30, -30])])


BINARY = [
    *(torch.atan2, torch.copysign, torch.hypot, torch.logaddexp, torch.xlogy, torch.fmax, torch.fmin),
    *(torch.floor_divide, torch.remainder, torch.fmod),
    lambda a, b: [torch.div(a, b, rounding_mode=mode) for mode in ("floor", "trunc", None)],
]


@pytest.mark.parametrize("fn", BINARY, ids=lambda fn: fn.__name__)
def test_binary_function_matches_pytorch_on_special_values(fn):
    values = torch.tensor([NAN, INF, -INF, 0, -0.0, 0.1, 1, -1, -2.75, 7, 30])
    check(fn, [values[:, None], values])


def test_whole_numbers_divide_as_in_pytorch():
    check(lambda n: (n // 3, n % -4, n.fmod(3), n.div(-2, rounding_mode="trunc"), n.int() % 2), [torch.arange(-9, 9)])


def test_reductions_treat_nan_and_infinity_as_pytorch_does():
    x = torch.tensor([[1, NAN, 3, NAN], [-INF] * 4, [2, INF, INF, 0], [-INF, 1, 1, 0]])
    check(lambda x: (*x.max(1), *x.min(1), x.softmax(1), x.log_softmax(1), x.logsumexp(1), x.sum(1), x.var(1)), [x])
    check(lambda x: (F.max_pool1d(x, 2, 1, 1), F.conv_transpose1d(x[:, None], x[None, None, 3, 1:], stride=2)), [x])


@pytest.mark.parametrize("seed", range(60))
def test_random_convolution_matches_pytorch(seed):
    rng = random.Random(seed)
    rank, groups = rng.choice([1, 1, 2, 2, 3]), rng.choice([1, 2, 3])

    def draw(*choices):
        return [rng.choice(choices) for _ in range(rank)]

    options = {"stride": draw(1, 2, 2, 3), "padding": draw(0, 1, 2), "dilation": draw(1, 1, 1, 2), "groups": groups}
    depth, width, kernel = rng.randint(1, 2), rng.randint(1, 2), draw(1, 2, 3, 4)
    if seed % 3:
        options["output_padding"] = [rng.randrange(step) for step in options["stride"]]
        operator, weight = getattr(F, f"conv_transpose{rank}d"), (depth * groups, width, *kernel)
    else:
        operator, weight = getattr(F, f"conv{rank}d"), (width * groups, depth, *kernel)
    inputs = tensors((2, depth * groups, *draw(7, 8)), weight, (width * groups,))
    check(lambda x, w, b: operator(x, w, b, **options), inputs)


@pytest.mark.parametrize("seed", range(40))
def test_random_pooling_matches_pytorch(seed):
    rng = random.Random(seed)
    rank, size = rng.randint(1, 3), rng.randint(1, 4)
    window = {"kernel_size": size, "stride": rng.choice([None, 1, 2, 3]), "padding": rng.randint(0, size // 2)}
    window["ceil_mode"], gap = seed % 4 > 0, rng.randint(1, 2)

    def pools(x):
        averages = [getattr(F, f"avg_pool{rank}d")(x, **window, count_include_pad=flag) for flag in (False, True)]
        return *averages, getattr(F, f"max_pool{rank}d")(x, **window, dilation=gap)

    check(pools, tensors((1, 2, *[rng.randint(7, 10) for _ in range(rank)])))


@pytest.mark.parametrize("seed", range(40))
def test_random_chain_of_views_matches_pytorch(seed):
    def chain(x):
        rng = random.Random(seed)
        for _ in range(5):
            x = x.permute(rng.sample(range(x.dim()), x.dim()))[:: rng.choice([1, 1, 2])]
            x = x.reshape(rng.choice([n for n in (1, 2, 3, 4, 6) if x.numel() % n == 0]), -1)
            x = rng.choice([x, x + 1, x.softmax(-1), x[:, None], F.pad(x, (1, 1))])
        return x

    check(chain, tensors((4, 6, 3)))


def small_network():
    layers = [nn.Conv2d(4, 6, 3, padding=1, groups=2), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), nn.Linear(54, 3))


def test_modules_match_pytorch():
    torch.manual_seed(0)
    network = small_network()
    network(*tensors(IMAGE))  # moves the running statistics
    check(network.eval(), tensors(IMAGE))
    check(nn.GRUCell(5, 3), tensors(M))
    check(nn.LSTMCell(5, 3), tensors(M))
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, activation="gelu").eval()
    assert all(is_affine(stage) for stage in check(layer, tensors((2, 5, 8))).stages if stage.reducer)


def test_linear_on_a_batch_is_one_product_and_its_elementwise_followers():
    product, bias, relu = trace(CASES["linear"][0], tensors(CUBE, (5, 4), (5,))).workload.stages
    assert str(Workload((), (product, bias, relu), ())).splitlines() == [
        "t0[i:2, j:3, l:5] = sum(in0[i, j, k] * in1[l, k] for k in range(4))",
        "t1[i:2, j:3, l:5] = t0[i, j, l] + in2[l]",
        "out0[i:2, j:3, l:5] = max(t1[i, j, l], 0.0)",
    ]


@pytest.mark.parametrize(
    ("fn", "shapes", "stages"),
    [
        (lambda x, w: (x.reshape(6, 4) @ w).view(2, 3, 5), [CUBE, M], 1),
        (lambda x, w: x.transpose(0, 1).reshape(3, 8) @ w, [CUBE, (8, 5)], 1),
        (lambda a, b: (a[:, 1:].T @ b).T, [M, M], 1),
        (lambda x: x.sum(1, keepdim=True), [CUBE], 1),
        (lambda x, w: F.conv2d(x, w, padding=1, groups=4), [IMAGE, (4, 1, 3, 3)], 2),
        (lambda x, w: F.conv2d(x, w, groups=2).relu(), [IMAGE, (6, 2, 3, 3)], 2),
        (lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1).relu(), [IMAGE, (4, 3, 4, 4)], 3),
    ],
)
def test_views_add_no_stage_and_sums_stay_affine(fn, shapes, stages):
    workload = check(fn, tensors(*shapes))
    assert len(workload.stages) == stages
    assert all(is_affine(stage) for stage in workload.stages if stage.reducer)


def test_transposed_convolution_multiplies_no_inserted_zeros():
    traced = trace(lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1), tensors((1, 5, 8, 8), (5, 3, 4, 4)))
    assert [stage.points for stage in traced.workload.stages if stage.reducer] == [8 * 8 * 5 * 3 * 4 * 4]


def test_captured_tensors_are_the_last_inputs_and_constant():
    layer, (x, y, scale) = nn.Linear(5, 3), tensors(M, (3,), (3,))
    traced = trace(lambda x, y: layer(x) * scale + y + layer.bias.data, (x, y), constants=[1])
    assert list(map(id, traced.bound)) == [id(layer.weight), id(layer.bias), id(scale)]
    assert [buffer.shape for buffer in traced.workload.inputs] == [M, (3,), (3, 5), (3,), (3,)]
    assert traced.workload.constants == (1, 2, 3, 4)


def test_result_structure_survives_json():
    traced = trace(lambda x: {"a": (x + 1, [x + 2, None]), 3: x + 3}, [torch.zeros(())])
    outputs = [float(y) for y in evaluate(traced.workload, [10])]
    assert traced.pack(outputs) == {"a": (11, [12, None]), 3: 13}
    assert pack(json.loads(json.dumps(traced.structure)), outputs) == traced.pack(outputs)
    with pytest.raises(Error, match="does not describe a result of 1 outputs"):
        traced.pack(outputs[:1])


def test_only_the_shapes_and_dtypes_of_the_examples_matter():
    def key(x):
        return trace(lambda x: (x.t() @ x).to(x.device).relu(), x).workload.key

    with torch.inference_mode():
        frozen = torch.ones(M)
        expected = key(frozen)
    others = [torch.ones(5, 4).t(), torch.ones(1).expand(M), nn.Parameter(torch.ones(M)), torch.ones(M, device="meta")]
    assert [key(x) for x in (frozen, *others)] == [expected] * 5


def test_masks_and_integers_can_be_inputs():
    (x,) = tensors(M)
    check(lambda x, mask, n: x.where(mask, n) + n * 2, [x, x > 0, torch.arange(5, dtype=torch.int32)])


@pytest.mark.slow
def test_a_long_chain_traces_up_to_the_stage_limit():
    def chain(length):
        def fn(x):
            for _ in range(length):
                x = x.t().sin()
            return x

        return trace(fn, tensors((4, 6)))

    assert len(chain(2048).workload.stages) == 2048
    for length in (2049, 10**9):
        with pytest.raises(Error, match="past the limit of 2048"):
            chain(length)


def test_huge_tensors_are_refused_before_anything_is_allocated():
    row = torch.ones(1).expand(1 << 20)
    with pytest.raises(Error, match="4096 GiB, past the limit of 16 GiB"):
        trace(torch.outer, [row, row])
    with pytest.raises(Error, match="operations are past the limit"):
        trace(torch.matmul, [torch.ones(1).expand(1 << 15, 1 << 15)] * 2)


def write_to_overlapping_rows(x):
    y = (x + 1).expand(2, 4, 5)
    y[0] = 0
    return y


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x.sort().values, "operator sort is not supported; leave it outside"),
        (lambda x: x[x > 0], "in index: indexing by a mask gives a size that depends on the data"),
        (lambda x: x + torch.rand(5), "operator rand is not supported"),
        (lambda x: x.view(torch.int32), r"operator view \(aten.view.dtype\) is not supported"),
        (lambda x: x.div(2, rounding_mode="up"), "no rounding_mode 'up'"),
        (lambda x: x.long() ** 5, "power of whole numbers is not supported"),
        (lambda x: x.long() & 1, "bool tensors only"),
        (lambda x: x if x.sum() > 0 else -x, "depend on the data; use torch.where"),
        (lambda x: x * x.max().item(), "depend on the data"),
        (lambda x: x.numpy(), r"values in Python \(numpy\)"),
        (lambda x: x.add_(1), "changes example input 0 in place; use the out-of-place form"),
        (lambda x: x[0].neg_(), "changes example input 0 in place"),
        (lambda x: x.flatten()[:2].zero_(), "changes example input 0 in place"),
        (lambda x: torch.exp(x, out=x), "changes example input 0 in place"),
        (write_to_overlapping_rows, "writes through a view from expand"),
        (lambda x: (x * 2).unfold(0, 2, 3).mul_(2), "writes through a view from expand, unfold"),
        (lambda x: torch.from_numpy(np.zeros(5, np.float32)).copy_(x[0]), "captured tensor in place"),
        (nn.Dropout(), r"dropout is in training mode.*\.eval\(\)"),
        (nn.BatchNorm1d(5), r"batch_norm is in training mode.*\.eval\(\)"),
        (lambda x: F.batch_norm(x, x[0] * 1, x[1] * 1, training=True), "batch_norm is in training mode"),
        (lambda x: x.double(), "float64, which kernels do not take"),
        (nn.Linear(5, 2).double(), r"parameter, buffer or captured tensor is float64.*\.float\(\)"),
        (lambda x: x[:0], "is empty"),
        (lambda x: x @ x, r"in matmul: cannot multiply the shapes \(4, 5\) and \(4, 5\)"),
        (lambda x: x + x.T, r"in add: the shapes \(4, 5\) and \(5, 4\) do not broadcast"),
        (lambda x: x.reshape(3, -1), r"reshape fails in PyTorch.*invalid for input of size 20"),
        (lambda x: x.sum(2), "has no dimension 2"),
        (lambda x: torch.cat([x, x.T]), "cannot join the shapes"),
        (nn.Linear(3, 2), r"does not fit a weight of \(2, 3\)"),
        (nn.Conv1d(3, 2, 1), r"does not fit a weight of \(2, 3, 1\)"),
        (nn.Conv1d(4, 2, 6), "larger than the padded input"),
        (nn.LayerNorm(4), "cannot normalize"),
        (lambda x: x.reshape(*[1] * 12, 20), "rank 13 is past the limit"),
        (lambda x, y: x + y, r"fails on inputs of shape \(4, 5\): TypeError"),
        (lambda x: x.shape[0], "returns int; return tensors"),
        (lambda x: None, "returns no tensor"),
    ],
)
def test_what_cannot_be_traced_is_refused_and_changes_nothing(fn, message):
    (x,) = tensors(M)
    with pytest.raises(Error, match=message):
        trace(fn, [x])
    assert torch.equal(x, *tensors(M))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.exp, [torch.ones(2).to(torch.float8_e5m2)]), r"example input 0 is float8_e5m2.*\.float\(\)"),
        ((torch.exp, [torch.ones(2, dtype=torch.uint16)]), "example input 0 is uint16"),
        ((torch.exp, [torch.ones(2, 0)]), r"shape \(2, 0\) and is empty"),
        ((torch.exp, [torch.eye(2).to_sparse()]), "give a dense tensor"),
        ((torch.add, [torch.ones(2), 1.5]), "example input 1 is float, not a tensor"),
        ((torch.exp, {"x": torch.ones(2)}), "give a tuple of tensors"),
        ((torch.exp, [torch.ones(2)], [1]), "must be positions of example inputs"),
        (("exp", [torch.ones(2)]), "give a function"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(Error, match=message):
        trace(*arguments)


def test_a_tensor_kept_from_a_trace_says_that_it_has_no_data():
    hidden = queue.SimpleQueue()
    trace(lambda x: hidden.put(x + 1) or x, tensors(M))
    kept = hidden.get()
    with pytest.raises(Error, match="has no data"):
        kept * 2
    with pytest.raises(Error, match="earlier trace"):
        trace(lambda x: x + kept, tensors(M))
