"""What needs a real GPU. `make gpu-check` runs these."""

import copy
import ctypes
import dataclasses
import gc
import random
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rlsched
from rlsched import backends, targets
from rlsched.backends import cuda
from rlsched.backends.cuda.nvrtc import compile_source
from rlsched.envs.state import State
from rlsched.graph.backend import backend
from rlsched.ir.dtypes import rounded
from rlsched.ir.expr import cast
from rlsched.measure.check import inputs_and_answers
from rlsched.measure.comparison import mismatch
from rlsched.measure.session import Session
from rlsched.space import Space
from rlsched.workloads.specs import parse_spec
from tests.backends.cuda.fuzz import random_candidate
from tests.backends.cuda.schedules import LARGE_TILE, guided, tensor_core_cases

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not targets.device_count(), reason="no CUDA device")]

SPECS = [
    "matmul:m=127,n=131,k=67",
    "matmul:m=256,n=384,k=520",
    "linear:m=33,n=200,k=96,bias=1,activation=gelu",
    "batch_matmul:b=3,m=40,n=52,k=36,transposed=1",
    "row_sum:m=37,n=1009",
    "softmax:b=3,m=17,n=260",
    "layer_norm:m=19,n=772",
    "norm:m=301,n=500",
    "conv2d:n=2,h=13,w=11,ci=6,co=20,kernel=3,padding=1,bias=1,activation=relu",
    "conv2d:n=1,h=14,w=14,ci=64,co=32,kernel=3,padding=1",
    "transpose:b=2,m=100,n=132",
    "attention:b=2,seq=36,dim=20",
    "layer_norm:m=19,n=776,dtype=bfloat16",
    "linear:m=200,n=264,k=328,bias=1,activation=gelu,dtype=bfloat16",
    "matmul:m=136,n=192,k=256,dtype=float16",
    "matmul:m=67,n=131,k=299,dtype=int8",
    "linear:m=130,n=96,k=200,dtype=tfloat32",
    "conv2d:n=2,h=14,w=14,ci=40,co=48,kernel=3,padding=1,dtype=bfloat16",
    "quantized_linear:m=24,n=136,k=256,bits=4,group=32,dtype=bfloat16",
    "quantized_linear:m=24,n=136,k=256,bits=4,group=32,dynamic=1,dtype=bfloat16",
    "attention:b=3,seq=200,dim=40,causal=1,dtype=bfloat16",
    "conv_transpose2d:n=2,h=9,w=7,ci=32,co=24,kernel=3,stride=2,padding=1,dtype=float16",
]


def random_candidates(workload, count):
    """Every other one keeps to tensor cores, where there are any."""
    space, draw = Space(workload, targets.resolve("cuda")), random.Random(0)
    return [space.default, *(random_candidate(space, draw, n % 2 == 0) for n in range(count - 1))]


def close(actual, expected, tolerance=1e-4):
    return float((actual - expected).abs().max()) <= tolerance * float(expected.abs().max())


@pytest.mark.parametrize("spec", SPECS)
def test_random_schedules_are_right_and_timed(spec):
    workload = parse_spec(spec)
    session = Session(workload, targets.resolve("cuda"), None)
    records = session.measure([(c.schedule, c.choices) for c in random_candidates(workload, 16)])
    assert [record.failure for record in records if record.failure] == []
    assert all(1e-7 < record.latency < 1 for record in records)


