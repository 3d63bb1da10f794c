"""Moving weights that are mapped from a file into torch's own memory, where writes to them can be watched.

`from_pretrained`, safetensors and `torch.load(mmap=True)` map a file privately as one storage, and give each weight a
slice of it. A weight is moved only if nothing else can reach its bytes, so that nobody can tell.
"""

import ctypes
import gc
import mmap
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from rlsched.frontend.internals import (
    data_address,
    handle_of,
    has_storage,
    storage_address,
    storage_at,
    storage_holders,
)

_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)
Family = Sequence[Tensor]  # all the tensors on one storage


def _words(storage: int) -> Any:
    return (ctypes.c_size_t * 8).from_address(storage)


def _probe() -> tuple[UntypedStorage, int]:
    """Python cannot ask what a storage was cut from. A slice of known origin shows where the C++ object keeps that."""
    part = (whole := UntypedStorage(1))[:1]
    return part, list(_words(handle_of(part))).index(handle_of(whole))


_SLICE, _PARENT = _probe()


def parent_of(storage: int) -> int | None:
    """Both are addresses of C++ storages. A slice is known by its deleter, which is kept just before its parent."""
    words = _words(storage)
    return words[_PARENT] if words[_PARENT - 1] == _words(handle_of(_SLICE))[_PARENT - 1] else None


def move(families: Sequence[Family], is_private: Callable[[Family], bool]) -> None:
    """Move those that are slices of a private mapping. `is_private` says whether nothing else holds a storage."""
    by_file: dict[int, list[Family]] = defaultdict(list)
    for family in families:
        if parent := parent_of(handle_of(family[0].untyped_storage())):
            by_file[parent].append(family)
    if not (parents := list(filter(_is_closed_private_file, by_file))):
        return
    slices = _live_slices()
    for parent in parents:
        spans = slices[parent]
        if storage_holders(parent) != len(spans) + 1:  # Some slice is held where Python cannot see it.
            continue
        for family in by_file[parent]:
            start, end = spans[handle_of(family[0].untyped_storage())]
            if sum(low < end and start < high for low, high in spans.values()) == 1:
                _copy(family)
                if is_private(family):  # No other thread's operator is still reading the old pages.
                    _release(start, end)


def _references(storage: int | None) -> int:
    return sys.getrefcount(storage_at(storage))


def _is_closed_private_file(parent: int) -> bool:
    """While the file is open, as inside `safe_open`, another slice of the same bytes can be cut."""
    if _references(parent) > _references(parent_of(handle_of(_SLICE))):
        return False
    storage = storage_at(parent)
    for line in Path("/proc/self/maps").read_bytes().splitlines() if storage.is_shared() else ():
        addresses, permissions = line.split()[:2]
        low, high = (int(number, 16) for number in addresses.split(b"-"))
        if low <= storage.data_ptr() < high:
            return permissions.endswith(b"p")
    return False


def _live_slices() -> dict[int, dict[int, tuple[int, int]]]:
    """For each parent, where each of its slices starts and ends."""
    slices: dict[int, dict[int, tuple[int, int]]] = defaultdict(dict)
    for tensor in (own for own in gc.get_objects() if issubclass(type(own), Tensor) and has_storage(own)):
        if parent := parent_of(storage := storage_address(tensor)):
            start = data_address(tensor)
            slices[parent][storage] = start, start + tensor.untyped_storage().nbytes()
    return slices


def _copy(family: Family) -> None:
    storage = family[0].untyped_storage().clone()
    # Packed weights that were made earlier may still read the old address, so it stays mapped.
    storage._rlsched_source = family[0].detach()
    for tensor in family:
        with torch.inference_mode(tensor.is_inference()):
            moved = torch.empty(0, dtype=tensor.dtype, device="cpu")
            tensor.data = moved.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _release(start: int, end: int) -> None:
    """Give back the pages that lie wholly within, so that the weights do not take twice their memory."""
    first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if first < last:
        _madvise(first, last - first, mmap.MADV_DONTNEED)
