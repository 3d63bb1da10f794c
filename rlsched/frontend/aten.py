"""PyTorch's operators in terms of the operator library.

A rule takes the arguments of the operator's schema, with views for tensors. An operator without a rule still traces
if it decomposes into operators that have one. Views need none, as they are only strides.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from rlsched.errors import Error
from rlsched.frontend.internals import overload_of
from rlsched.frontend.tape import name_of
from rlsched.ir.dtypes import is_float, is_integer, is_narrow
from rlsched.ir.expr import Expr, call, cast, select
from rlsched.ir.sizes import varies
from rlsched.ops import convolutions, elementwise, indexing, pooling, products, reductions, resampling, scans, shapes
from rlsched.ops.builder import Builder, View
from rlsched.ops.elementwise import Value, add, apply, binary, convert, divide, multiply, subtract, unary, where
from rlsched.ops.reductions import Dims

Rule = Callable[..., Any]

DTYPES = (
    torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32,
    torch.int64,
)  # fmt: skip
# Options that do not change the values.
IGNORED_OPTIONS = ("device", "layout", "pin_memory", "memory_format", "non_blocking", "implicit", "path")


def _entry(function: Any) -> tuple[str, Rule | None]:
    """An operator that works in place has the rule of the one that does not."""
    name = name_of(function)
    name = name if name.endswith("__") else name.removesuffix("_")
    return name, _FACTORIES.get(name) or _RULES.get(f"{name}.{overload_of(function)}") or _RULES.get(name)


def has_rule(function: Any) -> bool:
    return _entry(function)[1] is not None


def find_rule(function: Any, builder: Builder) -> Rule:
    name, rule = _entry(function)
    if rule is None:
        raise unsupported(name_of(function))
    return partial(rule, builder) if name in _FACTORIES else rule


def unsupported(name: str) -> Error:
    return Error(f"the operator {name} is not supported; leave it outside the function, or write it with rlsched.Graph")


def in_training(name: str) -> Error:
    return Error(f"{name} is in training mode, and kernels are for inference; call .eval() on the Module")


def dtype_name(dtype: torch.dtype, label: str = "a result") -> str:
    name = str(dtype).removeprefix("torch.")
    if dtype not in DTYPES:
        remedy = ".float()" if dtype.is_floating_point else ".float(), .long() or .bool()"
        raise Error(f"{label} is {name}, which kernels do not take; convert it with {remedy}")
    return name


def is_quantised(dtype: torch.dtype) -> bool:
    return dtype in DTYPES and is_integer(name := dtype_name(dtype)) and is_narrow(name)


def _to(x: View, dtype: torch.dtype | None = None) -> View:
    return x if dtype is None else convert(x, dtype_name(dtype))


def _full(builder: Builder, shape: Sequence[int], value: float, dtype: torch.dtype | None = None) -> View:
    name = elementwise.common_dtype(value) if dtype is None else dtype_name(dtype)
    return builder.view(shape, lambda _: cast(value, name))


def _new_full(x: View, shape: Sequence[int], value: float, dtype: torch.dtype | None = None) -> View:
    return _full(x.builder, shape, value, dtype or getattr(torch, x.dtype))


def _fill(x: View, value: Value, non_blocking: bool = False) -> View:
    if isinstance(value, View):
        return shapes.expand(convert(value, x.dtype), x.shape)
    return _new_full(x, x.shape, value)


def _arange(builder: Builder, *bounds: float, dtype: torch.dtype | None = None) -> View:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    name = elementwise.common_dtype(*bounds) if dtype is None else dtype_name(dtype)
    if varies(start, stop) and step > 0:
        count: Any = (stop - start + step - 1) // step
    else:
        count = (
            int(-((start - stop) // step)) if isinstance(start + stop + step, int) else math.ceil((stop - start) / step)
        )
    return builder.view([count], lambda index: cast(index[0] * step + start, name))


def _linspace(builder: Builder, start: float, stop: float, count: int, dtype: torch.dtype = torch.float32) -> View:
    if isinstance(start, View) or isinstance(stop, View):
        raise unsupported("linspace between tensors")
    if not dtype.is_floating_point:
        raise unsupported("linspace of whole numbers")
    step = (stop - start) / max(count - 1, 1)
    return builder.view([count], lambda index: cast(index[0] * step + start, dtype_name(dtype)))


def _eye(builder: Builder, rows: int, columns: int | None = None, dtype: torch.dtype = torch.float32) -> View:
    shape = [rows, rows if columns is None else columns]
    return builder.view(shape, lambda index: cast(call("eq", *index), dtype_name(dtype)))


def _triangle(side: int, x: View, diagonal: int = 0) -> View:
    def element(index: Sequence[Expr]) -> Expr:
        return select((index[-1] - index[-2] - diagonal) * side >= 0, x[index], cast(0, x.dtype))

    return x.builder.compute(x.shape, element)


def _accumulated(reducer: str, x: View, dim: int, dtype: torch.dtype | None = None) -> View:
    x = _to(x, dtype)
    return _to(scans.scan(reducer, x if is_float(x.dtype) else convert(x, "int64"), dim), dtype)


def _search(
    rows: View, values: Value, out_int32: bool = False, right: bool = False, side: str = "left", sorter: Any = None
) -> View:
    values = values if isinstance(values, View) else _full(rows.builder, (), values)
    rows = rows if sorter is None else indexing.gather(rows, -1, sorter)
    return convert(indexing.search_sorted(rows, values, right or side == "right"), "int32" if out_int32 else "int64")


def _embedding_bag(
    table: View,
    indices: View,
    offsets: View,
    scale_gradients: bool = False,
    mode: int = 0,
    is_sparse: bool = False,
    weights: View | None = None,
    has_end: bool = False,
    padding: int = -1,
) -> View:
    return indexing.embedding_bag(table, indices, offsets, ("sum", "mean", "max")[mode], weights, has_end, padding)


def _nearest(name: str, x: View, sizes: Sequence[int], *factors: float | None) -> View:
    """PyTorch's own operator says which pixels it copies, as that depends on how it rounds."""
    sides, factors = x.shape[-len(sizes) :], (*factors, *[None] * len(sizes))[: len(sizes)]
    sources = []
    for dim, ramp in enumerate(torch.meshgrid(*[torch.arange(n, device="cpu").float() for n in sides], indexing="ij")):
        copied = getattr(torch.ops.aten, name).default(ramp[None, None].contiguous(), sizes, *factors)[0, 0]
        sources.append(copied.movedim(dim, -1)[(0,) * (len(sizes) - 1)].long().tolist())
    return resampling.nearest(x, sources, factors, "exact" in name)


