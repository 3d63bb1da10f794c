"""Packing on the CPU: copying an input into the order in which the register tiles will read it."""

import functools
import math
from collections.abc import Mapping
from math import log2
from typing import NamedTuple

from rlsched.ir.buffer import LOCAL, Packing
from rlsched.ir.expr import DTYPE_BYTES
from rlsched.ir.workload import Workload
from rlsched.schedule import Schedule, cache_read, compute_at, reorder, split, transform_layout, unroll, vectorize
from rlsched.schedule.access import Access, pattern
from rlsched.schedule.bounds import region_sizes
from rlsched.schedule.placement import why_not_compute_at
from rlsched.schedule.stages import copy_name
from rlsched.schedule.state import Dataflow, Nest, Step
from rlsched.space import facts
from rlsched.space.decisions import Chooser, Then, Topic
from rlsched.space.facts import Copy
from rlsched.space.rules.cpu_placement import scratch_left
from rlsched.space.rules.cpu_plan import Facts, Plan
from rlsched.targets import CpuTarget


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
            if read.is_masked or read.buffer.size < 64 or sum([o.buffer is read.buffer for o in uses.reads]) > 1:
                continue
            fixed = read.buffer.name in plan.constants
            in_lanes = any(read.plain_axis(dim) == plan.vector for dim in range(len(read.dims)))
            repeated = any(axis not in read.strides for axis in uses.reused)
            if (fixed or repeated) and (in_lanes or plan.vector not in read.strides):
                schedule = self._pack(schedule, read, fixed, in_lanes, choose)
                return Then(schedule, Packer(*self[:4], number + 1).pack_next)
        return schedule

    def _pack(self, schedule: Schedule, read: Access, fixed: bool, in_lanes: bool, choose: Chooser) -> Schedule:
        plan, name, nest = self.plan, read.buffer.name, schedule.nests[self.work]
        sites = dict.fromkeys(("none", "whole")[: 1 + (fixed or in_lanes)], _Site(None, 1, read.buffer.size))
        copy, cached = copy_name(schedule, name), None
        if not fixed and (loops := self._loops_for(read, nest)):
            cached = cache_read(schedule, self.work, name)
            sites |= {label: site for label, loop in loops.items() if (site := self._site(cached, copy, read, loop))}
        default = "whole" if in_lanes and (fixed or read.strides[plan.vector] != 1) else "none"
        describe = functools.partial(_describe, plan, read, sites)
        choice = choose(Topic.CACHE_READ, plan.stage.name, f"pack.{name}", list(sites), default, "none", describe)
        if choice == "none":
            return schedule
        schedule = cached or cache_read(schedule, self.work, name)
        if loop := sites[choice].loop:
            schedule = compute_at(schedule, copy, self.work, loop)
        if in_lanes or fixed:
            packing = _packing(read, nest, plan.registers)
            tiled, steps = _tiled_copy(schedule.workload, schedule.nests[copy], packing, plan.target)
            nests = {**schedule.nests, copy: tiled}
            return Schedule(schedule.workload, schedule.flow, nests, schedule.notes, schedule.trace + steps)
        # The copy's values are broadcast one by one, so only its row stride matters: pad it off a power of two.
        schedule = transform_layout(schedule, copy, [(dim, 1) for dim in range(len(read.dims))], plan.target.lanes)
        return vectorize_rows(schedule, copy, plan.target)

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
        padded = [size + -size % plan.registers.get(read.plain_axis(dim) or "", 1) for dim, size in enumerate(sizes)]
        most = math.prod(padded[:-1]) * (padded[-1] + plan.target.lanes) * DTYPE_BYTES[read.buffer.dtype]
        runs = math.prod([own.extent for own in (*cached.loops_around(host), *host.loops[:depth])])
        return _Site(loop, runs, math.prod(sizes)) if most <= scratch_left(cached, host) else None


