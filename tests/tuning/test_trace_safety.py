"""`tune` leaves the user's model as it was, and its kernel gives what the function does or is refused."""

import collections
import copy
import ctypes
import dataclasses
import functools
import itertools
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import rlsched
from rlsched.errors import Error

STATE = "keeps state between calls"
Pair = collections.namedtuple("Pair", "low high")
total = torch.zeros(4)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def normal(seed=0):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(seed))


def tune(fn, *inputs, **options):
    return rlsched.tune(fn, inputs or (normal(),), trials=0, **options)


def is_traced():
    return torch._C._len_torch_dispatch_stack() > 0


class Model(nn.Module):
    """Its forward runs a statement, which may change `x` or the model."""

    def __init__(self, statement):
        super().__init__()
        self.statement, self.weight = statement, nn.Parameter(torch.tensor([-3.0, 0.5, 2, 7]))
        self.register_buffer("buffer", torch.ones(4))
        self.h, self.nothing, self.count, self.array = torch.zeros(4), None, 0, np.ones(4, np.float32)
        self.history, self.table, self.pair = [], {"h": torch.zeros(4)}, (torch.zeros(4), torch.ones(4))
        self.cache, self.inner = types.SimpleNamespace(h=torch.zeros(4)), nn.Linear(4, 4)

    def forward(self, x):
        names = {"self": self, "x": x, "torch": torch, "nn": nn}
        exec(self.statement, names)
        return names["x"] * self.weight


def contents(item):
    """Every value in a model, with each tensor's identity and memory."""
    if isinstance(item, torch.Tensor):
        return id(item), item.data_ptr(), item.tolist(), item.requires_grad
    if isinstance(item, nn.Module | types.SimpleNamespace | dict):
        return {name: contents(part) for name, part in (item if isinstance(item, dict) else vars(item)).items()}
    return [contents(part) for part in item] if isinstance(item, list | tuple | np.ndarray) else item


REFUSED = {
    "self.weight.data = self.weight.data.clamp(-1, 1)": r"assigns to a tensor's \.data",
    "self.buffer.data = x[0]": r"assigns to a tensor's \.data",
    "x = x + 1; x.data = x.data.sign()": r"assigns to a tensor's \.data",
    "self.weight.data.clamp_(-1, 1)": "in place",
    "self.weight.data[0] = 1": "in place",
    "self.buffer += 1": "in place",
    "self.buffer.set_(x[0])": "not supported",
    "self.buffer.t_().unsqueeze_(0)": "in place",
    "self.buffer.numpy()[:] = 0": "values in Python",
    "self.buffer.apply_(abs)": "values in Python",
    "self.buffer.untyped_storage().fill_(0)": "takes a tensor's memory",
    "self.h = x = self.h + x": STATE,
    "self.buffer = self.buffer * 0.9 + x[0]": STATE,
    "self.table['h'] = x = self.table['h'] + x": STATE,
    "self.cache.h = x = self.cache.h + x": STATE,
    "self.pair = self.pair[1] + x, self.pair[0]": STATE,
    "self.nothing = x = x if self.nothing is None else x + self.nothing": STATE,
    "self.history.append(x); x = sum(self.history)": STATE,
    "self.count += 1; x = x + self.count": STATE,
    "self.count += 1; x = x + (self.count > 100)": STATE,
    "self.array += 1; x = x + float(self.array[0])": STATE,
    "self.h = x + 1; self.new = 1; del self.count; self.inner.eval(); x.sort()": "sort is not supported",
    "self.h = x + 1; 1 / 0": "ZeroDivisionError",
    "self.inner = self.inner.double()": "float64",
}


@pytest.mark.parametrize("statement", REFUSED)
def test_a_model_that_changes_itself_is_refused_and_left_as_it_was(statement):
    model = Model(statement)
    before = contents(model)
    with pytest.raises(Error, match=REFUSED[statement]):
        tune(model, torch.zeros(3, 4))
    assert contents(model) == before


