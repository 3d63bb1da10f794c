"""The resources that GPU kernels need, checked against a device's limits for both schedules and lowered code."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rlsched.errors import ScheduleError
from rlsched.targets.cuda import CudaTarget


class Usage(NamedTuple):
    """One kernel. `threads` has, for x, y and z, the extent that each stage gives that axis; None is not constant."""

    name: str
    grid: tuple[int, ...]
    threads: tuple[tuple[int | None, ...], ...]
    shared_bytes: int
    local_bytes: int = 0  # of each thread
    virtual_threads: int = 1
    vector_bytes: int = 0
    thread_range: tuple[int, float] = (1, math.inf)

    @property
    def block(self) -> tuple[int, ...]:
        return tuple([extents[0] or 1 for extents in self.threads])


def shared_size(nbytes: int) -> int:
    """What a shared array takes: whole 16-byte vectors, or a power of two if it is smaller than one."""
    return -(-nbytes // 16) * 16 if nbytes > 8 or not nbytes else 1 << (nbytes - 1).bit_length()


def check_limit(stage: str, what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise ScheduleError(f"{stage} needs {amount} {what}, over the target's limit of {limit}")


def check_kernels(kernels: Sequence[Usage], target: CudaTarget) -> None:
    """Raises ScheduleError, naming the first limit that is broken. Limits are inclusive, and for each kernel."""
    if target.max_kernels is not None:
        check_limit("the schedule", "kernels", len(kernels), target.max_kernels)
    for usage in kernels:
        name, block = usage.name, usage.block
        for axis, extents in zip("xyz", usage.threads, strict=True):
            if None in extents:
                raise ScheduleError(f"{name} has a thread.{axis} whose extent is not constant; guard its body instead")
            if len(set(extents)) > 1:
                raise ScheduleError(f"the stages of {name} give thread.{axis} the extents {extents}; bind them alike")
        threads, (least, most) = math.prod(block), usage.thread_range
        check_limit(name, "threads in a block", threads, target.max_threads)
        if not least <= threads <= most:
            most = min(most, target.max_threads)
            raise ScheduleError(f"{name} has {threads} threads in a block, outside its range of {least} to {most}")
        for level, shape, limits in (("block", usage.grid, target.max_grid), ("thread", block, target.max_block)):
            for axis, extent, limit in zip("xyz", shape, limits, strict=True):
                if extent > limit:
                    check_limit(name, f"along {level}.{axis}", extent, limit)
        check_limit(name, "virtual threads", usage.virtual_threads, target.max_virtual_threads)
        check_limit(name, "bytes of shared memory", usage.shared_bytes, target.max_shared_bytes)
        check_limit(name, "bytes of local memory for each thread", usage.local_bytes, target.max_local_bytes)
        check_limit(name, "bytes in a vector", usage.vector_bytes, target.max_vector_bytes)
