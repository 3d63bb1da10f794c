"""Marking a tape: what is constant and folded once, what a kernel can compute, and what PyTorch has to."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from rlsched.errors import Error
from rlsched.frontend import aten
from rlsched.graph.tape import Kind, Nested, Op, Ref, Tape, Value, dense_strides
from rlsched.graph.translation import translate
from rlsched.ir.expr import Call, Load
from rlsched.ir.stage import Stage

UNSUPPORTED_DTYPE = "kernels compute in float32, not "
_COPIES = ("clone", "contiguous", "to", "_to_copy", "type_as", "reshape", "flatten", "reshape_as")


def mark(tape: Tape, device: torch.device) -> None:
    for ref in Nested(tape.outputs).refs:
        ref.value.escapes = True
    ops, tape.ops = [simple for op in tape.ops for simple in _simplified(op)], []
    for op in ops:
        is_fold = op.is_pure and all(ref.value.is_constant for ref in op.reads)
        if is_fold and op.results and not any(ref.value.escapes for ref in op.results):
            for ref in op.results:
                ref.value.is_constant = True
            tape.folds.append(op)
            continue
        tape.ops.append(op)
        op.reason = _classify(op, device)
        for ref in op.reads if op.reason else ():
            ref.value.is_pinned = True
            ref.value.escapes |= not op.is_pure  # A user's own operator may keep what it is given.


def _simplified(op: Op) -> Iterator[Op]:
    """The same results, by operators that fuse more readily."""
    if op.is_barrier or len(op.outputs) != 1 or not (out := op.outputs[0]) or not out.is_whole:
        yield op
    elif op.name in _COPIES and (x := op.args[0]).value.device == out.value.device:
        out = out if out.shape == x.shape else Ref(out.value, x.shape, dense_strides(x.shape))
        yield Op("copy", torch.ops.aten._to_copy.default, [x], {"dtype": out.value.dtype}, [out])
    elif op.name == "cat":  # An empty cache is joined to the first keys.
        parts = [part for part in op.args[0] if part.size or part.value.dtype != out.value.dtype]
        yield replace(op, args=[parts or op.args[0], *op.args[1:]])
    elif op.name == "batch_norm" and not op.args[5] and {ref.value.dtype for ref in op.reads} == {torch.float32}:
        x, weight, bias, mean, variance, _, _, eps, _ = op.args
        factors = [Ref(Value(x.value.dtype, x.value.device, x.shape[1]), x.shape[1:2], (1,)) for _ in range(2)]
        yield Op("batch_norm's factors", _scale_and_shift, [weight, bias, mean, variance, eps], {}, [*factors])
        ones = (1,) * (len(x.shape) - 2)
        scale, shift = (replace(ref, shape=ref.shape + ones, strides=(1, *ones)) for ref in factors)
        yield Op("batch_norm", torch.ops.aten.addcmul.default, [shift, x, scale], {}, [out])
    else:
        yield op


def _scale_and_shift(
    weight: torch.Tensor | None, bias: torch.Tensor | None, mean: torch.Tensor, variance: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


def _classify(op: Op, device: torch.device) -> str | None:
    """Sets the op's kind, or returns why no kernel can compute it."""
    refs = op.reads + op.results
    if op.is_barrier:
        return "it writes into an input, or into part of a tensor"
    if op.function is _scale_and_shift:
        return "its statistics are not constants"
    if not op.is_pure:
        return "it is random" if op.function.namespace == "aten" else "it is not one of PyTorch's own operators"
    for dtype in (ref.value.dtype for ref in refs):
        if dtype != torch.float32 and (dtype.is_floating_point or dtype.is_complex):
            return UNSUPPORTED_DTYPE + str(dtype).removeprefix("torch.")
    if any(ref.value.device != device for ref in refs):
        return f"it is not all on {device}"
    if not (op.outputs and all(ref and ref.is_whole for ref in op.outputs) and all(ref.size for ref in refs)):
        return "it has an empty tensor, or no dense result"
    try:
        stages = translate([op], op.results).workload.stages
    except Error as error:
        return str(error).partition(";")[0]
    name = op.function.overloadpacket.__name__.removesuffix("_")
    if name.startswith("conv"):
        op.kind = Kind.CONVOLUTION
    elif any(map(_is_product, stages)):
        op.kind = Kind.PRODUCT
    elif op.name == "copy" or name in aten.ELEMENTWISE or torch.Tag.pointwise in op.function.tags:
        op.kind = Kind.POINTWISE if len(op.outputs) == 1 else Kind.OTHER
    return None


def _is_product(stage: Stage) -> bool:
    value = stage.values[0]
    if not (stage.reducer and isinstance(value, Call) and value.op == "mul"):
        return False
    return all(isinstance(side, Load) for side in value.args) and value.args[0].vars != value.args[1].vars
