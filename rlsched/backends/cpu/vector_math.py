"""exp, log, tanh and erf for float32 as plain arithmetic, since LLVM would call libm once for each lane.

A product is not fused into a subtraction, so some differences are written as sums.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from rlsched.ir.expr import Call, Expr, call, cast, const, select

# ln 2 in two parts, the first short enough that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds a small float to a whole number, and leaves that number in the low bits.
_ROUNDER = 1.5 * 2**23
_BIAS = 127


def _bits(x: Expr) -> Expr:
    return Call("bitcast", (x,), "int32")


def _from_bits(n: Expr) -> Expr:
    return Call("bitcast", (n,), "float32")


def _shift(n: Expr, places: int) -> Expr:
    """Left for positive `places`; right, keeping the sign, for negative."""
    return Call("shl" if places > 0 else "ashr", (n, const(abs(places), "int32")), "int32")


def _power_of_two(rounded: Expr) -> Expr:
    """From a float whose low bits hold the biased exponent."""
    return _from_bits(_shift(_bits(rounded), 23))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result: Expr = const(coefficients[-1], "float32")
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _fit(function: Callable[[float], float], lo: float, hi: float, degree: int) -> list[float]:
    """A near-minimax polynomial. Rounding to float32 makes it the same on every machine."""
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (lo, hi))
    return [float(c) for c in fitted.convert(kind=np.polynomial.Polynomial).coef.astype(np.float32)]


def _fit_log2_erfc() -> list[float]:
    """A polynomial for log2(erfc(t)) / t up to 4, weighted by what its error does to erfc."""
    t = np.linspace(0, 4, 401)[1:]
    exact = np.vectorize(math.erfc)(t)
    return np.polynomial.polynomial.polyfit(t, np.log2(exact) / t, 7, w=t * exact).astype(np.float32).tolist()


@functools.cache
def _coefficients() -> dict[str, list[float]]:
    return {
        "exp": [1.0, 1.0, *_fit(lambda r: (math.expm1(r) - r) / r**2, -0.35, 0.3501, 4)],
        "exp2": [1.0, *_fit(lambda r: (2**r - 1) / r, -0.5, 0.5001, 4)],
        "tanh": _fit(lambda s: (math.tanh(s**0.5) / s**0.5 - 1) / s, 0, 0.625**2, 4),
        "erf": _fit(lambda s: math.erf(s**0.5) / s**0.5, 0, 1, 6),
        "erfc": _fit(lambda t: math.log(math.erfc(t + 1)), 0, 3, 7),
        "log2 erfc": _fit_log2_erfc(),
    }


def _reduce(x: Expr, bias: int, factor: float = 1) -> tuple[Expr, Expr, Expr]:
    """exp(x) as m * 2**n: m times `factor`, n, and a float whose low bits hold n + bias."""
    rounded = x * math.log2(math.e) + (_ROUNDER + bias)
    whole = rounded - (_ROUNDER + bias)
    coefficients = [factor * own for own in _coefficients()["exp"]]
    return _polynomial(x + whole * -_LN2_HIGH + whole * -_LN2_LOW, coefficients), whole, rounded


def exp(x: Expr) -> Expr:
    # Clamped to where the result is 0 or infinite anyway. The comparisons let NaN through.
    above = select(x < -104.0, -104.0, x)
    if isinstance(x, Call) and x.op == "min" and const(0, "float32") in x.args:
        # With no positive power, one factor reaches the subnormals if the polynomial takes a part of it.
        fraction, _, rounded = _reduce(above, _BIAS + 32, 2.0**-32)
        return fraction * _power_of_two(rounded)
    return Call("scale", _reduce(select(above > 89.0, 89.0, above), 2 * _BIAS), "float32")


def scale(x: Expr, _: Expr, rounded: Expr) -> Expr:
    """x * 2**n, from `_reduce` with twice the bias. AVX-512 has an instruction for it."""
    # In two factors, as n can be past the range of one exponent.
    first = _shift(_shift(_bits(rounded), -1), 23)
    return x * _from_bits(first) * _from_bits(_shift(_bits(rounded), 23) - first)


def _moderate_exp(x: Expr) -> Expr:
    """exp(x) without clamping. It is valid for NaN and for |x| < 87."""
    fraction, _, rounded = _reduce(x, _BIAS)
    return fraction * _power_of_two(rounded)


def log(x: Expr) -> Expr:
    tiny = x < 2.0**-126
    bits = _bits(select(tiny, x * 2.0**24, x))
    # Splits x into 2**n times a number between sqrt(1/2) and sqrt(2).
    n = _shift(bits - int(np.float32(0.5**0.5).view(np.int32)), -23)
    mantissa = _from_bits(bits - _shift(n, 23))
    f = mantissa - 1.0
    whole = cast(n, "float32") - select(tiny, 24.0, 0.0)
    s = f / (f + 2.0)
    square = s * s
    rest = square * _polynomial(square, [2 / 3, 2 / 5, 2 / 7, 2 / 9]) + (1.0 - mantissa)
    result = whole * _LN2_HIGH + (f + s * rest + whole * _LN2_LOW)
    special = select(x < 0.0, math.nan, select(call("eq", x, 0.0), -math.inf, x))
    return select((x > 0.0) & (x < math.inf), result, special)


def tanh(x: Expr) -> Expr:
    size, square = call("abs", x), x * x
    far = 1.0 - 2.0 / (_moderate_exp(select(size > 10.0, 10.0, size) * 2.0) + 1.0)
    near = x * _polynomial(square, [1.0, *_coefficients()["tanh"]])  # As a product, it keeps the sign of zero.
    return select(size < 0.625, near, select(x < 0.0, -far, far))


def erf(x: Expr) -> Expr:
    size = call("abs", x)
    far = 1.0 + -_moderate_exp(_polynomial(select(size > 4.0, 4.0, size) - 1.0, _coefficients()["erfc"]))
    return select(size < 1.0, x * _polynomial(x * x, _coefficients()["erf"]), select(x < 0.0, -far, far))


def argument_of_one_plus_erf(expr: Expr) -> Expr | None:
    """The `x` of `1 + erf(x)`, which GELU has."""
    if isinstance(expr, Call) and expr.op == "add" and expr.dtype == "float32":
        for one, other in (expr.args, expr.args[::-1]):
            if one is const(1, "float32") and isinstance(other, Call) and other.op == "erf":
                return other.args[0]
    return None


def one_plus_erf(x: Expr) -> Expr:
    """From erfc(|x|) as a power of two. The sum needs no relative accuracy near x = 0, so one formula serves."""
    size = select(call("abs", x) > 4.0, 4.0, call("abs", x))
    power = size * _polynomial(size, _coefficients()["log2 erfc"])
    rounded = power + (_ROUNDER + _BIAS)
    fraction = _polynomial(power + ((_ROUNDER + _BIAS) - rounded), _coefficients()["exp2"])
    far = 1.0 + -fraction * _power_of_two(rounded)
    return 1.0 + select(x < 0.0, -far, far)


EXPANSIONS: dict[str, Callable[..., Expr]] = {"exp": exp, "scale": scale, "log": log, "tanh": tanh, "erf": erf}
