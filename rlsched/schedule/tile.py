"""What lowering will make of a nest: its accumulators and its storage. The verifiers count by the same functions."""

import functools
import math
from collections.abc import Sequence

from rlsched.ir.buffer import SHARED, Buffer, Digit, Packing, packed_layout
from rlsched.schedule.state import SERIAL, THREADS, UNROLLED, VECTOR, VIRTUAL, Kind, Loop, Nest, Schedule, note

# Rounding error grows with the length of a chain of additions into one float32 accumulator. A chain of this many,
# with chains of that many on top of it, stays within 1e-4.
MAX_CHAIN = 4096
MAX_OUTER_CHAIN = 1024
MAX_GROUP = 1024  # terms of a group that are added first, which must be within one chain


def tile_cuts(nest: Nest) -> tuple[int, int]:
    """Positions (run, tile) that cut the loops in three.

    The *tile* is the innermost unrolled and vector loops, and has one accumulator, in registers, for each point.
    The *run* is the reduction loops just outside it, through which those stay in registers. A reduction loop
    further out adds to partial results in memory. An elementwise stage has an empty run.
    """
    loops = nest.loops
    tile = len(loops)
    while tile:
        loop = loops[tile - 1]
        if not (loop.kind in (VECTOR, UNROLLED, VIRTUAL) or (loop.extent == 1 and loop.kind is SERIAL)):
            break
        tile -= 1
    run = tile
    while run:
        loop = loops[run - 1]
        if not (loop.reduces or loop.extent == 1) or not (loop.kind is SERIAL or loop.kind is UNROLLED):
            break
        run -= 1
    # Accumulators start at the first reduction loop, so that stages computed further out are in scope at the end.
    first = next((n for n in range(run, len(loops)) if loops[n].reduces), None)
    if first is not None:
        return first, max(first, tile)
    attached_depth = max([n + 1 for n, loop in enumerate(loops) if loop.attached], default=0)
    return max(tile, attached_depth), max(tile, attached_depth)


def group_cut(nest: Nest) -> int | None:
    """The position from which the loops run through exactly one group of a sum, whose terms can be added first."""
    group, loops = {axis.name: axis.extent for axis in nest.stage.group}, nest.loops
    fused = {name: {part.axis in group for part in parts} for name, parts in nest.derived if len(parts) > 1}
    axes = {*group, *(name for name, kinds in fused.items() if kinds == {True})}
    inside = [position for position, loop in enumerate(loops) if loop.axis in axes]
    if (
        not inside
        or any(axis.limit is not None for axis in nest.stage.group)
        or math.prod([loops[n].extent for n in inside]) != (size := math.prod(group.values()))
    ):
        return None
    run, tile = tile_cuts(nest)
    cut = min(inside[0], tile)
    is_alone = not any(
        loop.attached or (loop.reduces and loop.extent > 1 and loop.axis not in axes) for loop in loops[cut:]
    )
    is_fused = any(part.axis in axes and name not in axes for name, parts in nest.derived for part in parts)
    return cut if cut >= run and is_alone and not (is_fused or loops[-1].reduces) and size <= MAX_GROUP else None


def why_not_resumed(nest: Nest) -> str | None:
    """A reduction loop outside the run keeps partial results in the stage's output."""
    stage = nest.stage
    if not stage.reducer or stage.outputs[0].dtype == stage.reducer.identity[0].dtype or stage.epilogue is None:
        return None
    outside = [own for own in nest.loops[: tile_cuts(nest)[0]] if own.reduces and own.kind not in THREADS]
    if passes := [loop.name for loop in outside if loop.extent > 1]:
        return f"the dtype of {stage.name} cannot hold the partial results of {passes[0]}; apply cache_write"
    return None


def vector_width(extent: int, lanes: int) -> int:
    """The lanes of the registers that hold a vector loop: a power of two."""
    return min(lanes, 1 << (extent - 1).bit_length())


