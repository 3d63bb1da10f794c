"""What an observation says about the stage that a move concerns, and about the decisions already taken for it."""

import functools
import math
from collections.abc import Sequence
from math import log2
from typing import NamedTuple

import numpy as np

from rlsched.cost.memory import total_bytes
from rlsched.schedule import Schedule
from rlsched.schedule.access import pattern
from rlsched.schedule.state import PARALLEL, SERIAL, VECTOR, Dataflow, Nest
from rlsched.schedule.tile import tile_cuts
from rlsched.space import Decision, Topic, facts
from rlsched.space.postprocs.annotations import tile_copies
from rlsched.targets import CpuTarget, Target


class StageFacts(NamedTuple):
    """A stage's nest before the move, its place in the workload, and the machine."""

    points: float
    region: float
    reduction: float
    reduces: float
    window: float
    arithmetic: float
    epilogue_arithmetic: float
    reads: float
    is_masked: float
    reused_axes: float
    last_reused: float
    next_reused: float
    rest_reused: float
    has_constant_operand: float
    operands_over_l2: float
    is_attached: float
    is_output: float
    share_of_points: float
    producers: float
    reducing_producers: float
    producers_points: float
    stages: float
    workload_points: float
    workload_over_l2: float
    cores: float
    lanes: float
    registers: float
    narrowest_operand: float
    is_grouped: float
    # These change with the primitives applied.
    loops: float
    innermost_extent: float
    innermost_reduces: float
    innermost_is_adjacent: float
    is_vectorised: float
    is_parallel: float
    tile: float
    steps_per_tile: float
    is_annotated_parallel: float


CONTEXT = (*StageFacts._fields, *(f"taken_{topic.name.lower()}" for topic in Topic))


def context_of(schedule: Schedule, stage: str, taken: Sequence[Decision], target: Target) -> np.ndarray:
    """The facts of the stage, or else of the one with most work; and by topic, the sizes that `taken` gave it."""
    nest = schedule.nests.get(stage) or max(schedule.nests.values(), key=lambda own: own.stage.points)
    is_annotated = "parallel" in dict(schedule.notes)
    row = _row(nest, schedule.flow, schedule.constant_buffers(), total_bytes(schedule), is_annotated, target).copy()
    names = stage, stage.removesuffix("_local")
    for _, topic, own, options, value in taken:
        if own in names:
            size = options.index(value) / len(options) if isinstance(value, str) else log2(1 + value) / 4
            row[len(StageFacts._fields) + topic] += size
    return row


@functools.lru_cache(maxsize=1024)
def _row(
    nest: Nest, flow: Dataflow, constants: frozenset[str], data_bytes: int, is_annotated: bool, target: Target
) -> np.ndarray:
    stage, uses, l2, last = nest.stage, pattern(nest.stage), facts.caches(target)[1], nest.loops[-1]
    lengths = [axis.extent for axis in stage.reduce_axes]
    *rest, before, final = 1, 1, *(nest.extent_of(axis) for axis in uses.reused)
    producers = [flow.producer[buffer] for buffer in stage.inputs if buffer in flow.producer]
    points, (run, tile) = sum([own.points for own in flow.stages]), tile_cuts(nest)
    row = StageFacts(
        points=log2(stage.points) / 4 - 5,
        region=log2(math.prod(nest.sizes)) / 4 - 3,
        reduction=log2(math.prod(lengths)) / 4 - 1,
        reduces=bool(lengths),
        window=log2(math.prod(lengths) / max(lengths, default=1)) / 3,
        arithmetic=log2(1 + uses.cost) / 3,
        epilogue_arithmetic=log2(1 + uses.late_cost) / 3,
        reads=log2(1 + len(uses.reads)) - 1,
        is_masked=any(read.is_masked for read in uses.reads),
        reused_axes=len(uses.reused) / 2,
        last_reused=log2(final) / 4,
        next_reused=log2(before) / 4,
        rest_reused=log2(math.prod(rest)) / 4,
        has_constant_operand=any(read.buffer.name in constants for read in uses.reads),
        operands_over_l2=facts.over(sum([read.buffer.nbytes for read in uses.reads]), l2),
        is_attached=nest.host is not None,
        is_output=not flow.consumers[stage.name],
        share_of_points=max(-2, log2(stage.points / points) / 5),
        producers=log2(1 + len(producers)),
        reducing_producers=min(2, sum([own.reducer is not None for own in producers])),
        producers_points=log2(1 / 256 + sum([own.points for own in producers]) / stage.points) / 5,
        stages=min(2, log2(len(flow.stages)) / 2),
        workload_points=log2(points) / 4 - 5,
        workload_over_l2=facts.over(data_bytes, l2),
        cores=min(1.5, log2(facts.cores(target)) / 2),
        lanes=log2(target.lanes) - 3,
        registers=target.registers / 16 - 1 if isinstance(target, CpuTarget) else 0,
        narrowest_operand=log2(min([4, *(read.itemsize for read in uses.reads)]) / 4),
        is_grouped=bool(stage.group),
        loops=len(nest.loops) / 4 - 1,
        innermost_extent=log2(last.extent) / 4 - 1,
        innermost_reduces=last.reduces,
        innermost_is_adjacent=last.stride == uses.write.strides.get(last.axis) == 1,
        is_vectorised=last.kind is VECTOR,
        is_parallel=any(loop.kind is PARALLEL for loop in nest.loops),
        tile=log2(tile_copies(nest, target.lanes)) / 3,
        steps_per_tile=log2(math.prod([loop.extent for loop in nest.loops[run:tile] if loop.kind is SERIAL])) / 5,
        is_annotated_parallel=is_annotated,
    )
    return np.array([*row, *[0] * len(Topic)], np.float32)
