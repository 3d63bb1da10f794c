"""Sizes that are known only at run time, and what can be proved about them over their ranges."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rlsched.errors import Error
from rlsched.ir.expr import (
    TRUE,
    ZERO,
    Call,
    Const,
    Expr,
    Symbol,
    Var,
    Varying,
    affine,
    all_of,
    as_expr,
    call,
    const,
    factors_of,
    is_size,
    terms_of,
)

Sizes = Mapping[Symbol, int]

# Shapes are annotated as ints. At run time a Size is none, so that `range` and `float` refuse it.
if TYPE_CHECKING:
    _Whole = int
else:
    _Whole = object


class Undecided(Error):
    """A comparison of sizes holds in part of their range only."""


class Size(Varying, _Whole):
    """A whole number that is computed from symbols. Arithmetic gives a plain int where they cancel.

    Two are equal if their formulas are. An order is true or false for the whole range, or else raises `Undecided`.
    A size that can exceed 1 counts as more than 1: it has an axis of its own, and never broadcasts.
    """

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    def _apply(self, compute: Callable[[Expr, Expr], Expr], other: Any) -> Any:
        return (
            size_of(compute(self.expr, as_expr(int(other) if isinstance(other, bool) else other)))
            if isinstance(other, int | Size)
            else NotImplemented
        )

    def __add__(self, other: Any) -> Any:
        return self._apply(lambda a, b: a + b, other)

    def __sub__(self, other: Any) -> Any:
        return self._apply(lambda a, b: a - b, other)

    def __rsub__(self, other: Any) -> Any:
        return self._apply(lambda a, b: b - a, other)

    def __mul__(self, other: Any) -> Any:
        return self._apply(lambda a, b: a * b, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return size_of(-self.expr)

    def __floordiv__(self, other: Any) -> Any:
        return self._apply(lambda a, b: divided(a, b)[0], other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._apply(lambda a, b: divided(b, a)[0], other)

    def __mod__(self, other: Any) -> Any:
        return self._apply(lambda a, b: divided(a, b)[1], other)

    def __rmod__(self, other: Any) -> Any:
        return self._apply(lambda a, b: divided(b, a)[1], other)

    def __lt__(self, other: Any) -> Any:
        return _is_less(self, other) if isinstance(other, int | Size) else NotImplemented

    def __gt__(self, other: Any) -> Any:
        return _is_less(other, self) if isinstance(other, int | Size) else NotImplemented

    def __le__(self, other: Any) -> Any:
        return not _is_less(other, self) if isinstance(other, int | Size) else NotImplemented

    def __ge__(self, other: Any) -> Any:
        return not _is_less(self, other) if isinstance(other, int | Size) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.expr is other.expr

    def __hash__(self) -> int:
        return hash(self.expr)

    def __repr__(self) -> str:
        from rlsched.ir.printer import format_expr  # It imports this module.

        return format_expr(self.expr)


def size_of(expr: Expr) -> int:
    return expr.lo if expr.lo == expr.hi else Size(expr)


def varying(number: int, lo: int, hi: int) -> int:
    """The symbol of that number, from `lo` to `hi`."""
    return size_of(Symbol(number, lo, hi))


def varies(*sizes: float) -> bool:
    return Size in map(type, sizes)


def most(size: int) -> int:
    return size.expr.hi if isinstance(size, Size) else size


def least(size: int) -> int:
    """No value in its range is smaller."""
    return _least(size.expr) if isinstance(size, Size) else size


def length_of(axis: Var) -> int:
    return axis.extent if axis.limit is None else Size(axis.limit)


def axis_of(name: str, length: int) -> Var:
    return Var(name, length.expr.hi, length.expr) if isinstance(length, Size) else Var(name, length)


def symbols_in(exprs: Iterable[Expr]) -> tuple[Symbol, ...]:
    found = {var for expr in exprs for var in expr.vars if isinstance(var, Symbol)}
    return tuple(sorted(found, key=lambda symbol: symbol.number))


def value_at(size: Any, sizes: Sizes) -> Any:
    """Anything but a Size is returned as it is."""
    return _evaluator(size.expr)(sizes) if isinstance(size, Size) else size


def shape_at(shape: Sequence[int], sizes: Sizes) -> tuple[int, ...]:
    return tuple([_evaluator(size.expr)(sizes) if isinstance(size, Size) else size for size in shape])


_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "mul": operator.mul, "floordiv": operator.floordiv, "mod": operator.mod, "min": min, "max": max,
}  # fmt: skip


@functools.lru_cache(maxsize=4096)
def _evaluator(expr: Expr) -> Callable[[Sizes], int]:
    if isinstance(expr, Symbol):
        return lambda sizes: sizes[expr]
    if isinstance(expr, Call):
        operation, (a, b) = _OPERATIONS[expr.op], map(_evaluator, expr.args)
        return lambda sizes: operation(a(sizes), b(sizes))
    terms, offset = terms_of(expr)
    parts = [(_evaluator(atom), factor) for atom, factor in terms]
    return lambda sizes: sum([part(sizes) * factor for part, factor in parts], offset)


def _is_less(a: int, b: int) -> bool:
    gap = as_expr(b) - as_expr(a)
    if _least(gap) > 0 or (a == 1 and least(b) == 1):
        return True
    if _least(-gap) >= 0 or (b == 2 and least(a) == 1):
        return False
    raise Undecided(f"whether {a} is less than {b} depends on a size that varies; fix that size, or narrow its range")


def within(indices: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """Whether the element is inside the shape, without the tests that the axes' lengths settle."""
    tests = []
    for index, size in zip(indices, shape, strict=True):
        if index.lo < 0 or isinstance(size, Size) or index.hi >= size:
            tests.append(_unless_proved(index >= 0, index) & _unless_proved(index < size, size - 1 - index))
    return all_of(tests)


