"""The features of a nest on a CPU."""

import functools
import math
from collections.abc import Sequence
from math import log2
from typing import NamedTuple

from rlsched.cost.counts.cpu import Counts, missed_bytes
from rlsched.cost.memory import Stream, is_scratch
from rlsched.ir.dtypes import is_float
from rlsched.schedule.access import Access
from rlsched.schedule.tile import tile_cuts
from rlsched.space.facts import aliasing


class CpuFeatures(NamedTuple):
    """The order is that of the networks' inputs.

    `vector_` is about the operand that is loaded along the lanes, and `broadcast_` about the one that is not. A panel
    is what one register tile reads, and a block what the next loop out touches.
    """

    l1_misses: float
    l2_misses: float
    prefetch: float
    accumulators: float
    register_pressure: float
    spilled: float
    vectors_per_row: float
    lane_fill: float
    tile_fill: float
    loads_per_operation: float
    broadcasts_per_operation: float
    strided_per_operation: float
    vector_reduces: float
    scatters: float
    steps_per_tile: float
    passes: float
    code_size: float
    unroll: float
    jobs: float
    imbalance: float
    vector_panel_over_l1: float
    broadcast_panel_over_l1: float
    block_over_l2: float
    vector_aliasing: float
    broadcast_aliasing: float
    write_aliasing: float
    vector_misaligned: float
    vector_storage: float
    other_storage: float
    runs: float
    vector_buffer_over_l2: float
    points: float
    reduces: float
    arithmetic: float
    threads: float
    lanes: float
    l2: float
    is_parallel: float
    load: float
    data_over_l2: float
    operations_per_point: float
    half_l1_misses: float
    half_l2_misses: float
    is_attached: float
    attached_stages: float
    points_per_run: float
    crosses_threads: float
    threads_share_vector: float
    threads_share_broadcast: float
    threads_divide_rows: float
    vector_panel_row: float
    broadcast_panel_row: float
    vector_block_row: float
    broadcast_block_row: float
    write_block_row: float
    vector_stays: float
    broadcast_stays: float
    crowding: float
    broadcast_buffer_over_l2: float
    write_buffer_over_l2: float
    latency_bound: float
    has_unroll_tail: float
    is_short_vector: float
    innermost: float
    panels_per_block: float
    vector_block_over_l1: float
    broadcast_block_over_l1: float
    write_block_over_l1: float
    nest_over_l2: float
    masked: float
    reads: float
    epilogue_reads: float
    epilogue_arithmetic: float
    read_lane_stride: float
    read_neighbours: float
    write_lane_stride: float
    write_neighbours: float
    epilogue_lane_stride: float
    has_lane_tail: float
    vector_axis_length: float
    has_vector_tile_tail: float
    has_row_tail: float
    row_axes: float
    rows: float
    vector_in_window: float
    tile_in_window: float
    vector_itemsize: float
    broadcast_itemsize: float
    write_itemsize: float
    expansions_per_operation: float
    instruction_cycles: float
    is_grouped: float
    is_integer: float


