"""Expression nodes, and the constructors that keep them simplified.

A variable knows its extent, so every index expression knows its bounds and simplifies without a context.
Build nodes with the operators and functions here; the classes' own constructors do not simplify.
"""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from rlsched.errors import Error
from rlsched.ir.dtypes import DTYPES, holds, is_float, is_narrow, rounded, whole_numbers, wide
from rlsched.ir.interned import Interned
from rlsched.ir.syntax import Operators

if TYPE_CHECKING:
    from rlsched.ir.buffer import Buffer

INDEX = "index"  # a 64-bit integer that depends on loop variables, and on values only by `lookup`
_RANK = {dtype: rank for rank, dtype in enumerate(DTYPES)}

FLOAT_FUNCTIONS = ("exp", "log", "tanh", "erf", "sqrt", "sin", "cos", "floor")
COMPARISONS = ("lt", "le", "eq", "ne")
ARITY = {
    **dict.fromkeys((*FLOAT_FUNCTIONS, "neg", "abs", "not", "cast", "bitcast"), 1),
    **dict.fromkeys((*COMPARISONS, "add", "sub", "mul", "div", "pow", "min", "max", "floordiv", "mod", "and", "or"), 2),
    **dict.fromkeys(("truncdiv", "fmod", "lookup"), 2),
    **dict.fromkeys(("select", "grouped"), 3),
}
# Set while a user's function defines an element, where `==` must build a comparison. Elsewhere `==` compares nodes.
WRITING = ContextVar("writing", default=False)
# Limits on a user's expressions. They are walked recursively, and Python's stack is finite.
MAX_DEPTH, MAX_INDEX_SIZE = 300, 1000
LARGE_INDEX = 64  # Past this size, a view is stored rather than folded into its readers.


class Expr(Interned, Operators):
    """A scalar. `lo` and `hi` are inclusive bounds, and mean something for indices only.

    `index_size` counts the nodes of its largest index, written out in full. Simplifying one takes at least that long.
    `looks_up` says whether a `lookup` is in it. Without one, an index reads no memory.
    """

    __slots__ = ("depth", "dtype", "hi", "index_size", "lo", "looks_up", "vars")
    looks_up: bool
    depth: int
    index_size: int
    dtype: str
    vars: frozenset[Var]
    lo: int
    hi: int

    def _describe(self, dtype: str, parts: Sequence[Expr] = (), lo: int = 0, hi: int = 0) -> None:
        self.dtype, self.lo, self.hi, self.looks_up = dtype, lo, hi, False
        self.vars = frozenset().union(*[part.vars for part in parts])
        depth = size = 0
        for part in parts:
            if part.looks_up:
                self.looks_up = True
            depth = max(depth, part.depth)
            size = size + part.index_size if dtype == INDEX else max(size, part.index_size)
        self.depth, self.index_size = depth + 1, size + (dtype == INDEX)
        if WRITING.get():
            self.check_limits()

    def check_limits(self) -> None:
        if self.depth > MAX_DEPTH or self.index_size > MAX_INDEX_SIZE:
            limit = (
                f"{MAX_DEPTH} nested operations" if self.depth > MAX_DEPTH else f"{MAX_INDEX_SIZE} terms in an index"
            )
            raise Error(f"an expression is past the limit of {limit}; use reduce, or compute it in several stages")

    def _apply(self, op: str, *operands: Operand) -> Expr:
        return call(op, *operands)

    def __eq__(self, other: Any) -> Any:
        return call("eq", self, other) if WRITING.get() else self is other

    def __ne__(self, other: Any) -> Any:
        return call("ne", self, other) if WRITING.get() else self is not other

    __hash__ = object.__hash__


Operand = Expr | int | float | bool


class Varying:
    """A number that is known only at run time, as `expr`. `rlsched.ir.sizes` has its arithmetic."""

    expr: Expr


class Var(Expr):
    """An axis or a loop variable, running from 0 to `extent` - 1. One with a `limit` stops there, at run time."""

    __slots__ = ("extent", "limit", "name")

    def __init__(self, name: str, extent: int, limit: Expr | None = None) -> None:
        self.name, self.extent, self.limit, self.looks_up = name, extent, limit, False
        self.dtype, self.lo, self.hi, self.vars = INDEX, 0, extent - 1, frozenset([self])
        self.depth = self.index_size = 1


