"""A kernel in the life of a program: its Module changes, it is copied, differentiated, traced and forked."""

import copy
import dataclasses
import io
import pickle
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import rlsched
from rlsched import Error
from tests.runtime.test_kernel import close, packing


class Scaled(nn.Module):
    ceiling = 9.0

    def __init__(self):
        super().__init__()
        self.layer, self.after = nn.Linear(8, 32, bias=False), nn.Identity()
        self.scale, self.shifts, self.config = 2.0, [1.0], types.SimpleNamespace(floors=np.zeros(1))
        self.requires_grad_(False).eval()

    def forward(self, x):
        y = (self.layer(x) * self.scale + self.shifts[0]).clamp(min=float(self.config.floors[0]), max=self.ceiling)
        return -y if self.training else self.after(y)


@pytest.fixture
def x():
    return torch.randn(6, 8, generator=torch.Generator().manual_seed(0))


def tuned(function, x):
    return rlsched.tune(function, (x,), trials=0, strategy="random")


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
def test_a_module_that_changes_is_followed_or_the_call_raises(x, wrap):
    module = Scaled()
    kernel = tuned(wrap(module), x)
    for change in [
        lambda: module.layer.weight.data[3, 3].add_(1),
        lambda: module.load_state_dict(Scaled().state_dict(), assign=True),
        lambda: setattr(module, "layer", Scaled().layer),
        lambda: setattr(module, "note", "changes nothing"),
        lambda: module.layer.train(),
    ]:
        kernel(x)
        change()
        close(kernel(x), module(x))
    hooks = []
    for change, undo in [
        (lambda: setattr(module, "scale", 3.0), lambda: setattr(module, "scale", 2.0)),
        (lambda: module.shifts.insert(0, 5.0), lambda: module.shifts.pop(0)),
        (lambda: module.config.floors.fill(1), lambda: module.config.floors.fill(0)),
        (lambda: setattr(Scaled, "ceiling", 2.0), lambda: setattr(Scaled, "ceiling", 9.0)),
        (module.train, module.eval),
        (lambda: setattr(module, "after", nn.Tanh()), lambda: setattr(module, "after", nn.Identity())),
        (lambda: hooks.append(module.layer.register_forward_hook(lambda *a: -a[2])), lambda: hooks.pop().remove()),
        (
            lambda: hooks.append(nn.modules.module.register_module_forward_pre_hook(lambda _, a: a[0] + 1)),
            lambda: hooks.pop().remove(),
        ),
    ]:
        change()
        try:
            with pytest.raises(Error, match=r"has changed since it was tuned.*call tune again"):
                kernel(x)
        finally:
            undo()
        close(kernel(x), module(x))


def test_a_kernel_in_the_place_of_its_modules_forward(x):
    layer = nn.Linear(8, 32).requires_grad_(False)
    layer.forward = packing(layer, (x,))
    for _ in range(2):
        close(layer(x), x @ layer.weight.T + layer.bias)
        layer.weight = nn.Parameter(torch.randn(32, 8), requires_grad=False)


def test_a_closure_that_now_names_another_module_keeps_its_own(x):
    layer = first = nn.Linear(8, 32).requires_grad_(False)
    kernel = packing(lambda x: layer(x), (x,))
    layer = nn.Linear(8, 32)
    close(kernel(x), first(x))
    first.weight = nn.Parameter(torch.randn(32, 8), requires_grad=False)
    close(kernel(x), first(x))


def test_kernels_made_in_a_loop_stay_distinct(x):
    kernels = []
    for scale in (2, 3):
        kernels.append(tuned(lambda x: x * scale, x))  # noqa: B023
    for scale, kernel in zip((2, 3), kernels, strict=True):
        close(kernel(x), x * scale)


def test_a_deep_copy_follows_the_copy_of_a_module_that_a_closure_holds(x):
    layer = nn.Linear(8, 32).requires_grad_(False)
    kernel = packing(lambda x: layer(x), (x,))
    twin, copied = copy.deepcopy((layer, kernel))
    twin.weight = nn.Parameter(torch.randn(32, 8), requires_grad=False)
    close(copied(x), twin(x))
    close(kernel(x), layer(x))


def test_a_module_that_changes_its_class_is_noticed(x):
    kernel = tuned(module := Scaled(), x)
    module.__class__ = type("Negated", (Scaled,), {"forward": lambda self, x: -self.layer(x)})
    with pytest.raises(Error, match="has changed"):
        kernel(x)


