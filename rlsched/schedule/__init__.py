"""Schedules and their primitives. Each primitive returns a new schedule, or raises `ScheduleError` with the reason."""

from rlsched.schedule.decomposition import decompose_reduction
from rlsched.schedule.intrinsics import tensorize
from rlsched.schedule.loops import annotate, bind, fuse, parallel, reorder, split, unroll, vectorize
from rlsched.schedule.operands import cache_operand
from rlsched.schedule.placement import compute_at, storage_align, swizzle, transform_layout
from rlsched.schedule.reverse_placement import reverse_compute_at
from rlsched.schedule.rewrites import rewrite
from rlsched.schedule.stages import cache_read, cache_write, inline, reverse_inline, rfactor
from rlsched.schedule.state import Schedule
from rlsched.schedule.trace import fall_back, replay, split_range

__all__ = [
    "Schedule",
    "annotate",
    "bind",
    "cache_operand",
    "cache_read",
    "cache_write",
    "compute_at",
    "decompose_reduction",
    "fall_back",
    "fuse",
    "inline",
    "parallel",
    "reorder",
    "replay",
    "reverse_compute_at",
    "reverse_inline",
    "rewrite",
    "rfactor",
    "split",
    "split_range",
    "storage_align",
    "swizzle",
    "tensorize",
    "transform_layout",
    "unroll",
    "vectorize",
]
