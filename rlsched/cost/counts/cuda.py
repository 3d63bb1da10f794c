"""The counts of a nest on a GPU."""

import itertools
import math
from math import log2, prod
from typing import NamedTuple

from rlsched.cost.memory import Digit, Stream, digits, footprint, storages, streams
from rlsched.ir.buffer import SHARED, Buffer
from rlsched.ir.expr import Load
from rlsched.schedule import Schedule
from rlsched.schedule.access import cost_of, pattern
from rlsched.schedule.state import BLOCKS, THREADS, VECTOR, Nest, note
from rlsched.schedule.tensor_cores import fitted
from rlsched.schedule.tile import accumulators_of, pipeline_of, tile_cuts
from rlsched.schedule.triangles import diagonal_test, share_passing
from rlsched.space.postprocs.cuda_usage import usage_of
from rlsched.targets import CudaTarget
from rlsched.targets.cuda import REGISTER_FILE
from rlsched.targets.tensor_cores import TensorCore

# Round figures for a recent card.
_SECTOR, _L1_BYTES, L2_BYTES = 32, 128 << 10, 24 << 20


class Occupancy(NamedTuple):
    """How one launch occupies the device."""

    threads: int
    blocks: int
    shared_bytes: int
    registers: float  # wanted by each thread
    register_limit: int
    spilled: float  # registers that do not fit, however the compiler economises
    resident: int  # blocks that fit on a multiprocessor
    queue: int  # blocks that the busiest multiprocessor runs
    pipeline: int  # as the loop's note, or 0
    overlap: int  # 1 if it fetches last, and 2 if its products also run on
    fetches: int  # of tiles into shared memory, by one block
    fetched_bytes: int  # in each
    tensor_core: TensorCore | None


class Work(NamedTuple):
    """What one thread does. A step is one update of its register tile.

    With tensor cores a point is one instruction's update of one accumulator, and so stands for many products.
    """

    vector: str | None  # the axis of its vector accesses
    width: int
    tile: dict[str, float]  # the register tile's extent along each axis
    warp: dict[str, float]  # the values that each axis takes across a warp
    runs: int  # of the nest
    steps: int
    points: int  # in one step
    accumulators: int
    reducing_threads: int
    in_flight: int  # steps whose loads overlap
    spilled: float
    tiles: float  # that it writes
    arithmetic: float  # instructions


class Traffic(NamedTuple):
    """Memory traffic. The first three fields count one thread's instructions, and the rest describe one warp."""

    loads: float
    shared_loads: float
    spills: float
    wavefronts: float  # passes through the load unit
    moved_bytes: float  # to and from L2
    useful_bytes: float
    write_passes: float
    write_share: float  # of the bytes that a write moves, those that are useful
    global_bytes: int  # of the buffers that the whole nest touches outside the multiprocessor
    reads_far: bool  # from those
    reads_again: bool  # what an earlier stage has left in L1
    gathered: float = 0  # elements that a thread loads one at a time for tensor cores