def test_kernels_stay_inside_their_buffers():
    """In this process and with no memory pool, so that compute-sanitizer sees each buffer's true end."""
    import cupy

    target = targets.resolve("cuda")
    with cupy.cuda.using_allocator(None):
        for workload in map(parse_spec, SPECS):
            (inputs, (answer,)), (output,) = inputs_and_answers(workload), workload.outputs
            schedules = [candidate.schedule for candidate in random_candidates(workload, 3)]
            for artifact in Session(workload, target, None).builder.build(schedules, target):
                arrays = [cupy.asarray(np.frombuffer(x.tobytes(), "uint8")) for x in inputs]
                arrays.append(cupy.empty(output.nbytes, "uint8"))
                executable, addresses = backends.load(artifact, target), [array.data.ptr for array in arrays]
                executable.setup(addresses)
                executable.run(addresses)
                result = arrays[-1].get().view(output.dtype).reshape(output.shape)
                assert mismatch(result, answer.values, slack=answer.slack) is None


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "tfloat32", "int8"])
def test_every_way_of_feeding_tensor_cores_is_exact_on_small_integers(dtype):
    target, generator = targets.resolve("cuda"), torch.Generator("cuda").manual_seed(0)
    for spec, choices in tensor_core_cases(dtype, target):
        kernel = rlsched.build(guided(spec, target, **choices), target=target)
        shapes = [(buffer.shape, getattr(torch, buffer.dtype)) for buffer in kernel.schedule.workload.inputs]
        a, b = (torch.randint(-1, 2, shape, generator=generator, device="cuda").to(kind) for shape, kind in shapes)
        expected = a.double() @ (b.mT if "transposed" in spec else b).double()
        assert torch.equal(kernel(a, b).double(), expected), (spec, choices)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "tfloat32"])
def test_the_hardwares_conversions_round_as_the_reference_does(dtype):
    g = rlsched.Graph()
    x = g.input((1 << 16,))
    kernel = rlsched.tune(g.workload(g.compute(x.shape, lambda i: cast(cast(x[i], dtype), "float32"))), trials=0)
    bits = np.random.default_rng(0).integers(1 << 32, size=x.shape, dtype="uint32")
    bits[::2] &= 0xFFFFF000  # Many of these are ties.
    bits[:4] = 0x7FFFFFFF, 0x7F800001, 0x7F7FFFFF, 0xFF800000
    values = bits.view("float32")
    with np.errstate(invalid="ignore"):
        expected = rounded(values, dtype).astype("float32")
    np.testing.assert_array_equal(kernel(torch.from_numpy(values).cuda()).cpu().numpy(), expected)


@torch.no_grad()
def test_torch_tensors_views_constants_and_streams(tmp_path):
    def fn(x, w, b):
        return F.relu(F.linear(x, w * 2, b))

    x, w, b = (torch.randn(shape, device="cuda") for shape in [(64, 96), (80, 96), (80,)])
    kernel = rlsched.tune(fn, (x, w, b), trials=4, constants=(1, 2))
    assert kernel.report["target"] == "cuda:0"
    assert close(kernel(x, w, b), fn(x, w, b))
    unaligned = torch.randn(64 * 96 + 1, device="cuda")[1:].view(64, 96)
    for view in (unaligned, torch.randn(96, 64, device="cuda").T, x[:1].expand(64, 96)):
        assert close(kernel(view, w, b), fn(view, w, b))
    w.mul_(-1)
    assert close(kernel(x, w, b), fn(x, w, b))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # On any other stream, the kernel would read `late` before it is written.
        late = x + 1
        assert close(kernel(late, w, b), fn(late, w, b))
    with pytest.raises(rlsched.Error, match="is on cpu"):
        kernel(x.cpu(), w, b)
    kernel.save(tmp_path / "k.json")
    assert close(rlsched.load(tmp_path / "k.json")(x, w, b), fn(x, w, b))


@torch.no_grad()
def test_a_captured_graph_has_its_own_scratch_sees_new_weights_and_outlives_its_kernels():
    def fn(x, w):
        return torch.linalg.vector_norm(x * w.sum(0))

    x, w = torch.randn(1024, 1024, device="cuda"), torch.randn(8, 1024, device="cuda")
    kernels = [rlsched.tune(fn, (x, w), trials=0, constants=(1,)) for _ in range(2)]
    assert kernels[0].schedule.folded() and len(kernels[0].schedule.roots()) > 2
    kernels[0](x, w)  # The other's first call is captured.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [kernel(x, w) for kernel in kernels]
    assert close(kernels[1](x, w), fn(x, w))
    del kernels
    gc.collect()
    x.mul_(3)
    w.add_(1)
    graph.replay()
    assert all(close(y, fn(x, w)) for y in results)


