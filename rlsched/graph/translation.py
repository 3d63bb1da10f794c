"""From a few of a tape's ops to one workload, whose inputs and outputs are the values' memory as it lies."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from rlsched.errors import Error
from rlsched.frontend import aten
from rlsched.frontend.tracer import call_operator
from rlsched.graph.tape import Kind, Op, Ref, Value, dense_strides, span
from rlsched.ir.expr import Expr
from rlsched.ir.workload import Workload
from rlsched.ops.builder import Index, View
from rlsched.ops.memory_order import MemoryOrderBuilder, strided

_ALIGNMENT = 16  # bytes, as a GPU's vector loads assume of each input


class Translation(NamedTuple):
    """`inputs` gives each of the workload's as a value, and the element of it where the input starts."""

    workload: Workload
    inputs: list[tuple[Value, int]]


def translate(ops: Sequence[Op], outputs: Sequence[Ref]) -> Translation:
    builder = MemoryOrderBuilder()
    inputs: dict[tuple[Value, int, tuple[int, ...]], View] = {}
    made: dict[Value, View] = {}

    def read(ref: Ref) -> View:
        if (value := ref.value) in made:
            return strided(made[value], ref.shape, ref.strides, ref.offset)
        start, shape = _block_around(ref)
        if (value, start, shape) not in inputs:
            dtype = aten.dtype_name(value.dtype, "an input")
            inputs[value, start, shape] = builder.input(*shape, dtype=dtype, constant=value.is_constant)
        return strided(inputs[value, start, shape], ref.shape, ref.strides, ref.offset - start)

    for op in ops:
        first = op.results[0]
        orders = {Kind.OTHER: None, Kind.CONVOLUTION: first.order}
        builder.order = orders.get(op.kind, range(len(first.shape)))
        result = call_operator(builder, op.function, *tree_map_only(Ref, read, (op.args, op.kwargs)))
        views = [leaf for leaf in tree_leaves(result) if isinstance(leaf, View)]
        if [(v.shape, getattr(torch, v.dtype)) for v in views] != [(r.shape, r.value.dtype) for r in op.results]:
            raise Error("a kernel's result would have another shape or dtype")
        for ref, view in zip(op.results, views, strict=True):
            made[ref.value] = _in_memory_order(view, ref)
    name = "+".join(dict.fromkeys(op.name.strip("_") for op in ops))
    operands = ops[0].reads or ops[0].results
    widest = [ref for ref in operands if len(ref.shape) == max(len(other.shape) for other in operands)]
    shapes = " ".join("x".join(map(str, ref.shape)) or "1" for ref in widest[:2])
    workload = builder.workload([made[ref.value] for ref in outputs], f"{name} {shapes}")
    return Translation(workload, [(value, start) for value, start, _ in inputs])


def _in_memory_order(view: View, ref: Ref) -> View:
    kept = [dim for dim in ref.order if ref.shape[dim] > 1]

    def source(index: Index) -> list[Expr | int]:
        return [index[kept.index(dim)] if dim in kept else 0 for dim in range(view.rank)]

    return view.reindexed([ref.shape[dim] for dim in kept], source)


def _block_around(ref: Ref) -> tuple[int, tuple[int, ...]]:
    """The start and shape of a dense block of the value that holds the view, with a dimension for each of its own."""
    dims = [(ref.strides[dim], ref.shape[dim]) for dim in ref.order if ref.shape[dim] > 1 and ref.strides[dim]]
    end, step = ref.offset + span(ref.shape, ref.strides), _ALIGNMENT // ref.value.dtype.itemsize
    if dims:
        (outer, rows), strides = dims[0], [stride for stride, _ in dims]
        start = ref.offset - ref.offset % outer
        shape = (rows, *(a // b for a, b in itertools.pairwise([*strides, 1] if strides[-1] > 1 else strides)))
        nests = list(dense_strides(shape)[: len(strides)]) == strides
        if nests and not start % step and end <= start + rows * outer <= ref.value.size:
            return start, shape
    start = ref.offset - ref.offset % step
    return start, (end - start,)
