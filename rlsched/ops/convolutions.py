"""Convolutions in any number of dimensions. Padding is a stage of its own, so that the sum is a plain product."""

from collections.abc import Sequence
from typing import Any

from rlsched.errors import Error
from rlsched.ir.expr import Expr, all_of, call, select
from rlsched.ops.builder import Index, View
from rlsched.ops.shapes import pad, permute, read_padded

# One number for every spatial dimension, or one for each.
Sizes = int | Sequence[int]


def per_dimension(name: str, sizes: Sizes, count: int, least: int = 1) -> list[int]:
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    if len(listed) not in (1, count) or min(listed) < least:
        raise Error(f"{name}={sizes} does not fit {count} dimensions; give one or {count} numbers, {least} or more")
    return listed * (count // len(listed))


def window_counts(sides: Sequence[int], kernel: Sequence[int], stride: Sequence[int], gap: Sequence[int]) -> list[int]:
    """How many windows fit along each padded side."""
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, gap, strict=True)]
    if any(span > side for span, side in zip(spans, sides, strict=True)):
        raise Error(
            f"a window of {tuple(spans)} is larger than the padded input {tuple(sides)}; shrink it, or pad more"
        )
    return [(side - span) // step + 1 for side, span, step in zip(sides, spans, stride, strict=True)]


def _arranged(batch: Any, channel: Any, space: Sequence[Any], channels_last: bool) -> list[Any]:
    return [batch, *space, channel] if channels_last else [batch, channel, *space]


def _parts(items: Sequence[Any], channels_last: bool) -> tuple[Any, Any, Sequence[Any]]:
    return (items[0], items[-1], items[1:-1]) if channels_last else (items[0], items[1], items[2:])


def _check(x: View, weight: View, groups: int, fits: bool) -> None:
    if x.rank != weight.rank or weight.rank < 3 or not fits or weight.shape[0] % groups:
        raise Error(
            f"an input of shape {x.shape} does not fit a weight of {weight.shape} in {groups} groups; "
            "make their ranks and channels agree, and divide the channels evenly among the groups"
        )


def _sum_over_window(x: View, shape: Sequence[int], depth: int, kernel: Sequence[int], last: bool, term: Any) -> View:
    """Sum `term(batch, channel, place, input channel, tap)`, with the axes in the order of the layout."""

    def value(index: Index, inner: Index) -> Expr:
        return term(*_parts(index, last), *_parts([0, *inner], last)[1:])

    return x.builder.reduce("sum", shape, _arranged(0, depth, kernel, last)[1:], value)


def convolution(
    x: View,
    weight: View,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> View:
    """`weight` is (out, in / groups, *kernel), whatever the layout of `x` and the result."""
    _check(x, weight, groups, x.rank > 2 and _parts(x.shape, channels_last)[1] == weight.shape[1] * groups)
    filters, depth, *kernel = weight.shape
    steps, gaps = per_dimension("stride", stride, len(kernel)), per_dimension("dilation", dilation, len(kernel))
    if isinstance(padding, str):
        totals = [(size - 1) * gap * (padding == "same") for size, gap in zip(kernel, gaps, strict=True)]
        widths = [(total // 2, total - total // 2) for total in totals]
    else:
        widths = [(width, width) for width in per_dimension("padding", padding, len(kernel), 0)]
    padded = pad(x, _arranged((0, 0), (0, 0), widths, channels_last))
    counts = window_counts(_parts(padded.shape, channels_last)[2], kernel, steps, gaps)

    def term(n: Expr, f: Expr, place: Index, c: Expr, tap: Index) -> Expr:
        at = [p * step + t * gap for p, step, t, gap in zip(place, steps, tap, gaps, strict=True)]
        # The builder removes this division by splitting the filters into (group, filter in group).
        channel = f // (filters // groups) * depth + c
        return padded[_arranged(n, channel, at, channels_last)] * weight[[f, c, *tap]]

    shape = _arranged(x.shape[0], filters, counts, channels_last)
    return _sum_over_window(x, shape, depth, kernel, channels_last, term)


def columns(x: View, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> View:
    """Each window of an image as a column, as `torch.nn.functional.unfold` gives them."""
    sizes, gaps = per_dimension("kernel_size", kernel, 2), per_dimension("dilation", dilation, 2)
    steps, widths = per_dimension("stride", stride, 2), per_dimension("padding", padding, 2, 0)
    padded = pad(x, [(0, 0)] * (x.rank - 2) + [(width, width) for width in widths])
    counts = window_counts(padded.shape[-2:], sizes, steps, gaps)

    def source(index: Index) -> Index:
        parts = zip(index[-2:], steps, index[-4:-2], gaps, strict=True)
        return [*index[:-4], *(place * step + tap * gap for place, step, tap, gap in parts)]

    windows = padded.reindexed([*x.shape[:-2], *sizes, *counts], source)
    return windows.reshaped([*x.shape[:-3], x.shape[-3] * sizes[0] * sizes[1], counts[0] * counts[1]])


class _TransposedSide:
    """One spatial dimension of a transposed convolution, as a gather from a padded copy of the input.

    Where the stride divides the kernel, each output phase uses only its own taps. Otherwise zeros go between the
    input's elements, which multiplies the work by the stride.
    """

    def __init__(self, side: int, kernel: int, stride: int, padding: int, extra: int, gap: int) -> None:
        self.size = (side - 1) * stride - 2 * padding + gap * (kernel - 1) + extra + 1
        if self.size < 1 or extra >= max(stride, gap):
            raise Error(
                f"padding={padding} and output_padding={extra} do not fit an input side of {side}; "
                "pad less, and keep output_padding below the stride or the dilation"
            )
        self.phases = stride if gap == 1 and kernel % stride == 0 else 1
        self.spread, self.taps = stride // self.phases, kernel // self.phases
        self.padding, self.gap = padding, gap
        self.rounded = (self.size + self.phases - 1) // self.phases * self.phases
        reach = gap * (self.taps - 1)
        self.first = padding // self.phases - reach
        self.padded = (self.rounded - 1 + padding) // self.phases - self.first + 1

    def reads(self, place: Expr, tap: Expr) -> tuple[Expr, Expr]:
        """The positions in the padded input and in the kernel."""
        phase = place % self.phases
        if self.phases == 2:  # With two phases the shift is affine in the phase, so it needs no division.
            shift = phase * (self.padding % 2) + self.padding // 2
        else:
            shift = (phase + self.padding) // self.phases
        source = place // self.phases + shift - tap * self.gap - self.first
        return source, phase + self.padding + (tap - shift) * self.phases if self.phases > 1 else tap


def transposed_convolution(
    x: View,
    weight: View,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    channels_last: bool = False,
) -> View:
    """`weight` is (in, out / groups, *kernel), whatever the layout of `x` and the result."""
    _check(x, weight, groups, x.rank > 2 and _parts(x.shape, channels_last)[1] == weight.shape[0])
    channels, width, *kernel = weight.shape
    depth, count = channels // groups, len(kernel)
    settings = zip(
        _parts(x.shape, channels_last)[2],
        kernel,
        per_dimension("stride", stride, count),
        per_dimension("padding", padding, count, 0),
        per_dimension("output_padding", output_padding, count, 0),
        per_dimension("dilation", dilation, count),
        strict=True,
    )
    sides = [_TransposedSide(*setting) for setting in settings]

    def spread(index: Index) -> Expr:
        n, c, place = _parts(index, channels_last)
        at = [(p + side.first, side.spread) for p, side in zip(place, sides, strict=True)]
        element = read_padded(x, _arranged(n, c, [p // step for p, step in at], channels_last))
        return select(all_of(call("eq", p % step, 0) for p, step in at), element, 0.0)

    shape = _arranged(x.shape[0], channels, [side.padded for side in sides], channels_last)
    is_plain = tuple(shape) == x.shape and all(side.first == 0 and side.spread == 1 for side in sides)
    padded = x if is_plain else x.builder.compute(shape, spread)

    def term(n: Expr, f: Expr, place: Index, c: Expr, tap: Index) -> Expr:
        at, taps = zip(*[side.reads(p, t) for side, p, t in zip(sides, place, tap, strict=True)], strict=True)
        channel = f // width * depth + c
        return padded[_arranged(n, channel, at, channels_last)] * weight[[channel, f % width, *taps]]

    shape = _arranged(x.shape[0], width * groups, [side.rounded for side in sides], channels_last)
    result = _sum_over_window(x, shape, depth, [side.taps for side in sides], channels_last, term)
    shape = _arranged(x.shape[0], width * groups, [side.size for side in sides], channels_last)
    return result.reindexed(shape, lambda index: index)


def weight_from_channels_last(weight: View, transposed: bool = False) -> View:
    """View a weight stored as (*kernel, in, out) in the order that the convolutions here take."""
    return permute(weight, [*((-2, -1) if transposed else (-1, -2)), *range(weight.rank - 2)])


def capsule_convolution(x: View, weight: View, stride: int = 1, padding: int = 0) -> View:
    """A convolution whose elements are square matrices: (n, h, w, s, s, in) with (k, k, s, s, in, out)."""
    kernel, size, depth, filters = weight.shape[:2], *weight.shape[3:]
    padded = pad(x, [(0, 0), *[(padding, padding)] * 2, *[(0, 0)] * 3])
    counts = window_counts(padded.shape[1:3], kernel, [stride] * 2, [1, 1])

    def term(index: Index, inner: Index) -> Expr:
        (n, h, w, i, j, f), (r, s, k, c) = index, inner
        return padded[n, h * stride + r, w * stride + s, i, k, c] * weight[r, s, k, j, c, f]

    return x.builder.reduce("sum", [x.shape[0], *counts, size, size, filters], [*kernel, size, depth], term)
