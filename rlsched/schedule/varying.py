"""What a schedule's loops do at one size of a range. This feeds estimates and choices, and never the code."""

import functools
import math
from collections.abc import Mapping

from rlsched.ir.ranges import stage_at
from rlsched.ir.sizes import Sizes, length_of, value_at
from rlsched.schedule.state import PARALLEL, SERIAL, Dataflow, Loop, Nest, Schedule
from rlsched.schedule.tile import tile_cuts
from rlsched.targets.threads import WORTH_THREADS


def trips(nest: Nest, loop: Loop, sizes: Sizes) -> int:
    """The iterations that have work."""
    if not sizes:
        return loop.extent
    for axis in nest.stage.all_axes:
        if axis.name == loop.axis and axis.limit is not None:
            return min(loop.extent, -(-value_at(length_of(axis), sizes) // loop.stride))
    parts = dict(nest.derived).get(loop.axis, ())
    return (
        min(loop.extent, -(-math.prod(trips(nest, own, sizes) for own in parts) // loop.stride))
        if parts
        else loop.extent
    )


def version_for(schedule: Schedule, sizes: Sizes) -> tuple[Schedule, Sizes]:
    """The schedule that a call of these sizes takes, and the sizes by its own symbols."""
    if smaller := schedule.smaller:
        given = dict(zip(smaller.workload.symbols, map(sizes.__getitem__, schedule.workload.symbols), strict=True))
        if all(size <= symbol.hi for symbol, size in given.items()):
            return version_for(smaller, given)
    return schedule, sizes


def schedule_at(schedule: Schedule, sizes: Sizes) -> Schedule:
    """A schedule of the workload at those sizes, with each loop outside the register tiles cut to its trips."""
    if not sizes:
        return schedule
    is_small = sum(stage.points_at(sizes) for stage in schedule.workload.stages) < WORTH_THREADS
    nests = {name: _nest_at(nest, tuple(sizes.items()), is_small) for name, nest in schedule.nests.items()}
    flow = Dataflow(tuple(stage_at(stage, sizes) for stage in schedule.flow.stages))
    return Schedule(schedule.workload.at(sizes), flow, nests, schedule.notes, schedule.trace)


@functools.lru_cache(maxsize=4096)
def _nest_at(nest: Nest, pairs: tuple[tuple, ...], is_small: bool) -> Nest:
    """A call that `is_small` runs on one thread."""
    sizes: Mapping = dict(pairs)
    stage, tile = stage_at(nest.stage, sizes), tile_cuts(nest)[1]

    def cut(loops: tuple[Loop, ...]) -> tuple[Loop, ...]:
        kinds = {PARALLEL: SERIAL} if is_small else {}
        return tuple(own._replace(extent=trips(nest, own, sizes), kind=kinds.get(own.kind, own.kind)) for own in loops)

    triples = zip(nest.sizes, nest.stage.axes, stage.axes, strict=True)
    return nest._replace(
        stage=stage,
        loops=cut(nest.loops[:tile]) + nest.loops[tile:],
        sizes=tuple(size if old is new else min(size, new.extent) for size, old, new in triples),
        derived=tuple((name, cut(parts)) for name, parts in nest.derived),
    )
