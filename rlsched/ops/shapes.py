"""Operators that move elements. All but `pad`, `concatenate` and the `with_` ones are views, and add no stage."""

import math
from collections.abc import Sequence
from typing import TypeVar

from rlsched.errors import Error
from rlsched.ir.expr import Expr, Load, call, cast, select
from rlsched.ir.sizes import least, most, varies, within
from rlsched.ops.builder import Index, View, Write

T = TypeVar("T")
_SMALL_PART = 8


def dimension(dim: int, rank: int) -> int:
    """Count a dimension from the front. As in PyTorch, a scalar accepts 0 and -1."""
    count = max(rank, 1)
    if not -count <= dim < count:
        raise Error(f"a tensor of rank {rank} has no dimension {dim}; use one from {-count} to {count - 1}")
    return dim % count


def replaced(items: Sequence[T], dim: int, *new: T) -> list[T]:
    return [*items[:dim], *new, *items[dim + 1 :]]


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    columns = list(zip(*[[1] * (rank - len(shape)) + list(shape) for shape in shapes], strict=True))
    if any(len(set(column) - {1}) > 1 for column in columns):
        listed = " and ".join(str(tuple(shape)) for shape in shapes)
        raise Error(f"the shapes {listed} do not broadcast; make their last sizes equal, or 1")
    return tuple(max(column, key=most) for column in columns)


def broadcast_at(x: View, index: Index) -> Expr:
    """The element that broadcasting puts at `index`."""
    return x[[part if size > 1 else 0 for part, size in zip(index[len(index) - x.rank :], x.shape, strict=True)]]


def expand(x: View, shape: Sequence[int]) -> View:
    extra = len(shape) - x.rank
    sizes = tuple(x.shape[dim - extra] if size == -1 and dim >= extra >= 0 else size for dim, size in enumerate(shape))
    if broadcast_shape(x.shape, sizes) != sizes:
        raise Error(f"the shape {x.shape} does not expand to {tuple(shape)}; only sizes of 1 can grow")
    return x.builder.view(sizes, lambda index: broadcast_at(x, index))


def permute(x: View, dims: Sequence[int]) -> View:
    order = [dimension(dim, x.rank) for dim in dims]
    if sorted(order) != list(range(x.rank)):
        raise Error(f"{tuple(dims)} does not permute the shape {x.shape}; name each dimension once")
    return x.reindexed([x.shape[dim] for dim in order], lambda index: [index[order.index(d)] for d in range(x.rank)])


def transpose(x: View, first: int = -2, second: int = -1) -> View:
    a, b = dimension(first, x.rank), dimension(second, x.rank)
    return permute(x, [{a: b, b: a}.get(dim, dim) for dim in range(x.rank)])


def unsqueeze(x: View, dim: int) -> View:
    dim = dimension(dim, x.rank + 1)
    return x.reshaped([*x.shape[:dim], 1, *x.shape[dim:]])


def squeeze(x: View, dims: Sequence[int]) -> View:
    chosen = {dimension(dim, x.rank) for dim in dims}
    return x.reshaped([size for dim, size in enumerate(x.shape) if size > 1 or dim not in chosen])


def span_of(size: int, start: int | None, stop: int | None, step: int) -> tuple[int, int]:
    """The first position of a slice, and its length."""
    if not varies(size, start or 0, stop or 0):
        return (kept := range(size)[start:stop:step]).start, len(kept)
    ends = (0 if start is None else start, size if stop is None else stop)
    first, end = (max(own + size, 0) if own < 0 else min(own, size) for own in ends)
    return first, (end - first + step - 1) // step


def sliced(x: View, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1) -> View:
    dim = dimension(dim, x.rank)
    first, count = span_of(x.shape[dim], start, stop, step)
    return x.reindexed(replaced(x.shape, dim, count), lambda index: replaced(index, dim, index[dim] * step + first))


