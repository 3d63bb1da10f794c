"""Free scheduling: the primitives that could be tried next on a schedule, with no rule to guide them."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from rlsched.backends.cpu.self_test import usable_intrinsics, works
from rlsched.ir.buffer import LOCAL, SHARED
from rlsched.ir.dtypes import is_narrow
from rlsched.schedule import Schedule
from rlsched.schedule.decomposition import why_not_decompose
from rlsched.schedule.intrinsics import match
from rlsched.schedule.operands import operand_of
from rlsched.schedule.placement import aligning_padding, why_not_compute_at, why_not_swizzled
from rlsched.schedule.reverse_placement import moved_nests
from rlsched.schedule.rewrites.attention import attention_of
from rlsched.schedule.rewrites.col2im import spread_of
from rlsched.schedule.rewrites.winograd import convolution_of
from rlsched.schedule.state import BLOCKS, GPU_AXES, SERIAL, VECTOR, Nest, Step, note
from rlsched.schedule.tensor_cores import fit
from rlsched.space import facts
from rlsched.space.decisions import Topic
from rlsched.space.rules.cpu_marking import JOBS_PER_CORE, PREFETCH_DISTANCES
from rlsched.targets import CpuTarget, CudaTarget, Target
from rlsched.targets.tensor_cores import TENSOR_CORES

_FACTORS = (2, 3, 4, 6, 8, 16, 32, 64, 128, 256)
_UNROLL_BUDGETS = (0, 16, 64, 512)
_ON_A_LOOP = ("split", "fuse", "reorder", "decompose_reduction", "vectorize", "unroll", "parallel", "bind", "annotate")


class Offer(NamedTuple):
    """A step of a trace. `depth` runs from 0 for a nest's outermost loop towards 1, and `size` is any factor."""

    step: Step
    topic: Topic
    depth: float = 0.0
    size: int = 0


def offers(schedule: Schedule, target: Target) -> Iterator[Offer]:
    """Every primitive on every stage and loop, consumers first. Many are illegal, and the primitives say which."""
    for nest in reversed(list(schedule.nests.values())):
        yield from _on_loops(nest, target)
        yield from _on_stage(schedule, nest)
        if isinstance(target, CudaTarget) and not nest.tensor_core:
            yield from _tensor_cores(nest, target)
        if isinstance(target, CpuTarget) and not nest.intrinsic:
            yield from _instructions(nest, target)
        if isinstance(target, CpuTarget):
            yield from _rewrites(schedule, nest)
        if not schedule.is_output(nest.stage):
            yield from _layouts(nest, target)
            yield from _locations(schedule, nest, target)
    if isinstance(target, CpuTarget):
        yield from _on_schedule(schedule, target)


def describe(offer: Offer, schedule: Schedule, target: Target) -> tuple[tuple[float, ...], ...]:
    """The facts about the loop that an offer works on, if it has one."""
    name, stage, *arguments = offer.step
    if name not in _ON_A_LOOP or stage is None:
        return ()
    nest, named = schedule.nests[stage], arguments[0]
    position = nest.position(named[-1] if name == "reorder" else named[0] if name == "fuse" else named)
    loop, inside = nest.loops[position], nest.loops[position + 1 :]
    subject = facts.Subject(
        is_innermost=not inside,
        is_outermost=not position,
        becomes_innermost=name == "reorder" and offer.size == len(inside),
        is_marked=loop.kind is not SERIAL or bool(loop.notes),
        stride=math.log2(loop.stride) / 4,
        reduces_inside=any(own.reduces for own in (inside[offer.size :] if name == "reorder" else inside)),
        next_is_vector=bool(inside) and inside[0].kind is VECTOR,
    )
    cut = facts.cut(loop.extent, offer.size if name == "split" else target.lanes)
    if any(loop.axis == fused for fused, _ in nest.derived):
        return subject, cut
    return (
        subject,
        cut,
        facts.axis(nest.stage, loop.axis, nest.extent_of(loop.axis), schedule.constant_buffers(), target.lanes),
    )


