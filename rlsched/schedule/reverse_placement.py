"""Computing a consumer inside its producer's loops.

An attached stage always runs before its host's statement. So the consumer takes over the producer's outer loops, and
the producer is attached to it with the loops that are left.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rlsched.errors import ScheduleError
from rlsched.ir.buffer import LOCAL, SHARED
from rlsched.ir.sizes import length_of
from rlsched.schedule.bounds import reach, region_sizes, spans
from rlsched.schedule.decomposition import INIT, is_bound
from rlsched.schedule.placement import MAX_LOOPS_AROUND, TOO_DEEP, TOO_FAR, is_too_far
from rlsched.schedule.state import VECTOR, Loop, Nest, Schedule, note, plain_nest


class _Half(NamedTuple):
    """The loops on one side of a cut, with the derived axes that they count through."""

    loops: tuple[Loop, ...]
    derived: tuple[tuple[str, tuple[Loop, ...]], ...]

    def along(self, axis: str) -> list[Loop]:
        return [loop for _, parts in [("", self.loops), *self.derived] for loop in parts if loop.axis == axis]


def reverse_compute_at(schedule: Schedule, stage: str, producer: str, loop: str) -> Schedule:
    """Compute, at the end of each iteration of a loop of `producer`, the part of `stage` that reads the finished tile.

    At `i.0`, `(for i.0: for i.1: t[i] = ...); (for i: u[i] = f(t[i]))` becomes
    `for i.0: (for i.1: t[i] = ...); (for i.1: u[i] = f(t[i]))`. The loops down to `loop` now belong to `stage`, and
    are named after its axes. The producer keeps its other loops, and gets a buffer of one tile.
    """
    nest, source = schedule.nest(stage), schedule.nest(producer)
    moved = moved_nests(schedule, nest, source, source.position(loop) + 1)
    if isinstance(moved, str):
        places = enumerate(source.loops, 1)
        legal = [place.name for n, place in places if not isinstance(moved_nests(schedule, nest, source, n), str)]
        reason = f"{moved}. Legal: {', '.join(legal) or 'none'}"
        raise ScheduleError(f"cannot compute {stage} at {producer}.{loop}: {reason}")
    return schedule.after(("reverse_compute_at", stage, producer, loop), *moved)


def moved_nests(schedule: Schedule, nest: Nest, source: Nest, depth: int) -> list[Nest] | str:
    """The nests that change when `nest` moves inside the first `depth` loops of `source`, or why it cannot."""
    if reason := _why_not_together(schedule, nest, source) or _why_not_shared(source.loops[:depth]):
        return reason
    name, consumer = source.stage.name, nest.stage
    outer, inner = _half(source, source.loops[:depth]), _half(source, source.loops[depth:])
    if cut := dict(outer.derived).keys() & dict(inner.derived).keys():
        return f"it is part way through the loops made from {min(cut)}, so its tile is not a box"

    tile, axes = spans(source, inner.loops), dict[str, str]()
    for axis, read in zip(source.stage.axes, reach(schedule.flow, source.stage, consumer), strict=True):
        strides = [loop.stride for loop in outer.along(axis.name) if loop.extent > 1]
        if not strides or axis.extent == 1:
            continue
        if min(strides) < tile.get(axis.name, 1):
            return f"its tile has gaps along {axis.name}; reorder that axis's loops from the coarsest to the finest"
        free = [
            own.name for own in consumer.axes if length_of(own) == length_of(axis) and own.name not in axes.values()
        ]
        if (own := next((own for own in free if read == (((own, 1),), 0, 0)), None)) is None:
            return f"it does not read {name} element for element along {axis.name}; use compute_at"
        axes[axis.name] = own

    host = _host(nest, outer, axes, {own: tile.get(axis, 1) for axis, own in axes.items()}, name)
    sizes = region_sizes(schedule.flow, source.stage, host, depth, LOCAL)
    if any(size > tile.get(axis.name, 1) for axis, size in zip(source.stage.axes, sizes, strict=True)):
        return f"it reads past the tile of {name}; use compute_at"
    # Every axis needs a loop, and so does a scalar.
    plain = plain_nest(source.stage, sizes)
    units = [loop._replace(extent=1) for loop in plain.loops if not inner.along(loop.axis)]
    derived = (*[entry for entry in plain.derived if entry not in inner.derived], *inner.derived)
    child = source._replace(loops=(*units, *inner.loops), sizes=sizes, derived=derived, host=consumer.name, scope=LOCAL)

    changed = [host, child]
    for around, place in enumerate(outer.loops, 1):
        for other in schedule.attached(place):
            if region_sizes(schedule.flow, other.stage, host, around, LOCAL) != other.sizes:
                return f"it would change the region of {other.stage.name}; place that afterwards"
            changed.append(other._replace(host=consumer.name))
    family = schedule.family(source)
    if len(units) + max(depth, *[len(schedule.loops_around(member)) for member in family]) > MAX_LOOPS_AROUND:
        return TOO_DEEP
    return TOO_FAR if any(is_too_far(schedule, member, nest) for member in family) else changed


def _why_not_together(schedule: Schedule, nest: Nest, source: Nest) -> str | None:
    name, readers = source.stage.name, schedule.flow.consumers[source.stage.name]
    if nest.stage not in readers:
        return f"it does not read {name}; name the stage that makes one of its inputs"
    if schedule.is_output(source.stage) or len(readers) > 1:
        return f"it is not the only use of {name}, of which only a tile would be kept; apply cache_write to {name}"
    if nest.stage.into:
        return "it is a scatter; leave it at the root"
    if source.host is not None:
        return f"{name} is already computed inside {source.host}; move {nest.stage.name} first"
    if nest.host is not None or any(loop.attached for loop in nest.loops):
        return "it takes part in a compute_at, and would lose its loops; move it first"
    if any(member.scope == SHARED or any(map(is_bound, member.loops)) for member in schedule.family(source)):
        return f"{name} uses GPU threads or shared memory; bind the loops afterwards"
    return None


def _why_not_shared(loops: Sequence[Loop]) -> str | None:
    for loop in loops:
        if loop.reduces:
            return f"the results are not finished inside the reduction loop {loop.name}"
        if loop.kind is VECTOR:
            return "that is a vector loop"
        if note(loop.notes, INIT):
            return f"the results are initialised outside {loop.name}; apply decompose_reduction afterwards"
    return None


def _half(nest: Nest, loops: tuple[Loop, ...]) -> _Half:
    half = _Half(loops, ())
    for entry in reversed(nest.derived):
        if half.along(entry[0]):
            half = _Half(loops, (entry, *half.derived))
    return half


def _host(nest: Nest, outer: _Half, axes: dict[str, str], tile: dict[str, int], child: str) -> Nest:
    """The consumer with the producer's outer loops, and then plain loops over one tile.

    `axes` gives the consumer's axis for each of the producer's that those loops move along. The other axes stay at
    zero, and become axes of one point.
    """
    names = dict(axes)

    def renamed(text: str) -> str:
        return re.sub(r"[a-z]+\d*", lambda word: names.setdefault(word[0], f"unit{len(names) - len(axes)}"), text)

    def moved(loops: Sequence[Loop]) -> tuple[Loop, ...]:
        return tuple([loop._replace(name=renamed(loop.name), axis=renamed(loop.axis)) for loop in loops])

    *loops, last = moved(outer.loops)
    derived = {renamed(name): moved(parts) for name, parts in outer.derived}
    units = {own: () for axis, own in names.items() if axis not in axes}
    plain = plain_nest(nest.stage)
    outer = _Half((*loops, last._replace(attached=(*last.attached, child))), tuple({**units, **derived}.items()))

    inner = []
    for loop in plain.loops:
        if loop.axis not in tile:
            inner.append(loop)
        elif tile[loop.axis] > 1:
            number = 1 + max(int(part.name.split(".")[1]) for part in outer.along(loop.axis))
            inner.append(loop._replace(name=f"{loop.axis}.{number}", extent=tile[loop.axis]))
    return nest._replace(loops=(*outer.loops, *inner), derived=(*plain.derived, *outer.derived))
