"""Turning a small write to an intermediate back into a write in place, where nothing needs the old values.

In the functional tape it is a copy of the whole tensor, so filling a tensor row by row would take quadratic time.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import torch

from rlsched.frontend.internals import tree_map_only
from rlsched.frontend.tape import Op, Ref, Tape, Value
from rlsched.ir.sizes import Undecided, least, most
from rlsched.ops.shapes import span_of

_SMALL = 8  # A larger part than one in this many is better fused, with the copy.


def write_in_place(tape: Tape, constants: Collection[Value]) -> None:
    """A value that is written takes the place of the op's result from there on."""
    uses = Counter(ref.value for op in tape.ops for ref in op.reads)
    last_reader = {ref.value: op for op in tape.ops for ref in op.reads}
    # The caller has the inputs, and a user's own operator may keep what it is given or returns.
    held = {*tape.inputs.values(), *(ref.value for op in tape.ops if not op.is_pure for ref in op.reads + op.results)}
    # Copying what has been computed from weights is cheaper than computing it again at each call.
    held |= {ref.value for op in tape.ops if op.reads for ref in op.results if ref.value in constants}
    renamed: dict[Value, Value] = {}
    changed: dict[Op, Op | None] = {}
    for position, op in enumerate(tape.ops):
        if not _updates(op):
            continue
        old, new = op.reads[0], op.results[0]
        is_free = old.value not in held and not old.value.escapes and last_reader[old.value] is op
        if not (is_free and old.is_whole and old.has_strides(new.strides)) or new.value in constants:
            continue
        # A write through a view of a view comes as one scatter for each, and the innermost is the smallest.
        start = position
        while start and _is_inside(inner := tape.ops[start - 1], tape.ops[start]) and uses[inner.results[0].value] == 1:
            start -= 1
        for at in range(start, position + 1):
            if write := _small_write(tape.ops[at], old):
                changed |= {**dict.fromkeys(tape.ops[at:position]), op: write}
                renamed[new.value] = first = renamed.get(old.value, old.value)
                first.is_pinned, first.escapes = True, new.value.escapes
                break

    def moved(ref: Ref) -> Ref:
        return replace(ref, value=renamed.get(ref.value, ref.value))

    if changed:
        tape.ops = [own for op in tape.ops if (own := changed.get(op, op))]
        for op in tape.ops:
            op.set_arguments(*tree_map_only(Ref, moved, (op.args, op.kwargs)))
        tape.outputs = tree_map_only(Ref, moved, tape.outputs)


def _updates(op: Op) -> bool:
    """Whether its one result is its first argument, changed."""
    return op.is_pure and bool(_region(op) or op.written == [0]) and not op.overwritten and op.results == op.outputs[:1]


def _is_inside(inner: Op, outer: Op) -> bool:
    """Whether `outer` only puts the result of `inner` back where that op's argument came from."""
    is_same_part = _updates(inner) and inner.reads[0] == _region(outer)
    return is_same_part and inner.results == [outer.args[1]] and not inner.results[0].value.escapes


def _region(op: Op) -> Ref | None:
    """The part of its first argument that the op replaces with its second."""
    if op.name == "select_scatter":
        base, _, dim, index = op.args
        if least(index) < 0 <= most(index):
            return None
        kept = [own for own in range(len(base.shape)) if own != dim % len(base.shape)]
        return replace(
            base.permuted(kept), offset=base.offset + _from_start(index, base.shape[dim]) * base.strides[dim]
        )
    if op.name != "slice_scatter":
        return None
    base, part, dim, start, stop, step = op.args + [0, None, None, 1][len(op.args) - 2 :]
    try:
        strides, first = list(base.strides), span_of(base.shape[dim], start, stop, 1)[0]
    except Undecided:
        return None
    strides[dim] *= step
    return Ref(base.value, part.shape, tuple(strides), base.offset + first * base.strides[dim])


def _from_start(index: int, size: int) -> int:
    return index + size if most(index) < 0 else index


def _small_write(op: Op, whole: Ref) -> Op | None:
    (target, *others), region = op.reads, _region(op)
    if any(ref.value is whole.value for ref in others):
        return None
    if region:
        copy = Op("copy", torch.ops.aten.copy_.default, [region, *others], {}, [None], overwritten=[0])
        return copy if most(region.size) * _SMALL <= most(whole.size) else None
    is_indexed = op.name.startswith(("index_", "scatter")) and all(ref.value.dtype != torch.bool for ref in others)
    size = max(most(ref.size) for ref in (others if is_indexed else [target]))
    return (
        replace(op, outputs=op.outputs[1:], written=[], overwritten=[0]) if size * _SMALL <= most(whole.size) else None
    )