def _on_schedule(schedule: Schedule, target: CpuTarget) -> Iterator[Offer]:
    """The annotations that postprocessing resolves."""
    if not note(schedule.notes, "parallel"):
        jobs = target.threads * JOBS_PER_CORE
        yield Offer(("annotate", None, None, "parallel", jobs), Topic.PARALLEL, 0.0, jobs)
    for budget in _UNROLL_BUDGETS if any(stage.reducer for stage in schedule.flow.stages) else ():
        if budget != note(schedule.notes, "unroll"):
            yield Offer(("annotate", None, None, "unroll", budget), Topic.UNROLL, 0.0, budget)


def _on_loops(nest: Nest, target: Target) -> Iterator[Offer]:
    stage, loops = nest.stage.name, nest.loops
    for position, loop in enumerate(loops):
        depth, name = position / len(loops), loop.name
        for factor in _FACTORS:
            if factor < loop.extent:
                yield Offer(("split", stage, name, (None, factor)), Topic.SPLIT, depth, factor)
        inner = [other.name for other in loops[position + 1 :]]
        if inner:
            yield Offer(("fuse", stage, (name, inner[0])), Topic.FUSE, depth)
        for count in range(1, len(inner) + 1):
            yield Offer(("reorder", stage, (*inner[:count], name)), Topic.ORDER, depth, count)
        if not why_not_decompose(nest, position):
            yield Offer(("decompose_reduction", stage, name), Topic.OTHER, depth)
        if loop.extent == 1:
            continue
        if not inner:
            yield Offer(("vectorize", stage, name), Topic.VECTOR_AXIS, depth, loop.extent)
        for unrolling in (None, 2, 4) if loop.kind is SERIAL else ():
            if (unrolling or 0) < loop.extent:
                yield Offer(("unroll", stage, name, unrolling), Topic.UNROLL, depth, unrolling or loop.extent)
        if target.kind == "cpu":
            yield Offer(("parallel", stage, name), Topic.PARALLEL, depth, loop.extent)
            if loop.reduces and loop.kind is SERIAL and loops[-1].kind is VECTOR and not note(loop.notes, "prefetch"):
                for distance in PREFETCH_DISTANCES[1:]:
                    yield Offer(("annotate", stage, name, "prefetch", distance), Topic.PREFETCH, depth, distance)
            continue
        for axis in GPU_AXES:
            topic = Topic.PARALLEL if axis in BLOCKS else Topic.THREADS
            yield Offer(("bind", stage, name, str(axis)), topic, depth, loop.extent)
        if loop.attached and not note(loop.notes, "pipeline"):
            yield Offer(("annotate", stage, name, "pipeline", 1), Topic.PIPELINE, depth)
            yield Offer(("annotate", stage, name, "pipeline", 3), Topic.PIPELINE, depth, 3)


def _on_stage(schedule: Schedule, nest: Nest) -> Iterator[Offer]:
    stage, work = nest.stage.name, nest.stage
    yield Offer(("inline", stage), Topic.INLINE)
    yield Offer(("cache_write", stage), Topic.CACHE_WRITE)
    for buffer in work.inputs:
        yield Offer(("cache_read", stage, buffer.name), Topic.CACHE_READ)
        if is_narrow(buffer.dtype) and not isinstance(found := operand_of(work, buffer.name), str):
            yield Offer(("cache_operand", stage, buffer.name, found[0].dtype), Topic.CACHE_READ, 1.0)
        if producer := schedule.flow.producer.get(buffer):
            yield Offer(("reverse_inline", stage, producer.name), Topic.INLINE, 1.0)
    for axis, parts in itertools.product(work.reduce_axes, (2, 4, 16)):
        yield Offer(("rfactor", stage, axis.name, parts), Topic.RFACTOR, 0.0, parts)