class Symbol(Var):
    """A size from `lo` to `hi` that each call of a kernel is given."""

    __slots__ = ("number",)

    def __init__(self, number: int, lo: int, hi: int) -> None:
        super().__init__(f"size{number}", hi + 1)
        self.number, self.lo = number, lo


def is_size(expr: Expr) -> bool:
    """Whether it is an index that is computed from symbols alone."""
    return expr.dtype == INDEX and not expr.looks_up and {*map(type, expr.vars)} == {Symbol}


class Const(Expr):
    """A number, held as text because 0.0 equals -0.0 and NaN equals nothing."""

    __slots__ = ("value",)
    value: Any

    def __init__(self, text: str, dtype: str) -> None:
        self.value = float(text) if is_float(dtype) else int(text)
        bound = self.value if dtype == INDEX else 0
        self._describe(dtype, (), bound, bound)


class Hole(Expr):
    """An argument of a reducer or an epilogue, filled in by `rewrite.fill`."""

    __slots__ = ("number",)

    def __init__(self, number: int, dtype: str) -> None:
        self.number = number
        self._describe(dtype)


class Affine(Expr):
    """The index `sum(atom * factor) + offset`, with its terms in one fixed order."""

    __slots__ = ("offset", "terms")

    def __init__(self, terms: tuple[tuple[Expr, int], ...], offset: int) -> None:
        self.terms, self.offset = terms, offset
        lo = hi = offset
        for atom, factor in terms:
            lo += factor * (atom.lo if factor > 0 else atom.hi)
            hi += factor * (atom.hi if factor > 0 else atom.lo)
        self._describe(INDEX, [atom for atom, _ in terms], lo, hi)


class Call(Expr):
    """An operation of `ARITY`. `min` and `max` propagate NaN, and integers wrap around.

    `floordiv` and `mod` are for indices, and round down. `truncdiv` (for integers) and `fmod` are for values, and round
    toward zero as in C. Both are exact, and give zero for an integer divisor of zero.
    """

    __slots__ = ("args", "op")

    def __init__(self, op: str, args: tuple[Expr, ...], dtype: str) -> None:
        self.op, self.args = op, args
        self._describe(dtype, args, *(_index_bounds(op, *args) if dtype == INDEX else ()))
        if op == "lookup":
            self.looks_up = True


class Load(Expr):
    """An element of a buffer, or zero where `mask` is false; memory is then not touched."""

    __slots__ = ("buffer", "indices", "mask")

    def __init__(self, buffer: Buffer, indices: tuple[Expr, ...], mask: Expr) -> None:
        self.buffer, self.indices, self.mask = buffer, indices, mask
        self._describe(buffer.dtype, (*indices, mask))


def const(value: int | float | bool, dtype: str = INDEX) -> Const:
    if is_float(dtype):
        return Const(repr(float(rounded(value, dtype) if is_narrow(dtype) else value)), dtype)
    if dtype != "bool" and not (limits := whole_numbers(dtype))[0] <= value < limits[1] + 1:
        raise Error(f"the number {value} does not fit {dtype}; use a smaller one, or convert to a wider dtype")
    return Const(str(int(bool(value) if dtype == "bool" else value)), dtype)


ZERO, TRUE, FALSE = const(0), const(True, "bool"), const(False, "bool")


def as_expr(value: Operand) -> Expr:
    if isinstance(value, Expr):
        return value
    if isinstance(value, Varying):
        return value.expr
    if not isinstance(value, int | float | numbers.Real):
        raise Error(f"{value!r} is neither a number nor an expression; index a tensor to get one of its elements")
    is_whole = isinstance(value, int | numbers.Integral)
    return const(value, "bool" if isinstance(value, bool) else INDEX if is_whole else "float32")


def narrowest(value: Expr) -> Expr:
    """The narrow value that this one is an exact cast of, or else itself."""
    if not (isinstance(value, Call) and value.op == "cast"):
        return value
    source = narrowest(value.args[0])
    return source if is_narrow(source.dtype) and holds(value.dtype, source.dtype) else value


