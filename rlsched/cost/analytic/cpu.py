"""The estimated time of a nest on a CPU."""

from rlsched.cost.counts.cpu import Counts, missed_bytes

# Round figures for a recent core. These and the factors below were fitted to timings of the training suite `all` on one
# with AVX2.
_HERTZ = 3e9
_FMA_LATENCY, _ISSUE_WIDTH = 4, 5
# From L2, and from beyond it. Both exceed the real bandwidth, because prefetching hides much of the traffic.
_L2_BYTES_PER_CYCLE, _FAR_BYTES_PER_CYCLE = 100, 40
_EXPANSION_CYCLES = 0.4
_FORK_CYCLES, _CALL_CYCLES = 5000, 3000


def seconds(c: Counts) -> float:
    tile, lanes, reduces, write = c.tile, c.machine.lanes, c.nest.stage.reducer is not None, c.streams[-1]
    traffic = tile.loads + tile.broadcasts + tile.strided * lanes + 2 * tile.spilled
    arithmetic = tile.operations * max(1, c.uses.cost) / 2 if reduces else 0.9 * tile.operations * c.uses.cost
    arithmetic = (tile.operations * tile.cycles or arithmetic) + _EXPANSION_CYCLES * tile.expansions
    chain = _FMA_LATENCY * tile.copies / tile.accumulators if reduces else 0
    step = max(arithmetic, traffic / 2, chain, (2 * arithmetic + traffic + 2 / c.unroll) / _ISSUE_WIDTH)
    step += 0.3 * tile.loads + 0.2 * tile.broadcasts + 0.03 * tile.strided * lanes + 0.7 / c.unroll
    step += 0.5 * arithmetic * min(tile.spilled, 1)
    step += (c.steps_per_tile > c.innermost) / c.innermost  # for entering that loop

    results, scatters = tile.accumulators * tile.operations / tile.copies, write.strides.get(tile.vector or "", 1) != 1
    finish = 0.5 * results * (lanes if scatters else 1) * (2 - 1 / c.passes) + results * c.uses.late_cost / 2 / c.passes
    if reduces:
        finish += 5 + (
            3 * results / tile.extents[tile.vector] if tile.vector and tile.vector not in write.strides else 0
        )

    parts = (
        c.steps * (step + finish / c.steps_per_tile),
        missed_bytes(c, 0, 0.8) / _L2_BYTES_PER_CYCLE,
        missed_bytes(c, 1, 0.7) / _FAR_BYTES_PER_CYCLE,
    )
    cycles = (max(parts) + 0.4 * (sum(parts) - max(parts))) * c.share
    if c.nest.host is None:
        cycles += _CALL_CYCLES + _FORK_CYCLES * (c.jobs > 1)
    return cycles / _HERTZ
