"""The operators that a spec string can name. A function's keyword arguments are its spec's parameters."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlsched.errors import Error
from rlsched.ir.dtypes import is_float
from rlsched.ops import convolutions, pooling, products, reductions, shapes
from rlsched.ops.builder import Builder, View
from rlsched.ops.elementwise import add, clamp, convert, divide, multiply, subtract, unary

Build = Callable[..., View]

# A parameter is a positive whole number unless it is named here, or has a default of False.
CHOICES = {
    "activation": ("none", "relu", "gelu", "silu", "sigmoid", "tanh"),
    "dtype": ("float32", "bfloat16", "float16", "tfloat32", "int8", "uint8"),
}
MAY_BE_ZERO = ("padding", "output_padding", "group", "keys")
MAY_VARY = ("b", "m", "n", "k", "d", "h", "w", "seq", "keys")  # unless a constant has that size


@dataclass(frozen=True)
class Operator:
    """`parameters` are in canonical order, and those in `defaults` may be left out. `dtype` is the builder's."""

    summary: str
    example: str
    parameters: tuple[str, ...]
    defaults: dict[str, int | str]
    build: Build


OPERATORS: dict[str, Operator] = {}


def _operator(summary: str, example: str) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        _, *parameters = inspect.signature(build).parameters.values()
        if parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:  # a convolution, which passes its options on
            parameters[-1:] = list(inspect.signature(_convolution).parameters.values())[3:]
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        names, defaults["dtype"] = (*(p.name for p in parameters), "dtype"), "float32"
        OPERATORS[build.__name__] = Operator(summary, f"{build.__name__}:{example}", names, defaults, build)
        return build

    return register


