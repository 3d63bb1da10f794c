"""What PyTorch runs for a spec string, where it has the operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from rlsched.workloads.specs import parameters_of

Function = Callable[..., torch.Tensor]

_ACTIVATIONS: dict[str, Function] = {
    "none": lambda y: y,
    "relu": torch.relu_,
    "gelu": F.gelu,
    "silu": lambda y: F.silu(y, inplace=True),
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
}


def eager(spec: str, inputs: list[torch.Tensor]) -> tuple[Function, list[torch.Tensor]] | None:
    """The function, and its inputs with the constant weights in the layout that PyTorch wants."""
    name, given = parameters_of(spec)
    kind = str(given.get("activation", "none"))
    activation, window = _ACTIVATIONS[kind], [given.get(key) for key in ("kernel", "stride", "padding")]
    if "conv" in name and "capsule" not in name:
        return _convolution(name, given, activation, inputs)
    keeping = (lambda x: x) if kind == "none" else getattr(F, kind)  # An input must not be changed in place.
    functions: dict[str, Function] = {
        "matmul": torch.matmul,
        "batch_matmul": (lambda a, b: a @ b.transpose(1, 2)) if given.get("transposed") else torch.matmul,
        "linear": lambda *operands: activation(F.linear(*operands)),
        "linear_relu": lambda *operands: F.linear(*operands).relu_(),
        "mlp": lambda x, *weights: F.linear(activation(F.linear(x, *weights[:2])), *weights[2:]),
        "gated": lambda x, y: keeping(x) * y,
        "transpose": lambda x: x.transpose(1, 2).contiguous(),
        "row_sum": lambda x: x.sum(1),
        "column_sum": lambda x: x.sum(0),
        "softmax": lambda x: x.softmax(-1),
        "layer_norm": lambda x, *rest: F.layer_norm(x + rest[0] if rest[2:] else x, rest[-1].shape, *rest[-2:]),
        "rms_norm": lambda x, g: F.rms_norm(x, g.shape, g, 2**-23),
        "group_norm": lambda x, g, b: activation(F.group_norm(x, given["groups"], g, b)),
        "norm": torch.linalg.vector_norm,
        "matrix_norms": torch.linalg.matrix_norm,
        "attention": lambda *qkv: F.scaled_dot_product_attention(*(x[None] for x in qkv), is_causal=given["causal"])[0],
        "head_scores": lambda q, k: q.transpose(1, 2) @ k.permute(0, 2, 3, 1),
        "max_pool2d": lambda x: F.max_pool2d(x, *window),
        "avg_pool2d": lambda x: F.avg_pool2d(x, *window),
    }
    return (functions[name], inputs) if name in functions else None


def operations(function: Callable[..., object], inputs: Sequence[torch.Tensor]) -> int:
    """The floating-point operations of the products and convolutions, as PyTorch counts them."""
    with FlopCounterMode(display=False) as counter:
        function(*(x.to("meta") for x in inputs))
    return counter.get_total_flops()


def _convolution(
    name: str, given: dict[str, Any], activation: Function, inputs: list[torch.Tensor]
) -> tuple[Function, list[torch.Tensor]]:
    x, weight, *others = inputs
    last, depthwise = given["channels_last"], name.startswith("depthwise")
    convolve = getattr(F, name.removeprefix("depthwise_"))
    options = {key: given[key] for key in ("stride", "padding", "output_padding", "dilation", "groups") if key in given}
    options |= {"groups": given["c"]} if depthwise else {}
    if last:
        channels = (-1, 0) if depthwise else (-2, -1) if "transpose" in name else (-1, -2)
        weight = weight.movedim(channels, (0, 1)).movedim(1, -1).contiguous().movedim(-1, 1)

    def run(x: torch.Tensor, weight: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        rest = list(others)
        y = convolve(x.movedim(-1, 1) if last else x, weight, rest.pop(0) if given.get("bias") else None, **options)
        y = y.movedim(1, -1) if last else y
        if given.get("scale_shift"):
            scale, shift = (rest.pop(0).view(-1, *[1] * (0 if last else y.ndim - 2)) for _ in range(2))
            y = y.mul_(scale).add_(shift)
        return activation(y.add_(rest.pop(0)) if given.get("residual") else y)

    return run, [x, weight, *others]
