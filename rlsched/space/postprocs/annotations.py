"""Postprocessors that turn the schedule's root annotations into marks on loops."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rlsched.schedule import Schedule, fuse, parallel, unroll
from rlsched.schedule.intrinsics import covered
from rlsched.schedule.state import PARALLEL, SERIAL, VECTOR, Loop, Nest, note
from rlsched.schedule.tile import tile_cuts
from rlsched.schedule.varying import trips
from rlsched.targets import Target

# A stage with fewer points than this, and no attached stages, finishes before the other threads have woken.
_SMALLEST_PARALLEL = 4096
_LARGEST_FACTOR = 16


def outer_loops(nest: Nest) -> list[Loop]:
    """The leading spatial loops that could be fused."""
    loops = []
    for loop in nest.loops:
        if loop.reduces or loop.kind is not SERIAL or loop.notes:
            break
        loops.append(loop)
        if loop.attached:
            break
    return loops


def parallel_loops(nest: Nest) -> list[Loop]:
    """The loops of a root stage that could be fused into a parallel loop."""
    is_large = nest.stage.points >= _SMALLEST_PARALLEL or any(loop.attached for loop in nest.loops)
    return outer_loops(nest) if is_large else []


def parallel_trips(schedule: Schedule, nest: Nest) -> list[tuple[Loop, int]]:
    """With their iterations. Those of a range are at its smallest timed size, where jobs are the hardest to find."""
    sizes = schedule.workload.samples[0].sizes
    return [(loop, max(min(2, loop.extent), trips(nest, loop, sizes))) for loop in parallel_loops(nest)]


def share_out(schedule: Schedule, nest: Nest, wanted: int) -> Schedule:
    """Fuse a root stage's outer loops until there are `wanted` jobs, and share those among the threads."""
    names, jobs = [], 1
    for loop, count in parallel_trips(schedule, nest):
        if jobs < wanted:
            names.append(loop.name)
            jobs *= count
    # A custom rule may have given the stage its threads already.
    if jobs == 1 or PARALLEL in [loop.kind for member in schedule.family(nest) for loop in member.loops]:
        return schedule
    if len(names) > 1:
        schedule = fuse(schedule, nest.stage.name, names)
    return parallel(schedule, nest.stage.name, "_".join(names))


def apply_parallel(schedule: Schedule, target: Target) -> Schedule:
    """Give each root stage as many jobs as the "parallel" annotation asks."""
    wanted = note(schedule.notes, "parallel")
    for nest in schedule.roots() if wanted > 1 else ():
        schedule = share_out(schedule, nest, wanted)
    return schedule


class Unrolling(NamedTuple):
    """`loops` has each name, innermost first, and its factor or None for the whole. `factor` is their product."""

    factor: int = 1
    loops: tuple[tuple[str, int | None], ...] = ()


def tile_copies(nest: Nest, lanes: int) -> int:
    """The copies of a statement that a nest's register tile makes."""
    tile = nest.loops[tile_cuts(nest)[1] :]
    steps = covered(nest)
    return math.prod([-(-loop.extent // steps.get(loop.name, lanes if loop.kind is VECTOR else 1)) for loop in tile])


def unrolling_within(run: Sequence[Loop], room: int) -> Unrolling:
    """Unroll the inner loops of a reduction, the last of them in part, by a factor of `room` in all."""
    # Unroll a short innermost loop fully even if that exceeds the room, since unrolling part of it saves nothing.
    if run and 2 <= room < run[-1].extent < 2 * min(room, _LARGEST_FACTOR // 2):
        room = run[-1].extent
    total, loops = 1, list[tuple[str, int | None]]()
    for loop in reversed(run):
        if room < 2 or loop.attached or loop.notes or loop.kind is not SERIAL:
            break
        if loop.extent > min(room, _LARGEST_FACTOR):
            part = min(1 << room.bit_length() - 1, _LARGEST_FACTOR)
            return Unrolling(total * part, (*loops, (loop.name, part)))
        loops.append((loop.name, None))
        total, room = total * loop.extent, room // loop.extent
    return Unrolling(total, tuple(loops))


def unrolled(schedule: Schedule, stage: str, way: Unrolling) -> Schedule:
    for loop, factor in way.loops:
        schedule = unroll(schedule, stage, loop, factor)
    return schedule


def apply_unroll(schedule: Schedule, target: Target) -> Schedule:
    """Unroll each reduction while a statement's copies fit the budget in the "unroll" annotation."""
    budget = note(schedule.notes, "unroll")
    for stage, nest in schedule.nests.items() if budget else ():
        if nest.stage.reducer:
            run, room = nest.loops[slice(*tile_cuts(nest))], budget // tile_copies(nest, target.lanes)
            schedule = unrolled(schedule, stage, unrolling_within(run, room))
    return schedule