@pytest.mark.parametrize(
    "statement",
    [
        "self.h = x * 2; self.last = {'x': x}",
        "self.nothing = torch.arange(4) if self.nothing is None else self.nothing; x = x + self.nothing",
        "self.h = self.h.to(x.device); x = x + self.h",
        "self.count = x.shape[0]; self.weight.requires_grad = False; self.inner.requires_grad_(False)",
    ],
)
def test_what_no_later_call_depends_on_is_put_back(statement):
    model = Model(statement)
    before = contents(model)
    kernel, twin = tune(model), copy.deepcopy(model)
    assert contents(model) == before
    for seed in range(3):
        torch.testing.assert_close(kernel(normal(seed)), twin(normal(seed)))


def test_a_pruned_layer_is_tuned_and_still_runs():
    layer = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
    before = contents(layer)
    with torch.enable_grad():
        kernel = tune(layer, normal().requires_grad_())
    assert contents(layer) == before
    torch.testing.assert_close(kernel(normal(1)), layer(normal(1)))


def test_state_is_put_back_wherever_the_function_reaches_it():
    model, table, h = Model("self.h = x = self.h + x"), {"h": torch.zeros(4)}, torch.zeros(4)

    def in_a_dict(x):
        table["h"] = table["h"] + x
        return table["h"]

    def in_a_closure(x):
        nonlocal h
        h = h + x
        return h

    def in_a_global(x):
        global total
        total = total + x
        return total

    before = contents([model, table, h, total])
    for fn in (lambda x: model(x), model.forward, torch.no_grad()(model), in_a_dict, in_a_closure, in_a_global):
        with pytest.raises(Error, match=STATE):
            tune(fn)
        assert contents([model, table, h, total]) == before


def test_the_comparison_runs_on_copies():
    model = Model("torch._is_functional_tensor(x) or (x.mul_(2), self.buffer.zero_(), self.weight.data.add_(1))")
    x, before = normal(), contents(model)
    with pytest.raises(Error):
        tune(model, x)
    assert contents(model) == before and torch.equal(x, normal())


@pytest.mark.parametrize(
    "reach",
    [
        lambda x: ctypes.memset(x.data_ptr(), 0, 4),
        lambda x: ctypes.memset((x + 1).untyped_storage().data_ptr(), 0, 4),
        lambda x: np.from_dlpack(x)[0, 0],
        lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)).sum(),
    ],
)
def test_reaching_for_a_tensors_memory_is_an_error(reach):
    with pytest.raises(Error):
        tune(lambda x: x + reach(x))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + is_traced(),
        lambda x: x[:1] if is_traced() else x,
        lambda x: [x] if is_traced() else x,
        lambda x, numbers=itertools.count(): x + next(numbers),  # noqa: B008
    ],
)
def test_what_a_trace_cannot_see_is_refused(fn):
    with pytest.raises(Error, match="differs from the function on the example inputs"):
        tune(fn)


def test_a_trace_sees_pytorchs_strides():
    def fn(x):
        return x.T.contiguous().T * x.T.stride(0) + x.T.is_contiguous() + x[1:].storage_offset()

    torch.testing.assert_close(tune(fn)(normal(1)), fn(normal(1)))


def test_a_kernel_for_an_absent_device_is_compared_too():
    other = "cpu:neon" if rlsched.targets.resolve("cpu:sse").runnable else "cpu:sse"
    assert tune(torch.exp, target=other).source
    with pytest.raises(Error, match="differs from the function"):
        tune(lambda x: x + is_traced(), target=other)


def test_another_default_dtype_is_right_or_refused():
    x = normal()
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(tune(torch.exp, x)(x), x.exp())
        with pytest.raises(Error, match="float64"):
            tune(lambda x: x + torch.ones(4), x)
    finally:
        torch.set_default_dtype(torch.float32)


def test_rounding_alone_is_not_taken_for_a_wrong_trace():
    """Each example makes float32's result depend on the order of the additions."""
    x = 1e4 + torch.randn(8, 4096, generator=torch.Generator().manual_seed(0)) / 100
    layer = nn.LayerNorm(4096)
    assert rlsched.measure.check.mismatch(tune(layer, x)(x).numpy(), layer(x).detach().numpy())
    tune(lambda x: x > x.mean(1, keepdim=True), x)


