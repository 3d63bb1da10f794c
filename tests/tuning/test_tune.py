"""`rlsched.tune`, as users call it."""

import contextlib
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import rlsched
from rlsched import Builder, Error, Graph, Runner, backends, targets
from rlsched.measure.records import Records
from rlsched.schedule import split

SPEC = "matmul:m=24,n=40,k=16"


def tune(*arguments, **options):
    return rlsched.tune(*arguments, **{"target": "cpu", "trials": 3, "strategy": "random", **options})


def stored():
    with contextlib.closing(Records()) as records:
        return [record for pair in records.contents() for record in records.find(*pair)]


def multiplies(kernel):
    a, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(24, 16), (16, 40)])
    return np.allclose(kernel(a, b), a @ b, atol=1e-4)


def script(tmp_path, text):
    (tmp_path / "script.py").write_text(text)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


FUNCTIONS = {
    "matmul": (torch.matmul, [(31, 17), (17, 43)]),
    "bmm": (torch.bmm, [(3, 9, 20), (3, 20, 18)]),
    "linear": (lambda x, w, b: F.relu(F.linear(x, w, b)), [(7, 33), (19, 33), (19,)]),
    "row sum": (lambda x: x.sum(1), [(11, 301)]),
    "module": (torch.nn.Sequential(torch.nn.Linear(12, 20), torch.nn.ReLU(), torch.nn.Linear(20, 5)), [(6, 12)]),
    "outputs": (lambda x, y: (x + y, [x.amax(0), x > y]), [(5, 21), (5, 21)]),
}


@torch.no_grad()
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_torch_function_becomes_a_kernel_with_the_same_result(name):
    fn, shapes = FUNCTIONS[name]
    torch.manual_seed(0)
    kernel = rlsched.tune(fn, tuple(map(torch.zeros, shapes)), trials=3)
    inputs = tuple(map(torch.randn, shapes))
    assert_close(kernel(*inputs), fn(*inputs), rtol=1e-4, atol=1e-4)
    assert kernel.report["failed"] == 0
    assert 1 <= kernel.report["trials"] == len(stored()) <= 3
    assert [record.retimed for record in stored() if record.retimed] == [kernel.latency]
    assert "@rlsched_run" in kernel.source


def test_a_graph_sums_120_ones_on_every_call():
    g = Graph()
    x = g.input((120,))
    kernel, ones = tune(g.workload(g.reduce("sum", (), (120,), lambda k: x[k]))), np.ones(120, np.float32)
    assert [float(kernel(ones)), float(kernel(ones))] == [120, 120]
    assert (ones == 1).all()


@pytest.mark.parametrize("strategy", ["policy", "evolutionary", "random"])
def test_each_strategy_spends_its_trials_on_a_spec_string(strategy):
    kernel = tune(SPEC, strategy=strategy, trials=6)
    assert (kernel.report["trials"], kernel.report["failed"]) == (6, 0)
    assert multiplies(kernel)


def test_stored_trials_count_and_only_the_rest_are_measured():
    kernels = [tune(SPEC, trials=trials) for trials in (3, 5, 5, 2, 0)]
    assert [(k.report["trials"], k.report["measured"]) for k in kernels] == [(3, 3), (5, 2), (5, 0), (5, 0), (0, 0)]
    assert kernels[4].source == kernels[3].source
    assert all(map(multiplies, kernels))


def test_zero_trials_time_nothing():
    with contextlib.closing(Runner(evaluate=lambda run: os.abort())) as runner:
        kernel = rlsched.tune(SPEC, target="cpu", trials=0, runner=runner)
    assert (kernel.latency, stored()) == (None, [])
    assert "never timed" in repr(kernel)
    assert multiplies(kernel)


def test_seconds_end_the_search_with_a_kernel():
    kernel = tune(SPEC, trials=1000, seconds=1e-6)
    assert kernel.report["trials"] == 1
    assert multiplies(kernel)


def test_one_failing_candidate_is_recorded_and_the_search_goes_on():
    calls = []

    def export(artifact):
        calls.append(artifact)
        return artifact if len(calls) != 2 else 1 / 0

    with contextlib.closing(Builder(workers=1, export=export)) as builder:
        kernel = tune(SPEC, trials=5, builder=builder)
    assert (kernel.report["trials"], kernel.report["failures"]) == (5, {"build error": 1})
    assert [r.failure.message for r in stored() if r.failure] == ["ZeroDivisionError: division by zero"]
    assert multiplies(kernel)


