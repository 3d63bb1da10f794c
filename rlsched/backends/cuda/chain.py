"""Running a stretch of a model's kernels with one launch, as a CUDA graph."""

import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlsched.backends.artifact import Artifact, Place
from rlsched.backends.cuda import Executable
from rlsched.errors import Error

_ALIGNMENT = 256  # of each scratch buffer
# Building a graph costs about as much as this many launches of each kernel, so a chain that is run less has none.
_PATIENCE = 2


def scratch_offsets(artifact: Artifact) -> list[int]:
    """Of each scratch buffer in the area that all the kernels of a chain share, and last of its end."""
    return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in artifact.scratch)]


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise Error(f"a CUDA graph failed with {status!r}; an earlier kernel may have faulted")
    return values[0] if values else None


class Chain:
    """Takes the base addresses, and runs the executables in order on CuPy's current stream.

    The addresses and sizes may differ at every call. Only the launches that depend on those that do are updated.
    """

    def __init__(self, calls: Sequence[tuple[Executable, Sequence[Place]]]) -> None:
        import cupy

        self._calls, self._current_stream = calls, cupy.cuda.get_current_stream
        self._lock, self._runs = threading.Lock(), 0
        self._graph: _Graph | None = None

    def __call__(self, bases: Sequence[int]) -> None:
        stream, self._runs = self._current_stream(), self._runs + 1
        # A caller's own capture must record the kernels themselves, and their folds.
        if self._runs < _PATIENCE or stream.is_capturing():
            for executable, places in self._calls:
                executable.run([bases[base] + offset for base, offset in places])
            return
        with self._lock:
            self._graph = self._graph or _Graph(self._calls, bases)
            self._graph.launch(bases, stream.ptr)


class _Graph:
    def __init__(self, calls: Sequence[tuple[Executable, Sequence[Place]]], bases: Sequence[int]) -> None:
        from cuda.bindings import driver

        self._driver, self._bases, launches = driver, list(bases), []
        for executable, given in calls:
            kept = [Place(0, address) for address in executable.folded_addresses]
            places = [*given, *kept, *(Place(1, offset) for offset in scratch_offsets(executable.artifact))]
            launches += [(own, [places[n] for n in own.arguments]) for own in executable.launches]
        every = [place for _, places in launches for place in places]
        self._base_of, self._offsets = np.array(every, np.int64).T
        # The driver takes the address of each argument, and copies the values when it is given a launch.
        self._values = np.array(bases, np.int64)[self._base_of] + self._offsets
        self._pointers = self._values.ctypes.data + 8 * np.arange(len(every), dtype=np.int64)
        self._nodes: list[tuple[Any, Any]] = []
        self._users: list[set[int]] = [set() for _ in bases]  # of each base, among the nodes
        graph, start = _checked(driver.cuGraphCreate(0)), self._pointers.ctypes.data
        weakref.finalize(self, driver.cuGraphDestroy, graph).atexit = False
        for launch, places in launches:
            node = driver.CUDA_KERNEL_NODE_PARAMS()
            node.func, node.sharedMemBytes, node.kernelParams = launch.function.ptr, launch.shared_bytes, start
            (node.gridDimX, node.gridDimY, node.gridDimZ), start = launch.grid, start + 8 * len(places)
            node.blockDimX, node.blockDimY, node.blockDimZ = launch.block
            for base, _ in places:
                self._users[base].add(len(self._nodes))
            before = [handle for handle, _ in self._nodes[-1:]]
            self._nodes.append((_checked(driver.cuGraphAddKernelNode(graph, before, len(before), node)), node))
        self._ready = _checked(driver.cuGraphInstantiate(graph, 0))
        weakref.finalize(self, driver.cuGraphExecDestroy, self._ready).atexit = False

    def launch(self, bases: Sequence[int], stream: int) -> None:
        if moved := [users for users, old, new in zip(self._users, self._bases, bases, strict=True) if old != new]:
            np.add(np.array(bases, np.int64)[self._base_of], self._offsets, out=self._values)
            self._bases = [-1] * len(bases)  # An interrupt must not leave some nodes behind for good.
            for n in set().union(*moved):
                _checked(self._driver.cuGraphExecKernelNodeSetParams(self._ready, *self._nodes[n]))
            self._bases = list(bases)
        _checked(self._driver.cuGraphLaunch(self._ready, stream))
