"""The GPU rule that shares a reduction among a row of threads, inside its consumer's kernel where it can."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from rlsched.errors import Error
from rlsched.ir.buffer import SHARED
from rlsched.ir.stage import Stage
from rlsched.schedule import Schedule, bind, compute_at, fuse, reorder, split, unroll, vectorize
from rlsched.schedule.access import pattern
from rlsched.schedule.bounds import region_sizes
from rlsched.schedule.placement import why_not_compute_at
from rlsched.schedule.state import THREADS, VECTOR, Kind, Nest
from rlsched.space import facts
from rlsched.space.decisions import Chooser, Topic, nearest
from rlsched.space.postprocs.cuda_usage import vector_widths
from rlsched.space.rules.cuda_binding import fuse_and_bind, is_untouched, powers_of_two, reads_along_rows
from rlsched.targets import CudaTarget

# The loads that a thread issues together. A row that needs no more is fully unrolled, and so stays in registers.
_IN_FLIGHT = 8


@dataclass(frozen=True)
class CrossThreadReduction:
    """Offers each eligible reduction both ways: as it is, or spread over thread.x with more rows on thread.y.

    A reduction without reuse is eligible if it is longer than 1. One with reuse is if its outputs are fewer than its
    length and no more than the thread limit, or, with `narrow_products`, if it uses each element of its largest input
    only a few times, as a matrix-vector product does. `thread_extents` are the lengths on offer for a row of threads.
    """

    thread_extents: Sequence[int] = (4, 8, 16, 32, 64, 128, 256, 512)
    narrow_products: bool = False

    def __post_init__(self) -> None:
        extents = self.thread_extents
        if not (isinstance(extents, Sequence) and extents and all(type(n) is int and n > 0 for n in extents)):
            raise Error(f"thread_extents={extents!r} is not possible; give one or more positive whole numbers")
        object.__setattr__(self, "thread_extents", tuple(sorted(set(extents))))

    def __call__(self, schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
        nest, target = schedule.nests[stage], choose.target
        if not isinstance(target, CudaTarget):
            warnings.warn(f"{target} has no thread limit or warp size, so cross-thread reduction is off", stacklevel=2)
            return schedule
        work = nest.stage
        if not (work.reducer and is_untouched(nest) and self._is_eligible(work, target)):
            return schedule
        host = _host(schedule, nest)
        leading = _leading_loops(schedule, nest, host) if host and is_untouched(host) else None
        can_join = host is not None and (leading is not None or _position(schedule, nest, host) > 0)
        default = (can_join and host is not None and host.stage.points == work.points) or _pays(work, target)
        if not choose(Topic.STRATEGY, stage, "across", (0, 1), int(default), 0):
            return schedule
        if host is None or not can_join:
            schedule, names, extent = _units_first(schedule, stage, 0, max(1, len(work.axes)))
            width, across, rows = self._block(stage, work, extent, choose, target)
            schedule = _bind_rows(schedule, stage, names, rows)
            return _spread(schedule, stage, [axis.name for axis in work.reduce_axes], across, width, target)
        width = host.loops[-1].extent if host.loops[-1].kind is VECTOR else 1
        if leading is not None:
            schedule, width = self._by_rows(schedule, host, leading, work, choose, target)
        return _join(schedule, nest, schedule.nests[host.stage.name], width, target)

    def _is_eligible(self, work: Stage, target: CudaTarget) -> bool:
        outputs, length = _sizes(work)
        if not has_reuse(work) or (self.narrow_products and _is_narrow(work)):
            return length > 1
        return outputs < length and outputs <= target.max_threads

    def _block(self, stage: str, work: Stage, rows: int, choose: Chooser, target: CudaTarget) -> tuple[int, int, int]:
        """The vector width, the threads along a row, and the rows in a block."""
        last = work.reduce_axes[-1]
        widths = [n for n in vector_widths(work, target, last.name) if last.extent % n == 0]
        width = choose(Topic.VECTOR_WIDTH, stage, "width", widths, widths[-1], 1)
        pieces = _sizes(work)[1] // width
        # A row twice as long as its work would leave half of its threads idle.
        options = [n for n in self.thread_extents if n < 2 * pieces] or [self.thread_extents[0]]
        wanted = min(256, target.max_threads, max(target.warp, pieces // 4))
        across = choose(Topic.THREADS, stage, "threads", options, nearest(options, wanted), None, facts.cuts(pieces))
        options = [n for n in powers_of_two(64, rows) if n == 1 or n * across <= 2 * target.max_threads]
        default = nearest(options, max(1, 128 // across))
        return width, across, choose(Topic.THREADS, stage, "rows", options, default, None, facts.cuts(rows))

    def _by_rows(
        self, schedule: Schedule, host: Nest, leading: int, work: Stage, choose: Chooser, target: CudaTarget
    ) -> tuple[Schedule, int]:
        """Give a row of threads to each point of the consumer's leading loops. Also returns the vector width."""
        stage, count = host.stage.name, len(host.loops)
        # Add loops of extent 1 for rows or columns that the consumer lacks. Columns get two, so that fusing them widens
        # no region.
        if leading == 0:
            schedule, leading, count = split(schedule, stage, host.loops[0].name, (1, None)), 1, count + 1
        elif leading == count:
            schedule, count = split(schedule, stage, host.loops[-1].name, (None, 1, 1)), count + 2
        schedule, columns, _ = _units_first(schedule, stage, leading, count)
        schedule, names, extent = _units_first(schedule, stage, 0, leading)
        width, across, rows = self._block(stage, work, extent, choose, target)
        return _spread(_bind_rows(schedule, stage, names, rows), stage, columns, across, width, target), width


