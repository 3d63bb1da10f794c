"""Kernels as one torch custom operator, so that torch.compile keeps a call of one inside its graph."""

from collections.abc import Sequence

import torch

from rlsched.errors import Error
from rlsched.frontend.internals import has_tangents
from rlsched.ir.sizes import shape_at
from rlsched.runtime.registry import KERNELS

_LIBRARY = torch.library.Library("rlsched", "DEF")
_LIBRARY.define("kernel(Tensor[] inputs, str handle) -> Tensor[]")


def _run(inputs: Sequence[torch.Tensor], handle: str) -> list[torch.Tensor]:
    return list(KERNELS[handle]._outputs(tuple(inputs)))


def _shapes(inputs: Sequence[torch.Tensor], handle: str) -> list[torch.Tensor]:
    kernel = KERNELS[handle]
    workload, values = kernel.schedule.workload, kernel._signature.sizes(inputs)
    sizes = dict(zip(workload.symbols, values, strict=True))
    return [inputs[0].new_empty(shape_at(b.dims, sizes), dtype=getattr(torch, b.dtype)) for b in workload.outputs]


_LIBRARY.impl("kernel", _run, "CompositeExplicitAutograd")
torch.library.register_fake("rlsched::kernel", _shapes, lib=_LIBRARY)


def call(inputs: Sequence[torch.Tensor], captured: Sequence[object], handle: str, writes: bool) -> list[torch.Tensor]:
    """The operator is declared to write no input, so a kernel that `writes` one is called between two graphs."""
    if writes:
        return torch.compiler.disable(_run)(inputs, handle)
    if torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in [*inputs, *captured]):
        raise Error("an input or a parameter needs a gradient, and a kernel has none; call it under torch.no_grad()")
    if has_tangents():
        raise Error("forward-mode derivatives are on, and a kernel has no tangent; call the function itself")
    return torch.ops.rlsched.kernel(list(inputs), handle)
