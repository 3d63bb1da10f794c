"""Python's operators on expressions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rlsched.errors import Error

if TYPE_CHECKING:
    from rlsched.ir.expr import Expr, Operand


class Operators:
    """A mixin that turns each Python operator into the IR operation of that name."""

    __slots__ = ()

    def _apply(self, op: str, *operands: Any) -> Expr:
        raise NotImplementedError

    def __add__(self, other: Operand) -> Expr:
        return self._apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return self._apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return self._apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return self._apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return self._apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return self._apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return self._apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return self._apply("div", other, self)

    def __floordiv__(self, other: int) -> Expr:
        return self._apply("floordiv", self, other)

    def __mod__(self, other: int) -> Expr:
        return self._apply("mod", self, other)

    def __neg__(self) -> Expr:
        return self._apply("neg", self)

    def __abs__(self) -> Expr:
        return self._apply("abs", self)

    def __pow__(self, other: Operand) -> Expr:
        is_square = type(other) is int and other == 2
        return self._apply("mul", self, self) if is_square else self._apply("pow", self, other)

    def __rpow__(self, other: Operand) -> Expr:
        return self._apply("pow", other, self)

    def __lt__(self, other: Operand) -> Expr:
        return self._apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return self._apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return self._apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return self._apply("le", other, self)

    def __and__(self, other: Operand) -> Expr:
        return self._apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return self._apply("or", self, other)

    def __invert__(self) -> Expr:
        return self._apply("not", self)

    def __bool__(self) -> bool:
        raise Error("an expression has no truth value until the kernel runs; use select(), &, | and ~")
