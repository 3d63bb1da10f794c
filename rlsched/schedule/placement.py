"""Primitives that say where a stage is computed, and how its buffer is laid out."""

import itertools
import math
from collections.abc import Sequence

from rlsched.errors import ScheduleError
from rlsched.ir.buffer import LOCAL, SHARED, packed_layout
from rlsched.ir.rewrite import loads
from rlsched.ir.workload import MAX_BYTES
from rlsched.schedule.bounds import region_sizes
from rlsched.schedule.state import THREADS, VECTOR, VIRTUAL, Loop, Nest, Schedule, plain_nest
from rlsched.schedule.tile import row_bytes, storage_of

# Lowering recurses through the loops around a statement, and through the buffers allocated in them.
MAX_LOOPS_AROUND, _MAX_DISTANCE = 32, 512
TOO_DEEP = f"a stage would be inside more than {MAX_LOOPS_AROUND} loops; leave one at the root"
TOO_FAR = f"one loop nest would reach across more than {_MAX_DISTANCE} stages; leave one at the root"


class NestingError(ScheduleError):
    """A placement exceeds the nesting limits. Unlike other schedule errors, a correct built-in rule can raise it."""


def is_too_far(schedule: Schedule, nest: Nest, host: Nest) -> bool:
    while host.host is not None:
        host = schedule.nests[host.host]
    return schedule.flow.order[host.stage.name] - schedule.flow.order[nest.stage.name] > _MAX_DISTANCE


def why_not_compute_at(schedule: Schedule, nest: Nest, host: Nest, depth: int, scope: str = LOCAL) -> str | None:
    """The reason that a stage cannot be computed inside the first `depth` loops of `host`, or None."""
    stage = nest.stage
    if schedule.is_output(stage):
        return "it is an output; apply cache_write and move the new stage"
    if not schedule.flow.consumers[stage.name]:
        return "nothing reads it"
    if host.stage.into:
        return f"{host.stage.name} is a scatter; inline the stage, or leave it at the root"
    if nest.host is not None:
        return f"it is already computed inside {nest.host}"
    if any(loop.attached for loop in nest.loops):
        return "other stages are computed inside it; place consumers before their producers"
    if host.loops[depth - 1].kind is VECTOR:
        return "that is a vector loop"
    if host.loops[depth - 1].kind is VIRTUAL:
        return "virtual threads share one run of it; choose the loop around them, or one inside"
    outside = schedule.loops_around(host) if host.host else ()
    if outside and len(outside) + depth > MAX_LOOPS_AROUND:
        return TOO_DEEP
    if is_too_far(schedule, nest, host):
        return TOO_FAR
    if scope == SHARED and any(loop.kind in THREADS for loop in outside):
        return f"{host.stage.name} runs inside one thread, so it cannot fill a shared buffer"
    threaded = scope != SHARED and any(loop.kind in THREADS for loop in host.loops[:depth])
    for consumer in schedule.flow.consumers[stage.name]:
        if consumer is host.stage:
            continue
        inner = schedule.nests[consumer.name]
        for outer, around in schedule.hosts(inner):
            if threaded and inner.scope == SHARED:
                return f'{inner.stage.name} is shared and needs the other threads\' parts too; use scope "shared"'
            if outer is host and around >= depth:
                break
            inner = outer
        else:
            return f"its consumer {consumer.name} is not inside that loop"
    epilogue = host.stage.epilogue
    if (
        epilogue is not None
        and any(loop.reduces for loop in host.loops[:depth])
        and any(load.buffer in stage.outputs for load in loads([epilogue]))
    ):
        return "it is read after the reduction, so it must be computed outside the reduction loops"
    return None


def compute_at(schedule: Schedule, stage: str, host: str, loop: str, scope: str = LOCAL) -> Schedule:
    """Compute, at the top of each iteration of a loop of `host`, just the box of `stage` that the iteration needs.

    The stage gets new plain loops over that box, and a buffer of that size. On a GPU, scope "shared" gives
    the block one buffer, whose box spans the thread loops around it.
    """
    nest, outer = schedule.nest(stage), schedule.nest(host)
    depth = outer.position(loop) + 1
    if scope not in (LOCAL, SHARED):
        raise ScheduleError(f"cannot compute {stage} in scope {scope!r}: choose {LOCAL!r} or {SHARED!r}")
    if reason := why_not_compute_at(schedule, nest, outer, depth, scope):
        legal = [
            f"{name}.{place.name}"
            for name, other in schedule.nests.items()
            for n, place in enumerate(other.loops, 1)
            if not why_not_compute_at(schedule, nest, other, n, scope)
        ]
        error = NestingError if reason in (TOO_DEEP, TOO_FAR) else ScheduleError
        raise error(f"cannot compute {stage} at {host}.{loop}: {reason}. Legal: {', '.join(legal) or 'none'}")
    plain = plain_nest(nest.stage, region_sizes(schedule.flow, nest.stage, outer, depth, scope))
    place = outer.loops[depth - 1]
    return schedule.after(
        ("compute_at", stage, host, loop, scope),
        Nest(*plain[:4], host, scope, nest.packing, nest.padding),
        outer.with_loop(depth - 1, Loop(*place[:7], (*place.attached, stage))),
    )


