"""Traces: the primitives that made a schedule, as JSON and as text."""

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
from rlsched.schedule.stages import cache_read, cache_write, inline, reverse_inline, rfactor
from rlsched.schedule.state import Schedule

_ALL: tuple[Callable[..., Schedule], ...] = (
    split, fuse, reorder, parallel, vectorize, unroll, bind, annotate, compute_at, reverse_compute_at, transform_layout,
    storage_align, cache_read, cache_write, inline, reverse_inline, rfactor, decompose_reduction, tensorize,
    cache_operand, swizzle,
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
