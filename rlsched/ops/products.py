"""Sums of products: matrix products, einsum and attention."""

import functools
import math
import operator
import re
from collections.abc import Hashable, Sequence

from rlsched.errors import Error
from rlsched.ir.dtypes import is_float
from rlsched.ir.expr import Expr, select
from rlsched.ir.stage import make_axes
from rlsched.ops import quantised
from rlsched.ops.builder import Index, View
from rlsched.ops.elementwise import add, convert, multiply, where
from rlsched.ops.reductions import softmax
from rlsched.ops.shapes import broadcast_at, broadcast_shape, expand, transpose

Labels = Sequence[Hashable]


def contract(operands: Sequence[tuple[View, Labels]], result: Labels) -> View:
    """Multiply the operands, whose dimensions have labels, and sum over the labels that `result` lacks."""
    sizes: dict[Hashable, int] = {}
    for x, labels in operands:
        for label, size in zip(labels, x.shape, strict=True):
            sizes[label] = broadcast_shape([sizes.get(label, 1)], [size])[0]
    summed = [label for label in sizes if label not in result]

    def factors(index: Index, inner: Index) -> list[Expr]:
        axes = dict(zip([*result, *summed], [*index, *inner], strict=True))
        return [broadcast_at(x, [axes[label] for label in labels]) for x, labels in operands]

    def value(index: Index, inner: Index = ()) -> Expr:
        return functools.reduce(operator.mul, factors(index, inner))

    builder, shape, over = operands[0][0].builder, [sizes[label] for label in result], [sizes[own] for own in summed]
    if len(operands) == 2 and over and 1 not in over:
        sides = factors(make_axes(shape), make_axes(over, reduces=True))
        if total := quantised.product(builder, shape, over, sides):
            return total
    if summed:
        return builder.reduce("sum", shape, over, value)
    return builder.view(shape, value) if len(operands) == 1 else builder.compute(shape, value)


def matmul(a: View, b: View) -> View:
    """As `torch.matmul`: batch dimensions broadcast, and either side may be a vector."""
    if not a.rank or not b.rank or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise Error(f"cannot multiply the shapes {a.shape} and {b.shape}; make their inner sizes equal")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    rows, columns = ["m"] * (a.rank > 1), ["n"] * (b.rank > 1)
    left, right = [*range(2 - a.rank, 0), *rows, "k"], [*range(2 - b.rank, 0), "k", *columns]
    return contract([(a, left), (b, right)], [*range(-len(batch), 0), *rows, *columns])


def linear(x: View, weight: View, bias: View | None = None) -> View:
    if x.shape[-1:] != weight.shape[-1:]:
        raise Error(f"an input of shape {x.shape} does not fit a weight of {weight.shape}; make their last sizes equal")
    y = matmul(x, transpose(weight) if weight.rank > 1 else weight)
    return y if bias is None else add(y, expand(bias, y.shape))


def _labels(term: str, rank: int) -> list[Hashable]:
    """The dimensions under an ellipsis are labelled -1, -2, ... from the right, so that they broadcast."""
    before, dots, after = term.partition("...")
    hidden = rank - len(before + after)
    if not re.fullmatch("[A-Za-z]*", before + after) or hidden < 0 or (hidden and not dots):
        raise Error(f"the subscripts {term!r} do not fit a tensor of rank {rank}; give one letter for each dimension")
    return [*before, *range(-hidden, 0), *after]


def einsum(equation: str, operands: Sequence[View]) -> View:
    """As `torch.einsum`. Three or more operands are contracted in pairs, from the left."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise Error(f"{equation!r} has {len(terms)} terms for {len(operands)} tensors; give one for each")
    labelled: list[tuple[View, Labels]] = [(x, _labels(t, x.rank)) for x, t in zip(operands, terms, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    known = {label for _, labels in labelled for label in labels}
    hidden = sum(isinstance(label, int) for label in known)
    result = _labels(right, len(right) - 3 + hidden if "..." in right else len(right))
    if len(set(result)) < len(result) or not known.issuperset(result):
        raise Error(f"the result of {equation!r} repeats or invents a subscript; use each input's letter at most once")
    while len(labelled) > 2:
        pair, rest = labelled[:2], labelled[2:]
        needed = {*result, *(label for _, labels in rest for label in labels)}
        kept = [label for label in dict.fromkeys([*pair[0][1], *pair[1][1]]) if label in needed]
        labelled = [(contract(pair, kept), kept), *rest]
    return contract(labelled, result)


def attention(
    q: View, k: View, v: View, mask: View | None = None, causal: bool = False, scale: float | None = None
) -> View:
    """As `scaled_dot_product_attention`: a mask is added to the scores, or is true where a key counts."""
    scaled = multiply(matmul(q, transpose(k)), 1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    scores = scaled
    if causal:
        scores = q.builder.compute(scaled.shape, lambda i: select(i[-1] <= i[-2], scaled[i], -math.inf))
    if mask is not None:
        scores = add(scores, where(mask, 0.0, -math.inf) if mask.dtype == "bool" else mask)
    return matmul(convert(softmax(scores, safe=mask is not None), v.dtype if is_float(v.dtype) else "float32"), v)
