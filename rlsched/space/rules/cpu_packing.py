"""Packing on the CPU: copying an input into the order in which the register tiles will read it."""

import functools
import math
from collections.abc import Mapping, Sequence
from math import log2
from typing import NamedTuple

from rlsched.ir.buffer import LOCAL, Packing
from rlsched.ir.dtypes import DTYPE_BYTES, holds, wide
from rlsched.ir.expr import Load
from rlsched.schedule import (
    Schedule,
    cache_read,
    compute_at,
    inline,
    transform_layout,
)
from rlsched.schedule.access import Access, pattern
from rlsched.schedule.bounds import region_sizes
from rlsched.schedule.placement import why_not_compute_at
from rlsched.schedule.stages import copy_name, why_not_inline
from rlsched.schedule.state import Nest
from rlsched.space import facts
from rlsched.space.decisions import Chooser, Then, Topic
from rlsched.space.facts import Copy
from rlsched.space.rules.cpu_copies import tile_packing, tiled_copy, vectorize_rows
from rlsched.space.rules.cpu_placement import scratch_left
from rlsched.space.rules.cpu_plan import Facts, Plan

_STREAMED_BYTES = 32 << 10


class _Site(NamedTuple):
    """Where a copy is made: at a loop or else at the root, how many times, and of how many elements each time."""

    loop: str | None
    runs: int
    elements: int


