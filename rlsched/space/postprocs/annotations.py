"""Postprocessors that turn the schedule's root annotations into marks on loops."""

from rlsched.schedule import Schedule, fuse, parallel, unroll
from rlsched.schedule.state import PARALLEL, SERIAL, VECTOR, Loop, Nest, note
from rlsched.schedule.tile import tile_cuts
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


def apply_parallel(schedule: Schedule, target: Target) -> Schedule:
    """Fuse outer loops until there are as many jobs as the "parallel" annotation asks, and share those out."""
    wanted = note(schedule.notes, "parallel")
    for nest in schedule.roots() if wanted > 1 else ():
        names, jobs = [], 1
        for loop in parallel_loops(nest):
            if jobs < wanted:
                names.append(loop.name)
                jobs *= loop.extent
        # A custom rule may have given the stage its threads already.
        if jobs > 1 and PARALLEL not in [loop.kind for member in schedule.family(nest) for loop in member.loops]:
            if len(names) > 1:
                schedule = fuse(schedule, nest.stage.name, names)
            schedule = parallel(schedule, nest.stage.name, "_".join(names))
    return schedule


def apply_unroll(schedule: Schedule, target: Target) -> Schedule:
    """Unroll inner reduction loops, the last of them in part, while a statement's copies fit the "unroll" budget."""
    budget = note(schedule.notes, "unroll")
    for stage, nest in schedule.nests.items() if budget else ():
        if not nest.stage.reducer:
            continue
        run, tile = tile_cuts(nest)
        room = budget
        for loop in nest.loops[tile:]:
            room //= -(-loop.extent // target.lanes) if loop.kind is VECTOR else loop.extent
        # Unroll a short innermost loop fully even if that exceeds the budget, since unrolling part of it saves nothing.
        if run < tile and 2 <= room < nest.loops[tile - 1].extent < 2 * min(room, _LARGEST_FACTOR // 2):
            room = nest.loops[tile - 1].extent
        for loop in reversed(nest.loops[run:tile]):
            if room < 2 or loop.attached or loop.notes or loop.kind is not SERIAL:
                break
            if loop.extent > min(room, _LARGEST_FACTOR):
                schedule = unroll(schedule, stage, loop.name, min(1 << room.bit_length() - 1, _LARGEST_FACTOR))
                break
            schedule = unroll(schedule, stage, loop.name)
            room //= loop.extent
    return schedule
