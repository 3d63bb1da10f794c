"""What a nest must be like for a GPU's tensor cores to compute its tile. The verifier and lowering both ask here."""

import functools
import math
from typing import NamedTuple

from rlsched.errors import ScheduleError
from rlsched.ir.arithmetic import whole_range
from rlsched.ir.buffer import SHARED
from rlsched.ir.dtypes import holds, is_integer, whole_numbers, wide
from rlsched.ir.expr import TRUE, Call, Expr, Load, Var, cast, const, narrowest, terms_of
from rlsched.ir.rewrite import loads, substitute
from rlsched.ir.sizes import length_of
from rlsched.ir.stage import REDUCERS, Stage
from rlsched.schedule.bounds import inner_loops, spans
from rlsched.schedule.decomposition import init_position
from rlsched.schedule.state import THREADS, UNROLLED, VECTOR, Kind, Loop, Nest, Schedule, note
from rlsched.schedule.tile import group_cut, pipeline_of, storage_of, tile_cuts
from rlsched.schedule.triangles import diagonal_of
from rlsched.targets.tensor_cores import TensorCore


class Fit(NamedTuple):
    """The position of the loop through one instruction's depth, and the stage's value for each operand."""

    depth: int
    a: Expr
    b: Expr


class Descriptor(NamedTuple):
    """How wgmma finds an operand in shared memory: in swizzled rows that run along the depth, or else across it."""

    runs_across: bool
    row_bytes: int
    panel_bytes: int  # from the end of a row to where it goes on


def _is_exact_in(dtype: str, side: Expr) -> bool:
    if holds(dtype, side.dtype):
        return True
    whole = side.args[0] if isinstance(side, Call) and side.op == "cast" else side
    if not is_integer(whole.dtype):
        return False
    (low, high), (least, most) = whole_numbers(dtype), whole_range(whole)
    return low <= least and most <= high


@functools.lru_cache(maxsize=4096)
def operands_of(
    stage: Stage, core: TensorCore, rows: frozenset[str], columns: frozenset[str]
) -> tuple[Expr, Expr] | str:
    """The values of `a` and `b`, where these axes run down the tile and across it. Or why there are none."""
    term, dtype = stage.term if stage.group else diagonal_of(stage)[1], wide(core.a)
    is_sum = stage.reducer is not None and stage.reducer == REDUCERS["sum"](stage.values[0].dtype)
    if not (is_sum and isinstance(term, Call) and term.op == "mul" and term.dtype == dtype):
        return f"it is not a sum of products in {dtype}"
    sides = list(map(narrowest, term.args))
    for a, b in (sides, sides[::-1]):
        if columns.isdisjoint(var.name for var in a.vars) and rows.isdisjoint(var.name for var in b.vars):
            if _is_exact_in(core.a, a) and _is_exact_in(core.b, b):
                return cast(a, core.a), cast(b, core.b)
            return f"its operands are {a.dtype} and {b.dtype}, which do not fit {core.a} and {core.b}"
    return "one operand must stay the same along the tile's rows, and the other along its columns; reorder the tile"


def _axes_under(nest: Nest, axis: str) -> frozenset[str]:
    parts = dict(nest.derived).get(axis)
    return frozenset([axis]) if parts is None else frozenset().union(*[_axes_under(nest, own.axis) for own in parts])


@functools.lru_cache(maxsize=4096)
def fit(nest: Nest, core: TensorCore) -> Fit | str:
    """Or why the nest's loops do not fit."""
    loops, (run, tile) = nest.loops, tile_cuts(nest)
    reducing = [position for position, loop in enumerate(loops) if loop.reduces]
    if not reducing:
        return "it is not a reduction"
    if nest.host is not None and (nest.scope != SHARED or core.is_asynchronous):
        return 'inside another stage, it needs mma and the scope "shared", as a warp holds its results together'
    depth = reducing[-1]
    if depth >= len(loops) - 2 or (loops[-2].kind, loops[-1].kind) != (UNROLLED, VECTOR):
        return "it must end in an unrolled loop and a vector loop, over spatial axes"
    *_, rows, columns = loops
    if depth < tile or loops[depth].kind is not UNROLLED or loops[depth].extent != core.depth:
        return f"{loops[depth].name} must have {core.depth} steps, and be unrolled with the loops inside it"
    if rows.extent % core.rows:
        return f"{rows.name} has {rows.extent} steps; split it by a multiple of {core.rows}"
    if not core.takes_columns(columns.extent):
        return f"{columns.name} has {columns.extent} steps; split it by 8, or by a multiple of 16 up to 256"
    if (width := note(columns.notes, "write_width", 2)) not in (2, 4, 8) or columns.extent % (4 * width):
        return f"write_width must be 2, 4 or 8, and divide a quarter of {columns.name}"
    if any(loop.attached for loop in loops[depth:]):
        return "another stage is computed inside the tile"
    if any(loop.kind is Kind.THREAD_X for loop in loops):
        return f"thread.x is for the {core.threads} threads that share a tile; bind the tiles to thread.y"
    if reducing[0] < run or init_position(nest) is not None or any(loops[n].kind in THREADS for n in reducing):
        return "its reduction loops must all be just outside the tile; to share them out, apply rfactor"
    if nest.stage.group and (group_cut(nest) is None or core.is_asynchronous):
        return "a sum of groups needs mma, with the loops over one group whole and innermost"
    found = operands_of(nest.stage, core, _axes_under(nest, rows.axis), _axes_under(nest, columns.axis))
    return found if isinstance(found, str) else Fit(depth, *found)


