"""Bounds inference: which box of a producer the loops inside a given one need.

Boxes are never clipped to their tensor. A producer's box therefore always covers what its consumers' boxes
read, and lowering skips the points that fall outside the tensor.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rlsched.ir.buffer import SHARED
from rlsched.ir.expr import Call, Const, Expr, Var, terms_of
from rlsched.ir.stage import Stage
from rlsched.schedule.state import THREADS, VIRTUAL, Dataflow, Loop, Nest


class Reach(NamedTuple):
    """At point x of the host, one dimension is read from `factors . x + lo` to `factors . x + hi`.

    Beside the host's axes, x has their quotients, with names such as "i//4".
    """

    factors: tuple[tuple[str, int], ...]
    lo: int
    hi: int


def inner_loops(host: Nest, depth: int, scope: str) -> tuple[Loop, ...]:
    """The loops that an attached stage's region spans.

    One region serves every virtual thread, and in shared memory every thread.
    """
    served = (VIRTUAL, *THREADS) if scope == SHARED else (VIRTUAL,)
    return (*[loop for loop in host.loops[:depth] if loop.kind in served], *host.loops[depth:])


def spans(nest: Nest, loops: Iterable[Loop]) -> dict[str, int]:
    """The length of each axis that these loops run over; absent means 1. Part of a fused loop counts as all of it."""
    result: dict[str, int] = {}
    for loop in loops:
        if loop.extent > 1:
            result[loop.axis] = result.get(loop.axis, 1) + (loop.extent - 1) * loop.stride
    for name, parts in reversed(nest.derived):
        if (span := result.pop(name, 1)) > 1:
            for part in parts:
                extent = span if len(parts) == 1 else part.extent
                result[part.axis] = result.get(part.axis, 1) + (extent - 1) * part.stride
    return result


def quotient_of(name: str) -> tuple[str, int]:
    """The axis and the divisor, which is 1 for an axis's own name."""
    axis, _, divisor = name.partition("//")
    return axis, int(divisor or 1)


def span_of(name: str, nest: Nest, inner: Sequence[Loop], span: Mapping[str, int]) -> int:
    """Of an axis or a quotient, where the loops `inner` have the spans `span`."""
    if "//" not in name:
        return span.get(name, 1)
    axis, divisor = quotient_of(name)
    outer = [loop for loop in nest.loops if loop not in inner and loop.extent > 1]
    for fused, parts in reversed(nest.derived):
        outer += [part for part in parts if part.extent > 1] if any(loop.axis == fused for loop in outer) else []
    is_aligned = nest.host is None and all(loop.stride % divisor == 0 for loop in outer if loop.axis == axis)
    return (span.get(axis, 1) - 1 + (0 if is_aligned else divisor - 1)) // divisor + 1


def region_sizes(flow: Dataflow, producer: Stage, host: Nest, depth: int, scope: str) -> tuple[int, ...]:
    span = spans(host, inner := inner_loops(host, depth, scope))
    sizes = []
    for factors, lo, hi in reach(flow, producer, host.stage):
        size = hi - lo + 1
        for axis, factor in factors:
            size += abs(factor) * (span_of(axis, host, inner, span) - 1)
        sizes.append(size)
    return tuple(sizes)


@functools.lru_cache(maxsize=8192)
def reach(flow: Dataflow, producer: Stage, host: Stage) -> tuple[Reach, ...]:
    """For each dimension of a producer whose consumers are all the host or inside it."""
    reads: list[list[Reach | None]] = [[] for _ in producer.axes]
    for consumer in flow.consumers[producer.name]:
        if consumer is host:
            known = {axis: Reach(((axis.name, 1),), 0, 0) for axis in host.axes + host.reduce_axes}
        else:
            known = dict(zip(consumer.axes, reach(flow, consumer, host), strict=True))
            known.update({axis: Reach((), 0, axis.hi) for axis in consumer.reduce_axes})
        for load in consumer.loads:
            if load.buffer in producer.outputs:
                for found, index in zip(reads, load.indices, strict=True):
                    found.append(_compose(index, known))
    return tuple(_union(found, axis.extent) for found, axis in zip(reads, producer.axes, strict=True))


def _compose(index: Expr, known: dict[Var, Reach]) -> Reach | None:
    terms, offset = terms_of(index)
    factors: dict[str, int] = {}
    lo = hi = offset
    for atom, scale in terms:
        inner = known[atom] if type(atom) is Var else _quotient(atom, known) or Reach((), atom.lo, atom.hi)
        lo += scale * (inner.lo if scale > 0 else inner.hi)
        hi += scale * (inner.hi if scale > 0 else inner.lo)
        for axis, factor in inner.factors:
            if factors.get(axis, 0) * factor * scale < 0:
                return None  # The terms cancel here, but not over the consumer's box.
            factors[axis] = factors.get(axis, 0) + factor * scale
    return Reach(tuple(sorted(factors.items())), lo, hi)


def _quotient(atom: Expr, known: dict[Var, Reach]) -> Reach | None:
    match atom:
        case Call(op="floordiv", args=(Var() as var, Const() as divisor)) if var in known:
            match known[var]:
                case Reach([(axis, 1)], 0, 0) if "//" not in axis:
                    return Reach(((f"{axis}//{divisor.lo}", 1),), 0, 0)
    return None


def _union(reads: list[Reach | None], extent: int) -> Reach:
    boxes = [read for read in reads if read is not None]
    if len(boxes) < len(reads) or any(box.factors != boxes[0].factors for box in boxes):
        return Reach((), 0, extent - 1)
    return Reach(boxes[0].factors, min(box.lo for box in boxes), max(box.hi for box in boxes))
