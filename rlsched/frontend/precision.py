"""The precision of PyTorch's float32 products: where its flags allow TF32, and turning that off for a comparison."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from rlsched.frontend.tape import Op

_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "addbmm", "baddbmm", "linear", "einsum")


def may_use_tf32(op: Op) -> bool:
    libraries: Any = torch.backends
    name, value = op.name.strip("_"), op.reads[0].value if op.reads else None
    if not (value and value.device.type == "cuda" and all(ref.value.dtype == torch.float32 for ref in op.reads)):
        return False
    if name.startswith("conv"):
        is_allowed = libraries.cudnn.enabled and libraries.cudnn.conv.fp32_precision == "tf32"
    else:
        is_allowed = name in _PRODUCTS and libraries.cuda.matmul.fp32_precision == "tf32"
    return is_allowed and torch.cuda.get_device_capability(value.device) >= (8, 0)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Turns TF32 and its like off meanwhile. cuDNN uses it by default, and its error is above the tolerance."""
    libraries: Any = torch.backends
    switches = [libraries.cuda.matmul, libraries.cudnn.conv, libraries.mkldnn.matmul, libraries.mkldnn.conv]
    reduced = [(switch, switch.fp32_precision) for switch in switches if switch.fp32_precision in ("tf32", "bf16")]
    try:
        for switch, _ in reduced:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, precision in reduced:
            switch.fp32_precision = precision
