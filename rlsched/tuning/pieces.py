"""Cutting a range into pieces that are tuned apart, and joining their schedules into one that picks at run time."""

from collections.abc import Sequence

from rlsched.ir.expr import TRUE
from rlsched.ir.sizes import symbols_in
from rlsched.ir.workload import Workload
from rlsched.schedule import Schedule, replay, split_range
from rlsched.targets import Target

_CUTS = (8, 32, 128)  # Lengths of a sum. The best tiles, and whether packing pays, change at about this pace.


def pieces_of(workload: Workload, target: Target) -> list[Workload]:
    """In rising order. Most workloads are their own only piece.

    A range is cut where the length of a sum varies, since tiles for long sums are mostly padding in short ones.
    One with constants is never cut, as each piece would keep a packed copy of its own.
    """
    limits = [axis.limit for stage in workload.stages for axis in stage.reduce_axes if axis.limit is not None]
    if target.kind != "cpu" or workload.constants or not limits:
        return [workload]
    size = max(symbols_in(limits), key=lambda own: own.hi / own.lo)
    ends = [*(cut for cut in _CUTS if 2 * size.lo <= cut <= size.hi / 2), size.hi]
    starts = [size.lo, *(end + 1 for end in ends[:-1])]
    pieces = [workload.narrowed(size, start, end) for start, end in zip(starts, ends, strict=True)]
    # A piece's trace is replayed on the range that starts at the low end, which must have the same loops and masks.
    is_alike = all(
        _outline(piece) == _outline(workload.narrowed(size, size.lo, end))
        for piece, end in zip(pieces, ends, strict=True)
    )
    return pieces if is_alike and len(pieces) > 1 else [workload]


def _outline(workload: Workload) -> list[object]:
    return [
        ([(axis.extent, axis.limit is None) for axis in stage.all_axes], [load.mask is TRUE for load in stage.loads])
        for stage in workload.stages
    ] + [len(workload.symbols)]


def joined(workload: Workload, schedules: Sequence[Schedule]) -> Schedule:
    """From a schedule of each of its pieces."""
    *lower, last = schedules
    if not lower:
        return replay(workload, last.trace)
    (cut,) = lower[-1].narrowed_in(workload)
    size = next(own for own in workload.symbols if own.number == cut.number)
    smaller = joined(workload.narrowed(size, size.lo, cut.hi), lower)
    return split_range(replay(workload, last.trace), size.name, cut.hi, smaller.trace)
