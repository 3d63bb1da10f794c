"""Operators whose indices are a tensor's values: gathers, scatters and searches.

An index out of range is the fault `BAD_INDEX`. It reads the nearest element, and writes none.
"""

import math
from collections.abc import Callable, Sequence

from rlsched.errors import BAD_INDEX, Error
from rlsched.ir.dtypes import is_float, wide
from rlsched.ir.expr import TRUE, Expr, all_of, as_index, call, cast, lookup, select
from rlsched.ir.sizes import most
from rlsched.ir.stage import REDUCERS
from rlsched.ops.builder import Index, View, Write, flatten, unflatten
from rlsched.ops.elementwise import Value, add, apply, convert, where
from rlsched.ops.scans import scan
from rlsched.ops.shapes import broadcast_at, broadcast_shape, dimension, expand, replaced

# From a point to the element that it names, and whether its indices were all in range.
Place = Callable[[Index], tuple[Sequence[Expr], Expr]]
# By PyTorch's names: the reducer, and the operation that it combines with.
_REDUCTIONS = {
    **dict.fromkeys(("sum", "add", "mean"), ("sum", "add")),
    **dict.fromkeys(("prod", "multiply"), ("prod", "mul")),
    "amax": ("max", "max"),
    "amin": ("min", "min"),
}


def _positions(indices: View, size: int, wraps: bool = False) -> Callable[[Index], tuple[Expr, Expr]]:
    """The index that `indices` has at a point, and whether it is in range. If it `wraps`, -1 is the last."""
    if not indices.dtype.startswith("int"):
        raise Error(f"indices are {indices.dtype}; give whole numbers")

    def at(index: Index) -> tuple[Expr, Expr]:
        value = as_index(cast(broadcast_at(indices, index), "int64"))
        is_inside = (value >= -size * wraps) & (value < size)
        return lookup(select(value < 0, value + size, value) if wraps else value, size), is_inside

    indices.builder.fault(BAD_INDEX, indices.shape, lambda index: ~at(index)[1])
    return at


def _at_least_1d(x: View) -> View:
    return x.reshaped(x.shape or (1,))


def _gathered(x: View, shape: Sequence[int], place: Place) -> View:
    return x.builder.compute(shape, lambda index: x[place(index)[0]])


def _scattered(x: View, shape: Sequence[int], place: Place, source: Value, op: str = "set") -> View:
    """`source` broadcasts to `shape`, or is larger."""

    def point(index: Index) -> tuple[Sequence[Expr], Expr, Expr]:
        at, is_inside = place(index)
        return at, cast(broadcast_at(source, index) if isinstance(source, View) else source, x.dtype), is_inside

    return x.builder.scatter(x, Write(shape, op, point))


def _reduced(x: View, shape: Sequence[int], place: Place, source: Value, how: str | None, with_self: bool) -> View:
    if how is None:
        return _scattered(x, shape, place, source)
    reducer, op = _REDUCTIONS[how]
    if not with_self:
        x = _scattered(x, shape, place, REDUCERS[reducer](x.dtype).identity[0].value)
    total = _scattered(x, shape, place, source, op)
    if how != "mean":
        return total
    counts = _scattered(x.builder.view(x.shape, lambda _: int(with_self)), shape, place, 1, "add")

    def mean(total: Expr, count: Expr) -> Expr:
        count = call("max", count, 1)
        if is_float(x.dtype):
            return total / count
        return call("truncdiv", total, count) - cast(call("fmod", total, count) < 0, x.dtype)

    return apply(mean, total, counts, dtype=wide(x.dtype))


def _along(x: View, dim: int, indices: View) -> Place:
    """Each point has its own index along `dim`."""
    dim = dimension(dim, x.rank)
    positions = _positions(indices, x.shape[dim])

    def place(index: Index) -> tuple[Sequence[Expr], Expr]:
        at, is_inside = positions(index)
        return replaced(index, dim, at), is_inside

    return place


