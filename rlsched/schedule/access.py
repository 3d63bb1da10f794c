"""How a stage's axes move through the buffers that it touches. Rules and features see stages only through this."""

import collections
import functools
import math
from typing import NamedTuple

from rlsched.ir.buffer import Buffer
from rlsched.ir.dtypes import is_narrow
from rlsched.ir.expr import INDEX, TRUE, ZERO, Call, Expr, Load, Symbol, Var, affine, const, terms_of
from rlsched.ir.rewrite import loads, nodes, substitute
from rlsched.ir.stage import Stage
from rlsched.schedule.triangles import diagonal_of

# Rough cost in multiply-adds. Everything else costs one.
_COSTS = {"exp": 14, "log": 20, "tanh": 28, "erf": 30, "sqrt": 6, "div": 5, "pow": 300, "sin": 200, "cos": 200}
_COSTS |= {"fmod": 20, "truncdiv": 20}
_MOST_EXPANDED = 4  # A code generator merges the casts and selections of a longer expansion.
_MOST_CASES = 12
_SCATTERED = 3  # the step that an axis is taken to make through a lookup: anything but adjacent


class Access(NamedTuple):
    """`dims` holds, for each dimension, the axes in its index with the distance that one step of each moves it."""

    buffer: Buffer
    dims: tuple[tuple[tuple[str, int], ...], ...]
    strides: dict[str, int]  # in elements of the buffer's own layout
    is_masked: bool
    rate: float = 1  # the share of a sum's points at which it is read, if that is once for each group
    expansion: int = 0  # the operations that make a product's operand of each narrow element

    @property
    def itemsize(self) -> int:
        return self.buffer.itemsize

    def plain_axis(self, dim: int) -> str | None:
        terms = self.dims[dim]
        return terms[0][0] if len(terms) == 1 and terms[0][1] == 1 else None


class Pattern(NamedTuple):
    """`reads` are in the reduction or the elementwise value. `reused` are spatial axes that some read does not use.

    Each value of an axis in `cases` selects a formula of its own, so the stage is quick only with those unrolled.
    """

    reads: tuple[Access, ...]
    write: Access
    late_reads: tuple[Access, ...]  # in the epilogue
    reused: tuple[str, ...]
    cost: int
    late_cost: int
    cases: tuple[str, ...] = ()


def _steps(index: Expr, axes: tuple[Var, ...]) -> tuple[tuple[str, int], ...]:
    index = substitute(index, {var: const(var.hi) for var in index.vars if isinstance(var, Symbol)})
    factors = dict(terms_of(index)[0])
    if all(isinstance(atom, Var) for atom in factors):
        return tuple((axis.name, factors[axis]) for axis in axes if axis in factors)
    if looked_up := [(atom, factor) for atom, factor in factors.items() if atom.looks_up]:
        moves = [(axis, abs(factor) * _SCATTERED) for atom, factor in looked_up for axis in atom.vars]
        return _steps(index - affine(looked_up) + affine(moves), axes)
    origin: dict[Var, Expr] = dict.fromkeys(axes, ZERO)
    start = substitute(index, origin).lo
    used = [axis for axis in axes if axis in index.vars]
    return tuple((axis.name, substitute(index, {**origin, axis: const(1)}).lo - start or 1) for axis in used)


def _access(load: Load, axes: tuple[Var, ...]) -> Access:
    strides = dict(_steps(load.buffer.largest_offset(load.indices), axes))
    return Access(load.buffer, tuple(_steps(index, axes) for index in load.indices), strides, load.mask is not TRUE)


def cost_of(roots: tuple[Expr, ...]) -> int:
    return sum(_COSTS.get(n.op, 1) for n in nodes(roots) if isinstance(n, Call) and n.args[0].dtype != INDEX)


@functools.lru_cache(maxsize=8192)
def pattern(stage: Stage) -> Pattern:
    axes, late = stage.all_axes, () if stage.epilogue is None else (stage.epilogue,)
    if cases := _cases(stage):
        return _of_cases(stage, cases)
    reads = tuple(_access(load, axes) for load in loads(stage.values))
    # Only a read that moves with the reduction is worth keeping close.
    moving = [read for read in reads if any(axis.name in read.strides for axis in stage.reduce_axes)]
    reused = [a.name for a in stage.axes if a.extent > 1 and any(a.name not in read.strides for read in moving)]
    write = _access(stage.target, axes)
    late_reads = tuple(_access(load, axes) for load in loads(late))
    test, inner = diagonal_of(stage)
    cost, term = cost_of(stage.values) - (test is not TRUE), stage.term if test is TRUE else inner
    is_product = stage.reducer and isinstance(term, Call) and term.op == "mul"
    if is_product and (stage.group or any(is_narrow(load.dtype) for load in loads([term]))):
        reads, cost = tuple(_in_a_product(stage, *pair) for pair in zip(loads(stage.values), reads, strict=True)), 1
    return Pattern(reads, write, late_reads, tuple(reused), cost, cost_of(late))


def _cases(stage: Stage) -> list[Var]:
    """The short axes of an elementwise stage that are compared with all their values, or all but one."""
    if stage.reducer or stage.into or len(stage.loads) - len(stage.inputs) < 3:
        return []
    tests = [own.args for own in nodes(stage.values) if isinstance(own, Call) and own.op == "eq"]
    counts = collections.Counter(index for index, other in tests if not other.vars)
    return [axis for axis in stage.axes if 1 < axis.extent <= min(_MOST_CASES, counts[axis] + 1)][:2]


def _of_cases(stage: Stage, cases: list[Var]) -> Pattern:
    """The cases share their loads and most of their sums, so each buffer counts as one read that moves with them."""
    reads = []
    for buffer in stage.inputs:
        first, *others = [load for load in stage.loads if load.buffer is buffer]
        differing = [dim for dim, index in enumerate(first.indices) if any(o.indices[dim] is not index for o in others)]
        moves = dict(zip(differing, cases, strict=False))
        indices = tuple(index + moves[dim] if dim in moves else index for dim, index in enumerate(first.indices))
        reads.append(_access(Load(buffer, indices, first.mask), stage.axes))
    cost = max(1, cost_of(stage.values) // math.prod(axis.extent for axis in cases))
    return Pattern(tuple(reads), _access(stage.target, stage.axes), (), (), cost, 0, tuple(own.name for own in cases))


def _in_a_product(stage: Stage, load: Load, access: Access) -> Access:
    """An operand is expanded once for each load, and not once for each product that it is in."""
    if stage.group and load.vars.isdisjoint(stage.group):
        return access._replace(rate=1 / math.prod(axis.extent for axis in stage.group))
    sides = [side for side in (stage.term if stage.group else diagonal_of(stage)[1]).fields[1] if load in loads([side])]
    is_largest = sides and load is max(loads(sides), key=lambda own: own.buffer.size)
    return access._replace(expansion=min(_MOST_EXPANDED, cost_of(tuple(sides)))) if is_largest else access
