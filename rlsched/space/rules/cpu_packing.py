"""Packing on the CPU: copying an input into the order in which the register tiles will read it."""

import functools
from typing import NamedTuple

from rlsched.ir.buffer import Packing
from rlsched.ir.workload import Workload
from rlsched.schedule import Schedule, cache_read, compute_at, reorder, split, transform_layout, unroll, vectorize
from rlsched.schedule.access import Access, pattern
from rlsched.schedule.stages import copy_name
from rlsched.schedule.state import Dataflow, Nest, Step
from rlsched.space.decisions import Chooser, Topic
from rlsched.targets import CpuTarget


class Places(NamedTuple):
    """A tiled stage's loops over cache tiles and over register tiles, and its register tile, vector axis last."""

    outer: list[str]
    middle: list[str]
    registers: dict[str, int]


def pack_inputs(schedule: Schedule, stage: str, work: str, places: Places, choose: Chooser) -> Schedule:
    """For each input of `work`, decide between no copy, one of the whole, one for each block and one for each panel."""
    nest, target = schedule.nests[work], choose.target
    assert isinstance(target, CpuTarget)
    uses, workload = pattern(nest.stage), schedule.workload
    vector = next(reversed(places.registers))
    loops = {loop.name: loop for loop in nest.loops}
    for read in uses.reads:
        name = read.buffer.name
        if read.is_masked or sum(other.buffer is read.buffer for other in uses.reads) > 1:
            continue
        fixed = name in schedule.constant_stages() or any(workload.inputs[n] is read.buffer for n in workload.constants)
        in_lanes = any(read.plain_axis(dim) == vector for dim in range(len(read.dims)))
        repeated = any(axis not in read.strides for axis in uses.reused)
        if not (fixed or repeated) or (vector in read.strides and not in_lanes) or read.buffer.size < 64:
            continue
        sites: dict[str, str | None] = {"none": None, "whole": None} if fixed or in_lanes else {"none": None}
        if not fixed:
            moving = [loops[loop].axis in read.strides for loop in places.middle if loops[loop].extent > 1]
            if not all(moving) and places.outer:
                sites["block"] = places.outer[-1]
                if moving[0]:
                    sites["panel"] = next(loop for loop in places.middle if loops[loop].extent > 1)
        default = "whole" if in_lanes and (fixed or read.strides[vector] != 1) else "none"
        choice = choose(Topic.CACHE_READ, stage, f"pack.{name}", list(sites), default)
        if choice == "none":
            continue
        copy = copy_name(schedule, name)
        schedule = cache_read(schedule, work, name)
        if site := sites[choice]:
            schedule = compute_at(schedule, copy, work, site)
        if in_lanes or fixed:
            tiled, steps = _tiled_copy(schedule.workload, schedule.nests[copy], _packing(read, nest, places), target)
            nests = {**schedule.nests, copy: tiled}
            schedule = Schedule(schedule.workload, schedule.flow, nests, schedule.notes, schedule.trace + steps)
        else:
            # The copy's values are broadcast one by one, so only its row stride matters: pad it off a power of two.
            schedule = transform_layout(schedule, copy, [(dim, 1) for dim in range(len(read.dims))], target.lanes)
            schedule = vectorize_rows(schedule, copy, target)
    return schedule


def _packing(read: Access, nest: Nest, places: Places) -> Packing:
    """Whole register tiles in the order of the loops that visit them, then the elements of one tile."""
    axes = [loop.axis for loop in nest.loops]
    tiled = {read.plain_axis(dim): dim for dim in range(len(read.dims)) if read.plain_axis(dim) in places.registers}

    def place(dim: int) -> tuple[bool, int]:
        first = min((axes.index(axis) for axis, _ in read.dims[dim]), default=0)
        return nest.loops[first].reduces, first

    blocks = {dim: places.registers[axis] for axis, dim in tiled.items() if axis}
    outer = [(dim, blocks.get(dim, 1)) for dim in sorted(range(len(read.dims)), key=place)]
    return (*outer, *((tiled[axis], 1) for axis in places.registers if axis in tiled))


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