def _slices(x: View, indices: Sequence[View | None], wraps: bool) -> tuple[list[int], Place]:
    """The shape and the elements of `x[indices]`, where None stands for a whole dimension."""
    given = {dim: own for dim, own in enumerate(indices) if own is not None}
    if any(own.dtype in ("bool", "uint8") for own in given.values()):
        raise Error("indexing by a mask gives a size that depends on the data; use torch.where")
    common = broadcast_shape(*[own.shape for own in given.values()])
    positions = {dim: _positions(own, x.shape[dim], wraps) for dim, own in given.items()}
    kept = [dim for dim in range(x.rank) if dim not in given]
    # The indices' dimensions go where those were, if those are adjacent, and else first.
    start = min(given) if max(given) - min(given) < len(given) else 0
    stop = start + len(common)

    def place(index: Index) -> tuple[Sequence[Expr], Expr]:
        found = {dim: at(index[start:stop]) for dim, at in positions.items()}
        parts = dict(zip(kept, [*index[:start], *index[stop:]], strict=True))
        is_inside = all_of(own for _, own in found.values())
        return [found[dim][0] if dim in found else parts[dim] for dim in range(x.rank)], is_inside

    sizes = [x.shape[dim] for dim in kept]
    return [*sizes[:start], *common, *sizes[start:]], place


def _slices_along(x: View, dim: int, indices: View, wraps: bool = False) -> tuple[list[int], Place]:
    return _slices(x, [*[None] * dimension(dim, x.rank), _at_least_1d(indices)], wraps)


def index(x: View, indices: Sequence[View | None]) -> View:
    return _gathered(x, *_slices(x, indices, wraps=True))


def embedding(table: View, indices: View) -> View:
    return _gathered(table, *_slices(table, [indices], wraps=False))


def index_select(x: View, dim: int, indices: View) -> View:
    found = _gathered(_at_least_1d(x), *_slices_along(_at_least_1d(x), dim, indices))
    return found if x.rank else found.reshaped(())


def gather(x: View, dim: int, indices: View) -> View:
    x, each = _at_least_1d(x), _at_least_1d(indices)
    return _gathered(x, each.shape, _along(x, dim, each)).reshaped(indices.shape)


def take(x: View, indices: View) -> View:
    return index(x.reshaped([x.size]), [indices])


def one_hot(indices: View, classes: int = -1) -> View:
    if classes < 0:
        raise Error("the number of classes depends on the data; give num_classes")
    positions = _positions(indices, classes)
    return indices.builder.compute(
        [*indices.shape, classes], lambda index: cast(call("eq", positions(index[:-1])[0], index[-1]), "int64")
    )


def index_put(x: View, indices: Sequence[View | None], values: View, accumulate: bool = False) -> View:
    *before, mask = indices
    if mask is not None and mask.dtype == "bool" and not any(before) and values.size == 1:
        mask = mask.reshaped([*mask.shape, *[1] * (x.rank - len(before) - mask.rank)])
        number = convert(values.reshaped(()), x.dtype)
        return where(mask, add(x, number) if accumulate else expand(number, x.shape), x)
    shape, place = _slices(x, indices, wraps=True)
    values = values.reshaped(values.shape[max(0, values.rank - len(shape)) :])
    return _scattered(x, shape, place, expand(values, shape), "add" if accumulate else "set")


def put(x: View, indices: View, values: View, accumulate: bool = False) -> View:
    positions = _positions(indices, x.size, wraps=True)

    def place(index: Index) -> tuple[Sequence[Expr], Expr]:
        at, is_inside = positions(index)
        return unflatten(at, x.shape), is_inside

    return _scattered(x, indices.shape, place, values.reshaped(indices.shape), "add" if accumulate else "set")


def scatter(
    x: View, dim: int, indices: View, source: Value, reduce: str | None = None, include_self: bool = True
) -> View:
    base, indices = _at_least_1d(x), _at_least_1d(indices)
    source = _at_least_1d(source) if isinstance(source, View) else source
    return _reduced(base, indices.shape, _along(base, dim, indices), source, reduce, include_self).reshaped(x.shape)


def index_reduce(
    x: View, dim: int, indices: View, source: View, reduce: str | None = None, include_self: bool = True
) -> View:
    """With no `reduce`, it is `index_copy`."""
    shape, place = _slices_along(base := _at_least_1d(x), dim, indices)
    return _reduced(base, shape, place, source.reshaped(shape), reduce, include_self).reshaped(x.shape)