def _describe(plan: Plan, read: Access, sites: Mapping[str, _Site], option: str) -> Facts:
    loop, runs, elements = sites[option]
    row = read.buffer.shape[-1]
    copy = Copy(
        is_stored=option != "none",
        is_attached=loop is not None,
        size=facts.over(4 * elements, plan.target.caches[0]),
        recomputation=log2(runs * elements / read.buffer.size) / 2,
        reads_of_each=log2(plan.stage.points / (runs * elements)) / 3 - 1,
        row=row % plan.target.lanes > 0,
        outer_jobs=log2(runs) / 5,
        is_constant=read.buffer.name in plan.constants,
        is_in_lanes=plan.vector in read.strides,
        is_strided=read.strides.get(plan.vector, 1) != 1,
        aliasing=max([facts.aliasing(4 * abs(stride)) for stride in read.strides.values()], default=0),
    )
    return copy, *plan.so_far()


def _packing(read: Access, nest: Nest, registers: Mapping[str, int]) -> Packing:
    """Whole register tiles in the order of the loops that visit them, then the elements of one tile."""
    axes = [loop.axis for loop in nest.loops]
    tiled = {read.plain_axis(dim): dim for dim in range(len(read.dims)) if read.plain_axis(dim) in registers}

    def place(dim: int) -> tuple[bool, int]:
        first = min((axes.index(axis) for axis, _ in read.dims[dim]), default=0)
        return nest.loops[first].reduces, first

    blocks = {dim: registers[axis] for axis, dim in tiled.items() if axis}
    outer = [(dim, blocks.get(dim, 1)) for dim in sorted(range(len(read.dims)), key=place)]
    return (*outer, *((tiled[axis], 1) for axis in registers if axis in tiled))


@functools.lru_cache(maxsize=512)
def _tiled_copy(workload: Workload, nest: Nest, packing: Packing, target: CpuTarget) -> tuple[Nest, tuple[Step, ...]]:
    """The copy's tiled nest and trace steps.

    They are cached: most of a workload's schedules tile a copy in one of a few ways, and that touches no other nest.
    """
    name = nest.stage.name
    alone = _copy_in_tiles(Schedule(workload, Dataflow((nest.stage,)), {name: nest}, (), ()), name, packing, target)
    return alone.nests[name], alone.trace


def _copy_in_tiles(schedule: Schedule, copy: str, packing: Packing, target: CpuTarget) -> Schedule:
    """Write the copy in the order of its layout."""
    schedule = transform_layout(schedule, copy, packing)
    stage = schedule.nests[copy].stage
    blocked = {dim for dim, block in packing if block > 1}
    names = []
    for dim, block in packing:
        axis = stage.axes[dim].name
        if block > 1:
            schedule = split(schedule, copy, axis, (None, block))
        names.append(axis if dim not in blocked else f"{axis}.0" if block > 1 else f"{axis}.1")
    nest, strides = schedule.nests[copy], pattern(stage).reads[0].strides
    last = nest.loops[nest.position(names[-1])]
    along = next((name for name in names[:-1] if strides.get(name) == 1), None)
    if along is None or last.extent % target.lanes:
        return vectorize_rows(reorder(schedule, copy, names), copy, target)
    # A transposition. With a few neighbours of each lane unrolled, the back end loads them together and shuffles.
    schedule = split(split(schedule, copy, last.name, (None, target.lanes)), copy, along, (None, 4))
    names = [name for name in names[:-1] if name != along]
    schedule = reorder(schedule, copy, [*names, f"{last.name}.0", f"{along}.0", f"{along}.1", f"{last.name}.1"])
    return vectorize(unroll(schedule, copy, f"{along}.1"), copy, f"{last.name}.1")


def vectorize_rows(schedule: Schedule, stage: str, target: CpuTarget) -> Schedule:
    """Vectorise the innermost loop, or a piece of it if it is long."""
    loop = schedule.nests[stage].loops[-1]
    if loop.extent <= target.max_vectors * target.lanes:
        return vectorize(schedule, stage, loop.name)
    return vectorize(split(schedule, stage, loop.name, (None, 2 * target.lanes)), stage, f"{loop.name}.1")
