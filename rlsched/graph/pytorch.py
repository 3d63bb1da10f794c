"""Running a tape's ops in PyTorch."""

from collections.abc import Collection, Sequence

import torch

from rlsched.graph.tape import Op, Ref, Value, tensor_leaves

Tensors = dict[Value, torch.Tensor]


def run_ops(ops: Sequence[Op], tensors: Tensors, needed: Collection[Ref]) -> None:
    """Add the results to `tensors`. An op in place may overwrite only a result of these ops that is not `needed`."""
    spare = {ref.value for op in ops for ref in op.results} - {ref.value for ref in needed} if len(ops) > 1 else ()
    for op in ops:
        args, kwargs = op.arguments.filled(tensors)
        if op.in_place and op.args[0].value not in spare:
            args[0] = args[0].clone()
        for ref, result in zip(op.outputs, tensor_leaves(op.function(*args, **kwargs)), strict=True):
            if ref and ref.value not in tensors:
                tensors[ref.value] = result if ref.has_strides(result.stride()) else empty(ref).copy_(result)
    for value in spare:
        del tensors[value]


def empty(ref: Ref) -> torch.Tensor:
    return torch.empty_strided(ref.shape, ref.strides, dtype=ref.value.dtype, device=ref.value.device)


def fold(folds: Sequence[Op], constants: Tensors, wanted: Collection[Value]) -> Tensors:
    """Those of the `wanted` values that the folds compute."""
    tensors = dict(constants)
    last = {ref.value: op for op in folds for ref in op.results + op.reads}
    for op in folds:
        run_ops([op], tensors, ())
        for value in {ref.value for ref in op.results + op.reads}:
            if last[value] is op and value not in wanted:
                del tensors[value]
    return {value: tensor for value, tensor in tensors.items() if value not in constants}
