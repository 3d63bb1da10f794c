"""`tune` in narrow types. Against float64, a kernel may have twice the error of PyTorch's own result."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rlsched
from rlsched.frontend.conversions import copy_to_numpy, viewed_by_torch
from rlsched.ir.reference import evaluate
from rlsched.measure.check import Bench, answers_for, inputs_and_answers
from rlsched.measure.comparison import mismatch, rough_mismatch
from rlsched.space import Space
from rlsched.workloads.specs import parse_spec
from rlsched.workloads.tracing import trace
from tests.backends.cpu.harness import HOST, check
from tests.backends.cuda import emulator


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def rms_norm(x, w):
    wide = x if x.dtype == torch.float64 else x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


X, IMAGE = normal(9, 70), normal(1, 5, 9, 11)
BUILT = {
    "layer": (lambda x, w, b: F.gelu(F.linear(x, w, b)), X, normal(21, 70), normal(21)),
    "long sum": (lambda x, w: x @ w, normal(3, 5000) + 1, normal(5000, 19) + 1),
    "convolution": (lambda x, w: F.max_pool2d(F.conv2d(x, w, padding=1).relu(), 2), IMAGE, normal(7, 5, 3, 3)),
    "attention": (lambda q, k: F.scaled_dot_product_attention(q, k, k), normal(1, 2, 9, 16), normal(1, 2, 33, 16)),
    "norm": (rms_norm, X, normal(70)),
}
TRACED = {
    "softmax": (lambda x: x.softmax(-1) + x.log_softmax(0), X),
    "layer norm": (lambda x, w: F.layer_norm(x, [70], w, w), X, normal(70)),
    "reductions": (lambda x: x.var(0) + x.amax(0) + x.mean(0) + x.cumsum(0)[-1] + x.norm(dim=0), X),
    "moves": (lambda x: torch.cat([F.pad(x, (1, 2), value=0.3), x.flip(0)], 1).tril(), X),
    "masks": (lambda x: torch.where(x > 0.5, x * x, 0.1).masked_fill(x < -1, -3.3), X),
    "pooling": (lambda x: F.interpolate(F.avg_pool2d(x, 2), scale_factor=2.0, mode="bilinear"), IMAGE),
}


def assert_right(ours, fn, inputs):
    theirs, exact = fn(*inputs), fn(*[x.double() for x in inputs])
    assert ours.dtype == theirs.dtype and (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", [*BUILT, *TRACED])
def test_floats_are_right(name, dtype):
    fn, *inputs = (BUILT | TRACED)[name]
    inputs = [x.to(dtype) for x in inputs]
    if name in BUILT:
        ours = rlsched.tune(fn, inputs, constants=range(1, len(inputs)), trials=0)(*inputs)
    else:
        ours = viewed_by_torch(evaluate(trace(fn, inputs).workload, list(map(copy_to_numpy, inputs)), True)[0])
    assert_right(ours, fn, inputs)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_integers_are_exact_and_wrap_around(dtype):
    def fn(a, b):
        wrapped = a * 3 + b[:9]
        return a.int() @ b.int().T, wrapped // 2, wrapped > 100, (-a).abs(), a.sum(1), a.amin(0), a.argmax(1), a @ b.T

    limits = torch.iinfo(dtype)
    a, b = ((normal(n, 131) * 150).clamp(limits.min, limits.max).to(dtype) for n in (9, 21))
    assert all(map(torch.equal, rlsched.tune(fn, (a, b), trials=0)(a, b), fn(a, b)))


def test_comparisons_and_casts_see_what_pytorch_stores():
    def fn(x, y):
        return x == 0.1, (x + y) > 1, y.float() * 1.001 - (y.float() * 1.001).bfloat16().float()

    x, y = torch.tensor([0.1, 1.0]).bfloat16(), torch.tensor([3.0, 0.001]).bfloat16()
    equal, greater, lost = rlsched.tune(fn, (x, y), trials=0)(x, y)
    assert equal.tolist() == [True, False] and greater.tolist() == [True, False] and lost[0] > 0.002


def test_a_narrow_cache_is_written_in_place():
    def step(cache, row, at):
        return cache.index_copy_(0, at, row * 2) @ row.T

    inputs = torch.zeros(64, 70).bfloat16(), X[:1].bfloat16(), torch.tensor([5])
    rlsched.tune(step, inputs, trials=0)(*inputs)
    assert torch.equal(inputs[0][5], inputs[1][0] * 2) and inputs[0].count_nonzero() == 70


def test_a_kernel_is_saved_pickled_and_called_with_numpy(tmp_path):
    layer, x = torch.nn.Linear(70, 24).bfloat16().requires_grad_(False), X.bfloat16()
    (kernel := rlsched.tune(layer, (x,), trials=2)).save(tmp_path / "kernel.json")
    for twin in (rlsched.load(tmp_path / "kernel.json"), pickle.loads(pickle.dumps(kernel))):
        assert torch.equal(twin(x), kernel(x)) and torch.equal(viewed_by_torch(twin(copy_to_numpy(x))), kernel(x))
    assert "const uint16_t *in0" in kernel.export(tmp_path)[0].read_text()


def test_autocast_is_traced():
    layer = torch.nn.Linear(70, 24).requires_grad_(False)
    with torch.autocast("cpu"):
        kernel, expected = rlsched.tune(layer, (X,), trials=0), layer(X)
    torch.testing.assert_close(kernel(X), expected)
    assert sum(kernel._artifact.folded) < 0.7 * layer.weight.nbytes


FORMS = ["", ",dynamic=1", ",bits=4,group=32", ",bits=4,group=32,dynamic=1", ",group=16,dtype=bfloat16"]


@pytest.mark.parametrize("form", FORMS)
def test_a_quantised_layer_is_its_dequantised_product_and_stays_narrow(form):
    workload = parse_spec(f"quantized_linear:m=5,n=64,k=96{form}")
    kernel, random = rlsched.tune(workload, target="cpu", trials=0), np.random.default_rng(0)
    x, numbers, scale, *zero = inputs = [
        (random.integers(-8, 8, b.shape) if b.dtype == "int8" else random.standard_normal(b.shape)).astype(b.dtype)
        for b in workload.inputs
    ]
    weight = (numbers.reshape(64, scale.shape[1], -1) - (zero[0] if zero else 0)) * scale.astype(float)
    step = abs(x).max(1, keepdims=True) / np.float32(127)
    given = np.round(x * (1 / step)) * step if "dynamic" in form else x
    assert not mismatch(kernel(*inputs), given.astype(float) @ weight.reshape(64, 96).T)
    own = numbers.nbytes // (2 if "bits=4" in form else 1) + sum(part.nbytes for part in inputs[2:])
    assert sum(kernel._artifact.folded) <= 1.1 * own
    emulator.check(Space(workload, emulator.SM_90).default.schedule, inputs)


def test_a_weight_that_outgrows_four_bits_raises():
    numbers, scale = torch.randint(-8, 8, (16, 2, 32), dtype=torch.int8), normal(16, 2, 1)
    kernel = rlsched.tune(lambda x: x @ (numbers * scale).flatten(1).T, (x := normal(3, 64),), trials=0)
    assert "uint4" in str(kernel.schedule)
    numbers[3, 1, 7] = 8
    with pytest.raises(rlsched.Error, match="packed in four bits"):
        kernel(x)


def test_the_check_is_as_tight_as_the_roundings_allow():
    """One term too few is seen, also where the workload rounds inside."""
    for spec in ("matmul:m=8,n=16,k=512,dtype=bfloat16", "mlp:m=8,n=512,k=64,dtype=bfloat16"):
        inputs, answers = inputs_and_answers(workload := parse_spec(spec))
        bench, short = Bench(workload, inputs, answers, np), [x.copy() for x in inputs]
        short[0][:, -1] = 0
        for given, is_right in ((inputs, True), (short, False)):
            bench._outputs[0][...] = evaluate(workload, given, rounded=True)[0].view(np.uint16)
            assert (bench.why_wrong() is None) == is_right
        assert (answers_for(workload, inputs)[0].slack > 0) == spec.startswith("mlp")
        check(Space(workload, HOST).default.schedule, HOST, inputs)


def test_a_rough_comparison_still_sees_a_wrong_result():
    x = X.numpy()
    assert not rough_mismatch(x * 1.01, x, 0.03)
    assert all(rough_mismatch(wrong, x, 0.03) for wrong in (x * 1.1, x[::-1], np.where(x > 2, np.nan, x)))
