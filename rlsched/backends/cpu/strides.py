"""Indices with strides that vary, taken apart so that a loop computes only what changes in it.

Such an index is a long polynomial, and LLVM's code generator hoists little of that by itself.
"""

import math
from collections.abc import Collection, Iterable

from rlsched.ir.expr import Affine, Expr, Symbol, Var, affine, as_expr, factors_of, is_size

Terms = tuple[tuple[Expr, int], ...]


def has_sizes(terms: Terms) -> bool:
    return any(Symbol in map(type, atom.vars) for atom, _ in terms)


def outer_terms(terms: Terms, defined: Iterable[Expr]) -> Terms:
    """Without those of the innermost loop that any has. `defined` has the loops' variables, outermost first."""
    depths = {var: depth for depth, var in enumerate(defined) if type(var) is Var}
    levels = [
        max([depths.get(var, math.inf) for var in atom.vars if type(var) is Var], default=-1) for atom, _ in terms
    ]
    return tuple([term for term, level in zip(terms, levels, strict=True) if level < max(levels)])


def operation_for(index: Affine, defined: Collection[Expr]) -> tuple[str, Expr, Expr] | None:
    """A sum with the outer loops' part on the left, or a product with a stride on the right."""
    if not has_sizes(index.terms):
        return None
    if outer := outer_terms(index.terms, defined):
        return "add", (left := affine(outer, index.offset)), index - left
    strides: dict[Expr, Expr] = {}
    for atom, factor in index.terms:
        moving, sizes = ([own for own in factors_of(atom) if is_size(own) == kind] for kind in (False, True))
        counter = math.prod(moving, start=as_expr(1))
        strides[counter] = strides.get(counter, as_expr(0)) + math.prod(sizes, start=as_expr(factor))
    counter, stride = strides.popitem()
    if not (counter.vars and stride.vars):
        return None
    return ("add", index - counter * stride, counter * stride) if strides or index.offset else ("mul", counter, stride)
