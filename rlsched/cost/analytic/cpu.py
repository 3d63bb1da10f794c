"""A nest on a CPU: an estimate of its time, with the terms that make it up."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from rlsched.cost.memory import Digit, Stream, digits, footprint, is_scratch, storages, streams
from rlsched.ir.buffer import Buffer
from rlsched.schedule import Schedule
from rlsched.schedule.access import pattern
from rlsched.schedule.state import PARALLEL, VECTOR, Nest, note
from rlsched.schedule.tile import tile_cuts
from rlsched.targets import CpuTarget

# Round figures for a recent core. Those below and in `_estimate` were fitted to timings of the training suite `all` on
# one with AVX2. The cost model learns what they get wrong.
_HERTZ = 3e9
_FMA_LATENCY, _ISSUE_WIDTH = 4, 5
# From L2, and from beyond it. Both exceed the real bandwidth, because prefetching hides much of the traffic.
_BYTES_PER_CYCLE = (100, 40)
FORK_CYCLES, _CALL_CYCLES = 5000, 3000
LINE_BYTES, WAY_BYTES = 64, 4096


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


class Footprint(NamedTuple):
    """The bytes of each stream that the loops inside some depth touch, and how often the outer loops run them."""

    trips: float
    plain: list[float]
    crowded: list[float]  # counting the L1 sets that a power-of-two stride leaves unused


@dataclass(eq=False, slots=True)
class Estimate:
    """One nest's `seconds` in a call of the kernel. The terms from `step` to `cycles` are in cycles."""

    seconds: float
    nest: Nest
    machine: Machine
    streams: list[Stream]  # the reads, and then the write
    sizes: dict[str, int]
    points: float
    runs: float  # of the nest, in one call
    jobs: int
    share: float  # of the work, on the busiest thread
    data_bytes: int
    tile: RegisterTile
    steps_per_tile: int  # updates between loading a tile and storing it
    innermost: int  # the extent of the innermost loop around the tile
    passes: int  # over each tile, where an outer loop reduces
    unroll: int
    step: float
    compute: float
    finishing: float
    misses: list[float]  # of L1, and of L2
    cycles: float
    footprints: list[Footprint]  # from one point outwards


