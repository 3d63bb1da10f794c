"""A stretch of kernels as a CUDA graph, on a fake CuPy and a driver that keeps the real one's rules."""

import collections
import ctypes
import gc

import numpy as np
import pytest

from rlsched import backends
from rlsched.backends.artifact import Place
from tests.backends.cuda import test_fake_device as fake

driver = pytest.importorskip("cuda.bindings.driver")
cupy = fake.cupy


@pytest.fixture
def calls(cupy, monkeypatch):
    """Counts the driver's calls. Like it, the fake copies a node's arguments when it is given them."""
    counts, functions = collections.Counter(), {}

    def copied(node):
        function = functions[int(node.func)]
        count = cupy.KERNELS[function._name].__code__.co_argcount
        pointers = (ctypes.c_void_p * count).from_address(int(node.kernelParams))
        arguments = tuple(ctypes.c_int64.from_address(own).value for own in pointers)
        return lambda: function((node.gridDimX,), (node.blockDimX,), arguments)

    def add(graph, before, count, node):
        assert before == list(range(len(graph)))[-1:] and count == len(before)
        graph.append(copied(node))
        return len(graph) - 1

    def numbered(executable):
        for launch in executable.launches:
            functions[id(launch.function)], launch.function.ptr = launch.function, id(launch.function)
        return executable

    for name, work in {
        "Create": lambda _: [],
        "AddKernelNode": add,
        "Instantiate": lambda graph, _: list(graph),
        "ExecKernelNodeSetParams": lambda ready, handle, node: ready.__setitem__(handle, copied(node)),
        "Launch": lambda ready, _: [node() for node in ready],
        "Destroy": list.clear,
        "ExecDestroy": list.clear,
    }.items():
        monkeypatch.setattr(
            driver, f"cuGraph{name}", lambda *given, n=name, w=work: (counts.update([n]) or 0, w(*given))
        )
    load = backends.load
    monkeypatch.setattr(backends, "load", lambda *given: numbered(load(*given)))
    return counts


def test_it_is_one_launch_and_updates_only_what_has_moved(calls):
    w, arena = np.arange(1024, dtype="float32"), np.zeros(4 << 10, "float32")
    packed, staged = (backends.load(own, fake.GPU) for own in (fake.PACKED, fake.STAGED))
    packed.setup([0, w.ctypes.data, 0])
    weight, middle = Place(0, w.ctypes.data), Place(1, backends.scratch_bytes(fake.STAGED, fake.GPU))
    chain = backends.chain([(packed, [Place(2, 0), weight, middle]), (staged, [middle, weight, Place(3, 0)])], fake.GPU)

    def run(x, y):
        calls.clear()
        y.fill(0)
        chain([0, arena.ctypes.data, x.ctypes.data, y.ctypes.data])
        assert np.array_equal(y, x + 2 * w)
        return dict(calls)

    x, y, other = np.random.default_rng(0).integers(9, size=(3, 1024)).astype("float32")
    assert run(x, y) == {}
    assert run(x, y) == {"Create": 1, "AddKernelNode": 3, "Instantiate": 1, "Launch": 1}
    assert run(x, y) == {"Launch": 1}
    assert run(other, y) == run(other, x) == {"ExecKernelNodeSetParams": 1, "Launch": 1}
    arena = arena.copy()
    assert run(other, x) == {"ExecKernelNodeSetParams": 3, "Launch": 1}
    calls.clear()
    chain = None
    gc.collect()
    assert calls == {"Destroy": 1, "ExecDestroy": 1}
