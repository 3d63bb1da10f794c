"""Everything that needs a device, on a fake CuPy. Its clock is simulated, and says nothing about speed."""

import contextlib
import dataclasses
import functools
import gc
import importlib.util
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import rlsched
from rlsched import Builder, Error, Graph, Kernel, Runner, backends, targets
from rlsched.backends.artifact import Artifact, Launch
from rlsched.backends.cuda import CALLERS_ALLOCATOR
from rlsched.cli.inspect import doctor
from rlsched.measure import locks, workers
from rlsched.schedule import Schedule
from rlsched.targets import cuda
from tests.backends.cuda.compiled import needs_nvrtc
from tests.backends.cuda.emulator import as_library, runtime
from tests.backends.cuda.schedules import LARGE_TILE, guided

FAKE = Path(__file__).parent / "fake"
GPU = dataclasses.replace(targets.resolve("cuda:sm_90"), model="fake", device=0)

DRIVER = {"cuDeviceGetCount": 2, "cuDriverGetVersion": 12080, "cuDeviceGetAttribute": 3}

g = Graph()
a, b = g.input((1024,)), g.input((1024,))
ADD = g.workload(g.compute((1024,), lambda i: a[i] + b[i]), constants=[1])


def artifact(*launches, folded=(), scratch=()):
    """Each launch is a fake kernel's name, whether it is set-up, and its arguments."""
    steps = tuple(Launch(name, is_setup, (1, 1, 1), (1, 1, 1), 0, arguments) for name, is_setup, arguments in launches)
    return Artifact(str(launches), b"", folded, scratch, steps)


GOOD = artifact(("add", False, (0, 1, 2)))
PACKED = artifact(("copy", True, (1, 3)), ("add", False, (0, 3, 2)), folded=(4096,))
STAGED = artifact(("copy", False, (1, 3)), ("add", False, (0, 3, 2)), scratch=(4096,))


@pytest.fixture
def runner(request, monkeypatch):
    monkeypatch.syspath_prepend(FAKE)  # Workers inherit the path.
    with contextlib.closing(Runner(**getattr(request, "param", {}))) as runner:
        yield runner