def test_shared_memory_above_48_kib():
    kernel = rlsched.build(guided("matmul:m=130,n=132,k=70", **LARGE_TILE), target="cuda")
    a, b = torch.randn(130, 70, device="cuda"), torch.randn(70, 132, device="cuda")
    assert "extern __shared__" in kernel.source
    assert close(kernel(a, b), a.double() @ b.double())


def test_special_values_are_those_of_pytorch():
    x = torch.zeros(4, 333, device="cuda")
    x[0, 1:], x[1], x[2, 5], x[3, -1] = -torch.inf, -torch.inf, torch.inf, torch.nan

    def fn(x):
        return x.softmax(-1), x.amax(-1), x.argmax(-1), x.relu()

    torch.testing.assert_close(rlsched.tune(fn, (x,), trials=0)(x), fn(x), equal_nan=True)


def test_a_fully_masked_row_and_large_integers_are_those_of_pytorch():
    x, mask = torch.randn(4, 96, device="cuda"), torch.zeros(4, 96, device="cuda")
    mask[1] = torch.finfo(torch.float32).min
    n = torch.tensor([2**53 + 1, -(2**62) - 5, 7], device="cuda")

    def fn(x, mask, n):
        return ((x + mask) * 0.3).softmax(-1), n % 3

    torch.testing.assert_close(rlsched.tune(fn, (x, mask, n), trials=0)(x, mask, n), fn(x, mask, n))


def test_cupy_arrays():
    import cupy

    kernel = rlsched.tune("row_sum:m=50,n=300", target="cuda", trials=0)
    x = cupy.asarray(np.random.default_rng(0).random((300, 50), np.float32)).T
    np.testing.assert_allclose(kernel(x).get(), x.get().sum(1), rtol=1e-5)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("*(volatile float*)8 = 1;", "run error"),
        ("while (*(volatile const float*)in0 != 12345.f) {}", "run timeout"),
        ("if (blockIdx.x == 0) return;", "wrong result"),
    ],
)
def test_only_the_guilty_kernel_fails(fault, kind):
    workload, target = parse_spec("row_sum:m=64,n=64"), targets.resolve("cuda")
    good = backends.build(State.start(workload, target).candidate.schedule, target)
    source = good.source.replace(") {\n", ") {\n" + fault + "\n", 1)
    bad = dataclasses.replace(good, source=source, binary=compile_source(source, target.arch)[0])
    runner = rlsched.Runner(timeout=4, flush_cache=kind == "wrong result")
    before, during, after = (runner.run(artifact, workload, target) for artifact in (good, bad, good))
    runner.close()
    assert during.kind == kind
    assert isinstance(before, float)
    assert isinstance(after, float)


@pytest.mark.parametrize("precision", ["highest", "high"])
@torch.no_grad()
def test_a_whole_model_under_tf32_and_in_a_captured_graph(precision, request):
    layers = [nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Flatten(2), nn.Linear(256, 64), nn.LayerNorm(64)]
    model, x = nn.Sequential(*layers).cuda().eval(), torch.randn(4, 64, 18, 18, device="cuda")
    torch.compiler.reset()
    torch.set_float32_matmul_precision(precision)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    # By reference, as a checkout that is not installed has no entry point.
    fast = torch.compile(model, backend=backend, options={"trials": 0})
    for _ in range(3):
        assert close(fast(x.normal_()), copy.deepcopy(model).double()(x.double()), 3e-3)
    assert len(rlsched.report().rows) == 3 and not rlsched.report().left
    assert torch.get_float32_matmul_precision() == precision and torch.backends.cudnn.allow_tf32
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
    model[1].running_var.mul_(4)
    x.normal_()
    graph.replay()
    assert close(y, model.double()(x.double()), 3e-3)