def with_slice(
    x: View, part: View, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> View:
    """`x` with `part` in place of that slice."""
    if part.shape != (shape := sliced(x, dim, start, stop, step).shape):
        raise Error(f"a tensor of shape {part.shape} does not fit a slice of {shape}; make their shapes equal")
    dim = dimension(dim, x.rank)
    first, count = span_of(x.shape[dim], start, stop, step)

    if most(part.size) * _SMALL_PART <= most(x.size):  # A run of such writes then shares one copy.
        write = Write(shape, "set", lambda index: (replaced(index, dim, index[dim] * step + first), part[index], True))
        return x.builder.scatter(x, write)

    def element(index: Index) -> Expr:
        at = index[dim] - first
        inside = (at >= 0) & (at < count * step) & call("eq", at % step, 0)
        return select(inside, cast(part[replaced(index, dim, at // step)], x.dtype), x[index])

    return x.builder.compute(x.shape, element)


def with_pick(x: View, part: View, dim: int, position: int) -> View:
    position += x.shape[dimension(dim, x.rank)] if position < 0 else 0
    return with_slice(x, unsqueeze(part, dim), dim, position, position + 1)


def pixel_shuffle(x: View, factor: int) -> View:
    *batch, channels, height, width = x.shape
    blocks = x.reshaped([*batch, channels // factor**2, factor, factor, height, width])
    moved = permute(blocks, [*range(len(batch)), -5, -2, -4, -1, -3])
    return moved.reshaped([*batch, channels // factor**2, height * factor, width * factor])


def pixel_unshuffle(x: View, factor: int) -> View:
    *batch, channels, height, width = x.shape
    blocks = x.reshaped([*batch, channels, height // factor, factor, width // factor, factor])
    moved = permute(blocks, [*range(len(batch)), -5, -3, -1, -4, -2])
    return moved.reshaped([*batch, channels * factor**2, height // factor, width // factor])


def channel_shuffle(x: View, groups: int) -> View:
    return transpose(x.reshaped([x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]]), 1, 2).reshaped(x.shape)


def flip(x: View, dims: Sequence[int]) -> View:
    chosen = {dimension(dim, x.rank) for dim in dims}
    return x.reindexed(x.shape, lambda index: [x.shape[d] - 1 - i if d in chosen else i for d, i in enumerate(index)])


def repeat(x: View, counts: Sequence[int]) -> View:
    sizes = [1] * (len(counts) - x.rank) + list(x.shape)
    pairs = list(zip(counts, sizes, strict=True))
    tiled = expand(x.reshaped([n for size in sizes for n in (1, size)]), [n for pair in pairs for n in pair])
    return tiled.reshaped([count * size for count, size in pairs])


def repeat_interleave(x: View, count: int, dim: int) -> View:
    dim = dimension(dim, x.rank)
    wide = expand(unsqueeze(x, dim + 1), [*x.shape[: dim + 1], count, *x.shape[dim + 1 :]])
    return wide.reshaped([*x.shape[:dim], x.shape[dim] * count, *x.shape[dim + 1 :]])


def diagonal(x: View, offset: int = 0, first: int = 0, second: int = 1) -> View:
    pair = [dimension(first, x.rank), dimension(second, x.rank)]
    x = permute(x, [*(dim for dim in range(x.rank) if dim not in pair), *pair])
    row, column = max(-offset, 0), max(offset, 0)
    shape = [*x.shape[:-2], min(x.shape[-2] - row, x.shape[-1] - column)]
    return x.reindexed(shape, lambda index: [*index[:-1], index[-1] + row, index[-1] + column])


def roll(x: View, shifts: Sequence[int], dims: Sequence[int] = ()) -> View:
    if not dims:
        return roll(x.reshaped([x.size]), shifts, [0]).reshaped(x.shape)
    totals = [0] * x.rank
    for shift, dim in zip(shifts, dims, strict=True):
        totals[dimension(dim, x.rank)] += shift
    return x.reindexed(x.shape, lambda index: [(i - t) % n for i, t, n in zip(index, totals, x.shape, strict=True)])


def read_padded(x: View, index: Index, fill: float = 0.0) -> Expr:
    """The element at `index`, or `fill` outside the shape."""
    inside = within(index, x.shape)
    element = x[index]
    if fill == 0 and math.copysign(1, fill) > 0 and isinstance(element, Load) and element.mask is inside:
        return element
    return select(inside, element, cast(fill, x.dtype))


def pad(x: View, widths: Sequence[tuple[int, int]], fill: float = 0.0, mode: str = "constant") -> View:
    """Add (before, after) elements to each dimension; a negative width crops. The modes are PyTorch's."""
    if not any(before or after for before, after in widths):
        return x
    shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    kept = [size + min(before, 0) + min(after, 0) for size, (before, after) in zip(x.shape, widths, strict=True)]
    if mode in ("constant", "circular") and min(map(least, kept)) < (mode == "circular"):
        raise Error(f"{mode} padding of {list(widths)} crops too much of the shape {x.shape}; crop less")
    if mode == "circular":
        # What is cropped does not wrap around.
        starts = [max(-before, 0) for before, _ in widths]
        x = x.reindexed(kept, lambda index: [part + start for part, start in zip(index, starts, strict=True)])
        widths = [(max(before, 0), max(after, 0)) for before, after in widths]
    if mode != "constant":
        room = {"reflect": -1, "circular": 0, "replicate": math.inf}[mode]
        if any(max(width) > least(size) + room for size, width in zip(x.shape, widths, strict=True)):
            raise Error(f"{mode} padding of {list(widths)} is too wide for the shape {x.shape}; use less")

    def wrapped(at: Expr, last: int) -> Expr:
        if mode == "reflect":
            return last - call("abs", last - call("abs", at))
        return at % (last + 1) if mode == "circular" else call("min", call("max", at, 0), last)

    def element(index: Index) -> Expr:
        source = [part - before for part, (before, _) in zip(index, widths, strict=True)]
        if mode == "constant":
            return read_padded(x, source, fill)
        return x[[wrapped(part, size - 1) for part, size in zip(source, x.shape, strict=True)]]

    return x.builder.compute(shape, element)


def concatenate(parts: Sequence[View], dim: int = 0) -> View:
    dim = dimension(dim, parts[0].rank)
    if len({(part.rank, *replaced(part.shape, dim)) for part in parts}) > 1:
        listed = ", ".join(str(part.shape) for part in parts)
        raise Error(f"cannot join the shapes {listed} along dimension {dim}; make their other sizes equal")
    if len(parts) == 1:
        return parts[0]

    def element(index: Index, group: Sequence[View] = parts, start: int = 0) -> Expr:
        # Halving keeps the expression shallow however many parts there are.
        if len(group) == 1:
            return group[0][replaced(index, dim, index[dim] - start)]
        left, right = group[: len(group) // 2], group[len(group) // 2 :]
        middle = start + sum(part.shape[dim] for part in left)
        return select(index[dim] < middle, element(index, left, start), element(index, right, middle))

    return parts[0].builder.compute(replaced(parts[0].shape, dim, sum(part.shape[dim] for part in parts)), element)