def test_an_operator_that_pytorch_rejects_is_refused():
    with pytest.raises(Error, match="fails in PyTorch"):
        tune(torch.mean, torch.arange(4))


def test_a_loaded_kernel_still_raises_on_a_zero_divisor(tmp_path):
    n = torch.tensor([7, 2])
    tune(torch.remainder, n, n).save(tmp_path / "kernel.json")
    kernel = rlsched.load(tmp_path / "kernel.json")
    assert kernel(n, n - 3).tolist() == [3, 0]
    with pytest.raises(Error, match="divided by zero"):
        kernel(n, n - 2)


@dataclasses.dataclass
class Output(collections.OrderedDict):
    """Behaves as Hugging Face's outputs do: its fields that are set are also its items."""

    loss: torch.Tensor = None
    hidden: torch.Tensor = None

    def __post_init__(self):
        self.update({name: value for name, value in vars(self).items() if value is not None})


def test_results_keep_their_types(tmp_path, monkeypatch):
    Local = collections.namedtuple("Local", "only")

    def fn(x):
        return x.max(1), Pair(x - 1, [Local(x + 1)]), Output(hidden=x * 2), collections.OrderedDict(a=-x)

    def check(result):
        assert torch.equal(result[0].values, x.amax(1)) and torch.equal(result[1].high[0].only, x + 1)
        assert torch.equal(result[2].hidden, x * 2) and torch.equal(result[3]["a"], -x)
        return list(map(type, result))

    x, kernel = normal(1), tune(fn)
    kernel.save(tmp_path / "kernel.json")
    loaded = rlsched.load(tmp_path / "kernel.json")
    assert check(kernel(x)) == check(loaded(x)) == check(fn(x))
    assert type(kernel(x)[1].high[0]) is Local and kernel(x)[2].loss is None
    monkeypatch.delitem(sys.modules, __name__)  # As in a process that has not imported the classes.
    assert Pair not in check(loaded(x))


@pytest.mark.parametrize(
    ("fn", "operator", "cause"),
    [
        (lambda x: x.int() < 2**31, "lt", "2147483648 does not fit int32"),
        (lambda x: x.long() * 2**63, "mul", "does not fit int64"),
        (lambda x: x.int().masked_fill(x > 0, torch.inf), "masked_fill", "inf does not fit int32"),
        (lambda x: x.argsort(), "argsort", "not supported"),
    ],
)
def test_a_refusal_names_the_operator_and_the_cause_once(fn, operator, cause):
    with pytest.raises(Error) as refusal:
        tune(fn)
    assert str(refusal.value).count(operator) == str(refusal.value).count(cause) == 1


class Slotted:
    __slots__ = ("h",)


def kept_in_a_cell():
    h = torch.zeros(4)

    def step(x):
        nonlocal h
        h = h + x[0]
        return x + h

    return step, lambda: h


def kept_in(holder):
    holder.h = torch.zeros(4)

    def step(x):
        holder.h = holder.h + x[0]
        return x + holder.h

    return step, lambda: holder.h


@pytest.mark.parametrize("make", [kept_in_a_cell, lambda: kept_in(Slotted()), lambda: kept_in(type("Kind", (), {}))])
def test_state_outside_any_dict_is_refused_and_put_back(make):
    step, state = make()
    before = state()
    with pytest.raises(Error, match=STATE):
        tune(step)
    assert state() is before and not before.any()


def test_a_functions_cache_keeps_no_traced_tensor():
    ramp = functools.cache(torch.arange)
    tune(lambda x: x * ramp(4))
    assert ramp(4).tolist() == [0, 1, 2, 3]


def test_one_hot_needs_its_number_of_classes():
    with pytest.raises(Error, match="give num_classes"):
        tune(F.one_hot, torch.tensor([1, 3]))
