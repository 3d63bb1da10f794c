"""Muon (Jordan and others, 2024): momentum whose step is orthogonalised, so that rare directions are learned too.

Torch's own takes single matrices, and an ensemble's weights are stacks of them.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_POLYNOMIAL, _ITERATIONS = (3.4445, -4.775, 2.0315), 5  # It takes every singular value to about 1.
_LIKE_ADAM = 0.2  # the root mean square of AdamW's step, so that one learning rate serves both


def orthogonalised(matrices: Tensor) -> Tensor:
    """By Newton-Schulz iteration."""
    (a, b, c), x = _POLYNOMIAL, matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weights in group["params"]:
            momentum = self.state[weights].setdefault("momentum", torch.zeros_like(weights))
            direction = orthogonalised(weights.grad.lerp(momentum.lerp_(weights.grad, 1 - _MOMENTUM), _MOMENTUM))
            weights.data.mul_(1 - group["lr"] * group["weight_decay"])
            weights.data.sub_(direction, alpha=group["lr"] * _LIKE_ADAM * max(weights.shape[1:]) ** 0.5)
