"""Primitives that add stages to the graph or merge them."""

import functools
from collections.abc import Sequence

from rlsched.errors import ScheduleError, suggest
from rlsched.ir.buffer import Buffer
from rlsched.ir.dtypes import DTYPES, holds, is_float
from rlsched.ir.expr import LARGE_INDEX, TRUE, ZERO, Call, Expr, Hole, Load, Var, cast, select
from rlsched.ir.rewrite import children, fill, masked, nodes, rewrite, rewrite_loads, substitute, zero_unless
from rlsched.ir.sizes import axis_of, length_of
from rlsched.ir.stage import Stage, make_axes
from rlsched.schedule.placement import transform_layout, why_too_large
from rlsched.schedule.state import Dataflow, Nest, Schedule, plain_nest

# Expressions are walked recursively, so merging stages must not make one deeper than Python's stack allows.
_MAX_DEPTH = 200
_TOO_DEEP = f"the merged expression would be more than {_MAX_DEPTH} operations deep; use compute_at"


def _depth(stage: Stage) -> int:
    return max(expr.depth for expr in (*stage.values, stage.epilogue) if expr is not None)


def with_stages(flow: Dataflow, changes: dict[Stage, Sequence[Stage]]) -> Dataflow:
    stages = list(flow.stages)
    for position in sorted([flow.order[stage.name] for stage in changes], reverse=True):
        stages[position : position + 1] = changes[stages[position]]
    return Dataflow(tuple(stages))


def fresh_name(flow: Dataflow, wanted: str) -> str:
    name, number = wanted, 1
    while name in flow.consumers:
        number += 1
        name = f"{wanted}{number}"
    return name


def why_tied(nest: Nest) -> str | None:
    if nest.stage.into:
        return f"{nest.stage.name} is a scatter, which writes in place; inline its producers into it"
    if nest.host is not None or any(loop.attached for loop in nest.loops):
        return f"{nest.stage.name} takes part in a compute_at; change the graph first"
    return None


def cache_read(
    schedule: Schedule, stage: str, buffer: str, packing: Sequence[Sequence[int]] = (), dtype: str | None = None
) -> Schedule:
    """Make `stage` read a copy of `buffer`, made by a new stage just before it, `<buffer>_copy` if that is free.

    `packing` is the copy's layout, as in `transform_layout`. With a wider `dtype`, or one that the stage rounds to,
    each element is converted only once.
    """
    reader = schedule.nest(stage).stage
    source = next((load.buffer for load in reader.loads if load.buffer.name == buffer), None)
    if source is None:
        raise ScheduleError(
            f"{stage} does not read {buffer!r}; {suggest(str(buffer), [b.name for b in reader.inputs])}"
        )
    producer = schedule.flow.producer.get(source)
    if producer is not None and schedule.nests[producer.name].host is not None:
        raise ScheduleError(f"cannot cache {buffer}: only parts of it exist at a time; cache_read before compute_at")
    if dtype is not None and not (dtype in DTYPES and dtype != "index" and can_cache_as(reader, source, dtype)):
        raise ScheduleError(f"cannot cache {buffer} as {dtype!r}: give a dtype that holds every {source.dtype}")
    flow, name = _cache_read(schedule.flow, reader, source, dtype or source.dtype)
    schedule = schedule.rewired(("cache_read", stage, buffer, *([(), dtype] if dtype else ())), flow)
    return transform_layout(schedule, name, packing) if packing else schedule


def can_cache_as(reader: Stage, source: Buffer, dtype: str) -> bool:
    """Whether the dtype holds the buffer's elements, or is a float that the stage rounds each of them to anyway."""
    if holds(dtype, source.dtype):
        return True
    roots = [own for own in (*reader.values, reader.epilogue) if own is not None]
    reads = {load for load in reader.loads if load.buffer is source}
    users = [node for node in nodes(roots) if not reads.isdisjoint(children(node))]
    is_rounded = all(isinstance(own, Call) and own.op == "cast" and own.dtype == dtype for own in users)
    return is_rounded and source.dtype == "float32" and is_float(dtype) and reads.isdisjoint(roots)


def copy_name(schedule: Schedule, buffer: str) -> str:
    """The name that `cache_read` would give its new stage."""
    return fresh_name(schedule.flow, f"{buffer}_copy")


