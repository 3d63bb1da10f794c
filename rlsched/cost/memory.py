"""How a nest's loops move through memory. Approximate: it feeds features, never legality."""

import functools
from typing import NamedTuple

from rlsched.ir.buffer import GLOBAL, Buffer
from rlsched.ir.dtypes import DTYPE_BYTES
from rlsched.ir.stage import Stage
from rlsched.schedule import Schedule
from rlsched.schedule.access import Access, pattern
from rlsched.schedule.state import Loop, Nest
from rlsched.schedule.tile import storage_of


class Digit(NamedTuple):
    """The part of a loop that runs along one of the stage's own axes."""

    axis: str
    extent: float
    stride: float
    loop: Loop


class Stream(NamedTuple):
    """One access, in the buffer that really holds the data."""

    buffer: Buffer
    dims: tuple[tuple[int, tuple[tuple[str, int], ...]], ...]  # each dimension's size and axes, the adjacent one last
    strides: dict[str, int]
    row_bytes: int  # from one row to the next; 0 where tiles are packed whole


@functools.lru_cache(maxsize=512)
def digits(loops: tuple[Loop, ...], derived: tuple[tuple[str, tuple[Loop, ...]], ...]) -> tuple[Digit, ...]:
    """A nest's loops with fusions undone and unit loops left out, outermost first."""
    result = [Digit(loop.axis, loop.extent, loop.stride, loop) for loop in loops if loop.extent > 1]
    for name, parts in reversed(derived):
        expanded: list[Digit] = []
        for digit in result:
            if digit.axis != name:
                expanded.append(digit)
                continue
            below, pieces = 1.0, []
            for part in reversed(parts):
                lo, hi = max(below, digit.stride), min(below * part.extent, digit.stride * digit.extent)
                if hi > lo:
                    pieces.append(Digit(part.axis, hi / lo, part.stride * lo / below, digit.loop))
                below *= part.extent
            expanded += reversed(pieces)
        result = expanded
    return tuple(result)


def storages(schedule: Schedule, nest: Nest) -> tuple[Buffer, ...]:
    """The buffer behind each of the nest's reads, and last behind its write."""
    found = []
    for read in pattern(nest.stage).reads:
        source = schedule.flow.producer.get(read.buffer)
        found.append(read.buffer if source is None else storage_of(schedule.nests[source.name], read.buffer))
    return (*found, storage_of(nest, nest.stage.outputs[0]))


@functools.lru_cache(maxsize=512)
def streams(stage: Stage, buffers: tuple[Buffer, ...]) -> list[Stream]:
    uses = pattern(stage)
    return [_stream(access, buffer) for access, buffer in zip((*uses.reads, uses.write), buffers, strict=True)]


def _stream(access: Access, buffer: Buffer) -> Stream:
    finest = sorted([digit for digit in buffer.layout if digit.block == 1], key=lambda digit: -digit.stride)
    finest = [digit for digit in finest if buffer.shape[digit.dim] > 1 or access.dims[digit.dim]]
    strides: dict[str, int] = {}
    for digit in finest:
        for axis, step in access.dims[digit.dim]:
            strides[axis] = strides.get(axis, 0) + step * digit.stride
    if buffer is access.buffer:
        strides = access.strides
    is_packed = len(buffer.layout) > len(buffer.shape) or len(finest) < 2
    dims = tuple([(buffer.shape[digit.dim], access.dims[digit.dim]) for digit in finest])
    return Stream(buffer, dims, strides, 0 if is_packed else finest[-2].stride * DTYPE_BYTES[buffer.dtype])


def footprint(stream: Stream, counts: dict[str, float]) -> tuple[float, float]:
    """The rows touched, and the bytes in each, when each axis takes `counts[axis]` consecutive values."""
    rows = length = 1.0
    for size, terms in stream.dims:
        rows *= length
        length = 1.0
        for axis, step in terms:
            length += abs(step) * (counts.get(axis, 1) - 1)
        if length > size:
            length = size
    return rows, length * stream.buffer.itemsize


def is_scratch(stream: Stream) -> bool:
    return stream.buffer.scope != GLOBAL


def total_bytes(schedule: Schedule) -> int:
    workload = schedule.workload
    return sum([buffer.nbytes for buffer in workload.inputs + workload.outputs])