def test_a_compiler_that_always_fails_ends_the_search_early_with_its_cause(tmp_path):
    def build(schedule, target, constants):
        if not (tmp_path / "mended").exists():
            raise OSError("no compiler")
        return backends.build(schedule, target)

    with contextlib.closing(Builder(workers=2, build=build)) as builder:
        with pytest.raises(Error, match=r"\(\d+ x build error\).*OSError: no compiler"):
            tune("matmul:m=8,n=8,k=8", trials=1000, builder=builder)
        assert len(stored()) <= 16
        with pytest.raises(Error, match=r"build error.*OSError: no compiler"):
            tune("matmul:m=8,n=8,k=8", trials=0, builder=builder)
        (tmp_path / "mended").touch()
        assert tune("matmul:m=8,n=8,k=8", builder=builder).report["failed"] == 0


def test_the_values_of_constants_reach_the_build_hook(tmp_path):
    def build(schedule, target, constants):
        (tmp_path / "seen").write_text(str({name: value.tolist() for name, value in constants.items()}))
        return backends.build(schedule, target)

    with contextlib.closing(Builder(build=build)) as builder:
        tune(torch.add, (torch.zeros(2), torch.tensor([3.0, 4.0])), constants=[1], trials=0, builder=builder)
    assert (tmp_path / "seen").read_text() == "{'in1': [3.0, 4.0]}"


def test_trials_stored_without_a_rule_do_not_use_up_the_budget_of_a_search_with_it():
    def halves(schedule, stage, choose):
        return split(schedule, stage, "i", (2, None))

    tune(SPEC, trials=1)
    kernel = tune(SPEC, trials=1, rules=[halves])
    assert kernel.report["measured"] == 1 and ("split", "out0", "i", (2, None)) in kernel.schedule.trace


def test_a_strategy_cannot_get_a_rejected_schedule_measured():
    def no_copies(schedule, target):
        if "in1_copy" in schedule.nests:
            raise rlsched.ScheduleError("no copies")
        return schedule

    class Careless:
        def propose(self, start, session, count, random):
            return [start.space.complete({"out0.pack.in1": "whole"}), start.space.default]

    kernel = tune(SPEC, trials=2, strategy=Careless(), postprocessors=[no_copies])
    assert kernel.report["trials"] == 1 and "in1_copy" not in kernel.schedule.nests


def test_trials_with_a_pass_are_stored_apart():
    passes = [(2, lambda program: program)]
    assert [tune(SPEC, passes=given).report["measured"] for given in ((), passes, passes, ())] == [3, 3, 0, 0]


