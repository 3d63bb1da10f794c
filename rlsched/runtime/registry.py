"""The live kernels by name, as a torch operator can take a string but not a Python object."""

import itertools
import weakref
from typing import Any

KERNELS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def register(kernel: Any, workload_key: str) -> str:
    """The name includes the workload, as torch.compile may cache the outputs' shapes under it for later processes."""
    KERNELS[handle := f"{workload_key}-{next(_NUMBERS)}"] = kernel
    return handle