def _grid_sample(x: View, grid: View, mode: int, padding: int, align_corners: bool) -> View:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return resampling.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else multiply(x, factor) if isinstance(x, View) else x * factor


def _weighted(x: Value, factor: float, *others: Value) -> Value:
    """`x * factor`, in the dtype that `x` has in common with the others: in its own, it could overflow."""
    if factor == 1:
        return x
    dtype = elementwise.common_dtype(x, *others)
    return _times(convert(x, dtype) if isinstance(x, View) else x, bool(factor) if dtype == "bool" else factor)


def _add_combined(combine: Rule, x: View, a: View, b: View, value: float = 1) -> View:
    return add(x, _times(combine(convert(a, elementwise.common_dtype(x, a, b)), b), value))


def _add_product(x: View, a: View, b: View, beta: float = 1, alpha: float = 1) -> Value:
    product = products.matmul(a, b)
    scaled = _times(product, alpha)
    return scaled if beta == 0 else add(scaled, _times(shapes.expand(x, product.shape), beta))


def _logical(op: str, *operands: Value) -> View:
    return apply(partial(call, op), *operands, dtype="bool")


def _bitwise(op: str, *operands: Value) -> View:
    if elementwise.common_dtype(*operands) != "bool":
        raise Error("bitwise operators are supported on bool tensors only; convert the operands with .bool()")
    return _logical(op, *operands)


