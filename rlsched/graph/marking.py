"""Marking a tape: what is constant and folded once, what a kernel can compute, and what PyTorch has to."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from rlsched.errors import Error
from rlsched.frontend import aten
from rlsched.frontend.tape import Kind, Nested, Op, Ref, Tape, Value, dense_strides
from rlsched.graph.caches import cut_to_live_keys
from rlsched.graph.in_place import write_in_place
from rlsched.graph.prologues import prologues
from rlsched.graph.translation import Translations
from rlsched.ir.expr import Call, Load, narrowest
from rlsched.ir.stage import Stage

UNSUPPORTED_DTYPE = "kernels do not take "
_COPIES = ("clone", "_to_copy")


def mark(tape: Tape, device: torch.device, translations: Translations) -> None:
    for ref in Nested(tape.outputs).refs:
        ref.value.escapes = True
    for position in tape.written:
        tape.inputs[position].escapes = True
    tape.ops = [simple for op in _live(tape.ops) for simple in _simplified(op)]
    write_in_place(tape, _constants(tape))
    if device.type == "cpu":
        cut_to_live_keys(tape)
    constants = _constants(tape)
    for reader, chain in prologues(tape, constants):
        if not any(_classify(op, device, translations) for op in (reader, *chain)):
            for op in chain:
                op.is_prologue = True
    ops, tape.ops = tape.ops, []
    for op in ops:
        if op.results and op.results[0].value in constants and not op.is_prologue:
            for ref in op.results:
                ref.value.is_constant = True
            tape.folds.append(op)
            continue
        op.reason = _classify(op, device, translations)
        if op.reason and op.is_pure and op.overwritten == [0] and not op.written:
            parts = _computed_then_copied(op)
            if not any(_classify(part, device, translations) for part in parts):
                tape.ops += parts
                continue
        tape.ops.append(op)
        for ref in op.reads if op.reason else ():
            ref.value.is_pinned = True
            ref.value.escapes |= not op.is_pure  # A user's own operator may keep what it is given.


def _constants(tape: Tape) -> set[Value]:
    """The weights, and the results that can be computed once from them."""
    written = {op.reads[n].value for op in tape.ops for n in op.overwritten}
    found = {value for value in tape.inputs.values() if value.is_constant}
    for op in tape.ops:
        results = [ref.value for ref in op.results]
        varies = op.arguments.varies or any(ref.varies for ref in op.results)
        is_fixed = op.is_pure and not varies and all(ref.value in found for ref in op.reads)
        if is_fixed and not any(value.escapes or value in written for value in results):
            found.update(results)
    return found


def _live(ops: Sequence[Op]) -> list[Op]:
    """Without the results that nothing uses, and the ops that have no other effect.

    Random numbers are drawn in vain only where that keeps those that follow the same as PyTorch's.
    """
    used: set[Value] = set()
    live: list[Op] = []
    draws_later = False
    for op in reversed(ops):
        outputs = [ref if ref and (ref.value in used or ref.value.escapes) else None for ref in op.outputs]
        is_needed = op.overwritten or not op.results or op.function.namespace != "aten"
        if any(outputs) or is_needed or (draws_later and not op.is_pure):
            live.append(replace(op, outputs=outputs))
            used.update(ref.value for ref in op.reads)
            draws_later |= not op.is_pure
    return live[::-1]


def _computed_then_copied(op: Op) -> list[Op]:
    """A kernel cannot read the elements that it overwrites, as `x += y` does."""
    target = op.reads[0]
    value = Value(target.value.dtype, target.value.device, target.size)
    fresh = Ref(value, target.shape, dense_strides(target.shape, target.order))
    copy = Op("copy", torch.ops.aten.copy_.default, [target, fresh], {}, [None], overwritten=[0])
    return [replace(op, outputs=[fresh, None], written=[0], overwritten=[], reason=None), copy]


def _simplified(op: Op) -> Iterator[Op]:
    """The same results, by operators that fuse more readily."""
    if op.overwritten or len(op.outputs) != 1 or not (out := op.outputs[0]):
        yield op
    elif op.name in _COPIES and (x := op.args[0]).value.device == out.value.device:
        yield Op("copy", torch.ops.aten._to_copy.default, [x], {"dtype": out.value.dtype}, [out])
    elif op.name == "batch_norm" and not op.args[5] and {ref.value.dtype for ref in op.reads} <= {*aten.DTYPES}:
        x, weight, bias, mean, variance, _, _, eps, _ = op.args
        factors = [Ref(Value(torch.float32, x.value.device, x.shape[1]), x.shape[1:2], (1,)) for _ in range(2)]
        yield Op("batch_norm's factors", _scale_and_shift, [weight, bias, mean, variance, eps], {}, [*factors])
        ones = (1,) * (len(x.shape) - 2)
        scale, shift = (replace(ref, shape=ref.shape + ones, strides=(1, *ones)) for ref in factors)
        yield Op("batch_norm", torch.ops.aten.addcmul.default, [shift, x, scale], {}, [out])
    else:
        yield op


def _scale_and_shift(
    weight: torch.Tensor | None, bias: torch.Tensor | None, mean: torch.Tensor, variance: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    scale = (variance.float() + eps).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


def _classify(op: Op, device: torch.device, translations: Translations) -> str | None:
    """Sets the op's kind, or returns why no kernel can compute it."""
    refs = op.reads + op.results
    if op.function is _scale_and_shift:
        return "its statistics are not constants"
    if not op.is_pure:
        return "it is random" if op.function.namespace == "aten" else "it is not one of PyTorch's own operators"
    for dtype in (ref.value.dtype for ref in refs):
        if dtype not in aten.DTYPES and (dtype.is_floating_point or dtype.is_complex):
            return UNSUPPORTED_DTYPE + str(dtype).removeprefix("torch.")
    if any(ref.value.device != device for ref in refs):
        return f"it is not all on {device}"
    if not ((op.results or op.overwritten) and all(all(ref.shape) for ref in refs)):
        return "it has an empty tensor, or no result"
    try:
        stages = translations.of([op], op.results).workload.stages
    except Error as error:
        return str(error).partition(";")[0]
    name = op.function.overloadpacket.__name__.removesuffix("_")
    if op.overwritten or "out" in op.kwargs:
        return None
    if name.startswith("conv"):
        op.kind = Kind.CONVOLUTION
    elif any(map(_is_product, stages)):
        op.kind = Kind.PRODUCT
    elif op.name == "copy" or name in aten.ELEMENTWISE or torch.Tag.pointwise in op.function.tags:
        op.kind = Kind.POINTWISE if op.results == op.outputs[:1] else Kind.OTHER
    return None


def _is_product(stage: Stage) -> bool:
    value = stage.values[0]
    if not (stage.reducer and isinstance(value, Call) and value.op == "mul"):
        return False
    return all(isinstance(narrowest(side), Load) for side in value.args) and value.args[0].vars != value.args[1].vars
