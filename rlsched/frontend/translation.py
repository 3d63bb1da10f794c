"""From a tape's ops to stages, by the operators' rules."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rlsched.errors import Error
from rlsched.frontend import aten
from rlsched.frontend.internals import outside_modes, tree_leaves, tree_map_only
from rlsched.frontend.precision import may_use_tf32
from rlsched.frontend.tape import Op, Ref, Value
from rlsched.ir.dtypes import is_float, is_narrow
from rlsched.ir.expr import Expr, const
from rlsched.ir.workload import MAX_RANK
from rlsched.ops.builder import Builder, Index, View
from rlsched.ops.elementwise import convert
from rlsched.ops.memory_order import strided


class Translator:
    """`memories` has the elements of each value that is known so far, in the order of its memory.

    `read_other` gives the view for a ref to any other value.
    """

    def __init__(self, builder: Builder, read_other: Callable[[Ref], View]) -> None:
        self.builder, self.memories, self._read_other = builder, dict[Value, View](), read_other

    def read(self, ref: Ref) -> View:
        if not all(ref.shape):
            raise Error(f"a tensor has the shape {ref.shape} and is empty; every size must be positive")
        if len(ref.shape) > MAX_RANK:
            raise Error(f"a tensor of rank {len(ref.shape)} is past the limit of {MAX_RANK}; merge some dimensions")
        if ref.value not in self.memories:
            return self._read_other(ref)
        return strided(self.memories[ref.value], ref.shape, ref.strides, ref.offset)

    def rounded(self, ref: Ref) -> View:
        """In the ref's own dtype. `read` may give a narrow float as the float32 that it was computed in."""
        return convert(self.read(ref), aten.dtype_name(ref.value.dtype))

    def apply(self, op: Op) -> list[View]:
        """The op's results. A rule may leave out the last ones, which only gradients need."""
        rule = aten.find_rule(op.function, self.builder)
        given = {key: own for key, own in op.kwargs.items() if own is not None and key not in aten.IGNORED_OPTIONS}
        given.pop("out", None)
        name = op.name.removesuffix("_")
        args, kwargs = tree_map_only(Ref, self.rounded if name in aten.TAKE_ROUNDED else self.read, (op.args, given))
        self.builder.uses_tf32 = may_use_tf32(op)
        try:
            if name in aten.COMPARISONS:
                args[:2] = _compared(op.args[:2], args[:2])
            inspect.signature(rule).bind(*args, **kwargs)
            views = tree_leaves(rule(*args, **kwargs))
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise aten.unsupported(f"{op.function} with these arguments") from error
        if len(targets := [op.reads[n] for n in op.written + op.overwritten]) > 1 or len(views) > 1 <= len(targets):
            raise aten.unsupported(f"{op.function}, which writes into several tensors,")
        return [convert(views[0], aten.dtype_name(targets[0].value.dtype))] if targets else views

    def bind(self, op: Op, views: Sequence[View]) -> None:
        """Make the results known. One that overwrites an input becomes a write of the workload's."""
        outputs = [op.reads[n] for n in op.overwritten] or op.outputs
        for ref, view in zip(outputs, views, strict=False):
            dtype = aten.dtype_name(ref.value.dtype) if ref else view.dtype
            fits = view.dtype == dtype or (
                (is_narrow(dtype) or is_narrow(view.dtype)) and is_float(dtype) == is_float(view.dtype)
            )
            if ref and not (fits and view.shape == ref.shape):
                raise aten.unsupported(f"{op.function} with these arguments")
            view = view if view.dtype == "float32" else convert(view, dtype)  # Narrow integers wrap around.
            if ref and not op.overwritten:
                self.memories[ref.value] = in_memory_order(view, ref)
            elif ref:
                if any(size > 1 and not stride for size, stride in zip(ref.shape, ref.strides, strict=True)):
                    raise Error("several of the elements that are written share their memory; clone() the tensor")
                buffer = self.builder.overwrite(self.read(ref), view)
                if memory := self.memories.get(ref.value):
                    self.memories[ref.value] = memory.moved_to(buffer)


def _compared(given: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """PyTorch converts both sides of a comparison to their common dtype, which rounds if that is narrow."""
    if not any(isinstance(own, View) and is_narrow(own.dtype) for own in values):
        return list(values)
    with outside_modes():
        like = [
            torch.empty(own.shape[:1] and 1, dtype=own.value.dtype, device="meta") if isinstance(own, Ref) else own
            for own in given
        ]
        dtype = aten.dtype_name(torch.result_type(*like))
    return [convert(own, dtype) if isinstance(own, View) else const(own, dtype).value for own in values]


def in_memory_order(view: View, ref: Ref) -> View:
    kept = [dim for dim in ref.order if ref.shape[dim] > 1]

    def source(index: Index) -> list[Expr | int]:
        return [index[kept.index(dim)] if dim in kept else 0 for dim in range(view.rank)]

    return view.reindexed([ref.shape[dim] for dim in kept], source)
