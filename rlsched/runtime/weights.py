"""Knowing whether the weights that something was packed or folded from are still the same.

Torch's own memory is marked, which costs under a microsecond to read. Other memory on a CPU is compared with a copy.
Other memory on a GPU cannot be compared without waiting for it, so it counts as changed at every call.
"""

import ctypes
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


class Stamp(NamedTuple):
    """One weight as it was. `holds(array)` says whether an array of its shape and dtype surely has the same values.

    If it `is_free`, that reads none of them.
    """

    holds: Callable[[Any], bool]
    is_free: bool = True


def stamp(weights: Sequence[Any], promised: Collection[int] = (), beside: Sequence[Any] = ()) -> list[Stamp]:
    """Stamp torch tensors, NumPy arrays or CuPy arrays. Do it before reading them, and before taking their addresses.

    `promised` are the positions of those whose owner will say when they change, if torch does not own their memory.
    `beside` are the call's other arguments, which may be views of the same memory.
    """
    tensors = {n: weight for n, weight in enumerate(weights) if _is_tensor(weight)}
    tests, watched = {}, set()
    if tensors:
        from rlsched.runtime import marks  # It imports torch.

        tests = dict(zip(tensors, marks.mark(list(tensors.values()), list(filter(_is_tensor, beside))), strict=True))
        watched = {n for n, tensor in tensors.items() if not marks.is_foreign(tensor)}
    return [
        Stamp(test) if (test := tests.get(n)) else _trusted(own) if n in promised and n not in watched else _copied(own)
        for n, own in enumerate(weights)
    ]


def byte_range(array: Any) -> tuple[int, int]:
    """The addresses of an array's first byte, and of the one after its last."""
    start, strides, *_ = _layout(array)
    steps = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
    if not all(array.shape):
        return start, start
    return start + sum(min(step, 0) for step in steps), start + sum(max(step, 0) for step in steps) + array.itemsize


def _is_tensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def _layout(array: Any) -> tuple[Any, ...]:
    """The address, the strides in bytes, and for a tensor whether it is a negated view."""
    if _is_tensor(array):
        from rlsched.runtime.marks import address

        return address(array), [stride * array.itemsize for stride in array.stride()], array.is_neg()
    return array.data.ptr if hasattr(array, "get") else array.ctypes.data, array.strides


def _trusted(weight: Any) -> Stamp:
    def state(array: Any) -> tuple[Any, ...]:
        return _layout(array), _version(array)

    # The memory is held, so that no other array can take its address.
    first, held = state(weight), weight.untyped_storage() if _is_tensor(weight) else weight
    return Stamp(lambda array: state(array) == first and held is not None)


def _copied(weight: Any) -> Stamp:
    if not (weight.is_cpu if _is_tensor(weight) else not hasattr(weight, "get")):
        return Stamp(lambda _: False, is_free=False)
    (start, end), layout, count = byte_range(weight), _layout(weight), _holders(weight)
    copy = np.empty(end - start, np.uint8)
    ctypes.memmove(copied := copy.ctypes.data, start, copy.size)

    def holds(array: Any) -> bool:
        # With fewer views, a new stamp may be able to mark it.
        return _layout(array) == layout and _holders(array) >= count and not _memcmp(copied, start, copy.size)

    return Stamp(holds, is_free=False)


def _holders(array: Any) -> int:
    if not _is_tensor(array):
        return 0
    from rlsched.runtime.marks import holders

    return holders(array)


def _version(array: Any) -> int | None:
    if not _is_tensor(array) or array.is_inference():
        return None
    from rlsched.frontend.internals import version_of

    return version_of(array)
