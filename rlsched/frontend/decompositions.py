"""Operators without a rule, in terms of others. Nearly all the definitions are PyTorch's."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlsched.frontend import internals
from rlsched.frontend.tape import tensor_leaves

aten = torch.ops.aten
_PADDING_MASK = 1  # PyTorch's number for a mask with a row for each sequence


def decomposition_of(function: Any) -> Callable[..., Any] | None:
    if not internals.schema_of(function).is_mutable:
        return _OWN.get(function.name()) or internals.composite(function) or _for_compilers(function)
    packet = getattr(aten, function.overloadpacket.__name__.removesuffix("_"), None)
    twin = getattr(packet, internals.overload_of(function), None) if function.namespace == "aten" else None
    if twin is None or internals.schema_of(twin).is_mutable:
        return None

    def in_place(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x if (result := twin(x, *args, **kwargs)) is x else x.copy_(result)

    return in_place


def _for_compilers(function: Any) -> Callable[..., Any] | None:
    """Some of these return an argument where the operator returns a copy of it."""
    if (definition := internals.decomposition(function)) is None:
        return None

    def copying(*args: Any, **kwargs: Any) -> Any:
        given = tensor_leaves((args, kwargs))

        def own(result: Tensor) -> Tensor:
            return result.clone() if any(internals.shares_memory(result, x) for x in given) else result

        return internals.tree_map_only(Tensor, own, definition(*args, **kwargs))

    return copying


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Whatever is not zero in the mask hides a key, and a query with no key left gives NaN."""
    if query is key is value:
        projected = list(F.linear(query, weight, bias).chunk(3, -1))
    else:
        projected = list(map(F.linear, (query, key, value), weight.chunk(3), bias.chunk(3)))
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    scores = q @ k.mT * (1 / math.sqrt(width // heads))
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _PADDING_MASK else mask).bool(), -math.inf)
    shares = scores.softmax(-1)
    result = F.linear((shares @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, None if not need_weights else shares.mean(1) if average else shares


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    attention, (is_gelu, is_norm_first, eps), norms, layers = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, width, heads, *attention, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed(x: Tensor) -> Tensor:
        hidden = F.linear(x, *layers[:2])
        return F.linear(F.gelu(hidden) if is_gelu else hidden.relu(), *layers[2:])

    for block, (scale, shift) in ((attend, norms[:2]), (feed, norms[2:])):
        if is_norm_first:
            x = x + block(F.layer_norm(x, [width], scale, shift, eps))
        else:
            x = F.layer_norm(x + block(x), [width], scale, shift, eps)
    return x


def _sum_of_products(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = torch.einsum("...i,oij,...j->...o", a, weight, b)
    return result if bias is None else result + bias


def _is_in(x: Tensor, others: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    found = (x[..., None] == others.flatten()).any(-1)
    return ~found if invert else found


_OWN: dict[str, Callable[..., Any]] = {
    "aten::addbmm": _sum_of_products,
    "aten::bilinear": _bilinear,
    "aten::isin.Tensor_Tensor": _is_in,
    "aten::_cdist_forward": lambda a, b, order, _: torch.linalg.vector_norm(
        a.unsqueeze(-2) - b.unsqueeze(-3), order, -1
    ),
    "aten::_native_multi_head_attention": _multi_head_attention,
    "aten::_transformer_encoder_layer_fwd": _encoder_layer,
}
