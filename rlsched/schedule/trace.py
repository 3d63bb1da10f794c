"""Traces: the primitives that made a schedule, as JSON and as text."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rlsched.errors import ScheduleError, suggest
from rlsched.ir.workload import Workload
from rlsched.schedule.decomposition import decompose_reduction
from rlsched.schedule.intrinsics import tensorize
from rlsched.schedule.loops import annotate, bind, fuse, parallel, reorder, split, unroll, vectorize
from rlsched.schedule.operands import cache_operand
from rlsched.schedule.placement import compute_at, storage_align, swizzle, transform_layout
from rlsched.schedule.reverse_placement import reverse_compute_at
from rlsched.schedule.rewrites import rewrite
from rlsched.schedule.stages import cache_read, cache_write, inline, reverse_inline, rfactor
from rlsched.schedule.state import Schedule


def fall_back(schedule: Schedule, trace: Iterable[Sequence[Any]]) -> Schedule:
    """Give the trace of the schedule that runs a call again, when a rewrite finds that it cannot take the inputs."""
    if not schedule.rewritten.flags:
        raise ScheduleError("nothing can make this schedule fall back; apply a rewrite that watches its inputs first")
    return with_fallback(schedule, _replayed(schedule.workload, _frozen(trace)))


def with_fallback(schedule: Schedule, fallback: Schedule) -> Schedule:
    if fallback.rewritten.flags or fallback.smaller:
        raise ScheduleError("a fallback must take every input by itself; give a trace with no such rewrite or split")
    rewritten = schedule.rewritten._replace(fallback=fallback)
    return schedule.but(rewritten=rewritten, trace=(*schedule.trace, ("fall_back", fallback.trace)))


def split_range(schedule: Schedule, size: str, most: int, trace: Iterable[Sequence[Any]]) -> Schedule:
    """Run the calls in which a size, such as "size0", is at most `most` by another schedule.

    `trace` is of that schedule, for the workload whose range ends there. It may split its own range again.
    """
    symbols = {own.name: own for own in schedule.workload.symbols}
    if size not in symbols:
        raise ScheduleError(f"{schedule.workload.name} has no size {size!r} that varies; {suggest(str(size), symbols)}")
    if type(most) is not int or not (symbol := symbols[size]).lo < most < symbol.hi:
        raise ScheduleError(f"cannot split the range of {size} at {most!r}: give a whole number inside it")
    smaller = _replayed(schedule.workload.narrowed(symbol, symbol.lo, most), _frozen(trace))
    if len(smaller.workload.symbols) < len(symbols):
        raise ScheduleError(f"cannot split the range of {size} at {most}: a size would stop mattering; split higher")
    return schedule.but(smaller=smaller, trace=(*schedule.trace, ("split_range", size, most, smaller.trace)))


def _frozen(data: Any) -> Any:
    return tuple(map(_frozen, data)) if isinstance(data, list | tuple) else data


@functools.lru_cache(maxsize=64)
def _replayed(workload: Workload, trace: Any) -> Schedule:
    return replay(workload, trace)


_ALL: tuple[Callable[..., Schedule], ...] = (
    split, fuse, reorder, parallel, vectorize, unroll, bind, annotate, compute_at, reverse_compute_at, transform_layout,
    storage_align, cache_read, cache_write, inline, reverse_inline, rfactor, decompose_reduction, tensorize,
    cache_operand, swizzle, rewrite, fall_back, split_range,
)  # fmt: skip
PRIMITIVES = {primitive.__name__: primitive for primitive in _ALL}


def replay(workload: Workload, trace: Iterable[Sequence[Any]]) -> Schedule:
    """Rebuild a schedule from its `trace`, which may have been through JSON. Every step is checked again."""
    schedule = Schedule.of(workload)
    if isinstance(trace, str) or not isinstance(trace, Iterable):
        raise ScheduleError(f"a trace is a list of steps, not a {type(trace).__name__}; parse JSON with json.loads")
    for step in trace:
        try:
            name, *arguments = step
            if name not in PRIMITIVES:
                raise ScheduleError(f"the trace holds an unknown primitive {name!r}; {suggest(str(name), PRIMITIVES)}")
            schedule = PRIMITIVES[name](schedule, *arguments)
        except (TypeError, ValueError, LookupError) as error:
            raise ScheduleError(f"the trace holds a malformed step, {step!r} ({error}); tune again") from error
    return schedule


def format_trace(schedule: Schedule) -> str:
    """The trace as the Python that would make the schedule again."""
    return "\n".join(f"s = {name}(s, {', '.join(map(repr, arguments))})" for name, *arguments in schedule.trace)
