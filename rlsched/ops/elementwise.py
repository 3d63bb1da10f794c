"""Elementwise operators, with PyTorch's broadcasting, promotion and treatment of NaN."""

import math
from collections.abc import Callable
from functools import partial

from rlsched.errors import ZERO_DIVISOR, Error
from rlsched.ir.dtypes import DTYPE_BYTES, is_float, wide
from rlsched.ir.expr import Expr, Operand, call, cast, select
from rlsched.ir.sizes import Size
from rlsched.ops.builder import Index, View
from rlsched.ops.shapes import broadcast_at, broadcast_shape

Value = View | float


def common_dtype(*operands: Value) -> str:
    """Never a narrow one.

    A Python number widens the kind of the result, never its size. So does a tensor of rank 0 beside a larger one.
    """
    dtypes = [wide(x.dtype) if isinstance(x, View) else "float32" if isinstance(x, float) else "bool" for x in operands]
    dtype = max(dtypes, key=list(DTYPE_BYTES).index)
    sized = {wide(x.dtype) for x in operands if isinstance(x, View) and x.rank}
    if dtype == "int64" and sized - {"bool"} == {"int32"}:
        return "int32"
    return "int64" if dtype == "bool" and any(type(x) in (int, Size) for x in operands) else dtype


def apply(formula: Callable[..., Operand], *operands: Value, dtype: str | None = None) -> View:
    """One stage: `formula` of the operands' elements, after they are broadcast and promoted to `dtype`."""
    views = [x for x in operands if isinstance(x, View)]
    common = dtype or common_dtype(*operands)

    def value(index: Index) -> Operand:
        return formula(*[cast(broadcast_at(x, index) if isinstance(x, View) else x, common) for x in operands])

    return views[0].builder.compute(broadcast_shape(*[view.shape for view in views]), value)


def convert(x: View, dtype: str) -> View:
    return x if x.dtype == dtype else apply(lambda element: element, x, dtype=dtype)


def binary(op: str, a: Value, b: Value) -> View:
    if common_dtype(a, b) == "bool":
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
    return apply(partial(call, op), a, b)


add, subtract, multiply = partial(binary, "add"), partial(binary, "sub"), partial(binary, "mul")


def divide(a: Value, b: Value, rounding_mode: str | None = None) -> View:
    if rounding_mode is not None:
        return whole_division(rounding_mode, False, a, b)
    if not isinstance(b, View | Size) and 2**-100 < abs(b) < 2**100 and abs(math.frexp(b)[0]) == 0.5:
        return multiply(a, 1 / b)  # exact for a power of two
    return binary("div", a, b)


def whole_division(rounding: str, remainder: bool, a: Value, b: Value) -> View:
    """The quotient, rounded by "floor" or "trunc", or what it leaves."""
    if rounding not in ("floor", "trunc"):
        raise Error(f'there is no rounding_mode {rounding!r}; use "floor", "trunc" or None')
    in_floats = common_dtype(a, b) == "float32"
    if not in_floats and isinstance(b, View):
        b.builder.fault(ZERO_DIVISOR, b.shape, lambda index: call("eq", cast(b[index], common_dtype(a, b)), 0))
    elif not in_floats and b == 0:
        raise Error("an integer is divided by zero; use another divisor, or convert with .float()")

    def formula(x: Expr, y: Expr) -> Expr:
        rest = call("fmod", x, y)
        # Where the signs differ, rounding down is one step below rounding toward zero.
        is_below = ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))
        if remainder:
            return select(is_below, rest + y, rest) if rounding == "floor" else rest
        if rounding == "trunc":
            return ROUNDINGS["trunc"](x / y) if in_floats else call("truncdiv", x, y)
        quotient = (x - rest) / y if in_floats else call("truncdiv", x, y)
        quotient = select(is_below, quotient - 1, quotient)
        if not in_floats:
            return quotient
        # Rounding can leave that quotient just off a whole number, and a zero with the wrong sign.
        whole = call("floor", quotient)
        nearest = select(call("eq", quotient, 0), x / y * 0.0, select(quotient - whole > 0.5, whole + 1.0, whole))
        return select(call("eq", y, 0), x / y, nearest)

    return apply(formula, a, b)