def _unless_proved(test: Expr, margin: Expr) -> Expr:
    is_static = not any(isinstance(var, Symbol) or var.limit is not None for var in margin.vars)
    return test if is_static or _least(_extreme(margin, False)) < 0 else TRUE


def divided(index: Expr, size: Expr) -> tuple[Expr, Expr]:
    """The quotient and the remainder. They need no division if the index is a multiple of the size plus less."""
    if not isinstance(size, Const):
        if _least(size) < 1:
            raise Undecided(f"{Size(size)} is a divisor, and may be zero; narrow its range")
        quotient = _multiples(index, size)
        for carry in (0, -1):
            if within([rest := index - (quotient + carry) * size], [Size(size)]) is TRUE:
                return quotient + carry, rest
        size = call("max", size, 1)  # Its own bounds may not show that it is positive.
    return call("floordiv", index, size), call("mod", index, size)


def _multiples(index: Expr, size: Expr) -> Expr:
    """The quotient of the long division of two polynomials."""
    leader, scale = max(terms_of(size)[0], key=lambda term: len(factors_of(term[0])))
    needed, quotient = collections.Counter(factors_of(leader)), as_expr(0)
    for _ in range(len(terms_of(index)[0])):
        terms = [(collections.Counter(factors_of(atom)), n) for atom, n in terms_of(index - quotient * size)[0]]
        if not (terms := [(own, n) for own, n in terms if needed <= own and n % scale == 0]):
            break
        factors, count = max(terms, key=lambda term: term[0].total())
        quotient += math.prod((factors - needed).elements(), start=as_expr(count // scale))
    return quotient


@functools.lru_cache(maxsize=8192)
def _extreme(index: Expr, is_largest: bool) -> Expr:
    """A size that bounds the index over its axes' lengths."""
    if is_size(index) or not index.vars:
        return index if not index.looks_up else const(index.hi if is_largest else index.lo)
    match index:
        case Var() if is_largest and index.limit is not None:
            return index.limit - 1
        case Call(op="mul", args=(a, b)) if is_size(b) and b.lo >= 0:
            return _extreme(a, is_largest) * b
        case Call(op="floordiv", args=(a, Const() as b)):
            return call("floordiv", _extreme(a, is_largest), b)
        case Call(op="floordiv", args=(a, b)) if is_largest:
            quotient, rest = divided(_extreme(a, True) + 1, b)
            return quotient - 1 if rest is ZERO else const(index.hi)
        case Call(op="mod" | "lookup" | "min" as op, args=(_, b)) if is_largest and is_size(b):
            return b - int(op != "min")
        case Var() | Call():
            return const(index.hi if is_largest else index.lo)
    terms, offset = terms_of(index)
    return affine([(_extreme(atom, is_largest == (factor > 0)), factor) for atom, factor in terms], offset)


@functools.lru_cache(maxsize=8192)
def _least(size: Expr) -> int:
    """A lower bound, which unlike `lo` knows that each symbol has one value in all the terms."""
    terms, offset = terms_of(size)
    # Expanded about the low end of its range, every monomial is a product of numbers that are not negative.
    expanded: collections.Counter[tuple[Expr, ...]] = collections.Counter({(): offset})
    for atom, factor in terms:
        for picks in itertools.product(*[((own,), ()) for own in factors_of(atom)]):
            lows = [own.lo for own, pick in zip(factors_of(atom), picks, strict=True) if not pick]
            expanded[sum(picks, ())] += factor * math.prod(lows)
    drops = [
        n * math.prod(own.hi - own.lo for own in monomial) for monomial, n in expanded.items() if monomial and n < 0
    ]
    bound = max(size.lo, expanded[()] + sum(drops))
    for atom, factor in terms:
        if isinstance(atom, Call) and atom.op == "floordiv" and isinstance(divisor := atom.args[1], Const):
            # A quotient times its divisor is the dividend, less a remainder.
            dividend = atom.args[0] - (divisor.lo - 1) * int(factor > 0)
            return max(bound, -(-_least((size - atom * factor) * divisor + dividend * factor) // divisor.lo))
    return bound
