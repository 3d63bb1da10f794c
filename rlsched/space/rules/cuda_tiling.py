"""The GPU rule for reductions with reuse: tiles of blocks, threads and registers, fed through shared memory."""

import functools
import math

from rlsched.ir.stage import Stage
from rlsched.schedule import Schedule, annotate, bind, reorder, split, unroll, vectorize
from rlsched.schedule.access import pattern
from rlsched.schedule.state import Nest
from rlsched.space import facts
from rlsched.space.decisions import Chooser, Topic, nearest
from rlsched.space.facts import Axis, Cut, Jobs
from rlsched.space.postprocs.cuda_usage import vector_widths
from rlsched.space.rules.cuda_binding import fuse_and_bind, is_untouched, powers_of_two
from rlsched.space.rules.cuda_staging import crosswise_axis, stage_inputs
from rlsched.targets import CudaTarget

_MAX_ACCUMULATORS = 128
_MAX_WINDOW = 49  # steps of a reduction that are taken whole between two fetches, such as a filter's taps
# The most multiply-adds in a chunk's unrolled body. Reads of global memory bring a branch each at a tile's edge, and
# NVRTC takes tens of seconds over a few thousand of those.
_UNROLLED_FROM_SHARED, _UNROLLED_FROM_GLOBAL = 2048, 512


def _with_divisors(powers: list[int], size: int, round_from: int) -> list[int]:
    """Powers of two waste part of a size such as 56, so its divisors in their range are offered too."""
    if size % round_from == 0:
        return powers
    return sorted({*powers, *(n for n in range(powers[0], powers[-1]) if size % n == 0)})


