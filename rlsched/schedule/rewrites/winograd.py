"""Winograd's convolution, which computes each tile of outputs with fewer multiplications than it has taps.

Each tile of the input and each filter is transformed, the two are multiplied point by point and summed over the
channels, and the sums are transformed back. The transforms evaluate and interpolate polynomials (Lavin and Gray, 2016).
At a stride of 2, the even taps and the odd ones are two such convolutions, of the even inputs and of the odd ones.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rlsched.ir.expr import TRUE, ZERO, Call, Expr, Load, Var, as_expr, call, const, select, terms_of
from rlsched.ir.rewrite import substitute
from rlsched.ir.sizes import axis_of, length_of
from rlsched.ir.stage import REDUCERS, Stage
from rlsched.schedule.rewrites.draft import Draft

TILES = (2, 4)
# By the side of an input tile, where the polynomials are evaluated, beside infinity. Points near 1 and -1 keep the
# transforms well conditioned, and these are exact in float32. A larger tile would lose too many digits.
_POINTS = {3: (0, 1), 4: (0, 1, -1), 5: (0, 1, -1, 1 / 2), 6: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}
_MOST_TAPS = 5
_MOST_POINTS = 36  # of a tile. Its transforms are unrolled.
# A tile's rounding error follows its largest input, also in the outputs whose windows leave that out. It stays well
# within the tolerance while no pixel's norm is more than this many times the median.
_OUTLIER = 128
_LARGEST_SQUARE = 1e36  # Below it, no transform overflows.

Matrix = list[list[float]]


class Window(NamedTuple):
    """Dimension `dim` of the data is read at `place * stride + tap`, and a `shift` further.

    The shift moves with other spatial axes, as with the phase of a transposed convolution.
    """

    dim: int
    place: Var
    tap: Var
    stride: int
    shift: Expr

    def points(self, tile: int) -> list[int]:
        """The multiplications for a tile, for the taps of each remainder by the stride."""
        return [tile + len(range(first, self.tap.extent, self.stride)) - 1 for first in range(self.stride)]


class Convolution(NamedTuple):
    """A sum of `data * weights` over `channel`, the windows' taps and any other reduction axes."""

    data: Load
    weights: Load
    windows: tuple[Window, ...]
    channel: Var
    filters: tuple[Var, ...]  # the spatial axes that the data does not move with

    @property
    def tiles(self) -> tuple[int, ...]:
        """The sides of an output tile that it can have."""
        tiles = [n for n in TILES if all(count in (n, *_POINTS) for own in self.windows for count in own.points(n))]
        return tuple(n for n in tiles if self.points(n) <= _MOST_POINTS)

    def points(self, tile: int) -> int:
        return math.prod(sum(own.points(tile)) for own in self.windows)

    def saving(self, tile: int) -> float:
        """The direct sum's multiplications over Winograd's."""
        direct = math.prod(own.place.extent * own.tap.extent / -(-own.place.extent // tile) for own in self.windows)
        return direct / self.points(tile)


@functools.lru_cache(maxsize=1024)
def convolution_of(stage: Stage) -> Convolution | None:
    """Of more than two windows, the last two are taken."""
    value = stage.values[0]
    if stage.reducer != REDUCERS["sum"]("float32") or not (isinstance(value, Call) and value.op == "mul"):
        return None
    for side, other in (value.args, value.args[::-1]):
        if not (isinstance(side, Load) and isinstance(other, Load)) or value.looks_up:
            return None
        # The order of a sum is free, so taps that run backwards through the data are turned round.
        backwards = {var for index in side.indices for var, step in terms_of(index)[0] if step == -1}
        turned = {tap: tap.extent - 1 - tap for tap in stage.reduce_axes if tap in backwards and tap.limit is None}
        data, weights = substitute(side, turned), substitute(other, turned)
        assert isinstance(data, Load) and isinstance(weights, Load)
        windows = tuple(own for dim in range(len(data.indices)) if (own := _window(stage, data, weights, dim)))[-2:]
        alone = {var for index in data.indices if len(index.vars & {*stage.reduce_axes}) == 1 for var in index.vars}
        channels = [axis for axis in stage.reduce_axes if axis in alone & weights.vars]
        channels = [axis for axis in channels if axis not in [own.tap for own in windows]]
        filters = tuple(axis for axis in stage.axes if axis in weights.vars - data.vars)
        if windows and channels and data is data.buffer[data.indices]:
            return Convolution(data, weights, windows, max(channels, key=lambda axis: axis.extent), filters)
    return None


def _window(stage: Stage, data: Load, weights: Load, dim: int) -> Window | None:
    terms = dict(terms_of(data.indices[dim])[0])
    phases = [axis for axis in stage.axes if terms.get(axis) == 1 and axis in weights.vars]
    places = [axis for axis in stage.axes if terms.get(axis) in (1, 2) and axis not in weights.vars]
    taps = [axis for axis in stage.reduce_axes if terms.get(axis) == 1 and axis in weights.vars and axis.limit is None]
    if not (len(places) == len(taps) == 1 and len(terms) == 2 + len(phases)):
        return None
    (place,), (tap,) = places, taps
    is_shared = any(index.vars & {place, tap, *phases} for n, index in enumerate(data.indices) if n != dim)
    is_short = terms[place] < tap.extent <= _MOST_TAPS and all(own.limit is None for own in phases)
    return Window(dim, place, tap, terms[place], sum(phases, ZERO)) if is_short and not is_shared else None


def winograd(stage: Stage, draft: Draft, tile: int) -> Expr | None:
    """`tile` is the side of a tile of outputs."""
    if not (found := convolution_of(stage)) or tile not in found.tiles:
        return None
    windows, weights, filters = found.windows, found.weights, found.filters
    taps, places = [own.tap for own in windows], [own.place for own in windows]
    inward, of_filters, outward = zip(*(_matrices(tile, own.tap.extent, own.stride) for own in windows), strict=True)
    points = [Var(f"point{n}", len(matrix)) for n, matrix in enumerate(inward)]
    tiles = [axis_of(f"tile{n}", (length_of(place) + tile - 1) // tile) for n, place in enumerate(places)]
    batch = [axis for axis in stage.axes if axis.extent > 1 and axis not in (*places, *filters)]
    over = [axis for axis in stage.reduce_axes if axis.extent > 1 and axis not in taps]

    _watch(draft, stage, found)
    data = _transformed_data(draft, found, inward, points, tiles, tile)
    each = _transform(of_filters, points, lambda at: substitute(weights, dict(zip(taps, map(const, at), strict=True))))
    kept = [axis for axis in (*batch, *over, *filters) if axis in weights.vars]
    term = data * draft.compute([*points, *kept], each, "filters")
    sums = draft.reduce("sum", [*points, *batch, *tiles, *filters], over, term, "sums")

    offsets = [Var(f"offset{n}", tile) for n in range(len(windows))]
    pixel = _transform(outward, offsets, lambda at: substitute(sums, dict(zip(points, map(const, at), strict=True))))
    pixels = draft.compute([*batch, *itertools.chain(*zip(tiles, offsets, strict=True)), *filters], pixel, "pixels")
    digits = [digit for place in places for digit in (place // tile, place % tile)]
    return Load(pixels.buffer, (*batch, *digits, *filters), TRUE)


def _transformed_data(
    draft: Draft, found: Convolution, matrices: Sequence[Matrix], points: list[Var], tiles: list[Var], tile: int
) -> Load:
    """It is read from a copy that is padded to whole tiles, and has its channels last."""
    data, windows = found.data, found.windows
    rest = [dim for dim, index in enumerate(data.indices) if index.vars and dim not in [own.dim for own in windows]]
    *before, last = rest = sorted(rest, key=lambda dim: found.channel in data.indices[dim].vars)
    axes, index = {dim: axis_of(f"dim{dim}", data.buffer.dims[dim]) for dim in rest}, list(data.indices)
    for dim in rest:
        index[dim] = axes[dim]
    for (dim, place, tap, stride, shift), count in zip(windows, tiles, strict=True):
        axes[dim] = axis_of(f"dim{dim}", (length_of(count) * tile - 1) * stride + tap.extent + shift.hi)
        index[dim] += axes[dim] - place * stride - tap - shift
    order = [*before, *(own.dim for own in windows), last]
    padded = draft.compute([axes[dim] for dim in order], _source(draft, data.buffer[index]), "padded").buffer

    def element(at: Sequence[int]) -> Expr:
        inside = [
            count * (tile * own.stride) + own.shift + step for own, count, step in zip(windows, tiles, at, strict=True)
        ]
        return Load(padded, (*(axes[dim] for dim in before), *inside, axes[last]), TRUE)

    phases = [axis for own in windows for axis in sorted(own.shift.vars, key=lambda var: var.name)]
    outer = [*(axes[dim] for dim in before), *phases]
    result = draft.compute([*points, *outer, *tiles, axes[last]], _transform(matrices, points, element), "data")
    indices = (*points, *(data.indices[dim] for dim in before), *phases, *tiles, data.indices[last])
    return result.buffer[indices]


def _source(draft: Draft, load: Load) -> Expr:
    """The element that a chain of copies and paddings passes on."""
    return draft.expanded(load, lambda stage: isinstance(stage.values[0], Load) and not stage.values[0].looks_up)


def _watch(draft: Draft, stage: Stage, found: Convolution) -> None:
    """Add flags for a filter and for an image that has an outlier, an infinity or a NaN."""
    data, weights, channel, taps = found.data, found.weights, found.channel, [own.tap for own in found.windows]
    used = [axis for axis in stage.all_axes if axis in weights.vars]
    filters = [axis for axis in used if axis not in (channel, *taps)]
    _flag(draft, filters, taps, draft.reduce("sum", filters + taps, [channel], weights * weights, "tap_norms"), "tap")

    index, images, pixels = list(data.indices), list[Var](), list[Var]()
    for dim, own in enumerate(data.indices):
        if channel in own.vars:
            images += [axis for axis in stage.axes if axis in own.vars and axis not in images]
        elif own.vars:
            index[dim] = axis = axis_of(f"dim{dim}", data.buffer.dims[dim])
            (pixels if own.vars.intersection(taps) else images).append(axis)
    # A channel counts by the size of its weights, or one of a large scale would hide the outliers of the others.
    kept = [axis for axis in used if axis in (*images, channel)]
    gain = draft.reduce("sum", kept, [axis for axis in used if axis not in kept], weights * weights, "gains")
    element = _source(draft, data.buffer[index])
    norm = draft.reduce("sum", images + pixels, [channel], element * element * gain, "pixel_norms")
    _flag(draft, images, pixels, norm, "pixel")


def _flag(draft: Draft, apart: Sequence[Var], over: Sequence[Var], square: Load, name: str) -> None:
    """At each point of `apart`, the largest square along `over` is compared with the median of those above zero."""
    peak = draft.reduce("max", apart, over, square, f"{name}_peak")
    vote = select(square > 0, select(square * float(_OUTLIER**2) >= peak, 1.0, -1.0), 0.0)
    is_ordinary = (draft.reduce("sum", apart, over, vote, f"{name}_votes") >= 0) & (peak < _LARGEST_SQUARE)
    draft.flags.append(draft.reduce("max", (), apart, select(is_ordinary, 0.0, 1.0), f"{name}_flag").buffer)


@functools.cache
def _matrices(tile: int, taps: int, stride: int) -> tuple[Matrix, Matrix, Matrix]:
    """The transforms of the data, of a filter, and of the sums. Each row gives one result."""
    data, filters, sums = Matrix(), Matrix(), Matrix()
    for first in range(stride):
        parts = _unstrided(tile, len(range(first, taps, stride)))
        for whole, part, length in zip((data, filters), parts, ((tile - 1) * stride + taps, taps), strict=False):
            spread = np.zeros((len(part), length))
            spread[:, first::stride] = part
            whole += spread.tolist()
        sums += np.transpose(parts[2]).tolist()
    return data, filters, np.transpose(sums).tolist()


def _unstrided(tile: int, taps: int) -> tuple[Matrix, Matrix, Matrix]:
    if taps == 1:
        return np.eye(tile).tolist(), [[1.0]] * tile, np.eye(tile).tolist()
    points = _POINTS[tile + taps - 1]
    others = [[other for other in points if other != point] for point in points]
    data = [[*np.poly(roots)[::-1].tolist(), 0.0][: len(points) + 1] for roots in (*others, points)]
    scales = [math.prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)]
    filters = [[point**n / scale for n in range(taps)] for point, scale in zip(points, scales, strict=True)]
    sums = [[*(point**n for point in points), float(n == tile - 1)] for n in range(tile)]
    return data, [*filters, [float(n == taps - 1) for n in range(taps)]], sums


def _transform(matrices: Sequence[Matrix], axes: Sequence[Var], element: Callable[[Sequence[int]], Expr]) -> Expr:
    """Apply one matrix along each axis. Each value of an axis selects its row, so that unrolling drops the zeros."""
    if not axes:
        return element(())
    matrix, axis = matrices[-1], axes[-1]
    columns = [
        _transform(matrices[:-1], axes[:-1], lambda at, n=n: element((*at, n)))  # type: ignore[misc]
        for n in range(len(matrix[0]))
    ]
    # The rows for opposite points share their even and their odd part, and the sums' transform adds them in pairs.
    groups = [(n + 1) // 2 if len(matrix) < len(columns) else n % 2 for n in range(len(columns))]
    *rows, result = [_combination(row, columns, groups) for row in matrix]
    for n, row in reversed(list(enumerate(rows))):
        result = select(call("eq", axis, n), row, result)
    return result


def _combination(factors: Sequence[float], values: Sequence[Expr], groups: Sequence[int]) -> Expr:
    """The sum of the products, with a common factor taken out of each group."""
    parts = []
    for group in sorted(set(groups)):
        if terms := [(f, value) for f, value, own in zip(factors, values, groups, strict=True) if f and own == group]:
            common = terms[-1][0]
            parts.append((common, _sum([(factor / common, value) for factor, value in terms])))
    return _sum(parts)


def _sum(terms: Sequence[tuple[float, Expr]]) -> Expr:
    total: Expr = ZERO
    for factor, value in sorted(terms, key=lambda term: term[0] != 1):
        term = value if factor == 1 else value * as_expr(float(factor))
        total = term if total is ZERO else total - value if factor == -1 else total + term
    return total
