"""The layout of a packed copy on a CPU, and the loops that write it."""

import functools
import itertools
from collections.abc import Mapping, Sequence

from rlsched.ir.buffer import Packing
from rlsched.ir.workload import Workload
from rlsched.schedule import (
    Schedule,
    fuse,
    reorder,
    split,
    transform_layout,
    unroll,
    vectorize,
)
from rlsched.schedule.access import Access, pattern
from rlsched.schedule.state import Dataflow, Nest, Step
from rlsched.targets import CpuTarget


def tile_packing(read: Access, nest: Nest, registers: Mapping[str, int], inner: Sequence[tuple[str, int]]) -> Packing:
    """Whole register tiles in the order of the loops that visit them, then the `inner` digits of one tile."""
    axes = [loop.axis for loop in nest.loops]
    tiled = {read.plain_axis(dim): dim for dim in range(len(read.dims)) if read.plain_axis(dim) in registers}

    def place(dim: int) -> tuple[bool, int]:
        first = min((axes.index(axis) for axis, _ in read.dims[dim]), default=0)
        return nest.loops[first].reduces, first

    blocks = {dim: registers[axis] for axis, dim in tiled.items() if axis}
    outer = [(dim, blocks.get(dim, 1)) for dim in sorted(range(len(read.dims)), key=place)]
    return (*outer, *((tiled[axis], block) for axis, block in inner if axis in tiled))


@functools.lru_cache(maxsize=512)
def tiled_copy(
    workload: Workload, nest: Nest, packing: Packing, target: CpuTarget, transposes: bool
) -> tuple[Nest, tuple[Step, ...]]:
    """The copy's tiled nest and trace steps.

    They are cached: most of a workload's schedules tile a copy in one of a few ways, and that touches no other nest.
    """
    name = nest.stage.name
    alone, loops = _in_digits(Schedule(workload, Dataflow((nest.stage,)), {name: nest}, (), ()), name, packing)
    alone = _ordered_copy(alone, name, loops, target, transposes)
    return alone.nests[name], alone.trace


def _in_digits(schedule: Schedule, copy: str, packing: Packing) -> tuple[Schedule, list[str]]:
    """With the layout, and a loop for each of its digits. Also returns those loops."""
    schedule = transform_layout(schedule, copy, packing)
    stage = schedule.nests[copy].stage
    names: dict[tuple[int, int], str] = {}
    for dim, axis in enumerate(stage.axes):
        blocks = sorted([block for own, block in packing if own == dim], reverse=True)
        if len(blocks) > 1:
            schedule = split(schedule, copy, axis.name, (None, *(a // b for a, b in itertools.pairwise(blocks))))
        names |= {(dim, block): f"{axis.name}.{n}" if len(blocks) > 1 else axis.name for n, block in enumerate(blocks)}
    return schedule, [names[digit] for digit in packing]


def _ordered_copy(schedule: Schedule, copy: str, names: list[str], target: CpuTarget, transposes: bool) -> Schedule:
    """Write the copy in the order of its layout. Unless it `transposes`, its source has that order too."""
    nest = schedule.nests[copy]
    strides, last = pattern(nest.stage).reads[0].strides, nest.loops[nest.position(names[-1])]
    before = nest.loops[nest.position(names[-2])].extent if len(names) > 1 else 1
    if 1 < before <= target.lanes and 1 < last.extent == 4 // nest.stage.outputs[0].itemsize:
        # A few narrow elements share each lane of an intrinsic.
        schedule = fuse(reorder(schedule, copy, names), copy, names[-2:])
        return vectorize(schedule, copy, "_".join(names[-2:]))
    if not transposes:
        schedule = vectorize_rows(reorder(schedule, copy, names), copy, target)
        # The two halves of a byte are told apart by this loop.
        return unroll(schedule, copy, names[-2]) if before == 2 else schedule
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
