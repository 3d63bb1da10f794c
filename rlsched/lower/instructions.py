"""Lowering a tensorized tile: to instructions, or to their own descriptions where the CPU lacks them."""

import itertools
from collections.abc import Mapping, Sequence

from rlsched.ir.buffer import Buffer
from rlsched.ir.expr import FALSE, ZERO, Expr, Load, Var, affine, all_of, const
from rlsched.ir.rewrite import rewrite_loads, substitute, substituter, zero_unless
from rlsched.lower.guards import Guards
from rlsched.lower.program import Body, For, Instruction, Store, when
from rlsched.schedule.state import SERIAL, UNROLLED, VECTOR
from rlsched.targets import CpuTarget, Intrinsic, Target

_MOST_UNROLLED = 4  # steps of a description's loop


def instructions(
    intrinsic: Intrinsic, loops: Mapping[Var, Var], values: Sequence[Expr], guards: Guards, target: Target
) -> Body:
    """`loops` has the variable for each of the intrinsic's axes. `values` are the accumulator and the two operands.

    An operand is zero wherever a guard fails, so a tail adds nothing.
    """
    axes, (place, *operands) = intrinsic.stage.all_axes, values
    is_native = isinstance(target, CpuTarget) and intrinsic.runs_on(target)
    elements = [intrinsic.stage.target, *intrinsic.operands]
    lanes = tuple(Var("lane", element.buffer.size) for element in elements)
    inner = [guard for guard in guards if not guard.vars.isdisjoint(loops.values())]
    for n, own in enumerate(intrinsic.operands):
        others = {loops[axis] for axis in axes if axis not in own.vars}
        mask = all_of(guard for guard in inner if guard.vars.isdisjoint(others))
        operands[n] = zero_unless(operands[n], mask)
    body: Body = ()
    renamed = _own_loops(intrinsic)
    for corner in itertools.product(*(range(0, loops[axis].extent, axis.extent) for axis in axes)):
        starts = dict(zip(axes, corner, strict=True))
        if all_of(map(substituter({loops[axis]: renamed[axis] + starts[axis] for axis in axes}), inner)) is FALSE:
            continue
        total, *given = (
            substitute(value, {loops[axis]: _along(axis, element, lane) + starts[axis] for axis in axes})
            for value, element, lane in zip([place, *operands], elements, lanes, strict=True)
        )
        assert isinstance(total, Load)
        instruction = Instruction(intrinsic, total, tuple(given), lanes)
        body += (instruction,) if is_native else _described(instruction)
    return when(all_of(guard for guard in guards if guard not in inner), body)


def _own_loops(intrinsic: Intrinsic) -> dict[Var, Var]:
    return {axis: Var(f"intrinsic.{axis.name}", axis.extent) for axis in intrinsic.stage.all_axes}


def _along(axis: Var, element: Load, lane: Var) -> Expr:
    """The axis's value at each lane of the vector that holds the element's buffer."""
    digits = [digit for digit in element.buffer.layout if element.indices[digit.dim] is axis]
    return affine([(lane // digit.stride % digit.extent, digit.block) for digit in digits]) if digits else ZERO


def _described(instruction: Instruction) -> Body:
    """The intrinsic's own stage, which reads the lanes that the instruction would have been given."""
    intrinsic, place, operands, (first, *lanes) = instruction
    stage = intrinsic.stage
    rename = substituter(renamed := _own_loops(intrinsic))

    def in_lane(value: Expr, lane: Var, element: Load) -> Expr:
        return substitute(value, {lane: rename(element.buffer.offset(element.indices))})

    given: dict[Buffer, Expr] = dict(
        zip(intrinsic.computes.inputs, map(in_lane, operands, lanes, intrinsic.operands), strict=True)
    )
    total = in_lane(place, first, stage.target)
    assert isinstance(total, Load)
    *rows, columns, depth = renamed.values()
    body: Body = (Store(total, total + rewrite_loads(stage.values[0], lambda load: given[load.buffer])),)
    body = (For(columns, const(columns.extent), VECTOR, body),)
    for var in (*rows, depth):
        body = (For(var, const(var.extent), UNROLLED if var.extent <= _MOST_UNROLLED else SERIAL, body),)
    return body
