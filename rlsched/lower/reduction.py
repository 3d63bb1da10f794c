"""Lowering a reduction: start a tile of accumulators, run the reduction loops over it, and write it back."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from rlsched.errors import ScheduleError
from rlsched.ir.buffer import REGISTER, Buffer, packed_layout
from rlsched.ir.expr import TRUE, ZERO, Expr, Load, Var, affine, all_of, cast, const, select
from rlsched.ir.rewrite import fill, loads, masked, substitute
from rlsched.ir.sizes import least
from rlsched.lower.edges import Cut, edge_versions, edges_of
from rlsched.lower.frame import Frame, Step
from rlsched.lower.guards import Guards, parts_of, pending, versions
from rlsched.lower.instructions import instructions
from rlsched.lower.program import AllReduce, Barrier, Body, For, Store, allocate, when
from rlsched.schedule.decomposition import init_position
from rlsched.schedule.intrinsics import matched
from rlsched.schedule.state import SERIAL, THREADS, UNROLLED, VECTOR, Kind
from rlsched.schedule.tile import group_cut, slice_buffers, vector_width, why_not_resumed
from rlsched.schedule.triangles import diagonal_of, diagonal_test

if TYPE_CHECKING:
    from rlsched.lower.nests import Known, NestBuilder


class Reduction:
    def __init__(self, builder: NestBuilder, frame: Frame) -> None:
        assert frame.nest.stage.reducer is not None
        self.builder, self.frame = builder, frame
        self.stage, self.reducer = frame.nest.stage, frame.nest.stage.reducer
        self.vector = next((step for step in frame.tile if step.loop.kind is VECTOR), None)
        self.spatial = [step for step in frame.tile if not step.loop.reduces]
        # One accumulator for each spatial point of the tile and each lane.
        self.held = [step for step in frame.tile if not step.loop.reduces or step is self.vector]
        self.index = tuple(affine([(var, 1)]) for var, _ in self.held)
        self.shape = [var.extent for var, _ in self.held]
        if self.vector:
            self.width = vector_width(self.shape[-1], builder.target.most_lanes)
            self.shape[-1] += -self.shape[-1] % self.width
        self.threads = [var for var, loop in frame.outer if loop.reduces and loop.kind in THREADS]
        self.passes = {
            var: frame.trips.get(loop.name, const(var.extent))
            for var, loop in frame.outer
            if loop.reduces and loop.kind not in THREADS
        }
        self.init_position = init_position(frame.nest)
        if reason := why_not_resumed(frame.nest):
            raise ScheduleError(reason)
        self.match = matched(frame.nest) if frame.nest.intrinsic else None
        self.levels, self.group = self._without_group()
        self.terms, self.reduce_guards = self._up_to_the_diagonal()
        self.clamps: Mapping[Var, Expr] = {}  # of the version that is being built
        # A tuple's new values all depend on the old ones, so they are set aside before any is replaced.
        self.spare = self._registers("next") if len(self.reducer.identity) > 1 else []

    def _up_to_the_diagonal(self) -> tuple[Sequence[Expr], Guards]:
        """The terms and their guards. A diagonal becomes a guard.

        Where it runs across the lanes of the results, the terms keep their mask and the sum ends with the last lane's.
        A GPU's threads must keep together, so there it only ends the outer loops.
        """
        if self.builder.target.kind != "cpu":
            hint = substitute(diagonal_test(self.stage), self.frame.axes)
            self.frame.hints = (hint,) if hint.vars and hint not in self.frame.reduce_guards else ()
            return self.stage.values, self.frame.reduce_guards + self.frame.hints
        test, term = diagonal_of(self.stage)
        guard = substitute(test, self.frame.axes)
        if not guard.vars:
            return self.stage.values, self.frame.reduce_guards
        if self.vector and not self.vector.loop.reduces and self.vector.var in guard.vars:
            shared, across_lanes, limit = parts_of(guard, guard.vars - {self.vector.var})
            return self.stage.values, pending([*self.frame.reduce_guards, shared + across_lanes.lo < limit])
        return [term], (*self.frame.reduce_guards, guard)

    def _without_group(self) -> tuple[list[list[Step]], list[Step] | None]:
        """The levels of the run, and apart from them the steps through one group, if its terms are added first."""
        nest, (*outer, last) = self.frame.nest, self.frame.levels
        if (cut := group_cut(nest)) is None or not (self.builder.target.kind == "cpu" or nest.tensor_core):
            return self.frame.levels, None
        count = len(last) - (len(nest.loops) - len(self.frame.tile) - cut)
        return [*outer, last[:count]], last[count:]

    def _registers(self, role: str, dtype: str | None = None) -> list[Buffer]:
        packing, rank, intrinsic = (
            [(dim, 1) for dim in range(len(self.shape))],
            len(self.shape),
            self.frame.nest.intrinsic,
        )
        if intrinsic and len(axes := intrinsic.stage.axes) > 1:  # The accumulators of each instruction are adjacent.
            packing[-2:-2] = (rank - 2, axes[0].extent), (rank - 1, axes[1].extent)
        layout, pairs = (
            packed_layout(self.shape, tuple(packing)),
            zip(self.stage.outputs, self.reducer.identity, strict=True),
        )
        return [
            Buffer(f"{own.name}.{role}", tuple(self.shape), dtype or start.dtype, REGISTER, layout)
            for own, start in pairs
        ]

    def _at(self, buffers: list[Buffer], lane: Expr | None = None) -> list[Load]:
        return [Load(buffer, self.index if lane is None else (*self.index[:-1], lane), TRUE) for buffer in buffers]

    def _assign(self, places: Sequence[Load], values: Sequence[Expr]) -> Body:
        if not self.spare:
            return (Store(places[0], values[0]),)
        spare = [Load(buffer, place.indices, TRUE) for buffer, place in zip(self.spare, places, strict=True)]
        return (*map(Store, spare, values), *map(Store, places, spare))

    def _each(self, steps: Sequence[Step], guards: Guards, known: Known, body: Body) -> Body:
        return self.builder.loops(self.frame, steps, guards, known, lambda left, _: when(all_of(left), body), False)

    def build(self, guards: Guards, known: Known) -> Body:
        outer, loops = self.frame.outer, functools.partial(self.builder.loops, self.frame)
        if self.init_position is None:
            return loops(outer, guards, known, self._tiles)
        around, rest = outer[: self.init_position], outer[self.init_position :]

        def decomposed(guards: Guards, known: Known) -> Body:
            spatial = [step for step in rest if not step.loop.reduces] + self.spatial
            start = tuple(map(Store, self.builder.results(self.frame), self.reducer.identity))
            return self._each(spatial, guards, known, start) + loops(rest, guards, known, self._tiles)

        return loops(around, guards, known, decomposed)

    def _tiles(self, guards: Guards, known: Known) -> Body:
        # On a GPU a branch costs more than computing a few results that are never written.
        if self.builder.target.kind == "cuda" and guards and self._reads_stay_inside():
            return self._tile((), guards, known)
        edges = edges_of(guards, known, self._lanes())

        def version(cut: Cut) -> Body:
            self.clamps, others = cut.clamps, tuple(own for own in guards if own not in [edge.guard for edge in edges])
            return versions(others, known, lambda rest: self._tile(rest + cut.reads, rest + cut.writes, known))

        return edge_versions(edges, version)

    def _lanes(self) -> dict[Var, int]:
        """For each loop of the tile that may have an edge, the iterations in one instruction, or 0 for a plain row."""
        nest, tile = self.frame.nest, self.frame.tile
        if self.builder.target.kind != "cpu" or any(loop.attached for _, loop in tile):
            return {}
        lanes = {var: self.width if loop.kind is VECTOR else 0 for var, loop in self.spatial if loop.kind is not SERIAL}
        covered = (
            {tile[at - len(nest.loops)].var: axis.extent for axis, at in self.match.loops.items()} if self.match else {}
        )
        return {var: covered.get(var, count) for var, count in lanes.items()}

    def _read(self, expr: Expr) -> Expr:
        value = self.builder.value(self.frame, expr)
        return substitute(value, self.clamps) if self.clamps else value

    def _reads_stay_inside(self) -> bool:
        found: list[Load] = []

        def collect(*_: object) -> Body:
            found.extend(loads(self.builder.value(self.frame, value) for value in self.stage.values))
            return ()

        # Walk the loops: stages attached inside the run have no buffers until their loops are entered.
        steps = [step for level in self.frame.levels for step in level] + self.frame.tile
        self.builder.loops(self.frame, steps, (), frozenset(self.builder.schedule.workload.symbols), collect)
        bounds = [pair for load in found for pair in zip(load.indices, load.buffer.dims, strict=True)]
        return all(index.lo >= 0 and index.hi < least(size) for index, size in bounds)

    def _tile(self, guards: Guards, write_guards: Guards, known: Known) -> Body:
        total = self._registers("acc")
        body = self._accumulate(0, total, guards, self.reduce_guards, known)
        lane = None
        if self.vector and self.vector.loop.reduces:
            body, lane = body + self._each(self.spatial, guards, known, self._fold_lanes(total)), ZERO
        places = self._at(total, lane)
        if any(loop.reduces and loop.kind is Kind.THREAD_X for _, loop in self.frame.outer):
            # Threads exchange one value at a time, so the vector loop is unrolled.
            turns = [Step(s.var, s.loop._replace(kind=UNROLLED)) if s is self.vector else s for s in self.spatial]
            body += self._each(turns, (), known, (AllReduce(tuple(places), self.reducer),))
        if buffers := slice_buffers(self.frame.nest):
            body += allocate(buffers, self._add_slices(buffers, places, known))
        body += when(all_of(var < 1 for var in self.threads), self._write(places, write_guards, known))
        return allocate(total + self.spare, body)

    def _add_slices(self, buffers: list[Buffer], places: list[Load], known: Known) -> Body:
        """The first row of threads along thread.y adds the other rows' tiles to its own."""
        threads = {loop.kind: var for var, loop in self.frame.outer if loop.kind in THREADS}
        own, other = threads.pop(Kind.THREAD_Y), Var("slice", buffers[0].shape[0])
        position: Expr = ZERO
        for var in threads.values():
            position = position * var.extent + var
        tile = [var + 0 for var, _ in self.spatial]

        def of(row: Expr) -> list[Load]:
            return [Load(buffer, (row, *tile[:-1], position, *tile[-1:]), TRUE) for buffer in buffers]

        leave = self._each(self.spatial, (), known, tuple(map(Store, of(own - 1), places)))
        add = self._each(self.spatial, (), known, self._assign(places, self.reducer.apply(places, of(other + 0))))
        gather = For(other, const(other.extent), SERIAL, add, (("unroll", 4),))
        # The first barrier keeps a nest that runs again from overwriting slices that the first row is still adding.
        return (Barrier(), *when(own > 0, leave), Barrier(), *when(own < 1, (gather,)))

    def _accumulate(self, level: int, into: list[Buffer], guards: Guards, reduce_guards: Guards, known: Known) -> Body:
        places = self._at(into)

        def inside(reduce_guards: Guards, known: Known) -> Body:
            if level + 1 == len(self.levels) and self.group is not None:
                return when(all_of(reduce_guards), self._add_group(places[0], self.group, guards, known))
            if level + 1 == len(self.levels):
                return self._versions(reduce_guards, known, functools.partial(self._update, places, guards, known))
            partial = self._registers(f"acc{level + 1}")
            add = self._assign(places, self.reducer.apply(places, self._at(partial)))
            body = self._accumulate(level + 1, partial, guards, reduce_guards, known)
            return allocate(partial, body + self._each(self.held, guards, known, add))

        start = self._each(self.held, (), known, tuple(map(Store, places, self.reducer.identity)))
        body = start + self.builder.loops(self.frame, self.levels[level], reduce_guards, known, inside)
        if self.match and len(self.match.loops) > 2 and level + 1 == len(self.levels) and self.group is None:
            # LLVM copies a matrix register out right after its last instruction, which must not be inside the loop.
            body += self._instructions(places[0], guards, known, adds_zero=True)
        return body

    def _add_group(self, total: Load, steps: list[Step], guards: Guards, known: Known) -> Body:
        term, scale, offset = self.stage.values[0].fields[1]
        (place,) = self._at(sums := self._registers("group", term.dtype))

        def add_terms(_: Guards, known: Known) -> Body:
            return self._add_terms(place, term, guards, known)

        start = self._each(self.held, (), known, (Store(place, const(0, term.dtype)),))
        scaled = total + cast(place, "float32") * self._read(scale)
        if offset is not const(0, "float32"):
            terms = float(math.prod(axis.extent for axis in self.stage.group))
            scaled += self._read(offset * terms)
        finish = self._each(self.held, guards, known, (Store(total, scaled),))
        return allocate(sums, start + self.builder.loops(self.frame, steps, (), known, add_terms) + finish)

    def _add_terms(self, place: Load, term: Expr, guards: Guards, known: Known) -> Body:
        if self.match:
            return self._instructions(place, guards, known)
        return self._each(self.frame.tile, guards, known, (Store(place, place + self._read(term)),))

    def _versions(self, guards: Guards, known: Known, build: Callable[[Guards], Body]) -> Body:
        return versions(guards, known, build)

    def _instructions(self, place: Load, guards: Guards, known: Known, adds_zero: bool = False) -> Body:
        match, tile, intrinsic = self.match, self.frame.tile, self.frame.nest.intrinsic
        assert match and intrinsic
        loops = {axis: tile[position - len(self.frame.nest.loops)].var for axis, position in match.loops.items()}

        def inside(left: Guards, _: Known) -> Body:
            operands = [const(0, x.dtype) if adds_zero else self._read(x) for x in match.operands]
            return instructions(intrinsic, loops, [place, *operands], left, self.builder.target)

        steps = [own for own in tile if own.var not in loops.values() and not (adds_zero and own.loop.reduces)]
        return self.builder.loops(self.frame, steps, guards, known, inside, not adds_zero)

    def _update(self, places: list[Load], guards: Guards, known: Known, reduce_guards: Guards) -> Body:
        if self.match:
            return self._instructions(places[0], guards + reduce_guards, known)
        # A lane past the end of the reduction keeps its accumulator; a lane past the end of the output is ignored.
        lane = self.vector.var if self.vector and self.vector.loop.reduces else None
        lanes_on = all_of(guard for guard in reduce_guards if lane in guard.vars)

        def update(left: Guards, _: Known) -> Body:
            terms = [masked(self._read(value), lanes_on) for value in self.terms]
            values = [select(lanes_on, *pair) for pair in zip(self.reducer.apply(places, terms), places, strict=True)]
            return when(all_of(left), self._assign(places, values))

        branching = guards + tuple(guard for guard in reduce_guards if lane not in guard.vars)
        return self.builder.loops(self.frame, self.frame.tile, branching, known, update)

    def _fold_lanes(self, total: list[Buffer]) -> Body:
        """Combine whole vectors into the first, then halve that until lane 0 holds the result."""
        folds = [(self.width, offset) for offset in range(self.width, self.shape[-1], self.width)]
        folds += [(self.width >> n, self.width >> n) for n in range(1, self.width.bit_length())]
        body: Body = ()
        for count, offset in folds:
            var = Var("fold", count)
            near, far = self._at(total, var + 0), self._at(total, var + offset)
            body += (For(var, const(count), VECTOR, self._assign(near, self.reducer.apply(near, far))),)
        return body

    def _write(self, places: list[Load], guards: Guards, known: Known) -> Body:
        results = self.builder.results(self.frame)
        each: Callable[[Body], Body] = functools.partial(self._each, self.spatial, guards, known)
        body: Body = ()
        if self.stage.epilogue is not None and results[0].dtype != places[0].dtype:
            return each((Store(results[0], fill(self.builder.value(self.frame, self.stage.epilogue), places)),))
        if self.passes or self.init_position is not None:
            earlier = [cast(result, place.dtype) for result, place in zip(results, places, strict=True)]
            resumed = affine([(var, 1) for var in self.passes]) > 0 if self.init_position is None else TRUE
            body += when(resumed, each(self._assign(places, self.reducer.apply(earlier, places))))
        if self.stage.epilogue is not None:
            finished = fill(self.builder.value(self.frame, self.stage.epilogue), places)
            is_last = all_of(var >= trips - 1 for var, trips in self.passes.items())
            body += when(is_last, each((Store(places[0], finished),)))
        pairs = zip(results, places, strict=True)
        return body + each(tuple(Store(result, cast(place, result.dtype)) for result, place in pairs))
