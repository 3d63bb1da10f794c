"""Processes that time kernels on one device take turns, as each would slow the other's kernels."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from rlsched.targets import CudaTarget

# A process that was suspended during its turn must not hold up the others for ever.
_MOST_WAIT_SECONDS = 60


def _name(target: CudaTarget) -> str:
    """Processes that are shown different sets of GPUs give one GPU different numbers."""
    visible = dict(enumerate(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    return f"cuda-{quote(visible.get(target.device or 0, str(target.device)).strip(), safe='')}"


@contextlib.contextmanager
def turn_on(target: CudaTarget) -> Iterator[None]:
    path = Path(tempfile.gettempdir(), f"rlsched-{os.getuid()}-{_name(target)}.lock")
    file, deadline = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW), time.monotonic() + _MOST_WAIT_SECONDS
    try:
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.001)
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)  # Closing alone would leave it with any child that was forked meanwhile.
        os.close(file)
