"""Reductions over dimensions, and the softmaxes and norms that are made of them."""

import math
from collections.abc import Callable, Sequence

from rlsched.errors import Error
from rlsched.ir.dtypes import is_float, wide
from rlsched.ir.expr import Expr, call, cast, select
from rlsched.ir.sizes import varies
from rlsched.ops.builder import Index, View, flatten
from rlsched.ops.elementwise import add, apply, binary, convert, divide, multiply, power, subtract, unary
from rlsched.ops.shapes import dimension

# None, or no dimension at all, means every dimension.
Dims = int | Sequence[int] | None


def _chosen(x: View, dims: Dims) -> list[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    chosen = sorted(dimension(dim, x.rank) for dim in listed)
    if len(set(chosen)) < len(chosen):
        raise Error(f"the dimensions {dims} repeat; name each once")
    return chosen if x.rank else []


def _count(x: View, dims: Dims) -> int:
    return math.prod(x.shape[dim] for dim in _chosen(x, dims))


def _reduce(
    reducer: str, x: View, dims: Dims, keepdim: bool, terms: Callable[[Expr, Expr], Sequence[Expr]]
) -> list[View]:
    """`terms` takes an element and its position among those reduced."""
    chosen = _chosen(x, dims)
    kept = [dim for dim in range(x.rank) if dim not in chosen]
    over = [x.shape[dim] for dim in chosen]

    def values(index: Index, inner: Index) -> Sequence[Expr]:
        parts = dict(zip(kept + chosen, [*index, *inner], strict=True))
        return terms(x[[parts[dim] for dim in range(x.rank)]], flatten(inner, over))

    results = x.builder.reduce_tuple(reducer, [x.shape[dim] for dim in kept], over, values)
    shape = [1 if dim in chosen else size for dim, size in enumerate(x.shape)]
    return [result.reshaped(shape) for result in results] if keepdim else results


def reduce(reducer: str, x: View, dims: Dims = None, keepdim: bool = False) -> View:
    """The "sum", "prod", "max" or "min"."""
    is_extreme = reducer in ("max", "min")
    dtype = wide(x.dtype) if is_extreme or is_float(x.dtype) else "int64"
    result = _reduce(reducer, x, dims, keepdim, lambda element, _: [cast(element, dtype)])[0]
    return convert(result, dtype)


def arg_extreme(reducer: str, x: View, dims: Dims = None, keepdim: bool = False) -> View:
    """The position of the first "max" or "min"."""

    def terms(element: Expr, position: Expr) -> list[Expr]:
        # -1 - n reverses the order of whole numbers without overflow.
        return [element if reducer == "max" else -element if is_float(x.dtype) else -1 - element, position]

    return _reduce("argmax", convert(x, "int64") if x.dtype == "bool" else x, dims, keepdim, terms)[1]


def mean(x: View, dims: Dims = None, keepdim: bool = False) -> View:
    return divide(reduce("sum", x, dims, keepdim), _count(x, dims))


def _sum_of_squares(x: View, dims: Dims, keepdim: bool) -> View:
    return _reduce("sum", x, dims, keepdim, lambda element, _: [element * element])[0]


def variance(x: View, dims: Dims = None, correction: float = 1, keepdim: bool = False) -> View:
    """In two passes: the mean of squares minus the squared mean cancels badly in float32."""
    squares = _sum_of_squares(subtract(x, mean(x, dims, True)), dims, keepdim)
    return divide(squares, max(_count(x, dims) - (int(correction) if correction % 1 == 0 else correction), 0))


def vector_norm(x: View, order: float = 2, dims: Dims = None, keepdim: bool = False) -> View:
    if order == 2:
        return unary("sqrt", reduce("sum", multiply(x, x), dims, keepdim))
    if order == 0:
        return reduce("sum", convert(binary("ne", x, 0), "float32"), dims, keepdim)
    if order == 1 or math.isinf(order):
        return reduce("sum" if order == 1 else "max" if order > 0 else "min", unary("abs", x), dims, keepdim)
    return power(reduce("sum", power(unary("abs", x), order), dims, keepdim), 1 / order)


def _exp_below(x: View, peak: View) -> View:
    return apply(lambda element, top: call("exp", element - top), x, peak)


def softmax(x: View, dim: int = -1, safe: bool = False) -> View:
    """With `safe`, a row that is all -inf gives zeros, not NaN."""
    peak = reduce("max", x, dim, True)
    weights = _exp_below(x, peak)
    # One division for each row. The total is at least 1, so its reciprocal cannot overflow.
    share = apply(lambda total: 1.0 / total, reduce("sum", weights, dim, True))
    if safe:
        return apply(lambda w, s, top: select(call("eq", top, -math.inf), 0.0, w * s), weights, share, peak)
    return multiply(weights, share)


def log_softmax(x: View, dim: int = -1) -> View:
    peak = reduce("max", x, dim, True)
    log_total = unary("log", reduce("sum", _exp_below(x, peak), dim, True))
    return apply(lambda element, top, total: element - top - total, x, peak, log_total)


def logsumexp(x: View, dims: Dims, keepdim: bool = False) -> View:
    peak = apply(lambda top: select(call("abs", top) < math.inf, top, 0.0), reduce("max", x, dims, True))
    total = reduce("sum", _exp_below(x, peak), dims, keepdim)
    return add(unary("log", total), peak.reshaped(total.shape))


def _inverse_root(squares: View, count: int, eps: float) -> View:
    share = 1.0 / cast(count, "float32") if varies(count) else 1 / count
    return apply(lambda total: 1.0 / call("sqrt", total * share + eps), squares)


def _standardized(x: View, dims: Dims, eps: float) -> View:
    centred = subtract(x, mean(x, dims, True))
    return multiply(centred, _inverse_root(_sum_of_squares(centred, dims, True), _count(x, dims), eps))


def _scaled(x: View, weight: View | None, bias: View | None) -> View:
    x = x if weight is None else multiply(x, weight)
    return x if bias is None else add(x, bias)


def _last_dims(x: View, shape: Sequence[int], *parameters: View | None) -> range:
    shapes = [x.shape[-len(shape) :], *(parameter.shape for parameter in parameters if parameter is not None)]
    if any(other != tuple(shape) for other in shapes):
        raise Error(f"cannot normalize {x.shape} over {tuple(shape)}; give its last sizes, and weights of that shape")
    return range(x.rank - len(shape), x.rank)


def per_channel(parameter: View, x: View, dim: int = 1) -> View:
    """Make one value for each channel broadcast against `x`."""
    if parameter.shape != (x.shape[dim],):
        raise Error(f"{x.shape[dim]} channels need a parameter of shape ({x.shape[dim]},), not {parameter.shape}")
    return parameter.reshaped([x.shape[dim]] + [1] * (x.rank - 1 - dim))


def layer_norm(
    x: View, shape: Sequence[int], weight: View | None = None, bias: View | None = None, eps: float = 1e-5
) -> View:
    return _scaled(_standardized(x, _last_dims(x, shape, weight, bias), eps), weight, bias)


def rms_norm(x: View, shape: Sequence[int], weight: View | None = None, eps: float | None = None) -> View:
    squares = _sum_of_squares(x, _last_dims(x, shape, weight), True)
    return _scaled(multiply(x, _inverse_root(squares, math.prod(shape), 2**-23 if eps is None else eps)), weight, None)


def group_norm(x: View, groups: int, weight: View | None = None, bias: View | None = None, eps: float = 1e-5) -> View:
    if x.rank < 2 or x.shape[1] % groups:
        raise Error(f"the channels of {x.shape} do not divide into {groups} groups; choose a divisor")
    grouped = x.reshaped([x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    y = _standardized(grouped, range(2, grouped.rank), eps).reshaped(x.shape)
    return _scaled(y, weight and per_channel(weight, x), bias and per_channel(bias, x))


def batch_norm(
    x: View,
    centre: View | None,
    spread: View | None,
    weight: View | None = None,
    bias: View | None = None,
    eps: float = 1e-5,
) -> View:
    """With stored means and variances, or where none are kept with the batch's own."""
    if centre is None or spread is None:
        y = _standardized(x, [0, *range(2, x.rank)], eps)
        return _scaled(y, weight and per_channel(weight, x), bias and per_channel(bias, x))
    scale = _scaled(per_channel(_inverse_root(spread, 1, eps), x), weight and per_channel(weight, x), None)
    return _scaled(subtract(x, per_channel(centre, x)), scale, bias and per_channel(bias, x))