def estimate(schedule: Schedule, nest: Nest, target: CpuTarget, data_bytes: int) -> Estimate:
    runs, jobs, fill = 1.0, 1, 1.0
    for owner, depth in ((nest, 0), *schedule.hosts(nest)):
        for position, loop in enumerate(owner.loops[:depth] if depth else owner.loops):
            runs *= loop.extent if depth else 1
            if loop.kind is PARALLEL:
                jobs, fill = loop.extent, _fill(owner, position)
    # The busiest thread's share of the work, where the last tiles are short.
    share = min(1.0, -(-jobs // target.threads) / jobs / fill) if jobs > 1 else 1.0
    machine = Machine(target.lanes, target.registers, target.threads, target.caches[0], target.caches[1])
    return _estimate(nest, storages(schedule, nest), runs * fill, jobs, share, data_bytes, machine)


def _fill(nest: Nest, position: int) -> float:
    fill = 1.0
    for axis, extent, stride, _ in digits(nest.loops[position : position + 1], nest.derived):
        if extent * stride > (size := nest.extent_of(axis)):
            fill *= size / (extent * stride)
    return fill


@functools.lru_cache(maxsize=512)
def _estimate(
    nest: Nest,
    buffers: tuple[Buffer, ...],
    runs: float,
    jobs: int,
    share: float,
    data_bytes: int,
    machine: Machine,
) -> Estimate:
    lanes, registers, _, l1, l2 = machine
    stage, loops, uses = nest.stage, nest.loops, pattern(nest.stage)
    *reads, write = touched = streams(stage, buffers)
    sizes = {axis.name: size for axis, size in zip(stage.axes, nest.sizes, strict=True)}
    sizes.update({axis.name: axis.extent for axis in stage.reduce_axes})
    points = max(1.0, math.prod(sizes.values()) * runs)
    run, tile = tile_cuts(nest)
    vector = loops[-1].axis if loops[-1].kind is VECTOR else None

    # One step updates one register tile. `mean` is the tile's size along each axis, tails counted, in registers.
    mean: dict[str, float] = {}
    nominal: dict[str, int] = {}
    steps, held, copies, lane_fill = points, 1, 1, 1.0
    for loop in loops[tile:]:
        size = sizes.get(loop.axis, loop.extent)
        tiles, count, amount = -(-size // loop.extent), loop.extent, size
        if loop.kind is VECTOR:
            count = -(-loop.extent // lanes)
            amount = size // loop.extent * count + -(-(size % loop.extent) // lanes)
            lane_fill = size / (amount * lanes)
        steps /= size / tiles
        mean[loop.axis] = mean.get(loop.axis, 1) * amount / tiles
        nominal[loop.axis] = nominal.get(loop.axis, 1) * count
        held *= count if not loop.reduces or loop.kind is VECTOR else 1
        copies *= count
    operations = math.prod(mean.values())
    unroll = max(1, note(loops[tile - 1].notes, "unroll", 1)) if tile else 1

    loads = broadcasts = strided = kept = 0.0
    for read in reads:
        count_read = math.prod([amount for axis, amount in mean.items() if axis in read.strides])
        if vector not in read.strides:
            broadcasts += count_read
        elif read.strides[vector] == 1:
            # A vector that straddles two cache lines is two loads.
            loads += count_read * (1.6 if read.row_bytes % (4 * lanes) else 1)
            kept += nominal[vector] if count_read < operations else 0
        else:
            strided += count_read
    spilled = max(0.0, held + kept + 1 - registers) if stage.reducer else 0.0
    traffic = loads + broadcasts + strided * lanes + 2 * spilled
    arithmetic = operations * max(1, uses.cost) / 2 if stage.reducer else 0.9 * operations * uses.cost
    chain = _FMA_LATENCY * copies / held if stage.reducer else 0
    step = max(arithmetic, traffic / 2, chain, (2 * arithmetic + traffic + 2 / unroll) / _ISSUE_WIDTH)
    step += 0.3 * loads + 0.2 * broadcasts + 0.03 * strided * lanes + 0.7 / unroll + 0.5 * arithmetic * min(spilled, 1)

    length = math.prod([loop.extent for loop in loops[run:tile]])
    innermost = next((loop.extent for loop in reversed(loops[run:tile]) if loop.extent > 1), 1)
    step += (length > innermost) / innermost  # for entering that loop
    passes = math.prod([loop.extent for loop in loops[:run] if loop.reduces])
    scatters = vector in write.strides and write.strides[vector] != 1
    results = held * operations / copies
    finish = 0.5 * results * (lanes if scatters else 1) * (2 - 1 / passes) + results * uses.late_cost / 2 / passes
    if stage.reducer:
        finish += 5 + (3 * results / nominal[vector] if vector and vector not in write.strides else 0)
    compute, finishing = steps * step, steps / length * finish

    trace = _footprints(digits(loops, nest.derived), touched, sizes)
    misses = [
        _traffic(trace, touched, level, capacity, data_bytes * share) * runs / rate
        for level, capacity, rate in zip((0, 1), (0.8 * l1, 0.7 * l2), _BYTES_PER_CYCLE, strict=True)
    ]
    parts = (compute + finishing, *misses)
    cycles = (max(parts) + 0.4 * (sum(parts) - max(parts))) * share
    if nest.host is None:
        cycles += _CALL_CYCLES + FORK_CYCLES * (jobs > 1)

    tiling = RegisterTile(
        vector, nominal, held, kept, spilled, copies, operations, lane_fill, loads, broadcasts, strided
    )
    return Estimate(
        cycles / _HERTZ,
        nest,
        machine,
        touched,
        sizes,
        points,
        runs,
        jobs,
        share,
        data_bytes,
        tiling,
        length,
        innermost,
        passes,
        unroll,
        step,
        compute,
        finishing,
        misses,
        cycles,
        trace,
    )


def _footprints(loops: tuple[Digit, ...], touched: list[Stream], sizes: dict[str, int]) -> list[Footprint]:
    trips = math.prod([digit.extent for digit in loops])
    counts: dict[str, float] = {}
    plain, crowded = [4.0] * len(touched), [4.0] * len(touched)
    trace = [Footprint(trips, plain, crowded)]
    for axis, extent, _, _ in reversed(loops):
        counts[axis] = min(counts.get(axis, 1) * extent, sizes.get(axis, 1))
        trips /= extent
        plain, crowded = plain[:], crowded[:]
        for n, stream in enumerate(touched):
            if axis in stream.strides:
                rows, length = footprint(stream, counts)
                plain[n] = crowded[n] = rows * (LINE_BYTES if stream.row_bytes and length < LINE_BYTES else length)
                if stream.row_bytes and rows > 8:
                    crowded[n] = max(plain[n], rows * math.gcd(stream.row_bytes, WAY_BYTES))
        trace.append(Footprint(trips, plain, crowded))
    return trace


def _traffic(trace: list[Footprint], touched: list[Stream], level: int, capacity: float, data_bytes: float) -> float:
    """The bytes that miss a cache: the footprint of the innermost loop that overflows it, times that loop's runs."""
    trips, plain, _ = next((own for own in trace if sum(own.plain if level else own.crowded) > capacity), trace[-1])
    if data_bytes <= capacity:
        return 0.0
    resident = [
        is_scratch(stream) and stream.buffer.size * 4 < capacity * (0.5 if level else 0.25) for stream in touched
    ]
    return trips * sum([amount for amount, stays in zip(plain, resident, strict=True) if not stays])
