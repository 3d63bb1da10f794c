"""Products of quantised operands, which stay narrow: their scales and zero points are moved out of the inner sum.

An operand is found by its expression, `(number - zero) * scale`, whichever operators made it.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rlsched.errors import NOT_INT4
from rlsched.ir.dtypes import holds, is_float, is_integer, is_narrow, wide
from rlsched.ir.expr import Call, Expr, Load, Var, as_expr, call, cast, grouped, select
from rlsched.ir.rewrite import loads, substitute
from rlsched.ir.sizes import length_of, varies
from rlsched.ir.stage import make_axes
from rlsched.ops.builder import Builder, Recipe, View, without_divisions

_LONGEST_INTEGER_SUM = 1 << 15  # of products of bytes, which int32 holds
_NO_ZERO, _NO_SCALE = cast(0, "int32"), as_expr(1.0)


class _Operand(NamedTuple):
    """`(number - zero) * scale`. One that is not quantised is all in `number`."""

    number: Expr
    zero: Expr = _NO_ZERO
    scale: Expr = _NO_SCALE

    @property
    def is_quantised(self) -> bool:
        return is_integer(self.number.dtype) and is_narrow(self.number.dtype)

    @property
    def parameters(self) -> frozenset[Var]:
        return self.zero.vars | self.scale.vars


def _parsed(builder: Builder, value: Expr, depth: int = 0) -> _Operand | None:
    """The roundings of a dequantised value are dropped, which only makes it more exact."""
    if isinstance(value, Load) and (operand := _Operand(value)).is_quantised:
        return operand
    if depth > 24:
        return None
    if isinstance(value, Load):
        return None if (inside := builder.definition(value)) is None else _parsed(builder, inside, depth + 1)
    if not isinstance(value, Call):
        return None
    if value.op == "cast" and (is_float(value.dtype) or holds(value.dtype, value.args[0].dtype)):
        return _parsed(builder, value.args[0], depth + 1)
    if value.op not in ("sub", "mul"):
        return None
    # The parameter has fewer elements than the numbers.
    whole, other = value.args if value.op == "sub" else sorted(value.args, key=lambda arg: -_size(arg))
    if _size(other) >= _size(whole) or not (found := _parsed(builder, whole, depth + 1)):
        return None
    if value.op == "mul" and is_float(value.dtype):
        return found._replace(scale=_times(found.scale, other))
    return found._replace(zero=other) if value.op == "sub" and found[1:] == (_NO_ZERO, _NO_SCALE) else None


def _size(value: Expr) -> int:
    return max([load.buffer.size for load in loads([value])], default=0)


def _times(value: Expr, scale: Expr) -> Expr:
    return value if scale is _NO_SCALE else scale if value is _NO_SCALE else value * scale


def _less(value: Expr, zero: Expr, count: Callable[[], Expr] | None = None) -> Expr:
    """`value - zero * count()`."""
    return value if zero is _NO_ZERO else value - (zero * count() if count else zero)


def product(builder: Builder, shape: Sequence[int], over: Sequence[int], sides: Sequence[Expr]) -> View | None:
    """The sum of the product of two sides, over the axes of `shape` and `over`. None if neither is quantised."""
    if builder.dtypes.isdisjoint(("int8", "uint8", "int16")):
        return None
    if varies(*over):  # Its groups and its limit for int32 are planned from the length.
        return None
    parsed = [_parsed(builder, side) or _Operand(side) for side in sides]
    if not any(own.is_quantised for own in parsed):
        return None
    if all(own[1:] == (_NO_ZERO, _NO_SCALE) for own in parsed):
        left, right = (cast(own.number, wide(side.dtype)) for own, side in zip(parsed, sides, strict=True))
        return builder.add(Recipe("sum", tuple(shape), tuple(over), (left * right,)))[0]
    # Dividing an index by the size of a group splits the sum into groups.
    recipe = without_divisions(Recipe("sum", tuple(shape), tuple(over), (*parsed[0], *parsed[1], *sides)))
    a, b, inner = _Operand(*recipe.values[:3]), _Operand(*recipe.values[3:6]), make_axes(recipe.over, reduces=True)
    # The weights, `b`, are the side with the finer parameters.
    (a, whole), (b, _) = sorted(
        zip((a, b), recipe.values[6:], strict=True),
        key=lambda pair: (
            pair[0].is_quantised,
            not pair[0].parameters.isdisjoint(inner),
            builder.is_int4(pair[0].number),
        ),
    )
    if not is_float(whole.dtype) or inner[-1] in b.parameters:
        return None
    if not a.parameters.isdisjoint(inner) or math.prod(over) > _LONGEST_INTEGER_SUM:
        a = _Operand(whole)
    return _Product(builder, recipe, a, b).result().reshaped(shape)


class _Product:
    """Only the parameters of `b` change along the sum, and not along its last axis."""

    def __init__(self, builder: Builder, recipe: Recipe, a: _Operand, b: _Operand) -> None:
        self.builder, self.a, self.b = builder, a, b
        self.axes, self.inner = make_axes(recipe.shape), make_axes(recipe.over, reduces=True)

    def result(self) -> View:
        a, b, inner = self.a, self.b, self.inner
        left, right, zero, over = a.number, b.number, b.zero, inner
        if self.builder.is_int4(right) and inner[-1].extent % 2 == 0 and inner[-1] in right.vars:
            left, right, over = self._in_nibbles()
            zero = zero + 8
        is_integer_sum = a.is_quantised and "16" not in a.number.dtype + b.number.dtype
        term = left * right if is_integer_sum else cast(left, "float32") * _less(right, zero)
        zero = zero if is_integer_sum else _NO_ZERO
        if b.parameters.isdisjoint(inner):
            total = cast(self._stage(term, self.axes, over), "float32")
            total = _times(_less(total, zero, lambda: self._sum(a.number, inner)), b.scale)
        else:
            group = [axis for axis in inner if axis not in b.parameters]
            share = -1 / math.prod(axis.extent for axis in group)
            offset = 0.0 if zero is _NO_ZERO else self._sum(a.number, group) * share * (zero * b.scale)
            total = self._stage(grouped(term, b.scale, offset), self.axes, over)
        total = _less(total, a.zero, lambda: self._sum(_times(_less(b.number, b.zero), b.scale), inner))
        value = _times(total, a.scale)
        return self.builder.compute(list(map(length_of, self.axes)), lambda _: value)

    def _in_nibbles(self) -> tuple[Expr, Expr, tuple[Var, ...]]:
        """The two sides and the sum's axes, with the numbers of `b` raised by 8 and packed two to a byte.

        A byte has one from each half of a group, so that neighbouring bytes meet neighbouring elements of `a`.
        """
        (*outer, last), number = self.inner, self.b.number
        place, half = Var("place", last.extent // 2), Var("half", 2)
        left, right = (substitute(own, {last: half * place.extent + place}) for own in (self.a.number, number))
        low, high = (cast(substitute(right, {half: as_expr(n)}) + 8, "uint4") for n in (0, 1))
        byte = self._stage(cast(low + high * 16, "uint8"), [v for v in (*self.axes, *outer, place) if v in right.vars])
        if self.builder.checks_int4:
            assert isinstance(number, Load)
            whole = number.buffer
            self.builder.fault(NOT_INT4, whole.dims, lambda index: (whole[index] < -8) | (whole[index] > 7))
        return left, cast(select(half > 0, call("truncdiv", byte, 16), byte), "uint4"), (*outer, place, half)

    def _sum(self, value: Expr, over: Sequence[Var]) -> Expr:
        kept = [axis for axis in (*self.axes, *self.inner) if axis in value.vars and axis not in over]
        return cast(self._stage(value, kept, over), "float32")

    def _stage(self, value: Expr, axes: Sequence[Var], over: Sequence[Var] = ()) -> Expr:
        """An element of a new stage along `axes`, which sums `value` along `over` if there are any."""
        shape, lengths = (tuple(map(length_of, own)) for own in (axes, over))
        renamed = dict(zip([*axes, *over], make_axes(shape) + make_axes(lengths, reduces=True), strict=True))
        recipe = Recipe("sum" if over else None, shape, lengths, (substitute(value, renamed),), keeps_order=True)
        return self.builder.add(recipe)[0][axes]
