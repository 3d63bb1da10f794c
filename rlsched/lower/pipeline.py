"""Pipelines on a GPU: fetch later iterations' shared tiles while this one computes."""

from collections.abc import Sequence

from rlsched.ir.buffer import REGISTER, Buffer
from rlsched.ir.expr import TRUE, Expr, Load, Var, const
from rlsched.ir.rewrite import rewrite_loads, substituter
from rlsched.lower.program import (
    Await,
    Barrier,
    Body,
    Commit,
    For,
    If,
    Statement,
    Store,
    allocate,
    map_expressions,
    when,
)
from rlsched.schedule.state import SERIAL, THREADS, UNROLLED, VECTOR, Notes, note
from rlsched.schedule.tile import ring_of, vector_width


def pipelined(
    var: Var,
    extent: Expr,
    fills: Sequence[tuple[list[Buffer], Body]],
    work: Body,
    depth: int,
    notes: Notes,
    lanes: int,
) -> Body:
    """The loop `for var in range(extent): fills; barrier; work; barrier`, with one barrier and its loads hidden.

    At depth 1 the next tiles wait in registers. At more, asynchronous copies run `depth - 1` iterations ahead. With the
    note "fetch_last" an iteration starts its copies after its work. With "overlap" that work may still be reading its
    tiles during the next iteration, so the copies run one iteration less ahead.
    """
    rings = {buffer: ring_of(buffer, depth) for buffers, _ in fills for buffer in buffers}

    def in_turn(body: Body) -> Body:
        def move(load: Load) -> Load:
            if (ring := rings.get(load.buffer)) is None:
                return load
            return Load(ring, (*load.indices, var % ring.shape[-1]), load.mask)

        return map_expressions(body, lambda expr: rewrite_loads(expr, move))

    fill = in_turn(tuple(statement for _, body in fills for statement in body))

    def fill_at(iteration: Expr) -> Body:
        return map_expressions(fill, substituter({var: iteration}))

    if depth > 1:
        commit = Commit(frozenset(buffer.name for buffer in rings))
        lead = depth - 1 - bool(note(notes, "overlap"))
        first = Var(f"{var.name}.first", lead)
        start = For(first, const(lead), UNROLLED, (*when(first < extent, fill_at(first + 0)), commit))
        # The barrier makes the other threads' copies visible, and frees the buffer that an earlier iteration read.
        ahead = (*when(var + lead < extent, fill_at(var + lead)), commit)
        both = in_turn(work) + ahead if note(notes, "fetch_last") else ahead + in_turn(work)
        kept = tuple(pair for pair in notes if pair[0] == "overlap")
        loop = For(var, extent, SERIAL, (Barrier(), *both, Await(lead - 1)), kept)
        return allocate(list(rings.values()), (start, Await(lead - 1), loop, Barrier()))
    registers: list[Buffer] = []
    fetch, store = _through_registers(fill_at(var + 1), [], registers, lanes)
    more = var + 1 < extent
    step = allocate(registers, (*when(more, fetch), *in_turn(work), *when(more, store), Barrier()))
    return allocate(
        list(rings.values()), (*when(extent > 0, fill_at(const(0))), Barrier(), For(var, extent, SERIAL, step))
    )


def _through_registers(body: Body, own: list[For], registers: list[Buffer], lanes: int) -> tuple[Body, Body]:
    """Two copies of a fill: one computes each value into a register, and the other stores it."""
    fetch: list[Statement] = []
    commit: list[Statement] = []
    for statement in body:
        match statement:
            case For(var, extent, kind, inner, _):
                halves = _through_registers(inner, own if kind in THREADS else [*own, statement], registers, lanes)
                # Registers can be indexed by constants only, so even a loop that stops early is unrolled in full.
                kind = UNROLLED if kind is SERIAL else kind
                for half, into in zip(halves, (fetch, commit), strict=True):
                    into.append(For(var, const(var.extent), kind, when(var < extent, half)))
            case If(condition, then, otherwise):
                yes, no = (_through_registers(branch, own, registers, lanes) for branch in (then, otherwise))
                fetch += when(condition, yes[0], no[0])
                commit += when(condition, yes[1], no[1])
            case Store(place, value, _):
                shape = [loop.var.extent for loop in own]
                if own and own[-1].kind is VECTOR:
                    shape[-1] += -shape[-1] % vector_width(shape[-1], lanes)
                buffer = Buffer.dense(f"{place.buffer.name}.next", shape, place.dtype, REGISTER)
                registers += [] if buffer in registers else [buffer]
                held = Load(buffer, tuple(loop.var for loop in own), TRUE)
                fetch.append(Store(held, value))
                commit.append(Store(place, held))
    return tuple(fetch), tuple(commit)
