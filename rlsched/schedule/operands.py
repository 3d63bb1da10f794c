"""Giving a product's operand a stage of its own, so that it is expanded once for many rows."""

import functools

from rlsched.errors import ScheduleError
from rlsched.ir.buffer import Buffer
from rlsched.ir.dtypes import DTYPES, holds
from rlsched.ir.expr import Call, Expr, cast, const, narrowest
from rlsched.ir.rewrite import loads, substitute
from rlsched.ir.sizes import length_of
from rlsched.ir.stage import Stage, make_axes
from rlsched.schedule.stages import fresh_name, with_stages
from rlsched.schedule.state import Dataflow, Schedule


@functools.lru_cache(maxsize=1024)
def operand_of(stage: Stage, buffer: str) -> tuple[Expr, Expr] | str:
    """The side of a product that reads the buffer, with any group's scale, and the other side. Or why there is none."""
    term = stage.term
    if not (stage.reducer and len(stage.values) == 1 and isinstance(term, Call) and term.op == "mul"):
        return "it does not reduce a product"
    reading = [any(load.buffer.name == buffer for load in loads([side])) for side in term.args]
    if sum(reading) != 1:
        return f"exactly one side of its product must read {buffer!r}"
    side, other = term.args if reading[0] else term.args[::-1]
    if not stage.group:
        return side, other
    _, scale, offset = stage.values[0].fields[1]
    if term.dtype != "float32" or offset is not const(0, "float32") or not scale.vars <= side.vars:
        return "the scale of its groups does not belong to that side alone"
    return side * scale, other


def operand_name(schedule: Schedule, buffer: str) -> str:
    """The name that `cache_operand` would give its new stage."""
    return fresh_name(schedule.flow, f"{buffer}_operand")


def cache_operand(schedule: Schedule, stage: str, buffer: str, dtype: str) -> Schedule:
    """Compute the side of a product that reads `buffer` in a new stage, `<buffer>_operand` if that is free.

    It is stored in `dtype`. The new stage's axes are those of the product that the side depends on.
    """
    nest = schedule.nest(stage)
    found = operand_of(nest.stage, buffer) if isinstance(buffer, str) else "a buffer's name is a string"
    if not isinstance(found, str) and not (
        dtype in DTYPES and dtype != "index" and holds(dtype, narrowest(found[0]).dtype)
    ):
        found = f"{dtype!r} does not hold every {narrowest(found[0]).dtype}"
    if any(loop.attached for loop in nest.loops) or any(
        (source := schedule.nests.get(own.name)) and source.host for own in nest.stage.inputs
    ):
        found = "a stage that it reads is computed inside a loop; change the graph first"
    if isinstance(found, str):
        raise ScheduleError(f"cannot cache an operand of {stage}: {found}")
    flow = _cached(schedule.flow, nest.stage, *found, operand_name(schedule, buffer), dtype)
    return schedule.rewired(("cache_operand", stage, buffer, dtype), flow)


@functools.lru_cache(maxsize=1024)
def _cached(flow: Dataflow, stage: Stage, side: Expr, other: Expr, name: str, dtype: str) -> Dataflow:
    used = [axis for axis in stage.all_axes if axis in side.vars]
    operand = Buffer.dense(name, list(map(length_of, used)), dtype)
    axes = make_axes(operand.dims)
    maker = Stage.elementwise(operand, axes, cast(substitute(side, dict(zip(used, axes, strict=True))), dtype))
    value = other * cast(operand[used], side.dtype)
    product = Stage(stage.outputs, stage.axes, (value,), stage.reduce_axes, stage.reducer, stage.epilogue)
    return with_stages(flow, {stage: [maker, product]})
