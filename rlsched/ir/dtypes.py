"""The types of elements.

A *narrow* one has fewer than 32 bits. It is only stored, selected and cast: arithmetic widens it to float32 or int32.
"""

import functools
from typing import Any, NamedTuple

import ml_dtypes  # Importing it also teaches NumPy the names "bfloat16" and "uint4".
import numpy as np


class DType(NamedTuple):
    kind: str  # "bool", "signed", "unsigned" or "float"
    bits: int


# In promotion order. Each element takes whole bytes, so two of uint4 are packed by arithmetic on a uint8.
DTYPES = {
    "bool": DType("bool", 1),
    "index": DType("signed", 64),
    "uint4": DType("unsigned", 4),
    "uint8": DType("unsigned", 8),
    "int8": DType("signed", 8),
    "int16": DType("signed", 16),
    "int32": DType("signed", 32),
    "int64": DType("signed", 64),
    "float16": DType("float", 16),
    "bfloat16": DType("float", 16),
    "tfloat32": DType("float", 19),  # float16's precision and float32's range, for a tensor core's operands alone
    "float32": DType("float", 32),
    "float64": DType("float", 64),
}
DTYPE_BYTES = {name: -(-dtype.bits // 8) for name, dtype in DTYPES.items()} | {"tfloat32": 4}
_WIDE = {name: "float32" if kind == "float" else "int32" for name, (kind, bits) in DTYPES.items() if 1 < bits < 32}


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_integer(dtype: str) -> bool:
    return "int" in dtype


def is_narrow(dtype: str) -> bool:
    return dtype in _WIDE


def wide(dtype: str) -> str:
    """The dtype that arithmetic on this one is done in."""
    return _WIDE.get(dtype, dtype)


@functools.cache
def whole_numbers(dtype: str) -> tuple[int, int]:
    """The least and the greatest of the run of them that it holds exactly."""
    kind, bits = DTYPES[dtype]
    if kind == "float":
        return -(most := 2 << ml_dtypes.finfo(dtype.replace("tfloat32", "float16")).nmant), most
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if kind == "signed" else (0, (1 << bits) - 1)


def holds(outer: str, inner: str) -> bool:
    """Whether every value of `inner` is one of `outer`."""
    if is_float(inner):
        return outer == inner or (is_float(outer) and DTYPES[outer].bits > DTYPES[inner].bits)
    (low, high), (least, most) = whole_numbers(outer), whole_numbers(inner)
    return low <= least and most <= high


def spacing(dtype: str) -> float:
    """The widest gap between neighbouring floats, relative to their size."""
    return float(ml_dtypes.finfo(dtype.replace("tfloat32", "float16")).eps)


def rounded(values: Any, dtype: str) -> np.ndarray:
    """Floats rounded to the nearest of a narrow type, by way of float32. NumPy holds a tfloat32 as a float32."""
    with np.errstate(over="ignore"):
        values = np.asarray(values, np.float32)
        if dtype != "tfloat32":
            return values.astype(dtype)
        bits = values.view(np.uint32)
        return np.where(values == values, (bits + 0xFFF + (bits >> 13 & 1) >> 13 << 13).view(np.float32), values)
