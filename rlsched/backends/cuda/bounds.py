"""Bounds checks without their divisions.

A fused loop's checks compare quotients, as in `x // 5 < 3`. As `x < 15` they cost less, and often hold for all of a
vector's lanes at once, so that it can be loaded whole. NVRTC 13.5 also crashes on some kernels with the first form.
"""

from rlsched.ir.expr import INDEX, Call, Const, Expr, terms_of
from rlsched.ir.rewrite import rewrite
from rlsched.lower.program import Body, map_expressions


def without_divisions(body: Body) -> Body:
    return map_expressions(body, lambda expr: rewrite(expr, _undivided))


def _undivided(check: Expr) -> Expr:
    """Rewrite `x // d < c` as `x < c * d`. It relies on every index comparison having the form `terms < constant`."""
    if isinstance(check, Call) and check.op == "lt" and check.args[0].dtype == INDEX:
        match terms_of(check.args[0])[0]:
            case [(Call(op="floordiv", args=(index, Const() as divisor)), 1)]:
                return _undivided(index < check.args[1].lo * divisor.lo)
            case [(Call(op="floordiv", args=(index, Const() as divisor)), -1)]:
                return _undivided(index >= (1 - check.args[1].lo) * divisor.lo)
    return check