def _rewrites(schedule: Schedule, nest: Nest) -> Iterator[Offer]:
    for tile in found.tiles if (found := convolution_of(nest.stage)) else ():
        yield Offer(("rewrite", nest.stage.name, "winograd", tile), Topic.REWRITE, 0.0, tile)
    if spread_of(schedule.flow, nest.stage):
        yield Offer(("rewrite", nest.stage.name, "col2im"), Topic.REWRITE, 0.5)
    if nest.stage.name not in schedule.rewritten.stages and attention_of(schedule.flow, nest.stage):
        yield Offer(("rewrite", nest.stage.name, "attention"), Topic.REWRITE, 1.0)


def _instructions(nest: Nest, target: CpuTarget) -> Iterator[Offer]:
    for own in usable_intrinsics(target) if nest.loops[-1].kind is VECTOR else ():
        if not isinstance(match(nest, own), str) and works(own, target):
            yield Offer(("tensorize", nest.stage.name, own.name), Topic.INSTRUCTION, 1.0, own.stage.points)


def _tensor_cores(nest: Nest, target: CudaTarget) -> Iterator[Offer]:
    for own in TENSOR_CORES.values() if nest.loops[-1].kind is VECTOR else ():
        if own.runs_on(target) and not isinstance(fit(nest, own), str):
            yield Offer(("tensorize", nest.stage.name, own.name), Topic.INSTRUCTION, 1.0, own.rows * own.depth)


def _layouts(nest: Nest, target: Target) -> Iterator[Offer]:
    stage, plain = nest.stage.name, [(dim, 1) for dim in range(len(nest.sizes))]
    if not (nest.is_swizzled or why_not_swizzled(nest)):
        yield Offer(("swizzle", stage), Topic.LAYOUT, 1.0)
    if not nest.packing and len(plain) > 1:
        yield Offer(("transform_layout", stage, plain, target.lanes), Topic.LAYOUT)
        for (dim, _), block in itertools.product(plain, (1, target.lanes, 4 * target.lanes)):
            if block < nest.sizes[dim] and (block > 1 or dim < len(plain) - 1):
                packing = [(dim, block)] * (block > 1) + sorted(plain, key=lambda digit: digit[0] == dim)
                yield Offer(("transform_layout", stage, packing), Topic.LAYOUT, dim / len(plain), block)
    # Rows that start on a vector, and rows that fall in different banks of a GPU or different sets of a cache.
    staggered = (32, 1) if target.kind == "cuda" else (2 * target.lanes, target.lanes)
    for (dim, _), (factor, offset) in itertools.product(plain, ((target.lanes, 0), staggered)):
        if nest.sizes[dim] > 1 and aligning_padding(nest, dim, factor, offset) not in (None, nest.padding):
            yield Offer(("storage_align", stage, dim, factor, offset), Topic.LAYOUT, dim / len(plain), factor)


def _locations(schedule: Schedule, nest: Nest, target: Target) -> Iterator[Offer]:
    """The stage inside a consumer's loops, and its consumer inside the stage's own."""
    stage, consumers = nest.stage.name, schedule.flow.consumers[nest.stage.name]
    if not consumers:
        return
    reader = schedule.nests[consumers[-1].name]
    step: Step
    for depth, loop in enumerate(nest.loops, 1):
        if not isinstance(moved_nests(schedule, reader, nest, depth), str):
            step = ("reverse_compute_at", reader.stage.name, stage, loop.name)
            yield Offer(step, Topic.LOCATION, depth / len(nest.loops), 2)
    for host in (reader, *(outer for outer, _ in schedule.hosts(reader))):
        for (depth, loop), scope in itertools.product(enumerate(host.loops, 1), (LOCAL, SHARED)):
            if (scope == LOCAL or target.kind == "cuda") and not why_not_compute_at(schedule, nest, host, depth, scope):
                step = ("compute_at", stage, host.stage.name, loop.name, scope)
                yield Offer(step, Topic.LOCATION, depth / len(host.loops), scope == SHARED)
