"""Threads and processes that time kernels on one device take turns, as each would slow the other's kernels."""

import contextlib
import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

from rlsched.targets import CpuTarget, CudaTarget, Target
from rlsched.targets.threads import usable_cpus

# A process that was suspended during its turn must not hold up the others for ever. On a CPU, a timing that is
# disturbed shows it, so the wait is short, and after one in vain there is none until the lock is found free.
_MOST_GPU_WAIT_SECONDS, _MOST_CPU_WAIT_SECONDS = 60, 5


class _Process:
    def __init__(self) -> None:
        self.lock, self.held, self.waited_in_vain = threading.RLock(), set[str](), False


_THIS = _Process()
os.register_at_fork(after_in_child=_THIS.__init__)  # type: ignore[misc]


@contextlib.contextmanager
def one_thread_at_a_time() -> Iterator[None]:
    """Held by whatever uses or closes workers, which the threads of a process share."""
    with _THIS.lock:
        yield


def exclusive_use(target: Target) -> contextlib.AbstractContextManager[None]:
    """Have the device alone, to time on it. For a CPU, that is each core that this process may use."""
    if isinstance(target, CpuTarget):
        return _locked("cpu", usable_cpus(), fcntl.LOCK_EX)
    return _locked(_name(target), [0], fcntl.LOCK_EX)


def sharing_the_cpu() -> contextlib.AbstractContextManager[None]:
    """For builds and checks, which may run beside one another but not beside a timing."""
    return _locked("cpu", usable_cpus(), fcntl.LOCK_SH)


def _name(target: CudaTarget) -> str:
    """Processes that are shown different sets of GPUs give one GPU different numbers."""
    visible = dict(enumerate(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    return f"cuda-{quote(visible.get(target.device or 0, str(target.device)).strip(), safe='')}"


@contextlib.contextmanager
def _locked(name: str, units: Iterable[int], mode: int) -> Iterator[None]:
    with _THIS.lock, contextlib.ExitStack() as stack:
        if name not in _THIS.held:
            path = Path(tempfile.gettempdir(), f"rlsched-{os.getuid()}-{name}.lock")
            stack.callback(os.close, file := os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
            stack.callback(_THIS.held.discard, name)
            _THIS.held.add(name)
            if name == "cpu":
                _THIS.waited_in_vain = not _take(
                    file, units, mode, 0 if _THIS.waited_in_vain else _MOST_CPU_WAIT_SECONDS
                )
            else:
                _take(file, units, mode, _MOST_GPU_WAIT_SECONDS)
        yield


def _take(file: int, units: Iterable[int], mode: int, seconds: float) -> bool:
    """Each unit has two bytes. Whoever waits for the second holds the first, so that later comers cannot overtake."""
    deadline = time.monotonic() + seconds
    for unit in sorted(units):
        if not (_lock_byte(file, 2 * unit, fcntl.LOCK_EX, deadline) and _lock_byte(file, 2 * unit + 1, mode, deadline)):
            fcntl.lockf(file, fcntl.LOCK_UN)
            return False
        fcntl.lockf(file, fcntl.LOCK_UN, 1, 2 * unit)
    return True


def _lock_byte(file: int, byte: int, mode: int, deadline: float) -> bool:
    patience = max(deadline, time.monotonic() + 0.003)  # Another process may only be passing through.
    while time.monotonic() < patience:
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(file, mode | fcntl.LOCK_NB, 1, byte)
            return True
        time.sleep(0.001)
    return False
