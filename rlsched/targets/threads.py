"""How many threads and processes to run, given the CPU affinity, OpenMP's binding and a container's quota."""

import contextlib
import ctypes
import ctypes.util
import functools
import importlib.util
import math
import os
import sys
from pathlib import Path

from rlsched.errors import Error

SYSFS = Path("/sys/devices/system/cpu")
# Below this many points, waking the other threads usually costs more than they give.
WORTH_THREADS = 1 << 16
_BINDINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
_LIMITS = ("OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "MKL_NUM_THREADS")  # PyTorch follows the last one too.


@functools.cache
def openmp() -> ctypes.CDLL:
    """Load the OpenMP runtime, preferring torch's copy without importing torch.

    Two runtimes would each keep a pool of spinning threads, and slow one another.
    """
    torch = importlib.util.find_spec("torch")
    folder = Path(torch.origin).parent if torch and torch.origin else None
    bundled = [*folder.glob("lib/libgomp*.so*"), *folder.parent.glob("torch.libs/libgomp*.so*")] if folder else []
    path = str(bundled[0]) if bundled else ctypes.util.find_library("gomp")
    if path is None:
        raise Error("no OpenMP runtime was found; install libgomp, or a build of torch that carries it")
    return ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)


def usable_cpus() -> frozenset[int]:
    """The CPUs that this process may use.

    With binding on, OpenMP pins the main thread as it loads, so its places are read in place of the affinity.
    """
    cpus: set[int] = set()
    for place in range(openmp().omp_get_num_places() if any(name in os.environ for name in _BINDINGS) else 0):
        ids = (ctypes.c_int * openmp().omp_get_place_num_procs(place))()
        openmp().omp_get_place_proc_ids(place, ids)
        cpus.update(ids)
    # GOMP_CPU_AFFINITY may list CPUs that do not exist.
    return frozenset({cpu for cpu in cpus if cpu < os.sysconf("SC_NPROCESSORS_CONF")} or os.sched_getaffinity(0))


def process_count() -> int:
    """How many processes can be busy at once."""
    return max(1, int(min(len(usable_cpus()), _quota())))


def thread_count() -> int:
    """The threads of a kernel: one for each physical core, since two on one core share its FMA units."""
    asked = [os.environ.get(name, "").partition(",")[0].strip() for name in _LIMITS]
    limits = [int(text) for text in asked if text.isdecimal() and int(text)]
    if torch := sys.modules.get("torch"):
        limits.append(torch.get_num_threads())
    return min(_cores(usable_cpus()), process_count(), *limits)


def _cores(cpus: frozenset[int]) -> int:
    return len(set(map(siblings_of, cpus)))


@functools.cache
def siblings_of(cpu: int) -> frozenset[int]:
    """The CPUs of one physical core."""
    path = SYSFS / f"cpu{cpu}/topology/thread_siblings_list"
    ranges = [part.split("-") for part in path.read_text().split(",")] if path.exists() else [[str(cpu)]]
    return frozenset(own for ends in ranges for own in range(int(ends[0]), int(ends[-1]) + 1))


@functools.cache
def _quota(root: Path = Path("/")) -> float:
    """The CPUs' worth of time that this process's cgroup, and each one above it, allows."""
    folders: list[Path] = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):  # Version 2, or version 1.
                mount, group = root / "sys/fs/cgroup" / ("cpu" if controllers else ""), Path(name.lstrip("/"))
                folders += [mount / own for own in (group, *group.parents)]
    quota = math.inf
    for folder in folders:
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                allowed, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                quota = min(quota, allowed / period if allowed > 0 else math.inf)
    return quota