def transform_layout(schedule: Schedule, stage: str, packing: Sequence[Sequence[int]], padding: int = 0) -> Schedule:
    """Store an intermediate as digits (dim, block), outermost first, with `padding` elements after each row.

    `[(1, 16), (0, 1), (1, 1)]` turns `t[k, j]` into `t[j // 16, k, j % 16]`.
    """
    nest = schedule.nest(stage)
    try:
        digits = tuple([(dim, block) for dim, block in packing])
    except (TypeError, ValueError):
        raise ScheduleError(f"cannot pack {stage} as {packing!r}: give a list of (dimension, block) pairs") from None
    reason = None
    if schedule.is_output(nest.stage):
        reason = "it is an output; apply cache_write and pack the new stage"
    elif type(padding) is not int or padding < 0:
        reason = "the padding must be a whole number, zero or more"
    elif not _is_injective(digits, len(nest.sizes)):
        reason = f"each of its {len(nest.sizes)} dimensions needs a block of 1, and blocks that divide one another"
    packed = Nest(*nest[:6], digits, padding, *nest[8:])
    if reason := reason or why_too_large(packed):
        raise ScheduleError(f"cannot pack {stage} as {list(digits)}: {reason}")
    return schedule.after(("transform_layout", stage, digits, padding), packed)


def storage_align(schedule: Schedule, stage: str, dim: int, factor: int, offset: int = 0) -> Schedule:
    """Pad an intermediate's rows, as little as makes the stride of dimension `dim` equal `offset` modulo `factor`.

    `(0, 32, 1)` stores `t[16, 64]` in rows of 65. The padding is worked out for the buffer's present size and layout,
    so apply this after `compute_at` and `transform_layout`.
    """
    nest = schedule.nest(stage)
    reason = None
    if schedule.is_output(nest.stage):
        reason = "it is an output; apply cache_write and align the new stage"
    elif type(dim) is not int or not 0 <= dim < len(nest.sizes):
        reason = f"its dimensions are {list(range(len(nest.sizes)))}"
    elif type(factor) is not int or type(offset) is not int or not 0 <= offset < factor:
        reason = "the factor must be a positive whole number, and the offset from 0 to one less"
    elif (padding := aligning_padding(nest, dim, factor, offset)) is None:
        stride, growth = _stride(nest, dim)
        reason = f"its stride can be {stride} plus any multiple of {growth}; choose another offset"
        reason = reason if growth else "its elements are adjacent; align an outer dimension, or transform_layout first"
    else:
        nest = nest._replace(padding=padding)
    if reason := reason or why_too_large(nest):
        raise ScheduleError(f"cannot align dimension {dim!r} of {stage} to {offset!r} modulo {factor!r}: {reason}")
    return schedule.after(("storage_align", stage, dim, factor, offset), nest)


def swizzle(schedule: Schedule, stage: str) -> Schedule:
    """Permute the 16-byte pieces of each row of a shared stage, so that a column of them falls in distinct banks.

    Unlike padding it takes no room, and wgmma needs it. Apply it after `transform_layout`.
    """
    check_swizzle(nest := schedule.nest(stage)._replace(is_swizzled=True))
    return schedule.after(("swizzle", stage), nest)


def check_swizzle(nest: Nest) -> None:
    if reason := why_not_swizzled(nest):
        raise ScheduleError(f"cannot swizzle {nest.stage.name}: {reason}")


def why_not_swizzled(nest: Nest) -> str | None:
    if nest.scope != SHARED or len(nest.stage.outputs) > 1 or len(nest.sizes) < 2:
        return 'it must be one matrix in shared memory; apply compute_at with scope "shared"'
    buffer = storage_of(nest, nest.stage.outputs[0])
    if nest.padding or row_bytes(buffer) not in (32, 64, 128) or buffer.nbytes % (8 * row_bytes(buffer)):
        return "it must have whole eights of rows, of 32, 64 or 128 bytes with no padding; apply transform_layout"
    return None


def _stride(nest: Nest, dim: int) -> tuple[int, int]:
    """A dimension's stride without padding, and what each element of padding adds to it."""
    layouts = [packed_layout(nest.sizes, nest.packing, padding) for padding in (0, 1)]
    bare, padded = [digit.stride for layout in layouts for digit in layout if (digit.dim, digit.block) == (dim, 1)]
    return bare, padded - bare


def aligning_padding(nest: Nest, dim: int, factor: int, offset: int) -> int | None:
    """The least padding that makes a dimension's stride `offset` modulo `factor`, if any does."""
    stride, growth = _stride(nest, dim)
    common = math.gcd(growth, factor)
    if (offset - stride) % common:
        return None
    period = factor // common
    return (offset - stride) // common * pow(growth // common, -1, period) % period


def why_too_large(nest: Nest) -> str | None:
    if (nbytes := sum([storage_of(nest, output).nbytes for output in nest.stage.outputs])) > MAX_BYTES:
        return f"{nest.stage.name} would take {nbytes >> 30} GiB, past the limit of {MAX_BYTES >> 30} GiB; ask for less"
    return None


def _is_injective(digits: tuple[tuple[int, int], ...], rank: int) -> bool:
    blocks: list[list[int]] = [[] for _ in range(rank)]
    for dim, block in digits:
        if type(dim) is not int or type(block) is not int or not 0 <= dim < rank:
            return False
        blocks[dim].append(block)
    return all(
        min(own, default=0) == 1 and all(b > a and b % a == 0 for a, b in itertools.pairwise(sorted(own)))
        for own in blocks
    )
