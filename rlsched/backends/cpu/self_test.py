"""Trying an intrinsic on this CPU, in a process of its own: a wrong one can kill whatever builds or runs it."""

import functools
import os
import pickle
import subprocess
import sys

import numpy as np

from rlsched.backends import cpu
from rlsched.ir.dtypes import is_float, whole_numbers
from rlsched.ir.reference import evaluate
from rlsched.ir.workload import Graph
from rlsched.lower import lower
from rlsched.schedule import Schedule, reorder, split, unroll, vectorize
from rlsched.targets import INTRINSICS, CpuTarget, Intrinsic

_SECONDS = 60


def usable_intrinsics(target: CpuTarget) -> list[Intrinsic]:
    """Those that the target has. Each still has to pass `works`, which may start a process."""
    return [own for own in INTRINSICS.values() if own.runs_on(target)]


@functools.cache
def works(intrinsic: Intrinsic, target: CpuTarget) -> bool:
    if intrinsic.is_proven or not target.runnable:
        return intrinsic.is_proven
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command, request = [sys.executable, "-P", "-m", __name__], pickle.dumps((intrinsic, target))
    try:
        done = subprocess.run(command, input=request, env=environment, capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return not done.returncode


def example(intrinsic: Intrinsic) -> Schedule:
    """A matrix product of a few tiles of the intrinsic, with a tail along each axis."""
    *_, rows, columns, depth = 2, *(axis.extent for axis in intrinsic.stage.all_axes)
    shape, length, g = (2 * rows + 1, 2 * columns + 3), 3 * depth + 1, Graph()
    a, b = (g.input((size, length), own.dtype) for size, own in zip(shape, intrinsic.operands, strict=True))
    schedule = Schedule.of(g.workload(g.reduce("sum", shape, (length,), lambda i, j, k: a[i, k] * b[j, k])))
    for axis, size in zip("ijk", (rows, columns, depth), strict=True):
        schedule = split(schedule, "out0", axis, (None, size))
    schedule = reorder(schedule, "out0", ["i.0", "j.0", "k.0", "k.1", "i.1", "j.1"])
    schedule = vectorize(unroll(unroll(schedule, "out0", "k.1"), "out0", "i.1"), "out0", "j.1")
    return schedule.after(("tensorize", "out0", intrinsic.name), schedule.nests["out0"]._replace(intrinsic=intrinsic))


def exact_inputs(schedule: Schedule) -> list[np.ndarray]:
    """Whole numbers, whose sums are exact in any order. Half are at an end of their range, to show saturation."""
    random, arrays = np.random.default_rng(0), []
    for buffer in schedule.workload.inputs:
        low, high = (-64, 64) if is_float(buffer.dtype) else whole_numbers(buffer.dtype)
        half = (high - low) // 2
        arrays.append(random.integers(low - half, high + half, buffer.shape).clip(low, high).astype(buffer.dtype))
    return arrays


def _is_right(intrinsic: Intrinsic, target: CpuTarget) -> bool:
    inputs = exact_inputs(schedule := example(intrinsic))
    (expected,) = evaluate(schedule.workload, inputs, rounded=True)
    arrays = [*inputs, np.zeros_like(expected)]
    cpu.Executable(cpu.build(lower(schedule, target), target), target).run([own.ctypes.data for own in arrays])
    return np.array_equal(arrays[-1], expected)


if __name__ == "__main__":
    sys.exit(not _is_right(*pickle.load(sys.stdin.buffer)))