@torch.no_grad()
def test_a_models_kernels_are_timed_beside_pytorchs_by_the_devices_clock():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU()).cuda(), torch.randn(8, 64, device="cuda")
    torch.compiler.reset()
    fast = torch.compile(model, backend=backend, options={"trials": 2})
    assert all(close(fast(x), model(x)) for _ in range(2))
    (row,) = rlsched.report().rows
    assert row.before > 0 and row.after > 0


@torch.no_grad()
def test_float32_products_use_tf32_where_pytorchs_flags_allow_it(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    x, w = torch.randn(4, 32, 12, 12, device="cuda"), torch.randn(48, 32, 3, 3, device="cuda")
    a, b = torch.randn(2, 128, 128, device="cuda")
    for precision, is_allowed in (("highest", False), ("high", True)):
        torch.set_float32_matmul_precision(precision)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=is_allowed):
            for fn, inputs in ((F.conv2d, (x, w)), (torch.matmul, (a, b))):
                kernel = rlsched.tune(fn, inputs, trials=0)
                assert ("tfloat32" in str(kernel.schedule)) == is_allowed
                assert close(kernel(*inputs), fn(*(own.double() for own in inputs)), 2e-3 if is_allowed else 1e-5)


@torch.no_grad()
def test_a_model_is_one_launch_that_follows_its_addresses_sizes_and_streams(monkeypatch):
    layers = [own for _ in range(3) for own in (nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64))]
    model = nn.Sequential(*layers).cuda().eval()
    torch.compiler.reset()
    fast = torch.compile(model, backend=backend, options={"trials": 0}, dynamic=True)
    inputs = [torch.randn(rows, 64, device="cuda") for rows in (40, 40, 40, 33, 7, 40, 21)]
    outputs = [fast(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # On any other stream, the model would read this before it is written.
        inputs.append(inputs[0] + 1)
        outputs.append(fast(inputs[-1]))
    torch.cuda.synchronize()
    assert all(close(y, model(x)) for x, y in zip(inputs, outputs, strict=True))
    assert rlsched.report(fast).served == len(inputs) - 1
    monkeypatch.delattr(cuda.Executable, "run")
    assert close(fast(inputs[0]), model(inputs[0]))


@pytest.mark.parametrize("cache", [None, "static"])
@torch.no_grad()
def test_generate_gives_eagers_tokens(cache):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=300, num_hidden_layers=2, initializer_range=0.3, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).cuda().eval(), torch.randint(3, 300, (1, 9), device="cuda")
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "cache_implementation": cache, "disable_compile": True}
    expected = model.generate(prompt, **options)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend=backend, options={"trials": 0})
    assert torch.equal(model.generate(prompt, **options), expected)
    assert rlsched.report(model).served >= 8


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_an_export_compiles_as_its_header_says_and_runs(tmp_path):
    kernel = rlsched.tune("matmul:m=1024,n=1024,k=512,dtype=bfloat16", target="cuda", trials=0)
    header, source = kernel.export(tmp_path, "product")
    options = re.search(r"nvcc[ *\n]+(-\S+)\.", header.read_text())[1]
    subprocess.run(["nvcc", options, "-shared", "-Xcompiler=-fPIC", source, "-o", tmp_path / "product.so"], check=True)
    a, b = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in ((1024, 512), (512, 1024)))
    expected, result = kernel(a, b), torch.zeros(1024, 1024, dtype=torch.bfloat16, device="cuda")
    memory = torch.empty(2, 8 << 20, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    pointers = [ctypes.c_void_p(own.data_ptr()) for own in (a, b, result, *memory)]
    assert ctypes.CDLL(tmp_path / "product.so").product_run(*pointers, None) == 0
    torch.cuda.synchronize()
    assert torch.equal(result, expected)
