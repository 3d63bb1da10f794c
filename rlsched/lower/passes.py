"""The built-in passes that follow loop-nest construction."""

from collections.abc import Collection, Iterator

from rlsched.ir.buffer import REGISTER, Buffer
from rlsched.ir.expr import INDEX, TRUE, ZERO, Call, Expr, Load, Symbol, Var, const
from rlsched.ir.rewrite import masked, rewrite_loads, substitute, substituter
from rlsched.lower.program import Allocate, Body, For, If, Statement, Store, map_expressions, map_statements, when
from rlsched.schedule.state import BLOCKS, SERIAL, THREADS, UNROLLED, VECTOR, note
from rlsched.schedule.tile import vector_width


def flat(buffer: Buffer) -> Buffer:
    return Buffer.dense(buffer.name, (buffer.elements,), buffer.dtype, buffer.scope)


def flatten(body: Body) -> Body:
    """Apply each buffer's layout, leaving one index."""

    def offset(load: Load) -> Load:
        return Load(flat(load.buffer), (load.buffer.offset(load.indices),), load.mask)

    def allocation(statement: Statement) -> Body:
        return (Allocate(flat(statement.buffer), statement.body) if isinstance(statement, Allocate) else statement,)

    return map_statements(map_expressions(body, lambda expr: rewrite_loads(expr, offset)), allocation)


def vectorize(body: Body, lanes: int, folded: Collection[str]) -> Body:
    """Replace each vector loop by stores of one register each, and the conditions inside it by masks.

    Idle lanes may read the padding of the buffers that are named in `folded`.
    """

    def widen(statement: Statement) -> Body:
        if not (isinstance(statement, For) and statement.kind is VECTOR):
            return (statement,)
        extent = statement.var.extent
        lane = Var("lane", vector_width(extent, lanes))
        result: list[Statement] = []
        for start in range(0, extent, lane.extent):
            inner = map_expressions(statement.body, substituter({statement.var: lane + start}))
            result += _in_lanes(_by_fullness(inner, lane), lane, lane + start < extent, folded)
        return tuple(result)

    return map_statements(body, widen)


def _by_fullness(body: Body, lane: Var) -> Body:
    """At the end of a size that varies, mask only the vector that it cuts. Masked stores to memory are slow."""
    match body:
        case [If(Call(op="lt", args=(index, limit)) as test, then, ())] if Symbol in map(type, test.vars):
            is_stored = all(isinstance(own, Store) and own.place.buffer.scope != REGISTER for own in then)
            if is_stored and lane not in (start := index - lane).vars:
                return when(start + lane.hi < limit, then, when(start < limit, body))
    return body


def _in_lanes(body: Body, lane: Var, mask: Expr, folded: Collection[str]) -> Iterator[Statement]:
    for statement in body:
        match statement:
            case If(condition, then, otherwise) if lane in condition.vars:
                yield from _in_lanes(then, lane, mask & condition, folded)
                yield from _in_lanes(otherwise, lane, mask & ~condition, folded)
            case If(condition, then, otherwise):
                yield from when(condition, *(tuple(_in_lanes(own, lane, mask, folded)) for own in (then, otherwise)))
            case Store(place, _, _) if lane.hi and not any(lane in index.vars for index in place.indices):
                # Lanes that write the same element, as those of a scalar's split loop do, are serialised.
                for n in range(lane.extent):
                    yield from map_expressions(when(mask, (statement,)), substituter({lane: const(n)}))
            case Store(place, value, _):
                # Accumulators are written whole, which keeps them in registers; their idle lanes are never read.
                own = TRUE if place.buffer.scope == REGISTER else place.mask & mask
                indices = tuple([masked(index, mask) if index.looks_up else index for index in place.indices])
                yield Store(
                    Load(place.buffer, indices, own),
                    _masked_lanes(value, mask, lane, folded),
                    lane if lane.hi else None,
                )
            case _:
                raise TypeError(f"a vector loop cannot hold {type(statement).__name__}")


def _masked_lanes(value: Expr, mask: Expr, lane: Var, folded: Collection[str]) -> Expr:
    """A tail masks as few loads as it can, since a mask takes a register and a masked broadcast a blend.

    What all the lanes read is needed if the first is on. A packed constant is padded to whole vectors.
    """
    if mask is TRUE or not _cuts_the_end(mask, lane):
        return masked(value, mask)
    first = substitute(mask, {lane: ZERO})

    def guarded(load: Load) -> Expr:
        buffer, (index,) = load.buffer, load.indices
        if buffer.scope == REGISTER or (buffer.name in folded and index.lo >= 0 and index.hi < buffer.elements):
            return load
        return Load(buffer, load.indices, load.mask & (mask if lane in load.vars else first))

    return rewrite_loads(value, guarded)


def _cuts_the_end(mask: Expr, lane: Var) -> bool:
    match mask:
        case Call(op="and" | "or", args=parts):
            return all(_cuts_the_end(part, lane) for part in parts)
        case Call(op="lt", args=(index, _)) if index.dtype == INDEX and lane in index.vars:
            return lane not in (index - lane).vars
    return lane not in mask.vars


def unroll(body: Body) -> Body:
    def copies(loop: For, start: Expr, count: int) -> Body:
        return tuple(s for n in range(count) for s in map_expressions(loop.body, substituter({loop.var: start + n})))

    def expand(loop: Statement) -> Body:
        if not isinstance(loop, For):
            return (loop,)
        if loop.kind is UNROLLED:
            return copies(loop, ZERO, loop.extent.hi)
        factor = min(note(loop.notes, "unroll", 1), loop.var.extent)
        if factor <= 1 or loop.kind is not SERIAL:
            return (loop,)
        group, rest = Var(f"{loop.var.name}.group", loop.var.extent // factor), Var(f"{loop.var.name}.rest", factor - 1)
        groups, left = loop.extent // factor, loop.extent % factor
        notes = tuple([(key, -(-steps // factor)) for key, steps in loop.notes if key == "prefetch"])
        main = For(group, groups, SERIAL, copies(loop, group * factor, factor), notes)
        tail = () if left is ZERO else (For(rest, left, SERIAL, copies(loop, groups * factor + rest, 1)),)
        return when(loop.extent > 0, (main, *tail))

    return map_statements(body, expand)


def clean_up(body: Body) -> Body:
    """Drop what is empty, and loops that run at most once."""

    def tidy(statement: Statement) -> Body:
        if isinstance(statement, If):
            return when(*statement)
        if isinstance(statement, For | Allocate) and not statement.body:
            return ()
        if isinstance(statement, For) and statement.extent.hi <= 1 and statement.kind not in BLOCKS + THREADS:
            return when(statement.extent > 0, map_expressions(statement.body, substituter({statement.var: const(0)})))
        return (statement,)

    return map_statements(body, tidy)