def cast(value: Operand, dtype: str) -> Expr:
    """A cast to or from a narrow dtype goes by way of its wide one."""
    if not isinstance(value, Expr):
        return cast(value.expr, dtype) if isinstance(value, Varying) else const(value, dtype)
    if value.dtype == dtype or (value := narrowest(value)).dtype == dtype:
        return value
    if isinstance(value, Const) and (not is_float(value.dtype) or (is_narrow(value.dtype) and is_float(dtype))):
        return const(value.value, dtype)
    for step in (wide(value.dtype), wide(dtype), dtype):
        value = value if value.dtype == step else Call("cast", (value,), step)
    return value


def grouped(term: Expr, scale: Operand, offset: Operand) -> Expr:
    """`term * scale + offset` in float32, as the value of a sum.

    A *group* is the points of the sum that share a scale and an offset. Its terms may be added first.
    """
    return Call("grouped", (term, cast(scale, "float32"), cast(offset, "float32")), "float32")


def _common_dtype(operands: Iterable[Operand]) -> str:
    """PyTorch's promotion: a Python number widens the kind of the result, never its size."""
    dtype, number, has_bool = "bool", "bool", False
    for operand in operands:
        if isinstance(operand, Expr):
            has_bool = has_bool or operand.dtype == "bool"
            dtype = max(dtype, wide(operand.dtype), key=_RANK.__getitem__)
        else:
            number = max(number, as_expr(operand).dtype, key=_RANK.__getitem__)
    dtype = dtype if is_float(dtype) else max(dtype, number, key=_RANK.__getitem__)
    return "int64" if dtype == INDEX and has_bool else dtype  # A bool may depend on data, which an index must not.


def select(condition: Operand, if_true: Operand, if_false: Operand) -> Expr:
    dtype = _common_dtype((if_true, if_false))
    dtype = "int64" if dtype == INDEX else dtype
    own, *others = {side.dtype for side in (if_true, if_false) if isinstance(side, Expr)} or [dtype]
    dtype = own if wide(own) == dtype and not others else dtype
    test, a, b = cast(condition, "bool"), cast(if_true, dtype), cast(if_false, dtype)
    return a if test is TRUE or a is b else b if test is FALSE else Call("select", (test, a, b), dtype)


def as_index(value: Expr) -> Expr:
    """The index that a whole number was made from, which knows its bounds; or else the number itself."""
    if isinstance(value, Call) and value.op == "cast" and value.args[0].dtype == INDEX and value.dtype == "int64":
        return value.args[0]
    return const(value.value) if isinstance(value, Const) else value


def lookup(value: Operand, size: int) -> Expr:
    """A whole number, such as a tensor's element, as an index. It is held between 0 and `size` - 1."""
    value = as_expr(value)
    if is_float(value.dtype) or not isinstance(size, int | Varying) or size < 1:
        raise Error('lookup takes a whole number and a positive size; convert a float with cast(x, "int64")')
    if (value := as_index(value)).dtype == INDEX:
        return call("min", call("max", value, 0), size - 1)
    return Call("lookup", (cast(value, "int64"), as_expr(size)), INDEX) if size > 1 else ZERO


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = _logic("and", result, condition)
    return result


def call(op: str, *operands: Operand) -> Expr:
    """Apply `op` after promoting the operands to one dtype."""
    if ARITY.get(op) != len(operands) or op in ("cast", "bitcast", "lookup", "grouped"):
        raise Error(f"there is no operation {op!r} of {len(operands)} operands; choose from: {', '.join(ARITY)}")
    if op == "select":
        return select(*operands)
    if op in ("and", "or", "not"):
        return _logic(op, *[cast(operand, "bool") for operand in operands])
    dtype = _common_dtype(operands)
    if not is_float(dtype) and (op in FLOAT_FUNCTIONS or op in ("div", "pow")):
        dtype = "float32"
    elif dtype == "bool":
        dtype = "int32"
    elif dtype == INDEX and op in ("truncdiv", "fmod"):
        dtype = "int64"
    if op == "truncdiv" and is_float(dtype):
        raise Error("truncdiv takes whole numbers; use floor() for other values")
    args = tuple([cast(operand, dtype) for operand in operands])
    if op in ("floordiv", "mod") and not (dtype == INDEX and args[1].lo > 0 and _is_fixed_in_a_call(args[1])):
        raise Error("// and % take an index and a positive whole number; use floor() for other values")
    if dtype == INDEX:
        return _index_call(op, *args)
    return Call(op, args, "bool" if op in COMPARISONS else dtype)


