"""The features of a nest on a GPU."""

import math
from math import log2, prod
from typing import NamedTuple

from rlsched.cost.counts.cuda import L2_BYTES, Counts
from rlsched.cost.memory import digits, storages, streams
from rlsched.ir.dtypes import is_integer
from rlsched.ir.expr import Load
from rlsched.schedule.access import pattern
from rlsched.schedule.state import Kind


class CudaFeatures(NamedTuple):
    """The order is that of the networks' inputs."""

    points: float
    reduces: float
    arithmetic: float
    arithmetic_per_point: float
    passes_per_point: float
    bytes_per_point: float
    reads_far: float
    accumulators: float
    registers: float
    register_limit: float
    spilled: float
    vector_width: float
    threads: float
    warp_fill: float
    blocks_per_multiprocessor: float
    balance: float
    wave_fill: float
    resident_blocks: float
    occupancy: float
    waves: float
    shared_kib: float
    pipeline: float
    coalescing: float
    loads_per_point: float
    shared_loads_per_point: float
    points_per_step: float
    reduction_per_step: float
    steps: float
    reducing_threads: float
    waste: float
    is_attached: float
    warp_along_vector: float
    tile_along_vector: float
    misaligned: float
    has_reduction_tail: float
    exceeds_l2: float
    load: float
    data_over_l2: float
    reads_again: float
    passes_per_access: float
    write_passes: float
    write_coalescing: float
    active_warps: float
    queue: float
    runs: float
    points_in_flight: float
    epilogue_arithmetic: float
    epilogue_reads: float
    slices: float
    masked: float
    copies_asynchronously: float
    prefetches_to_registers: float
    transposes: float
    fused_axes: float
    divisions: float
    tails: float
    attached_stages: float
    launches: float
    reads_intermediate: float
    on_tensor_cores: float
    is_asynchronous: float
    gathered: float
    columns: float
    is_swizzled: float
    fetches_last: float
    overlaps: float
    fetches: float
    fetched_bytes: float
    points_per_fetched_byte: float
    read_bytes: float
    write_bytes: float
    is_integer: float


