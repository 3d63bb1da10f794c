"""Linear layers that share their input, as a transformer's queries, keys and values do, may become one wider layer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from rlsched.frontend.tape import Op, Ref, Tape, Value, dense_strides
from rlsched.graph.layouts import Choose, Move, replace_refs

_ATEN = torch.ops.aten


def merge_siblings(tape: Tape, choose: Choose) -> None:
    readers: dict[Value, list[Op]] = defaultdict(list)
    families: dict[tuple[object, ...], list[Op]] = defaultdict(list)
    writes = 0  # Nothing moves across one.
    for op in tape.ops:
        writes += bool(op.overwritten)
        for value in dict.fromkeys(ref.value for ref in op.reads):
            readers[value].append(op)
        if _is_plain_layer(op):
            families[op.args[0], writes, *(ref.value.dtype for ref in (*op.reads, *op.results))].append(op)
    for family in (own for own in families.values() if len(own) > 1):
        widths, depth = [op.args[1].shape[0] for op in family], family[0].args[1].shape[1]
        rows, moves = family[0].results[0].shape[0], {}
        for op, width in zip(family, widths, strict=True):
            moves[op.results[0].value] = Move((rows, width), (width, 1), (sum(widths), 1))
        reads = [ref for value in moves for op in readers[value] for ref in op.reads if ref.value is value]
        key = f"layers from {depth} to {' and '.join(map(str, widths))}"
        if all(moves[ref.value](ref) for ref in reads) and choose(key, ("apart", "merged")) == "merged":
            _merge(tape, family, moves, readers)


def _is_plain_layer(op: Op) -> bool:
    if op.function is not _ATEN.linear.default or op.reason or op.kwargs or len(op.results) != 1:
        return False
    (x, *weights), (out,) = op.reads, op.results
    is_free = not (out.value.escapes or out.value.is_pinned) and out.has_strides(dense_strides(out.shape))
    is_matrix = [len(ref.shape) for ref in (out, x, *weights)] in ([2, 2, 2], [2, 2, 2, 1])
    return is_free and is_matrix and all(ref.value.is_constant for ref in weights)


def _merge(tape: Tape, family: Sequence[Op], moves: dict[Value, Move], readers: dict[Value, list[Op]]) -> None:
    """The weights are joined in the layer's own kernel, as it packs them, so that no second copy of them is kept."""

    def joined(parts: Sequence[Ref], dim: int) -> Ref:
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        value = Value(parts[0].value.dtype, parts[0].value.device, sum(part.size for part in parts))
        return Ref(value, tuple(shape), dense_strides(shape))

    columns = zip(*(op.reads[1:] for op in family), strict=True)
    joins = [Op("cat", _ATEN.cat.default, [list(own)], {}, [joined(own, 0)], is_prologue=True) for own in columns]
    out = joined([op.results[0] for op in family], 1)
    merged = replace(family[0], args=[family[0].args[0], *(op.results[0] for op in joins)], outputs=[out])
    start = 0
    for op in family:
        (old,) = op.results

        def moved(ref: Ref, old: Ref = old, start: int = start) -> Ref:
            view = moves[old.value](ref) if ref.value is old.value else None
            return replace(view, value=out.value, offset=view.offset + start) if view else ref

        for reader in readers[old.value]:
            replace_refs(reader, moved)
        start += old.shape[1]
    first = tape.ops.index(family[0])
    tape.ops = [*tape.ops[:first], *joins, merged, *(op for op in tape.ops[first:] if op not in family)]
