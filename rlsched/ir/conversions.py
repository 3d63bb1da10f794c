"""Casts to and from the narrow types that machines lack, as arithmetic on their bits. Floats round to nearest even."""

import functools
from collections.abc import Sequence

from rlsched.ir.dtypes import DTYPE_BYTES, is_float, rounded
from rlsched.ir.expr import Call, Const, Expr, call, cast, select


def bits_of(constant: Const) -> int:
    """Of a narrow float, as a signed number."""
    return int(rounded(constant.value, constant.dtype).view(f"int{8 * DTYPE_BYTES[constant.dtype]}"))


def by_bits(conversion: Call) -> Expr | None:
    """None for a cast that every machine has."""
    (x,), dtype = conversion.args, conversion.dtype
    if dtype == "uint4":
        return _as(Call("cast", (_op("bitand", x, 15),), "uint8"), dtype)
    if x.dtype == "tfloat32":
        return _as(x, "float32")
    if dtype == "tfloat32":
        return _as(select(call("ne", x, x), 0x7FC00000, _op("shl", _shortened(_as(x, "int32"), 13), 13)), dtype)
    if x.dtype in ("bfloat16", "float16"):
        bits = cast(_as(x, "int16"), "int32")
        return _as(_op("shl", bits, 16) if x.dtype == "bfloat16" else _from_float16(bits), "float32")
    if dtype in ("bfloat16", "float16"):
        return _as(Call("cast", ((_to_bfloat16 if dtype == "bfloat16" else _to_float16)(x),), "int16"), dtype)
    return None


def packed(values: Sequence[Expr]) -> Expr:
    """The 32 bits of these values side by side, the first lowest."""
    bits = 32 // len(values)
    whole = [cast(_as(x, f"int{bits}") if is_float(x.dtype) else x, "int32") for x in values]
    parts = [_op("shl", _op("bitand", x, (1 << bits) - 1), n * bits) if bits < 32 else x for n, x in enumerate(whole)]
    return functools.reduce(functools.partial(_op, "bitor"), parts)


def _as(x: Expr, dtype: str) -> Expr:
    return Call("bitcast", (x,), dtype)


def _op(name: str, a: Expr, b: Expr | int) -> Expr:
    return Call(name, (a, cast(b, "int32")), "int32")


def _shortened(bits: Expr, places: int) -> Expr:
    return _op("ashr", bits + ((1 << places - 1) - 1) + _op("bitand", _op("ashr", bits, places), 1), places)


def _to_bfloat16(x: Expr) -> Expr:
    return select(call("ne", x, x), 0x7FC0, _shortened(_as(x, "int32"), 16))


def _from_float16(bits: Expr) -> Expr:
    size = _op("shl", _op("bitand", bits, 0x7FFF), 13)
    # The product corrects the exponent's bias, and normalises a subnormal.
    finite = _as(_as(size, "float32") * 2.0**112, "int32")
    magnitude = select(size >= 0x7C00 << 13, _op("bitor", size, 0x7F800000), finite)
    return _op("bitor", magnitude, _op("bitand", bits, -(1 << 31)))


def _to_float16(x: Expr) -> Expr:
    size = _op("bitand", bits := _as(x, "int32"), 0x7FFFFFFF)
    # Adding a half leaves exactly the bits of a subnormal at the bottom of the sum.
    subnormal = _as(_as(size, "float32") + 0.5, "int32") - (126 << 23)
    finite = select(size < 113 << 23, subnormal, _shortened(size - (112 << 23), 13))
    beyond = select(size > 0x7F800000, cast(0x7E00, "int32"), 0x7C00)
    return _op("bitor", select(size < 143 << 23, finite, beyond), _op("bitand", _op("ashr", bits, 16), 0x8000))
