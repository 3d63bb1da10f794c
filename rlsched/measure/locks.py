"""Device locks, so that the threads and processes that time kernels on one device do not slow one another's."""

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

# Waits are bounded, so that a process suspended while it holds a lock cannot block the others for ever. A disturbed CPU
# timing is detected anyway, so that wait is short, and after one timeout it is skipped until the lock is free.
_MOST_GPU_WAIT_SECONDS, _MOST_CPU_WAIT_SECONDS = 60, 5


class _Process:
    def __init__(self) -> None:
        self.lock, self.held, self.waited_in_vain = threading.RLock(), set[str](), False


_THIS = _Process()
os.register_at_fork(after_in_child=_THIS.__init__)  # type: ignore[misc]


@contextlib.contextmanager
def one_thread_at_a_time() -> Iterator[None]:
    """A lock for any code that uses or closes workers, since the threads of a process share them."""
    with _THIS.lock:
        yield


@contextlib.contextmanager
def if_no_other_thread() -> Iterator[bool]:
    """The same lock, without waiting. It gives whether the lock was taken."""
    with contextlib.ExitStack() as stack:
        if is_taken := (lock := _THIS.lock).acquire(blocking=False):
            stack.callback(lock.release)
        yield is_taken


def exclusive_use(
    target: Target, cpus: Iterable[int] | None = None, seconds: float | None = None
) -> contextlib.AbstractContextManager[None]:
    """Lock the device for a timing. For a CPU, that locks `cpus`, or each that this process may use.

    `seconds` is the longest wait, in place of the usual one.
    """
    if isinstance(target, CpuTarget):
        return _locked("cpu", cpus or usable_cpus(), fcntl.LOCK_EX, seconds)
    return _locked(_name(target), [0], fcntl.LOCK_EX, seconds)


def sharing_the_cpu(
    cpus: Iterable[int] | None = None, seconds: float | None = None
) -> contextlib.AbstractContextManager[None]:
    """A shared lock for builds and checks, which may run beside one another but not beside a timing."""
    return _locked("cpu", cpus or usable_cpus(), fcntl.LOCK_SH, seconds)


def _name(target: CudaTarget) -> str:
    """A GPU's lock name. It follows CUDA_VISIBLE_DEVICES, under which processes may number one GPU differently."""
    visible = dict(enumerate(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    return f"cuda-{quote(visible.get(target.device or 0, str(target.device)).strip(), safe='')}"


@contextlib.contextmanager
def _locked(name: str, units: Iterable[int], mode: int, seconds: float | None) -> Iterator[None]:
    with _THIS.lock, contextlib.ExitStack() as stack:
        if name not in _THIS.held:
            path = Path(tempfile.gettempdir(), f"rlsched-{os.getuid()}-{name}.lock")
            stack.callback(os.close, file := os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
            stack.callback(_THIS.held.discard, name)
            _THIS.held.add(name)
            if name == "cpu":
                usual = 0 if _THIS.waited_in_vain else _MOST_CPU_WAIT_SECONDS
                _THIS.waited_in_vain = not _take(file, units, mode, seconds or usual)
            else:
                _take(file, units, mode, seconds or _MOST_GPU_WAIT_SECONDS)
        yield


def _take(file: int, units: Iterable[int], mode: int, seconds: float) -> bool:
    """Lock every unit, or none after `seconds`.

    Each unit has two bytes in the file. A process holds the first while it waits for the second, so that later arrivals
    cannot overtake it.
    """
    deadline = time.monotonic() + seconds
    for unit in sorted(units):
        if not (_lock_byte(file, 2 * unit, fcntl.LOCK_EX, deadline) and _lock_byte(file, 2 * unit + 1, mode, deadline)):
            fcntl.lockf(file, fcntl.LOCK_UN)
            return False
        fcntl.lockf(file, fcntl.LOCK_UN, 1, 2 * unit)
    return True


def _lock_byte(file: int, byte: int, mode: int, deadline: float) -> bool:
    # Always wait briefly: another process may hold the byte for only a moment.
    patience = max(deadline, (began := time.monotonic()) + 0.003)
    while time.monotonic() < patience:
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(file, mode | fcntl.LOCK_NB, 1, byte)
            return True
        time.sleep(min(0.008, 0.001 + (time.monotonic() - began) / 16))  # Each wake-up disturbs the timing a little.
    return False
