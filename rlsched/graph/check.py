"""Checking a whole plan against the call that was recorded, without the user seeing a second call.

The plan runs on copies of what the graph wrote. Random and custom operators do not run again, as they have state: what
they are given is compared, and they answer as they did before.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from rlsched.graph.tape import Op, tensor_leaves
from rlsched.measure.check import mismatch


class FirstCall:
    """What the recorder keeps for the check."""

    def __init__(self) -> None:
        self._unwritten: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._answers: dict[Op, Callable[..., Any]] = {}
        self._differences: list[str | None] = []

    def before_write(self, argument: torch.Tensor) -> None:
        if (storage := argument.untyped_storage()) not in self._unwritten:
            self._unwritten[storage] = storage.clone()

    def run_once(self, op: Op, args: Any, kwargs: Any, compared: Collection[int], written: Collection[int]) -> Any:
        """Run an op that has state. `compared` and `written` are positions among its tensors."""
        tensors = tensor_leaves((args, kwargs))
        before = {n: tensors[n].clone() for n in compared}
        result = op.function(*args, **kwargs)
        after, kept = {n: tensors[n].clone() for n in written}, tree_map_only(torch.Tensor, torch.clone, result)

        def answer(*args: Any, **kwargs: Any) -> Any:
            tensors = tensor_leaves((args, kwargs))
            self._differences += [_difference(f"an input of {op.name}", tensors[n], own) for n, own in before.items()]
            for n, own in after.items():
                tensors[n].copy_(own)
            return kept

        self._answers[op] = answer
        return result

    def difference(self, plan: Callable[..., Sequence[Any]], inputs: Sequence[Any], result: Any) -> str | None:
        """The first element of a result or of a written input that the plan gets wrong, if any. Call it once."""
        copies = [self._rewound(own) if isinstance(own, torch.Tensor) else own for own in inputs]
        with contextlib.ExitStack() as stack:
            for op, answer in self._answers.items():
                stack.callback(setattr, op, "function", op.function)
                op.function = answer
            ours = plan(copies)
        found = [_difference(f"result {n}", *pair) for n, pair in enumerate(zip(ours, result, strict=True))]
        found += [
            _difference("an input that it writes", a, b) for a, b in zip(copies, inputs, strict=True) if a is not b
        ]
        return next(filter(None, self._differences + found), None)

    def _rewound(self, tensor: torch.Tensor) -> torch.Tensor:
        if (storage := self._unwritten.get(tensor.untyped_storage())) is None:
            return tensor
        blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return blank.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _difference(what: str, ours: Any, theirs: Any) -> str | None:
    if not isinstance(theirs, torch.Tensor):
        return None
    # NumPy has no bfloat16 or float8. A view of the tensor itself would stop a weight from being watched.
    dtype = torch.float32 if theirs.is_floating_point() and theirs.itemsize < 4 else theirs.dtype
    copies = [own.detach().to("cpu", dtype, copy=True) for own in (ours, theirs)]
    actual, expected = ((torch.view_as_real(own) if own.is_complex() else own).numpy() for own in copies)
    return (found := mismatch(actual, expected)) and f"in {what}, {found}"