class Packer(NamedTuple):
    """The rule for each input of `work`, from the `first` on: no copy, one of the whole, or one of each block or panel.

    `outer` and `middle` are its loops over cache tiles and over register tiles.
    """

    plan: Plan
    work: str
    outer: list[str]
    middle: list[str]
    first: int = 0

    def pack_next(self, schedule: Schedule, stage: str, choose: Chooser) -> Schedule | Then:
        plan, uses = self.plan, pattern(self.plan.stage)
        for number, read in enumerate(uses.reads[self.first :], self.first):
            if plan.expanded and read.buffer.name == plan.expanded.name:
                return Then(self._expand(schedule, read, choose), Packer(*self[:4], number + 1).pack_next)
            if read.is_masked or read.buffer.size < 64 or sum([o.buffer is read.buffer for o in uses.reads]) > 1:
                continue
            if (source := schedule.nests.get(read.buffer.name)) and source.host:
                continue
            fixed = read.buffer.name in plan.constants
            if fixed and read.rate == 1 and (dim := self._grouped_dim(read)) is not None:
                read = read._replace(dims=(*read.dims[:dim], ((plan.vector, 1),), *read.dims[dim + 1 :]))
            in_lanes = any(read.plain_axis(dim) == plan.vector for dim in range(len(read.dims)))
            repeated = any(axis not in read.strides for axis in uses.reused)
            if read.rate < 1:  # It is a small part of what is read, and never worth a decision.
                if fixed and in_lanes:
                    schedule = self._laid_out(*self._cached(schedule, read), read)
            elif (fixed or repeated) and (in_lanes or plan.vector not in read.strides):
                schedule = self._pack(schedule, read, fixed, in_lanes, choose)
                return Then(schedule, Packer(*self[:4], number + 1).pack_next)
        return schedule

    def _grouped_dim(self, read: Access) -> int | None:
        """The dimension that runs through groups and in each through the lanes' axis, as a grouped filter's does."""
        plan = self.plan
        for dim, terms in enumerate(read.dims if not plan.use else ()):
            if len(terms) == 2 and terms[1] == (plan.vector, 1) and terms[0][1] == plan.sizes[plan.vector]:
                return dim if terms[0][0] not in plan.registers else None
        return None

    def _expand(self, schedule: Schedule, read: Access, choose: Chooser) -> Schedule:
        """Place the stage that expands a weight, and pack what that reads in the same order."""
        plan, name = self.plan, read.buffer.name
        assert plan.expanded
        loops = self._loops_for(read, schedule.nests[self.work])
        sites = {label: site for label, loop in loops.items() if (site := self._site(schedule, name, read, loop))}
        for source in plan.expanded.reads:
            if not source.is_masked and sum([own.buffer is source.buffer for own in plan.expanded.reads]) == 1:
                schedule = self._laid_out(*self._cached(schedule, source, name), source, read)
        if not sites:  # No panel would be read twice, or fit.
            return inline(schedule, name)
        describe = functools.partial(_describe, plan, read, sites, read.itemsize, plan.use is not None)
        choice = choose(
            Topic.CACHE_READ, plan.stage.name, "expanded", list(sites), [*sites][-1], next(iter(sites)), describe
        )
        schedule = compute_at(schedule, name, self.work, str(sites[choice].loop))
        return self._laid_out(schedule, name, read, transposes=False)

    def _operand(self, read: Access) -> Load | None:
        return self.plan.use.operand(read) if self.plan.use else None

    def _dtype(self, read: Access) -> str:
        """Of a copy. That of a weight stays narrow, and any other is what the tile computes with."""
        dtype, operand = read.buffer.dtype, self._operand(read)
        if read.buffer.name in self.plan.constants:
            return dtype
        return wide(dtype) if operand is None else operand.dtype if holds(operand.dtype, dtype) else dtype

    def _cached(self, schedule: Schedule, read: Access, reader: str = "") -> tuple[Schedule, str]:
        """With the copy's name. A folded stage or a plain copy that only it reads is merged with it."""
        name, dtype = read.buffer.name, self._dtype(read)
        copy = copy_name(schedule, name)
        schedule = cache_read(schedule, reader or self.work, name, (), dtype if dtype != read.buffer.dtype else None)
        is_copy = name in schedule.rewritten.stages and isinstance(schedule.nests[name].stage.values[0], Load)
        is_alone = (is_copy or name in schedule.constant_stages()) and len(schedule.flow.consumers[name]) == 1
        if is_alone and schedule.nests[name].stage.loads and not why_not_inline(schedule, schedule.nests[name]):
            schedule = inline(schedule, name)
        return schedule, copy

    def _pack(self, schedule: Schedule, read: Access, fixed: bool, in_lanes: bool, choose: Chooser) -> Schedule:
        plan, name, nest, use = self.plan, read.buffer.name, schedule.nests[self.work], self.plan.use
        widens = self._dtype(read) != read.buffer.dtype
        is_apart = bool(
            use and use.operand(read) is not None and (in_lanes or use.rows or read.strides.get(use.depth[0]) != 1)
        )
        has_whole = fixed or in_lanes or widens or is_apart
        sites, cached = dict.fromkeys(("none", "whole")[: 1 + has_whole], _Site(None, 1, read.buffer.size)), None
        if not fixed and (loops := self._loops_for(read, nest)):
            cached = self._cached(schedule, read)
            sites |= {label: site for label, loop in loops.items() if (site := self._site(*cached, read, loop))}
        is_needed = is_apart or (widens and not in_lanes) or (in_lanes and (fixed or read.strides[plan.vector] != 1))
        describe = functools.partial(_describe, plan, read, sites, DTYPE_BYTES[self._dtype(read)], is_apart)
        default = "whole" if is_needed else "none"
        choice = choose(Topic.CACHE_READ, plan.stage.name, f"pack.{name}", list(sites), default, "none", describe)
        if choice == "none":
            return schedule
        schedule, copy = cached or self._cached(schedule, read)
        if loop := sites[choice].loop:
            schedule = compute_at(schedule, copy, self.work, loop)
        if in_lanes or fixed or is_apart:
            return self._laid_out(schedule, copy, read)
        # The copy's values are broadcast one by one, so only its row stride matters: pad it off a power of two.
        schedule = transform_layout(schedule, copy, [(dim, 1) for dim in range(len(read.dims))], plan.target.lanes)
        return vectorize_rows(schedule, copy, plan.target)

    def _laid_out(
        self, schedule: Schedule, copy: str, read: Access, like: Access | None = None, transposes: bool = True
    ) -> Schedule:
        """`like` is the product's own read, if it gets this one's elements through another stage."""
        plan, operand = self.plan, self._operand(like or read) if read.rate == 1 else None
        digits = plan.use.digits(operand) if plan.use and operand is not None else []
        tile = {**plan.registers, **dict([plan.use.depth] if plan.use and digits else [])}
        # The tile goes through an intrinsic's operands, and each of those has a layout of its own.
        units = {axis: size for axis, size in plan.use.extents.items() if axis in dict(digits)} if plan.use else {}
        inner = [(axis, units.get(axis, 1)) for axis, size in plan.registers.items() if size > units.get(axis, 0)]
        own = next((other for other in pattern(plan.stage).reads if other.buffer is read.buffer), read)
        if (is_grouped := own.dims != read.dims) and plan.sizes[plan.vector] % tile[plan.vector]:
            tile[plan.vector] = plan.sizes[plan.vector]  # A narrower panel would straddle two groups.
        packing = tile_packing(read, schedule.nests[self.work], tile, inner + digits)
        if like is None and not is_grouped and self._is_read_once(read):
            packing = self._in_streams(read, packing, inner)
        tiled, steps = tiled_copy(schedule.workload, schedule.nests[copy], packing, plan.target, transposes)
        return schedule.but(nests={**schedule.nests, copy: tiled}, trace=schedule.trace + steps)

    def _is_read_once(self, read: Access) -> bool:
        """Whether it is a large weight that one register tile's rows share, as in decoding. Memory sets that pace."""
        plan, others = self.plan, [axis for axis in self.plan.stage.axes if axis.name not in read.strides]
        is_large = read.buffer.name in plan.constants and read.rate == 1 and read.buffer.nbytes >= _STREAMED_BYTES
        is_matrix = bool(plan.use and plan.use.rows)
        return is_large and not is_matrix and all(axis.extent <= plan.registers.get(axis.name, 1) for axis in others)

    def _in_streams(self, read: Access, packing: Packing, inner: Sequence[tuple[str, int]]) -> Packing:
        """With the rows or the vectors of a register tile far apart, each in a run of its own through all the tiles.

        A core gets more of the memory's bandwidth from several sequential streams than from one.
        """
        plan, dims = self.plan, {read.plain_axis(dim): dim for dim in range(len(read.dims))}
        for axis, unit in inner:
            block = plan.target.lanes if axis == plan.vector and unit == 1 else unit
            if axis in dims and plan.registers[axis] > block:
                return (stream := (dims[axis], block)), *(digit for digit in packing if digit != stream)
        return packing

    def _loops_for(self, read: Access, nest: Nest) -> dict[str, str]:
        """The loops at which a copy would be read more than once."""
        middle = [loop for loop in nest.loops if loop.extent > 1 and loop.name in self.middle]
        if not self.outer or all(loop.axis in read.strides for loop in middle):
            return {}
        return {"block": self.outer[-1], **({"panel": middle[0].name} if middle[0].axis in read.strides else {})}

    def _site(self, cached: Schedule, copy: str, read: Access, loop: str) -> _Site | None:
        """None unless the copy may be made at the loop, and fits the scratch when padded to whole tiles and vectors."""
        host, plan = cached.nests[self.work], self.plan
        if why_not_compute_at(cached, cached.nests[copy], host, depth := host.position(loop) + 1):
            return None
        sizes = region_sizes(cached.flow, cached.nests[copy].stage, host, depth, LOCAL)
        tile = {**(plan.use.extents if plan.use else {}), **plan.registers}
        padded = [size + -size % tile.get(read.plain_axis(dim) or "", 1) for dim, size in enumerate(sizes)]
        most = math.prod(padded[:-1]) * (padded[-1] + plan.target.lanes) * DTYPE_BYTES[self._dtype(read)]
        runs = math.prod([own.extent for own in (*cached.loops_around(host), *host.loops[:depth])])
        return _Site(loop, runs, math.prod(sizes)) if most <= scratch_left(cached, host) else None


def _describe(
    plan: Plan, read: Access, sites: Mapping[str, _Site], itemsize: int, is_apart: bool, option: str
) -> Facts:
    loop, runs, elements = sites[option]
    row = read.buffer.shape[-1]
    copy = Copy(
        is_stored=option != "none",
        is_attached=loop is not None,
        size=facts.over(itemsize * elements, plan.target.caches[0]),
        recomputation=log2(runs * elements / read.buffer.size) / 2,
        reads_of_each=log2(plan.stage.points / (runs * elements)) / 3 - 1,
        row=row % plan.target.lanes > 0,
        outer_jobs=log2(runs) / 5,
        is_constant=read.buffer.name in plan.constants,
        is_in_lanes=plan.vector in read.strides,
        is_strided=read.strides.get(plan.vector, 1) != 1,
        aliasing=max([facts.aliasing(read.itemsize * abs(stride)) for stride in read.strides.values()], default=0),
        widens=itemsize > read.itemsize,
        suits_an_instruction=is_apart,
    )
    return copy, *plan.so_far()
