"""The first lowering step: from a schedule to loop nests."""

import itertools
import math
from collections.abc import Callable, Sequence

from rlsched.ir.buffer import GLOBAL, SHARED, Buffer
from rlsched.ir.expr import FALSE, TRUE, ZERO, Expr, Load, Var, all_of, as_expr, call, cast, const, select
from rlsched.ir.rewrite import masked, rewrite_loads, substitute, zero_unless
from rlsched.ir.sizes import length_of
from rlsched.lower.frame import Frame, Step
from rlsched.lower.guards import Guards, peeled, pending, shorten, versions
from rlsched.lower.passes import flat
from rlsched.lower.pipeline import pipelined
from rlsched.lower.program import Barrier, Body, For, Program, Store, allocate, when
from rlsched.lower.reduction import Reduction
from rlsched.lower.tensor_cores import TensorCoreReduction
from rlsched.schedule.bounds import region_sizes
from rlsched.schedule.state import BLOCKS, PARALLEL, SERIAL, THREADS, VECTOR, Nest, Schedule
from rlsched.schedule.tensor_cores import is_zero_filled
from rlsched.schedule.tile import pipeline_of, row_bytes, storage_of
from rlsched.schedule.triangles import diagonal_of, needed_parts
from rlsched.targets import Target
from rlsched.targets.threads import WORTH_THREADS

Known = frozenset[Var]


def build_nests(schedule: Schedule, target: Target) -> Program:
    builder, workload, folded = NestBuilder(schedule, target), schedule.workload, schedule.folded()
    kernels: dict[bool, list[Body]] = {True: [], False: []}
    buffers: dict[bool, list[Buffer]] = {True: [], False: []}
    for nest in schedule.roots():
        early, corner = nest.stage.name in folded, [ZERO] * len(nest.sizes)
        buffers[early] += builder.allocate(nest, corner)
        kernels[early].append(builder.nest(nest, corner, frozenset(workload.symbols)))
    setup, main = tuple(kernels[True]), tuple(kernels[False])
    kept, temporaries = tuple(buffers[True]), tuple(buffers[False])
    points = sum(math.prod(map(length_of, stage.all_axes)) for stage in workload.stages)
    is_small = as_expr(points) < WORTH_THREADS if workload.symbols else FALSE
    swizzled = tuple(
        (name, row_bytes(storage_of(nest, nest.stage.outputs[0])))
        for name, nest in schedule.nests.items()
        if nest.is_swizzled
    )
    has_failed = ~all_of(call("eq", Load(flat(flag), (ZERO,), TRUE), 0) for flag in schedule.rewritten.flags)
    parts = kept, temporaries, setup, main
    return Program(workload.inputs, workload.outputs, *parts, workload.symbols, is_small, swizzled, has_failed)


