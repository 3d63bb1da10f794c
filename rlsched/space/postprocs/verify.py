"""Verifiers: accept or reject a finished schedule from its data alone, without lowering it. Limits are inclusive."""

import math

from rlsched.errors import ScheduleError
from rlsched.ir.buffer import SHARED
from rlsched.schedule import Schedule
from rlsched.schedule.intrinsics import covered, matched
from rlsched.schedule.placement import check_swizzle
from rlsched.schedule.state import GPU_AXES, PARALLEL, THREADS, UNROLLED, VECTOR, VIRTUAL, Nest, note
from rlsched.schedule.tensor_cores import check_diagonal, descriptors_of, fitted, overlapped_loop
from rlsched.schedule.tile import MAX_OUTER_CHAIN, accumulators_of, storage_of, threads_of, tile_cuts, why_not_resumed
from rlsched.space.postprocs.cuda_usage import pipeline_around, usage_of
from rlsched.targets import CpuTarget, CudaTarget, Target
from rlsched.targets.cuda import REGISTER_FILE
from rlsched.targets.tensor_cores import TensorCore
from rlsched.targets.usage import check_kernels, check_limit

_BOUND = frozenset(GPU_AXES)
_SPARE_REGISTERS = 32


def _check_nest(schedule: Schedule, nest: Nest, target: Target) -> None:
    if reason := why_not_resumed(nest):
        raise ScheduleError(reason)
    copies = 1
    for loop in (*schedule.loops_around(nest), *nest.loops) if nest.host else nest.loops:
        if loop.kind is UNROLLED or loop.kind is VIRTUAL:
            copies *= loop.extent
        elif loop.kind is VECTOR:
            copies *= -(-loop.extent // target.lanes)
        elif loop.notes:
            copies *= min(loop.extent, note(loop.notes, "unroll", 1))
    if nest.intrinsic:
        if target.kind != "cpu":
            raise ScheduleError(f"{nest.stage.name} uses {nest.intrinsic.name}, which is a CPU's; leave out tensorize")
        matched(nest)
        copies //= math.prod(steps for name, steps in covered(nest).items() if name != nest.loops[-1].name)
    if core := nest.tensor_core:
        _check_tensor_core(schedule, nest, core, target)
        copies = (
            copies * target.lanes // (core.depth * core.rows * (nest.loops[-1].extent if core.is_asynchronous else 8))
        )
    check_limit(nest.stage.name, "unrolled copies of its statement", copies, target.max_unrolled)
    if nest.stage.reducer:
        outside = nest.loops[: tile_cuts(nest)[0]]
        passes = math.prod([loop.extent for loop in outside if loop.reduces and loop.kind not in THREADS])
        check_limit(nest.stage.name, "additions in memory, each with its rounding error", passes, MAX_OUTER_CHAIN)


def _check_tensor_core(schedule: Schedule, nest: Nest, core: TensorCore, target: Target) -> None:
    if not (isinstance(target, CudaTarget) and core.runs_on(target)):
        raise ScheduleError(f"{nest.stage.name} uses {core.name}, which {target} lacks; leave out tensorize")
    fitted(nest)
    check_diagonal(schedule, nest)
    held = accumulators_of(nest)
    limit = target.max_registers
    if core.is_asynchronous:  # Its operands cannot be spilled, so the compiler would fail.
        descriptors_of(schedule, nest)
        held += _SPARE_REGISTERS
        resident = max([1, *[note(loop.notes, "resident") for loop in nest.loops]])
        limit = min(limit, REGISTER_FILE // (resident * math.prod(threads_of(nest).values())) // 8 * 8)
    check_limit(nest.stage.name, "registers in each thread for its tile", held, limit)


def scratch_bytes(schedule: Schedule, nest: Nest) -> int:
    """The buffers of the stages computed inside a nest."""
    return sum([storage_of(inner, b).nbytes for inner in schedule.family(nest)[1:] for b in inner.stage.outputs])


def verify_cpu(schedule: Schedule, target: Target) -> Schedule:
    assert isinstance(target, CpuTarget)
    for other in filter(None, (schedule.rewritten.fallback, schedule.smaller)):
        verify_cpu(other, target)
    for name, nest in schedule.nests.items():
        if nest.scope == SHARED or not _BOUND.isdisjoint([loop.kind for loop in nest.loops]):
            raise ScheduleError(f"{name} uses GPU threads or shared memory; use parallel, or a CUDA target")
        if (last := nest.loops[-1]).kind is VECTOR:
            check_limit(name, "lanes in a vector loop", last.extent, target.max_vectors * target.lanes)
        _check_nest(schedule, nest, target)
        if nest.host is None:
            check_limit(
                name, "bytes of scratch for each thread", scratch_bytes(schedule, nest), target.max_scratch_bytes
            )
    return schedule


def verify_cuda(schedule: Schedule, target: Target) -> Schedule:
    assert isinstance(target, CudaTarget)
    if schedule.rewritten.flags or schedule.smaller:
        raise ScheduleError("only a CPU kernel can choose among schedules; leave out split_range and winograd")
    check_kernels([usage_of(schedule, root) for root in schedule.roots()], target)
    for name, nest in schedule.nests.items():
        if PARALLEL in [loop.kind for loop in nest.loops]:
            raise ScheduleError(f"{name} uses CPU threads; use bind, or a CPU target")
        if (loop := overlapped_loop(nest)) and not (nest.tensor_core and nest.tensor_core.is_asynchronous):
            raise ScheduleError(f"{name}.{loop.name} is to overlap, which only wgmma can; remove the note")
        if nest.is_swizzled:
            check_swizzle(nest)
        if pipeline_around(schedule, nest) == 1:
            held = math.prod([loop.extent for loop in nest.loops if loop.kind not in THREADS])
            check_limit(name, "registers in each thread for double buffering", held, target.max_registers)
        _check_nest(schedule, nest, target)
    return schedule
