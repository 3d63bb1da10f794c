"""Comparing a result with what it should be."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from rlsched.ir.dtypes import is_float, is_narrow, spacing

TOLERANCE = 1e-4  # of an element's own size, or of its tensor's scale if that is larger
_OUTLIER = 32  # A magnitude more than this many times the upper quartile is an outlier.
_PIECE = 1 << 20  # elements compared at once, which bounds the temporaries
_MOST_ROUGH = 0.15


def scale_of(expected: np.ndarray) -> float:
    """The largest ordinary magnitude in a tensor. An element that cancels to nearly zero keeps errors of that order.

    Outliers above 1 do not count. Those up to 1 do, as a sharp softmax has few values that are not tiny.
    """
    # A histogram of the magnitudes, by their exponent and first seven bits. It leaves out zero, infinity and NaN.
    counts, flat = np.zeros(1 << 15, np.int64), expected.reshape(-1)
    for start in range(0, flat.size, _PIECE):
        with np.errstate(over="ignore"):
            bits = np.abs(flat[start : start + _PIECE].astype(np.float32, copy=False)).view(np.int32)
        counts += np.bincount(bits >> 16, minlength=counts.size)
    bins = np.flatnonzero(counts).astype(np.int32)
    sizes = (bins << 16).view(np.float32)
    counted = (sizes > 0) & (sizes < np.inf)
    sizes, counts = sizes[counted].astype(float), counts[bins[counted]]
    if not sizes.size:
        return float(np.finfo(np.float32).tiny)
    # A value that fills much of the tensor, as a mask's does, counts once.
    ranks = np.cumsum(np.where(counts * 100 > counts.sum(), 1, counts))
    quartile = sizes[np.searchsorted(ranks, (ranks[-1] - 1) * 3 // 4, "right")]
    return float(sizes[sizes <= max(_OUTLIER * quartile, 1)][-1])


def mismatch(actual: Any, expected: Any, scale: float | None = None, slack: Any = 0, dtype: str = "") -> str | None:
    """Describes the first wrong element, as "[1, 2] is 3.0, and should be 4.0". None if all are right.

    The arrays have one shape. NaN, infinities, integers and booleans must match exactly. CuPy arrays need `scale`,
    which is otherwise `scale_of(expected)`. A narrow float may also be the next one, and any number `slack` away, which
    may be an array. `dtype` is what both arrays were widened from, if they were.
    """
    step = tiny = 0.0
    if is_float(dtype := dtype or actual.dtype.name) and is_narrow(dtype):
        step, tiny = spacing(dtype), float(np.ones((), np.uint16).view(dtype))
    if step and actual.dtype.name == dtype:
        with np.errstate(over="ignore"):
            actual, expected = (own.astype(dtype, copy=False).astype(np.float32) for own in (actual, expected))
    is_rounded = expected.dtype.kind == "f"
    if is_rounded and scale is None:
        scale = scale_of(expected)
    ours, theirs = actual.reshape(-1), expected.reshape(-1)
    piece = _PIECE if isinstance(theirs, np.ndarray) else 16 * _PIECE  # Each piece costs a wait for the GPU.
    for start in range(0, theirs.size, piece):
        a, b = ours[start : start + piece], theirs[start : start + piece]
        with np.errstate(all="ignore"):
            # Nearly always every error is within the smallest tolerance, which is much quicker to see.
            if is_rounded and scale and max((error := a - b).max(), -error.min()) <= TOLERANCE * scale:
                continue
            right = a == b
            if is_rounded:
                # Compare a quotient, so that an infinite reference value does not give an infinite tolerance.
                right |= abs(a - b) / abs(b).clip(scale, None) <= TOLERANCE
                right |= (a != a) & (b != b)
            if step or np.ndim(slack) or slack:
                room = slack.reshape(-1)[start : start + piece] if np.ndim(slack) else slack
                right |= abs(a.astype(float) - b) - step * abs(b) <= room + tiny + TOLERANCE * is_rounded * (scale or 0)
        if not right.all():
            at = start + int(right.argmin())
            return f"{[int(i) for i in np.unravel_index(at, expected.shape)]} is {ours[at]}, and should be {theirs[at]}"
    return None


def rough_mismatch(actual: np.ndarray, expected: np.ndarray, share: float) -> str | None:
    """For two results that were rounded to narrow types at different places, and so differ in every element.

    The root of the mean square of the differences may be `share` of that of the elements. That share of
    truth values and positions may differ, as some come from near ties.
    """
    if not share:
        return mismatch(actual, expected)
    if expected.dtype.name in ("bool", "int32", "int64"):
        return None if np.mean(actual != expected) <= share else mismatch(actual, expected)
    a, b = actual.astype(np.float32), expected.astype(np.float32)
    scale = scale_of(b)
    is_ordinary = abs(b) <= 2 * scale
    with np.errstate(all="ignore"):
        is_near = (a == b) | ((a != a) & (b != b)) | (abs(a - b) / abs(b) <= share)
        error, size = (float(np.square(own[is_ordinary] / scale, dtype=float).sum()) for own in (a - b, b))
    return None if error <= share**2 * size and (is_near | is_ordinary).all() else mismatch(actual, expected)


def rough_share(dtypes: Iterable[str], steps: int) -> float:
    """For `rough_mismatch`, after this many steps of computing in these dtypes. Their errors add like a random walk."""
    gaps = [spacing(own) if is_float(own) else 2**-7 for own in dtypes if is_narrow(own)]
    return min(_MOST_ROUGH, 2 * max(gaps, default=0) * math.sqrt(steps))