def _is_fixed_in_a_call(index: Expr) -> bool:
    return isinstance(index, Const) or is_size(index)


def _logic(op: str, a: Expr, b: Expr = TRUE) -> Expr:
    if op == "not":
        return FALSE if a is TRUE else TRUE if a is FALSE else Call(op, (a,), "bool")
    neutral, absorbing = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
    if a is absorbing or b is absorbing:
        return absorbing
    return b if a is neutral or a is b else a if b is neutral else Call(op, (a, b), "bool")


def terms_of(index: Expr) -> tuple[tuple[tuple[Expr, int], ...], int]:
    """Any index as (terms, offset)."""
    if isinstance(index, Affine):
        return index.terms, index.offset
    return ((), index.lo) if index.lo == index.hi else (((index, 1),), 0)


def affine(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """The simplified sum of `index * factor` over the parts, plus `offset`."""
    terms, constant = _sum(tuple(parts))
    if not terms:
        return _index_const(offset + constant)
    if len(terms) == 1 and terms[0][1] == 1 and offset + constant == 0:
        return terms[0][0]
    return Affine(terms, offset + constant)


# Unrolling makes the same few sums again and again, with other offsets.
@functools.lru_cache(maxsize=8192)
def _sum(parts: tuple[tuple[Expr, int], ...]) -> tuple[tuple[tuple[Expr, int], ...], int]:
    offset = 0
    factors: dict[Expr, int] = {}
    for part, scale in parts:
        terms, constant = terms_of(part)
        offset += constant * scale
        for atom, factor in terms:
            factors[atom] = factors.get(atom, 0) + factor * scale
    for atom, factor in factors.items():
        # x // n * n + x % n is x. This identity makes a fused loop's accesses contiguous again.
        if factor and isinstance(atom, Call) and atom.op == "mod" and not atom.args[1].vars:
            whole, divisor = atom.args[0], atom.args[1].lo
            quotient = _divide("floordiv", whole, divisor)
            if factors.get(quotient) == factor * divisor:
                rest = [(other, f) for other, f in factors.items() if other is not atom and other is not quotient]
                return terms_of(affine([*rest, (whole, factor)], offset))
    ordered = sorted([term for term in factors.items() if term[1]], key=lambda term: (-abs(term[1]), _label(term[0])))
    return tuple(ordered), offset


_index_const = functools.lru_cache(maxsize=4096)(const)


@functools.lru_cache(maxsize=4096)
def _label(index: Expr) -> str:
    """A sort key that is the same in every process."""
    if isinstance(index, Var):
        return index.name
    if isinstance(index, Call) and index.op == "lookup":
        return f"lookup({sorted(var.name for var in index.vars)},{index.hi})"
    if isinstance(index, Call):
        return f"{index.op}({','.join(map(_label, index.args))})"
    terms, offset = terms_of(index)
    return "".join(f"{_label(atom)}*{factor}+" for atom, factor in terms) + str(offset)


def _index_bounds(op: str, a: Expr, b: Expr) -> tuple[int, int]:
    if op in ("mod", "lookup"):
        return 0, b.hi - 1
    apply: Any = {"min": min, "max": max, "floordiv": operator.floordiv, "mul": operator.mul}[op]
    corners = [apply(x, y) for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
    return min(corners), max(corners)


@functools.lru_cache(maxsize=4096)
def _index_call(op: str, a: Expr, b: Expr = ZERO) -> Expr:
    match op:
        case "add" | "sub":
            return affine([(a, 1), (b, 1 if op == "add" else -1)])
        case "neg":
            return affine([(a, -1)])
        case "abs":
            return _index_call("max", a, -a)
        case "mul" if a.lo == a.hi or b.lo == b.hi:
            return affine([(b, a.lo)] if a.lo == a.hi else [(a, b.lo)])
        case "mul" if is_size(a) or is_size(b):
            (left, x), (right, y) = terms_of(a), terms_of(b)
            products = [(_monomial(p, q), m * n) for p, m in left for q, n in right]
            return affine([*products, (a - x, y), (b - y, x)], x * y)
        case "floordiv" | "mod" if b.lo == b.hi:
            return _divide(op, a, b.lo)
        case "floordiv" | "mod" if a.lo >= 0 and a.hi < b.lo:
            return a if op == "mod" else ZERO
        case "lt" | "le":
            return _is_negative(affine([(a, 1), (b, -1)], -1 if op == "le" else 0))
        case "eq" | "ne":
            gap = a - b
            if gap.lo == gap.hi or gap.lo > 0 or gap.hi < 0:
                return const((gap.lo == 0) == (op == "eq"), "bool")
            return Call(op, (a, b), "bool")
        case "min" | "max":
            gap = a - b
            if gap.hi <= 0 or gap.lo >= 0:
                return a if (gap.hi <= 0) == (op == "min") else b
    return Call(op, (a, b), INDEX)


def factors_of(atom: Expr) -> tuple[Expr, ...]:
    return sum(map(factors_of, atom.args), ()) if isinstance(atom, Call) and atom.op == "mul" else (atom,)


def _monomial(a: Expr, b: Expr) -> Expr:
    """The product of two atoms, with its factors in one fixed order and its sizes last."""
    *rest, product = sorted(factors_of(a) + factors_of(b), key=lambda own: (is_size(own), _label(own)))
    for factor in reversed(rest):
        product = Call("mul", (factor, product), INDEX)
    return product


def _coarsen(index: Expr, divisor: int) -> tuple[Expr, Expr, int] | None:
    """Write `index` as `coarse * unit + fine` with 0 <= fine < unit, for the largest unit that divides `divisor`."""
    terms, offset = terms_of(index)
    for unit in sorted({math.gcd(factor, divisor) for _, factor in terms} - {1}, reverse=True):
        fine = affine([term for term in terms if term[1] % unit], offset)
        carry = fine.lo // unit
        if carry == fine.hi // unit:
            coarse = affine([(atom, factor // unit) for atom, factor in terms if factor % unit == 0], carry)
            return coarse, fine - carry * unit, unit
    return None


@functools.lru_cache(maxsize=4096)
def _divide(op: str, index: Expr, divisor: int) -> Expr:
    terms, offset = terms_of(index)
    whole = affine([(atom, factor // divisor) for atom, factor in terms if factor % divisor == 0], offset // divisor)
    rest = affine([term for term in terms if term[1] % divisor], offset % divisor)
    carry = rest.lo // divisor
    if carry == rest.hi // divisor:
        return rest - carry * divisor if op == "mod" else whole + carry
    if parts := _coarsen(rest, divisor):
        coarse, fine, unit = parts
        reduced = _divide(op, coarse, divisor // unit)
        return reduced * unit + fine if op == "mod" else whole + reduced
    if op == "mod":
        return Call(op, (rest, const(divisor)), INDEX)
    if isinstance(rest, Call) and rest.op == "floordiv" and not rest.args[1].vars:
        return whole + _divide(op, rest.args[0], rest.args[1].lo * divisor)
    match terms_of(rest):
        # PyTorch writes the size after two strides as one quotient, and equal sizes must have one formula.
        case [(Call(op="floordiv", args=(inner, Const() as first)), 1)], offset if is_size(rest):
            return whole + _divide(op, inner + offset * first.lo, first.lo * divisor)
    return whole + Call(op, (rest, const(divisor)), INDEX)


def _is_negative(index: Expr) -> Expr:
    """`index < 0` in the canonical form `terms < constant`, without the terms too small to affect the result."""
    if index.hi < 0 or index.lo >= 0:
        return const(index.hi < 0, "bool")
    if parts := _coarsen(index, 0):
        return _is_negative(parts[0])
    terms, offset = terms_of(index)
    return Call("lt", (affine(terms), const(-offset)), "bool")