def power(base: Value, exponent: Value) -> View:
    if isinstance(exponent, View) or exponent not in _POWERS:
        if common_dtype(base, exponent) != "float32":
            raise Error("this power of whole numbers is not supported; convert the base with .float()")
        return apply(partial(call, "pow"), base, exponent, dtype="float32")
    return apply(_POWERS[exponent], base, dtype=common_dtype(base, exponent))


_POWERS: dict[float, Callable[[Expr], Operand]] = {
    0: lambda x: cast(1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: lambda x: call("sqrt", x),
    -0.5: lambda x: 1.0 / call("sqrt", x),
    -1: lambda x: 1.0 / x,
    -2: lambda x: 1.0 / (x * x),
}


def where(condition: View, a: Value, b: Value) -> View:
    dtype = common_dtype(a, b)
    shape = broadcast_shape(*[x.shape for x in (condition, a, b) if isinstance(x, View)])

    def value(index: Index) -> Expr:
        sides = [cast(broadcast_at(x, index) if isinstance(x, View) else x, dtype) for x in (a, b)]
        return select(broadcast_at(condition, index), *sides)

    return condition.builder.compute(shape, value)


def clamp(x: View, low: Value | None = None, high: Value | None = None) -> View:
    if low is None or high is None:
        return binary("max", x, low) if low is not None else binary("min", x, high) if high is not None else x
    return apply(_clamp, x, low, high)


def _clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    return call("min", call("max", x, low), high)


def _sigmoid(x: Expr) -> Expr:
    return 1.0 / (1.0 + call("exp", -x))


def _log1p(x: Expr) -> Expr:
    # Near zero, 1 + x rounds away most of x.
    return select(call("abs", x) < 0.01, x * (1.0 + x * (x * (1 / 3 - x * 0.25) - 0.5)), call("log", 1.0 + x))


def _expm1(x: Expr) -> Expr:
    return select(call("abs", x) < 0.01, x * (1.0 + x * (0.5 + x * (1 / 6 + x * (1 / 24)))), call("exp", x) - 1.0)


def _softplus(x: Expr, beta: float = 1.0, threshold: float = 20.0) -> Expr:
    scaled = x if beta == 1 else x * beta
    smooth = _log1p(call("exp", scaled))
    return select(scaled > threshold, x, smooth if beta == 1 else smooth / beta)


def _elu(x: Expr, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Expr:
    return select(x > 0, x * scale, _expm1(x * input_scale) * (alpha * scale))


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return 0.5 * x * (1.0 + call("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1.0 + call("erf", x * math.sqrt(0.5)))


def _round(x: Expr, decimals: int = 0) -> Expr:
    """Halves go to the even neighbour."""
    if decimals:
        scale = 10.0 ** abs(decimals)
        return _round(x * scale) / scale if decimals > 0 else _round(x / scale) * scale
    below = call("floor", x)
    is_odd = call("ne", call("floor", below * 0.5) * 2.0, below)
    return select((x - below > 0.5) | (call("eq", x - below, 0.5) & is_odd), below + 1.0, below)


def _is_negative(x: Expr) -> Expr:
    """Whether x is negative, counting -0.0."""
    return (x < 0) | (1.0 / x < 0)


def _with_sign(magnitude: Expr, x: Expr) -> Expr:
    return select(_is_negative(x), -magnitude, magnitude)


def _angle(rise: Expr, run: Expr) -> Expr:
    """atan(rise / run) where neither is negative. Halving the angle brings the series within 1e-8 in nine terms."""
    slope = call("min", rise, run) / call("max", rise, run)
    slope = select(call("eq", rise, run), select(rise > 0, 1.0, 0.0), slope)
    half = slope / (1.0 + call("sqrt", 1.0 + slope * slope))
    series: Operand = 1 / 17
    for n in range(15, 0, -2):
        series = 1 / n - half * half * series
    return select(rise > run, math.pi / 2 - 2.0 * half * series, 2.0 * half * series)


def _atan2(y: Expr, x: Expr) -> Expr:
    angle = _angle(call("abs", y), call("abs", x))
    return _with_sign(select(_is_negative(x), math.pi - angle, angle), y)


def _cosine(sine: Expr) -> Expr:
    return call("sqrt", (1.0 - sine) * (1.0 + sine))


def _log_of_sum(x: Expr, excess: Expr) -> Expr:
    """log(1 + excess), where `excess` approaches 2x but overflows sooner."""
    return select(x > 1e9, call("log", x) + math.log(2), _log1p(excess))


def _asinh(x: Expr) -> Expr:
    size = call("abs", x)
    return _with_sign(_log_of_sum(size, size + x * x / (1.0 + call("sqrt", 1.0 + x * x))), x)


def _halved_exponentials(x: Expr) -> tuple[Expr, Expr]:
    """exp(|x|) / 2 and exp(-|x|) / 2. exp(x) itself overflows before half of it does."""
    root = call("exp", call("abs", x) * 0.5)
    return 0.5 * root * root, 0.5 / (root * root)


def _sinh(x: Expr) -> Expr:
    (large, small), square = _halved_exponentials(x), x * x
    near = x * (1.0 + square * (1 / 6 + square * (1 / 120 + square * (1 / 5040))))
    return select(square < 0.25, near, select(x < 0, small - large, large - small))


# Interpolates erfc(x) * exp(x * x) / t at Chebyshev points of t = 2 / (2 + x), for x from 0 to 11. Lowest power first.
_ERFC = (
    0.282061996, 0.282927772, 0.237853759, 0.2302377, -0.114863881,
    0.457569134, -0.720036676, 0.470992987, -0.142972336, 0.0162295388,
)  # fmt: skip


def _erfc(x: Expr) -> Expr:
    """erfc by its own series, since 1 - erf(x) cancels for large x."""
    t, series = 2.0 / (2.0 + call("abs", x)), cast(_ERFC[-1], "float32")
    for coefficient in reversed(_ERFC[:-1]):
        series = series * t + coefficient
    tail = call("exp", -(x * x)) * t * series
    return select(x < 0, 2.0 - tail, tail)


def _logit(x: Expr, eps: float | None = None) -> Expr:
    x = x if eps is None else _clamp(x, eps, 1 - eps)
    return call("log", x / (1.0 - x))


def _logaddexp(a: Expr, b: Expr) -> Expr:
    gap = select(call("eq", a, b), 0.0, call("abs", a - b))  # Subtracting equal infinities would give NaN.
    return call("max", a, b) + _log1p(call("exp", -gap))


def _hypot(a: Expr, b: Expr) -> Expr:
    """hypot in float64, where the squares cannot overflow. An infinite operand gives infinity even beside a NaN."""
    x, y = cast(a, "float64"), cast(b, "float64")
    is_infinite = call("eq", x * x, math.inf) | call("eq", y * y, math.inf)
    return select(is_infinite, math.inf, cast(call("sqrt", x * x + y * y), "float32"))


def _ignoring_nan(op: str, a: Expr, b: Expr) -> Expr:
    return select(call("ne", a, a), b, select(call("ne", b, b), a, cast(call(op, a, b), a.dtype)))


# Functions of two elements, which compute in float32.
FLOAT_PAIRS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "atan2": _atan2,
    "copysign": lambda a, b: _with_sign(call("abs", a), b),
    "hypot": _hypot,
    "logaddexp": _logaddexp,
    "xlogy": lambda a, b: select(call("eq", a, 0) & call("eq", b, b), 0.0, a * call("log", b)),
}

# These compute in the operands' own dtype.
PAIRS: dict[str, Callable[[Expr, Expr], Expr]] = {f"f{op}": partial(_ignoring_nan, op) for op in ("max", "min")}

# Functions of one element and some options, by PyTorch's names. These compute in float32.
FLOAT_FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: partial(call, name) for name in ("exp", "log", "tanh", "erf", "sqrt", "sin", "cos")},
    "rsqrt": lambda x: 1.0 / call("sqrt", x),
    "reciprocal": lambda x: 1.0 / x,
    "tan": lambda x: call("sin", x) / call("cos", x),
    "sinh": _sinh,
    "cosh": lambda x: call("add", *_halved_exponentials(x)),
    "asin": lambda x: _atan2(x, _cosine(x)),
    "acos": lambda x: _atan2(_cosine(x), x),
    "atan": lambda x: _with_sign(_angle(call("abs", x), cast(1, "float32")), x),
    "asinh": _asinh,
    "acosh": lambda x: _log_of_sum(x, x - 1.0 + call("sqrt", x - 1.0) * call("sqrt", x + 1.0)),
    "atanh": lambda x: 0.5 * (_log1p(x) - _log1p(-x)),
    "logit": _logit,
    "erfc": _erfc,
    "sinc": lambda x: select(call("eq", x, 0), 1.0, call("sin", x * math.pi) / (x * math.pi)),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "signbit": _is_negative,
    "exp2": lambda x: call("exp", x * math.log(2)),
    "expm1": _expm1,
    "log2": lambda x: call("log", x) * (1 / math.log(2)),
    "log10": lambda x: call("log", x) * (1 / math.log(10)),
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "log_sigmoid": lambda x: call("min", x, 0.0) - _log1p(call("exp", -call("abs", x))),
    "silu": lambda x: x / (1.0 + call("exp", -x)),
    "gelu": _gelu,
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1.0, 1 / alpha),
    "softplus": _softplus,
    "mish": lambda x: x * call("tanh", _softplus(x)),
    "leaky_relu": lambda x, negative_slope=0.01: select(x > 0, x, x * negative_slope),
    "hardsigmoid": lambda x: _clamp(x + 3.0, 0.0, 6.0) * (1 / 6),
    "hardswish": lambda x: x * _clamp(x + 3.0, 0.0, 6.0) * (1 / 6),
    "hardshrink": lambda x, lambd=0.5: select(call("abs", x) <= lambd, 0.0, x),
    "softshrink": lambda x, lambd=0.5: x - _clamp(x, -lambd, lambd),
    "frac": lambda x: x - ROUNDINGS["trunc"](x),
    "isinf": lambda x: call("eq", call("abs", x), math.inf),
    "isposinf": lambda x: call("eq", x, math.inf),
    "isneginf": lambda x: call("eq", x, -math.inf),
    "isfinite": lambda x: call("abs", x) < math.inf,
}

