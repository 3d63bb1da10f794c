"""Rules that shape the stage graph before any loop is touched."""

import math

from rlsched.ir.expr import LARGE_INDEX, Load
from rlsched.schedule import Schedule, inline, reverse_inline, rfactor
from rlsched.schedule.access import pattern
from rlsched.schedule.stages import reads_in_order, why_not_inline, why_not_reverse_inline
from rlsched.space.decisions import Chooser, Topic, nearest
from rlsched.space.rules.cuda_binding import reads_along_rows
from rlsched.targets import CpuTarget

# In multiply-adds: a value this cheap is computed again at each use, as that costs less than storing it.
_CHEAP = {"cpu": 4, "cuda": 40}
# Inlining stops at this cost, which bounds the depth of an expression and the size of an unrolled tile.
_LARGEST = 160


def inline_elementwise(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    """Inline a stage, unless its value would then be computed many times over or would be folded anyway."""
    nest = schedule.nests[stage]
    if why_not_inline(schedule, nest):
        return schedule
    producer, own = nest.stage, pattern(nest.stage)
    consumers = schedule.flow.consumers[stage]
    if any(own.cost + pattern(consumer).cost > _LARGEST for consumer in consumers):
        return schedule
    value = producer.values[0]
    masked = any(read.is_masked for read in own.reads)
    if not own.reads or (isinstance(value, Load) and not masked):
        return _inlined_if_small(schedule, stage)
    fixed = schedule.constant_stages()
    if stage in fixed and any(consumer.name not in fixed for consumer in consumers):
        return schedule
    uses = [(c, load) for c in consumers for load in c.loads if load.buffer is producer.outputs[0]]
    if any(consumer.reducer and consumer.points > 2 * producer.points for consumer, _ in uses):
        return schedule
    repeats = sum(consumer.points for consumer, _ in uses) / producer.points
    if repeats <= 1 or (len(uses) <= 3 and own.cost <= _CHEAP[choose.target.kind]):
        return _inlined_if_small(schedule, stage)
    return schedule


def _inlined_if_small(schedule: Schedule, stage: str) -> Schedule:
    """In a chain of reshapes and transposes, each inlined stage multiplies the size of its readers' indices."""
    inlined = inline(schedule, stage)
    readers = [inlined.nests[consumer.name].stage for consumer in schedule.flow.consumers[stage]]
    return schedule if any(reader.index_size > LARGE_INDEX for reader in readers) else inlined


def fuse_epilogue(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    """Merge an elementwise stage into the largest reduction that only it reads, unless it transposes that."""
    nest = schedule.nests[stage]
    sources = [schedule.flow.producer[b] for b in nest.stage.inputs if b in schedule.flow.producer]
    for source in sorted(sources, key=lambda source: -source.points):
        suits = source.reducer and reads_in_order(nest.stage, source)
        if suits and not why_not_reverse_inline(schedule, nest, schedule.nests[source.name]):
            return reverse_inline(schedule, stage, source.name)
    return schedule


def factor_reduction(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    """Offer to cut a long reduction into parts where its outputs are too few to occupy the device."""
    work, target = schedule.nests[stage].stage, choose.target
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
    parts = choose(Topic.RFACTOR, stage, "parts", counts, nearest(counts, enough))
    return rfactor(schedule, stage, axis.name, parts) if parts > 1 else schedule
