"""GPU rules that pass a stage's inputs through shared memory: for a tiled reduction, and for a transposition."""

import contextlib
import functools
import math
from collections.abc import Collection, Sequence

from rlsched.errors import ScheduleError
from rlsched.ir.buffer import SHARED
from rlsched.ir.dtypes import DTYPE_BYTES
from rlsched.ir.stage import Stage
from rlsched.schedule import (
    Schedule,
    annotate,
    bind,
    cache_read,
    compute_at,
    fuse,
    inline,
    reorder,
    split,
    transform_layout,
    unroll,
    vectorize,
)
from rlsched.schedule.access import Access, pattern
from rlsched.schedule.stages import copy_name
from rlsched.schedule.tile import storage_of
from rlsched.space import facts
from rlsched.space.decisions import Chooser, Topic, nearest
from rlsched.space.facts import Copy
from rlsched.space.postprocs.cuda_usage import usage_of, vector_bytes, vector_widths
from rlsched.space.rules.cuda_binding import fuse_and_bind, is_untouched
from rlsched.targets import CudaTarget

# Double buffering holds a thread's share of the next tiles in registers, and any more than this would spill.
MAX_PREFETCHED = 128
_DEEPEST_PIPELINE = 4
_CHEAP = 8  # In multiply-adds: a stage this cheap may be recomputed by each block that reads it.


def _tile_dim(work: Stage, read: Access) -> int:
    """The dimension of an operand that the register tile runs along."""
    reused, dims = pattern(work).reused, range(len(read.dims))
    return max((dim for dim in dims if any(axis in reused for axis, _ in read.dims[dim])), default=len(dims) - 1)


def crosswise_axis(work: Stage, read: Access) -> str | None:
    """The output axis that counts through an operand's rows, if the register tile runs across those."""
    dim = _tile_dim(work, read)
    return read.plain_axis(dim) if dim < len(read.dims) - 1 else None