def test_ctrl_c_keeps_the_trials_and_leaves_the_workers_usable():
    def progress(done):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(SPEC, trials=6, progress=progress)
    kernel = tune(SPEC, trials=6)
    assert (kernel.report["trials"], kernel.report["measured"]) == (6, 4)
    assert multiplies(kernel)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": -1}, "trials=-1"),
        ({"trials": 2.5}, "trials=2.5"),
        ({"seconds": 0}, "seconds=0"),
        ({"target": "cpuu"}, "did you mean 'cpu'"),
        ({"target": "cuda:sm_90"}, "trials=0 gives its source"),
        ({"strategy": "randon"}, "did you mean 'random'"),
        ({"strategy": "policy", "policy": "no/such/run"}, "no training run in no/such/run.*rlsched train"),
        ({"constants": [2]}, "positions of inputs"),
        ({"passes": [(-1, print)]}, "not a phase"),
        ({"runner": "local"}, "not a runner"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(Error, match=message):
        tune(SPEC, **options)


@pytest.mark.skipif(targets.device_count() > 0, reason="there is a CUDA device")
def test_cuda_without_a_device_is_explained():
    with pytest.raises(Error, match=r'no CUDA device was found; use target="cpu"'):
        tune(SPEC, target="cuda")


def test_an_absent_gpu_gives_source_without_cupy(tmp_path):
    printed = script(
        tmp_path,
        f"""
import sys
sys.modules["cupy"] = None
import numpy, rlsched
kernel = rlsched.tune("{SPEC}", target="cuda:sm_90", trials=0, strategy="random", passes=[(3, lambda p: p)])
kernel.save("k.json")
loaded = rlsched.load("k.json", target="cuda:sm_90", passes=[(3, lambda p: p)])
print("__global__" in kernel.source, kernel.latency, loaded.source == kernel.source)
try:
    kernel(numpy.ones((24, 16), "float32"), numpy.ones((16, 40), "float32"))
except rlsched.Error as error:
    print(error)
""",
    )
    assert printed[0] == "True None True"
    assert printed[1].startswith("cuda:sm_90 is not a device of this machine")


def test_a_script_without_a_main_guard_and_its_daemonic_child(tmp_path):
    printed = script(
        tmp_path,
        """
import multiprocessing, numpy, rlsched

class Clock:
    def __call__(self, run):
        return [0.25]

def keep(artifact):
    return artifact

def work(n, **options):
    kernel = rlsched.tune(f"row_sum:m=1,n={n}", target="cpu:threads=1", trials=1, strategy="random", **options)
    print(kernel(numpy.ones((1, n), "float32"))[0], kernel.latency == 0.25, flush=True)

work(10, builder=rlsched.Builder(export=keep), runner=rlsched.Runner(evaluate=Clock()))
work(20)
child = multiprocessing.get_context("fork").Process(target=work, args=(30,), daemon=True)
child.start()
child.join()
work(40)
""",
    )
    assert printed == ["10.0 True", "20.0 False", "30.0 False", "40.0 False"]


def test_seconds_bound_slow_timings_and_builds_that_hang(tmp_path):
    """Counted in calls: each outlasts the whole budget, so only the first may be made."""

    def slowly(log, seconds, result):
        with open(tmp_path / log, "a") as file:
            file.write("x")
        time.sleep(seconds)
        return result

    options = {"target": "cpu", "strategy": "random", "trials": 50, "seconds": 0.3}
    with contextlib.closing(rlsched.Runner(evaluate=lambda run: slowly("timed", 1, [0.25]))) as runner:
        assert rlsched.tune("matmul:m=40,n=40,k=40", runner=runner, **options).latency == 0.25
    builder = rlsched.Builder(workers=1, timeout=0.5, export=lambda artifact: slowly("built", 60, artifact))
    with contextlib.closing(builder), pytest.raises(rlsched.Error, match=r"\(1 x build timeout\)"):
        rlsched.tune("matmul:m=40,n=40,k=40", builder=builder, **options)
    assert (tmp_path / "timed").read_text() == "x"


def test_the_packages_policy_guides_by_default_without_importing_torch():
    script = "import rlsched, sys; k = rlsched.tune('softmax:m=9,n=50', target='cpu', trials=2)"
    script += "; print(k.report['guide'], 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "the package's policy False\n"


def test_greedy_takes_the_likeliest_moves_whatever_the_seed_and_the_store():
    first = tune(SPEC, strategy="greedy", trials=0)
    tune(SPEC, trials=6)
    again = tune(SPEC, strategy="greedy", trials=0, seed=5)
    timed = tune(SPEC, strategy="greedy")
    assert multiplies(first) and again.schedule == timed.schedule == first.schedule
    assert timed.latency > 0 and timed.report["guide"] == timed.report["strategy"]


def test_the_analytic_policy_is_the_formula_unless_a_folder_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert tune(SPEC, strategy="policy", policy="analytic", trials=0).report["guide"] == "analytic prior"
    (tmp_path / "analytic").mkdir()
    with pytest.raises(Error, match="no training run in analytic"):
        tune(SPEC, strategy="policy", policy="analytic", trials=0)


@pytest.mark.parametrize("strategy", ["policy", "evolutionary"])
def test_a_users_cost_model_ranks_the_candidates(strategy):
    def steps(power):
        def predict(schedules, target):
            return [len(schedule.trace) ** power for schedule in schedules]

        return len(tune(SPEC, strategy=strategy, cost_model=predict, trials=0).schedule.trace)

    assert steps(1.0) < steps(-1.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost_model": 3}, "cannot be called"),
        ({"cost_model": lambda schedules, target: [0] * len(schedules)}, "above zero"),
        ({"cost_model": lambda schedules, target: 1.0}, "each schedule's seconds"),
        ({"cost_model": print, "strategy": "random"}, "ranks nothing"),
    ],
)
def test_a_mistake_in_a_cost_model_is_explained(options, message):
    with pytest.raises(Error, match=message):
        tune(SPEC, **{"strategy": "policy", **options})
