"""How a stage's axes move through the buffers that it touches. Rules and features see stages only through this."""

import functools
from typing import NamedTuple

from rlsched.ir.buffer import Buffer
from rlsched.ir.expr import INDEX, TRUE, ZERO, Call, Expr, Load, Var, affine, const, terms_of
from rlsched.ir.rewrite import loads, nodes, substitute
from rlsched.ir.stage import Stage

# Rough cost in multiply-adds. Everything else costs one.
_COSTS = {"exp": 14, "log": 20, "tanh": 28, "erf": 30, "sqrt": 6, "div": 5, "pow": 300, "sin": 200, "cos": 200}
_COSTS |= {"fmod": 20, "truncdiv": 20}
_SCATTERED = 3  # the step that an axis is taken to make through a lookup: anything but adjacent


class Access(NamedTuple):
    """`dims` holds, for each dimension, the axes in its index with the distance that one step of each moves it."""

    buffer: Buffer
    dims: tuple[tuple[tuple[str, int], ...], ...]
    strides: dict[str, int]  # in elements of the buffer's own layout
    is_masked: bool

    def plain_axis(self, dim: int) -> str | None:
        terms = self.dims[dim]
        return terms[0][0] if len(terms) == 1 and terms[0][1] == 1 else None


class Pattern(NamedTuple):
    """`reads` are in the reduction or the elementwise value. `reused` are spatial axes that some read does not use."""

    reads: tuple[Access, ...]
    write: Access
    late_reads: tuple[Access, ...]  # in the epilogue
    reused: tuple[str, ...]
    cost: int
    late_cost: int


def _steps(index: Expr, axes: tuple[Var, ...]) -> tuple[tuple[str, int], ...]:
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
    strides = dict(_steps(load.buffer.offset(load.indices), axes))
    return Access(load.buffer, tuple(_steps(index, axes) for index in load.indices), strides, load.mask is not TRUE)


def _cost(roots: tuple[Expr, ...]) -> int:
    return sum(_COSTS.get(n.op, 1) for n in nodes(roots) if isinstance(n, Call) and n.args[0].dtype != INDEX)


@functools.lru_cache(maxsize=8192)
def pattern(stage: Stage) -> Pattern:
    axes, late = stage.all_axes, () if stage.epilogue is None else (stage.epilogue,)
    reads = tuple(_access(load, axes) for load in loads(stage.values))
    # Only a read that moves with the reduction is worth keeping close.
    moving = [read for read in reads if any(axis.name in read.strides for axis in stage.reduce_axes)]
    reused = [a.name for a in stage.axes if a.extent > 1 and any(a.name not in read.strides for read in moving)]
    write = _access(stage.target, axes)
    late_reads = tuple(_access(load, axes) for load in loads(late))
    return Pattern(reads, write, late_reads, tuple(reused), _cost(stage.values), _cost(late))