def test_a_watched_weight_can_be_resized(x):
    kernel = packing(lambda x, w: x @ w, (x, w := torch.randn(8, 32)), constants=(1,))
    kernel(x, w)
    assert w.resize_(64, 32).fill_(1).sum() == 64 * 32


def through_torch_save(item):
    torch.save(item, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item)), through_torch_save]
)
def test_a_copy_works_and_follows_the_copy_of_its_module(x, duplicate):
    layer = nn.Linear(8, 32).requires_grad_(False)
    layer.fast, before = packing(layer, (x,)), layer(x)
    layer.fast(x)
    close(duplicate(layer.fast)(x), before)
    twin = duplicate(layer)
    for change in (lambda: twin.weight.data.mul_(2), lambda: setattr(twin, "bias", nn.Parameter(twin.bias + 1, False))):
        change()
        close(twin.fast(x), twin(x))
    close(layer.fast(x), before)

    layer.register_forward_hook(lambda *_: None)  # Neither this nor a closure can be pickled.
    for kernel in (layer.fast, packing(lambda x: layer(x), (x,))):
        close(duplicate(kernel)(x), before)


def test_a_pickle_from_a_cpu_with_other_instructions_is_refused(x):
    kernel = packing(lambda x, w: x @ w, (x, x.T))
    kernel.target = dataclasses.replace(kernel.target, llvm_features="+unheard-of")
    with pytest.raises(Error, match=r"instructions this CPU lacks.*rlsched\.load"):
        pickle.loads(pickle.dumps(kernel))(x, x.T)


@pytest.mark.filterwarnings("ignore:.*jit", "ignore::torch.jit.TracerWarning")
def test_what_would_lose_a_tangent_or_bake_in_a_result_is_refused(x):
    kernel = packing(nn.Linear(8, 32).requires_grad_(False), (x,))
    plain = kernel(x)
    with forward_ad.dual_level():
        close(kernel(x), plain)
        with pytest.raises(Error, match="has a tangent"):
            kernel(forward_ad.make_dual(x, x))
    for transform in (
        lambda: torch.func.jvp(kernel, (x,), (x,)),
        lambda: torch.jit.trace(lambda x: kernel(x), x),
        lambda: make_fx(lambda x: kernel(x))(x),
    ):
        kernel(x)
        with pytest.raises(Error, match=r"tangent|no memory|for a constant"):
            transform()


def test_captured_tensors_of_another_dtype_are_not_written(x, tmp_path):
    kernel = packing(layer := nn.Linear(8, 32), (x,))
    layer.double()
    for write in (kernel.save, kernel.export):
        with pytest.raises(Error, match=r"is now float64.*convert it back"):
            write(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_only_a_kernels_own_files_are_overwritten(x, tmp_path):
    kernel = packing(nn.Linear(8, 32), (x,))
    for name in ("k.json", "kernel.h", "kernel.o", "kernel.in1.bin"):
        (folder := tmp_path / f"with {name}").mkdir()
        (folder / name).write_text("mine")
        with pytest.raises(Error, match="exists and is not an rlsched"):
            kernel.save(folder / name) if name == "k.json" else kernel.export(folder)
        assert [(path.name, path.read_text()) for path in folder.iterdir()] == [(name, "mine")]
    kernel.save(tmp_path / "k.json")
    for path in (paths := [tmp_path / "k.json", *kernel.export(tmp_path)]):
        path.chmod(0o600)
    kernel.save(tmp_path / "k.json")
    kernel.export(tmp_path)
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o600}


FORKS = """
import multiprocessing, threading, torch, rlsched
x, layer = torch.randn(512, 512), torch.nn.Linear(512, 64).requires_grad_(False)
kernel, fast = rlsched.tune(layer, (x,), trials=0), torch.compile(layer, backend="rlsched", options={"trials": 0})
assert kernel.target.threads == 1 or "GOMP_parallel" in kernel.source

def is_right(_=None):
    return all(torch.allclose(call(x), layer(x), atol=1e-4) for call in (kernel, fast, fast))

assert is_right()
threading.Thread(target=kernel._lock.acquire).start()  # As if another thread were in a call at the fork.
assert all(torch.utils.data.DataLoader([0, 1], num_workers=1, collate_fn=is_right, timeout=60))
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(is_right).get(60)
assert torch.allclose(fast(x), layer(x), atol=1e-4) and rlsched.report(fast).served == 2
"""


def test_kernels_and_compiled_models_run_in_forked_children():
    subprocess.run([sys.executable, "-c", FORKS], check=True, timeout=240)
