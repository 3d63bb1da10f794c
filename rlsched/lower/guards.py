"""Keeping bounds checks out of inner loops.

A guard is a condition `terms < limit` that a point must meet. `known` holds the variables whose values are fixed
at this depth and the same for every GPU thread; the rest of a guard's terms are taken at their extremes.
"""

import math
from collections.abc import Callable, Sequence

from rlsched.ir.expr import TRUE, Call, Expr, Var, affine, all_of, call, const, terms_of
from rlsched.ir.rewrite import substituter
from rlsched.lower.program import Body, For, map_expressions, when

Guards = tuple[Expr, ...]

# Each static tail doubles the code of a tile.
_MAX_STATIC_TAILS = 2


def pending(conditions: Sequence[Expr]) -> Guards:
    return tuple(dict.fromkeys(condition for condition in conditions if condition is not TRUE))


def parts_of(guard: Expr, known: frozenset[Var]) -> tuple[Expr, Expr, int]:
    """(outer, inner, limit), with `guard` being `outer + inner < limit`."""
    assert isinstance(guard, Call)
    terms, _ = terms_of(guard.args[0])
    outer = affine([term for term in terms if term[0].vars <= known])
    return outer, guard.args[0] - outer, guard.args[1].lo


def shorten(var: Var, guards: Guards, known: frozenset[Var]) -> tuple[Expr, Guards]:
    """The extent at which a loop can stop, and the guards that are still needed inside it."""
    extent: Expr = const(var.extent)
    remaining = []
    for guard in guards:
        if var in guard.vars:
            outer, inner, limit = parts_of(guard, known)
            step = dict(terms_of(inner)[0]).get(var, 0)
            if step > 0:
                rest = inner - var * step
                extent = call("min", extent, (limit - rest.lo + step - 1 - outer) // step)
                if not rest.vars:
                    continue
        remaining.append(guard)
    return extent, tuple(remaining)


def peeled(loop: For, guards: Guards, known: frozenset[Var], build: Callable[[Guards], Body]) -> Body:
    """Where a loop's end is known only at run time, run its full tiles in one loop with no test, and then the rest."""
    var, full, longest, kept = loop.var, loop.extent, 0, list[Expr]()
    for guard in guards:
        outer, inner, limit = parts_of(guard, known)
        step = dict(terms_of(inner)[0]).get(var, 0)
        if step > 0 and var not in (rest := inner - var * step).vars and _is_open(outer):
            full = call("min", full, (limit - rest.hi + step - 1 - outer) // step)
            longest = max(longest, (rest.hi - rest.lo) // step + 1)
        else:
            kept.append(guard)
    if not longest:
        return (loop._replace(body=build(guards)),)
    full, late = call("max", full, 0), Var(f"{var.name}.late", min(var.extent, longest))
    edge = map_expressions(build(guards), substituter({var: full + late}))
    left = call("min", loop.extent - full, late.extent)
    return loop._replace(extent=full, body=build(tuple(kept))), For(late, left, loop.kind, edge)


def _is_open(outer: Expr) -> bool:
    """A size that varies and a diagonal both enter a guard with a negative factor. A fixed size's tail has none."""
    return any(factor < 0 for _, factor in terms_of(outer)[0])


def versions(guards: Guards, known: frozenset[Var], build: Callable[[Guards], Body], tails: int = 0) -> Body:
    """Build a tile once without its guards, for where it is full, and again for each kind of edge.

    Along a fixed size, where tiles start at multiples of their own, the last one's size is known too. Its guard
    then mentions only the tile's own loops, and folds away or becomes a constant mask when those are unrolled.
    """
    moving = [(guard, *parts_of(guard, known)) for guard in guards if not known.isdisjoint(guard.vars)]
    for guard, outer, inner, limit in moving if tails < _MAX_STATIC_TAILS else ():
        pitch = math.gcd(*(factor for _, factor in terms_of(outer)[0]))
        if inner.lo >= 0 and inner.hi < pitch:
            others = tuple(other for other in guards if other is not guard)
            last = (limit - 1) // pitch * pitch
            tail = inner < limit - last
            full = versions(others, known, build, tails + 1)
            if tail is TRUE:
                return when(outer < limit, full)
            edge = versions((*others, tail), known, build, tails + 1)
            return when(outer < last, full, when(outer < limit, edge))
    is_full = {guard: outer + inner.hi < limit for guard, outer, inner, limit in moving}
    is_full = {guard: test for guard, test in is_full.items() if test.vars}
    if not is_full:
        return build(guards)
    return when(all_of(is_full.values()), build(tuple(g for g in guards if g not in is_full)), build(guards))