def has_reuse(work: Stage) -> bool:
    """Whether it has one output, reads no buffer at two places, and shares some read among several outputs."""
    uses = pattern(work)
    return bool(uses.reused) and len(work.outputs) == 1 and len({read.buffer for read in uses.reads}) == len(uses.reads)


def _sizes(work: Stage) -> tuple[int, int]:
    """The number of outputs, and the length of the reduction."""
    return work.outputs[0].size, work.points // work.outputs[0].size


def _is_narrow(work: Stage) -> bool:
    return work.points <= 4 * max([read.buffer.size for read in pattern(work).reads], default=work.points)


def _pays(work: Stage, target: CudaTarget) -> bool:
    """Cross-thread reduction helps if it coalesces the reads, or if the outputs are too few to fill the device."""
    outputs, length = _sizes(work)
    if length < 8 or outputs < target.max_threads:
        return length >= 8
    return reads_along_rows(work) and (not pattern(work).reused or _is_narrow(work))


def _host(schedule: Schedule, nest: Nest) -> Nest | None:
    """The root stage around the reduction's last consumer, if the reduction could be attached to it."""
    work, consumers = nest.stage, schedule.flow.consumers[nest.stage.name]
    if not consumers or len(work.outputs) > 1:
        return None
    host = schedule.nests[consumers[-1].name]
    while host.host:
        host = schedule.nests[host.host]
    # A consumer with more work than the reduction would be confined to too few threads.
    return None if pattern(host.stage).reused or host.stage.points > work.points else host


def _leading_loops(schedule: Schedule, nest: Nest, host: Nest) -> int | None:
    """How many loops of an elementwise consumer count through the reduction's results, one at a time."""
    if host.stage.reducer or why_not_compute_at(schedule, nest, host, 1, SHARED):
        return None
    for depth in range(len(host.loops) + 1):
        if math.prod([loop.extent for loop in host.loops[:depth]]) == nest.stage.outputs[0].size:
            return depth if math.prod(region_sizes(schedule.flow, nest.stage, host, depth, SHARED)) == 1 else None
    return None


def _position(schedule: Schedule, nest: Nest, host: Nest) -> int:
    """The depth in a thread-bound consumer at which each row of threads needs one result of its own, or 0."""
    threads = {loop.kind: loop.extent for loop in host.loops if loop.kind in THREADS}
    if Kind.THREAD_X not in threads or Kind.THREAD_Z in threads:
        return 0
    depth = next(n for n, loop in enumerate(host.loops) if loop.reduces or loop.kind is Kind.THREAD_X)
    if not depth or why_not_compute_at(schedule, nest, host, depth, SHARED):
        return 0
    sizes, rows = region_sizes(schedule.flow, nest.stage, host, depth, SHARED), threads.get(Kind.THREAD_Y, 1)
    runs = math.prod([loop.extent for loop in host.loops[:depth] if loop.kind not in THREADS])
    is_computed_once = runs * rows < 2 * nest.stage.outputs[0].size  # A tail may add work, but less than doubles it.
    return depth if is_computed_once and math.prod(sizes) == max(sizes, default=1) == rows else 0


def _join(schedule: Schedule, nest: Nest, host: Nest, width: int, target: CudaTarget) -> Schedule:
    """Compute the reduction inside its consumer, into shared memory, with the consumer's threads."""
    stage, threads = nest.stage.name, {loop.kind: loop.extent for loop in host.loops}
    depth = next(n for n, loop in enumerate(host.loops) if loop.reduces or loop.kind is Kind.THREAD_X)
    schedule = compute_at(schedule, stage, host.stage.name, host.loops[depth - 1].name, SHARED)
    schedule, names, _ = _units_first(schedule, stage, 0, max(1, len(nest.sizes)))
    if Kind.THREAD_Y in threads:
        schedule = bind(schedule, stage, names[-1], "thread.y")
    columns = [axis.name for axis in nest.stage.reduce_axes]
    return _spread(schedule, stage, columns, threads[Kind.THREAD_X], width, target)


def _units_first(schedule: Schedule, stage: str, start: int, end: int) -> tuple[Schedule, list[str], int]:
    """Among `loops[start:end]`, move those of extent 1 outermost. Also returns the names, and the last one's extent."""
    loops = sorted(schedule.nests[stage].loops[start:end], key=lambda loop: loop.extent > 1)
    names = [loop.name for loop in loops]
    return reorder(schedule, stage, names) if len(names) > 1 else schedule, names, loops[-1].extent


def _bind_rows(schedule: Schedule, stage: str, names: list[str], rows: int) -> Schedule:
    schedule = bind(split(schedule, stage, names[-1], (None, rows)), stage, f"{names[-1]}.1", "thread.y")
    return fuse_and_bind(schedule, stage, [*names[:-1], f"{names[-1]}.0"], "block.x")


def _spread(schedule: Schedule, stage: str, names: list[str], threads: int, width: int, target: CudaTarget) -> Schedule:
    """Distribute the innermost loops over thread.x, up to `width` adjacent elements at a time."""
    nest, (*rest, last) = schedule.nests[stage], names
    width = math.gcd(width, nest.loops[-1].extent, vector_widths(nest.stage, target, nest.loops[-1].axis)[-1])
    fused = "_".join([*rest, f"{last}.0"])
    schedule = fuse(split(schedule, stage, last, (None, width)), stage, [*rest, f"{last}.0"])
    schedule = reorder(split(schedule, stage, fused, (None, threads)), stage, [f"{fused}.1", f"{fused}.0"])
    schedule = unroll(bind(schedule, stage, f"{fused}.1", "thread.x"), stage, f"{fused}.0", _IN_FLIGHT)
    return vectorize(schedule, stage, f"{last}.1")
