"""Facts about a decision's options, for a policy to read. They are local arithmetic, and never estimate a time.

A rule describes an option by some of these groups. Sizes are scaled logarithms, in units of the hardware.
"""

import functools
import math
from collections.abc import Callable, Mapping
from math import log2
from typing import Any, NamedTuple

from rlsched.ir.stage import Stage
from rlsched.schedule.access import Access, pattern
from rlsched.targets import CpuTarget, CudaTarget, Target

# From an option to its groups of facts. Every option of one decision has the same groups.
Describe = Callable[[Any], tuple[tuple[float, ...], ...]]
WAY_BYTES, LINE_BYTES = 4096, 64


class Cut(NamedTuple):
    """An axis, cut into pieces of one size."""

    length: float
    pieces: float
    waste: float  # the share of the pieces that lies past the axis's end
    is_whole: float
    has_tail: float


class Axis(NamedTuple):
    """How an axis moves through memory. Axes on one *side* index the same operands."""

    reduces: float
    is_reused: float
    write_is_adjacent: float
    write_stride: float
    adjacent_reads: float
    strided_reads: float
    strided_constants: float
    moves_a_constant: float
    share_of_operands: float
    in_window: float
    window_step: float
    lane_fill: float
    vectors: float
    aliasing: float
    own_side: float
    other_side: float
    reduction_is_adjacent: float  # in an operand that this axis does not move


class Tile(NamedTuple):
    """The register tile so far. Loads, broadcasts and strided loads are counted for each operation."""

    accumulators: float
    pressure: float
    spills: float
    operations: float
    vectors: float
    loads: float
    broadcasts: float
    strided: float
    fill: float
    vector_reduces: float
    scatters: float
    vector_is_constant: float
    vector_in_window: float
    expansions: float  # operations that widen an operand
    products: float  # in each lane of one operation


class Block(NamedTuple):
    """The cache tile so far. A panel is what one register tile reads during one block of the reduction."""

    vector_panel: float
    broadcast_panel: float
    vector_block: float
    broadcast_block: float
    write_block: float
    total_over_l2: float
    tiles_per_thread: float
    imbalance: float
    passes: float
    steps: float


class Order(NamedTuple):
    """A loop: its trips, the bytes that all of them read, and the bytes that they go through in turn."""

    is_outermost: float
    is_vector_axis: float
    trips: float
    reread: float
    streamed: float


class Copy(NamedTuple):
    """A buffer between two stages, or the lack of one."""

    is_stored: float
    is_attached: float
    size: float
    recomputation: float
    reads_of_each: float
    row: float = 0
    work_per_run: float = 0
    outer_jobs: float = 0
    reuse_inside: float = 0
    is_constant: float = 0
    is_in_lanes: float = 0
    is_strided: float = 0
    is_masked: float = 0
    aliasing: float = 0
    widens: float = 0
    suits_an_instruction: float = 0


class Jobs(NamedTuple):
    """Work shared among a CPU's threads or a GPU's multiprocessors."""

    per_core: float
    imbalance: float
    work_of_each: float
    threads: float  # of a GPU's block
    other_stages_are_parallel: float


class Steps(NamedTuple):
    """The innermost loop that stays rolled, and the widest operand that streams through it."""

    tile: float
    copies: float
    trips: float
    has_remainder: float
    stride: float
    operand_over_l2: float


class Subject(NamedTuple):
    """The loop that a primitive works on."""

    is_innermost: float
    is_outermost: float
    becomes_innermost: float
    is_marked: float
    stride: float
    reduces_inside: float
    next_is_vector: float


class Instruction(NamedTuple):
    """An intrinsic, against a multiply-add of plain vectors."""

    is_used: float = 0
    products: float = 0
    rate: float = 0
    fill: float = 0
    widened_operands: float = 0


class Algorithm(NamedTuple):
    """A rewrite, or the lack of one. Its operands are the weights of a convolution, or the scores of a block."""

    is_used: float
    saving: float  # of multiplications
    operands_over_l2: float
    uses_of_each: float
    transforms: float = 0  # their work, beside that of the products
    repeats_transform: float = 0  # of weights that are no constants
    is_blocked: float = 0


