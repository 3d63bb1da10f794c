"""What a device is: lanes, caches, cores and limits."""

import contextlib
from dataclasses import replace

from rlsched.errors import Error, suggest
from rlsched.targets import cpu_intrinsics  # noqa: F401  Importing it registers them.
from rlsched.targets.cpu import CpuTarget, cpu_target
from rlsched.targets.cuda import CudaTarget, cuda_target, device_count
from rlsched.targets.intrinsics import INTRINSICS, Intrinsic, register_intrinsic

__all__ = [
    "INTRINSICS", "CpuTarget", "CudaTarget", "Intrinsic", "Target", "register_intrinsic", "resolve", "seen_from_here",
]  # fmt: skip

Target = CpuTarget | CudaTarget


def resolve(target: str | Target) -> Target:
    """Read "auto", "cpu", "cpu:avx2,threads=1", "cuda", "cuda:1" or "cuda:sm_90"."""
    if isinstance(target, Target):
        return target
    kind, _, options = "".join(str(target).lower().split()).partition(":")
    if kind == "auto":
        kind = "cuda" if device_count() else "cpu"
    if kind not in ("cpu", "cuda"):
        raise Error(f"unknown target {target!r}; {suggest(kind, ['auto', 'cpu', 'cuda'])}")
    return cpu_target(options) if kind == "cpu" else cuda_target(options)


def seen_from_here(target: Target) -> Target:
    """The target with its device marked as absent, unless this machine has the same device."""
    with contextlib.suppress(Error):
        if resolve(str(target)) == target:
            return target
    return replace(target, runnable=False) if isinstance(target, CpuTarget) else replace(target, device=None)
