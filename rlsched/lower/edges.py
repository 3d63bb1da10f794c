"""The last tile along a size that varies. Its length is not known, so a tile of accumulators is built at a few."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rlsched.ir.expr import Expr, Symbol, Var, call
from rlsched.lower.guards import Guards, parts_of, pending
from rlsched.lower.program import Body, when

_LENGTHS = 3  # beside the whole. Each adds to the time of a build.


class Edge(NamedTuple):
    """A loop of the tile, of which `left` iterations are inside the tensor. `lanes` is 0 unless it runs in vectors."""

    guard: Expr
    var: Var
    left: Expr
    lanes: int


class Cut(NamedTuple):
    """How one version of a tile stays inside the tensor, with no branch in its reduction.

    A row past the end reads the last one again, by `clamps`, and is not written. Lanes past the end are masked.
    """

    reads: Guards = ()
    writes: Guards = ()
    clamps: Mapping[Var, Expr] = {}

    def to(self, edge: Edge, sure: int, length: int) -> "Cut":
        """For an edge of which more than `sure` and at most `length` iterations are left."""
        var, kept = edge.var, edge.var < length
        inside = (var <= sure) | edge.guard
        writes = pending([*self.writes, kept, inside])
        if edge.lanes:
            return Cut(pending([*self.reads, kept, inside]), writes, self.clamps)
        last = call("max", edge.left - 1, sure)
        return Cut(pending([*self.reads, kept]), writes, {**self.clamps, var: call("min", var, last)})


def edges_of(guards: Guards, known: frozenset[Var], lanes: Mapping[Var, int]) -> list[Edge]:
    """Those in vectors come first. `lanes` has the tile's loops."""
    found: dict[Expr, Edge] = {}
    for guard in (own for own in guards if Symbol in map(type, own.vars)):
        outer, inner, limit = parts_of(guard, known)
        if isinstance(inner, Var) and inner in lanes:
            found.setdefault(inner, Edge(guard, inner, limit - outer, lanes[inner]))
    return sorted(found.values(), key=lambda edge: not edge.lanes)


def edge_versions(edges: Sequence[Edge], build: Callable[[Cut], Body]) -> Body:
    """The whole tile, and for the first edge that cuts it, shorter ones. Any later edge keeps its full length."""
    if not edges:
        return build(Cut())
    (edge, *later), cut = edges, Cut()
    for other in later:
        cut = cut.to(other, 0, other.var.extent)
    unit = edge.lanes or 1
    count = -(-(edge.var.extent - 1) // unit)
    lengths = sorted({-(-count * part // _LENGTHS) * unit for part in range(_LENGTHS + 1)})
    body: Body = ()
    for sure, length in itertools.pairwise(lengths):
        body = when(edge.left > sure, build(cut.to(edge, sure, length)), body)
    for other in later:
        body = when(other.left > 0, body)
    return when(edge.left >= edge.var.extent, edge_versions(later, build), body)
