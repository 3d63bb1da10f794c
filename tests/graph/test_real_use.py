"""What real use brings to a compiled model: each case must give eager's answer."""

import concurrent.futures
import dataclasses
import gc
import json
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import rlsched
from rlsched.agents.models.inference import read_weights, shipped_weights
from rlsched.agents.training.runs import Run
from rlsched.backends.cpu.eviction import can_evict
from rlsched.cli import main
from rlsched.frontend import aten
from rlsched.graph.plan import Plan
from rlsched.measure.records import home
from rlsched.targets import resolve
from tests import ROOT
from tests.graph.common import assert_same, check, compiled


def network():
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 16)).eval()


def batch(rows=6):
    return [torch.randn(rows, 8)]


@pytest.fixture
def planned(monkeypatch):
    """The calls that kernels have served."""
    calls, call = [], Plan.__call__
    monkeypatch.setattr(Plan, "_quick_call", lambda _: None)
    monkeypatch.setattr(Plan, "__call__", lambda plan, *given: calls.append(plan) or call(plan, *given))
    return calls


def test_models_of_one_class_keep_their_own_weights_and_free_them(planned):
    first, second = network(), network()
    with torch.inference_mode():
        pairs = [(compiled(model), model) for model in (first, second)] * 2
        for fast, model in pairs:
            assert_same(fast(*(inputs := batch())), model(*inputs))
    plan, storage = planned[-1], weakref.ref(second[3].weight.untyped_storage())
    assert len(plan._bindings) == 2
    del pairs, fast, model, second
    gc.collect()
    assert storage() is None and len(plan._bindings) == 1


@torch.no_grad()
def test_threads_share_a_model():
    fast, inputs = check(model := network(), lambda: batch(64)), [torch.randn(64, 8) for _ in range(200)]
    before = rlsched.report(fast).missed.total()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(torch.no_grad()(fast), inputs)), list(map(model, inputs)))
    report = rlsched.report(fast)
    assert report.served >= 100 and report.missed.total() == before


@torch.no_grad()
def test_a_later_fixed_shape_runs_in_pytorch_until_it_stays(planned):
    fast = check(model := network(), batch, dynamic=False)
    for sizes, is_planned in [([7, 8, 9, 9], False), ([9, 9], True), ([11], False), ([9], True)]:
        planned.clear()
        for rows in sizes:
            assert_same(fast(*(inputs := batch(rows))), model(*inputs))
        assert bool(planned) == is_planned


@torch.no_grad()
def test_numbers_that_change_are_never_baked_in():
    def function(x, scale, count):
        return (x * scale).tanh()[:count] + count

    fast, x = compiled(function), torch.randn(9, 4)
    for scale, count in [(0.5, 2), *[(1.5, 3)] * 4, *[(2.5, 3)] * 4, (2.5, 4)]:
        assert_same(fast(x, scale, count), function(x, scale, count))


def test_graph_breaks_writes_and_random_numbers(planned):
    def function(x, y, state):
        early = x.exp()
        x.add_(y)
        fresh = torch.zeros(6, 8)
        fresh[1:3] = early[:2] * 2
        if x.sum() > 0:
            x = x.sin()
        state[0] += 1
        return early + x + torch.rand(8), fresh, torch.tensor([1.0, 2.0]).mul_(2), y[:, 1:], state

    def overlapping():
        whole = torch.randn(7, 8)
        return [whole[:6], whole[6:], torch.zeros(2)]

    check(function, overlapping, calls=5)
    assert len(set(planned)) >= 2


