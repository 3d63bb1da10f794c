"""Workloads on tensors with any strides, whose stages walk memory in order."""

from collections.abc import Sequence

from rlsched.ir.expr import Expr, Load, Var, affine, as_expr, terms_of
from rlsched.ir.rewrite import loads
from rlsched.ir.stage import make_axes
from rlsched.ops.builder import Builder, Index, Recipe, View, unflatten


def strided(memory: View, shape: Sequence[int], strides: Sequence[int], offset: int) -> View:
    """As `Tensor.as_strided`, on the elements of `memory` in row-major order."""
    return memory.reindexed(shape, lambda index: unflatten(_position(index, strides) + offset, memory.shape))


def _position(index: Index, strides: Sequence[int]) -> Expr:
    return affine([(part * stride, 1) for part, stride in zip(index, strides, strict=True)])


class MemoryOrderBuilder(Builder):
    """A stage's axes take the order that they have in its widest load, and those of size 1 are dropped.

    While `order` is set, it is the order of the spatial axes instead. It holds for stages of that rank.
    """

    order: Sequence[int] | None = None
    checks_int4 = False  # The back end does, before it packs.

    def add(self, recipe: Recipe) -> list[View]:
        axes, reduce_axes = make_axes(recipe.shape), make_axes(recipe.over, reduces=True)
        widest = max(loads(recipe.values), key=lambda load: len(load.vars & {*axes, *reduce_axes}), default=None)
        order = _sorted(axes, widest) if self.order is None else self.order
        kept = [dim for dim in (order if len(order) == len(axes) else range(len(axes))) if recipe.shape[dim] > 1]
        inner = _sorted(reduce_axes, None if recipe.keeps_order else widest)
        shape, over = tuple(recipe.shape[dim] for dim in kept), tuple(recipe.over[dim] for dim in inner)
        index = _placed(make_axes(shape), kept, len(axes))
        values = recipe.at(index, _placed(make_axes(over, reduces=True), inner, len(inner)))
        views = super().add(Recipe(recipe.reducer, shape, over, values))
        return [view.reindexed(recipe.shape, lambda index: [index[dim] for dim in kept]) for view in views]


def _sorted(axes: Sequence[Var], load: Load | None) -> list[int]:
    """The axes' positions, by falling stride in `load`. They stay as they are unless each has one."""
    strides = dict(terms_of(load.buffer.largest_offset(load.indices))[0]) if load is not None else {}
    if any(axis.extent > 1 and axis not in strides for axis in axes):
        return list(range(len(axes)))
    return sorted(range(len(axes)), key=lambda dim: -abs(strides.get(axes[dim], 0)))


def _placed(axes: Index, dims: Sequence[int], rank: int) -> list[Expr]:
    return [axes[dims.index(dim)] if dim in dims else as_expr(0) for dim in range(rank)]