def storage_of(nest: Nest, output: Buffer) -> Buffer:
    """The buffer that holds one region of an intermediate."""
    if nest.stage.into or (output.varies and nest.host is None and not (nest.packing or nest.padding)):
        return output
    return _storage(output, nest.sizes, nest.scope, nest.packing, nest.padding)


@functools.lru_cache(maxsize=4096)
def _storage(output: Buffer, sizes: tuple[int, ...], scope: str, packing: Packing, padding: int) -> Buffer:
    return Buffer(output.name, sizes, output.dtype, scope, packed_layout(sizes, packing, padding))


def row_bytes(buffer: Buffer) -> int:
    """Of its innermost digit."""
    return buffer.layout[-1].extent * buffer.itemsize


def threads_of(nest: Nest) -> dict[Kind, int]:
    """The extent of each thread axis that it uses. Tensor cores take thread.x for the threads that share a tile."""
    bound = {loop.kind: loop.extent for loop in nest.loops if loop.kind in THREADS}
    return {Kind.THREAD_X: nest.tensor_core.threads, **bound} if nest.tensor_core else bound


def accumulators_of(nest: Nest) -> int:
    """The results of a tile that one GPU thread holds."""
    held = math.prod([loop.extent for loop in nest.loops[tile_cuts(nest)[1] :] if not loop.reduces])
    return held // (nest.tensor_core.threads if nest.tensor_core else 1)


def pipeline_of(schedule: Schedule, loop: Loop) -> int:
    """A loop's "pipeline" note if its attached stages can be fetched ahead, and else 0.

    They must be shared, elementwise and independent of one another.
    """
    if not (loop.attached and loop.kind is SERIAL and loop.extent > 1 and note(loop.notes, "pipeline")):
        return 0
    attached = schedule.attached(loop)
    written = {buffer for child in attached for buffer in child.stage.outputs}
    return max(1, note(loop.notes, "pipeline")) * all(
        child.scope == SHARED
        and not child.stage.reducer
        and written.isdisjoint(child.stage.inputs)
        and not any(own.attached for own in child.loops)
        for child in attached
    )


def ring_of(buffer: Buffer, pipeline: int) -> Buffer:
    """The buffers that a pipeline fills in turn, as one with a new last dimension. Each is aligned for vectors."""
    stride = buffer.elements + -buffer.elements % max(4, 16 // buffer.itemsize)
    turn = Digit(len(buffer.shape), 1, max(2, pipeline), stride)
    return Buffer(buffer.name, (*buffer.shape, turn.extent), buffer.dtype, buffer.scope, (turn, *buffer.layout))


def slice_buffers(nest: Nest) -> list[Buffer]:
    """The shared buffers in which a reduction along thread.y passes each row's tile to the first row of threads.

    The dimensions are the row, the tile's outer loops, the thread in the row, and the tile's innermost loop.
    """
    rows = [loop.extent for loop in nest.loops if loop.reduces and loop.kind is Kind.THREAD_Y and loop.extent > 1]
    if not rows:
        return []
    tile = [loop.extent for loop in nest.loops[tile_cuts(nest)[1] :] if not loop.reduces]
    row = math.prod([loop.extent for loop in nest.loops if loop.kind in (Kind.THREAD_X, Kind.THREAD_Z)])
    shape, work = (rows[0] - 1, *tile[:-1], row, *tile[-1:]), nest.stage
    pairs = zip(work.outputs, work.values, strict=True)
    return [Buffer.dense(f"{output.name}.slices", shape, value.dtype, SHARED) for output, value in pairs]


def exchange_slots(block: Sequence[int]) -> int:
    """The shared elements that a reduction across thread.x needs, in a block of this shape.

    Zero if each row lies within a warp, one for each warp if rows are whole warps, and else one for each thread.
    """
    across, threads = block[0], math.prod(block)
    return 0 if 32 % across == 0 else threads // 32 if across % 32 == 0 else threads
