"""A nest on a CPU: an analytic estimate of its time, and the terms behind it in units of the hardware."""

import functools
import math
from collections.abc import Sequence
from math import log2

from rlsched.envs.memory import Digit, Stream, digits, footprint, is_scratch, storages, streams
from rlsched.ir.buffer import Buffer
from rlsched.schedule import Schedule
from rlsched.schedule.access import Access, Pattern, pattern
from rlsched.schedule.state import PARALLEL, VECTOR, Nest, note
from rlsched.schedule.tile import tile_cuts
from rlsched.targets import CpuTarget

# Round figures for a recent core. Those below and in `_describe` were fitted to timings of the training suite `all` on
# one with AVX2. The cost model learns what they get wrong.
_HERTZ = 3e9
_FMA_LATENCY, _ISSUE_WIDTH = 4, 5
_BYTES_PER_CYCLE = (100, 40)  # from L2, and from beyond it; more than the wires carry, as prefetching hides much
_FORK_CYCLES, _CALL_CYCLES = 5000, 3000
_LINE, _WAY_BYTES = 64, 4096


def describe(schedule: Schedule, nest: Nest, target: CpuTarget, data_bytes: int) -> tuple[float, tuple[float, ...]]:
    """The nest's estimated seconds in one call of the kernel, and its features."""
    runs, jobs, fill = 1.0, 1, 1.0
    for owner, depth in ((nest, 0), *schedule.hosts(nest)):
        for position, loop in enumerate(owner.loops[:depth] if depth else owner.loops):
            runs *= loop.extent if depth else 1
            if loop.kind is PARALLEL:
                jobs, fill = loop.extent, _fill(owner, position)
    # The busiest thread's share of the work, where the last tiles are short.
    share = min(1.0, -(-jobs // target.threads) / jobs / fill) if jobs > 1 else 1.0
    machine = (target.lanes, target.registers, target.threads, *target.caches[:2])
    return _describe(nest, storages(schedule, nest), runs * fill, jobs, share, data_bytes, machine)


def _fill(nest: Nest, position: int) -> float:
    fill = 1.0
    for axis, extent, stride, _ in digits(nest.loops[position : position + 1], nest.derived):
        if extent * stride > (size := nest.extent_of(axis)):
            fill *= size / (extent * stride)
    return fill


@functools.lru_cache(maxsize=512)
def _describe(
    nest: Nest,
    buffers: tuple[Buffer, ...],
    runs: float,
    jobs: int,
    share: float,
    data_bytes: int,
    machine: tuple[int, ...],
) -> tuple[float, tuple[float, ...]]:
    lanes, registers, threads, l1, l2 = machine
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
        cycles += _CALL_CYCLES + _FORK_CYCLES * (jobs > 1)

    ideal = points * max(1, uses.cost) / lanes / 2
    inner = sum([loop.extent > 1 for loop in loops[run:]])
    in_run, in_middle = (trace[min(depth, len(trace) - 1)][1] for depth in (inner, inner + 1))
    main = next((n for n, read in enumerate(reads) if vector in read.strides), len(reads))
    other = next((n for n, read in enumerate(reads) if vector not in read.strides), len(reads))
    return cycles / _HERTZ, (
        log2(points) / 10 - 2,
        float(stage.reducer is not None),
        log2(1 + uses.cost + uses.late_cost) / 4,
        log2(max(compute, 1) / ideal),
        log2(1 + finishing / ideal),
        log2(1 + misses[0] / ideal),
        log2(1 + misses[1] / ideal),
        held / registers,
        (held + kept + 1) / registers,
        log2(1 + spilled) / 2,
        log2(nominal[vector]) / 2 if vector else -1.0,
        lane_fill,
        operations / copies,
        log2(1 + loads / operations),
        log2(1 + broadcasts / operations),
        strided / operations,
        float(vector is not None and vector not in write.strides),
        float(scatters),
        log2(length) / 5,
        log2(passes) / 2,
        log2(copies * unroll) / 4,
        log2(unroll) / 2,
        log2(jobs) / 4,
        log2(share * threads),
        log2(threads * lanes) / 4,
        log2(in_run[main] / l1) / 4,
        log2(in_run[other] / l1) / 4,
        log2(sum(in_middle) / l2) / 4,
        _aliasing(touched[main]),
        _aliasing(touched[other]),
        _aliasing(write),
        float(touched[main].row_bytes % (4 * lanes) != 0),
        float(is_scratch(touched[main])) - 0.5 * (touched[main].row_bytes == 0),
        float(is_scratch(touched[other])) + 0.5 * is_scratch(write),
        log2(max(1, runs)) / 5 + (nest.host is not None),
        log2(touched[main].buffer.size * 4 / l2) / 4,
        # Only the cost model reads the rest.
        log2(cycles / _FORK_CYCLES) / 5,
        log2(data_bytes * share / l2) / 4,
        log2(step) / 4,
        log2(innermost) / 4,
        log2(max(1, trace[min(inner, len(trace) - 1)][0] / trace[min(inner + 1, len(trace) - 1)][0])) / 4,
        log2(in_middle[main] / l1) / 4,
        log2(in_middle[other] / l1) / 4,
        log2(in_middle[-1] / l1) / 4,
        log2(sum(trace[-1][1]) / l2) / 4,
        *_irregularity(uses, vector, nominal, sizes, lanes),
    )


def _irregularity(
    uses: Pattern, vector: str | None, tile: dict[str, int], sizes: dict[str, int], lanes: int
) -> tuple[float, ...]:
    """Masks, tails, strides and windows, whose cost depends on the code that is made for them."""
    along = vector or ""

    def apart(accesses: Sequence[Access]) -> tuple[float, float]:
        """How far apart the lanes are, and how many neighbours the tile has that a shuffle could move together."""
        steps = [(abs(a.strides[along]), a) for a in accesses if a.strides.get(along, 1) != 1]
        step, access = max(steps, key=lambda pair: pair[0], default=(1, None))
        near = [count for axis, count in tile.items() if access and access.strides.get(axis) == 1]
        return min(2.0, log2(max(1, step)) / 2), log2(max(near, default=1)) / 2

    windows = [dict(dim) for read in uses.reads for dim in read.dims if len(dim) > 1]
    rows = [count for axis, count in tile.items() if axis != vector and count > 1]
    size = sizes.get(along, 1)
    return (
        float(any(read.is_masked for read in uses.reads)),
        log2(1 + len(uses.reads)) / 2,
        log2(1 + len(uses.late_reads)) / 2,
        log2(1 + uses.late_cost) / 4,
        *apart(uses.reads),
        *apart([uses.write]),
        apart(uses.late_reads)[0],
        float(size % lanes != 0),
        log2(size / lanes) / 4,
        float(size % (tile.get(along, 1) * lanes) != 0),
        float(any(sizes.get(axis, count) % count for axis, count in tile.items() if axis != vector)),
        len(rows) / 2,
        log2(math.prod(rows)) / 3,
        float(any(along in window for window in windows)),
        log2(math.prod([count for axis, count in tile.items() if any(axis in window for window in windows)])) / 3,
    )


def _aliasing(stream: Stream) -> float:
    """Rows a large power of two apart fall in few cache sets."""
    return max(0.0, log2(math.gcd(stream.row_bytes, _WAY_BYTES) / _LINE)) / 6 if stream.row_bytes else 0.0


# From one point outwards: the trips of the loops further out, and each stream's bytes in L2 and in L1's sets.
_Trace = list[tuple[float, list[float], list[float]]]


def _footprints(loops: tuple[Digit, ...], touched: list[Stream], sizes: dict[str, int]) -> _Trace:
    trips = math.prod([digit.extent for digit in loops])
    counts: dict[str, float] = {}
    plain, crowded = [4.0] * len(touched), [4.0] * len(touched)
    trace = [(trips, plain, crowded)]
    for axis, extent, _, _ in reversed(loops):
        counts[axis] = min(counts.get(axis, 1) * extent, sizes.get(axis, 1))
        trips /= extent
        plain, crowded = plain[:], crowded[:]
        for n, stream in enumerate(touched):
            if axis in stream.strides:
                rows, length = footprint(stream, counts)
                plain[n] = crowded[n] = rows * (_LINE if stream.row_bytes and length < _LINE else length)
                if stream.row_bytes and rows > 8:
                    crowded[n] = max(plain[n], rows * math.gcd(stream.row_bytes, _WAY_BYTES))
        trace.append((trips, plain, crowded))
    return trace


def _traffic(trace: _Trace, touched: list[Stream], level: int, capacity: float, data_bytes: float) -> float:
    """Bytes that miss a cache: all that the innermost loop that overflows it touches, once for each of its runs."""
    trips, plain, _ = next((entry for entry in trace if sum(entry[1] if level else entry[2]) > capacity), trace[-1])
    if data_bytes <= capacity:
        return 0.0
    resident = [
        is_scratch(stream) and stream.buffer.size * 4 < capacity * (0.5 if level else 0.25) for stream in touched
    ]
    return trips * sum([amount for amount, stays in zip(plain, resident, strict=True) if not stays])
