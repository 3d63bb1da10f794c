"""A nest's loops as variables: the index of each axis, the guards, and the regions of its attached stages."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rlsched.ir.expr import ZERO, Expr, Var, affine, call, const
from rlsched.ir.sizes import length_of
from rlsched.ir.stage import Stage
from rlsched.lower.guards import pending
from rlsched.schedule.bounds import inner_loops, quotient_of, reach, span_of, spans
from rlsched.schedule.state import PARALLEL, SERIAL, VECTOR, Dataflow, Loop, Nest
from rlsched.schedule.tile import MAX_CHAIN, MAX_OUTER_CHAIN, group_cut, tile_cuts, vector_width


class Step(NamedTuple):
    """One loop of the lowered code."""

    var: Var
    loop: Loop


class Frame:
    """`outer`, `levels` and `tile` are the nest's steps, cut as `tile_cuts` does.

    The run is cut again into levels, outermost first, each with accumulators of its own, so that no chain of
    additions is too long.

    `trips` has the outer loops whose extents depend on the call's sizes. Their guards alone would give the right
    result, but threads would share idle iterations, and a reduction would make idle passes.
    """

    def __init__(self, nest: Nest, corner: Sequence[Expr], lanes: int) -> None:
        self.nest = nest
        self._corner = {axis.name: start for axis, start in zip(nest.stage.axes, corner, strict=True)}
        self._counters: dict[str, Expr] = {}
        self._guards: dict[bool, list[Expr]] = {False: [], True: []}

        run, tile = tile_cuts(nest)
        self._limits = {
            axis.name: axis.limit
            for axis in nest.stage.axes + nest.stage.reduce_axes
            if axis.limit is not None and self._corner.get(axis.name, ZERO) is ZERO
        }
        self.trips = {
            loop.name: self._trips(loop)
            for loop in (nest.loops[:run] if self._limits else ())
            if loop.kind is PARALLEL or (loop.reduces and loop.kind is SERIAL)
        }
        self.outer = [self._step(loop, loop.extent) for loop in nest.loops[:run]]
        self.tile = [self._step(loop, _padded(loop, lanes)) for loop in nest.loops[tile:]]
        self.levels = self._levels(nest.loops[run:tile])

        local = self._indices(nest.loops, ())
        reduces = {loop.axis: loop.reduces for _, parts in [("", nest.loops), *nest.derived] for loop in parts}
        self.region_guards = pending([*self._guards[False], *(local[name] < nest.extent_of(name) for name in local)])
        self.ends: dict[str, Expr] = {}  # by axis, the guard that keeps it from running past its end
        for name, index in local.items():
            extent, limit = nest.extent_of(name), self._limits.get(name)
            self.ends[name] = index < (limit if limit is not None and limit.hi <= extent else extent)
            self._guards[reduces[name]].append(self.ends[name])
        stage = nest.stage
        self.axes = {a: local[a.name] + self._corner.get(a.name, ZERO) for a in stage.axes + stage.reduce_axes}
        for axis in stage.axes:
            self._guards[False] += [self.axes[axis] >= 0, self.axes[axis] < length_of(axis)]
        self.spatial_guards, self.reduce_guards = pending(self._guards[False]), pending(self._guards[True])
        self.hints: tuple[Expr, ...] = ()  # guards that the outer loops may use to skip work, and the tile ignores

    def _trips(self, loop: Loop) -> Expr:
        if (limit := self._limits.get(loop.axis)) is not None:
            return call("min", loop.extent, call("max", (limit + loop.stride - 1) // loop.stride, 1))
        if loop.kind is PARALLEL and loop.name == loop.axis and (parts := dict(self.nest.derived).get(loop.name)):
            return math.prod(map(self._trips, parts), start=const(1))
        return const(loop.extent)

    def jobs_in_a_cut_tile(self, loop: Loop) -> int:
        """Of a fused parallel loop, its iterations inside one outer tile of an axis whose size varies. 0 if none."""
        parts = dict(self.nest.derived).get(loop.name, ()) if loop.kind is PARALLEL and loop.name == loop.axis else ()
        for n, part in enumerate(parts[:-1]):
            if part.axis in self._limits and part.stride > 1 < part.extent:
                return math.prod(own.extent for own in parts[n + 1 :])
        return 0

    def _step(self, loop: Loop, extent: int) -> Step:
        var = Var(f"{self.nest.stage.name}.{loop.name}" if self.nest.host else loop.name, extent)
        self._counters[loop.name] = var
        self._guards[loop.reduces].append(var < loop.extent)
        return Step(var, loop)

    def _levels(self, run: Sequence[Loop]) -> list[list[Step]]:
        # A tensor core adds one instruction's products at once, but rounds toward zero, so its errors do not cancel.
        room = MAX_OUTER_CHAIN * core.depth if (core := self.nest.tensor_core) else MAX_CHAIN
        for _, loop in self.tile:
            if loop.reduces and loop.kind is not VECTOR:
                room = max(1, room // loop.extent)
        levels: list[list[Step]] = [[]]
        whole = () if (cut := group_cut(self.nest)) is None else [own.name for own in self.nest.loops[cut:]]
        for loop in reversed(run):
            var, extent, stride = self._step(loop, loop.extent).var, loop.extent, 1
            parts: list[tuple[Var, int]] = []
            while extent > room and loop.name not in whole:
                count = -(-extent // room)
                chunk = -(-extent // count)
                parts.append((Var(f"{var.name}.part{len(parts)}", chunk), stride))
                levels[0].insert(0, Step(parts[-1][0], loop))
                levels.insert(0, [])
                extent, stride, room = count, stride * chunk, MAX_OUTER_CHAIN
                loop = Loop(*loop[:5])  # Attached stages and notes stay with the innermost part.
            levels[0].insert(0, Step(var := Var(var.name, extent), loop))
            room = max(1, room // extent)
            self._counters[loop.name] = affine([(var, stride), *parts])
            self._guards[True].append(self._counters[loop.name] < loop.extent)
        return levels

    def _indices(self, loops: Sequence[Loop], inner: Sequence[Loop], wrap: bool = False) -> dict[str, Expr]:
        """Each axis's index with the `inner` loops at zero. `wrap` keeps a fused loop's excess inside its parts."""
        index: dict[str, Expr] = {}
        moving = {loop.axis for loop in inner if loop.extent > 1}
        for loop in loops:
            counter = ZERO if loop in inner else self._counters[loop.name]
            index[loop.axis] = index.get(loop.axis, ZERO) + counter * loop.stride
        for name, parts in reversed(self.nest.derived):
            rest = ZERO if name in moving and len(parts) > 1 else index[name]
            top = next((part for part in parts if part.extent > 1), parts[0] if parts else None)
            is_cut = any(loop.name == name and loop.kind is PARALLEL for loop in loops) and name in self.trips
            for part in reversed(parts):
                extent = self._trips(part) if is_cut else const(part.extent)
                whole = part is top and not (wrap and len(parts) > 1)
                digit = rest if whole else call("mod", rest, extent)
                # The quotient by a size that varies has a far larger bound than the loop ever reaches.
                digit = call("min", digit, part.extent - 1) if is_cut else digit
                index[part.axis] = index.get(part.axis, ZERO) + digit * part.stride
                rest = call("floordiv", rest, extent)
            if name in moving:
                moving.update(part.axis for part in parts if part.extent > 1 or len(parts) == 1)
        return index

    def corner_of(self, flow: Dataflow, child: Stage, depth: int, scope: str) -> list[Expr]:
        """Where the region of a stage computed inside the first `depth` loops begins."""
        inner = inner_loops(self.nest, depth, scope)
        start, span = self._indices(self.nest.loops, inner, wrap=True), spans(self.nest, inner)
        corner = []
        for factors, lo, _ in reach(flow, child, self.nest.stage):
            quotients = [(*quotient_of(name), factor) for name, factor in factors]
            starts = [(start[axis] + self._corner.get(axis, ZERO), divisor, f) for axis, divisor, f in quotients]
            parts = [(index // divisor if divisor > 1 else index, factor) for index, divisor, factor in starts]
            back = sum(f * (span_of(name, self.nest, inner, span) - 1) for name, f in factors if f < 0)
            corner.append(affine(parts, lo + back))
        return corner


def _padded(loop: Loop, lanes: int) -> int:
    """A loop's extent, with a vectorised reduction rounded up to whole vectors.

    Every lane of its accumulators enters the result, so the padding lanes must be guarded too.
    """
    if not (loop.kind is VECTOR and loop.reduces):
        return loop.extent
    width = vector_width(loop.extent, lanes)
    return -(-loop.extent // width) * width
