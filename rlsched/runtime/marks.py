"""Marking a torch storage so that any write to it shows.

The mark is PyTorch's copy-on-write flag with no second owner, so nothing is ever copied. Whatever asks for a writable
pointer clears it: an in-place operator, a fused optimiser, `numpy()`, and also `data_ptr()`. A view outside torch that
exists already can write without asking, so a storage is marked only while all that holds it is known.
"""

import contextlib
import functools
import gc
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from rlsched.frontend import internals
from rlsched.frontend.internals import base_of, handle_of, storage_holders, tensor_holders, version_of
from rlsched.runtime import forks, mapped_files

_is_marked, _start_of = internals.is_copy_on_write, internals.data_address
# Attributes of a storage. Several watchers may share one, and the token tells them that it has been marked anew.
_TOKEN, _FOREIGN = "_rlsched_token", "_rlsched_foreign"
_LOCK = forks.lock()
_markings = 0


def address(tensor: Tensor) -> int:
    """As `data_ptr()`, but it leaves the mark. It is 0 for a tensor without memory."""
    return (start := _start_of(tensor)) and start + tensor.storage_offset() * tensor.itemsize


def places(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """Equal for tensors at the same addresses, and quicker to find."""
    return *map(_start_of, tensors), *map(Tensor.storage_offset, tensors)


def summary(tensors: Sequence[Tensor]) -> object | None:
    """Equal to an earlier one of tensors in the same `places` only if none has been written since. None says nothing.

    It is quicker than a test of each. If all are still marked and nothing has been marked anew, no mark was cleared.
    """
    if not all(map(_is_marked, tensors)):
        return None
    return _markings, *map(version_of, itertools.filterfalse(Tensor.is_inference, tensors))


def holders(tensor: Tensor) -> int:
    """A count that falls when a view of the tensor's memory is dropped."""
    return storage_holders(handle_of(tensor.untyped_storage())) + tensor_holders(tensor)


def is_foreign(tensor: Tensor) -> bool:
    """Whether `mark` found that torch does not own the memory, as after `from_numpy` or `share_memory_`."""
    return hasattr(tensor.untyped_storage(), _FOREIGN)


def mark(tensors: Sequence[Tensor], beside: Sequence[Tensor]) -> list[Callable[[Tensor], bool] | None]:
    """For each tensor, a test that another is the same view and has not been written since; or None if there is none.

    Those `beside` them are known not to be views outside torch. A weight that is mapped from a file may move.
    """
    with _LOCK:
        families: dict[UntypedStorage, dict[int, Tensor]] = {own.untyped_storage(): {} for own in tensors}
        for tensor in (own for own in (*tensors, *beside) if not _token(own)):
            family = families.get(tensor.untyped_storage(), {})
            family.update({id(own): own for own in (tensor, base_of(tensor)) if own is not None})
        private = [own for family in families.values() if (own := list(family.values())) and _is_private(own)]
        if any(first.is_cuda for first, *_ in private) and has_cuda_graphs():
            private = [family for family in private if not family[0].is_cuda]
        mapped_files.move(private, _is_private)
        for first, *_ in private:
            _set_mark(first)
        return [_test(tensor) if _token(tensor) else None for tensor in tensors]


def _token(tensor: Tensor) -> int | None:
    return getattr(tensor.untyped_storage(), _TOKEN, None) if _is_marked(tensor) else None


def _is_private(family: Sequence[Tensor]) -> bool:
    """Whether only these hold their storage. NumPy holds a tensor of its own, and DLPack the one that it was given."""
    views = sum(base_of(tensor) is not None for tensor in family)
    if sum(map(tensor_holders, family)) != len(family) + views:
        return False
    return storage_holders(handle_of(family[0].untyped_storage())) == len(family) + 1


def has_cuda_graphs() -> bool:
    """Whether one is alive. Its replays write without asking, but its capture cleared the marks of what it writes."""
    kinds = [torch.cuda.CUDAGraph, *torch.cuda.CUDAGraph.__subclasses__()]
    return _find_cuda_graphs(tuple(map(sys.getrefcount, kinds)))


@functools.lru_cache(maxsize=1)
def _find_cuda_graphs(references: tuple[int, ...]) -> bool:
    """Each instance refers to its class, so the slow search is repeated only when the `references` to those change."""
    return any(issubclass(type(own), torch.cuda.CUDAGraph) for own in gc.get_objects())


@functools.cache
def _unmark_before_resizing() -> None:
    """PyTorch 2.13 cannot write to a copy-on-write storage that has grown, so its resizing methods are wrapped."""
    internals.lazy_clone(probe := torch.empty(1, device="cpu"))
    with contextlib.suppress(RuntimeError):
        probe.resize_(2).data_ptr()
        return

    def wrap(owner: type, name: str) -> None:
        @functools.wraps(resize := getattr(owner, name))
        def unmark_and_resize(self: Any, *args: Any, **kwargs: Any) -> Any:
            has_storage = type(self) in (Tensor, torch.nn.Parameter) and internals.has_storage(self)
            if hasattr(storage := self.untyped_storage() if has_storage else self, _TOKEN):
                storage.data_ptr()
            return resize(self, *args, **kwargs)

        setattr(owner, name, unmark_and_resize)

    for owner, name in ((Tensor, "resize_"), (Tensor, "resize_as_"), (UntypedStorage, "resize_")):
        wrap(owner, name)


@functools.cache
def _unmark_before_list_writes() -> object:
    """On a GPU, fused optimisers and the `_foreach` operators write through pointers that they took for reading."""

    def unmark(tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if type(tensor) in (Tensor, torch.nn.Parameter) and internals.has_storage(tensor) and _is_marked(tensor):
                tensor.untyped_storage().data_ptr()

    return internals.before_list_writes(unmark)


def _set_mark(tensor: Tensor) -> None:
    global _markings
    _unmark_before_resizing()
    if tensor.is_cuda:
        _unmark_before_list_writes()
    storage, _markings = tensor.untyped_storage(), _markings + 1
    setattr(storage, _TOKEN, _markings)  # First, so that no thread finds the new flag with the old token.
    try:
        internals.lazy_clone(tensor.detach())
    except RuntimeError:
        if not mapped_files.parent_of(handle_of(storage)):
            setattr(storage, _FOREIGN, True)


def _test(tensor: Tensor) -> Callable[[Tensor], bool]:
    token, offset, strides, is_negated = _token(tensor), tensor.storage_offset(), tensor.stride(), tensor.is_neg()
    # The version is how code that writes through a bare pointer tells PyTorch of it.
    version = None if tensor.is_inference() else version_of(tensor)

    def is_unchanged(other: Tensor) -> bool:
        return (
            isinstance(other, torch.Tensor)
            and _is_marked(other)
            and getattr(other.untyped_storage(), _TOKEN, None) == token
            and other.storage_offset() == offset
            and other.stride() == strides
            and other.is_neg() == is_negated
            and (version is None or other.is_inference() or version_of(other) == version)
        )

    return is_unchanged
