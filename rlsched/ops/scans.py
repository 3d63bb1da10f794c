"""Cumulative operators, as masked reductions over short runs. So every element can be computed in parallel."""

from rlsched.ir.dtypes import wide
from rlsched.ir.expr import Expr, call, select
from rlsched.ir.sizes import most
from rlsched.ir.stage import REDUCERS
from rlsched.ops.builder import Index, View
from rlsched.ops.elementwise import FLOAT_PAIRS, convert
from rlsched.ops.shapes import dimension, replaced

_RUN = 16  # Each element takes about this many operations.


def scan(reducer: str, x: View, dim: int) -> View:
    """The running "sum", "prod", "max" or "min"."""
    x, dim = convert(x, wide(x.dtype)), dimension(dim, x.rank)
    length, combine = x.shape[dim] if x.rank else 1, REDUCERS[reducer](x.dtype)
    (nothing,), builder = combine.identity, x.builder
    if length == 1:
        return x

    def element(index: Index, at: Expr, counts: Expr) -> Expr:
        return select(counts, x[replaced(index, dim, at)], nothing)

    if most(length) <= 2 * _RUN:
        return builder.reduce(reducer, x.shape, [length], lambda index, k: element(index, k[0], k[0] <= index[dim]))

    def in_run(index: Index, k: Index) -> Expr:
        at = index[dim] * _RUN + k[0]
        return element(index, at, at < length)

    runs = (length + _RUN - 1) // _RUN
    before = scan(reducer, builder.reduce(reducer, replaced(x.shape, dim, runs), [_RUN], in_run), dim)
    within = builder.reduce(
        reducer,
        replaced(x.shape, dim, runs, _RUN),
        [_RUN],
        lambda index, k: select(k[0] <= index[dim + 1], in_run(replaced(index, dim + 1), k), nothing),
    )

    def total(index: Index) -> Expr:
        run, place = index[dim] // _RUN, index[dim] % _RUN
        earlier = select(run > 0, before[replaced(index, dim, run - 1)], nothing)
        return combine.apply([earlier], [within[replaced(index, dim, run, place)]])[0]

    return builder.compute(x.shape, total)


def running_extreme(reducer: str, x: View, dim: int) -> tuple[View, View]:
    """The running "max" or "min", and the last position that reached it."""
    values = convert(scan(reducer, convert(x, "int32") if x.dtype == "bool" else x, dim), x.dtype)

    def position(index: Index) -> Expr:
        is_reached = call("eq", x[index], values[index]) | call("ne", x[index], x[index])
        return select(is_reached, index[dim] if index else 0, 0)

    return values, scan("max", x.builder.compute(x.shape, position), dim)


def log_sum_exp(x: View, dim: int) -> View:
    """Each stage doubles the number of terms, as no one maximum can be subtracted from them all."""
    dim = dimension(dim, x.rank)

    def doubled(x: View, gap: int) -> View:
        def element(index: Index) -> Expr:
            earlier = x[replaced(index, dim, index[dim] - gap)]
            return select(index[dim] < gap, x[index], FLOAT_PAIRS["logaddexp"](earlier, x[index]))

        return x.builder.compute(x.shape, element)

    for power in range((most(x.shape[dim]) - 1).bit_length() if x.rank else 0):
        x = doubled(x, 1 << power)
    return x
