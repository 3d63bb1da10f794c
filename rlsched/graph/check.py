"""Checking a whole plan against the first call, which PyTorch runs, without the user seeing a second call.

The plan runs on copies of what the graph wrote. Random and custom operators do not run again, as they have state: what
they are given is compared, and they answer as they did before.
"""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rlsched.frontend import aten, internals
from rlsched.frontend.effects import is_pure
from rlsched.frontend.internals import tree_map_only
from rlsched.frontend.precision import may_use_tf32
from rlsched.frontend.tape import PLAIN_TYPES, Op, Tape, tensor_leaves
from rlsched.ir.sizes import Sizes
from rlsched.measure.comparison import rough_mismatch, rough_share

_MOST_SPREAD = 0.6  # Unrelated results differ by 1.4 times their size.


class _Disturbed(internals.DispatchMode):
    """Moves each computed float by about one rounding. Whole numbers stay, as they may be about to be converted."""

    def __init__(self) -> None:
        super().__init__()
        self._random = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in PLAIN_TYPES for kind in types):
            return NotImplemented
        x = func(*args, **(kwargs or {}))
        is_computed = torch.Tag.pointwise in func.tags and not internals.schema_of(func).is_mutable
        if is_computed and isinstance(x, torch.Tensor) and x.dtype in aten.DTYPES and x.is_floating_point():
            noise = torch.rand(x.shape, generator=self._random, dtype=torch.float32, device="cpu").to(x.device) * 2 - 1
            x.copy_(torch.where(x == x.round(), x, x * (1 + noise * torch.finfo(x.dtype).eps)))
        return x


def _spread(disturbed: Any, expected: Any) -> float:
    """Twice the root of the mean square of their differences, as a share of that of the elements."""
    if not (isinstance(expected, torch.Tensor) and expected.is_floating_point()):
        return 0.0
    gap, size = (own.nan_to_num(0, 0, 0).norm() for own in (disturbed.double() - expected, expected.double()))
    return min(_MOST_SPREAD, float(2 * gap / size)) if size else 0.0


class FirstCall(internals.DispatchMode):
    """Make it before the call. `inputs` are the tape's, by position."""

    def __init__(self, tape: Tape, inputs: Sequence[Any]) -> None:
        super().__init__()
        self._tape, self._inputs = tape, inputs
        storages = {inputs[position].untyped_storage() for position in tape.written}
        self._unwritten = {storage: storage.clone() for storage in storages}
        self._waiting = collections.deque(op for op in tape.ops if not op.is_pure)
        self._answers: dict[Op, Callable[..., Any]] = {}
        self._differences: list[str | None] = []
        ops = [op for op in tape.ops if not op.reason and any(ref.value.dtype.is_floating_point for ref in op.reads)]
        dtypes = {ref.value.dtype for op in ops for ref in op.results}  # that floats are rounded to
        names = [*map(aten.dtype_name, dtypes), *["tfloat32"] * any(map(may_use_tf32, ops))]
        self._share = rough_share(names, len(tape.ops))

    def run(self, graph: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        self._graph = graph
        if not self._waiting:
            return graph(*arguments)
        with internals.below_autograd(), self:
            result = graph(*arguments)
        # Writes are not counted below autograd.
        torch.autograd.graph.increment_version([self._inputs[position] for position in self._tape.written])
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in PLAIN_TYPES for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        if not self._waiting or func is not self._waiting[0].function or is_pure(func, args, kwargs):
            return func(*args, **kwargs)
        op, tensors, inputs = self._waiting.popleft(), tensor_leaves((args, kwargs)), set(self._tape.inputs.values())
        written = op.written + op.overwritten
        before = {
            n: tensors[n].clone() for n, ref in enumerate(op.reads) if ref.value not in inputs and n not in written
        }
        result = func(*args, **kwargs)
        after, kept = {n: tensors[n].clone() for n in written}, tree_map_only(torch.Tensor, torch.clone, result)

        def answer(*args: Any, **kwargs: Any) -> Any:
            tensors = tensor_leaves((args, kwargs))
            self._differences += [
                self._difference(f"an input of {op.name}", tensors[n], own) for n, own in before.items()
            ]
            for n, own in after.items():
                tensors[n].copy_(own)
            return kept

        self._answers[op] = answer
        return result

    def difference(self, plan: Callable[..., Sequence[Any]], sizes: Sizes, result: Any) -> str | None:
        """The first element of a result or of a written input that the plan gets wrong, if any. Call it once."""
        if self._waiting:
            return f"PyTorch did not call {self._waiting[0].name} where the traced graph does"
        inputs, copies = self._inputs, self._rewound()
        with contextlib.ExitStack() as stack:
            for op, answer in self._answers.items():
                stack.callback(setattr, op, "function", op.function)
                op.function = answer
            ours = plan(copies, sizes)
        written = [n for n, own in enumerate(copies) if own is not inputs[n]]
        names = [f"result {n}" for n in range(len(result))] + ["an input that it writes"] * len(written)
        ours, theirs = [*ours, *(copies[n] for n in written)], [*result, *(inputs[n] for n in written)]
        if wrong := next(filter(None, self._differences), None):
            return wrong
        wrong = next(filter(None, map(self._difference, names, ours, theirs)), None)
        if not wrong or not self._share or self._answers:
            return wrong
        # Some graphs magnify their roundings, as where activations are quantised. PyTorch's own result shows how much.
        with _Disturbed():
            others = [*self._graph(*(copies := self._rewound())), *(copies[n] for n in written)]
        shares = map(_spread, others, theirs)
        return next(filter(None, map(self._difference, names, ours, theirs, shares)), None)

    def _rewound(self) -> list[Any]:
        """The inputs, with a fresh copy of each that the call wrote, as it was before."""
        storages, found = {own: before.clone() for own, before in self._unwritten.items()}, list(self._inputs)
        for n, tensor in ((n, found[n]) for n in self._tape.inputs):
            if (storage := storages.get(tensor.untyped_storage())) is not None:
                blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                found[n] = blank.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        return found

    def _difference(self, what: str, ours: Any, theirs: Any, share: float = 0) -> str | None:
        if not isinstance(theirs, torch.Tensor):
            return None
        if ours.dtype != theirs.dtype:
            return f"{what} is {ours.dtype}, and should be {theirs.dtype}"
        # NumPy has no float8. A view of the tensor itself would stop a weight from being watched.
        dtype = torch.float32 if theirs.is_floating_point() and theirs.itemsize < 4 else theirs.dtype
        copies = [own.detach().to("cpu", dtype, copy=True) for own in (ours, theirs)]
        actual, expected = ((torch.view_as_real(own) if own.is_complex() else own).numpy() for own in copies)
        return (found := rough_mismatch(actual, expected, max(share, self._share))) and f"in {what}, {found}"