@functools.lru_cache(maxsize=512)
def features(e: Counts) -> CpuFeatures:
    (lanes, registers, threads, l1, l2), (*reads, write) = e.machine, e.streams
    stage, tile, vector, along = e.nest.stage, e.tile, e.tile.vector, e.tile.vector or ""
    uses, size = e.uses, e.sizes.get(along, 1)
    operations = e.steps * tile.operations
    depth = sum([loop.extent > 1 for loop in e.nest.loops[tile_cuts(e.nest)[0] :]])
    panel, block = (e.footprints[min(own, len(e.footprints) - 1)] for own in (depth, depth + 1))
    main = next((n for n, read in enumerate(reads) if vector in read.strides), len(reads))
    other = next((n for n, read in enumerate(reads) if vector not in read.strides), len(reads))
    # Without a vector loop, the strides that matter are the innermost loop's.
    fastest = vector or e.footprints[min(1, len(e.footprints) - 1)].axis
    read_stride, read_neighbours = _spread(uses.reads, fastest, tile.extents)
    write_stride, write_neighbours = _spread([uses.write], fastest, tile.extents)
    windowed = {axis for read in uses.reads for dim in read.dims if len(dim) > 1 for axis, _ in dim}
    across = {axis: count for axis, count in tile.extents.items() if axis != vector}
    rows = [count for count in across.values() if count > 1]
    return CpuFeatures(
        l1_misses=log2(0.25 + missed_bytes(e, 0, 1) / operations) / 3,
        l2_misses=log2(0.25 + missed_bytes(e, 1, 1) / operations) / 3,
        prefetch=log2(1 + e.prefetch) / 3,
        accumulators=tile.accumulators / registers,
        register_pressure=(tile.accumulators + tile.operands + 1) / registers,
        spilled=log2(1 + tile.spilled) / 2,
        vectors_per_row=log2(tile.extents[vector]) / 2 if vector else -1.0,
        lane_fill=tile.lane_fill,
        tile_fill=tile.operations / tile.copies,
        loads_per_operation=log2(1 + tile.loads / tile.operations),
        broadcasts_per_operation=log2(1 + tile.broadcasts / tile.operations),
        strided_per_operation=tile.strided / tile.operations,
        vector_reduces=float(vector is not None and vector not in write.strides),
        scatters=float(vector in write.strides and write.strides[vector] != 1),
        steps_per_tile=log2(e.steps_per_tile) / 5,
        passes=log2(e.passes) / 2,
        code_size=log2(tile.copies * e.unroll) / 4,
        unroll=log2(e.unroll) / 2,
        jobs=log2(e.jobs) / 4,
        imbalance=log2(e.share * threads),
        vector_panel_over_l1=log2(panel.plain[main] / l1) / 4,
        broadcast_panel_over_l1=log2(panel.plain[other] / l1) / 4,
        block_over_l2=log2(sum(block.plain) / l2) / 4,
        vector_aliasing=aliasing(e.streams[main].row_bytes),
        broadcast_aliasing=aliasing(e.streams[other].row_bytes),
        write_aliasing=aliasing(write.row_bytes),
        vector_misaligned=float(e.streams[main].row_bytes % (e.streams[main].buffer.itemsize * lanes) != 0),
        vector_storage=float(is_scratch(e.streams[main])) - 0.5 * (e.streams[main].row_bytes == 0),
        other_storage=float(is_scratch(e.streams[other])) + 0.5 * is_scratch(write),
        runs=log2(max(1, e.runs)) / 5 + (e.nest.host is not None),
        vector_buffer_over_l2=log2(_nbytes(e.streams[main]) / l2) / 4,
        points=log2(e.points) / 5 - 4,
        reduces=float(stage.reducer is not None),
        arithmetic=log2(1 + uses.cost) / 3,
        threads=log2(threads) / 2,
        lanes=log2(lanes) - 3,
        l2=log2(l2) - 20,
        is_parallel=e.jobs > 1,
        load=log2(operations * e.share * (1 + uses.cost)) / 4 - 4,
        data_over_l2=log2(e.data_bytes * e.share / l2) / 3,
        operations_per_point=log2(operations * lanes / e.points) / 2,
        half_l1_misses=log2(0.25 + missed_bytes(e, 0, 0.5) / operations) / 3,
        half_l2_misses=log2(0.25 + missed_bytes(e, 1, 0.5) / operations) / 3,
        is_attached=e.nest.host is not None,
        attached_stages=min(2, sum([len(loop.attached) for loop in e.nest.loops]) / 2),
        points_per_run=log2(e.points / max(1, e.runs)) / 6 - 2,
        crosses_threads=e.crosses_threads,
        threads_share_vector=bool(e.divided) and e.divided not in e.streams[main].strides,
        threads_share_broadcast=bool(e.divided) and e.divided not in e.streams[other].strides,
        threads_divide_rows=log2(e.sizes[e.divided]) / 8 - 2 if write.strides.get(e.divided) == 1 else 0,
        vector_panel_row=log2(panel.adjacent[main]) / 4 - 2,
        broadcast_panel_row=log2(panel.adjacent[other]) / 4 - 2,
        vector_block_row=log2(block.adjacent[main]) / 4 - 2,
        broadcast_block_row=log2(block.adjacent[other]) / 4 - 2,
        write_block_row=log2(block.adjacent[-1]) / 4 - 2,
        vector_stays=block.axis not in e.streams[main].strides,
        broadcast_stays=block.axis not in e.streams[other].strides,
        crowding=log2(sum(panel.crowded) / sum(panel.plain)) / 3,
        broadcast_buffer_over_l2=log2(_nbytes(e.streams[other]) / l2) / 4,
        write_buffer_over_l2=log2(_nbytes(write) / l2) / 4,
        latency_bound=max(0.0, 3 - log2(tile.accumulators * tile.operations / tile.copies)) / 2,
        has_unroll_tail=e.innermost % e.unroll / e.innermost * 4,
        is_short_vector=e.nest.loops[-1].extent < lanes,
        innermost=log2(e.innermost) / 4,
        panels_per_block=log2(max(1, panel.trips / block.trips)) / 4,
        vector_block_over_l1=log2(block.plain[main] / l1) / 4,
        broadcast_block_over_l1=log2(block.plain[other] / l1) / 4,
        write_block_over_l1=log2(block.plain[-1] / l1) / 4,
        nest_over_l2=log2(sum(e.footprints[-1].plain) / l2) / 4,
        masked=float(any(read.is_masked for read in uses.reads)),
        reads=log2(1 + len(uses.reads)) / 2,
        epilogue_reads=log2(1 + len(uses.late_reads)) / 2,
        epilogue_arithmetic=log2(1 + uses.late_cost) / 4,
        read_lane_stride=read_stride,
        read_neighbours=read_neighbours,
        write_lane_stride=write_stride,
        write_neighbours=write_neighbours,
        epilogue_lane_stride=_spread(uses.late_reads, along, tile.extents)[0],
        has_lane_tail=float(size % lanes != 0),
        vector_axis_length=log2(size / lanes) / 4,
        has_vector_tile_tail=float(size % (tile.extents.get(along, 1) * lanes) != 0),
        has_row_tail=float(any(e.sizes.get(axis, count) % count for axis, count in across.items())),
        row_axes=len(rows) / 2,
        rows=log2(math.prod(rows)) / 3,
        vector_in_window=float(along in windowed),
        tile_in_window=log2(math.prod([count for axis, count in tile.extents.items() if axis in windowed])) / 3,
        vector_itemsize=log2(e.streams[main].buffer.itemsize / 4),
        broadcast_itemsize=log2(e.streams[other].buffer.itemsize / 4),
        write_itemsize=log2(write.buffer.itemsize / 4),
        expansions_per_operation=log2(1 + tile.expansions / tile.operations),
        instruction_cycles=log2(1 + 2 * tile.cycles),
        is_grouped=bool(stage.group),
        is_integer=not is_float(stage.term.dtype),
    )


def _nbytes(stream: Stream) -> int:
    return stream.buffer.size * stream.buffer.itemsize


def _spread(accesses: Sequence[Access], along: str, tile: dict[str, int]) -> tuple[float, float]:
    """How far apart the lanes are in memory, and how many neighbours the tile has that a shuffle could move at once."""
    steps = [(abs(a.strides[along]), a) for a in accesses if a.strides.get(along, 1) != 1]
    step, access = max(steps, key=lambda pair: pair[0], default=(1, None))
    near = [count for axis, count in tile.items() if access and access.strides.get(axis) == 1]
    return min(2.0, log2(max(1, step)) / 2), log2(max(near, default=1)) / 2
