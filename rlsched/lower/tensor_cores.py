"""Lowering a reduction whose tile a GPU's tensor cores compute.

The tile belongs to a warp, or to four. Of each 8 by 8 results a thread holds a pair: row `lane // 4`, from column
`lane % 4 * 2`. Of each 8 rows by 16 bytes of an operand it holds one word, placed in the same way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from rlsched.ir.buffer import REGISTER, SHARED, Buffer
from rlsched.ir.conversions import packed
from rlsched.ir.dtypes import DTYPE_BYTES
from rlsched.ir.expr import TRUE, ZERO, Call, Expr, Load, Var, all_of, call, cast, const, terms_of
from rlsched.ir.rewrite import loads, rewrite_loads, substitute, substituter, zero_unless
from rlsched.ir.sizes import within
from rlsched.lower.frame import Frame, Step
from rlsched.lower.guards import Guards
from rlsched.lower.program import (
    Allocate,
    Await,
    Barrier,
    Body,
    For,
    Invoke,
    Statement,
    Store,
    allocate,
    map_expressions,
    map_statements,
    walk,
    when,
)
from rlsched.lower.reduction import Reduction
from rlsched.schedule.state import SERIAL, UNROLLED, VECTOR, Kind, note
from rlsched.schedule.tensor_cores import check_diagonal, descriptors_of, fitted, is_zero_past
from rlsched.schedule.tile import pipeline_of

if TYPE_CHECKING:
    from rlsched.lower.nests import Known, NestBuilder

# From a group of words and a word's number in it, to the first of the word's 8 rows and its half of the depth.
Placement = Callable[[Expr, Expr], tuple[Expr, Expr]]
_COMMIT, _AWAIT, _PUBLISH = Invoke("commit_products"), Invoke("await_products", (0,)), Invoke("publish_shared")
_AWAIT_EARLIER = Invoke("await_products", (1,))


def _always_commits(body: Body) -> bool:
    return any(own == _COMMIT or (isinstance(own, Allocate) and _always_commits(own.body)) for own in body)


def _unrolled(variables: Sequence[Var], body: Body) -> Body:
    for var in reversed(variables):
        body = (For(var, const(var.extent), UNROLLED, body),)
    return body


def _is_adjacent(load: Load, along: Var, count: int) -> bool:
    """Whether each run of `count` steps along a loop reads neighbouring elements, from an aligned address."""
    run, element = Var("run", along.extent // count), Var("element", count)
    start = substitute(load.buffer.offset(load.indices), {along: run * count + element}) - element
    terms, offset = terms_of(start)
    return element not in start.vars and math.gcd(offset, *(factor for _, factor in terms)) % count == 0


def _kept_inside(load: Load) -> Load:
    return Load(load.buffer, load.indices, load.mask & within(load.indices, load.buffer.dims))


class TensorCoreReduction(Reduction):
    """Every thread takes part in every instruction, so rows and columns past the end are computed and not written."""

    def __init__(self, builder: NestBuilder, frame: Frame) -> None:
        super().__init__(builder, frame)
        assert frame.nest.tensor_core
        self.core, self.fit = frame.nest.tensor_core, fitted(frame.nest)
        check_diagonal(builder.schedule, frame.nest)
        *others, self.rows, self.columns = (var for var, _ in self.spatial)
        self.depth = frame.tile[self.fit.depth - len(frame.nest.loops)].var
        self.lane = Var("warp.lane", self.core.threads)
        self.down, self.across = (
            Var("mma.i", self.rows.extent // self.core.rows),
            Var("mma.j", self.columns.extent // 8),
        )
        self.half, self.pair = Var("mma.h", 2), Var("mma.p", 2)
        held = [*others, self.down, self.across, self.half, self.pair]
        self.index, self.shape, self.width = tuple(var + 0 for var in held), [var.extent for var in held], 2

    def build(self, guards: Guards, known: Known) -> Body:
        body, schedule = super().build(guards, known), self.builder.schedule
        if not self.core.is_asynchronous:
            return body
        (source,) = (schedule.flow.producer[load.buffer].name for load in loads([self.fit.b]))
        is_copied = pipeline_of(schedule, self.frame.nest.loops[self.frame.nest.depth_of(source) - 1]) > 1

        def ordered(own: Statement) -> Body:
            """wgmma must see the tile once it is written, and must end before a barrier lets it be overwritten."""
            if isinstance(own, For) and own.body[-1:] == (_AWAIT_EARLIER,):
                return (own._replace(body=own.body[1:]),)  # Its barrier frees only what that has waited for.
            if isinstance(own, Barrier):
                return (*[_PUBLISH] * (not is_copied), _AWAIT, own)
            return (own, _PUBLISH) if isinstance(own, Await) and is_copied else (own,)

        return map_statements(body, ordered)

    def _tiles(self, guards: Guards, known: Known) -> Body:
        return (For(self.lane, const(self.lane.extent), Kind.THREAD_X, self._tile(guards, guards, known)),)

    def _first_row(self, down: Expr, half: Expr) -> Expr:
        return down * self.core.rows + self.lane // 32 * 16 + half * 8

    def _others(self, steps: Sequence[Step]) -> list[Step]:
        return [step for step in steps if step.var not in (self.rows, self.columns, self.depth)]

    def _each(self, steps: Sequence[Step], guards: Guards, known: Known, body: Body) -> Body:
        """For each result that this thread holds, `self.width` neighbours at a time."""
        pairs, quad = self.width // 2, self.lane % 4
        run, element = Var("mma.r", self.across.extent // pairs), Var("mma.e", self.width)
        own = substituter(
            {
                self.rows: self._first_row(self.down, self.half) + self.lane % 32 // 4,
                self.columns: (run * pairs + quad % pairs) * 8 + quad // pairs * self.width + element,
                self.across: run * pairs + element // 2,
                self.pair: element % 2,
            }
        )

        def inside(left: Guards, _: Known) -> Body:
            vector = For(element, const(self.width), VECTOR, map_expressions(when(all_of(left), body), own))
            return _unrolled([self.down, self.half, run], (vector,))

        return self.builder.loops(self.frame, self._others(steps), guards, known, inside, False)

    def _write(self, places: list[Load], guards: Guards, known: Known) -> Body:
        """Neighbouring threads first trade pairs, until each has `write_width` results that are side by side."""
        width = note(self.frame.nest.loops[-1].notes, "write_width", 2)
        body: Body = ()
        for gap in (1, 2)[: width.bit_length() - 2]:
            high, low = Var("mma.a", self.across.extent // (2 * gap)), Var("mma.b", gap)
            pair = (substitute(places[0], {self.across: (high * 2 + n) * gap + low}) for n in (0, 1))
            others = [var for var, _ in self._others(self.spatial)]
            trade = Invoke("trade", (gap,), tuple(own for own in pair if isinstance(own, Load)))
            body += _unrolled([*others, self.down, high, low, self.half, self.pair], (trade,))
        self.width = width
        return body + super()._write(places, guards, known)

    def _accumulate(self, level: int, into: list[Buffer], guards: Guards, reduce_guards: Guards, known: Known) -> Body:
        body = super()._accumulate(level, into, guards, reduce_guards, known)
        if not self.core.is_asynchronous or level + 1 < len(self.levels):
            return body
        finish = _AWAIT, self._pin(into[0])

        def finished(own: Statement) -> Body:
            """The compiler may copy accumulators between iterations, and would then run every wgmma on its own."""
            if isinstance(own, For) and note(own.notes, "overlap") and _always_commits(own.body):
                return (own._replace(body=(*own.body, _AWAIT_EARLIER)),)
            is_rolled = isinstance(own, For) and own.kind is SERIAL and note(own.notes, "unroll") < own.var.extent
            if isinstance(own, For) and is_rolled and _COMMIT in walk(own.body):
                return (own._replace(body=own.body + finish),)
            return (own,)

        zeros, *run = body
        return (zeros, finish[1], *map_statements(tuple(run), finished), *finish)

    def _pin(self, total: Buffer) -> Invoke:
        return Invoke("pin", (total.size,), (Load(total, (ZERO,) * len(total.shape), TRUE),))

    def _versions(self, guards: Guards, known: Known, build: Callable[[Guards], Body]) -> Body:
        """A tail that reads zeros needs no version of its own, as long as it stays a tail of both operands."""
        axes = {guard: axis for axis in self.stage.reduce_axes if (guard := self.frame.ends.get(axis.name)) is not None}
        operands, schedule = (self.fit.a, self.fit.b), self.builder.schedule
        needed = [g for g in guards if not (g in axes and all(is_zero_past(schedule, x, axes[g]) for x in operands))]
        return super()._versions(tuple(needed), known, build)

    def _add_terms(self, place: Load, term: Expr, guards: Guards, known: Known) -> Body:
        return self._update([place], guards, known, ())

    def _update(self, places: list[Load], guards: Guards, known: Known, reduce_guards: Guards) -> Body:
        steps = self._others(self.frame.tile)
        first = max([n + 1 for n, (_, loop) in enumerate(steps) if loop.attached], default=0)
        build = self._in_background if self.core.is_asynchronous else self._in_turn
        total = substitute(places[0], {self.half: ZERO, self.pair: ZERO})
        assert isinstance(total, Load)
        batch = functools.partial(build, total, steps[first:])
        return self.builder.loops(self.frame, steps[:first], reduce_guards, known, batch)

    def _in_turn(self, total: Load, steps: list[Step], guards: Guards, known: Known) -> Body:
        a = Buffer.dense(f"{self.stage.name}.a", (4 * self.down.extent,), "int32", REGISTER)
        b = Buffer.dense(f"{self.stage.name}.b", (2 * self.across.extent,), "int32", REGISTER)
        count = 2 if self.across.extent % 2 else 4

        def of_b(group: Expr, word: Expr) -> tuple[Expr, Expr]:
            return group * 4 * count + word // 2 * 8, word % 2

        def inside(left: Guards, _: Known) -> Body:
            fetch = self._words(self.fit.a, left, self.rows, a[0], 4, self._of_a)
            fetch += self._words(self.fit.b, left, self.columns, b[0], count, of_b)
            product = Invoke(f"{self.core.name}.n8", (), (total, a[self.down * 4], b[self.across * 2]))
            return allocate([a, b], fetch + _unrolled([self.down, self.across], (product,)))

        return self.builder.loops(self.frame, steps, guards, known, inside, False)

    def _in_background(self, total: Load, steps: list[Step], guards: Guards, known: Known) -> Body:
        """Starts the products of all the steps, after loading `a` if need be. A later barrier or batch awaits them."""
        layouts = descriptors_of(self.builder.schedule, self.frame.nest)
        shape, at = [var.extent for var, _ in steps], [var + 0 for var, _ in steps]
        a = Buffer.dense(f"{self.stage.name}.a", (*shape, 4 * self.down.extent), "int32", REGISTER)
        corner = {self.rows: self.down * self.core.rows, self.columns: ZERO, self.depth: ZERO, self.across: ZERO}

        def in_place(value: Expr) -> Load:
            first = substitute(value, corner)
            assert isinstance(first, Load)
            # A warp past the end of a fused loop must still read inside the tile.
            pairs = zip(first.indices, first.buffer.shape, strict=True)
            return Load(first.buffer, tuple(call("min", index, size - 1) for index, size in pairs), TRUE)

        def fetch(left: Guards, _: Known) -> Body:
            return self._words(self.fit.a, left, self.rows, a[*at, 0], 4, self._of_a)

        def start(*_: object) -> Body:
            first = in_place(self._read(self.fit.a)) if 0 in layouts else a[*at, self.down * 4]
            places = in_place(total), first, in_place(self._read(self.fit.b))
            name = f"{self.core.name}.n{self.columns.extent}{'.shared' * (0 in layouts)}"
            return _unrolled(
                [self.down], (Invoke(name, tuple(int(n) for own in layouts.values() for n in own), places),)
            )

        each = functools.partial(self.builder.loops, self.frame, steps, guards, known, with_attached=False)
        products = Invoke("begin_products"), *each(start), _COMMIT
        return products if 0 in layouts else allocate([a], (_AWAIT, *each(fetch), self._pin(total.buffer), *products))

    def _of_a(self, group: Expr, word: Expr) -> tuple[Expr, Expr]:
        return self._first_row(group, word % 2), word // 2

    def _words(self, operand: Expr, guards: Guards, along: Var, first: Load, count: int, where: Placement) -> Body:
        """Load this thread's words of an operand into the registers from `first` on, `count` at a time."""
        value = zero_unless(rewrite_loads(self._read(operand), _kept_inside), all_of(guards))
        group, per_word = Var("mma.g", first.buffer.shape[-1] // count), 4 // DTYPE_BYTES[operand.dtype]

        def register(word: Expr) -> Load:
            return Load(first.buffer, (*first.indices[:-1], group * count + word), TRUE)

        # A float32 is loaded as it is, and rounded in its register.
        is_rounded = isinstance(value, Call) and value.op == "cast" and value.dtype == "tfloat32"
        stored, word = value.fields[1][0] if is_rounded else value, Var("mma.w", count)
        rounded = packed([cast(Call("bitcast", (register(word + 0),), "float32"), "tfloat32")])
        after = _unrolled([word], (Store(register(word + 0), rounded),)) if is_rounded else ()
        if isinstance(stored, Load) and stored.buffer.scope == SHARED and stored.mask is TRUE:
            # With ldmatrix, each eight lanes name the eight 16-byte rows that make one word of every thread.
            (row, half), line = where(group, self.lane % 32 // 8 % count), self.lane % 8
            ways = [(self.depth, 4 * per_word, row + line, half * 4 * per_word)]
            ways += [(along, 8, row, half * 8 + line)] * (per_word == 2)
            for transposes, (adjacent, length, position, depth) in enumerate(ways):
                source = substitute(stored, {along: position, self.depth: depth})
                if _is_adjacent(stored, adjacent, length) and isinstance(source, Load):
                    load = Invoke("load_matrices", (count, transposes), (register(ZERO), source))
                    return _unrolled([group], (load, *after))
        row, half = where(group, word)
        start = (half * 4 + self.lane % 4) * per_word
        elements = [{along: row + self.lane % 32 // 4, self.depth: start + n} for n in range(per_word)]
        return _unrolled([group, word], (Store(register(word), packed([substitute(value, at) for at in elements])),))
