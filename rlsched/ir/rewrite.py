"""Walking and rewriting expressions. Each visits a shared subexpression once.

They use classes for recursion: a recursive closure is a reference cycle, and keeps its memo until a collection.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

from rlsched.ir.buffer import REGISTER
from rlsched.ir.expr import FALSE, INDEX, TRUE, Affine, Call, Expr, Hole, Load, Var, affine, call, cast, const, select


def children(expr: Expr) -> Sequence[Expr]:
    if isinstance(expr, Call):
        return expr.args
    if isinstance(expr, Affine):
        return [atom for atom, _ in expr.terms]
    if isinstance(expr, Load):
        return (*expr.indices, expr.mask)
    return ()


def nodes(roots: Iterable[Expr]) -> list[Expr]:
    """Every distinct node, operands before the operations that use them."""
    return list(_gather(roots, {}))


def _gather(exprs: Iterable[Expr], seen: dict[Expr, None]) -> dict[Expr, None]:
    for expr in exprs:
        if expr not in seen:
            _gather(children(expr), seen)[expr] = None
    return seen


def loads(roots: Iterable[Expr]) -> list[Load]:
    return [node for node in _gather_values(roots, {}) if isinstance(node, Load)]


def _gather_values(exprs: Iterable[Expr], seen: dict[Expr, None]) -> dict[Expr, None]:
    """Few indices read memory, and indices are most of the nodes."""
    for expr in exprs:
        if (expr.dtype != INDEX or expr.looks_up) and expr not in seen:
            _gather_values(children(expr), seen)[expr] = None
    return seen


def _rebuild(expr: Expr, visit: Callable[[Expr], Expr]) -> Expr:
    if isinstance(expr, Affine):
        return affine([(visit(atom), factor) for atom, factor in expr.terms], expr.offset)
    if isinstance(expr, Load):
        mask = visit(expr.mask)
        if mask is FALSE:
            return const(0, expr.dtype)
        return Load(expr.buffer, tuple([visit(index) for index in expr.indices]), mask)
    if isinstance(expr, Call):
        args = tuple(map(visit, expr.args))
        if all(map(operator.is_, args, expr.args)):
            return expr
        if expr.op == "cast" and isinstance(args[0], Call):
            return cast(args[0], expr.dtype)
        # Only index arithmetic and logic simplify, and the operands' dtypes already agree.
        simplifies = args[0].dtype in (INDEX, "bool") and expr.op != "cast"
        return call(expr.op, *args) if simplifies else Call(expr.op, args, expr.dtype)
    return expr


class _Rewriter:
    def __init__(self, change: Callable[[Expr], Expr]) -> None:
        self.change, self.done = change, dict[Expr, Expr]()

    def visit(self, node: Expr) -> Expr:
        if (result := self.done.get(node)) is None:
            result = self.done[node] = self.change(_rebuild(node, self.visit))
        return result


class _Substituter:
    def __init__(self, values: Mapping[Var, Expr]) -> None:
        self.replaced = frozenset(values)
        self.done: dict[Expr, Expr] = dict(values.items())

    def visit(self, node: Expr) -> Expr:
        if self.replaced.isdisjoint(node.vars):
            return node
        if (result := self.done.get(node)) is None:
            result = self.done[node] = _rebuild(node, self.visit)
        return result


def rewrite(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Apply `change` to every node, from the leaves up."""
    return _Rewriter(change).visit(expr)


def substituter(values: Mapping[Var, Expr]) -> Callable[[Expr], Expr]:
    """A function that replaces variables, and remembers its work from one call to the next."""
    return _Substituter(values).visit


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    return substituter(values)(expr)


def rewrite_loads(expr: Expr, change: Callable[[Load], Expr]) -> Expr:
    return rewrite(expr, lambda node: change(node) if isinstance(node, Load) else node)


def fill(expr: Expr, arguments: Sequence[Expr]) -> Expr:
    return rewrite(expr, lambda node: arguments[node.number] if isinstance(node, Hole) else node)


def masked(expr: Expr, mask: Expr) -> Expr:
    """`expr` made safe to evaluate where `mask` is false: there, it reads no memory."""
    if mask is TRUE:
        return expr
    return rewrite_loads(
        expr, lambda load: load if load.buffer.scope == REGISTER else Load(load.buffer, load.indices, load.mask & mask)
    )


def zero_unless(expr: Expr, mask: Expr) -> Expr:
    """`expr` where `mask` holds. Elsewhere it is zero, and reads no memory."""
    value = masked(expr, mask)
    return value if isinstance(value, Load) else select(mask, value, const(0, value.dtype))
