"""Observations: fixed-shape boxes with one row for each move, loop and buffer, in units of the hardware."""

import functools
from collections.abc import Sequence
from math import log2, prod

import numpy as np

from rlsched.cost.analysis import SUMMARY_FEATURES, analysis_of
from rlsched.cost.memory import digits, footprint, is_scratch, storages, streams
from rlsched.envs.state import DECIDE, PRIMITIVE, STOP, Move, State, without_collection
from rlsched.ir.buffer import Buffer
from rlsched.schedule.state import BLOCKS, PARALLEL, THREADS, UNROLLED, VECTOR, VIRTUAL, Nest
from rlsched.space.decisions import Topic
from rlsched.space.free import Offer
from rlsched.targets import CpuTarget

TABLE = 48  # moves on one page
BOUND = 16.0  # on every value's size

# Columns of a move's row. The row of a masked move is zero.
IS_STOP, IS_DECISION, IS_MUTATION, IS_PAGE, GAIN, SIZE, PLACE, DIRECTION, FIRST_TOPIC = range(9)
FIRST_SUMMARY = FIRST_TOPIC + len(Topic)

SHAPES = {
    "tensors": (8, 7),
    "loops": (24, 11),
    "moves": (TABLE, FIRST_SUMMARY + SUMMARY_FEATURES),
    "state": (SUMMARY_FEATURES + 3,),
}
Observation = dict[str, np.ndarray]


def move_rows(state: State, moves: Sequence[Move], rows: int) -> np.ndarray:
    """What each move does, and a summary of the schedule that it leads to. GAIN is the analytic gain in log speed."""
    target, stage = state.space.target, state.stage
    now = analysis_of(state.candidate, target).log_seconds
    table = np.zeros((rows, SHAPES["moves"][1]), np.float32)
    for row, move in zip(table, moves, strict=False):
        if not move.is_legal:
            continue
        analysis = analysis_of(move.result, target)
        row[FIRST_SUMMARY:] = analysis.summary(stage)
        row[IS_STOP if move.kind == STOP else IS_DECISION if move.kind in (DECIDE, PRIMITIVE) else IS_MUTATION] = 1
        if move.subject:
            row[GAIN], row[FIRST_TOPIC + move.subject.topic] = now - analysis.log_seconds, 1
        if isinstance(move.subject, Offer):
            row[PLACE], row[SIZE] = move.subject.depth, log2(1 + move.subject.size) / 4
        elif move.subject:
            options, current = move.subject.options, move.subject.value
            row[PLACE] = options.index(move.value) / len(options) if move.value in options else 0.5
            if isinstance(move.value, int):
                row[SIZE], row[DIRECTION] = log2(1 + move.value) / 4, (move.value > current) - (move.value < current)
            else:
                row[DIRECTION] = move.value != current
    return np.clip(table, -BOUND, BOUND, out=table)


@without_collection()
def observe(state: State, moves: Sequence[Move], patience: float, rows: int = TABLE) -> Observation:
    """`patience` is the share of the episode's mutations that is left."""
    schedule, target = state.candidate.schedule, state.space.target
    analysis = analysis_of(state.candidate, target)
    nest = schedule.nests[analysis.stages[analysis.focus(state.stage)]]
    caches = target.caches[:2] if isinstance(target, CpuTarget) else (48 << 10, target.max_shared_bytes)
    loops, buffers = _tokens(nest, storages(schedule, nest), caches)
    progress = state.decided / max(1, len(state.candidate.decisions))
    summary = np.array([*analysis.summary(state.stage), progress, state.is_complete, patience], np.float32)
    return {
        "tensors": buffers.copy(),
        "loops": loops.copy(),
        "moves": move_rows(state, moves, rows),
        "state": summary.clip(-BOUND, BOUND),
    }


@functools.lru_cache(maxsize=256)
def _tokens(nest: Nest, held: tuple[Buffer, ...], caches: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Feature rows for the nest's loops, innermost first, and for its buffers, the output first."""
    touched = streams(nest.stage, held)[::-1]
    loops, buffers = np.zeros(SHAPES["loops"], np.float32), np.zeros(SHAPES["tensors"], np.float32)
    flat = digits(nest.loops, nest.derived)
    counts: dict[str, float] = {}
    for row, (axis, extent, _, loop) in zip(loops, reversed(flat), strict=False):
        covered, size = counts.get(axis, 1) * extent, nest.extent_of(axis)
        counts[axis] = min(covered, size)
        inside = sum([prod(footprint(stream, counts)) for stream in touched])
        row[:] = (
            1,
            log2(extent) / 4,
            loop.reduces,
            loop.kind is VECTOR,
            loop.kind in (UNROLLED, VIRTUAL),
            loop.kind is PARALLEL or loop.kind in BLOCKS,
            loop.kind in THREADS,
            len(loop.attached),
            1 - size / (-(-size // covered) * covered),
            log2(inside / caches[0]) / 4,
            sum([axis not in stream.strides for stream in touched]) / len(touched),
        )
    for row, stream in zip(buffers, touched, strict=False):
        stride = abs(stream.strides.get(flat[-1].axis, 0)) if flat else 0
        share = log2(stream.buffer.size * 4 / caches[1]) / 4
        reuse = log2(max(1, nest.stage.points / stream.buffer.size)) / 8
        row[:] = (
            1,
            stream is touched[0],
            is_scratch(stream),
            share,
            reuse,
            log2(1 + stride) / 8,
            stream.row_bytes == 0,
        )
    return loops.clip(-BOUND, BOUND), buffers.clip(-BOUND, BOUND)