def index_fill(x: View, dim: int, indices: View, value: Value) -> View:
    base = _at_least_1d(x)
    return _scattered(base, *_slices_along(base, dim, indices, wraps=True), value).reshaped(x.shape)


def with_diagonal(x: View, part: View, offset: int = 0, first: int = 0, second: int = 1) -> View:
    starts = {dimension(first, x.rank): max(-offset, 0), dimension(second, x.rank): max(offset, 0)}

    def place(index: Index) -> tuple[Sequence[Expr], Expr]:
        others = iter(index)
        return [index[-1] + starts[dim] if dim in starts else next(others) for dim in range(x.rank)], TRUE

    return _scattered(x, part.shape, place, part)


def masked_scatter(x: View, mask: View, source: View) -> View:
    shape = broadcast_shape(x.shape, mask.shape)
    counts = scan("sum", convert(expand(mask, shape), "int64").reshaped([math.prod(shape)]), 0)
    x.builder.fault(BAD_INDEX, (), lambda _: counts[[counts.size - 1]] > source.size)
    flat = source.reshaped([source.size])
    taken = x.builder.compute(shape, lambda index: flat[[lookup(counts[[flatten(index, shape)]] - 1, source.size)]])
    return where(mask, taken, x)


def max_unpool(x: View, indices: View, sizes: Sequence[int]) -> View:
    batch = x.shape[: -len(sizes)]
    zeros, flat = (
        x.builder.view([*batch, math.prod(sizes)], lambda _: cast(0, x.dtype)),
        [*batch, x.size // math.prod(batch)],
    )
    return scatter(zeros, -1, indices.reshaped(flat), x.reshaped(flat)).reshaped([*batch, *sizes])


def search_sorted(rows: View, values: View, right: bool = False) -> View:
    """How many elements of a sorted row come before each value. One stage for each step of a binary search."""
    length, count = rows.shape[-1], values.builder.view(values.shape, lambda _: 0)

    def advanced(count: View, step: int) -> View:
        def element(index: Index) -> Expr:
            tried = count[index] + step
            last, value = rows[[*index[: rows.rank - 1], lookup(tried - 1, length)]], values[index]
            return select((tried <= length) & ~(last > value if right else last >= value), tried, count[index])

        return values.builder.compute(values.shape, element)

    for power in reversed(range(most(length).bit_length())):
        count = advanced(count, 1 << power)
    return count


def embedding_bag(
    table: View, indices: View, offsets: View, how: str, weights: View | None, has_end: bool, padding: int
) -> View:
    """`offsets` has where each bag starts among the indices, and if it `has_end`, where the last one ends."""
    builder, bags, width = table.builder, offsets.size - has_end, table.shape[1]
    builder.fault(BAD_INDEX, (), lambda _: call("ne", offsets[[0]], 0) | (offsets[[offsets.size - 1]] > indices.size))
    begun = search_sorted(offsets, builder.view(indices.shape, lambda index: index[0]), right=True)
    positions = _positions(indices, table.shape[0])

    def summed(start: float, columns: int, op: str, term: Callable[[Expr, Expr], Expr]) -> View:
        def point(index: Index) -> tuple[Sequence[Expr], Expr, Expr]:
            counts = (begun[index[:1]] <= bags) & call("ne", indices[index[:1]], padding)
            return [lookup(begun[index[:1]] - 1, bags), index[1]], term(*index), counts

        return builder.scatter(
            builder.view([bags, columns], lambda _: start), Write([indices.size, columns], op, point)
        )

    def element(entry: Expr, column: Expr) -> Expr:
        found = table[[positions([entry])[0], column]]
        return found if weights is None else found * weights[[entry]]

    if how == "sum":
        return summed(0.0, width, "add", element)
    counts = summed(0.0, 1, "add", lambda *_: cast(1, "float32"))
    if how == "mean":
        return apply(lambda total, count: total / call("max", count, 1.0), summed(0.0, width, "add", element), counts)
    return apply(lambda top, count: select(count > 0, top, 0.0), summed(-math.inf, width, "max", element), counts)