GROUPS: tuple[Any, ...] = (Cut, Axis, Tile, Block, Order, Copy, Jobs, Steps, Subject, Instruction, Algorithm)


def caches(target: Target) -> tuple[int, int]:
    """The bytes of the two nearest levels of memory."""
    return target.caches[:2] if isinstance(target, CpuTarget) else (48 << 10, target.max_shared_bytes)


def cores(target: Target) -> int:
    return target.multiprocessors if isinstance(target, CudaTarget) else target.threads


def over(nbytes: float, cache: int) -> float:
    return log2(nbytes / cache + 1 / 256) / 4


def aliasing(stride_bytes: int) -> float:
    """Rows a large power of two apart fall in few cache sets."""
    return max(0.0, log2(math.gcd(stride_bytes, WAY_BYTES) / LINE_BYTES)) / 6 if stride_bytes else 0.0


def imbalance(jobs: int, count: int) -> float:
    """The busiest core's work over the mean."""
    return log2(-(-jobs // count) * count / jobs)


@functools.lru_cache(maxsize=8192)
def cut(size: int, piece: int) -> Cut:
    pieces = -(-size // piece)
    return Cut(log2(size) / 4 - 1, log2(pieces) / 3, 3 * (1 - size / (pieces * piece)), pieces == 1, size % piece > 0)


def cuts(size: int) -> Describe:
    """For a decision whose options are the sizes of pieces."""
    return functools.partial(_cut_alone, size)


def _cut_alone(size: int, piece: int) -> tuple[Cut]:
    return (cut(size, max(1, piece)),)


def jobs(count: int, points: float, target: Target, threads: int = 1, others: float = 0) -> Jobs:
    share = cores(target)
    return Jobs(
        log2(count / share) / 3, imbalance(count, share), log2(points / count) / 5 - 3, log2(threads) / 4, others
    )


def touched_bytes(access: Access, counts: Mapping[str, int]) -> int:
    """When each axis takes `counts[axis]` consecutive values."""
    total = access.itemsize
    for size, terms in zip(access.buffer.shape, access.dims, strict=True):
        length = 1
        for axis, step in terms:
            length += abs(step) * (counts.get(axis, 1) - 1)
        total *= length if length < size else size
    return total


@functools.lru_cache(maxsize=4096)
def axis(stage: Stage, name: str, size: int, constants: frozenset[str], lanes: int) -> Axis:
    """`size` is the axis's extent in the nest, and `constants` names the buffers that are known ahead of the calls."""
    uses = pattern(stage)
    moving = [read for read in uses.reads if name in read.strides and read.rate == 1]
    still = [read for read in uses.reads if name not in read.strides and read.rate == 1]
    strided = [read.buffer.name in constants for read in moving if read.strides[name] != 1]
    windows = [dict(dim)[name] for read in moving for dim in read.dims if len(dim) > 1 and name in dict(dim)]
    sides = {True: 1, False: 1}
    for other in stage.axes:
        if other.name != name and other.name in uses.reused:
            sides[all(other.name in read.strides for read in moving)] *= other.extent
    write = uses.write.strides.get(name, 0)
    return Axis(
        reduces=any(own.name == name for own in stage.reduce_axes),
        is_reused=name in uses.reused,
        write_is_adjacent=write == 1,
        write_stride=log2(1 + abs(write)) / 8,
        adjacent_reads=min(2, len(moving) - len(strided)),
        strided_reads=min(2, strided.count(False)),
        strided_constants=min(2, strided.count(True)),
        moves_a_constant=any(read.buffer.name in constants for read in moving),
        share_of_operands=sum(r.buffer.size for r in moving) / max(1, sum(r.buffer.size for r in uses.reads)),
        in_window=bool(windows),
        window_step=log2(max([1, *map(abs, windows)])),
        lane_fill=3 * size / (-(-size // lanes) * lanes) - 2,
        vectors=log2(size / lanes) / 3,
        aliasing=max([0.0, *(aliasing(read.itemsize * abs(read.strides[name])) for read in moving)]),
        own_side=log2(sides[True]) / 5,
        other_side=log2(sides[False]) / 5,
        reduction_is_adjacent=any(read.strides.get(own.name) == 1 for read in still for own in stage.reduce_axes),
    )
