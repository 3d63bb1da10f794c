"""What a schedule's loops do at one size of a range. This feeds estimates and choices, and never the code."""

import functools
import math
from collections.abc import Mapping

from rlsched.ir.ranges import stage_at
from rlsched.ir.sizes import Sizes, length_of, value_at
from rlsched.schedule.state import Dataflow, Loop, Nest, Schedule
from rlsched.schedule.tile import tile_cuts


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


def schedule_at(schedule: Schedule, sizes: Sizes) -> Schedule:
    """A schedule of the workload at those sizes, with each loop outside the register tiles cut to its trips."""
    if not sizes:
        return schedule
    nests = {name: _nest_at(nest, tuple(sizes.items())) for name, nest in schedule.nests.items()}
    flow = Dataflow(tuple(stage_at(stage, sizes) for stage in schedule.flow.stages))
    return Schedule(schedule.workload.at(sizes), flow, nests, schedule.notes, schedule.trace)


@functools.lru_cache(maxsize=4096)
def _nest_at(nest: Nest, pairs: tuple[tuple, ...]) -> Nest:
    sizes: Mapping = dict(pairs)
    stage, tile = stage_at(nest.stage, sizes), tile_cuts(nest)[1]

    def cut(loops: tuple[Loop, ...]) -> tuple[Loop, ...]:
        return tuple(loop._replace(extent=trips(nest, loop, sizes)) for loop in loops)

    triples = zip(nest.sizes, nest.stage.axes, stage.axes, strict=True)
    return nest._replace(
        stage=stage,
        loops=cut(nest.loops[:tile]) + nest.loops[tile:],
        sizes=tuple(size if old is new else min(size, new.extent) for size, old, new in triples),
        derived=tuple((name, cut(parts)) for name, parts in nest.derived),
    )