def _nan_to_num(x: View, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> View:
    if not is_float(x.dtype):
        return x
    largest = torch.finfo(getattr(torch, x.dtype)).max

    def formula(element: Expr) -> Expr:
        result = select(call("eq", element, math.inf), largest if posinf is None else posinf, element)
        result = select(call("eq", element, -math.inf), -largest if neginf is None else neginf, result)
        return select(call("ne", element, element), nan or 0.0, result)

    return apply(formula, x)


def _lerp(a: Expr, b: Expr, weight: Expr) -> Expr:
    return select(call("abs", weight) < 0.5, a + weight * (b - a), b + (b - a) * (weight - 1.0))


def _glu(x: View, dim: int = -1) -> View:
    half = x.shape[dim] // 2
    return multiply(shapes.sliced(x, dim, 0, half), unary("sigmoid", shapes.sliced(x, dim, half)))


def _total(reducer: str, x: View, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> View:
    return _to(reductions.reduce(reducer, _to(x, dtype), dims, keepdim), dtype)


def _without_nan(x: View) -> View:
    return _nan_to_num(x, 0.0, math.inf, -math.inf)


def _loss(errors: View, reduction: int) -> View:
    """PyTorch numbers the reductions: none, mean, sum."""
    return errors if not reduction else reductions.mean(errors) if reduction == 1 else reductions.reduce("sum", errors)


def _truth(reducer: str, x: View, dims: Dims = None, keepdim: bool = False) -> View:
    return reductions.reduce(reducer, convert(x, "bool"), dims, keepdim)


def _extreme(reducer: str, x: View, other: View | int | None = None, keepdim: bool = False) -> Any:
    if isinstance(other, View):
        return binary(reducer, x, other)
    # Two stages, so that the positions cost nothing where only the values are used.
    values = reductions.reduce(reducer, x, other, keepdim)
    return values if other is None else (values, reductions.arg_extreme(reducer, x, other, keepdim))


def _spread(
    root: bool, with_mean: bool, x: View, dims: Dims = None, correction: float = 1, keepdim: bool = False
) -> Any:
    result = reductions.variance(x, dims, correction, keepdim)
    result = unary("sqrt", result) if root else result
    return (result, reductions.mean(x, dims, keepdim)) if with_mean else result


def _norm(x: View, order: float | None = 2, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> View:
    return reductions.vector_norm(_to(x, dtype), 2 if order is None else order, dims, keepdim)


def _batch_norm(
    x: View, weight: View, bias: View, mean: View, variance: View, training: bool, momentum: float, eps: float, _: bool
) -> View:
    if training and mean is not None:
        raise in_training("batch_norm")
    return reductions.batch_norm(x, mean, variance, weight, bias, eps)


def _instance_norm(
    x: View, weight: View, bias: View, mean: View, variance: View, measure: bool, momentum: float, eps: float, _: bool
) -> View:
    if not measure:
        return reductions.batch_norm(x, mean, variance, weight, bias, eps)
    if mean is not None:
        raise in_training("instance_norm")
    return reductions.group_norm(x, x.shape[1], weight, bias, eps)


def _convolve(operator: Rule, x: View, weight: View, bias: View | None = None, *options: Any) -> View:
    is_batched = x.rank != weight.rank - 1
    y = operator(x if is_batched else shapes.unsqueeze(x, 0), weight, *options)
    y = y if bias is None else add(y, reductions.per_channel(bias, y))
    return y if is_batched else shapes.squeeze(y, [0])


def _any_convolution(x: View, weight: View, bias: View | None, *options: Any) -> View:
    stride, padding, dilation, transposed, extra, groups = options
    if transposed:
        return _convolve(convolutions.transposed_convolution, x, weight, bias, stride, padding, extra, groups, dilation)
    return _convolve(convolutions.convolution, x, weight, bias, stride, padding, dilation, groups)


def _attention(
    q: View,
    k: View,
    v: View,
    mask: View | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> View:
    if dropout:
        raise in_training("attention's dropout")
    if enable_gqa:
        k, v = (shapes.repeat_interleave(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    return products.attention(q, k, v, mask, causal, scale)


def _pad(x: View, widths: Sequence[int], mode: str = "constant", value: float | None = None) -> View:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    return shapes.pad(x, [(0, 0)] * (x.rank - len(pairs)) + pairs[::-1], 0.0 if value is None else value, mode)


def _concatenate(parts: Sequence[View], dim: int = 0) -> View:
    dtype = elementwise.common_dtype(*parts) if len({part.dtype for part in parts}) > 1 else parts[0].dtype
    return shapes.concatenate([convert(part, dtype) for part in parts], dim)


_FACTORIES: dict[str, Rule] = {
    "full": _full,
    "zeros": lambda builder, shape, dtype=None: _full(builder, shape, 0.0, dtype),
    "empty": lambda builder, shape, dtype=None: _full(builder, shape, 0.0, dtype),
    **dict.fromkeys(
        ("empty_strided", "empty_permuted"), lambda builder, shape, _, dtype=None: _full(builder, shape, 0.0, dtype)
    ),
    "ones": lambda builder, shape, dtype=None: _full(builder, shape, 1.0, dtype),
    "scalar_tensor": lambda builder, value, dtype=torch.float32: _full(builder, (), value, dtype),
    "arange": _arange,
    "linspace": _linspace,
    "eye": _eye,
}

_UNARY = [*elementwise.FORMULAS, *elementwise.FLOAT_FORMULAS]

# Each element of the result depends only on the operands' elements at its own index, after broadcasting.
ELEMENTWISE: dict[str, Rule] = {
    **{name: partial(unary, name) for name in _UNARY},
    **{name: partial(unary, name) for name in elementwise.ROUNDINGS},
    **{op: partial(binary, op) for op in ("mul", "eq", "ne", "lt", "le")},
    **{f"logical_{op}": partial(_logical, op) for op in ("and", "or")},
    **{f"bitwise_{op}": partial(_bitwise, op) for op in ("and", "or", "not")},
    "logical_xor": partial(_logical, "ne"),
    "bitwise_xor": partial(_bitwise, "ne"),
    "gt": lambda a, b: binary("lt", b, a),
    "ge": lambda a, b: binary("le", b, a),
    "add": lambda a, b, alpha=1: add(a, _weighted(b, alpha, a)),
    "sub": lambda a, b, alpha=1: subtract(a, _weighted(b, alpha, a)),
    "rsub": lambda a, b, alpha=1: subtract(b, _weighted(a, alpha, b)),
    **{name: partial(apply, formula, dtype="float32") for name, formula in elementwise.FLOAT_PAIRS.items()},
    **{name: partial(apply, formula) for name, formula in elementwise.PAIRS.items()},
    "div": divide,
    "floor_divide": partial(elementwise.whole_division, "floor", False),
    "remainder": partial(elementwise.whole_division, "floor", True),
    "fmod": partial(elementwise.whole_division, "trunc", True),
    "pow": elementwise.power,
    **dict.fromkeys(("maximum", "clamp_min"), partial(binary, "max")),
    **dict.fromkeys(("minimum", "clamp_max"), partial(binary, "min")),
    "clamp": elementwise.clamp,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, _fill(x, value), x),
    "nan_to_num": _nan_to_num,
    "addcmul": partial(_add_combined, multiply),
    "addcdiv": partial(_add_combined, divide),
    "lerp": partial(apply, _lerp),
    "_prelu_kernel": partial(apply, lambda x, slope: select(x > 0, x, x * slope)),
}

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
PRODUCTS = (
    "matmul", "mm", "bmm", "mv", "_int_mm", "addmm", "addmv", "baddbmm", "linear", "einsum", "convolution",
    "scaled_dot_product_attention", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
)  # fmt: skip
# Inside a kernel, the result of arithmetic on narrow floats stays in float32. These are given it rounded: products so
# that they can use narrow instructions, and the others as their answers jump.
TAKE_ROUNDED = (
    *COMPARISONS, *PRODUCTS, "argmax", "argmin", "max", "min", "isinf", "isfinite", "isposinf",
    "isneginf", "nan_to_num",
)  # fmt: skip

# A key is an operator, or one overload of it.
_RULES: dict[str, Rule] = {
    # Copies and fills.
    **dict.fromkeys(("clone", "lift_fresh_copy"), lambda x: x),
    **dict.fromkeys(("fill", "copy"), _fill),
    **dict.fromkeys(("zero", "zeros_like", "empty_like"), lambda x, dtype=None: _new_full(x, x.shape, 0, dtype)),
    **dict.fromkeys(("new_zeros", "new_empty"), lambda x, shape, dtype=None: _new_full(x, shape, 0, dtype)),
    "ones_like": lambda x, dtype=None: _new_full(x, x.shape, 1, dtype),
    "full_like": lambda x, value, dtype=None: _new_full(x, x.shape, value, dtype),
    "new_ones": lambda x, shape, dtype=None: _new_full(x, shape, 1, dtype),
    "new_full": _new_full,
    "_to_copy": _to,
    # Shapes.
    "slice_scatter": shapes.with_slice,
    "select_scatter": shapes.with_pick,
    "diagonal_scatter": indexing.with_diagonal,
    "pixel_shuffle": shapes.pixel_shuffle,
    "pixel_unshuffle": shapes.pixel_unshuffle,
    "channel_shuffle": shapes.channel_shuffle,
    "im2col": convolutions.columns,
    "flip": shapes.flip,
    "roll": shapes.roll,
    "repeat": shapes.repeat,
    "pad": _pad,
    "constant_pad_nd": lambda x, widths, value=0: _pad(x, widths, "constant", value),
    "cat": _concatenate,
    "stack": lambda parts, dim=0: _concatenate([shapes.unsqueeze(part, dim) for part in parts], dim),
    "tril": partial(_triangle, -1),
    "triu": partial(_triangle, 1),
    **ELEMENTWISE,
    "glu": _glu,
    # Indices from data.
    "embedding": lambda table, indices, *_: indexing.embedding(table, indices),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _embedding_bag),
    **dict.fromkeys(("index.Tensor", "_unsafe_index"), indexing.index),
    "index_select": indexing.index_select,
    "gather": lambda x, dim, indices, sparse_grad=False: indexing.gather(x, dim, indices),
    "take": indexing.take,
    "one_hot": indexing.one_hot,
    **dict.fromkeys(("index_put", "_unsafe_index_put", "_index_put_impl"), lambda *args: indexing.index_put(*args[:4])),
    "put": indexing.put,
    **dict.fromkeys(("scatter", "scatter_reduce"), indexing.scatter),
    "scatter_add": partial(indexing.scatter, reduce="sum"),
    **dict.fromkeys(("index_copy", "index_reduce"), indexing.index_reduce),
    "index_add": lambda x, dim, at, source, alpha=1: indexing.index_reduce(x, dim, at, _times(source, alpha), "sum"),
    "index_fill": indexing.index_fill,
    "masked_scatter": indexing.masked_scatter,
    "searchsorted.Tensor": _search,
    "bucketize.Tensor": lambda values, rows, out_int32=False, right=False: _search(rows, values, out_int32, right),
    # Reductions and norms.
    **{f"cum{reducer}": partial(_accumulated, reducer) for reducer in ("sum", "prod")},
    **{f"cum{reducer}": partial(scans.running_extreme, reducer) for reducer in ("max", "min")},
    "logcumsumexp": scans.log_sum_exp,
    "sum": partial(_total, "sum"),
    "prod": partial(_total, "prod"),
    "nansum": lambda x, dims=None, keepdim=False, dtype=None: _total("sum", _without_nan(x), dims, keepdim, dtype),
    "count_nonzero": lambda x, dims=None: _total("sum", convert(x, "bool"), dims),
    "trace": lambda x: _total("sum", shapes.diagonal(x)),
    "mse_loss": lambda a, b, reduction=1: _loss(elementwise.power(subtract(a, b), 2), reduction),
    "aminmax": lambda x, dim=None, keepdim=False: [reductions.reduce(op, x, dim, keepdim) for op in ("min", "max")],
    "mean": lambda x, dims=None, keepdim=False, dtype=None: reductions.mean(_to(x, dtype), dims, keepdim),
    **{op: partial(_extreme, op) for op in ("max", "min")},
    **{f"a{op}": partial(reductions.reduce, op) for op in ("max", "min")},
    **{f"arg{op}": partial(reductions.arg_extreme, op) for op in ("max", "min")},
    "any": partial(_truth, "max"),
    "all": partial(_truth, "min"),
    "var.correction": partial(_spread, False, False),
    "std.correction": partial(_spread, True, False),
    "var_mean.correction": partial(_spread, False, True),
    "std_mean.correction": partial(_spread, True, True),
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    "logsumexp": reductions.logsumexp,
    "_softmax": lambda x, dim, half_to_float: reductions.softmax(x, dim),
    "_log_softmax": lambda x, dim, half_to_float: reductions.log_softmax(x, dim),
    "layer_norm": lambda *args: reductions.layer_norm(*args[:5]),
    "group_norm": lambda *args: reductions.group_norm(*args[:5]),
    "rms_norm": reductions.rms_norm,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    # Products.
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot", "vdot", "_int_mm"), products.matmul),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _add_product),
    "linear": products.linear,
    "einsum": products.einsum,
    "scaled_dot_product_attention": _attention,
    # Windows.
    **{f"conv{n}d": partial(_convolve, convolutions.convolution) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": partial(_convolve, convolutions.transposed_convolution) for n in (1, 2, 3)},
    "convolution": _any_convolution,
    **{f"max_pool{n}d": partial(pooling.max_pool, n) for n in (1, 2, 3)},
    **{f"avg_pool{n}d": partial(pooling.average_pool, n) for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d": pooling.adaptive_average_pool for n in (1, 2, 3)},
    **{f"adaptive_max_pool{n}d": pooling.adaptive_max_pool for n in (1, 2, 3)},
    **{f"max_pool{n}d_with_indices": partial(pooling.max_pool, n, with_positions=True) for n in (1, 2, 3)},
    **{f"max_unpool{n}d": lambda *args: indexing.max_unpool(*args[:3]) for n in (2, 3)},
    # Resampling.
    **{
        f"{name}{n}d.default": partial(_nearest, f"{name}{n}d")
        for name in ("upsample_nearest", "_upsample_nearest_exact")
        for n in (1, 2, 3)
    },
    **{
        f"upsample_{name}.default": partial(resampling.resize, "cubic" if "cubic" in name else "linear", False)
        for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")
    },
    **{
        f"_upsample_{name}2d_aa.default": partial(resampling.resize, name.removeprefix("bi"), True)
        for name in ("bilinear", "bicubic", "lanczos")
    },
    **dict.fromkeys(("grid_sampler", "grid_sampler_2d", "grid_sampler_3d"), _grid_sample),
}
