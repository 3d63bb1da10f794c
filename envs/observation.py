"""Observations: fixed-shape boxes with one row for each move, loop and buffer, in units of the hardware."""

import functools
from collections.abc import Sequence
from math import log2, prod
from struct import Struct
from typing import Any

import numpy as np

from rlsched.cost.memory import digits, footprint, is_scratch, storages, streams
from rlsched.envs.context import CONTEXT, context_of
from rlsched.envs.state import DECIDE, PRIMITIVE, STOP, Move, State
from rlsched.ir.buffer import Buffer
from rlsched.schedule import Schedule
from rlsched.schedule.state import BLOCKS, PARALLEL, THREADS, UNROLLED, VECTOR, VIRTUAL, Nest
from rlsched.space import Decision, Topic, facts
from rlsched.space.free import describe

TABLE = 48  # moves on one page
BOUND = 16.0  # on every value's size

_OWN = ("is_stop", "is_decision", "is_mutation", "is_page", "size", "place", "direction")
IS_STOP, IS_DECISION, IS_MUTATION, IS_PAGE, SIZE, PLACE, DIRECTION, FIRST_TOPIC = range(len(_OWN) + 1)
_FACTS = [f"{group.__name__.lower()}.{name}" for group in facts.GROUPS for name in group._fields]
# The names of the columns of "moves" and of "state". The row of a masked move is zero.
MOVE_COLUMNS = (*_OWN, *(f"topic.{topic.name.lower()}" for topic in Topic), *_FACTS)
STATE_COLUMNS = (*CONTEXT, "decided", "is_complete", "changes_left")
# `struct` writes a few numbers into a row several times as fast as NumPy does.
_ONE, _KIND, _HEAD = Struct("f"), Struct("2f"), Struct(f"{len(_OWN)}f")
_PACKERS = {
    group: (
        4 * MOVE_COLUMNS.index(f"{group.__name__.lower()}.{group._fields[0]}"),
        Struct(f"{len(group._fields)}f").pack_into,
    )
    for group in facts.GROUPS
}

SHAPES = {"tensors": (8, 7), "loops": (24, 11), "moves": (TABLE, len(MOVE_COLUMNS)), "state": (len(STATE_COLUMNS),)}
POLICY_COLUMNS = len(MOVE_COLUMNS) + len(CONTEXT)
Observation = dict[str, np.ndarray]


def _fill(table: np.ndarray, state: State, moves: Sequence[Move]) -> None:
    """Write what each move does, and the facts about its option, into a table of zeros."""
    asked, rows = state.path.asked, table.data.cast("B")
    schedule = state.candidate.unfinished if state.is_free else None
    for start, move in zip(range(0, table.nbytes, table.strides[0]), moves, strict=False):
        kind, subject, value = move.kind, move.subject, move.value
        if kind == STOP:
            _ONE.pack_into(rows, start + 4 * IS_STOP, 1)
            continue
        if schedule is not None:
            row = _row(subject.topic, subject.size, subject.depth, describe(subject, schedule, state.space.target))
        elif not (row := (own := asked[move.position]).rows.get(value, b"")):
            row = own.rows[value] = _option_row(subject, value, own.describe)
        rows[start : start + len(row)] = row
        if kind not in (DECIDE, PRIMITIVE):
            is_less = isinstance(value, int) and isinstance(subject.value, int) and value < subject.value
            _KIND.pack_into(rows, start + 4 * IS_DECISION, 0, 1)
            _ONE.pack_into(rows, start + 4 * DIRECTION, 1 - 2 * is_less)


def _option_row(decision: Decision, value: Any, describer: facts.Describe | None) -> bytes:
    options, is_number = decision.options, not isinstance(value, str)
    is_offered = value in options
    # The order of names is a rule's guess at their worth, so it is shown only where no facts describe them.
    place = options.index(value) / len(options) if is_offered and (is_number or not describer) else 0
    return _row(decision.topic, value if is_number else 0, place, describer(value) if describer and is_offered else ())


def _row(topic: Topic, size: int, place: float, groups: Sequence[tuple[float, ...]]) -> bytes:
    """As a decision, and not a mutation."""
    row = bytearray(4 * len(MOVE_COLUMNS))
    _HEAD.pack_into(row, 0, 0, 1, 0, 0, log2(1 + size) / 4, place, 0)
    _ONE.pack_into(row, 4 * (FIRST_TOPIC + topic), 1)
    for group in groups:
        offset, pack = _PACKERS[type(group)]
        pack(row, offset, *group)
    return bytes(row)


def _focus(state: State) -> tuple[Schedule, str, np.ndarray]:
    """The stage being decided, as its rule found it, and its context. With none, the stage with the most work."""
    space, path, _ = state
    if state.is_complete:
        schedule = state.candidate.unfinished if state.is_free else state.candidate.schedule
        stage, taken = "", path.decisions[:0]
    else:
        schedule, stage, taken = path.asked[-1].point.before, path.decisions[-1].stage, path.decisions[:-1]
    if stage not in schedule.nests:
        stage = max(schedule.flow.stages, key=lambda own: own.points).name
    return schedule, stage, context_of(schedule, stage, taken, space.target)


def policy_rows(state: State, moves: Sequence[Move]) -> np.ndarray:
    """What the policy reads: each move's row of "moves", and then the context of the stage that it concerns."""
    table = np.zeros((len(moves), POLICY_COLUMNS), np.float32)
    _fill(table, state, moves)
    schedule, _, table[:, len(MOVE_COLUMNS) :] = _focus(state)
    for stage in schedule.nests if state.is_free and len(schedule.nests) > 1 else ():
        own = [n for n, move in enumerate(moves) if move.subject and move.subject.step[1] == stage]
        table[own, len(MOVE_COLUMNS) :] = context_of(schedule, stage, (), state.space.target)
    return table


def observe(state: State, moves: Sequence[Move], mask: Sequence[bool], changes_left: float) -> Observation:
    """`changes_left` is a share of the episode's mutations or primitives."""
    table, (schedule, stage, context) = np.zeros(SHAPES["moves"], np.float32), _focus(state)
    _fill(table, state, moves)
    if not all(mask):
        table[np.flatnonzero(np.logical_not(mask))] = 0
    nest = schedule.nests[stage]
    loops, buffers = _tokens(nest, storages(schedule, nest), facts.caches(state.space.target))
    summary = np.empty(SHAPES["state"], np.float32)
    summary[:-3], summary[-3:] = context, (log2(1 + len(state.path.decisions)) / 4, state.is_complete, changes_left)
    for values in (table[: len(moves)], summary):
        np.minimum(np.maximum(values, -BOUND, out=values), BOUND, out=values)
    return {"tensors": buffers.copy(), "loops": loops.copy(), "moves": table, "state": summary}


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
        share = log2(stream.buffer.size * stream.buffer.itemsize / caches[1]) / 4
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
