"""The primitive that replaces a stage by another algorithm for the same result."""

import functools
import json
from collections.abc import Callable, Sequence

from rlsched.errors import Error, ScheduleError, suggest
from rlsched.ir import serial
from rlsched.ir.buffer import Buffer
from rlsched.ir.expr import Expr, Load, Symbol, cast
from rlsched.ir.rewrite import rewrite_loads
from rlsched.ir.stage import Stage
from rlsched.schedule.rewrites.attention import attention
from rlsched.schedule.rewrites.col2im import col2im
from rlsched.schedule.rewrites.draft import Draft
from rlsched.schedule.rewrites.two_passes import two_passes
from rlsched.schedule.rewrites.winograd import winograd
from rlsched.schedule.stages import fresh_name, why_tied, with_stages
from rlsched.schedule.state import Dataflow, Schedule, plain_nest

# From a stage to its new value at its own axes, which may read the stages that it adds to the draft. None if it does
# not apply.
Algorithm = Callable[..., Expr | None]
ALGORITHMS: dict[str, Algorithm] = {
    "winograd": winograd,
    "col2im": col2im,
    "attention": attention,
    "two_passes": two_passes,
}
# The new stages, of which the last has the old one's output; and the flags.
_Replacement = tuple[tuple[Stage, ...], tuple[Buffer, ...]]


def why_not_rewritten(schedule: Schedule, stage: str) -> str | None:
    """What rules out every algorithm."""
    nest = schedule.nest(stage)
    if len(nest.stage.outputs) > 1 or nest.stage.epilogue is not None:
        return "it has several outputs or an epilogue; rewrite a stage before merging another into it"
    if any(schedule.nests[own.name].host for own in _upstream(schedule.flow, [nest.stage])):
        return "it depends on a stage that takes part in a compute_at; rewrite it first"
    return why_tied(nest)


def rewrite(schedule: Schedule, stage: str, algorithm: str | Algorithm, *sizes: int) -> Schedule:
    """Compute a stage in another way: by one of `ALGORITHMS`, or by a function. "winograd" takes its tile's side.

    The stage becomes elementwise, and new stages before it, named `<stage>_<part>`, do the work. Producers that nothing
    reads any more are removed. A function's stages go into the trace as data, so a replay does not need it.
    """
    if reason := why_not_rewritten(schedule, stage):
        raise ScheduleError(f"cannot rewrite {stage}: {reason}")
    old, flow = schedule.nests[stage].stage, schedule.flow
    if callable(algorithm):
        if (text := encoded(flow, old, algorithm, *sizes)) is None:
            raise ScheduleError(f"cannot rewrite {stage}: {getattr(algorithm, '__name__', algorithm)} does not apply")
        algorithm, sizes = text, ()
    elif not isinstance(algorithm, str) or not (algorithm in ALGORITHMS or algorithm.startswith("{")):
        raise ScheduleError(f"there is no rewrite {algorithm!r}; {suggest(str(algorithm), ALGORITHMS)}")
    elif len(sizes) != (algorithm == "winograd") or any(type(size) is not int for size in sizes):
        raise ScheduleError(f'cannot rewrite {stage} with the sizes {sizes}: only "winograd" takes one, its tile')
    if not (found := _replacement(flow, schedule.workload.inputs, old, algorithm, sizes)):
        raise ScheduleError(f"cannot rewrite {stage}: its index expressions do not fit {algorithm}{[*sizes] or ''}")
    stages, flags = found
    if flags and schedule.workload.updates:
        raise ScheduleError(f"cannot rewrite {stage}: a kernel that writes to its inputs cannot fall back")
    flags += schedule.rewritten.flags
    flow = _without_dead(with_stages(flow, {old: stages}), schedule.workload.stored.union(flags))
    result = schedule.rewired(("rewrite", stage, algorithm, *sizes), flow, plain_nest(stages[-1]))
    added = schedule.rewritten.stages.union(own.name for own in stages[:-1])
    return result.but(rewritten=schedule.rewritten._replace(stages=added, flags=flags))


