"""Layouts: on a CPU the order of a convolution's result is a choice, and what follows it keeps that order.

A value is laid out anew only if each of its readers is still a strided view of it, so no copy is ever added.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from rlsched.frontend.internals import tree_map_only
from rlsched.frontend.tape import Kind, Op, Ref, Tape, Value, dense_strides
from rlsched.ir.sizes import Undecided, most

# From a choice's name and its options, the usual one first, to the one that is taken.
Choose = Callable[[str, Sequence[str]], str]
_LAST, _FIRST, _BLOCKED = "channels last", "PyTorch's order", "channels in blocks"


class Move:
    """Takes the elements of a dense tensor of `shape` from strides `old` to strides `new`."""

    def __init__(self, shape: Sequence[int], old: Sequence[int], new: Sequence[int]) -> None:
        self._runs: list[tuple[int, int, int]] = []  # Innermost first: old stride, new stride, length.
        dims = [own for own in zip(old, new, shape, strict=True) if own[2] > 1]
        for before, after, size in sorted(dims, key=lambda own: tuple(map(most, own))):
            if self._runs and after == self._runs[-1][1] * self._runs[-1][2]:
                before, after, inner = self._runs.pop()
                size *= inner
            self._runs.append((before, after, size))

    def __call__(self, ref: Ref) -> Ref | None:
        """The same elements afterwards, if they are a strided view at every size."""
        try:
            return self._moved(ref)
        except Undecided:
            return None

    def _moved(self, ref: Ref) -> Ref | None:
        strides, offset = list(ref.strides), 0
        for old, new, length in self._runs:
            last = first = ref.offset // old % length
            for dim, (size, stride) in enumerate(zip(ref.shape, ref.strides, strict=True)):
                if size > 1 and old <= stride < old * length:
                    if stride % old:
                        return None
                    strides[dim], last = stride // old * new, last + stride // old * (size - 1)
            if last >= length:
                return None
            offset += first * new
        return replace(ref, strides=tuple(strides), offset=offset)


def reshaped(ref: Ref, shape: Sequence[int]) -> Ref | None:
    """As `Tensor.view`."""
    moved = Move(ref.shape, dense_strides(ref.shape), ref.strides)(Ref(ref.value, tuple(shape), dense_strides(shape)))
    return moved and replace(moved, offset=ref.offset)


def replace_refs(op: Op, change: Callable[[Ref], Ref | None]) -> None:
    op.set_arguments(*tree_map_only(Ref, change, (op.args, op.kwargs)))


def arrange(tape: Tape, choose: Choose | None, block: int) -> dict[Value, int]:
    """Choose each result's strides, and restate every op in terms of them. With no `choose`, convolutions keep theirs.

    Returns the values whose channels are to be in blocks of `block`, with the number of their channels.
    """
    blocked: dict[Value, int] = {}
    readers: dict[Value, list[Ref]] = defaultdict(list)
    for op in tape.ops:
        for ref in op.reads:
            readers[ref.value].append(ref)
    moves: dict[Value, Move] = {}
    made: dict[Value, tuple[int, Ref]] = {}
    for position, op in enumerate(tape.ops):
        replace_refs(op, lambda ref: moves[ref.value](ref) if ref.value in moves else ref)
        if op.reason:
            continue
        # The largest operand leads, and among equals the latest, which the op is likeliest to be fused with.
        lead = max(
            op.reads, key=lambda r: (min(most(r.size), most(r.value.size)), made.get(r.value, [-1])[0]), default=None
        )
        for n, out in [(n, ref) for n, ref in enumerate(op.outputs) if ref]:
            layout = _layout(op, out, choose, block)
            strides = dense_strides(out.shape, order := _order(op, out, lead, layout != _FIRST))
            move, value = Move(out.shape, out.strides, strides), out.value
            if not (value.is_pinned or value.escapes) and all(map(move, readers[value])):
                moves[value], op.outputs[n] = move, replace(out, strides=strides)
                follows = op.kind is not Kind.CONVOLUTION and lead and blocked.get(lead.value) in out.shape[1:2]
                if layout == _BLOCKED or (follows and len(order) > 2 and order[-1] == 1 and not out.varies):
                    blocked[value] = out.shape[1]
        if op.kind is Kind.POINTWISE and lead:
            _align(op, made[lead.value][1] if lead.value in made else None)
        elif op.name in ("linear", "matmul", "conv1d", "conv2d", "conv3d") and "out" not in op.kwargs:
            _flatten(op)
        made |= {out.value: (position, out) for out in op.results}
    return blocked


def _layout(op: Op, out: Ref, choose: Choose | None, block: int) -> str:
    """The images of one size share a choice, since a network adds them to one another."""
    is_batch = op.kind is Kind.CONVOLUTION and len(out.shape) == len(op.args[1].shape)
    if not (choose and is_batch) or out.value.is_pinned or out.value.escapes:
        return _FIRST
    has_blocks = not out.varies and out.shape[1] % block == 0 and out.shape[1] > block and out.size > out.shape[1]
    return choose(f"images of {' by '.join(map(str, out.shape[2:]))}", (_LAST, _FIRST, _BLOCKED)[: 2 + has_blocks])


def _order(op: Op, out: Ref, lead: Ref | None, channels_last: bool) -> Sequence[int]:
    rank = len(out.shape)
    if op.kind is Kind.CONVOLUTION:
        return [0, *range(2, rank), 1] if channels_last else out.order
    follows = (
        op.kind is not Kind.PRODUCT and lead and len(lead.shape) == rank and most(lead.size) <= most(lead.value.size)
    )
    return lead.order if lead and follows else out.order


def _align(op: Op, source: Ref | None) -> None:
    """Give a pointwise op the loops of the op that made `source`, or else those of its own result's memory."""
    (out,) = op.results
    # A tensor of rank 0 stays one, as it counts for less when dtypes are promoted.
    if not (spread := {ref: ref.expanded(out.shape).permuted(out.order) for ref in op.reads if ref.shape}):
        return
    for like in [source, out] if source and source.size == out.size else [out]:
        shape = like.in_memory_order().shape
        views = {ref: reshaped(own, shape) for ref, own in spread.items()}
        if all(views.values()):
            break
    else:
        return
    replace_refs(op, lambda ref: views.get(ref, ref))
    op.outputs[0] = Ref(out.value, shape, dense_strides(shape))


def _flatten(op: Op) -> None:
    """A linear layer, or a convolution that is one, gets a single long loop of rows, which tiles better."""
    (x, weight, *rest), (out,) = op.args, op.results
    if op.kind is Kind.CONVOLUTION:
        is_padded = len(rest) > 2 and not isinstance(rest[2], str) and any(rest[2])
        is_plain = len(x.shape) == len(weight.shape) and x.shape[1] == weight.shape[1] and x.shape[2:] == out.shape[2:]
        if is_padded or not is_plain or math.prod(weight.shape[2:]) > 1:
            return
        order = [0, *range(2, len(x.shape)), 1]
        x, out, weight = x.permuted(order), out.permuted(order), weight.permuted([0, 1])
    elif len(weight.shape) != 2:
        return
    elif op.name == "matmul":
        weight = weight.permuted([1, 0])
    rows, result = (reshaped(ref, [math.prod(ref.shape[:-1]), ref.shape[-1]]) for ref in (x, out))
    if rows and result and all(len(bias.shape) == 1 for bias in rest[:1] if bias):
        op.function, op.outputs = torch.ops.aten.linear.default, [result]
        op.set_arguments([rows, weight, *rest[:1]], op.kwargs)
        op.kind = Kind.PRODUCT
