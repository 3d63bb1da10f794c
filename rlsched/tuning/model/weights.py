"""Noticing that weights have changed, without reading them all."""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch

from rlsched.tuning.model.tape import span

_SAMPLES = 8  # of each tensor


class Watch:
    """Torch counts most writes. Those through `.data` or NumPy it does not, so on a CPU a few elements are compared."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._counted = [n for n, tensor in enumerate(tensors) if not tensor.is_inference()]
        self._memory = self._places = np.zeros(0, np.uint8)
        if places := [_sampled_bytes(tensor) for tensor in tensors if tensor.is_cpu and tensor.numel()]:
            addresses = np.concatenate(places)
            low, self._places = int(addresses.min()), addresses - addresses.min()
            # One array over all of them, so that one call gathers the samples. Nothing else of it is touched.
            self._memory = np.ctypeslib.as_array((ctypes.c_uint8 * (int(self._places.max()) + 1)).from_address(low))
        self._mark = self._read(tensors)

    def _read(self, tensors: Sequence[torch.Tensor]) -> tuple[list[int], bytes]:
        return [tensors[n]._version for n in self._counted], self._memory.take(self._places).tobytes()

    def is_current(self, tensors: Sequence[torch.Tensor]) -> bool:
        """They must be at the addresses that the first ones had."""
        return self._read(tensors) == self._mark


def _sampled_bytes(tensor: torch.Tensor) -> np.ndarray:
    width = tensor.element_size()
    elements = np.linspace(0, span(tensor.shape, tensor.stride()) - 1, _SAMPLES).astype(np.int64)
    return (tensor.data_ptr() + elements[:, None] * width + np.arange(width)).ravel()