@pytest.fixture
def cupy(monkeypatch):
    """Two fake devices, in this process and in its workers."""
    spec = importlib.util.spec_from_file_location("cupy", FAKE / "cupy.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.syspath_prepend(FAKE)
    monkeypatch.setattr(cuda, "_ask_driver", lambda function, *_: DRIVER[function])
    for cached in (cuda.device_count, cuda._describe):
        cached.cache_clear()
    yield module
    for cached in (cuda.device_count, cuda._describe):
        cached.cache_clear()


@pytest.fixture
def emulated(cupy, monkeypatch):
    """The default workers compile with NVRTC as ever, and then run the same source in the emulator."""
    builder, runner = Builder(export=functools.partial(as_library, runtime_object=runtime())), Runner()
    monkeypatch.setitem(workers._LOCAL, os.getpid(), (builder, runner))
    with contextlib.closing(builder), contextlib.closing(runner):
        yield cupy


def test_limits_are_read_from_the_device(cupy):
    first, second = targets.resolve("auto"), targets.resolve("cuda:1")
    assert first == targets.resolve("cuda") == targets.resolve("cuda:0")
    assert (second.device, second.arch, second.multiprocessors, second.max_shared_bytes) == (1, "sm_89", 21, 99 << 10)
    assert first.key != second.key
    with pytest.raises(Error, match="choose from 0 to 1"):
        targets.resolve("cuda:2")


def test_a_device_that_cupy_cannot_open_names_the_extra_for_its_driver(cupy, monkeypatch):
    def refuse(number):
        raise cupy.CUDARuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceProperties", refuse)
    with pytest.raises(Error, match=r"InsufficientDriver.*install rlsched\[cuda12\]"):
        targets.resolve("cuda")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(Error, match=r'install rlsched\[cuda12\], or use target="cpu"'):
        targets.resolve("auto")


@needs_nvrtc
def test_tuning_saving_and_calling_generated_kernels(emulated, tmp_path):
    g = Graph()
    x, w = g.input((9, 40)), g.input((40, 12))
    scale = g.reduce("max", (12,), (40,), lambda j, k: w[k, j])
    y = g.reduce("sum", (9, 12), (40,), lambda i, j, k: x[i, k] * w[k, j])
    total = g.reduce("sum", (), (9, 12), lambda k, r: y[k, r] * scale[r])
    kernel = rlsched.tune(g.workload(y, total, constants=[1]), target="cuda", trials=4)
    assert [kernel.report[key] for key in ("target", "guide", "trials", "failed")] == ["cuda:0", "analytic prior", 4, 0]
    kernel.save(tmp_path / "k.json")
    x, w = (np.random.default_rng(0).integers(-4, 5, shape).astype(np.float32) for shape in (x.shape, w.shape))
    for own in (kernel, rlsched.load(tmp_path / "k.json")):
        y, total = own(emulated.asarray(x), emulated.asarray(w))
        np.testing.assert_array_equal(y, x @ w)
        assert total == (x @ w * w.max(0)).sum()


@needs_nvrtc
def test_a_range_is_tuned_and_called_with_its_sizes(emulated):
    kernel = rlsched.tune("row_sum:m=1..9,n=2..40", target="cuda", trials=1)
    for x in (np.random.default_rng(0).random(shape, np.float32) for shape in ((1, 2), (9, 40), (5, 33))):
        np.testing.assert_allclose(kernel(emulated.asarray(x)), x.sum(1), rtol=1e-5)


@needs_nvrtc
def test_a_launch_asks_for_its_dynamic_shared_memory(emulated):
    kernel = rlsched.build(guided("matmul:m=130,n=132,k=70", **LARGE_TILE), target="cuda")
    assert "extern __shared__" in kernel.source
    a, b = emulated.asarray(np.ones((130, 70), np.float32)), emulated.asarray(np.ones((70, 132), np.float32))
    assert (kernel(a, b) == 70).all()


@needs_nvrtc
def test_training_on_a_device_gives_a_policy_for_an_absent_one(emulated, tmp_path):
    run = rlsched.train(tmp_path / "run", ["row_sum:m=4,n=8"], target="cuda", minutes=0.01)
    assert run.figures["records"] >= 4
    assert not any(count for tag, count in run.figures.items() if tag.startswith("failures/"))
    kernel = rlsched.tune("softmax:m=64,n=64", target="cuda:sm_90", trials=0, policy=run.folder)
    assert kernel.report["guide"] == f"policy from {run.folder}"


def test_a_sticky_error_fails_one_kernel_and_the_next_runs_in_a_new_process(runner):
    assert runner.run(GOOD, ADD, GPU) == pytest.approx(20e-6)
    first = runner.warm_up(GPU).process
    failure = runner.run(artifact(("add", False, (0, 1, 2)), ("fault", False, ())), ADD, GPU)
    assert failure.kind == "run error"
    assert "cudaErrorIllegalAddress" in failure.message
    assert first.poll() is not None
    assert runner.run(GOOD, ADD, GPU) == pytest.approx(20e-6)


@pytest.mark.parametrize("runner", [{"timeout": 1}], indirect=True)
def test_a_hang_fails_one_kernel_and_its_worker_is_ended(runner):
    first = runner.warm_up(GPU).process
    assert runner.run(artifact(("hang", False, ())), ADD, GPU).kind == "run timeout"
    assert first.poll() is not None
    runner.timeout = 30
    assert runner.run(GOOD, ADD, GPU) == pytest.approx(20e-6)


def test_a_launch_that_is_refused_fails_one_kernel(runner):
    too_wide = dataclasses.replace(GOOD, launches=(GOOD.launches[0]._replace(block=(2048,)),))
    assert "INVALID_VALUE" in runner.run(too_wide, ADD, GPU).message
    assert runner.run(GOOD, ADD, GPU) == pytest.approx(20e-6)


@pytest.mark.parametrize("runner", [{}, {"flush_cache": True}], indirect=True)
def test_the_time_is_that_of_one_call_without_set_up_or_flushing(runner):
    assert runner.compare([GOOD, PACKED, STAGED], ADD, GPU) == pytest.approx([20e-6, 20e-6, 40e-6])


@pytest.mark.parametrize("whole", [PACKED, STAGED], ids=["folded", "scratch"])
def test_values_left_in_the_memory_pool_do_not_stand_in_for_missing_work(runner, whole):
    assert runner.check(whole, ADD, GPU) is None
    assert runner.check(dataclasses.replace(whole, launches=whole.launches[1:]), ADD, GPU).kind == "wrong result"


def test_a_captured_graph_keeps_its_scratch(cupy):
    arrays = [cupy.asarray(np.full(1024, value, np.float32)) for value in (1, 2, 0)]
    executable, stream = backends.load(STAGED, GPU), cupy.cuda.Stream(non_blocking=True).use()
    stream.begin_capture()
    executable.run([array.data.ptr for array in arrays])
    graph, later = stream.end_capture(), cupy.cuda.alloc(4096)
    graph.launch(stream)
    assert (arrays[2] == 3).all()
    assert not later._block.any()


def test_a_capture_that_forbids_allocating_takes_the_callers_memory_without_a_warm_up(cupy):
    arrays, graphs_pool = [cupy.asarray(np.full(1024, value, np.float32)) for value in (1, 2, 0)], []

    def allocate(nbytes):
        graphs_pool.append(block := np.zeros(nbytes, np.uint8))
        return block.ctypes.data, block

    stream, token = cupy.cuda.Stream(non_blocking=True).use(), CALLERS_ALLOCATOR.set(allocate)
    stream.begin_capture(is_relaxed=False)
    for own in (STAGED, PACKED):
        backends.load(own, GPU).run([array.data.ptr for array in arrays])
    CALLERS_ALLOCATOR.reset(token)
    stream.end_capture().launch(stream)
    assert (arrays[2] == 3).all()


def test_a_launcher_keeps_the_folded_buffers_that_it_was_made_with(cupy):
    x, w, y = (cupy.asarray(np.full(1024, value, np.float32)) for value in (1, 2, 0))
    executable, addresses = backends.load(PACKED, GPU), [array.data.ptr for array in (x, w, y)]
    executable.setup(addresses)
    launch = executable.launcher(allocate=None)
    w[:] = 5
    executable.setup(addresses)
    executable.setup(addresses)
    launch(0, addresses)
    assert (y == 3).all()


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_replay_sees_new_constants_and_outlives_its_kernel(cupy, is_warm):
    kernel, stream = Kernel(Schedule.of(ADD), GPU, PACKED, None), cupy.cuda.Stream(non_blocking=True).use()
    x, w = (cupy.asarray(np.full(1024, value, np.float32)) for value in (1, 2))
    if is_warm:
        kernel(x, w)
    stream.begin_capture()
    y = kernel(x, w)
    graph = stream.end_capture()
    assert (kernel(x, w) == 3).all()
    del kernel
    gc.collect()
    w[:] = 5
    graph.launch(stream)
    stream.synchronize()
    assert (y == 6).all()


def test_one_stall_of_the_host_is_not_taken_for_the_kernels_time(runner, monkeypatch):
    monkeypatch.setenv("FAKE_CUPY", "stalls")
    assert runner.run(GOOD, ADD, GPU, cutoff=1e-4) == pytest.approx(20e-6)


def test_an_idle_worker_ends_and_the_next_kernel_gets_a_new_one(runner, monkeypatch):
    monkeypatch.setattr("rlsched.measure.runner._IDLE_SECONDS", 0.01)
    first = runner.warm_up(GPU).process
    assert runner.check(GOOD, ADD, GPU) is None
    first.wait(30)
    assert runner.run(GOOD, ADD, GPU) == pytest.approx(20e-6)


def test_a_kernel_waits_while_another_process_has_the_device(runner):
    assert runner.check(GOOD, ADD, GPU) is None
    waiting = threading.Thread(target=runner.check, args=(GOOD, ADD, GPU))
    with locks.exclusive_use(GPU):
        waiting.start()
        waiting.join(0.5)
        assert waiting.is_alive()
    waiting.join(30)
    assert not waiting.is_alive()


def test_a_device_that_admits_one_process_says_so(cupy, runner, monkeypatch, capsys):
    monkeypatch.setenv("FAKE_CUPY", "taken")
    with pytest.raises(Error, match=r"admits one process.*MPS"):
        runner.check(GOOD, ADD, GPU)
    doctor()
    assert "cuda:1 admits one process" in capsys.readouterr().out


def test_a_kernel_takes_cupy_arrays_and_aligns_views_and_refuses_host_arrays(cupy):
    kernel, values = Kernel(Schedule.of(ADD), GPU, PACKED, None), np.arange(2048, dtype=np.float32)
    x, w = cupy.asarray(values)[::2], cupy.asarray(values)[1:1025]
    assert isinstance(kernel(x, w), cupy.ndarray)
    np.testing.assert_array_equal(kernel(x, w), values[::2] + values[1:1025])
    w[:] = 1
    kernel.repack()
    np.testing.assert_array_equal(kernel(x, w), values[::2] + 1)
    with pytest.raises(Error, match="is on the CPU, but the kernel is for cuda:0"):
        kernel(values[:1024], values[:1024])
