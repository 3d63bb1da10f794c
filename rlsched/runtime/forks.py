"""Keeping kernels usable in a forked child, such as a DataLoader's worker, where only the forking thread survives."""

import os
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

from rlsched.targets.threads import openmp

_PAUSE_SOFT = 1  # omp_pause_soft
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_LOCKS: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _was_forked() -> bool:
    stat = Path("/proc/self/stat")
    return stat.exists() and bool(int(stat.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


_is_child = _was_forked()  # rlsched may be imported only after the fork.


def lock() -> threading.RLock:
    """A lock that is free in a forked child, even if another thread held it at the fork."""
    _LOCKS.add(made := threading.RLock())
    return made


def follow_torch() -> None:
    """A child that gives torch one thread, as a DataLoader's workers do, runs its kernels on one too."""
    if _is_child and (torch := sys.modules.get("torch")) and torch.get_num_threads() == 1:
        openmp().omp_set_max_active_levels(0)


def end_threads() -> None:
    """End OpenMP's threads, which start again when they are needed. A child would wait for ever for its parent's."""
    openmp().omp_pause_resource_all(_PAUSE_SOFT)


def _start_child() -> None:
    global _is_child
    _is_child = True
    for own in _LOCKS:
        if not own._is_owned():
            own._at_fork_reinit()


os.register_at_fork(before=end_threads, after_in_child=_start_child)