def features(counts: Counts) -> CudaFeatures:
    schedule, nest, target, data_bytes, launch, work, traffic = counts
    stage, uses, flat = nest.stage, pattern(nest.stage), digits(nest.loops, nest.derived)
    warps, waves = -(-launch.threads // target.warp), -(-launch.queue // launch.resident)
    together = min(launch.resident, launch.queue)
    root, core = [nest, *(host for host, _ in schedule.hosts(nest))][-1], launch.tensor_core
    done = work.steps * work.points * launch.threads * launch.blocks * (core.depth if core and nest is root else 1)
    fetched = launch.fetches * launch.fetched_bytes * launch.blocks
    needed = stage.points if nest.host is None else prod(nest.sizes) * work.runs * launch.blocks
    covered: dict[str, float] = {}
    for digit in flat:
        covered[digit.axis] = covered.get(digit.axis, 1) * digit.extent
    parts = [part.extent for _, fused in nest.derived for part in fused[1:] if part.extent > 1]
    slices = [loop.extent for loop in nest.loops if loop.reduces and loop.kind is Kind.THREAD_Y]
    is_copy = nest.host is not None and isinstance(stage.values[0], Load) and not stage.reducer
    return CudaFeatures(
        points=log2(stage.points) / 10 - 2,
        reduces=float(stage.reducer is not None),
        arithmetic=log2(1 + uses.cost + uses.late_cost) / 4,
        arithmetic_per_point=log2(1 + work.arithmetic / (work.steps * work.points)) / 2,
        passes_per_point=log2(1 / 32 + traffic.wavefronts / (work.steps * work.points)) / 2,
        bytes_per_point=log2(1 + traffic.moved_bytes / (work.steps * work.points)) / 4,
        reads_far=traffic.reads_far,
        accumulators=log2(work.accumulators) / 4,
        registers=launch.registers / 128,
        register_limit=launch.register_limit / 128,
        spilled=log2(1 + work.spilled) / 2,
        vector_width=log2(work.width),
        threads=log2(launch.threads) / 4 - 1,
        warp_fill=launch.threads / (warps * target.warp),
        blocks_per_multiprocessor=log2(launch.blocks / target.multiprocessors) / 4,
        balance=launch.blocks / (launch.queue * target.multiprocessors),
        wave_fill=launch.queue / (waves * together),
        resident_blocks=log2(together) / 2,
        occupancy=warps * together * target.warp / target.threads_per_multiprocessor,
        waves=log2(waves) / 4,
        shared_kib=log2(1 + launch.shared_bytes / 1024) / 4,
        pipeline=log2(1 + launch.pipeline),
        coalescing=traffic.useful_bytes / traffic.moved_bytes if traffic.moved_bytes else 1.0,
        loads_per_point=log2(1 + 4 * traffic.loads / (work.steps * work.points)),
        shared_loads_per_point=log2(1 + 4 * traffic.shared_loads / (work.steps * work.points)),
        points_per_step=log2(work.points) / 5,
        reduction_per_step=log2(work.points / work.accumulators) / 3,
        steps=log2(work.steps) / 5,
        reducing_threads=log2(work.reducing_threads) / 4,
        waste=min(2.0, max(0.0, log2(done / needed))) if nest.host is None or not stage.reducer else 0.0,
        is_attached=float(nest.host is not None),
        warp_along_vector=log2(work.warp.get(work.vector or "", 1)) / 3,
        tile_along_vector=log2(work.tile.get(work.vector or "", 1)) / 2,
        misaligned=float(any(stream.row_bytes % 16 for stream in streams(stage, storages(schedule, nest)))),
        has_reduction_tail=float(
            any(d.extent * d.stride > nest.extent_of(d.axis) + 1e-6 for d in flat if d.loop.reduces)
        ),
        exceeds_l2=math.tanh(log2(data_bytes / L2_BYTES) / 2),
        load=log2(counts.load) / 5 - 2,
        data_over_l2=log2(data_bytes / L2_BYTES) / 4,
        reads_again=traffic.reads_again,
        passes_per_access=log2(traffic.wavefronts / (traffic.loads + traffic.shared_loads + traffic.spills)) / 2,
        write_passes=traffic.write_passes / 8,
        write_coalescing=traffic.write_share,
        active_warps=log2(warps * together) / 3,
        queue=log2(launch.queue) / 4,
        runs=log2(work.runs) / 4,
        points_in_flight=log2(work.in_flight * work.points) / 6,
        epilogue_arithmetic=log2(1 + uses.late_cost) / 4,
        epilogue_reads=log2(1 + len(uses.late_reads)),
        slices=log2(prod(slices)) / 2,
        masked=float(any(read.is_masked for read in uses.reads)),
        copies_asynchronously=float(is_copy and launch.pipeline > 1),
        prefetches_to_registers=float(launch.pipeline == 1),
        transposes=float([dim for dim, _ in nest.packing] != sorted(dim for dim, _ in nest.packing)),
        fused_axes=len(parts) / 4,
        divisions=sum([bool(extent & extent - 1) for extent in parts]) / 2,
        tails=sum([covered.get(axis.name, 1) > nest.extent_of(axis.name) + 1e-6 for axis in stage.axes]) / 2,
        attached_stages=len(schedule.family(nest)[1:]) / 2,
        launches=log2(len(schedule.roots())),
        reads_intermediate=float(any(read.buffer in schedule.flow.producer for read in uses.reads)),
        on_tensor_cores=float(core is not None),
        is_asynchronous=float(core is not None and core.is_asynchronous),
        gathered=log2(1 + 8 * traffic.gathered / (work.steps * work.points)) / 2,
        columns=log2(root.loops[-1].extent) / 4 if core else 0.0,
        is_swizzled=float(nest.is_swizzled),
        fetches_last=float(launch.overlap > 0),
        overlaps=float(launch.overlap > 1),
        fetches=log2(1 + launch.fetches) / 4,
        fetched_bytes=log2(1 + launch.fetched_bytes / launch.threads) / 4,
        points_per_fetched_byte=log2(1 + root.stage.points / fetched) / 3 if fetched else 0.0,
        read_bytes=log2(min([4, *(read.itemsize for read in uses.reads)])) - 1,
        write_bytes=log2(stage.outputs[0].itemsize) - 1,
        is_integer=float(is_integer(root.stage.values[0].dtype)),
    )