def _convolution(
    g: Builder,
    n: int,
    sides: list[int],
    ci: int,
    co: int,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
    bias: bool = False,
    scale_shift: bool = False,
    residual: bool = False,
    activation: str = "none",
    channels_last: bool = False,
) -> View:
    """The options after the sum apply in the order of the parameters, and their inputs come in that order."""
    if ci % groups or co % groups:
        raise Error(f"groups={groups} does not divide ci={ci} and co={co}; choose a common divisor")
    window = [kernel] * len(sides)
    if channels_last:
        x = g.input(n, *sides, ci)
        weight = convolutions.weight_from_channels_last(g.input(*window, ci // groups, co, constant=True))
    else:
        x, weight = g.input(n, ci, *sides), g.input(co, ci // groups, *window, constant=True)
    y = convolutions.convolution(x, weight, stride, padding, dilation, groups, channels_last)
    y = add(y, _channel_input(y, channels_last)) if bias else y
    if scale_shift:
        y = add(multiply(y, _channel_input(y, channels_last)), _channel_input(y, channels_last))
    return _activated(add(y, g.input(*y.shape)) if residual else y, activation)


def _channel_input(y: View, channels_last: bool) -> View:
    dim = y.rank - 1 if channels_last else 1
    return reductions.per_channel(y.builder.input(y.shape[dim], constant=True), y, dim)


def stored(x: View) -> View:
    """Floats in the dtype of the inputs, if that is a float. Sums of narrow integers stay as wide as they are."""
    return convert(x, x.builder.dtype) if is_float(x.dtype) and is_float(x.builder.dtype) else x


def _activated(x: View, activation: str) -> View:
    return x if activation == "none" else unary(activation, x)


@_operator("(m,k) @ (k,n)", "m=512,n=512,k=512")
def matmul(g: Builder, m: int, n: int, k: int) -> View:
    return products.matmul(g.input(m, k), g.input(k, n))


@_operator("(b,m,k) @ (b,k,n), or @ (b,n,k).mT if transposed", "b=12,m=128,n=128,k=64")
def batch_matmul(g: Builder, b: int, m: int, n: int, k: int, transposed: bool = False) -> View:
    left = g.input(b, m, k)
    return products.matmul(left, shapes.transpose(g.input(b, n, k)) if transposed else g.input(b, k, n))


@_operator("(m,k) times a constant weight (n,k), then bias and activation", "m=128,n=3072,k=768,bias=1,activation=gelu")
def linear(g: Builder, m: int, n: int, k: int, bias: bool = False, activation: str = "none") -> View:
    x, weight = g.input(m, k), g.input(n, k, constant=True)
    return _activated(products.linear(x, weight, g.input(n, constant=True) if bias else None), activation)


@_operator("linear with bias and ReLU", "m=128,n=512,k=256")
def linear_relu(g: Builder, m: int, n: int, k: int) -> View:
    return linear(g, m, n, k, bias=True, activation="relu")


@_operator("(m,k) times a quantised constant weight (n,k)", "m=8,n=1024,k=1024,bits=4,group=32")
def quantized_linear(
    g: Builder, m: int, n: int, k: int, bits: int = 8, group: int = 0, dynamic: bool = False, bias: bool = False
) -> View:
    """Each `group` of a row has a scale and a zero point. With no group, the row has one scale."""
    if bits not in (4, 8) or (group and k % group) or not is_float(g.dtype):
        raise Error("a quantised layer takes bits=4 or 8, a group that divides k, and a dtype of floats; change these")
    x, numbers = g.input(m, k), g.input(n, k, dtype="int8", constant=True, is_int4=bits == 4)
    weight, groups = numbers.reshaped([n, k // (group or k), group or k]), k // (group or k)
    scale = g.input(n, groups, 1, constant=True)
    weight = subtract(weight, g.input(n, groups, 1, dtype="int8", constant=True)) if group else weight
    if dynamic:
        step = divide(clamp(reductions.reduce("max", unary("abs", x), -1, True), 1e-7), 127.0)
        x = multiply(convert(unary("round", multiply(x, divide(1.0, step))), "int8"), step)
    return products.linear(x, multiply(weight, scale).reshaped([n, k]), g.input(n, constant=True) if bias else None)


@_operator("two linear layers with biases, (m,n) through k hidden units and back", "m=128,n=256,k=1024,activation=gelu")
def mlp(g: Builder, m: int, n: int, k: int, activation: str = "none") -> View:
    hidden = stored(linear(g, m, k, n, bias=True, activation=activation))
    return products.linear(hidden, g.input(n, k, constant=True), g.input(n, constant=True))


@_operator("activation(x) * y, for two of (m,n)", "m=128,n=2048,activation=silu")
def gated(g: Builder, m: int, n: int, activation: str = "none") -> View:
    x, y = g.input(m, n), g.input(m, n)
    return multiply(_activated(x, activation), y)


@_operator("each matrix of (b,m,n), transposed", "b=4,m=196,n=768")
def transpose(g: Builder, b: int, m: int, n: int) -> View:
    return shapes.transpose(g.input(b, m, n))


@_operator("the sum of each column of (m,n)", "m=1024,n=1024")
def column_sum(g: Builder, m: int, n: int) -> View:
    return reductions.reduce("sum", g.input(m, n), 0)


@_operator("the sum of each row of (m,n)", "m=1024,n=1024")
def row_sum(g: Builder, m: int, n: int) -> View:
    return reductions.reduce("sum", g.input(m, n), -1)


@_operator("softmax of each row of (m,n), or of (b,m,n)", "m=1024,n=1024")
def softmax(g: Builder, *, b: int = 1, m: int, n: int) -> View:
    return reductions.softmax(g.input(m, n) if b == 1 else g.input(b, m, n))


@_operator("layer norm of each row of (m,n), with constant scale and shift", "m=128,n=768")
def layer_norm(g: Builder, m: int, n: int, residual: bool = False) -> View:
    x = add(g.input(m, n), g.input(m, n)) if residual else g.input(m, n)
    return reductions.layer_norm(x, [n], g.input(n, constant=True), g.input(n, constant=True))


@_operator("group norm of (n,c,h,w), with constant scale and shift", "n=1,h=32,w=32,c=320,groups=32,activation=silu")
def group_norm(g: Builder, n: int, h: int, w: int, c: int, groups: int, activation: str = "none") -> View:
    x, scale, shift = g.input(n, c, h, w), g.input(c, constant=True), g.input(c, constant=True)
    return _activated(reductions.group_norm(x, groups, scale, shift), activation)


@_operator("RMS norm of each row of (m,n), with a constant scale", "m=128,n=768")
def rms_norm(g: Builder, m: int, n: int) -> View:
    return reductions.rms_norm(g.input(m, n), [n], g.input(n, constant=True))


@_operator("the root of the sum of squares of (m,n), a scalar", "m=2048,n=2048")
def norm(g: Builder, m: int, n: int) -> View:
    return reductions.vector_norm(g.input(m, n))


@_operator("the root of the sum of squares of each matrix in (b,m,n)", "b=4,m=256,n=256")
def matrix_norms(g: Builder, b: int, m: int, n: int) -> View:
    return reductions.vector_norm(g.input(b, m, n), dims=(1, 2))


@_operator("scaled dot-product attention of (b,seq,dim) on two of (b,keys or seq,dim)", "b=12,seq=128,dim=64")
def attention(g: Builder, b: int, seq: int, dim: int, causal: bool = False, keys: int = 0) -> View:
    q, k, v = (g.input(b, length, dim) for length in (seq, keys or seq, keys or seq))
    return products.attention(q, k, v, causal=causal)


@_operator("attention scores (b,heads,seq,seq) from two of (b,seq,heads,dim)", "b=1,seq=128,heads=12,dim=64")
def head_scores(g: Builder, b: int, seq: int, heads: int, dim: int) -> View:
    return products.einsum("bihd,bjhd->bhij", [g.input(b, seq, heads, dim), g.input(b, seq, heads, dim)])


@_operator("convolution of (n,ci,w) with constant weights", "n=1,w=256,ci=64,co=128,kernel=3,padding=1")
def conv1d(g: Builder, n: int, w: int, **options: Any) -> View:
    return _convolution(g, n, [w], **options)


@_operator("convolution of (n,ci,h,w) with constant weights", "n=1,h=56,w=56,ci=64,co=64,kernel=3,padding=1")
def conv2d(g: Builder, n: int, h: int, w: int, **options: Any) -> View:
    return _convolution(g, n, [h, w], **options)


@_operator("convolution of (n,ci,d,h,w) with constant weights", "n=1,d=8,h=14,w=14,ci=32,co=32,kernel=3")
def conv3d(g: Builder, n: int, d: int, h: int, w: int, **options: Any) -> View:
    return _convolution(g, n, [d, h, w], **options)


@_operator("one constant filter for each channel of (n,c,h,w)", "n=1,h=56,w=56,c=144,kernel=3,padding=1")
def depthwise_conv2d(
    g: Builder,
    n: int,
    h: int,
    w: int,
    c: int,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    channels_last: bool = False,
) -> View:
    if not channels_last:
        return _convolution(g, n, [h, w], c, c, kernel, stride, padding, dilation, groups=c)
    x, weight = g.input(n, h, w, c), shapes.permute(g.input(1, kernel, kernel, c, constant=True), (3, 0, 1, 2))
    return convolutions.convolution(x, weight, stride, padding, dilation, groups=c, channels_last=True)


@_operator("transposed convolution of (n,ci,h,w)", "n=1,h=8,w=8,ci=256,co=128,kernel=4,stride=2,padding=1")
def conv_transpose2d(
    g: Builder,
    n: int,
    h: int,
    w: int,
    ci: int,
    co: int,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    output_padding: int = 0,
    channels_last: bool = False,
) -> View:
    if channels_last:
        x = g.input(n, h, w, ci)
        weight = convolutions.weight_from_channels_last(g.input(kernel, kernel, ci, co, constant=True), transposed=True)
    else:
        x, weight = g.input(n, ci, h, w), g.input(ci, co, kernel, kernel, constant=True)
    return convolutions.transposed_convolution(x, weight, stride, padding, output_padding, channels_last=channels_last)


@_operator("convolution of matrices, (n,h,w,capsule,capsule,ci)", "n=1,h=8,w=8,ci=16,co=16,kernel=3,padding=1")
def capsule_conv2d(
    g: Builder,
    n: int,
    h: int,
    w: int,
    ci: int,
    co: int,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    capsule: int = 4,
) -> View:
    x, weight = g.input(n, h, w, capsule, capsule, ci), g.input(kernel, kernel, capsule, capsule, ci, co, constant=True)
    return convolutions.capsule_convolution(x, weight, stride, padding)


@_operator("the maximum of each window of (n,c,h,w)", "n=1,h=112,w=112,c=64,kernel=3,stride=2,padding=1")
def max_pool2d(g: Builder, n: int, h: int, w: int, c: int, kernel: int, stride: int, padding: int = 0) -> View:
    return pooling.max_pool(2, g.input(n, c, h, w), kernel, stride, padding)


@_operator("the mean of each window of (n,c,h,w)", "n=1,h=56,w=56,c=128,kernel=2,stride=2")
def avg_pool2d(g: Builder, n: int, h: int, w: int, c: int, kernel: int, stride: int, padding: int = 0) -> View:
    return pooling.average_pool(2, g.input(n, c, h, w), kernel, stride, padding)
