"""Rules that shape the stage graph before any loop is touched."""

import functools
import math
from collections.abc import Iterable
from math import log2

from rlsched.ir.buffer import SHARED, Buffer
from rlsched.ir.dtypes import is_narrow
from rlsched.ir.expr import LARGE_INDEX, Load
from rlsched.ir.ranges import stage_at
from rlsched.ir.stage import Stage
from rlsched.schedule import Schedule, inline, reverse_inline, rfactor
from rlsched.schedule.access import pattern
from rlsched.schedule.stages import reads_in_order, why_not_inline, why_not_reverse_inline, why_tied
from rlsched.space import facts
from rlsched.space.decisions import Chooser, Topic, nearest
from rlsched.space.facts import Copy, Cut, Jobs
from rlsched.space.rules.cuda_binding import reads_along_rows
from rlsched.targets import CpuTarget, Target

# In multiply-adds: a value this cheap is computed again at each use, as that costs less than storing it.
_CHEAP = {"cpu": 4, "cuda": 40}
# Inlining stops at this cost, which bounds the depth of an expression and the size of an unrolled tile.
_LARGEST = 160
_MOST_RECOMPUTED = 64  # multiply-adds for each value, beyond which inlining is not offered


def inline_elementwise(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    """Inline a stage whose values are each used once, and offer to where some would be computed again or masked."""
    nest = schedule.nests[stage]
    if why_not_inline(schedule, nest):
        return schedule
    producer, own = nest.stage, pattern(nest.stage)
    consumers = schedule.flow.consumers[stage]
    if own.cases or any(own.cost + pattern(consumer).cost > _LARGEST for consumer in consumers):
        return schedule
    if any(schedule.nests[consumer.name].scope == SHARED for consumer in consumers):
        return schedule  # Their vectors have been sized, which `inline_into_readers` allows for.
    value = producer.values[0]
    if stage in schedule.rewritten.stages and isinstance(value, Load) and value.buffer in consumers[0].inputs:
        return schedule  # It sets one operand of a product apart from the other, so that each can be packed.
    masked = any(read.is_masked for read in own.reads)
    if not own.reads or (isinstance(value, Load) and not masked and not value.looks_up):
        return _inlined_if_small(schedule, stage)
    fixed = schedule.constant_stages()
    if stage in fixed and any(consumer.name not in fixed for consumer in consumers):
        # Folding would store a narrow weight at its full width.
        sources = _sources(schedule, producer)
        expands = any(is_narrow(own.dtype) for own in sources) and _nbytes(producer.outputs) > 1.1 * _nbytes(sources)
        return _inlined_if_small(schedule, stage) if expands and not masked else schedule
    uses = [(c, load) for c in consumers for load in c.loads if load.buffer is producer.outputs[0]]
    repeats = sum(consumer.points for consumer, _ in uses) / producer.points
    if repeats <= 1 and not masked:
        return _inlined_if_small(schedule, stage)
    is_reread = any(consumer.reducer and consumer.points > 2 * producer.points for consumer, _ in uses)
    default = not is_reread and (repeats <= 1 or (len(uses) <= 3 and own.cost <= _CHEAP[choose.target.kind]))
    # On a GPU, `inline_into_readers` offers a stage that a reduction reads, once that has been tiled.
    is_hopeless = max(1, own.cost) * repeats > _MOST_RECOMPUTED or (is_reread and choose.target.kind == "cuda")
    if (is_hopeless and not default) or (inlined := _inlined_if_small(schedule, stage)) is schedule:
        return schedule
    describe = functools.partial(_describe, producer, repeats, choose.target)
    return inlined if choose(Topic.INLINE, stage, "inline", (0, 1), int(default), 0, describe) else schedule


def _sources(schedule: Schedule, stage: Stage) -> set[Buffer]:
    """The inputs and reductions that an elementwise stage is computed from."""
    found, waiting = set[Buffer](), [stage]
    for own in waiting:
        for buffer in own.inputs:
            if (producer := schedule.flow.producer.get(buffer)) is None or producer.reducer:
                found.add(buffer)
            elif producer not in waiting:
                waiting.append(producer)
    return found


def _nbytes(buffers: Iterable[Buffer]) -> int:
    return sum([buffer.nbytes for buffer in buffers])


def _describe(producer: Stage, repeats: float, target: Target, is_merged: int) -> tuple[Copy]:
    uses, output = pattern(producer), producer.outputs[0]
    copy = Copy(
        is_stored=not is_merged,
        is_attached=0,
        size=facts.over(output.nbytes, facts.caches(target)[0]),
        recomputation=is_merged * log2(max(1, uses.cost * (repeats - 1))) / 2,
        reads_of_each=log2(max(1, repeats)) / 2,
        row=log2(max([1, *output.shape[-1:]]) / target.lanes) / 3,
        work_per_run=log2(producer.points / output.size) / 5,
        is_strided=any(1 not in read.strides.values() for read in uses.reads),
        is_masked=any(read.is_masked for read in uses.reads),
    )
    return (copy,)


def _inlined_if_small(schedule: Schedule, stage: str) -> Schedule:
    """In a chain of reshapes and transposes, each inlined stage multiplies the size of its readers' indices."""
    inlined = inline(schedule, stage)
    readers = [inlined.nests[consumer.name].stage for consumer in schedule.flow.consumers[stage]]
    return schedule if any(reader.index_size > LARGE_INDEX for reader in readers) else inlined


def fuse_epilogue(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    """Offer to merge an elementwise stage into the largest reduction that only it reads, unless it transposes that."""
    nest = schedule.nests[stage]
    sources = [schedule.flow.producer[b] for b in nest.stage.inputs if b in schedule.flow.producer]
    for source in sorted(sources, key=lambda source: -source.points):
        suits = source.reducer and reads_in_order(nest.stage, source)
        if suits and not why_not_reverse_inline(schedule, nest, schedule.nests[source.name]):
            describe = functools.partial(_describe, source, 1, choose.target)
            is_fused = choose(Topic.FUSE, stage, "epilogue", (0, 1), 1, 0, describe)
            return reverse_inline(schedule, stage, source.name) if is_fused else schedule
    return schedule


def factor_reduction(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    """Offer to cut a long reduction into parts where its outputs are too few to occupy the device."""
    work, target = stage_at(schedule.nests[stage].stage, schedule.workload.samples[-1].sizes), choose.target
    if not work.reducer or work.group or why_tied(schedule.nests[stage]):
        return schedule
    outputs = math.prod(axis.extent for axis in work.axes)
    length = work.points // outputs
    if isinstance(target, CpuTarget):
        if target.threads == 1 or outputs >= 16 * target.threads or length < 8192:
            return schedule
        counts, enough = [1, target.threads, 4 * target.threads], target.threads if outputs < target.threads else 1
    elif pattern(work).reused:
        if outputs > 16384 * target.multiprocessors or length < 256:
            return schedule
        counts, enough = [n for n in (1, 2, 3, 4, 6, 8, 16, 32, 64) if n * 64 <= length], 1
    elif length >= 256 and outputs >= target.warp and not reads_along_rows(work):
        # Neighbouring threads must take neighbouring outputs, so only the parts can add more threads.
        if outputs > 1024 * target.multiprocessors:
            return schedule
        counts = [n for n in (1, 4, 16, 64, 128, 256, 512, 1024, 2048) if n * 16 <= length]
        enough = 1024 * target.multiprocessors // outputs
    else:
        if outputs > 4 * target.multiprocessors or length < 4096:
            return schedule
        counts = [n for n in (1, 4, 16, 64, 128, 256, 512, 1024, 2048) if n * 512 <= length]
        enough = 4 * target.multiprocessors // outputs
    axis = next((a for a in work.reduce_axes if a.extent >= enough > 1), max(work.reduce_axes, key=lambda a: a.extent))
    counts = [count for count in counts if count <= axis.extent]
    if target.kind == "cuda" and pattern(work).reused:
        counts = [count for count in counts if axis.extent % count == 0]  # Uneven parts would mask every fetch.
    describe = functools.partial(_describe_parts, work, axis.extent, target)
    parts = choose(Topic.RFACTOR, stage, "parts", counts, nearest(counts, enough), 1, describe)
    return rfactor(schedule, stage, axis.name, parts) if parts > 1 else schedule


def _describe_parts(work: Stage, length: int, target: Target, parts: int) -> tuple[Cut, Jobs]:
    return facts.cut(length, -(-length // parts)), facts.jobs(parts * work.outputs[0].size, work.points, target)
