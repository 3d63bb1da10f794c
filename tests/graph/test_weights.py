"""Every change to a weight is seen by the next call, of a tuned kernel and of a compiled model alike."""

import ctypes
import mmap

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import rlsched
from rlsched.backends import cpu
from tests.graph.common import assert_same, check, compiled
from tests.runtime.test_kernel import close, packing

ROWS, IN, OUT = 16, 64, 128


@pytest.fixture
def packings(monkeypatch):
    """One entry for each time that a kernel has packed its constants."""
    calls, setup = [], cpu.Executable.setup

    def counted(executable, addresses):
        calls.extend([executable] * bool(executable._artifact.folded))
        setup(executable, addresses)

    monkeypatch.setattr(cpu.Executable, "setup", counted)
    return calls


def fused_step(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.AdamW([layer.weight], lr=0.5, fused=True).step()


def in_inference_mode(layer):
    with torch.inference_mode():
        layer.weight.data[7, 3] += 1


def through_a_pointer(layer):
    ctypes.c_float.from_address(layer.weight.data_ptr() + 4 * 77).value += 1


# Most change one element, which no sample would find.
CHANGES = [
    lambda layer: layer.weight[3, 5].add_(1),
    lambda layer: layer.weight.data[5, 7].add_(1),
    lambda layer: layer.weight.data.T[1:][2, 3].add_(1),
    lambda layer: layer.state_dict()["weight"][9, 9].add_(1),
    lambda layer: np.add.at(layer.weight.detach().numpy(), (11, 2), 1),
    lambda layer: torch._foreach_add_([layer.weight.data], 1),
    lambda layer: layer.weight.untyped_storage().__setitem__(4 * 99 + 3, 0x40),
    fused_step,
    in_inference_mode,
    through_a_pointer,
    lambda layer: layer.load_state_dict(nn.Linear(IN, OUT).state_dict()),
    lambda layer: setattr(layer.weight, "data", torch.randn(OUT, IN)),
    lambda layer: layer.load_state_dict(nn.Linear(IN, OUT).state_dict(), assign=True),
    lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(OUT, IN))),
]


def from_safetensors(path):
    save_file({"weight": torch.randn(OUT, IN), "other": torch.randn(9)}, path)
    return load_file(path)["weight"]


def from_a_mapped_checkpoint(path):
    torch.save(torch.randn(OUT, IN), path)
    return torch.load(path, mmap=True)


# Where a weight lies, and whether watching it is free.
SOURCES = {
    "torch": (lambda _: torch.randn(OUT, IN), True),
    "safetensors": (from_safetensors, True),
    "mapped checkpoint": (from_a_mapped_checkpoint, True),
    "numpy": (lambda _: torch.from_numpy(torch.randn(OUT, IN).numpy()), False),
    "shared": (lambda _: torch.randn(OUT, IN).share_memory_(), False),
}


def layer_of(weight):
    layer = nn.Linear(IN, OUT)
    layer.weight = nn.Parameter(weight)
    return layer


@torch.no_grad()
def test_each_change_is_seen_wherever_the_weight_lies(packings, tmp_path):
    x = torch.randn(ROWS, IN)
    for name, (source, is_free) in SOURCES.items():
        layer = layer_of(source(tmp_path / name))
        # All three watch one storage, and none may hide a change from the others.
        calls = [packing(layer, (x,)), packing(layer, (x,)), fast := compiled(layer)]
        for number, change in enumerate([lambda _: None, *CHANGES]):
            change(layer)
            for is_again in (False, True):
                packings.clear()
                for call in calls:
                    close(call(x), layer(x))
                assert len(packings) == (0 if is_again else 3), (name, number)
            if not number:
                assert rlsched.report(fast).compared == (0 if is_free else layer.weight.nbytes), name
        assert rlsched.report(fast).missed.total() <= 1


def mapped_by_numpy(path):
    np.save(path, torch.randn(OUT, IN).numpy())
    array = np.load(f"{path}.npy", mmap_mode="c")
    return torch.from_numpy(array), lambda: array


def mapped_by_python(path):
    path.write_bytes(torch.randn(OUT, IN).numpy().tobytes())
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=torch.float32).view(OUT, IN), lambda: np.frombuffer(memory, np.float32)


def in_an_open_file(path):
    from_safetensors(path)
    file = safe_open(path, "pt")
    return file.get_tensor("weight"), lambda: file.get_tensor("weight")


def read_twice(path):
    weight, again = in_an_open_file(path)
    twin = again()
    return weight, lambda: twin


def in_a_shared_file(path):
    path.write_bytes(torch.randn(OUT, IN).numpy().tobytes())
    part = torch.UntypedStorage.from_file(str(path), True, 4 * OUT * IN)[:]
    return torch.empty(0).set_(part, 0, (OUT, IN)), lambda: np.memmap(path, np.float32, "r+")


def viewed(source, view):
    def make(path):
        other = view(weight := nn.Parameter(source(path), requires_grad=False))
        return weight, lambda: other

    return make


