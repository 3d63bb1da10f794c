"""Putting an intrinsic in place of a register tile's innermost loops."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from rlsched.errors import ScheduleError, suggest
from rlsched.ir.dtypes import holds
from rlsched.ir.expr import Call, Expr, Var, cast, narrowest
from rlsched.ir.stage import REDUCERS, Stage
from rlsched.schedule.state import UNROLLED, VECTOR, Nest, Schedule
from rlsched.schedule.tensor_cores import fitted
from rlsched.schedule.tile import group_cut, tile_cuts
from rlsched.targets import INTRINSICS, Intrinsic
from rlsched.targets.tensor_cores import TENSOR_CORES


class Match(NamedTuple):
    """The position of the loop for each of the intrinsic's axes, and the stage's value for each of its operands."""

    loops: Mapping[Var, int]
    operands: tuple[Expr, ...]


@functools.lru_cache(maxsize=4096)
def operands_for(stage: Stage, intrinsic: Intrinsic, axes: tuple[str, ...]) -> tuple[Expr, ...] | str:
    """Or why the stage does not compute what the intrinsic does. `axes` stand for the intrinsic's, in their order."""
    term, dtype = stage.term, intrinsic.stage.values[0].dtype
    is_product = isinstance(term, Call) and term.op == "mul" and term.dtype == dtype
    if not (is_product and isinstance(term, Call) and stage.reducer == REDUCERS["sum"](stage.values[0].dtype)):
        return f"it is not a sum of products in {dtype}"
    sides, theirs = list(map(narrowest, term.args)), dict(zip(axes, intrinsic.stage.all_axes, strict=True))
    wanted = " and ".join(own.dtype for own in intrinsic.operands)
    reason = f"its operands are {sides[0].dtype} and {sides[1].dtype}, which do not fit {wanted}"
    for pairs in (list(zip(order, intrinsic.operands, strict=True)) for order in (sides, sides[::-1])):
        if all(holds(own.dtype, side.dtype) for side, own in pairs):
            if all({theirs[var.name] for var in side.vars if var.name in theirs} <= own.vars for side, own in pairs):
                return tuple(cast(side, own.dtype) for side, own in pairs)
            reason = "an operand changes along a loop in which the intrinsic's stays the same; reorder the tile"
    return reason


@functools.lru_cache(maxsize=4096)
def match(nest: Nest, intrinsic: Intrinsic) -> Match | str:
    """Or why the nest's loops do not fit."""
    loops, (*_, depth), rank = nest.loops, intrinsic.stage.all_axes, len(intrinsic.stage.axes)
    reducing = [position for position, loop in enumerate(loops) if loop.reduces]
    if not reducing:
        return "it is not a reduction"
    if loops[-1].kind is not VECTOR or reducing[-1] >= len(loops) - rank:
        return f"it must end in {'an unrolled loop and ' * (rank - 1)}a vector loop, over spatial axes"
    positions = dict(zip(intrinsic.stage.all_axes, [*range(len(loops) - rank, len(loops)), reducing[-1]], strict=True))
    if reducing[-1] < tile_cuts(nest)[1] or loops[reducing[-1]].kind is not UNROLLED:
        return f"{loops[reducing[-1]].name} and the loops inside it must be unrolled"
    for axis, position in positions.items():
        loop, any_multiple = loops[position], "a multiple of " * (axis is not depth)
        if loop.extent % axis.extent or (axis is depth and loop.extent != depth.extent):
            return f"{loop.name} has {loop.extent} steps; split it by {any_multiple}{axis.extent}"
    axes = tuple(loops[position].axis for position in positions.values())
    if len({*axes}.intersection(axis.name for axis in nest.stage.all_axes)) < len(axes):
        return "each of its innermost loops must run along an axis of its own, and not a fused one"
    if any(loop.attached for loop in loops[reducing[-1] :]):
        return "another stage is computed inside the tile"
    if nest.stage.group and group_cut(nest) is None:
        return "the loops over one group of the sum must be whole, and innermost"
    operands = operands_for(nest.stage, intrinsic, axes)
    return operands if isinstance(operands, str) else Match(positions, operands)


def matched(nest: Nest) -> Match:
    """Of a nest that has an intrinsic. A later primitive may have changed its loops."""
    assert nest.intrinsic
    if isinstance(found := match(nest, nest.intrinsic), str):
        raise ScheduleError(f"cannot tensorize {nest.stage.name} with {nest.intrinsic.name}: {found}")
    return found


def covered(nest: Nest) -> dict[str, int]:
    """By the names of the loops, how many of their steps one instruction makes. A vector loop counts in lanes."""
    found = nest.intrinsic and match(nest, nest.intrinsic)
    return {nest.loops[at].name: axis.extent for axis, at in found.loops.items()} if isinstance(found, Match) else {}


def tensorize(schedule: Schedule, stage: str, intrinsic: str) -> Schedule:
    """Compute a register tile with an intrinsic, such as "avx512.vpdpbusd".

    The tile must start with an unrolled reduction loop of the intrinsic's depth, and end with loops that are multiples
    of its results: a vector loop, after an unrolled one if those are a matrix. Operands are gathered from any layout,
    and are fastest in the intrinsic's own. A CPU without the instruction computes the same with plain vectors.

    On a GPU, name a tensor core such as "mma.bf16". The tile then belongs to all the threads along thread.x.
    """
    if isinstance(intrinsic, str) and intrinsic in TENSOR_CORES:
        fitted(nest := schedule.nest(stage)._replace(intrinsic=None, tensor_core=TENSOR_CORES[intrinsic]))
        return schedule.after(("tensorize", stage, intrinsic), nest)
    if not isinstance(intrinsic, str) or intrinsic not in INTRINSICS:
        remedy = suggest(str(intrinsic), [*INTRINSICS, *TENSOR_CORES])
        raise ScheduleError(f"there is no intrinsic {intrinsic!r}; call register_intrinsic first, or {remedy}")
    matched(nest := schedule.nest(stage)._replace(intrinsic=INTRINSICS[intrinsic], tensor_core=None))
    return schedule.after(("tensorize", stage, intrinsic), nest)
