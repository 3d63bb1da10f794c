"""Attention on a key-value cache of fixed length, cut to the part that its mask leaves visible."""

from dataclasses import replace

import torch

from rlsched.frontend.tape import Op, Ref, Tape, Value, dense_strides
from rlsched.ir.expr import Symbol
from rlsched.ir.sizes import Size, varies

_ATEN = torch.ops.aten
_NUMBER = 1000  # of the symbol, apart from those of torch.compile's sizes
_SHORTEST = 16  # keys, below which finding the end takes longer than reading them all


def cut_to_live_keys(tape: Tape) -> None:
    """A kernel finds the last key that any query sees, and the attention's kernel takes that as a size.

    The mask still applies, so the whole length gives the same result, and is what PyTorch would be given.
    """
    caches, ends, ops = {tape.inputs[position] for position in tape.written}, dict[Ref, Ref](), []
    copies = {op.results[0].value: op for op in tape.ops if op.repeats}
    readers = [ref.value for op in tape.ops for ref in op.reads] if copies and caches else []
    for op in tape.ops:
        if op.name == "scaled_dot_product_attention" and len(op.args) > 3 and isinstance(mask := op.args[3], Ref):
            keys, values = op.args[1:3]
            sources = [
                copies[x.value].reads[0] if x.value in copies and readers.count(x.value) == 1 else x
                for x in (keys, values)
            ]
            length, is_cached = keys.shape[-2], all(own.value in caches for own in sources)
            if (
                is_cached
                and mask.value.dtype == torch.bool
                and not varies(length)
                and mask.shape[-1] == length >= _SHORTEST
            ):
                if mask not in ends:
                    ops += (found := _last_visible(mask))
                    ends[mask] = found[-1].results[0]
                live = Size(symbol := Symbol(_NUMBER, 2, length))
                cut = [_cut(keys, -2, live), _cut(values, -2, live), _cut(mask, -1, live)]
                op.set_arguments([op.args[0], *cut, *op.args[4:]], op.kwargs)
                op.limit = symbol, ends[mask].value
        if any(op.reads[n].value.dtype == torch.bool for n in op.overwritten):  # It may be a view of a mask.
            ends.clear()
        ops.append(op)
    tape.ops = ops


def _cut(ref: Ref, dim: int, length: int) -> Ref:
    shape = list(ref.shape)
    shape[dim] = length
    return replace(ref, shape=tuple(shape))


def _last_visible(mask: Ref) -> list[Op]:
    """The last one's result is the count of keys up to that, and 2 at least."""
    length, device = mask.shape[-1], mask.value.device

    def fresh(*shape: int) -> Ref:
        return Ref(Value(torch.int64, device, Ref(mask.value, shape, ()).size), shape, dense_strides(shape))

    counts, seen, last, end = fresh(length), fresh(*mask.shape), fresh(), fresh()
    return [
        Op("arange", _ATEN.arange.start, [1, length + 1], {"device": device}, [counts]),
        Op("mul", _ATEN.mul.Tensor, [mask, counts], {}, [seen]),
        Op("amax", _ATEN.amax.default, [seen], {}, [last]),
        Op("clamp_min", _ATEN.clamp_min.default, [last, 2], {}, [end]),
    ]
