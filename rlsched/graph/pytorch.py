"""Running a tape's ops in PyTorch."""

import math
from collections.abc import Collection, Sequence

import torch

from rlsched.frontend.tape import VIEW_SCATTERS, Op, Ref, Value, tensor_leaves
from rlsched.ir.sizes import Sizes
from rlsched.runtime.results import allocator_for

Tensors = dict[Value, torch.Tensor]


def run_ops(ops: Sequence[Op], tensors: Tensors, needed: Collection[Ref], sizes: Sizes) -> None:
    """Add the results to `tensors`. An op in place may overwrite only a result of these ops that is not `needed`."""
    spare = {ref.value for op in ops for ref in op.results} - {ref.value for ref in needed} if len(ops) > 1 else ()
    for op in ops:
        if op.limit:
            sizes = {**sizes, op.limit[0]: op.limit[0].hi}
        copied = [n for n in op.written if not (op.reads[n].value in spare and op.reads[n].is_whole)]
        copied += [0] * (op.name in VIEW_SCATTERS)  # They would copy all of its storage, which may be the arena.
        args, kwargs = op.arguments.filled(given := op.arguments.tensors(tensors, sizes, copied), sizes)
        results = [given[n] for n in op.written] + tensor_leaves(op.function(*args, **kwargs))
        for ref, result in zip(op.outputs, results, strict=True):
            if ref and ref.value not in tensors:
                tensors[ref.value] = _laid_out(result, ref.at(sizes))
    for value in spare:
        del tensors[value]


def _laid_out(result: torch.Tensor, ref: Ref) -> torch.Tensor:
    if ref.has_strides(result.stride()) and not result.storage_offset() and result.dtype == ref.value.dtype:
        return result
    return empty(ref.shape, ref.strides, ref.value.dtype, ref.value.device).copy_(result)


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return allocator_for(math.prod(shape) * dtype.itemsize)(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def fold(folds: Sequence[Op], constants: Tensors, wanted: Collection[Value]) -> Tensors:
    """Those of the `wanted` values that the folds compute."""
    tensors = dict(constants)
    last = {ref.value: op for op in folds for ref in op.results + op.reads}
    for op in folds:
        run_ops([op], tensors, (), {})
        for value in {ref.value for ref in op.results + op.reads}:
            if last[value] is op and value not in wanted:
                del tensors[value]
    return {value: tensor for value, tensor in tensors.items() if value not in constants}
