"""Finding strided vector accesses that can be done four at a time, as a transposition in registers.

Four vectors with the same strided lanes, at four consecutive offsets, cover one run of four elements for each lane.
Moving those runs and shuffling takes a quarter of the memory operations. Two or three that are left over are moved
the same way, in shorter runs.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence

from rlsched.ir.buffer import Buffer
from rlsched.ir.expr import TRUE, Expr, Load, Var, const, terms_of
from rlsched.ir.rewrite import loads, substitute
from rlsched.lower.program import Store

Quads = dict[Load, tuple[Load, ...]]  # from each member to all of them, by rising offset


@functools.lru_cache(maxsize=4096)
def lane_stride(index: Expr, lane: Var) -> int | None:
    """The distance between neighbouring lanes, if it is the same for all."""
    moving = [term for term in terms_of(index)[0] if lane in term[0].vars]
    return moving[0][1] if len(moving) == 1 and moving[0][0] is lane else None


def find_quads(run: Sequence[Store], lane: Var) -> tuple[Quads, Quads]:
    """The loads and the stores to group, among statements that all run, one after another."""
    if lane.extent < 4 or len(run) < 2:
        return {}, {}
    reads = loads(store.value for store in run)
    written: dict[Buffer, list[Load]] = {}
    for store in run:
        written.setdefault(store.place.buffer, []).append(store.place)
    # A grouped store is delayed until the last of its group, so only buffers that the run does not read qualify.
    for read in reads:
        written.pop(read.buffer, None)
    free = [place for places in written.values() if _are_disjoint(places, lane) for place in places]
    return _group(reads, lane), _group(free, lane)


def _are_disjoint(places: Sequence[Load], lane: Var) -> bool:
    stride = lane_stride(places[0].indices[0], lane)
    indices = [terms_of(place.indices[0]) for place in places]
    if any(terms != indices[0][0] for terms, _ in indices):
        return False
    if stride is None:  # It may depend on a size.
        offsets = {offset for _, offset in indices}
        starts = [substitute(places[0].indices[0], {lane: const(n)}) for n in range(lane.extent)]
        is_apart = all((b - a).lo > max(offsets) - min(offsets) for a, b in itertools.pairwise(starts))
        return is_apart and len(offsets) == len(places)
    return len({offset + stride * n for _, offset in indices for n in range(lane.extent)}) == len(places) * lane.extent


def _group(accesses: Iterable[Load], lane: Var) -> Quads:
    alike: dict[object, dict[int, Load]] = {}
    for access in accesses:
        (index,) = access.indices
        if access.mask is TRUE and not index.looks_up and lane in index.vars and lane_stride(index, lane) not in (1, 2):
            terms, offset = terms_of(index)
            alike.setdefault((access.buffer, terms), {})[offset] = access
    quads: Quads = {}
    for at in alike.values():
        for offset in sorted(at):
            if (count := next((n for n in range(4) if offset + n not in at), 4)) > 1:
                quad = tuple(at.pop(offset + n) for n in range(count))
                quads.update(dict.fromkeys(quad, quad))
    return quads
