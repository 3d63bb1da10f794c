"""Resizing and sampling over a tensor's last dimensions, with PyTorch's filters and conventions.

Where a result's pixel lies in the source is worked out in whole numbers, so float32 and float64 agree on its taps.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction

from rlsched.errors import Error
from rlsched.ir.dtypes import is_float
from rlsched.ir.expr import Expr, all_of, call, cast, lookup, select
from rlsched.ops.builder import Index, View
from rlsched.ops.elementwise import FLOAT_FORMULAS, ROUNDINGS
from rlsched.ops.shapes import replaced

_MOST_DENOMINATOR = 1 << 16  # of a scale that was given as a float


def _cubic(sharpness: float, distance: Expr) -> Expr:
    """Keys's filter, at a distance of 0 or more."""
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1.0
    far = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * sharpness
    return select(distance < 1, near, select(distance < 2, far, 0.0))


def _lanczos(distance: Expr) -> Expr:
    return select(distance < 3, FLOAT_FORMULAS["sinc"](distance) * FLOAT_FORMULAS["sinc"](distance * (1 / 3)), 0.0)


# Each filter's reach in pixels, and its weight at a distance.
_ANTIALIASING: dict[str, tuple[int, Callable[[Expr], Expr]]] = {
    "linear": (1, lambda distance: call("max", 1.0 - distance, 0.0)),
    "cubic": (2, functools.partial(_cubic, -0.5)),
    "lanczos": (3, _lanczos),
}


def _taps(mode: str, past: Expr) -> dict[int, Expr]:
    """The weights of the pixels around a point, by their offset from the pixel that it is `past`."""
    if mode == "linear":
        return {0: 1.0 - past, 1: past}
    return {offset: _cubic(-0.75, past - offset if offset < 1 else offset - past) for offset in (-1, 0, 1, 2)}