OLDER_VIEWS = [
    viewed(SOURCES["torch"][0], torch.Tensor.numpy),
    viewed(SOURCES["torch"][0], np.from_dlpack),
    viewed(SOURCES["torch"][0], lambda weight: torch.from_dlpack(weight.data)),
    viewed(from_safetensors, torch.Tensor.numpy),
    viewed(from_safetensors, torch.Tensor.detach),
    mapped_by_numpy,
    mapped_by_python,
    in_an_open_file,
    read_twice,
    in_a_shared_file,
]


@torch.no_grad()
def test_a_view_that_was_taken_before_the_first_call_still_writes_to_the_weight(tmp_path):
    x, layer = torch.randn(ROWS, IN), nn.Linear(IN, OUT).requires_grad_(False)
    calls = packing(layer, (x,)), compiled(layer)
    for number, make in enumerate(OLDER_VIEWS):
        weight, view = make(tmp_path / str(number))
        layer.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, requires_grad=False)
        del weight
        for value in (5, 6, 7):
            view().reshape(-1)[77] = value
            for call in calls:
                close(call(x), layer(x))
            assert layer.weight.view(-1)[77] == value, number


@torch.no_grad()
def test_a_weight_is_compared_only_while_a_view_is_alive():
    layer, x = nn.Linear(IN, OUT), torch.randn(ROWS, IN)
    state = layer.state_dict()
    fast = check(layer, lambda: [x])
    assert rlsched.report(fast).compared and "read again at each call" in str(rlsched.report(fast))
    del state
    fast(x)
    assert not rlsched.report(fast).compared


@pytest.mark.parametrize("is_promised", [False, True])
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_only_a_promise_lets_a_numpy_weight_go_unwatched(kind, is_promised):
    x, w = torch.randn(ROWS, IN).numpy(), torch.randn(IN, OUT).numpy()
    kernel = packing(torch.matmul, (torch.tensor(x), torch.tensor(w)), [1], promised=[1] * is_promised)
    inputs = kind(x), kind(w)
    before = kernel(*inputs)
    w[5, 5] += 1
    close(kernel(*inputs), before if is_promised else kind(x @ w))
    kernel.repack()
    close(kernel(*inputs), kind(x @ w))


def test_torchs_own_tensors_stay_watched_under_a_promise():
    x, w = torch.randn(ROWS, IN), torch.randn(IN, IN)
    kernel, views = packing(torch.matmul, (x, w), [1], promised=[1]), [w.numpy()]
    for change in (lambda: None, lambda: w.data[1, 2].add_(1), lambda: np.add.at(views[0], (3, 4), 1)):
        change()
        close(kernel(x, w), x @ w)
    views.clear()
    for other in (w, w.T, w, torch._neg_view(w)):
        close(kernel(x, other), x @ other)


def test_a_specs_weight_is_watched():
    kernel = rlsched.tune(f"linear:m={ROWS},n={OUT},k={IN}", target="cpu", trials=0)
    x, w = torch.randn(ROWS, IN).numpy(), torch.randn(OUT, IN).numpy()
    for _ in range(2):
        close(kernel(x, w), x @ w.T)
        w[7, 7] += 1


class Forward(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        return self.function(self, x)


def test_a_buffer_that_another_graph_writes_in_inference_mode(packings):
    def forward(self, x):
        self.a[7] += 1
        torch._dynamo.graph_break()
        return (x @ self.w).tanh() + self.a.sum()

    with torch.inference_mode():
        fast, x = compiled(Forward(forward, a=torch.zeros(9), w=torch.randn(IN, OUT))), torch.zeros(ROWS, IN)
        assert [float(fast(x)[0, 0]) for _ in range(4)] == [1, 2, 3, 4]


@torch.no_grad()
def test_only_what_depends_on_a_changed_weight_is_packed_again(packings):
    model = nn.Sequential(nn.Linear(IN, OUT), nn.BatchNorm1d(OUT), nn.Linear(OUT, IN)).eval()
    fast, x = check(model, lambda: [torch.randn(ROWS, IN)]), torch.randn(ROWS, IN)
    model.train()(x + 3)  # It moves the statistics, and PyTorch does not count that as a write.
    packings.clear()
    assert_same(fast.eval()(x), model(x))
    assert len(packings) == 1


@torch.no_grad()
def test_what_overlaps_a_written_input_is_not_folded():
    def forward(self, x):
        self.a.add_(1)
        return x + self.v * 2

    fast = compiled(Forward(forward, a=(a := torch.zeros(2)), v=a[:1]))
    assert [float(fast(torch.zeros(1))) for _ in range(4)] == [2, 4, 6, 8]
    assert rlsched.report(fast).served == 3


@torch.no_grad()
def test_an_overlap_that_begins_after_the_first_call():
    model = Forward(lambda self, x: x.add_(1) + self.v * 2, v=torch.zeros(3))
    fast = compiled(model)
    assert [float(fast(x)[0]) for x in (torch.zeros(3), torch.zeros(3), model.v[:], model.v[:])] == [1, 1, 3, 6]


@torch.no_grad()
def test_freeze_watches_nothing(packings):
    layer, x = layer_of(SOURCES["numpy"][0](None)), torch.randn(ROWS, IN)
    fast = check(layer, lambda: [x], freeze=True)
    layer.weight.data_ptr()
    fast(x)
    assert len(packings) == 1 and not rlsched.report(fast).compared
