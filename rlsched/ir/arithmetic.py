"""Rewrites that every code generator applies, so that a machine's arithmetic gives what the IR defines."""

from rlsched.ir.dtypes import holds, is_integer, whole_numbers
from rlsched.ir.expr import Call, Const, Expr, call, cast, select


def guarded_division(division: Call) -> Expr:
    """An integer `truncdiv` or `fmod` as the machine's "quotient" or "remainder", which trap on 0 and may on -1."""
    a, b = division.args
    op = "quotient" if division.op == "truncdiv" else "remainder"
    if isinstance(b, Const) and b.value not in (0, -1):
        return Call(op, (a, b), a.dtype)
    traps = call("eq", b, 0) | call("eq", b, -1)
    return select(traps, a * b if op == "quotient" else 0, Call(op, (a, select(traps, 1, b)), a.dtype))


def with_rounded_terms(exponential: Call) -> Expr | None:
    """`exp(a + b)` as `exp(a - -b)`, since no product is fused into a subtraction. None for other arguments."""
    match exponential.args:
        case [Call(op="add", args=(a, b))]:
            return call("exp", a - (-b))
    return None


def ungrouped(point: Call) -> Expr:
    """One point of a `grouped` sum, where the schedule does not add a group's terms first."""
    term, scale, offset = point.args
    return cast(term, "float32") * scale + offset


def whole_range(value: Expr) -> tuple[int, int]:
    """Of an integer, such as a quantised weight less its zero point."""
    match value:
        case Const():
            return value.value, value.value
        case Call(op="cast", args=(source,)) if is_integer(source.dtype) and holds(value.dtype, source.dtype):
            return whole_range(source)
        case Call(op="add" | "sub", args=(a, b)):
            (low, high), (least, most) = whole_range(a), whole_range(b)
            ends = (low + least, high + most) if value.op == "add" else (low - most, high - least)
            if max(map(abs, ends)) <= whole_numbers(value.dtype)[1]:
                return ends
    return whole_numbers(value.dtype)