def _tile_sizes(nest: Nest, least: int, choose: Chooser, target: CudaTarget) -> tuple[dict[str, int], dict[str, int]]:
    """Each thread's outputs, and the block's threads, along each axis. The default has `least` threads or more."""
    stage, uses = nest.stage.name, pattern(nest.stage)
    sizes = {axis.name: axis.extent for axis in nest.stage.axes}
    # The default tile grows with the output, for as long as there is a block for every multiprocessor.
    side = math.sqrt(nest.stage.outputs[0].size / target.multiprocessors) / 16
    # Axes that index the same operands, as an image's rows and columns do, form one side of the tile. Loads are
    # saved only when both sides are long, so the default spreads registers and threads over the two.
    operands = {axis: [axis in read.strides for read in uses.reads] for axis in uses.reused}
    last = uses.reused[-1]
    far = [axis for axis in uses.reused if operands[axis] != operands[last]] or list(uses.reused[:-1])
    registers: dict[str, int] = {}
    room = _MAX_ACCUMULATORS
    for axis in reversed(uses.reused):
        powers = powers_of_two(min(16, room), sizes[axis])
        default = nearest(powers, min(8, side) if axis in (last, *far[-1:]) else 1)
        options = _with_divisors(powers, sizes[axis], 32)
        describe = functools.partial(_describe, nest.stage, target, dict(registers), {}, axis, False)
        registers[axis] = choose(Topic.REGISTER_TILE, stage, f"register.{axis}", options, default, 1, describe)
        room //= registers[axis]

    # An axis without reuse, such as a batch, gets threads only to fill a warp.
    order = [*reversed(uses.reused), *(axis for axis in reversed(sizes) if axis not in registers)]
    tiles = [-(-sizes[axis] // registers.get(axis, 1)) for axis in order]
    offered = [powers_of_two(128, count) for count in tiles]
    threads: dict[str, int] = {}
    for n, (axis, powers) in enumerate(zip(order, offered, strict=True)):
        taken = math.prod(threads.values())
        if axis in registers:
            share = 256 if axis == uses.reused[0] else min(256, 16 * taken) if axis in far else 16
        elif taken < target.warp and len(powers) > 1:
            share = 4 * target.warp
        else:
            continue
        needed = least // math.prod([later[-1] for later in offered[n + 1 :]])
        default = nearest(powers, max(share, 2 * needed if taken & (taken - 1) else needed) // taken)
        options = _with_divisors(powers, tiles[n], 16)
        describe = functools.partial(_describe, nest.stage, target, registers, dict(threads), axis, True)
        threads[axis] = choose(Topic.THREADS, stage, f"threads.{axis}", options, default, None, describe)
    return registers, threads


def _describe(
    work: Stage, target: CudaTarget, held: dict[str, int], threads: dict[str, int], axis: str, binds: bool, size: int
) -> tuple[Cut, Axis, Jobs]:
    """The block so far, with `size` more registers along the axis, or threads if it `binds`."""
    held, threads = (held, {**threads, axis: size}) if binds else ({**held, axis: size}, threads)
    tile = {own.name: (own.extent, held.get(own.name, 1) * threads.get(own.name, 1)) for own in work.axes}
    blocks = math.prod([-(-extent // side) for extent, side in tile.values()])
    along = facts.axis(work, axis, tile[axis][0], frozenset(), target.warp)
    return facts.cut(*tile[axis]), along, facts.jobs(blocks, work.points, target, math.prod(threads.values()))


def reduction_order(work: Stage) -> tuple[list[str], str, list[str]]:
    """The axes that go outside the fetches, the one that is fetched in chunks, and those that each fetch covers."""
    sizes, spatial = {axis.name: axis.extent for axis in work.reduce_axes}, {axis.name for axis in work.axes}
    dims = [{axis for axis, _ in terms} for read in pattern(work).reads for terms in read.dims]
    # A short axis that slides along an output's axis rereads the same tile at each step.
    slides = {name: size <= 16 and any(name in dim and dim & spatial for dim in dims) for name, size in sizes.items()}
    axis = max(sizes, key=lambda name: (not slides[name], sizes[name]))
    others = sorted((name for name in sizes if name != axis), key=slides.__getitem__)
    cut = next(n for n in range(len(others) + 1) if math.prod(sizes[name] for name in others[n:]) <= _MAX_WINDOW)
    return others[:cut], axis, others[cut:]


def _slices(work: Stage, length: int, block: int, held: int, choose: Chooser, target: CudaTarget) -> int:
    """How many groups of a block's threads share the reduction, where the outputs alone would occupy too few."""
    busy = work.outputs[0].size / held / target.multiprocessors
    steps = work.points // work.outputs[0].size
    options = [n for n in (1, 2, 4, 8, 16) if n == 1 or (n <= length and 16 * n <= steps and busy * n <= 2048)]
    return choose(Topic.RFACTOR, work.name, "slices", [n for n in options if n == 1 or n * block <= 1024], 1)


def tile_for_cuda(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    nest, target = schedule.nests[stage], choose.target
    assert isinstance(target, CudaTarget)
    work, uses = nest.stage, pattern(nest.stage)
    if not (uses.reused and is_untouched(nest)):
        return schedule
    sizes, widths = {loop.name: loop.extent for loop in nest.loops}, vector_widths(work, target)
    least = target.warp if work.outputs[0].size > 2 * target.warp else 1
    registers, threads = _tile_sizes(nest, least, choose, target)
    block, accumulators = math.prod(threads.values()), math.prod(registers.values())
    before, axis, window = reduction_order(work)
    slices = _slices(work, sizes[axis], block, accumulators, choose, target)
    # Where neighbouring threads take neighbouring rows of an operand, its tile need not be transposed.
    crosswise = {crosswise_axis(work, read) for read in uses.reads}
    by_rows = {n for n in uses.reused if n in crosswise and choose(Topic.ORDER, stage, f"by_rows.{n}", (0, 1), 0)}

    blocks, lanes, runs = [], [], {}
    for name in (var.name for var in work.axes):
        if name in registers:
            # A thread's elements come in runs of four, spaced so that a warp's 16-byte reads fall in distinct banks.
            held, longest = registers[name], widths[-1] if name == uses.reused[-1] else 4
            runs[name] = 1 if name in by_rows else longest if held % longest == 0 else held
            schedule = split(schedule, stage, name, (None, held // runs[name], threads[name], runs[name]))
            lanes.append(f"{name}.2")
        elif name in threads:
            schedule = split(schedule, stage, name, (None, threads[name]))
            lanes.append(f"{name}.1")
        blocks.append(f"{name}.0" if name in threads else name)
    *_, down, across = 1, *(threads[name] for name in uses.reused)
    if across > 8 and across % 8 == 0 and down % 4 == 0:
        # A warp of 4 by 8 threads reads less shared memory than one long row does.
        schedule = split(split(schedule, stage, lanes[-2], (None, 4)), stage, lanes[-1], (None, 8))
        lanes[-2:] = [f"{lanes[-2]}.0", f"{lanes[-1]}.0", f"{lanes[-2]}.1", f"{lanes[-1]}.1"]

    length, taps = -(-sizes[axis] // slices), math.prod(sizes[name] for name in window)
    powers = powers_of_two(64, length, 1 if len(work.reduce_axes) > 1 or slices > 1 else 4)
    options = [n for n in powers if n < length] + [length] * (length <= powers[-1])
    default = nearest(options, max(3, 16 // taps))
    chunk = choose(Topic.REDUCTION_TILE, stage, f"chunk.{axis}", options, default, options[0], facts.cuts(length))
    schedule = split(schedule, stage, axis, (None, slices, chunk) if slices > 1 else (None, chunk))
    shares, step = [f"{axis}.1"] * (slices > 1), [f"{axis}.{1 + (slices > 1)}", *window]
    tile = [f"{name}.{part}" for name in uses.reused for part in (1, 3)]
    schedule = reorder(schedule, stage, [*blocks, *shares, *lanes, *before, f"{axis}.0", *step, *tile])
    schedule = fuse_and_bind(fuse_and_bind(schedule, stage, blocks, "block.x"), stage, lanes, "thread.x")
    schedule = annotate(
        fuse_and_bind(schedule, stage, shares, "thread.y"), stage, "_".join(lanes), "min_threads", least
    )
    for name in uses.reused:
        spaced, run = f"{name}.1", f"{name}.3"
        schedule = unroll(schedule, stage, spaced) if name in by_rows else bind(schedule, stage, spaced, "vthread")
        schedule = (vectorize if run == tile[-1] and runs[name] in widths else unroll)(schedule, stage, run)

    schedule = stage_inputs(schedule, stage, f"{axis}.0", by_rows, choose)
    is_staged = len(schedule.family(schedule.nests[stage])) > len(uses.reads)
    room = (_UNROLLED_FROM_SHARED if is_staged else _UNROLLED_FROM_GLOBAL) // accumulators
    for name, extent in reversed([(step[0], chunk), *((name, sizes[name]) for name in window)]):
        if extent <= room or (room > 1 and name == step[0]):
            schedule = unroll(schedule, stage, name, None if extent <= room else 1 << room.bit_length() - 1)
        room //= extent
    # Left alone, the compiler spends registers freely on a large tile, and one block then fills a multiprocessor.
    limits = [limit for limit in (64, 128, 168) if accumulators + 40 <= limit <= 3 * accumulators]
    block *= slices
    options = sorted({1, *(max(1, 65536 // (block * limit)) for limit in limits if 32 <= block <= 512)})
    options = [n for n in options if n <= target.blocks_per_multiprocessor]
    if (resident := choose(Topic.RESIDENT, stage, "resident", options, options[-1], 1)) > 1:
        schedule = annotate(schedule, stage, "_".join(blocks), "resident", resident)
    return schedule
