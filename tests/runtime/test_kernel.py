"""Calling, saving and loading a kernel."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rlsched
from rlsched import Error, Kernel, backends, targets
from rlsched.schedule import Schedule, cache_read
from rlsched.workloads.tracing import trace

CPU = targets.resolve("cpu")
M, N, K = 13, 40, 37


def packing(fn, inputs, constants=(), promised=()):
    """A kernel that surely keeps a copy of `in1`, whatever a search would have chosen."""
    traced = trace(fn, inputs, constants)
    schedule = cache_read(Schedule.of(traced.workload), traced.workload.stages[0].outputs[0].name, "in1")
    artifact = backends.build(schedule, CPU)
    assert bool(artifact.folded) == bool(traced.workload.constants)
    return Kernel(schedule, CPU, artifact, None, traced.structure, traced.bound, promised=promised, function=fn)


def close(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def x(seeded):
    return torch.randn(M, K)


@pytest.fixture
def w(seeded):
    return torch.randn(K, N)


@pytest.fixture(scope="module")
def matmul():
    return rlsched.tune(torch.matmul, (torch.empty(M, K), torch.empty(K, N)), trials=0, strategy="random")


VIEWS = {
    "dense": lambda: torch.randn(M, K),
    "transposed": lambda: torch.randn(K, M).T,
    "sliced": lambda: torch.randn(2 * M, K + 3)[::2, 1:-2],
    "broadcast": lambda: torch.randn(K).expand(M, K),
    "unaligned": lambda: torch.randn(M * K + 1)[1:].view(M, K),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_give_the_right_result_in_their_own_kind_of_array(matmul, w, view):
    x = VIEWS[view]()
    before = x.clone()
    close(matmul(x.contiguous(), w), x @ w)
    close(matmul(x, w), x @ w)
    close(matmul(x.numpy(), w.numpy()), (x @ w).numpy())
    assert torch.equal(x, before)


def test_views_that_only_one_library_has(matmul, x, w):
    negated = torch.complex(x, x).conj().imag
    close(matmul(negated, w), -x @ w)
    close(matmul(x.numpy()[::-1], w.numpy()), (x.flip(0) @ w).numpy())
    off_by_a_byte = np.frombuffer(b"\0" + x.numpy().tobytes(), np.float32, offset=1).reshape(M, K)
    close(matmul(off_by_a_byte, w.numpy()), (x @ w).numpy())


def test_a_tensor_changed_in_place_is_checked_again(matmul, x, w):
    close(matmul(x, w), x @ w)
    close(matmul(torch._neg_view(x), w), -x @ w)
    x.as_strided_((M, K), (1, M))
    close(matmul(x, w), x @ w)
    x.resize_(K, M)
    with pytest.raises(Error, match="has shape"):
        matmul(x, w)


def test_each_call_returns_a_fresh_ordinary_tensor(x, w):
    kernel = packing(torch.matmul, (x, w))
    with torch.inference_mode():
        first = kernel(x, w)
    second = kernel(2 * x, w)
    close(second, 2 * first)
    assert second.is_contiguous()
    assert not second.is_inference()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, w: (x,), "takes 2 inputs, not 1"),
        (lambda x, w: (x, w, w), "takes 2 inputs, not 3"),
        (lambda x, w: (x, w.T), r"input 1 has shape \(40, 37\), but the kernel is for \(37, 40\); tune one"),
        (lambda x, w: (x.double(), w), "input 0 has dtype torch.float64.*convert it"),
        (lambda x, w: (x, w.to("meta")), "input 1 is on meta.*move it"),
        (lambda x, w: (x, w.to_sparse()), "to_dense"),
        (lambda x, w: (x, w.numpy()), "input 1 is a ndarray; give all torch"),
        (lambda x, w: (x.tolist(), w), "input 0 is a list"),
        (lambda x, w: (x.numpy()[1:], w.numpy()), r"input 0 has shape \(12, 37\)"),
        (lambda x, w: (x.numpy().astype(">f4"), w.numpy()), "input 0 has dtype >f4"),
        (lambda x, w: (x, w.requires_grad_()), r"input 1 needs a gradient.*torch.no_grad\(\)"),
    ],
)
def test_bad_arguments_are_explained(matmul, x, w, spoil, message):
    matmul(x, w)  # A good call must not let a bad one through after it.
    with pytest.raises(Error, match=message):
        matmul(*spoil(x, w))


def test_tensors_without_memory_are_refused(matmul, x, w):
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            raise NotImplementedError

    with pytest.raises(Error, match="no memory of its own"):
        matmul(torch.Tensor._make_wrapper_subclass(Hollow, (M, K)), w)
    with pytest.raises(Error, match="no memory of its own"):
        torch.vmap(lambda one: matmul(one, w))(torch.stack([x, x]))


def test_parameters_are_refused_only_where_autograd_would_need_them(x):
    module = torch.nn.Linear(K, N)
    kernel = packing(module, (x,))
    with pytest.raises(Error, match="a parameter needs a gradient"):
        kernel(x)
    with torch.no_grad():
        close(kernel(x), module(x))
    with pytest.raises(Error, match="a parameter needs a gradient"):
        kernel(x)
    module.requires_grad_(False)
    close(kernel(x), module(x))


def test_constants_are_repacked_when_they_change(x, w):
    kernel = packing(torch.matmul, (x, w), constants=[1])
    close(kernel(x, w), x @ w)
    w[3].mul_(-2)
    close(kernel(x, w), x @ w)
    for _ in range(10):  # Each could be given the address of the one before.
        scale = float(torch.randn(()))
        close(kernel(x, w * scale), x @ w * scale)


@torch.no_grad()
@pytest.mark.parametrize("kind", [torch.Tensor.detach, torch.Tensor.numpy])
def test_a_modules_new_parameters_are_used(x, kind):
    module = torch.nn.Linear(K, N)
    kernel = packing(module, (x,))
    close(kernel(kind(x)), kind(module(x)))
    module.load_state_dict(torch.nn.Linear(K, N).state_dict())
    close(kernel(kind(x)), kind(module(x)))
    for _ in range(20):
        for _ in range(2):  # The second could be given the address that was packed from.
            module.weight.data = torch.randn(N, K)
        module.bias.data = torch.randn(N)
        close(kernel(kind(x)), kind(module(x)))


@pytest.mark.parametrize("constants", [(), (1,)])
def test_threads_share_a_kernel(x, w, constants):
    kernel = packing(torch.matmul, (x, w), constants)

    def work(scale):
        own = w * scale
        return torch.stack([kernel(x, own) for _ in range(50)])

    with ThreadPoolExecutor(4) as pool:
        for scale, results in enumerate(pool.map(work, range(8))):
            close(results, (x @ (w * scale)).expand(50, M, N))


def test_a_saved_kernel_loads_with_its_captured_tensors_and_structure(x, tmp_path):
    module = torch.nn.Linear(K, N).requires_grad_(False)
    module.weight.data = torch.randn(K, N).T

    def fn(x):
        y = module(x)
        return {"y": y, "rest": (y.sum(1), None)}

    kernel = packing(fn, (x,))
    kernel.save(tmp_path / "k.json")
    loaded, expected = rlsched.load(str(tmp_path / "k.json")), fn(x)
    module.weight.zero_()
    close(loaded(x), expected)
    close(loaded(x.numpy())["y"], expected["y"].numpy())
    assert (loaded.source, loaded.latency) == (kernel.source, None)
    assert [path.name for path in tmp_path.iterdir()] == ["k.json"]


def test_a_kernel_from_another_machine_is_rebuilt_for_this_one(matmul, x, w, tmp_path):
    matmul.save(path := tmp_path / "k.json")
    foreign = "cpu:avx2,threads=1" if CPU.isa == "neon" else "cpu:neon,threads=1"
    for target in (foreign, "cpu:threads=4096"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"target": target}))
        loaded = rlsched.load(path)
        assert loaded.target == CPU
        close(loaded(x, w), x @ w)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "has format 3, newer than.*upgrade"),
        ({"format": "other"}, "is not an rlsched kernel"),
        ({"workload": {}}, "is damaged"),
        ({"workload": 3}, "is damaged"),
        ({"trace": [["explode"]]}, "is damaged.*explode"),
        ({"trace": [["split", "out0", 5, "x"]]}, "is damaged"),
        ({"bound": ["AAAA"]}, "is damaged"),
        ({"structure": 4}, "is damaged"),
        ({"report": None}, "is damaged"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(matmul, tmp_path, change, message):
    matmul.save(path := tmp_path / "k.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(Error, match=rf"k\.json.*{message}"):
        rlsched.load(path)


def test_paths_that_cannot_be_used_are_explained(matmul, tmp_path):
    with pytest.raises(Error, match="cannot read"):
        rlsched.load(tmp_path / "absent.json")
    for content in (b'{"format": "rlsched ker', b"\x80\x04pickle", b"[" * 100_000):
        (tmp_path / "k.json").write_bytes(content)
        with pytest.raises(Error, match="damaged"):
            rlsched.load(tmp_path / "k.json")
    for path in (tmp_path / "absent" / "k.json", tmp_path):
        with pytest.raises(Error, match="cannot write"):
            matmul.save(path)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="this Linux has no huge pages")
@pytest.mark.parametrize("is_model", [False, True])
def test_a_large_result_asks_for_huge_pages(is_model):
    def outer(a, b):
        return a[:, None] + b

    inputs = torch.randn(2100), torch.randn(4096)
    fast = torch.compile(outer, backend="rlsched", options={"trials": 0}) if is_model else None
    fast = fast or rlsched.tune(outer, inputs, trials=0)
    result = [fast(*inputs) for _ in range(3)][-1]
    torch.testing.assert_close(result, outer(*inputs))
    regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = [own for start, end, own in regions if int(start, 16) <= result.data_ptr() < int(end, 16)]
    assert "hg" in flags.split()