def stage_inputs(schedule: Schedule, stage: str, loop: str, by_rows: Collection[str], choose: Chooser) -> Schedule:
    """Offer to keep each input's tile in shared memory, and to fetch ahead. The defaults always fit."""
    nest, target = schedule.nests[stage], choose.target
    assert isinstance(target, CudaTarget)
    work, uses, outer = nest.stage, pattern(nest.stage), nest.loops[nest.position(loop)]
    launch = usage_of(schedule, nest)
    room, staged, used = target.max_shared_bytes - launch.shared_bytes, 0, 0
    copies: list[tuple[str, Access, bool]] = []
    for read in uses.reads:
        if sum(other.buffer is read.buffer for other in uses.reads) > 1 or outer.axis not in read.strides:
            continue
        copy = copy_name(schedule, read.buffer.name)
        cached = compute_at(cache_read(schedule, stage, read.buffer.name), copy, stage, loop, SHARED)
        elements = math.prod(cached.nests[copy].sizes)
        # Padding at most doubles a tile. One with gaps or a border is seldom worth staging.
        fits = used + 2 * elements * DTYPE_BYTES[read.buffer.dtype] <= room
        plain = all(abs(step) <= 2 for terms in read.dims for _, step in terms) and len(uses.reads) <= 2
        default = int(fits and plain and not read.is_masked)
        describe = functools.partial(_describe, work, read, used + 4 * elements, room)
        if choose(Topic.CACHE_READ, stage, f"shared.{read.buffer.name}", (0, 1), default, 0, describe):
            schedule, is_transposed = _laid_out(cached, work, copy, read, by_rows)
            nest, staged = schedule.nests[copy], staged + elements
            used += -(-storage_of(nest, nest.stage.outputs[0]).nbytes // 32) * 32  # Every buffer stays aligned.
            copies.append((copy, read, is_transposed))

    options = [0]
    if staged and outer.extent > 1:
        options += [1] * (staged <= MAX_PREFETCHED * math.prod(launch.block))
        options += range(2, 1 + min(outer.extent, _DEEPEST_PIPELINE)) if target.copies_asynchronously else ()
    default = int(1 in options and len(work.reduce_axes) == 1 and 2 * used <= room)
    if depth := choose(Topic.PIPELINE, stage, "pipeline", options, default, 0):
        schedule = annotate(schedule, stage, loop, "pipeline", depth)
    for copy, read, is_transposed in copies:
        schedule = _fetch(schedule, stage, copy, read, launch.block, is_transposed, depth > 1, choose)
    return schedule


def _describe(work: Stage, read: Access, nbytes: int, room: int, is_shared: int) -> tuple[Copy]:
    rereads, is_strided = math.log2(work.points / read.buffer.size) / 5, crosswise_axis(work, read) is not None
    size = facts.over(nbytes, max(1, room))
    return (Copy(is_shared, is_shared, size, 0, rereads, is_strided=is_strided, is_masked=read.is_masked),)


def _laid_out(
    schedule: Schedule, work: Stage, copy: str, read: Access, by_rows: Collection[str]
) -> tuple[Schedule, bool]:
    """Lay a tile out to be read 16 bytes at a time without bank conflicts. Also returns whether that transposed it."""
    sizes, dim = schedule.nests[copy].sizes, _tile_dim(work, read)
    dims = range(len(sizes))
    if dim == dims[-1]:
        return schedule, False
    if crosswise_axis(work, read) in by_rows:
        return transform_layout(schedule, copy, [(n, 1) for n in dims], 4 * (sizes[-1] % 8 == 0)), False
    packing = [(n, 1) for n in sorted(dims, key=lambda n: n == dim)]
    return transform_layout(schedule, copy, packing, 4 if sizes[dim] % 4 == 0 else 1), True


def _fetch(
    schedule: Schedule,
    stage: str,
    copy: str,
    read: Access,
    block: Sequence[int],
    is_transposed: bool,
    is_asynchronous: bool,
    choose: Chooser,
) -> Schedule:
    """Have the block's threads fetch one input's tile together."""
    nest, shape = schedule.nests[copy], read.buffer.shape
    assert isinstance(choose.target, CudaTarget)
    # Whole rows lie end to end, so a vector may run on from one into the next.
    first = len(shape) - 1
    while first and nest.sizes[first] == shape[first] and shape[-1] % 4 and not is_transposed:
        first -= 1
    aligned = math.gcd(math.prod(nest.sizes[first:]), math.prod(shape[first:]))
    along = None if is_transposed else nest.stage.axes[-1].name
    widths = [n for n in vector_widths(nest.stage, choose.target, along) if aligned % n == 0]
    widths = widths[:1] if is_transposed and is_asynchronous else widths  # Such a copy cannot scatter a vector.
    default = nearest(widths, math.prod(nest.sizes) // math.prod(block))
    width = choose(Topic.VECTOR_WIDTH, stage, f"fetch.{read.buffer.name}", widths, default, 1)
    names = [loop.name for loop in nest.loops]
    if len(row := names[first:]) > 1:
        schedule, names = fuse(schedule, copy, row), [*names[:first], "_".join(row)]
    return deal(schedule, copy, names, block, width)


def deal(schedule: Schedule, stage: str, loops: Sequence[str], block: Sequence[int], width: int) -> Schedule:
    """Distribute a stage's innermost loops over a block's threads, `width` adjacent elements at a time."""
    *rest, last = loops
    fused, axes = "_".join([*rest, f"{last}.0"]), ["thread.y", "thread.x"] if block[1] > 1 else ["thread.x"]
    schedule = fuse(split(schedule, stage, last, (None, width)), stage, [*rest, f"{last}.0"])
    schedule = split(schedule, stage, fused, (None, *reversed(block[: len(axes)])))
    for part, axis in enumerate(axes, 1):
        schedule = bind(schedule, stage, f"{fused}.{part}", axis)
    nest = schedule.nests[stage]
    if nest.loops[nest.position(f"{fused}.0")].extent <= 16:
        schedule = unroll(schedule, stage, f"{fused}.0")
    return vectorize(schedule, stage, f"{last}.1")


def inline_into_readers(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    """Offer to compute a cheap stage, such as padding, where a reduction fetches it. That saves a launch."""
    nest, target = schedule.nests[stage], choose.target
    assert isinstance(target, CudaTarget)
    readers = [schedule.nests[consumer.name] for consumer in schedule.flow.consumers[stage]]
    if nest.stage.reducer or not is_untouched(nest) or not any(r.stage.reducer or r.scope == SHARED for r in readers):
        return schedule
    is_packed = bool(nest.packing or nest.padding)
    if not is_packed and pattern(nest.stage).cost <= _CHEAP and stage not in schedule.constant_stages():
        with contextlib.suppress(ScheduleError):
            inlined = inline(schedule, stage)
            # A wider type would overfill the readers' vectors.
            if all(vector_bytes(inlined.nests[own.stage.name]) <= target.max_vector_bytes for own in readers):
                return inlined if choose(Topic.LOCATION, stage, "inline_into_readers", (0, 1), 1, 0) else schedule
    return schedule


def tile_transposition(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    """Offer square tiles to a stage that writes across its input's rows, so that both ends are coalesced."""
    nest, target = schedule.nests[stage], choose.target
    assert isinstance(target, CudaTarget)
    work, reads = nest.stage, pattern(nest.stage).reads
    if work.reducer or work.into or nest.packing or not (is_untouched(nest) and reads and len(work.axes) > 1):
        return schedule
    read, sizes = max(reads, key=lambda own: own.buffer.size), {axis.name: axis.extent for axis in work.axes}
    *_, along = None, *(axes := [read.plain_axis(dim) for dim, terms in enumerate(read.dims) if terms])
    across = work.axes[-1].name
    is_simple = all(axes) and not read.is_masked and sum(other.buffer is read.buffer for other in reads) == 1
    if not (is_simple and along and along != across and across in axes and min(sizes[along], sizes[across]) >= 8):
        return schedule
    fits = target.max_threads >= 256 and len(set(axes)) == len(axes)
    side = choose(Topic.CACHE_TILE, stage, "tile", (0, 32, 64) if fits else (0,), 32 * (work.points >= 1 << 14), 0)
    if not side:
        return schedule
    schedule = split(split(schedule, stage, along, (None, side)), stage, across, (None, side))
    blocks, inner = [f"{name}.0" if name in (along, across) else name for name in sizes], [f"{along}.1", f"{across}.1"]
    schedule = fuse_and_bind(reorder(schedule, stage, blocks + inner), stage, blocks, "block.x")
    block, widest = (256, 1), vector_widths(work, target)[-1]
    schedule, copy = (
        deal(schedule, stage, inner, block, math.gcd(widest, sizes[across])),
        copy_name(schedule, read.buffer.name),
    )
    schedule = compute_at(cache_read(schedule, stage, read.buffer.name), copy, stage, "_".join(blocks), SHARED)
    schedule = transform_layout(schedule, copy, [(dim, 1) for dim in range(len(read.dims))], 1)
    return deal(
        schedule, copy, [loop.name for loop in schedule.nests[copy].loops], block, math.gcd(widest, sizes[along])
    )