# These leave whole numbers as they are.
ROUNDINGS: dict[str, Callable[..., Expr]] = {
    "floor": partial(call, "floor"),
    "ceil": lambda x: -call("floor", -x),
    "trunc": lambda x: select(x < 0, -call("floor", -x), call("floor", x)),
    "round": _round,
}

# These compute in the operand's own dtype.
FORMULAS: dict[str, Callable[..., Expr]] = {
    "neg": partial(call, "neg"),
    "abs": partial(call, "abs"),
    "relu": lambda x: call("max", x, 0),
    **dict.fromkeys(("sign", "sgn"), lambda x: cast(cast(x > 0, x.dtype) - cast(x < 0, x.dtype), x.dtype)),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, cast(min_val, x.dtype), cast(max_val, x.dtype)),
    "threshold": lambda x, threshold, value: select(x <= cast(threshold, x.dtype), cast(value, x.dtype), x),
    "isnan": lambda x: call("ne", x, x),
    "logical_not": partial(call, "not"),
}


def unary(name: str, x: View, *options: object, **named: object) -> View:
    """Apply an entry of `FLOAT_FORMULAS`, `ROUNDINGS` or `FORMULAS`."""
    if name in ROUNDINGS and not is_float(x.dtype):
        return x
    formula = FORMULAS.get(name) or ROUNDINGS.get(name) or FLOAT_FORMULAS[name]
    return apply(lambda element: formula(element, *options, **named), x, dtype=None if name in FORMULAS else "float32")
