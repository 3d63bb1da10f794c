"""The GPU rule for stages that no other rule has scheduled, and helpers that the GPU rules share."""

import math

from rlsched.ir.stage import Stage
from rlsched.schedule import Schedule, bind, fuse, reorder, split, unroll, vectorize
from rlsched.schedule.access import pattern
from rlsched.schedule.state import Nest, plain_nest
from rlsched.space import facts
from rlsched.space.decisions import Chooser, Topic, nearest
from rlsched.space.postprocs.cuda_usage import vector_widths
from rlsched.targets import CudaTarget


def is_untouched(nest: Nest) -> bool:
    return nest.host is None and nest.loops == plain_nest(nest.stage).loops


def reads_along_rows(work: Stage) -> bool:
    """Whether a reduction steps through neighbouring elements of its largest input."""
    uses = pattern(work)
    largest = max(uses.reads, key=lambda read: read.buffer.size, default=uses.write)
    return largest.strides.get(work.reduce_axes[-1].name) == 1


def fuse_and_bind(schedule: Schedule, stage: str, loops: list[str], axis: str) -> Schedule:
    return bind(fuse(schedule, stage, loops), stage, "_".join(loops), axis) if loops else schedule


def powers_of_two(most: int, size: int, least: int = 1) -> list[int]:
    """From `least` up to `most`, and no further than it takes to cover `size`."""
    return [1 << n for n in range(most.bit_length()) if 1 << n >= least and ((1 << n) < 2 * size or 1 << n == least)]


def bind_points(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    """Each thread computes a few neighbouring outputs."""
    nest, target = schedule.nests[stage], choose.target
    assert isinstance(target, CudaTarget)
    if not is_untouched(nest):
        return schedule
    size, names = math.prod(nest.sizes), [loop.name for loop in nest.loops if not loop.reduces]
    longer = [axis.name for axis in nest.stage.axes if axis.extent > 1]
    if nest.packing and not nest.stage.reducer and longer[-1:] != [along := nest.stage.axes[nest.packing[-1][0]].name]:
        return _bind_repacking(schedule, stage, along, choose, target)
    widths = [n for n in vector_widths(nest.stage, target, longer[-1] if longer else None) if size % n == 0]
    width = choose(Topic.VECTOR_WIDTH, stage, "width", widths, widths[-1] if size >= 1 << 16 else 1, 1)
    options = powers_of_two(1024, size // width, target.warp)
    default, describe = nearest(options, min(256, target.max_threads)), facts.cuts(size // width)
    threads = choose(Topic.THREADS, stage, "threads", options, default, options[0], describe)
    fused = "_".join(names)
    schedule = split(fuse(schedule, stage, names), stage, fused, (None, threads, width))
    run = [loop for loop in nest.loops if loop.reduces]
    schedule = reorder(schedule, stage, [*(loop.name for loop in run), f"{fused}.2"])
    schedule = bind(bind(schedule, stage, f"{fused}.0", "block.x"), stage, f"{fused}.1", "thread.x")
    if run:
        schedule = unroll(schedule, stage, run[-1].name, 8)
    return vectorize(schedule, stage, f"{fused}.2")


def _bind_repacking(schedule: Schedule, stage: str, along: str, choose: Chooser, target: CudaTarget) -> Schedule:
    """A stage that is stored with another axis innermost. A few threads write a run of that, and the next few the next.

    So a warp reads several short runs and writes several, and uses most of each sector that it touches.
    """
    nest = schedule.nests[stage]
    length, others = nest.extent_of(along), [loop.name for loop in nest.loops if loop.name != along]
    width = max(n for n in vector_widths(nest.stage, target, along, 0) if length % n == 0)
    options = powers_of_two(8, length // width)
    run = choose(Topic.CACHE_TILE, stage, "run", options, nearest(options, 2), 1, facts.cuts(length // width))
    schedule = split(schedule, stage, along, (None, run, width))
    order = [f"{along}.0", *others, f"{along}.1"]
    schedule = fuse(reorder(schedule, stage, [*order, f"{along}.2"]), stage, order)
    schedule = split(schedule, stage, fused := "_".join(order), (None, min(256, target.max_threads)))
    schedule = bind(bind(schedule, stage, f"{fused}.0", "block.x"), stage, f"{fused}.1", "thread.x")
    return vectorize(schedule, stage, f"{along}.2")
