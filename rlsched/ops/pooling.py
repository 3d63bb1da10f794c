"""Pooling over a tensor's last dimensions."""

import math
from collections.abc import Sequence
from typing import Any

from rlsched.errors import Error
from rlsched.ir.dtypes import is_float
from rlsched.ir.expr import Expr, all_of, as_expr, call, select
from rlsched.ir.sizes import varies
from rlsched.ir.stage import REDUCERS
from rlsched.ops.builder import Index, View, flatten
from rlsched.ops.convolutions import Sizes, per_dimension, window_counts
from rlsched.ops.elementwise import divide
from rlsched.ops.shapes import pad


def _sides(x: View, count: int) -> tuple[int, ...]:
    if x.rank not in (count + 1, count + 2):
        raise Error(
            f"the shape {x.shape} does not have {count} spatial dimensions; give rank {count + 1} or {count + 2}"
        )
    return x.shape[-count:]


class _Windows:
    """Windows of a fixed size. With `ceil_mode`, the last may overhang the padding."""

    def __init__(
        self, x: View, count: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
    ) -> None:
        self.x, self.sides = x, _sides(x, count)
        self.kernel = per_dimension("kernel_size", kernel, count)
        self.steps = per_dimension("stride", stride or kernel, count)
        self.before = per_dimension("padding", padding, count, 0)
        self.gaps = per_dimension("dilation", dilation, count)
        self.after = list(self.before)
        for dim, (side, width, step) in enumerate(zip(self.sides, self.before, self.steps, strict=True)):
            span = (self.kernel[dim] - 1) * self.gaps[dim] + 1
            if 2 * width > span:
                raise Error(f"padding={padding} is more than half of the window; use less")
            overhang = -(side + 2 * width - span) % step if ceil_mode else 0
            if ceil_mode and width + overhang < span:  # the last window starts before the input ends
                self.after[dim] += overhang

    def reduce(self, reducer: str, fill: float) -> View:
        count = len(self.sides)
        padded = pad(self.x, [*[(0, 0)] * (self.x.rank - count), *zip(self.before, self.after, strict=True)], fill)
        counts = window_counts(padded.shape[-count:], self.kernel, self.steps, self.gaps)

        def element(index: Index, tap: Index) -> Expr:
            parts = zip(index[-count:], self.steps, tap, self.gaps, strict=True)
            return padded[[*index[:-count], *(place * step + t * gap for place, step, t, gap in parts)]]

        return self.x.builder.reduce(reducer, [*self.x.shape[:-count], *counts], self.kernel, element)

    def first_maxima(self, shape: Sequence[int]) -> View:
        """Their positions in the plane."""
        count, lowest = len(self.sides), REDUCERS["max"](self.x.dtype).identity[0]

        def element(index: Index, tap: Index) -> list[Expr]:
            parts = zip(index[-count:], self.steps, tap, self.gaps, self.before, strict=True)
            at = [place * step + t * gap - width for place, step, t, gap, width in parts]
            inside = all_of((own >= 0) & (own < side) for own, side in zip(at, self.sides, strict=True))
            # Padding has a position after every pixel's, so it loses a tie.
            position = select(inside, flatten(at, self.sides), math.prod(self.sides))
            return [select(inside, self.x[[*index[:-count], *at]], lowest), position]

        return self.x.builder.reduce_tuple("argmax", shape, self.kernel, element)[1]

    def area(self, place: Index, with_padding: bool) -> Expr:
        total = as_expr(1)
        for at, side, size, step, width in zip(place, self.sides, self.kernel, self.steps, self.before, strict=True):
            start, margin = at * step - width, width if with_padding else 0
            total = total * (call("min", start + size, side + margin) - call("max", start, -margin))
        return total


def max_pool(
    count: int,
    x: View,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    with_positions: bool = False,
) -> Any:
    windows = _Windows(x, count, kernel, stride, padding, dilation, ceil_mode)
    values = windows.reduce("max", REDUCERS["max"](x.dtype).identity[0].value)
    return (values, windows.first_maxima(values.shape)) if with_positions else values


def average_pool(
    count: int,
    x: View,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> View:
    if not is_float(x.dtype):
        raise Error("averages of whole numbers are not supported; convert them with .float()")
    windows = _Windows(x, count, kernel, stride, padding, 1, ceil_mode)
    total = windows.reduce("sum", 0.0)
    if divisor is not None:
        return divide(total, float(divisor))
    return x.builder.compute(total.shape, lambda index: total[index] / windows.area(index[-count:], count_padding))


def _longest_window(side: int, count: int) -> int:
    if varies(side):
        return (side + count - 1) // count + (count > 1)
    return max(-(-(i + 1) * side // count) - i * side // count for i in range(count))


class _AdaptiveWindows:
    """Windows that divide each side into a given number of parts, as evenly as they can."""

    def __init__(self, x: View, counts: Sequence[int]) -> None:
        self.count = len(counts)
        self.pairs = list(zip(_sides(x, self.count), per_dimension("output_size", counts, self.count), strict=True))
        self.shape = [*x.shape[: -self.count], *counts]
        self.longest = [_longest_window(side, n) for side, n in self.pairs]

    def bounds(self, index: Index) -> list[tuple[Expr, Expr]]:
        places = zip(index[-self.count :], self.pairs, strict=True)
        return [(i * side // n, ((i + 1) * side + n - 1) // n) for i, (side, n) in places]


def adaptive_average_pool(x: View, counts: Sequence[int]) -> View:
    windows = _AdaptiveWindows(x, counts)

    def element(index: Index, tap: Index) -> Expr:
        places = [(start + t, stop) for (start, stop), t in zip(windows.bounds(index), tap, strict=True)]
        value = x[[*index[: -windows.count], *(at for at, _ in places)]]
        return select(all_of(at < stop for at, stop in places), value, 0.0)

    def area(index: Index) -> Expr:
        return math.prod((stop - start for start, stop in windows.bounds(index)), start=as_expr(1))

    total = x.builder.reduce("sum", windows.shape, windows.longest, element)
    return x.builder.compute(total.shape, lambda index: total[index] / area(index))


def adaptive_max_pool(x: View, counts: Sequence[int]) -> tuple[View, View]:
    """The maxima and their positions in the plane."""
    windows = _AdaptiveWindows(x, counts)

    def element(index: Index, tap: Index) -> list[Expr]:
        # A short window reads its last element again, which does not change a maximum.
        at = [call("min", start + t, stop - 1) for (start, stop), t in zip(windows.bounds(index), tap, strict=True)]
        return [x[[*index[: -windows.count], *at]], flatten(at, x.shape[-windows.count :])]

    values = x.builder.reduce("max", windows.shape, windows.longest, lambda index, tap: element(index, tap)[0])
    return values, x.builder.reduce_tuple("argmax", windows.shape, windows.longest, element)[1]
