"""A workload whose sizes vary: the fixed workload at any of them, and the sizes to time and check it at."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from rlsched.ir.buffer import Buffer
from rlsched.ir.expr import Expr, Load, Symbol, Var, const
from rlsched.ir.rewrite import rewrite_loads, substitute
from rlsched.ir.sizes import Sizes, length_of, shape_at, value_at
from rlsched.ir.stage import Stage

if TYPE_CHECKING:
    from rlsched.ir.workload import Workload

# The timed sizes are at these shares of the range's logarithm.
_TIMED_AT = (1 / 6, 1 / 2, 5 / 6)
# Timing keeps to the part of the range with less work than this, or than so many times that of its low end.
_TIMED_POINTS, _TIMED_GROWTH = 1 << 30, 512
_ALL_HIGH_POINTS = 1 << 32  # Above this, the symbols are checked at their high ends one at a time.
_POINTS_IN_A_BYTE = 16  # A byte takes about as long to move as this many multiply-adds.
# A small call is repeated, so that it weighs about as much in the total time as a large one.
_REPEAT_POWER, _MOST_REPEATS = 0.8, 48


class Sample(NamedTuple):
    sizes: dict[Symbol, int]
    repeats: int


def buffer_at(buffer: Buffer, sizes: Sizes) -> Buffer:
    if not buffer.varies:
        return buffer
    return Buffer.dense(buffer.name, shape_at(buffer.dims, sizes), buffer.dtype, buffer.scope)


def stage_at(stage: Stage, sizes: Sizes) -> Stage:
    return _stage_at(stage, tuple(sizes.items())) if stage.symbols else stage


@functools.lru_cache(maxsize=4096)
def _stage_at(stage: Stage, pairs: tuple[tuple[Symbol, int], ...]) -> Stage:
    sizes = dict(pairs)
    axes = {axis: Var(axis.name, value_at(length_of(axis), sizes)) for axis in stage.all_axes}
    values: dict[Var, Expr] = {symbol: const(value) for symbol, value in pairs}
    values |= {old: new for old, new in axes.items() if old is not new}

    def fixed(expr: Expr) -> Expr:
        return rewrite_loads(substitute(expr, values), lambda x: Load(buffer_at(x.buffer, sizes), x.indices, x.mask))

    def own(chosen: Sequence[Var]) -> tuple[Var, ...]:
        return tuple(axes[axis] for axis in chosen)

    outputs, into = tuple(buffer_at(output, sizes) for output in stage.outputs), stage.into
    scatter = [into._replace(base=buffer_at(into.base, sizes), ordered=own(into.ordered))] if into else []
    terms, epilogue = tuple(map(fixed, stage.values)), None if stage.epilogue is None else fixed(stage.epilogue)
    return Stage(outputs, own(stage.axes), terms, own(stage.reduce_axes), stage.reducer, epilogue, *scatter)


def work_at(workload: Workload, sizes: Sizes) -> int:
    """In multiply-adds, or as many as would take the time of moving the tensors that vary."""
    buffers = [*workload.inputs, *(output for stage in workload.stages for output in stage.outputs)]
    nbytes = sum(buffer_at(buffer, sizes).nbytes for buffer in buffers if buffer.varies)
    return sum(stage.points_at(sizes) for stage in workload.stages) + _POINTS_IN_A_BYTE * nbytes


def _along(symbols: Sequence[Symbol], share: float) -> dict[Symbol, int]:
    return {own: round(max(1, own.lo) * (own.hi / max(1, own.lo)) ** share) for own in symbols}


def timed_samples(workload: Workload) -> list[Sample]:
    """Small, middling and large. A range's time is that of these calls together."""
    if not (symbols := workload.symbols):
        return [Sample({}, 1)]
    budget = max(_TIMED_POINTS, _TIMED_GROWTH * work_at(workload, _along(symbols, 0)))
    reach = next(n / 16 for n in range(16, -1, -1) if work_at(workload, _along(symbols, n / 16)) <= budget)
    chosen = [sizes for sizes, _ in itertools.groupby(_along(symbols, reach * share) for share in _TIMED_AT)]
    ratios = [work_at(workload, chosen[-1]) / work_at(workload, sizes) for sizes in chosen]
    repeats = [max(1, min(_MOST_REPEATS, round(ratio**_REPEAT_POWER))) for ratio in ratios]
    return list(map(Sample, chosen, repeats))


def small_checks(workload: Workload) -> list[dict[Symbol, int]]:
    """Beside the timed sizes: the low end, and different primes, which leave a tail of every tile."""
    starts = itertools.cycle((13, 19, 7, 11))
    odd = {own: min(own.hi, _prime_from(own.lo - 1 + next(starts))) for own in workload.symbols}
    return [{own: own.lo for own in workload.symbols}, odd] if odd else []


def _prime_from(start: int) -> int:
    return next(n for n in itertools.count(start) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def large_checks(workload: Workload) -> list[dict[Symbol, int]]:
    """The high end, at which only a kernel that is to be used is checked."""
    high = {own: own.hi for own in workload.symbols}
    if len(high) < 2 or work_at(workload, high) <= _ALL_HIGH_POINTS:
        return [high] if high else []
    return [{own: own.hi if own is raised else own.lo for own in high} for raised in high]
