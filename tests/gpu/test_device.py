"""What needs a real GPU. `make gpu-check` runs these."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rlsched
from rlsched import backends, targets
from rlsched.agents.search import sample
from rlsched.backends.cuda.nvrtc import compile_source
from rlsched.envs.state import State
from rlsched.measure.session import Session
from rlsched.tuning.model.backend import backend
from rlsched.workloads.specs import parse_spec

from .schedules import LARGE_TILE, guided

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
    "attention:b=2,seq=36,dim=20",
]


def random_candidates(workload, count):
    start = State.start(workload, targets.resolve("cuda"))
    uniform = lambda _, moves: [np.zeros(len(own)) for own in moves]  # noqa: E731
    return [start.candidate, *sample(start, [1.0] * (count - 1), uniform, np.random.default_rng(0))]


def close(actual, expected):
    return float((actual - expected).abs().max()) <= 1e-4 * float(expected.abs().max())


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

    from rlsched.measure.check import inputs_and_answers

    target = targets.resolve("cuda")
    with cupy.cuda.using_allocator(None):
        for workload in map(parse_spec, SPECS):
            inputs, (answer,) = inputs_and_answers(workload)
            schedules = [candidate.schedule for candidate in random_candidates(workload, 4)]
            for artifact in Session(workload, target, None).builder.build(schedules, target):
                arrays = [*map(cupy.asarray, inputs), cupy.empty(answer.shape, "float32")]
                executable, addresses = backends.load(artifact, target), [array.data.ptr for array in arrays]
                executable.setup(addresses)
                executable.run(addresses)
                assert np.abs(arrays[-1].get() - answer).max() <= 1e-4 * np.abs(answer).max()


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
def test_a_kernel_with_scratch_in_a_captured_graph():
    x = torch.randn(1024, 1024, device="cuda")
    kernel = rlsched.tune(torch.linalg.vector_norm, (x,), trials=0)
    assert len(kernel.schedule.roots()) > 1
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        kernel(x)
    with torch.cuda.graph(graph, stream=stream):
        y = kernel(x)
    x.mul_(3)
    graph.replay()
    assert close(y, torch.linalg.vector_norm(x))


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


def test_a_whole_model_through_torch_compile():
    layers = [torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Flatten(2), torch.nn.Linear(36, 16)]
    model = torch.nn.Sequential(*layers, torch.nn.LayerNorm(16)).cuda().eval()
    # By reference, as a checkout that is not installed has no entry point.
    fast = torch.compile(model, backend=backend, options={"trials": 0})
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        for x in torch.randn(3, 2, 3, 8, 8, device="cuda"):
            torch.testing.assert_close(fast(x), model(x), atol=1e-3, rtol=0)
    assert len(rlsched.report().rows) == 3 and not rlsched.report().left