def test_batch_norm_in_training_keeps_its_statistics():
    ours, theirs = network().train(), network().train()
    theirs.load_state_dict(ours.state_dict())
    fast = compiled(ours)
    with torch.no_grad():
        for _ in range(3):
            assert_same(fast(*(inputs := batch())), theirs(*inputs))
    assert_same(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("case", ["gradients are needed", "do not take float64"])
def test_what_kernels_cannot_do_runs_in_pytorch_with_one_warning(case):
    dtype = torch.float64 if "64" in case else torch.float32
    fast = compiled(model := network().to(dtype))
    with warnings.catch_warnings(record=True) as caught, torch.set_grad_enabled("gradients" in case):
        warnings.simplefilter("always")
        for rows in (6, 6, 7, 7, 7):
            x = batch(rows)[0].to(dtype)
            assert_same(ours := fast(x), theirs := model(x))
        if theirs.requires_grad:
            assert_same(*(torch.autograd.grad(y.sum(), model[0].weight) for y in (ours, theirs)))
    (message,) = (str(warning.message) for warning in caught if "rlsched" in str(warning.message))
    assert case in message


def test_detached_inputs_need_no_gradient(planned):
    fast, x = compiled(lambda x: (x.detach().softmax(1), x.detach()[1:])), torch.randn(3, 4, requires_grad=True)
    for _ in range(2):
        assert not any(y.requires_grad for y in fast(x))
    assert planned


def test_training_on_a_models_operators_starts_from_the_packages_policy(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("import torch\nmake = lambda: (torch.nn.Linear(8, 32), (torch.randn(6, 8),))")
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--model", "mine:make", "--start-from", "shipped", "--minutes", "0.01", "--target", "cpu"])
    assert "GFLOP/s before" in capsys.readouterr().out
    run = Run.open("runs/default")
    assert [workload.name for workload in run.train] == ["linear 6x8 32x8"]
    np.testing.assert_equal(read_weights(run.first_weights), read_weights(shipped_weights("cpu")))


@pytest.mark.parametrize(("width", "is_shared", "is_cold"), [(8, False, False), (512, False, True), (512, True, False)])
def test_training_on_a_model_holds_out_nothing_and_times_weights_as_the_back_end_does(
    tmp_path, monkeypatch, width, is_shared, is_cold
):
    monkeypatch.chdir(tmp_path)
    given, target = {}, resolve("cpu")
    target = dataclasses.replace(target, caches=(*target.caches[:2], 4 << 20))  # The wider layer has 1 MiB of weights.
    monkeypatch.setattr("rlsched.graph.training.resolve", lambda _: target)
    layer, name = f"torch.nn.Linear({width}, {width})", f"of_{width}_{is_shared}"
    parts = f"[{layer}] * 3" if is_shared else f"[{layer} for _ in range(3)]"
    model = f"torch.nn.Sequential(*{parts})"
    (tmp_path / f"{name}.py").write_text(f"import torch\nmake = lambda: ({model}, (torch.randn(2, {width}),))")

    def train(out, workloads, **options):
        given.update(options, workloads=workloads)
        raise KeyboardInterrupt

    monkeypatch.setattr(rlsched, "train", train)
    with pytest.raises(SystemExit, match="130"):
        main(["train", "--model", f"{name}:make", "--target", "cpu"])
    assert given["held_out"] == () and len(given["workloads"]) == 1
    assert bool(given["runner"] and given["runner"].flush_cache) == (is_cold and can_evict(target))


_LIBRARY = torch.library.Library("rlsched_tests", "DEF")
_LIBRARY.define("counted(Tensor x, Tensor(a!) calls) -> Tensor")
_SEEN = []
_LIBRARY.impl("counted", lambda x, calls: _SEEN.append(calls.add_(1)) or x * len(_SEEN) + torch.rand(()), "CPU")
torch.library.register_fake("rlsched_tests::counted", lambda x, calls: torch.empty_like(x), lib=_LIBRARY)

# In each, one kernel's result reaches the caller in another way.
WITH_STATE = {
    "pure": lambda x, state: x.tanh(),
    "written": lambda x, state: state.add_(x.tanh()).shape,
    "random": lambda x, state: torch.dropout(x.tanh(), 0.5, True) + torch.rand(4),
    "custom": lambda x, state: torch.ops.rlsched_tests.counted(x.tanh(), state) + torch.rand(4),
}


@pytest.mark.parametrize("case", WITH_STATE)
def test_the_whole_graph_is_checked_and_nothing_runs_twice(case, monkeypatch):
    def results(function):
        torch.manual_seed(0)
        _SEEN.clear()
        state = torch.zeros(3, 4)
        return [torch.as_tensor(function(torch.randn(3, 4), state)) for _ in range(3)], state, torch.rand(1)

    expected = results(WITH_STATE[case])
    assert_same(results(fast := compiled(WITH_STATE[case])), expected)
    assert rlsched.report(fast).served == 2

    torch.compiler.reset()
    monkeypatch.setitem(aten._RULES, "tanh", aten._RULES["sigmoid"])  # Each kernel agrees with its workload.
    with pytest.warns(match="differed from PyTorch's"):
        assert_same(results(fast := compiled(WITH_STATE[case])), expected)
    assert rlsched.report(fast).served == 0


def test_tangents_are_left_to_pytorch():
    model, x = nn.Linear(8, 32).requires_grad_(False), torch.randn(6, 8)
    fast, expected = check(model, batch), torch.func.jvp(model, (x,), (x,))
    with forward_ad.dual_level():
        assert_same(tuple(forward_ad.unpack_dual(fast(forward_ad.make_dual(x, x)))), expected)
    inside = compiled(lambda x: torch.func.jvp(model, (x,), (x,)))
    with pytest.warns(match="forward-mode"):
        assert_same([inside(x), inside(x)], [expected] * 2)


def test_an_offset_from_the_start_of_a_storage():
    def function(x):
        return x.as_strided((2, 3), (3, 1), 5).exp()

    fast, whole = compiled(function), torch.randn(20)
    with pytest.warns(match="storage_offset"):
        for start in (0, 0, 4):
            assert_same(fast(whole[start : start + 12]), function(whole[start : start + 12]))


@pytest.mark.slow
def test_a_damaged_or_unwritable_cache_never_stops_a_model(monkeypatch):
    def served():
        torch.compiler.reset()
        return rlsched.report(check(nn.Softmax(1), batch)).served

    served()
    path, twin = home().glob("models/*.json")  # One is for any number of threads.
    whole = json.loads(text := path.read_text())
    fields = [{"trace": [["explode"]]}, {"trace": 5}, {"trials": "many"}, {"before": "1", "after": 2}]
    for damaged in ["", text[:40], *(json.dumps(whole | {"verdict": whole["verdict"] | own}) for own in fields)]:
        path.write_text(damaged)
        twin.write_text(damaged)
        assert served() == 2 and path.read_text() == text
    monkeypatch.setenv("RLSCHED_HOME", str(path / "in a file"))
    assert served() == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [({"trails": 1}, "did you mean 'trials'"), ({"seconds": 0}, "leaves no time"), ({"freeze": "no"}, "True or False")],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        compiled(network(), **options)(*batch())


def test_a_spent_budget_leaves_the_rest_to_pytorch():
    check(network(), batch, trials=8, seconds=1e-3)
    assert {row.reason for row in rlsched.report().rows} == {"the budget of seconds ran out first"}


SECOND_PROCESS = """
import torch
from tests.graph.test_real_use import batch, check, network, rlsched
check(network(), batch, trials=3)
print(rlsched.report().measured, [(row.before, row.after) for row in rlsched.report().rows])
"""


@pytest.mark.alone
def test_verdicts_are_timed_stored_and_obeyed(planned):
    check(network(), batch, trials=3)
    report = rlsched.report()
    assert report.measured >= 3 and all(row.before > 0 < row.after for row in report.rows)
    said = subprocess.check_output([sys.executable, "-c", SECOND_PROCESS], cwd=ROOT, text=True)
    assert said == f"0 {[(row.before, row.after) for row in report.rows]}\n"

    for slower, digest, is_planned in [(2, {}, False), (0.5, {}, True), (0.5, {"digest": "of other code"}, None)]:
        for path in home().glob("models/*.json"):
            data = json.loads(path.read_text())
            path.write_text(
                json.dumps({**data, "verdict": {**data["verdict"], "before": 1.0, "after": slower, **digest}})
            )
        torch.compiler.reset()
        planned.clear()
        check(network(), batch, trials=3)
        assert (rlsched.report().rows[0].before == 1) == (not digest)
        assert digest or bool(planned) == is_planned


def test_a_graph_that_cannot_be_traced_leaves_pytorchs_modes_as_they_were():
    def function(x):
        with torch.autocast("cpu", enabled=False):
            return torch.view_as_real(torch.view_as_complex(x.view(-1, 2))).exp()

    with pytest.warns(match="view_as_complex"):
        assert_same(compiled(function)(*(inputs := batch())), function(*inputs))
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.tanh() @ x.T).fill_diagonal_(0) + 1,
        lambda x: (torch.einsum("ij->ji", x.sin()), torch.einsum("ij->ji", x.cos()).relu_()),
        lambda x: (torch.native_dropout(x, 0.5, False)[0].add_(1), x),
        lambda x: torch.add(x.exp(), 1, out=torch.empty_like(x)).sin(),
    ],
)
def test_operators_whose_results_are_views_or_are_not(function):
    check(function, batch)
