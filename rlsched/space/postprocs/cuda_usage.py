"""What the kernel of a root stage will ask of a GPU, worked out from the schedule without lowering it."""

import functools
import math
from collections.abc import Sequence

from rlsched.ir.buffer import LOCAL, SHARED
from rlsched.ir.dtypes import DTYPE_BYTES
from rlsched.ir.stage import Stage
from rlsched.schedule import Schedule
from rlsched.schedule.access import pattern
from rlsched.schedule.state import BLOCKS, THREADS, VECTOR, VIRTUAL, Kind, Loop, Nest, note
from rlsched.schedule.tile import exchange_slots, pipeline_of, ring_of, slice_buffers, storage_of, threads_of
from rlsched.targets import CudaTarget
from rlsched.targets.usage import Usage, shared_size

# Lanes that are not adjacent in memory each need an index of this size.
_INDEX_BYTES = 4


def _extents(loops: Sequence[Loop], kinds: Sequence[Kind]) -> tuple[int, ...]:
    extents = {loop.kind: loop.extent for loop in loops}
    return tuple([extents.get(kind, 1) for kind in kinds])


def pipeline_around(schedule: Schedule, nest: Nest) -> int:
    """The pipeline that a stage fills, or 0. At 1 its values pass through registers, with every loop unrolled."""
    if nest.scope != SHARED or nest.host is None:
        return 0
    host = schedule.nests[nest.host]
    return pipeline_of(schedule, host.loops[host.depth_of(nest.stage.name) - 1])


def usage_of(schedule: Schedule, root: Nest) -> Usage:
    stages: list[tuple[int, ...]] = []
    shared = local = vector = 0
    virtual = 1
    exchanged: set[tuple[int, str]] = set()
    for nest in schedule.family(root):
        own = 1
        for loop in nest.loops:
            if loop.kind is VIRTUAL:
                own *= loop.extent
            elif loop.reduces and loop.kind is Kind.THREAD_X:
                exchanged.update(enumerate(value.dtype for value in nest.stage.values))
        virtual, vector = max(virtual, own), max(vector, vector_bytes(nest))
        if nest.scope == LOCAL:
            local += sum([storage_of(nest, output).nbytes for output in nest.stage.outputs])
            continue
        stages.append(tuple([threads_of(nest).get(kind, 1) for kind in THREADS]))
        shared += sum([shared_size(buffer.nbytes) for buffer in slice_buffers(nest)])
        if nest.host:
            pipeline = pipeline_around(schedule, nest)
            for output in nest.stage.outputs:
                buffer = storage_of(nest, output)
                shared += shared_size((ring_of(buffer, pipeline) if pipeline else buffer).nbytes)
    shared += sum([shared_size(exchange_slots(stages[0]) * DTYPE_BYTES[dtype]) for _, dtype in exchanged])
    notes = tuple([pair for loop in root.loops for pair in loop.notes])
    thread_range = (note(notes, "min_threads", 1), dict(notes).get("max_threads", math.inf))
    threads = tuple(zip(*stages, strict=True))
    return Usage(root.stage.name, _extents(root.loops, BLOCKS), threads, shared, local, virtual, vector, thread_range)


def vector_bytes(nest: Nest) -> int:
    loop = nest.loops[-1]
    if loop.kind is not VECTOR or nest.tensor_core:
        return 0
    axis, stride, derived = loop.axis, loop.stride, dict(nest.derived)
    while parts := [part for part in derived.get(axis, ()) if part.extent > 1]:
        axis, stride = parts[-1].axis, stride * parts[-1].stride
    is_packed_along = bool(nest.packing) and nest.stage.axes[nest.packing[-1][0]].name == axis and stride == 1
    return loop.extent * _lane_bytes(nest.stage, axis, 0 if is_packed_along else stride)


@functools.lru_cache(maxsize=4096)
def _lane_bytes(stage: Stage, axis: str, stride: int) -> int:
    """The widest load or store among those that differ from lane to lane."""
    uses = pattern(stage)
    moving = [access for access in (*uses.reads, *uses.late_reads, uses.write) if axis in access.strides]
    is_strided = any(access.strides[axis] * stride not in (0, 1) for access in moving)
    return max([_INDEX_BYTES * is_strided, *[access.itemsize for access in moving]]) if moving else _INDEX_BYTES


@functools.lru_cache(maxsize=4096)
def vector_widths(stage: Stage, target: CudaTarget, axis: str | None = None, stride: int = 1) -> tuple[int, ...]:
    """The widths that the verifier accepts along an axis, or along any. A `stride` of 0 is for a packed stage's own."""
    along = [(axis, stride)] if axis else [(own.name, 2) for own in stage.axes + stage.reduce_axes]
    widest = max([_lane_bytes(stage, *own) for own in along], default=_INDEX_BYTES)
    return tuple([n for n in (1, 2, 4, 8, 16) if n == 1 or n * widest <= min(16, target.max_vector_bytes)])
