"""One copy of each packed weight, however many plans have packed it alike."""

import weakref

import numpy as np

from rlsched.runtime import forks

_SAMPLED = 256  # bytes
_BLOCKS: "weakref.WeakValueDictionary[tuple[int, bytes], np.ndarray]" = weakref.WeakValueDictionary()
_LOCK = forks.lock()


def shared(block: np.ndarray) -> np.ndarray:
    """An earlier block with the same bytes, or else this one. Nothing writes to a block after its kernel's setup."""
    with _LOCK:
        earlier = _BLOCKS.setdefault((block.size, block[:: block.size // _SAMPLED | 1].tobytes()), block)
    return earlier if earlier is block or np.array_equal(earlier, block) else block
