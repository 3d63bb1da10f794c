"""The estimated time of a nest on a GPU."""

from math import log2, prod

from rlsched.cost.counts.cuda import L2_BYTES, Counts
from rlsched.schedule.tile import tile_cuts

# Round figures for a recent card, in cycles of one multiprocessor.
_HERTZ = 1.7e9
_SCHEDULERS = 4
_L2_BYTES_PER_CYCLE, _DRAM_BYTES_PER_CYCLE = 24, 12
_LOAD_LATENCY, _L1_LATENCY, _BARRIER_CYCLES, _BLOCK_CYCLES, _LAUNCH_CYCLES = 500, 40, 40, 60, 2500
_EXPOSED_FETCH = 0.2  # the share of a pipelined fetch's traffic that no computing hides
# Nominal rates, by capability: the cycles of a scheduler for a warp's float32 instruction and for 512 of mma's
# multiply-adds, and those of a pass through the load unit.
_RATES = {75: (2, 4, 2), 80: (2, 2, 1), 86: (1, 4, 1), 89: (1, 4, 1), 120: (1, 4, 1)}
_USUAL_RATES = 1, 1.5, 1


def _overlapped(cycles: tuple[float, ...], exposed: float) -> float:
    """The cycles of overlapping activities: the longest, plus the share `exposed` of the others."""
    return max(cycles) + exposed * (sum(cycles) - max(cycles))


def seconds(c: Counts) -> float:
    schedule, nest, target, data_bytes, launch, work, traffic = c
    warps, together = -(-launch.threads // target.warp), min(launch.resident, launch.queue)
    active, waves = warps * together, -(-launch.queue // launch.resident)
    instructions = work.arithmetic + traffic.shared_loads + 2 * traffic.loads + 4 * work.steps + traffic.spills + 20
    float_cycles, mma_cycles, pass_cycles = _RATES.get(target.capability, _USUAL_RATES)
    if nest.tensor_core:
        instructions += work.steps * work.points * (mma_cycles - _USUAL_RATES[1])
    elif nest.stage.reducer:  # Other instructions are issued while a half-width unit is busy.
        instructions = max(instructions, float_cycles * work.arithmetic)
    issue = launch.queue * warps * instructions / min(_SCHEDULERS, active)
    issue *= 1 + 2 / (max(1, active / _SCHEDULERS) * max(min(work.points, 16), min(work.accumulators, 64)) ** 0.5)
    passes = launch.queue * warps * pass_cycles * traffic.wavefronts
    memory = launch.queue * warps * traffic.moved_bytes / _L2_BYTES_PER_CYCLE
    if data_bytes > L2_BYTES:
        memory = max(memory, traffic.global_bytes / target.multiprocessors / _DRAM_BYTES_PER_CYCLE)
    # A thread waits once for each batch of loads that it can have in flight together.
    latency = float(_LOAD_LATENCY if traffic.reads_far else _L1_LATENCY * traffic.reads_again)
    if nest.host and launch.pipeline and not nest.tensor_core:  # A prefetch is in flight while the host computes.
        host = schedule.nests[nest.host]
        computing = prod([loop.extent for loop in host.loops[tile_cuts(host)[1] :]]) * max(1, active / _SCHEDULERS)
        computing /= core.threads * core.depth if (core := host.tensor_core) else 1
        latency = max(0.05 * latency, latency - computing * max(1, launch.pipeline - 1))
        memory *= _EXPOSED_FETCH
    waits = -(-work.steps // work.in_flight) * latency
    barriers = work.runs * _BARRIER_CYCLES * (nest.host is not None)
    stalls = waves * (waits + barriers + work.tiles * 30 * log2(work.reducing_threads))
    starts = launch.queue * _BLOCK_CYCLES * (nest.host is None)
    if nest.host is None and launch.pipeline:  # Fetching ahead hides the tiles' latency, but not their bandwidth.
        fetched = launch.queue * launch.fetches * launch.fetched_bytes
        passes = max(passes, (1 - _EXPOSED_FETCH) * fetched / _L2_BYTES_PER_CYCLE)
    # A block's warps wait at the same barriers, so it takes another block to fill those gaps.
    busy, idle = _overlapped((issue, passes), 0.15), _overlapped((memory, stalls, starts), 0.25)
    return (_overlapped((busy, idle), 0.15 + 0.25 / together) + _LAUNCH_CYCLES * (nest.host is None)) / _HERTZ
