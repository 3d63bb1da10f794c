"""The policy: a small set network that scores each offered move from its features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlsched.agents.models import forward
from rlsched.cost.analysis import SUMMARY_FEATURES
from rlsched.envs.observation import SHAPES, Observation

Batch = dict[str, Tensor]
# Far below any real logit, and finite, so that no product with a zero probability is NaN.
_MASKED = -1e9


def _sum_by(rows: Tensor, group: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, rows.shape[1]).index_add(0, group, rows)


TORCH = forward.Library(torch, nn.functional.silu, _sum_by)


def _layers(inputs: int, hidden: int, outputs: int) -> nn.ModuleDict:
    """The parameters of `forward.mlp`, under the names that stored weights have."""
    return nn.ModuleDict({"0": nn.Linear(inputs, hidden), "2": nn.Linear(hidden, outputs)})


def stack(observations: Sequence[Observation]) -> Batch:
    return {name: torch.from_numpy(array) for name, array in forward.batched(observations).items()}


def masked_log_softmax(logits: Tensor, mask: Tensor) -> Tensor:
    if not mask.any(-1).all():
        raise AssertionError("a state offers no move, which is a bug: stop is always legal")
    return logits.masked_fill(~mask, _MASKED).log_softmax(-1)


class Policy(nn.Module):
    """Returns log-probabilities over the rows of "moves", and the state's value.

    Untrained, it follows the analytic gain of each move; the network learns a correction to that.
    """

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.move = _layers(SHAPES["moves"][1] + SUMMARY_FEATURES, width, width)
        self.loop, self.buffer = (_layers(SHAPES[name][1], 32, 32) for name in ("loops", "tensors"))
        self.context = _layers(SHAPES["state"][0] + 64 + width, width, width)
        self.score, self.value = _layers(2 * width, width, 1), _layers(width, 64, 1)
        self.trust = nn.Parameter(torch.tensor(6.0))
        for head in (self.score, self.value):
            nn.init.zeros_(head.get_parameter("2.weight"))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        logits, mask, context = forward.policy(TORCH, weights := dict(self.named_parameters()), batch)
        return masked_log_softmax(logits, mask), forward.mlp(TORCH, weights, "value", context)[:, 0]