@functools.lru_cache(maxsize=4096)
def _cache_read(flow: Dataflow, reader: Stage, source: Buffer, dtype: str) -> tuple[Dataflow, str]:
    copy = Buffer.dense(fresh_name(flow, f"{source.name}_copy"), source.dims, dtype)
    axes, exact = make_axes(source.dims), dict[Expr, Load]()  # values that equal an element of the copy

    def redirect(node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer is source:
            load = Load(copy, node.indices, node.mask)
        elif isinstance(node, Call) and node.op == "cast" and holds(node.dtype, source.dtype):
            if (found := exact.get(node.args[0])) is None:
                return node
            load = found
        else:
            return node
        exact[value := cast(load, node.dtype)] = load
        return value

    copier = Stage.elementwise(copy, axes, cast(source[axes], dtype))
    stages = [copier, reader.mapped(lambda expr: rewrite(expr, redirect))]
    return with_stages(flow, {reader: stages}), copy.name


def cache_write(schedule: Schedule, stage: str) -> Schedule:
    """Move a stage's work to a new stage just before it, `<stage>_local` if that is free, and copy from that.

    Both get plain loops. An epilogue stays with the copy.
    """
    nest = schedule.nest(stage)
    reason = why_tied(nest)
    if len(nest.stage.outputs) > 1:
        reason = "it has several outputs; rfactor with one part moves its work to a new stage"
    if reason:
        raise ScheduleError(f"cannot cache the writes of {stage}: {reason}")
    flow, copy = _cache_write(schedule.flow, nest.stage)
    return schedule.rewired(("cache_write", stage), flow, plain_nest(copy))


@functools.lru_cache(maxsize=4096)
def _cache_write(flow: Dataflow, stage: Stage) -> tuple[Dataflow, Stage]:
    (output,) = stage.outputs
    local = Buffer.dense(fresh_name(flow, f"{stage.name}_local"), output.dims, stage.values[0].dtype)
    work = Stage((local,), stage.axes, stage.values, stage.reduce_axes, stage.reducer, None)
    value = local[stage.axes] if stage.epilogue is None else fill(stage.epilogue, [local[stage.axes]])
    copy = Stage.elementwise(output, stage.axes, cast(value, output.dtype))
    return with_stages(flow, {stage: [work, copy]}), copy


def why_not_inline(schedule: Schedule, nest: Nest) -> str | None:
    if nest.stage.reducer:
        return "it is a reduction; use compute_at, or reverse_inline on its consumer"
    if schedule.is_output(nest.stage):
        return "it is an output, and must be stored; inline its producers into it instead"
    if _depth(nest.stage) + max(map(_depth, schedule.flow.consumers[nest.stage.name]), default=0) > _MAX_DEPTH:
        return _TOO_DEEP
    if any(nest.stage.index_size * c.index_size > LARGE_INDEX**2 for c in schedule.flow.consumers[nest.stage.name]):
        return "the merged indices would be too large; use compute_at"
    return why_tied(nest)


def inline(schedule: Schedule, stage: str) -> Schedule:
    """Remove an elementwise stage, and compute its value wherever it is read."""
    nest = schedule.nest(stage)
    if reason := why_not_inline(schedule, nest):
        raise ScheduleError(f"cannot inline {stage}: {reason}")
    producer = nest.stage

    def expand(load: Load) -> Expr:
        if load.buffer is not producer.outputs[0]:
            return load
        value = substitute(producer.values[0], dict(zip(producer.axes, load.indices, strict=True)))
        return zero_unless(value, load.mask)

    readers = schedule.flow.consumers[stage]
    changes: dict[Stage, Sequence[Stage]] = {r: [r.mapped(lambda e: rewrite_loads(e, expand))] for r in readers}
    for reader, (changed,) in changes.items():
        # Simplification can drop a read, which would change a region that was sized for the original reads.
        for load in set(reader.loads).difference(changed.loads):
            source = schedule.flow.producer.get(load.buffer)
            if source is not None and schedule.nests[source.name].host is not None:
                raise ScheduleError(f"cannot inline {stage}: it would change the region of {source.name}; inline first")
    return schedule.rewired(("inline", stage), with_stages(schedule.flow, {**changes, producer: []}))


def _long_axes(stage: Stage) -> list[Var]:
    return [axis for axis in stage.axes if axis.extent > 1]


def _read_at(consumer: Stage, producer: Stage) -> list[Expr] | None:
    """The consumer's axis for each of the producer's long ones, if it reads each element at one point of its own."""
    reads = [load for load in consumer.loads if load.buffer is producer.outputs[0]]
    if len(reads) != 1 or reads[0].mask is not TRUE:
        return None
    indices, own = [index for index in reads[0].indices if index is not ZERO], _long_axes(consumer)
    is_permutation = len(indices) == len(own) and set(indices) == set(own)
    lengths = [length_of(index) for index in indices if isinstance(index, Var)]
    return indices if is_permutation and lengths == list(map(length_of, _long_axes(producer))) else None


def reads_in_order(consumer: Stage, producer: Stage) -> bool:
    return _read_at(consumer, producer) == _long_axes(consumer)


def why_not_reverse_inline(schedule: Schedule, nest: Nest, into: Nest) -> str | None:
    consumer, producer = nest.stage, into.stage
    if consumer.reducer:
        return "it is a reduction; inline an elementwise producer, or use reverse_compute_at"
    if consumer not in schedule.flow.consumers[producer.name]:
        return f"it does not read {producer.name}; name the stage that makes one of its inputs"
    if len(producer.outputs) > 1:
        return f"{producer.name} has several outputs; use reverse_compute_at"
    if schedule.is_output(producer) or len(schedule.flow.consumers[producer.name]) > 1:
        return f"it is not the only use of {producer.name}, which must then be stored; merge the other readers first"
    if _read_at(consumer, producer) is None:
        return f"it does not read {producer.name} element for element; use compute_at"
    if producer.reducer and producer.epilogue is None and producer.values[0].dtype != producer.outputs[0].dtype:
        return f"{producer.name} is not stored in its accumulator's dtype; use compute_at"
    if (producer.epilogue is not None or not producer.reducer) and _depth(producer) + _depth(consumer) > _MAX_DEPTH:
        return _TOO_DEEP
    return why_tied(nest) or why_tied(into)


def reverse_inline(schedule: Schedule, stage: str, producer: str) -> Schedule:
    """Apply an elementwise stage to each finished result of its producer, while that is in registers.

    The merged stage has the consumer's name and shape, and the producer's loops. Where the two differ in the order of
    their axes, or by dimensions of size 1, it gets plain loops.
    """
    nest, into = schedule.nest(stage), schedule.nest(producer)
    if reason := why_not_reverse_inline(schedule, nest, into):
        raise ScheduleError(f"cannot merge {stage} into {producer}: {reason}")
    consumer, work = nest.stage, into.stage
    renamed: dict[Var, Expr] = dict.fromkeys(work.axes, ZERO)
    renamed.update(zip(_long_axes(work), _read_at(consumer, work) or (), strict=True))
    keeps_loops = work.axes == consumer.axes and reads_in_order(consumer, work)
    work, old = work.mapped(lambda expr: substitute(expr, renamed)), work

    def applied_to(result: Expr) -> Expr:
        return rewrite_loads(consumer.values[0], lambda load: result if load.buffer is work.outputs[0] else load)

    if work.reducer:
        epilogue = applied_to(Hole(0, work.outputs[0].dtype) if work.epilogue is None else work.epilogue)
        merged = Stage(consumer.outputs, consumer.axes, work.values, work.reduce_axes, work.reducer, epilogue)
    else:
        merged = Stage.elementwise(consumer.outputs[0], consumer.axes, applied_to(work.values[0]))
    flow = with_stages(schedule.flow, {old: [], consumer: [merged]})
    kept = (into if keeps_loops else plain_nest(merged))._replace(
        stage=merged, packing=nest.packing, padding=nest.padding
    )
    return schedule.rewired(("reverse_inline", stage, producer), flow, kept)


def rfactor(schedule: Schedule, stage: str, axis: str, parts: int) -> Schedule:
    """Cut a reduction axis into `parts` runs, whose results a new stage holds along a new first axis.

    The new stage is just before this one, named `<stage>_parts` if that is free. Both get plain loops.
    """
    nest = schedule.nest(stage)
    names = [var.name for var in nest.stage.reduce_axes]
    reason = why_tied(nest)
    if axis not in names:
        reason = f"it is not one of the reduction axes, {names}"
    elif type(parts) is not int or not 1 <= parts <= nest.extent_of(axis):
        reason = f"the number of parts must be from 1 to {nest.extent_of(axis)}"
    if reason:
        raise ScheduleError(f"cannot rfactor {stage}.{axis}: {reason}")
    flow, total = _rfactor(schedule.flow, nest.stage, names.index(axis), parts)
    if reason := why_too_large(plain_nest(flow.producer[total.inputs[0]])):
        raise ScheduleError(f"cannot rfactor {stage}.{axis}: {reason}")
    return schedule.rewired(("rfactor", stage, axis, parts), flow, plain_nest(total))


@functools.lru_cache(maxsize=4096)
def _rfactor(flow: Dataflow, stage: Stage, position: int, parts: int) -> tuple[Dataflow, Stage]:
    assert stage.reducer is not None
    old = stage.reduce_axes[position]
    run = axis_of(old.name, (length_of(old) + parts - 1) // parts)
    shape = (parts, *stage.outputs[0].dims)
    part, *axes = make_axes(shape)
    index = part * length_of(run) + run
    renamed = {**dict(zip(stage.axes, axes, strict=True)), old: index}
    inside = index < length_of(old)
    values = tuple(
        select(inside, masked(substitute(value, renamed), inside), identity)
        for value, identity in zip(stage.values, stage.reducer.identity, strict=True)
    )
    name = fresh_name(flow, f"{stage.name}_parts")
    buffers = tuple(Buffer.dense(f"{name}_{n}" if n else name, shape, v.dtype) for n, v in enumerate(values))
    reduce_axes = tuple(run if axis is old else axis for axis in stage.reduce_axes)
    partial = Stage(buffers, (part, *axes), values, reduce_axes, stage.reducer, None)
    over = make_axes([parts], reduces=True)
    terms = tuple(buffer[over + stage.axes] for buffer in buffers)
    total = Stage(stage.outputs, stage.axes, terms, over, stage.reducer, stage.epilogue)
    return with_stages(flow, {stage: [partial, total]}), total
