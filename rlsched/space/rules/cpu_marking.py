"""The CPU's last rule: each stage's parallel jobs, its unrolling, and how far ahead it prefetches."""

import functools
import math
from collections.abc import Mapping
from math import log2

from rlsched.schedule import Schedule, annotate
from rlsched.schedule.access import Access, pattern
from rlsched.schedule.state import PARALLEL, SERIAL, VECTOR, Loop, Nest
from rlsched.schedule.tile import group_cut, tile_cuts
from rlsched.space import facts
from rlsched.space.decisions import Chooser, Then, Topic
from rlsched.space.facts import Jobs, Steps
from rlsched.space.postprocs.annotations import (
    Unrolling,
    parallel_trips,
    share_out,
    tile_copies,
    unrolled,
    unrolling_within,
)
from rlsched.targets import CpuTarget
from rlsched.targets.threads import WORTH_THREADS

JOBS_PER_CORE = 16
PREFETCH_DISTANCES = (0, 4, 16)  # in iterations
# Of a statement, by unrolling. More gain next to nothing, and the time to build grows with them.
_USUAL_COPIES, _MOST_COPIES = 64, 112


def mark_for_cpu(schedule: Schedule, stage: str, choose: Chooser) -> Schedule | Then:
    """A root annotation, which a custom rule may have set, takes the place of these decisions for all stages."""
    nest, target = schedule.nests[stage], choose.target
    assert isinstance(target, CpuTarget)
    if nest.host is None and target.threads > 1 and "parallel" not in dict(schedule.notes):
        cap = target.threads * JOBS_PER_CORE
        options = job_counts(schedule, nest, cap)
        # A range's small calls run on one thread anyway, so a stage that is large in the others loses nothing.
        if schedule.workload.symbols and _points(schedule, nest) >= 4 * WORTH_THREADS:
            options = options[1:] or options
        wanted = options[-1] if schedule.workload.largest_timed.points >= WORTH_THREADS else 1
        if stage not in schedule.constant_stages():
            describe = functools.partial(_jobs, schedule, nest, target)
            wanted = choose(Topic.PARALLEL, stage, "parallel", options, wanted, options[0], describe)
        schedule = share_out(schedule, nest, wanted)
    is_open = nest.stage.reducer and "unroll" not in dict(schedule.notes) and stage not in schedule.constant_stages()
    return Then(schedule, _unroll_and_prefetch) if is_open else schedule


def job_counts(schedule: Schedule, nest: Nest, cap: int) -> list[int]:
    """1, and the jobs that fusing each further outer loop gives, up to `cap`."""
    counts = [1]
    for _, trips in parallel_trips(schedule, nest):
        if trips > 1 and counts[-1] < cap:
            counts.append(min(cap, counts[-1] * trips))
    return counts


def _points(schedule: Schedule, nest: Nest) -> int:
    """With those of the stages inside it, at the largest timed size."""
    return sum([member.stage.points_at(schedule.workload.samples[-1].sizes) for member in schedule.family(nest)])


def _jobs(schedule: Schedule, nest: Nest, target: CpuTarget, wanted: int) -> tuple[Jobs]:
    count = 1
    for _, trips in parallel_trips(schedule, nest):
        count *= trips if count < wanted else 1
    others = any(loop.kind is PARALLEL for root in schedule.roots() for loop in root.loops)
    return (facts.jobs(count, _points(schedule, nest), target, 1, others),)


def _unroll_and_prefetch(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    nest, target = schedule.nests[stage], choose.target
    assert isinstance(target, CpuTarget)
    held, (run, tile) = tile_copies(nest, target.lanes), tile_cuts(nest)
    ways, default = _unrollings(nest.loops[max(run, group_cut(nest) or 0) : tile], held)
    describe = functools.partial(_unrolling, nest, held, ways, target)
    factor = choose(Topic.UNROLL, stage, "unroll", list(ways), default, 1, describe)
    if (loop := _rolled_loop(nest, ways[factor])) and loop.extent >= 8 and _streamed(nest, loop):
        describe = functools.partial(_prefetching, nest, held, ways, target, factor)
        distance = choose(Topic.PREFETCH, stage, "prefetch", PREFETCH_DISTANCES, 0, 0, describe)
        schedule = unrolled(schedule, stage, ways[factor])
        return annotate(schedule, stage, loop.name, "prefetch", distance) if distance else schedule
    return unrolled(schedule, stage, ways[factor])


@functools.lru_cache(maxsize=1024)
def _unrollings(run: tuple[Loop, ...], held: int) -> tuple[dict[int, Unrolling], int]:
    """The ways to unroll a reduction's loops, by their total factor, and the default's factor."""
    ways = {1: Unrolling()}
    for room in (2, 4, 8, 16, 32):
        if (way := unrolling_within(run, room)).factor * held <= _MOST_COPIES:
            ways.setdefault(way.factor, way)
    usual = unrolling_within(run, _USUAL_COPIES // held)
    return dict(sorted({usual.factor: usual, **ways}.items())), usual.factor


def _rolled_loop(nest: Nest, way: Unrolling) -> Loop | None:
    """The innermost reduction loop that is left, whole or in part."""
    run = nest.loops[slice(*tile_cuts(nest))]
    left = [loop for loop in run if loop.extent > 1 and loop.kind is SERIAL and (loop.name, None) not in way.loops]
    return left[-1] if left else None


def _streamed(nest: Nest, loop: Loop) -> Access | None:
    """The largest operand that is loaded in vectors, and moves with the loop."""
    vector = nest.loops[-1]
    reads = [read for read in pattern(nest.stage).reads if vector.axis in read.strides and loop.axis in read.strides]
    return max(reads, key=lambda read: read.buffer.size) if reads and vector.kind is VECTOR else None


def _unrolling(nest: Nest, held: int, ways: Mapping[int, Unrolling], target: CpuTarget, factor: int) -> tuple[Steps]:
    loop, trips, remainder, stride, nbytes = _rolled_loop(nest, ways[factor]), 1, False, 0, 0
    if loop:
        part = dict(ways[factor].loops).get(loop.name) or 1
        trips, remainder = math.ceil(loop.extent / part), loop.extent % part > 0
        if read := _streamed(nest, loop):
            stride, nbytes = read.itemsize * abs(read.strides[loop.axis]) * loop.stride, read.buffer.nbytes
    sizes = log2(held) / 2 - 1, log2(held * factor) / 2 - 2, log2(trips) / 4
    return (Steps(*sizes, remainder, log2(1 + stride) / 4 - 2, facts.over(nbytes, target.caches[1])),)


def _prefetching(
    nest: Nest, held: int, ways: Mapping[int, Unrolling], target: CpuTarget, factor: int, _: int
) -> tuple[Steps]:
    return _unrolling(nest, held, ways, target, factor)
