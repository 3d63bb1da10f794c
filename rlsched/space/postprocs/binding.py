"""The postprocessors that finish a schedule's GPU threads: placing virtual ones, and binding unbound stages."""

from rlsched.ir.buffer import SHARED
from rlsched.schedule import Schedule, bind, fuse, reorder, split
from rlsched.schedule.state import BLOCKS, THREADS, VECTOR, VIRTUAL, Nest
from rlsched.schedule.tile import threads_of, tile_cuts
from rlsched.space.postprocs.annotations import outer_loops
from rlsched.targets import Target

_THREADS = 256


def interleave_virtual_threads(schedule: Schedule, target: Target) -> Schedule:
    """Move each virtual thread loop into its stage's register tile, inside any reduction loop there."""
    for stage, nest in schedule.nests.items():
        if VIRTUAL not in [loop.kind for loop in nest.loops]:
            continue
        reducing = [n for n, loop in enumerate(nest.loops, 1) if loop.reduces and loop.kind is not VECTOR]
        outer = nest.loops[: max([tile_cuts(nest)[1], *reducing])]
        if (order := tuple(sorted(outer, key=lambda loop: loop.kind is VIRTUAL))) != outer:
            schedule = reorder(schedule, stage, [loop.name for loop in order])
    return schedule


def _fused(schedule: Schedule, nest: Nest) -> tuple[Schedule, str]:
    names = [loop.name for loop in outer_loops(nest)]
    return (fuse(schedule, nest.stage.name, names) if names else schedule), "_".join(names)


def bind_the_rest(schedule: Schedule, target: Target) -> Schedule:
    """Spread an unbound root stage over blocks and threads, and an unbound shared stage over its block's threads."""
    for root in schedule.roots():
        stage, shared = root.stage.name, [nest for nest in schedule.family(root) if nest.scope == SHARED]
        if not any(loop.kind in BLOCKS or loop.kind in THREADS for loop in root.loops):
            schedule, loop = _fused(schedule, root)
            if loop and not (shared or root.tensor_core):
                extent = schedule.nests[stage].loops[0].extent
                schedule = split(schedule, stage, loop, (None, min(extent, _THREADS)))
                schedule, loop = bind(schedule, stage, f"{loop}.1", "thread.x"), f"{loop}.0"
            schedule = bind(schedule, stage, loop, "block.x") if loop else schedule
        threads = sorted(threads_of(root).items(), reverse=True)
        for nest in shared if threads else ():
            if not any(loop.kind in THREADS for loop in nest.loops) and outer_loops(nest):
                schedule, loop = _fused(schedule, nest)
                schedule = split(schedule, nest.stage.name, loop, (None, *(extent for _, extent in threads)))
                for part, (axis, _) in enumerate(threads, 1):
                    schedule = bind(schedule, nest.stage.name, f"{loop}.{part}", axis)
    return schedule