def fitted(nest: Nest) -> Fit:
    """Of a nest that uses tensor cores. A later primitive may have changed its loops."""
    assert nest.tensor_core
    if isinstance(found := fit(nest, nest.tensor_core), str):
        raise ScheduleError(f"cannot tensorize {nest.stage.name} with {nest.tensor_core.name}: {found}")
    return found


def check_diagonal(schedule: Schedule, nest: Nest) -> None:
    """An instruction cannot leave single products out of a sum, so past a diagonal `a` must be zero."""
    if (test := diagonal_of(nest.stage)[0]) is TRUE:
        return
    if isinstance(a := fitted(nest).a, Load) and (source := schedule.flow.producer.get(a.buffer)):
        match source.epilogue if source.reducer else source.values[0]:
            case Call(op="select", args=(own, _, zero)) if zero is const(0, a.dtype):
                if substitute(own, dict(zip(source.axes, a.indices, strict=True))) is test:
                    return
    raise ScheduleError(f"the sum of {nest.stage.name} stops at a diagonal; tensor cores need zeros in `a` past that")


def is_zero_filled(schedule: Schedule, nest: Nest) -> bool:
    """Whether it holds zeros where its region lies outside its tensor, so that tensor cores need not skip those."""
    return nest.scope == SHARED and not nest.stage.reducer and bool(schedule.nests[nest.host or ""].tensor_core)


def is_zero_past(schedule: Schedule, operand: Expr, axis: Var) -> bool:
    """Whether an operand reads as zero past the end of a reduction axis."""
    source = schedule.flow.producer.get(operand.buffer) if isinstance(operand, Load) else None
    if not (isinstance(operand, Load) and source and is_zero_filled(schedule, schedule.nests[source.name])):
        return False
    return runs_through(operand, axis)


def runs_through(load: Load, axis: Var) -> bool:
    """Whether the axis counts through the whole of one dimension."""
    dims = zip(load.indices, load.buffer.dims, strict=True)
    return any(index is axis and length_of(axis) == size for index, size in dims)


def overlapped_loop(nest: Nest) -> Loop | None:
    """The loop whose wgmma's may run on into its next iteration."""
    return next((loop for loop in nest.loops if note(loop.notes, "overlap")), None)


def descriptors_of(schedule: Schedule, nest: Nest) -> dict[int, Descriptor]:
    """Of a nest that uses wgmma, by the operand's number. `a` is read in place too if the products overlap a loop."""
    loop, found = overlapped_loop(nest), {}
    for side in (0, 1) if loop else (1,):
        if isinstance(own := descriptor(schedule, nest, side), str):
            raise ScheduleError(f"wgmma cannot read operand {side} of {nest.stage.name}: {own}")
        found[side] = own
    sources = {schedule.flow.producer[load.buffer].name for load in loads(fitted(nest)[1:]) if loop}
    if loop and not (
        pipeline_of(schedule, loop) > 2 and note(loop.notes, "fetch_last") and sources <= {*loop.attached}
    ):
        raise ScheduleError(f"to overlap, {loop.name} must fetch both operands, last, in a pipeline of 3 or more")
    return found


def descriptor(schedule: Schedule, nest: Nest, side: int) -> Descriptor | str:
    """Or why the operand cannot be read in place."""
    found, axes = fitted(nest), {axis.name: axis for axis in nest.stage.all_axes}
    operand, depth, across = (found.a, found.b)[side], nest.loops[found.depth], nest.loops[side - 2]
    source = schedule.flow.producer.get(operand.buffer) if isinstance(operand, Load) and operand.mask is TRUE else None
    if not (isinstance(operand, Load) and source and (tile := schedule.nests[source.name]).is_swizzled):
        return "it must be an element of a swizzled stage; apply cache_read, compute_at and swizzle"
    if tile.host != nest.stage.name:
        return f"{source.name} must be computed at a loop of {nest.stage.name}"
    covered, dims = spans(nest, inner_loops(nest, nest.depth_of(source.name), SHARED)), []
    for loop in (depth, across):
        axis = axes.get(loop.axis)
        using = [dim for dim, index in enumerate(operand.indices) if axis in index.vars]
        is_plain = loop.stride == 1 and len(using) == 1 and (axis, 1) in terms_of(operand.indices[using[0]])[0]
        if not (is_plain and tile.sizes[using[0]] == covered[loop.axis] and tile.sizes[using[0]] % loop.extent == 0):
            return f"{loop.name} must step through one dimension of {source.name} alone, an element at a time"
        dims += using
    axis, whole = axes[depth.axis], spans(nest, nest.loops)
    if (axis.limit is not None or whole[axis.name] > axis.extent) and not is_zero_past(schedule, operand, axis):
        return f"{source.name} is not zero past the end of {axis.name}; split that evenly"
    (*outer, row, last), size = storage_of(tile, operand.buffer).layout, operand.buffer.itemsize
    if {(row.dim, row.block), (last.dim, last.block)} != {(dim, 1) for dim in dims} or dims[0] == dims[1]:
        return f"the innermost digits of {source.name} must be {depth.name} and {across.name}; apply transform_layout"
    panels = [digit for digit in outer if digit.dim == last.dim]
    if len(panels) > 1 or any(digit.dim == row.dim for digit in outer):
        return f"only the innermost dimension of {source.name} may be cut into panels, and only once"
    if last.dim == dims[1] and not (size == 2 and across.extent % last.extent == 0):
        return f"rows along {across.name} need a 16-bit float, and a whole number of them in the tile"
    return Descriptor(last.dim == dims[1], last.extent * size, size * math.prod(own.stride for own in panels))
