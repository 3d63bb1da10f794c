"""The counts of a nest on a CPU."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from rlsched.cost.memory import Digit, Stream, digits, footprint, is_scratch, storages, streams
from rlsched.ir.buffer import Buffer
from rlsched.schedule import Schedule
from rlsched.schedule.access import Pattern, pattern
from rlsched.schedule.intrinsics import covered
from rlsched.schedule.state import PARALLEL, VECTOR, Nest, note
from rlsched.schedule.tile import group_cut, tile_cuts
from rlsched.schedule.triangles import diagonal_of, needed_parts, share_passing
from rlsched.space.facts import LINE_BYTES, WAY_BYTES
from rlsched.targets import CpuTarget


class Machine(NamedTuple):
    lanes: int
    registers: int
    threads: int
    l1: int
    l2: int


class RegisterTile(NamedTuple):
    """The innermost, unrolled loops. Counts are in vector registers or instructions, for one update of the tile."""

    vector: str | None  # the axis that runs in the lanes
    extents: dict[str, int]
    accumulators: int
    operands: float  # kept in registers beside the accumulators
    spilled: float
    copies: int  # of the loop body
    operations: float  # as `copies`, but averaged over full tiles and tails
    lane_fill: float
    loads: float
    broadcasts: float
    strided: float
    expansions: float  # operations that widen the operands
    cycles: float  # of each operation, if it is an intrinsic


class Footprint(NamedTuple):
    """The bytes of each stream that the loops inside some depth touch, and how often the outer loops run them."""

    trips: float
    plain: list[float]
    crowded: list[float]  # counting the L1 sets that a power-of-two stride leaves unused
    adjacent: list[float]  # in one row
    axis: str  # of the outermost of those loops


@dataclass(eq=False, slots=True)
class Counts:
    """One nest in a call of the kernel. A step is one update of its register tile."""

    nest: Nest
    uses: Pattern
    machine: Machine
    streams: list[Stream]  # the reads, and then the write
    sizes: dict[str, int]
    points: float
    runs: float  # of the nest, in one call
    jobs: int
    share: float  # of the work, on the busiest thread
    divided: str  # the axis of which each thread has its own part, if this nest's loops decide that
    crosses_threads: bool  # whether it reads a stage that is parallel where it is not, or the reverse
    data_bytes: int
    tile: RegisterTile
    steps_per_tile: int  # updates between loading a tile and storing it
    innermost: int  # the extent of the innermost loop around the tile
    passes: int  # over each tile, where an outer loop reduces
    unroll: int
    prefetch: int
    steps: float
    footprints: list[Footprint]  # from one point outwards

    @property
    def load(self) -> float:
        """The points on the busiest thread."""
        return self.points * self.share


def count(schedule: Schedule, nest: Nest, target: CpuTarget, data_bytes: int) -> Counts:
    runs, jobs, fill = 1.0, 1, 1.0
    for owner, depth in ((nest, 0), *schedule.hosts(nest)):
        for position, loop in enumerate(owner.loops[:depth] if depth else owner.loops):
            runs *= loop.extent if depth else 1
            if loop.kind is PARALLEL:
                jobs, fill = loop.extent, _fill(owner, position)
    needed = needed_parts(schedule.flow, schedule.workload.stored).get(nest.stage.name, diagonal_of(nest.stage)[0])
    runs *= share_passing(needed)
    # The busiest thread's share of the work, where the last tiles are short.
    share = min(1.0, -(-jobs // target.threads) / jobs / fill) if jobs > 1 else 1.0
    machine = Machine(target.lanes, target.registers, target.threads, target.caches[0], target.caches[1])
    names = [buffer.name for buffer in nest.stage.inputs if buffer.name not in schedule.constant_stages()]
    sources = [source for name in names if (source := schedule.nests.get(name)) and source.host is None]
    crosses = any(any(loop.kind is PARALLEL for loop in source.loops) != (jobs > 1) for source in sources)
    return _count(nest, storages(schedule, nest), runs * fill, jobs, share, crosses, data_bytes, machine)


def _fill(nest: Nest, position: int) -> float:
    fill = 1.0
    for axis, extent, stride, _ in digits(nest.loops[position : position + 1], nest.derived):
        if extent * stride > (size := nest.extent_of(axis)):
            fill *= size / (extent * stride)
    return fill


@functools.lru_cache(maxsize=512)
def _count(
    nest: Nest,
    buffers: tuple[Buffer, ...],
    runs: float,
    jobs: int,
    share: float,
    crosses_threads: bool,
    data_bytes: int,
    machine: Machine,
) -> Counts:
    lanes, registers = machine[:2]
    stage, loops, uses = nest.stage, nest.loops, pattern(nest.stage)
    *reads, _ = touched = streams(stage, buffers)
    sizes = {axis.name: size for axis, size in zip(stage.axes, nest.sizes, strict=True)}
    sizes.update({axis.name: axis.extent for axis in stage.all_axes[len(stage.axes) :]})
    points = max(1.0, math.prod(sizes.values()) * runs)
    run, tile = tile_cuts(nest)
    vector = loops[-1].axis if loops[-1].kind is VECTOR else None

    # One step updates one register tile. `mean` is the tile's size along each axis, tails counted, in registers.
    mean: dict[str, float] = {}
    nominal: dict[str, int] = {}
    steps, held, copies, lane_fill = points, 1, 1, 1.0
    units, dot = covered(nest), nest.intrinsic.stage.reduce_axes[0].extent if nest.intrinsic else 1
    for loop in loops[tile:]:
        size = sizes.get(loop.axis, loop.extent)
        tiles, count, amount = -(-size // loop.extent), loop.extent, size
        if loop.kind is VECTOR:
            count = -(-loop.extent // lanes)
            amount = size // loop.extent * count + -(-(size % loop.extent) // lanes)
            lane_fill = size / (amount * lanes)
        elif unit := units.get(loop.name):
            count, amount = loop.extent // unit, -(-size // unit)
        steps /= size / tiles
        mean[loop.axis] = mean.get(loop.axis, 1) * amount / tiles
        nominal[loop.axis] = nominal.get(loop.axis, 1) * count
        held *= count if not loop.reduces or loop.kind is VECTOR else 1
        copies *= count
    operations = math.prod(mean.values())
    unroll = max(1, note(loops[tile - 1].notes, "unroll", 1)) if tile else 1

    loads = broadcasts = strided = kept = expansions = 0.0
    for read, access in zip(reads, uses.reads, strict=True):
        count_read = math.prod([amount for axis, amount in mean.items() if axis in read.strides])
        count_read *= min(1, access.rate * dot) if access.rate < 1 and group_cut(nest) is not None else 1
        expansions += count_read * access.expansion / (1 if dot == 1 else 4)
        if vector not in read.strides:
            broadcasts += count_read
        elif read.strides[vector] == 1 or (dot > 1 and not read.row_bytes and read.strides[vector] <= 4):
            # A vector that straddles two cache lines is two loads.
            loads += count_read * (1.6 if read.row_bytes % (access.itemsize * lanes) else 1)
            kept += nominal[vector] if count_read < operations and access.rate == 1 else 0
        else:
            strided += count_read * (dot if access.rate == 1 else 1)
    cycles = nest.intrinsic.cycles if nest.intrinsic else 0
    spilled = max(0.0, held + kept + 1 + 2 * (dot > 1 or bool(stage.group)) - registers) if stage.reducer else 0.0

    flat, rolled = digits(loops, nest.derived), [loop for loop in loops[run:tile] if loop.extent > 1]
    return Counts(
        nest=nest,
        uses=uses,
        machine=machine,
        streams=touched,
        sizes=sizes,
        points=points,
        runs=runs,
        jobs=jobs,
        share=share,
        divided=next((digit.axis for digit in flat if digit.loop.kind is PARALLEL), ""),
        crosses_threads=crosses_threads,
        data_bytes=data_bytes,
        tile=RegisterTile(
            vector,
            nominal,
            held,
            kept,
            spilled,
            copies,
            operations,
            lane_fill,
            loads,
            broadcasts,
            strided,
            expansions,
            cycles,
        ),
        steps_per_tile=math.prod([loop.extent for loop in rolled]),
        innermost=rolled[-1].extent if rolled else 1,
        passes=math.prod([loop.extent for loop in loops[:run] if loop.reduces]),
        unroll=unroll,
        prefetch=max([0, *[note(loop.notes, "prefetch") for loop in loops if loop.notes]]),
        steps=steps,
        footprints=_footprints(flat, touched, sizes),
    )


def _footprints(loops: tuple[Digit, ...], touched: list[Stream], sizes: dict[str, int]) -> list[Footprint]:
    trips = math.prod([digit.extent for digit in loops])
    counts: dict[str, float] = {}
    plain = crowded = adjacent = [4.0] * len(touched)
    trace = [Footprint(trips, plain, crowded, adjacent, "")]
    for axis, extent, _, _ in reversed(loops):
        counts[axis] = min(counts.get(axis, 1) * extent, sizes.get(axis, 1))
        trips /= extent
        plain, crowded, adjacent = plain[:], crowded[:], adjacent[:]
        for n, stream in enumerate(touched):
            if axis in stream.strides:
                rows, length = footprint(stream, counts)
                plain[n] = crowded[n] = rows * (LINE_BYTES if stream.row_bytes and length < LINE_BYTES else length)
                adjacent[n] = length if length < stream.row_bytes else plain[n]
                if stream.row_bytes and rows > 8:
                    crowded[n] = max(plain[n], rows * math.gcd(stream.row_bytes, WAY_BYTES))
        trace.append(Footprint(trips, plain, crowded, adjacent, axis))
    return trace


def missed_bytes(c: Counts, level: int, share: float) -> float:
    """The bytes that miss a share of L1 or L2: the footprint of the innermost loop that overflows, times its runs."""
    capacity = share * (c.machine.l2 if level else c.machine.l1)
    if c.data_bytes * c.share <= capacity:
        return 0.0
    for own in c.footprints:
        if sum(own.plain if level else own.crowded) > capacity:
            break
    small = capacity * (0.5 if level else 0.25)
    missed = [
        size
        for size, s in zip(own.plain, c.streams, strict=True)
        if not (is_scratch(s) and s.buffer.size * s.buffer.itemsize < small)
    ]
    return own.trips * sum(missed) * c.runs
