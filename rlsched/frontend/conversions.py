"""Between tensors and NumPy arrays, which PyTorch cannot do by itself for bfloat16."""

import numpy as np
import torch


def copy_to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy, since a view would stop the tensor from being watched or resized."""
    copy = tensor.detach().to("cpu", copy=True)
    return copy.view(torch.int16).numpy().view("bfloat16") if copy.dtype == torch.bfloat16 else copy.numpy()


def viewed_by_torch(array: np.ndarray) -> torch.Tensor:
    is_bfloat16 = array.dtype.name == "bfloat16"
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)