class Counts(NamedTuple):
    """One nest in a call of the kernel."""

    schedule: Schedule
    nest: Nest
    target: CudaTarget
    data_bytes: int
    launch: Occupancy
    work: Work
    traffic: Traffic

    @property
    def load(self) -> float:
        """The points of one lane on the busiest multiprocessor."""
        return self.launch.queue * -(-self.launch.threads // self.target.warp) * self.work.steps * self.work.points


def _runs_and_steps(schedule: Schedule, nest: Nest) -> tuple[int, int]:
    """How often a thread runs the nest, and updates its tile. A reduction that stops at a diagonal does so less."""
    root, bound = [nest, *(host for host, _ in schedule.hosts(nest))][-1], BLOCKS + THREADS
    around, share = schedule.loops_around(nest), share_passing(diagonal_test(root.stage))
    runs = prod([loop.extent for loop in around if loop.kind not in bound])
    steps = prod([loop.extent for loop in nest.loops[: tile_cuts(nest)[1]] if loop.kind not in bound])
    if nest is root:
        return 1, math.ceil(steps * share)
    runs = math.ceil(runs * share) if any(loop.reduces for loop in around) else runs
    return runs, runs * steps


def occupancy(schedule: Schedule, root: Nest, target: CudaTarget) -> Occupancy:
    shape = usage_of(schedule, root)
    threads, blocks = prod(shape.block), prod(shape.grid)
    held = sum([accumulators_of(nest) for nest in schedule.family(root) if nest is root or nest.tensor_core])
    fetching = max(
        reversed(root.loops),
        key=lambda loop: bool(loop.attached) + any(own.tensor_core is None for own in schedule.attached(loop)),
    )
    pipeline, tiles = pipeline_of(schedule, fetching), schedule.attached(fetching)
    staged = sum([prod(child.sizes) for child in tiles]) / threads if pipeline == 1 else 0
    fetches = (
        prod([own.extent for own in schedule.loops_around(tiles[0]) if own.reduces and own.kind not in THREADS])
        if tiles
        else 0
    )
    fetched = sum([prod(child.sizes) * child.stage.outputs[0].itemsize for child in tiles])
    registers = 24 + (held + 5 * held**0.5 + staged if root.stage.reducer else 0)
    lanes = -(-threads // target.warp) * target.warp
    asked = max([1, *[note(loop.notes, "resident") for loop in root.loops]])
    limit = min(255, REGISTER_FILE // (lanes * asked))
    resident = min(
        target.blocks_per_multiprocessor,
        target.threads_per_multiprocessor // lanes,
        int(REGISTER_FILE / (lanes * min(registers * 1.1, limit))),
        (target.max_shared_bytes + 1024) // (shape.shared_bytes + 1024),
    )
    queue = -(-blocks // target.multiprocessors)
    spilled, resident = max(0.0, registers - 16 - held**0.5 - limit), max(1, resident)
    feeding = (
        pipeline,
        sum([bool(note(fetching.notes, key)) for key in ("fetch_last", "overlap")]),
        fetches,
        fetched,
        root.tensor_core,
    )
    return Occupancy(threads, blocks, shape.shared_bytes, registers, limit, spilled, resident, queue, *feeding)


def _warp_counts(loops: tuple[Digit, ...], warp: int) -> dict[str, float]:
    """The values that each axis takes across one warp."""
    counts: dict[str, float] = {}
    room = float(warp)
    for digit in sorted([d for d in reversed(loops) if d.loop.kind in THREADS], key=lambda d: d.loop.kind):
        counts[digit.axis] = counts.get(digit.axis, 1) * min(room, digit.extent)
        room /= min(room, digit.extent)
    return counts


def _requests(
    stream: Stream, tile: dict[str, float], warp: dict[str, float], vector: str | None, width: int
) -> tuple[float, float, float, float]:
    """For one register tile: a thread's memory instructions, and a warp's passes, useful and moved bytes in each."""
    elements = prod([count for axis, count in tile.items() if axis in stream.strides])
    # A vector that lies across the rows, as in a transposing store, spaces the threads that many rows apart.
    pitch = stream.row_bytes * (width if stream.strides.get(vector or "", 0) > 1 else 1)
    along = next((axis for axis in reversed(tile) if stream.strides.get(axis) == 1), None)
    shared = stream.buffer.scope == SHARED
    if along is None or stream.row_bytes % 8 or not (shared or along == vector):
        width = 1
    elif shared:  # The compiler merges neighbouring shared loads.
        width = int(min(16 // stream.buffer.itemsize, tile[along]))
    rows, length = footprint(stream, {**warp, along: warp.get(along, 1) * width} if along else warp)
    moved = rows * (length if shared else -(-length // _SECTOR) * _SECTOR)
    # Rows are serialised where they share banks (shared memory) or lie in different cache lines (global memory).
    conflicts = rows * (math.gcd(128, pitch) if shared else min(128, pitch)) / 128 if pitch else 1
    # However many lanes share an address, a pass fills at most two registers of each.
    return elements / width, max(1, moved / 128, width * stream.buffer.itemsize / 8, conflicts), rows * length, moved


def _read_before(schedule: Schedule, nest: Nest) -> set[Buffer]:
    """The buffers read by the stages that are attached outside the root's reduction loops and run before `nest`."""
    root = schedule.nests[nest.host] if nest.host else nest
    attached = [child for loop in root.loops if not loop.reduces for child in schedule.attached(loop)]
    earlier = itertools.takewhile(lambda child: child is not nest, attached)
    return {buffer for child in earlier for buffer in child.stage.inputs}


def _on_tensor_cores(schedule: Schedule, nest: Nest, core: TensorCore) -> tuple[Work, Traffic]:
    loops, uses, found, output = nest.loops, pattern(nest.stage), fitted(nest), nest.stage.outputs[0]
    (run, cut), rows, columns = tile_cuts(nest), loops[-2].extent // core.rows, loops[-1].extent
    runs, steps = _runs_and_steps(schedule, nest)
    points = prod([loop.extent for loop in loops[cut:]]) // (core.threads * core.depth)
    held = accumulators_of(nest)
    tiles, rounds = (
        max(1, steps / prod([loop.extent for loop in loops[run:cut]])),
        steps * points / (rows * columns / 2),
    )
    # A word of every lane is one pass through shared memory. The four warps of a wgmma share `b`.
    words = [4 * rows * rounds, columns / (16 if core.is_asynchronous else 4) * rounds]
    gathered = sum([own for own, x in zip(words, found[1:], strict=True) if not isinstance(x, Load)])
    gathered *= core.depth / 8
    # mma reaches about two thirds of the rate of wgmma.
    arithmetic = steps * points * (1 if core.is_asynchronous else 1.5) + 3 * gathered + tiles * held * uses.late_cost
    arithmetic += 3 * rounds * held * core.depth / prod([a.extent for a in nest.stage.group]) * bool(nest.stage.group)
    is_adjacent = any(uses.write.strides.get(own.axis) == 1 for own in digits(loops[-1:], nest.derived))
    width = note(loops[-1].notes, "write_width", 2) if is_adjacent and output.shape[-1] % 2 == 0 else 1
    writes, share = tiles * held / width, min(1.0, (4 * width if is_adjacent else 8) * output.itemsize / _SECTOR)
    useful, passes = tiles * held * 32 * output.itemsize, 8 if is_adjacent else 4
    useful, outside = (0, 0) if nest.host else (useful, output.nbytes)
    work = Work(None, width, {}, {}, runs, steps, points, held, 1, 1, 0, tiles, arithmetic)
    requests = writes, sum(words) / 4 + gathered, 0, sum(words) + gathered + writes * passes, useful / share, useful
    return work, Traffic(*requests, passes, share, outside, False, False, gathered)


def count(schedule: Schedule, nest: Nest, target: CudaTarget, data_bytes: int, launch: Occupancy) -> Counts:
    if nest.tensor_core:
        return Counts(schedule, nest, target, data_bytes, launch, *_on_tensor_cores(schedule, nest, nest.tensor_core))
    stage, loops, uses = nest.stage, nest.loops, pattern(nest.stage)
    *reads, write = streams(stage, storages(schedule, nest))
    run, cut = tile_cuts(nest)
    vector, width = (loops[-1].axis, loops[-1].extent) if loops[-1].kind is VECTOR else (None, 1)
    flat = digits(loops, nest.derived)
    warp, tile = _warp_counts(flat, target.warp), dict[str, float]()
    for digit in flat:
        if digit.loop in loops[cut:]:
            tile[digit.axis] = tile.get(digit.axis, 1) * digit.extent
            vector = digit.axis if digit.loop.kind is VECTOR else vector
    runs, steps = _runs_and_steps(schedule, nest)
    steps *= prod([axis.extent for axis in nest.stage.into.ordered]) if nest.stage.into else 1
    work = prod([loop.extent for loop in loops[cut:]])
    held, tiles = accumulators_of(nest), max(1, steps / prod([loop.extent for loop in loops[run:cut]]))

    together = min(launch.resident, launch.queue)
    # A second pass over a row finds it in L1, if the rows of all the resident blocks fit there.
    size = max([stream.buffer.itemsize for stream in reads], default=4)
    cached = _read_before(schedule, nest) if size * steps * work * launch.threads * together <= _L1_BYTES else ()
    far = [stream for stream in reads if stream.buffer.scope != SHARED and stream.buffer not in cached]

    # For each thread: instructions. For each warp: passes through the load unit, and bytes to and from L2.
    loads = shared_loads = wavefronts = moved_bytes = useful_bytes = 0.0
    for stream in (*reads, write):
        issued, passes, useful, moved = _requests(stream, tile, warp, vector, width)
        write_passes, write_share = passes, useful / moved  # The write comes last.
        issued *= tiles if stream is write else steps
        wavefronts += issued * passes
        if stream.buffer.scope == SHARED or stream.buffer in cached:
            shared_loads += issued
        else:
            loads += issued
            moved_bytes, useful_bytes = moved_bytes + issued * moved, useful_bytes + issued * useful
    across = next((loop.extent for loop in loops if loop.reduces and loop.kind in THREADS), 1)
    spilled = launch.spilled if nest.host is None else 0.0
    spills = 2 * spilled * steps * work / held  # A load and a store at each step of the reduction.
    # A tuple's operation is several instructions, such as an exp.
    combining = cost_of(stage.reducer.combine) if stage.reducer and stage.values[1:] else 0
    arithmetic = steps * work * (uses.cost + combining) + tiles * held * (uses.late_cost + 3 * log2(across))
    in_flight = max(1, note(loops[cut - 1].notes, "unroll", 1)) if cut else 1
    if nest.host and launch.pipeline > 1:
        in_flight = max(in_flight, steps // runs)
    outside = sum(
        [stream.buffer.size * stream.buffer.itemsize for stream in (*far, write) if stream.buffer.scope != SHARED]
    )
    done = Work(vector, width, tile, warp, runs, steps, work, held, across, in_flight, spilled, tiles, arithmetic)
    requests = loads, shared_loads, spills, wavefronts + spills, moved_bytes, useful_bytes
    traffic = Traffic(*requests, write_passes, write_share, outside, bool(far), bool(cached))
    return Counts(schedule, nest, target, data_bytes, launch, done, traffic)
