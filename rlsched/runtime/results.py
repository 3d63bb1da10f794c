"""Allocating a kernel's results on a CPU.

The C library maps a large block afresh at each call, and a fault on each of its small pages takes several times as long
as writing it. So, as NumPy does, this asks for huge pages.
"""

import ctypes
import mmap
from collections.abc import Callable

import torch

from rlsched.frontend.internals import empty_on_cpu

_ALWAYS_MAPPED = 32 << 20  # glibc reuses the memory of smaller blocks.
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def allocator_for(most_bytes: int) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """A function from a shape, strides and a dtype to an empty tensor."""
    return _empty_on_huge_pages if most_bytes >= _ALWAYS_MAPPED else empty_on_cpu


def _empty_on_huge_pages(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    tensor = empty_on_cpu(shape, strides, dtype)
    if tensor.nbytes >= _ALWAYS_MAPPED:
        start = tensor.data_ptr()
        _madvise(start - start % mmap.PAGESIZE, tensor.nbytes, mmap.MADV_HUGEPAGE)  # A refusal does no harm.
    return tensor