class NestBuilder:
    def __init__(self, schedule: Schedule, target: Target) -> None:
        self.schedule, self.target = schedule, target
        self._frames: dict[str, Frame] = {}
        self._needed = needed_parts(schedule.flow, schedule.workload.stored) if target.kind == "cpu" else {}
        # For each intermediate: the buffer that holds its current region, and where that region begins.
        self._storage: dict[Buffer, tuple[Buffer, Sequence[Expr]]] = {
            base: (last, [ZERO] * len(last.shape)) for base, last in schedule.workload.overwritten.items()
        }

    def allocate(self, nest: Nest, corner: Sequence[Expr]) -> list[Buffer]:
        workload = self.schedule.workload
        own = [b for b in nest.stage.outputs if b not in workload.outputs and b not in workload.overwritten]
        corner = [ZERO] * len(nest.stage.outputs[0].shape) if nest.stage.into else corner
        self._storage.update({buffer: (storage_of(nest, buffer), corner) for buffer in own})
        return [self._storage[buffer][0] for buffer in own]

    def place(self, load: Load) -> Load:
        """The same element, in the buffer that holds it."""
        if load.buffer not in self._storage:
            return load
        buffer, corner = self._storage[load.buffer]
        return Load(buffer, tuple(index - start for index, start in zip(load.indices, corner, strict=True)), load.mask)

    def value(self, frame: Frame, expr: Expr) -> Expr:
        """A stage's expression in terms of loop variables and allocated buffers."""
        return rewrite_loads(substitute(expr, frame.axes), self.place)

    def results(self, frame: Frame) -> list[Load]:
        index = tuple(frame.axes[axis] for axis in frame.nest.stage.axes)
        return [self.place(Load(buffer, index, TRUE)) for buffer in frame.nest.stage.outputs]

    def nest(self, nest: Nest, corner: Sequence[Expr], known: Known) -> Body:
        frame = self._frames[nest.stage.name] = Frame(nest, corner, self.target.most_lanes)
        guards = pending([*frame.spatial_guards, *self._clips(frame)])
        if is_zero_filled(self.schedule, nest):
            is_inside = all_of(guard for guard in guards if guard not in frame.region_guards)
            guards = frame.region_guards
        else:
            is_inside = TRUE
        hint = substitute(self._needed.get(nest.stage.name, TRUE), frame.axes)
        frame.hints = () if hint is TRUE or hint in guards else (hint,)
        if FALSE in (guards := guards + frame.hints):
            return ()

        def elementwise(guards: Guards, known: Known) -> Body:
            def store(guards: Guards, _: Known) -> Body:
                return when(all_of(guards), (Store(self.results(frame)[0], self.value(frame, nest.stage.values[0])),))

            def fetch(guards: Guards, _: Known) -> Body:
                (place,), mask = self.results(frame), all_of(guards)
                value = masked(zero_unless(self.value(frame, nest.stage.values[0]), is_inside), mask)
                return () if mask is FALSE else (Store(Load(place.buffer, place.indices, mask), value),)

            if nest.stage.into:
                return versions(guards, known, lambda rest: self._scatter(frame, rest, known))
            # Use masks: they let a thread issue its loads together, where branches would separate them.
            if nest.scope == SHARED:
                return self.loops(frame, frame.tile, guards, known, fetch)
            return versions(guards, known, lambda rest: self.loops(frame, frame.tile, rest, known, store))

        if nest.stage.reducer:
            return (TensorCoreReduction if nest.tensor_core else Reduction)(self, frame).build(guards, known)
        return self.loops(frame, frame.outer, guards, known, elementwise)

    def _scatter(self, frame: Frame, guards: Guards, known: Known) -> Body:
        """The tile, inside the loops that must run in order. An element that is not to be written keeps its value."""
        stage = frame.nest.stage
        assert stage.into
        place, (new, is_written) = self.value(frame, stage.target), (self.value(frame, own) for own in stage.values[:2])
        assert isinstance(place, Load)
        new = new if stage.into.op == "set" else cast(call(stage.into.op, place, new), place.dtype)
        store = Store(place, select(is_written, new, place))
        body = self.loops(frame, frame.tile, guards, known, lambda left, _: when(all_of(left), (store,)))
        for axis in reversed(stage.into.ordered):
            body = (For(axis, as_expr(length_of(axis)), SERIAL, body),)
        return body

    def _clips(self, frame: Frame) -> list[Expr]:
        """Guards that keep an attached stage inside the region that each outer host provides for.

        A host's tiles may overshoot its own region, and the stage would then read past a producer attached further out.
        """
        flow, stage, clips = self.schedule.flow, frame.nest.stage, []
        if all(self._storage[b][0].scope == GLOBAL for b in stage.inputs if b in self._storage):
            return []
        chain = list(self.schedule.hosts(frame.nest))
        for (inner, _), (host, depth) in itertools.pairwise(chain):
            corner = self._frames[host.stage.name].corner_of(flow, stage, depth, inner.scope)
            sizes = region_sizes(flow, stage, host, depth, inner.scope)
            for axis, start, size in zip(stage.axes, corner, sizes, strict=True):
                clips += [frame.axes[axis] >= start, frame.axes[axis] < start + size]
        return clips

    def loops(
        self,
        frame: Frame,
        steps: Sequence[Step],
        guards: Guards,
        known: Known,
        inside: Callable[[Guards, Known], Body],
        with_attached: bool = True,
    ) -> Body:
        """Wrap `inside` in loops. Each guard is checked as far out as it can be; `inside` gets those that are left."""

        def checked(guards: Guards, known: Known, then: Callable[[Guards], Body]) -> Body:
            ready = [guard for guard in guards if guard.vars <= known]
            return when(all_of(ready), then(tuple(guard for guard in guards if guard not in ready)))

        def enter(guards: Guards) -> Body:
            if not steps:
                return inside(tuple(guard for guard in guards if guard not in frame.hints), known)
            var, loop = steps[0]
            extent, guards = shorten(var, guards, known) if loop.kind is SERIAL else (const(var.extent), guards)
            extent = frame.trips.get(loop.name, extent)
            # Thread and lane variables never become known: threads that diverge would hang at a barrier, and lanes
            # cannot branch.
            deeper = known if loop.kind in THREADS or loop.kind is VECTOR else known | {var}
            attached = self.schedule.attached(loop) if with_attached else []

            def rest(guards: Guards) -> Body:
                return self.loops(frame, steps[1:], guards, deeper, inside, with_attached)

            if attached and (pipeline := pipeline_of(self.schedule, loop)):
                fills = [self._attached_nest(frame, child, deeper) for child in attached]
                return pipelined(var, extent, fills, rest(guards), pipeline, loop.notes, self.target.most_lanes)

            def body(guards: Guards) -> Body:
                return checked(guards, deeper, lambda left: self._around(frame, attached, deeper, lambda: rest(left)))

            if var.extent == 1 and loop.kind not in BLOCKS + THREADS:
                return when(extent > 0, body(guards))
            if self.target.kind == "cpu" and loop.reduces and loop.kind is SERIAL and steps[0] in frame.levels[-1][-1:]:
                return peeled(For(var, extent, SERIAL, (), loop.notes), guards, known, body)
            is_uneven = loop.kind is PARALLEL and any(map(self._is_triangular, self.schedule.family(frame.nest)))
            sharing = ("interleave", 1) if is_uneven else ("light_jobs", frame.jobs_in_a_cut_tile(loop))
            return (For(var, extent, loop.kind, body(guards), loop.notes + (sharing,) * bool(sharing[1])),)

        return checked(guards, known, enter)

    def _is_triangular(self, nest: Nest) -> bool:
        return nest.stage.name in self._needed or diagonal_of(nest.stage)[0] is not TRUE

    def _attached_nest(self, frame: Frame, child: Nest, known: Known) -> tuple[list[Buffer], Body]:
        depth = frame.nest.depth_of(child.stage.name)
        corner = frame.corner_of(self.schedule.flow, child.stage, depth, child.scope)
        return self.allocate(child, corner), self.nest(child, corner, known)

    def _around(self, frame: Frame, attached: list[Nest], known: Known, rest: Callable[[], Body]) -> Body:
        """The attached stages and then `rest`, with a barrier between writing a shared buffer and reading it."""
        buffers: list[Buffer] = []
        body: Body = ()
        unpublished: set[Buffer] = set()
        for child in attached:
            if any(unpublished.intersection(member.stage.inputs) for member in self.schedule.family(child)):
                body, unpublished = (*body, Barrier()), set()
            own, code = self._attached_nest(frame, child, known)
            buffers, body = buffers + own, body + code
            unpublished.update(child.stage.outputs if child.scope == SHARED else ())
        body += ((Barrier(),) if unpublished else ()) + rest()
        shared = [child for child in attached if child.scope == SHARED]
        around = self.schedule.loops_around(shared[0]) if shared else ()
        if any(loop.extent > 1 and loop.kind not in BLOCKS + THREADS for loop in around):
            body += (Barrier(),)  # The next iteration overwrites what slower threads are still reading.
        return allocate(buffers, body)