def _total(terms: Sequence[Expr]) -> Expr:
    """In halves, which keeps the expression shallow."""
    return terms[0] if len(terms) == 1 else _total(terms[: len(terms) // 2]) + _total(terms[len(terms) // 2 :])


def _step(side: int, size: int, factor: float | None, align_corners: bool = False) -> Fraction:
    """The source's pixels from one of the result's to the next."""
    if align_corners:
        return Fraction(side - 1, size - 1) if size > 1 else Fraction(0)
    return Fraction(1 / factor).limit_denominator(_MOST_DENOMINATOR) if factor else Fraction(side, size)


def _position(at: Expr, step: Fraction, shift: Fraction) -> tuple[Expr, Expr]:
    """`at * step + shift`, as a whole pixel and the part of one that is left."""
    unit = math.lcm(step.denominator, shift.denominator)
    scaled = at * int(step * unit) + int(shift * unit)
    return scaled // unit, cast(scaled % unit, "float32") * (1 / unit)


def _interpolated(x: View, dim: int, size: int, step: Fraction, mode: str, align_corners: bool) -> View:
    def element(index: Index) -> Expr:
        pixel, past = _position(index[dim], step, Fraction(0) if align_corners else (step - 1) / 2)
        taps = _taps(mode, past).items()
        return _total([x[replaced(index, dim, lookup(pixel + n, x.shape[dim]))] * weight for n, weight in taps])

    return x.builder.compute(replaced(x.shape, dim, size), element)


def _antialiased(x: View, dim: int, size: int, step: Fraction, mode: str) -> View:
    """The filter widens with the step, and its weights are scaled to add up to 1 inside the image."""
    (reach, weight_at), widening, builder = _ANTIALIASING[mode], max(step, Fraction(1)), x.builder
    reach = math.ceil(reach * widening)

    def tap(at: Expr, number: Expr) -> tuple[Expr, Expr]:
        pixel, past = _position(at, step, (step - 1) / 2)
        return pixel + number + 1 - reach, abs(cast(number + 1 - reach, "float32") - past) * float(1 / widening)

    def weight(index: Index) -> Expr:
        pixel, distance = tap(*index)
        return select((pixel >= 0) & (pixel < x.shape[dim]), weight_at(distance), 0.0)

    weights = builder.compute([size, 2 * reach], weight)
    totals = builder.reduce("sum", [size], [2 * reach], lambda index, k: weights[[*index, *k]])
    shares = builder.compute(weights.shape, lambda index: weights[index] / totals[index[:1]])

    def term(index: Index, k: Index) -> Expr:
        return x[replaced(index, dim, lookup(tap(index[dim], k[0])[0], x.shape[dim]))] * shares[[index[dim], k[0]]]

    return builder.reduce("sum", replaced(x.shape, dim, size), [2 * reach], term)


def resize(
    mode: str, antialias: bool, x: View, sizes: Sequence[int], align_corners: bool, *factors: float | None
) -> View:
    """`mode` is "linear" or "cubic", or with `antialias` "lanczos". One dimension is resized at a time."""
    if not is_float(x.dtype):
        raise Error("whole numbers cannot be interpolated; convert them with .float()")
    for dim, size, factor in reversed(list(itertools.zip_longest(range(x.rank)[-len(sizes) :], sizes, factors))):
        step = _step(x.shape[dim], size, factor, align_corners)
        # PyTorch keeps a side whose size stays, whatever its factor, except under the plain cubic filter.
        if size != x.shape[dim] or (step != 1 and mode == "cubic" and not antialias):
            arguments = x, dim, size, step, mode
            x = _antialiased(*arguments) if antialias else _interpolated(*arguments, align_corners)
    return x


def nearest(x: View, sources: Sequence[Sequence[int]], factors: Sequence[float | None], is_centred: bool) -> View:
    """`sources` has, for each of the last dimensions, the pixel that each of the result's copies.

    Those follow from the factor, except where PyTorch's float32 has rounded them to a neighbour.
    """

    def source(at: Expr, side: int, wanted: Sequence[int], factor: float | None) -> Expr:
        step = _step(side, len(wanted), factor)
        shift = step / 2 * is_centred
        errors = {n: pixel - min(math.floor(n * step + shift), side - 1) for n, pixel in enumerate(wanted)}
        pixel = lookup(_position(at, step, shift)[0], side)
        fixes = [select(call("eq", at, n), error, 0) for n, error in errors.items() if error]
        return lookup(pixel + _total(fixes), side) if fixes else pixel

    count = len(sources)
    shape = [*x.shape[:-count], *map(len, sources)]

    def element(index: Index) -> list[Expr]:
        return [*index[:-count], *map(source, index[-count:], x.shape[-count:], sources, factors)]

    view = x.reindexed(shape, element)
    return x.builder.compute(shape, view.__getitem__) if view.element.looks_up else view


def _padded(at: Expr, side: int, padding: str, align_corners: bool) -> Expr:
    """Where a coordinate outside the image reads from, unless that is zeros."""
    if padding == "zeros":
        return at
    if padding == "reflection" and (span := side - align_corners):
        start = 0.0 if align_corners else -0.5
        folded = abs(at - start)
        folded = folded - call("floor", folded / (2.0 * span)) * (2.0 * span)
        at = call("min", folded, 2.0 * span - folded) + start
    return select(at > 0, call("min", at, side - 1.0), 0.0)


def grid_sample(x: View, grid: View, mode: str, padding: str, align_corners: bool) -> View:
    """`mode` is "linear", "nearest" or "cubic", and `padding` is "zeros", "border" or "reflection"."""
    sides, builder = x.shape[2:], x.builder

    def coordinates(dim: int) -> View:
        def element(index: Index) -> Expr:
            at = (grid[[*index, len(sides) - 1 - dim]] + 1.0) * ((sides[dim] - align_corners) / 2)
            at = at if align_corners else at - 0.5
            return at if mode == "cubic" else _padded(at, sides[dim], padding, align_corners)

        return builder.compute(grid.shape[:-1], element)

    def taps(at: Expr, side: int) -> list[tuple[Expr, Expr, Expr]]:
        """Each one's pixel, whether that is in the image, and its weight."""
        first, found = ROUNDINGS["round" if mode == "nearest" else "floor"](at), []
        for offset, weight in ({0: cast(1, "float32")} if mode == "nearest" else _taps(mode, at - first)).items():
            pixel = _padded(first + offset, side, padding, align_corners) if mode == "cubic" else first + offset
            is_inside = (pixel > -1) & (pixel < side)
            found.append((lookup(cast(select(is_inside, pixel, 0.0), "int32"), side), is_inside, weight))
        return found

    places = list(map(coordinates, range(len(sides))))

    def element(index: Index) -> Expr:
        (batch, channel, *point), terms = index, []
        for corner in itertools.product(*[taps(own[[batch, *point]], n) for own, n in zip(places, sides, strict=True)]):
            pixels, are_inside, weights = zip(*corner, strict=True)
            value = select(all_of(are_inside), x[[batch, channel, *pixels]], 0.0)
            terms.append(value * functools.reduce(operator.mul, weights))
        return _total(terms)

    return builder.compute([*x.shape[:2], *grid.shape[1:-1]], element)