def _upstream(flow: Dataflow, stages: Sequence[Stage]) -> set[Stage]:
    found, waiting = set(stages), list(stages)
    for stage in waiting:
        fresh = {own for buffer in stage.inputs if (own := flow.producer.get(buffer))} - found
        found |= fresh
        waiting += fresh
    return found


@functools.lru_cache(maxsize=256)
def _without_dead(flow: Dataflow, kept: frozenset[Buffer]) -> Dataflow:
    live = _upstream(flow, [stage for stage in flow.stages if not kept.isdisjoint(stage.outputs)])
    return Dataflow(tuple(stage for stage in flow.stages if stage in live))


@functools.lru_cache(maxsize=256)
def watching(flow: Dataflow, flags: tuple[Buffer, ...], stored: frozenset[Buffer]) -> frozenset[str]:
    """The stages that serve the flags alone."""
    return frozenset(flow.order.keys() - _without_dead(flow, stored).order.keys()) if flags else frozenset()


@functools.lru_cache(maxsize=256)
def _replacement(
    flow: Dataflow, inputs: tuple[Buffer, ...], stage: Stage, algorithm: str, sizes: tuple[int, ...]
) -> _Replacement | None:
    if algorithm in ALGORITHMS:
        return _drafted(flow, stage, ALGORITHMS[algorithm], sizes)
    earlier = [*inputs, *(buffer for own in flow.stages[: flow.order[stage.name]] for buffer in own.outputs)]
    try:
        return _decoded(flow, stage, {buffer.name: buffer for buffer in earlier}, algorithm)
    except (Error, LookupError, TypeError, ValueError) as error:
        raise ScheduleError(f"the stages that are to replace {stage.name} do not fit it ({error!r})") from error


def _drafted(flow: Dataflow, stage: Stage, algorithm: Algorithm, sizes: Sequence[int]) -> _Replacement | None:
    if (value := algorithm(stage, draft := Draft(flow, stage), *sizes)) is None:
        return None
    if not isinstance(value, Expr) or any(not isinstance(own, Symbol) for own in value.vars.difference(stage.axes)):
        raise Error(f"the rewrite {algorithm} returned {value!r}; return None, or an expression in the stage's axes")
    last = Stage.elementwise(stage.outputs[0], stage.axes, cast(value, stage.outputs[0].dtype))
    return (*draft.stages, last), tuple(draft.flags)


def encoded(flow: Dataflow, stage: Stage, algorithm: Algorithm, *sizes: int) -> str | None:
    """What a function would replace the stage by, as JSON. None if it does not apply."""
    if not (found := _drafted(flow, stage, algorithm, sizes)):
        return None
    stages, flags = found
    made = [own.outputs[0] for own in stages]
    reads = list(dict.fromkeys(buffer for own in stages for buffer in own.inputs if buffer not in made))
    return json.dumps({"reads": [buffer.name for buffer in reads], **serial.encode(reads, stages, flags)})


def _decoded(flow: Dataflow, stage: Stage, earlier: dict[str, Buffer], text: str) -> _Replacement:
    reads, stages, flags = serial.decode(data := json.loads(text))
    buffers = {own: earlier[name] for own, name in zip(reads, data["reads"], strict=True)}
    result = []
    for number, own in enumerate(stages):
        (output,) = own.outputs
        value = rewrite_loads(own.values[0], lambda load: Load(buffers[load.buffer], load.indices, load.mask))
        name = fresh_name(flow, f"{stage.name}_{number}")
        buffers[output] = stage.outputs[0] if own is stages[-1] else Buffer.dense(name, output.dims, output.dtype)
        result.append(Stage((buffers[output],), own.axes, (value,), own.reduce_axes, own.reducer, None))
    if not result or any(flag.shape for flag in flags):
        raise ValueError("a flag is no scalar, or there is no stage")
    if any((old.dims, old.dtype) != (new.dims, new.dtype) for old, new in buffers.items()):
        raise ValueError("a tensor has another shape or dtype")
    return tuple(result), tuple(buffers[flag] for flag in flags)
