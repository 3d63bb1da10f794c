"""The cost model: an ensemble of small networks that correct the analytic time of each nest."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlsched.agents.models import forward
from rlsched.agents.models.forward import Nests
from rlsched.agents.models.policy import TORCH
from rlsched.cost.analysis import MODEL_FEATURES, Analysis

MEMBERS = 4
_GROUPS_PER_STEP = 8
_SHARPNESS = 8  # A gap of 1 / _SHARPNESS in log seconds is one logit.
_PULL = 0.5  # The weight of the L2 penalty on drifting from the weights that fine-tuning started from.


class Group(NamedTuple):
    """One workload's measurements, which are compared only with one another."""

    nests: Nests
    log_seconds: Tensor

    @staticmethod
    def of(analyses: Sequence[Analysis], log_seconds: np.ndarray) -> "Group":
        features, seconds, owner = map(torch.from_numpy, Nests.of(analyses)[:3])
        return Group(Nests(features, seconds, owner, len(analyses)), torch.tensor(log_seconds).float())


class CostModel(nn.Module):
    """Returns each member's log seconds for each schedule. Untrained, it is close to the analytic estimate.

    Features are held within the range that training has seen, so on other hardware only the estimate extrapolates.
    """

    seen: Tensor

    def __init__(self, width: int = 96) -> None:
        super().__init__()
        shapes = list(itertools.pairwise((MODEL_FEATURES, width, width, 1)))
        scales = [inputs**-0.5 * (0.05 if outputs == 1 else 1) for inputs, outputs in shapes]
        self.weights = nn.ParameterList([torch.randn(MEMBERS, *s) * k for s, k in zip(shapes, scales, strict=True)])
        self.biases = nn.ParameterList([torch.zeros(MEMBERS, 1, outputs) for _, outputs in shapes])
        self.register_buffer("seen", torch.zeros(2, MODEL_FEATURES))

    def forward(self, nests: Nests) -> Tensor:
        return forward.cost_model(TORCH, self.state_dict(keep_vars=True), nests)


class _Pairs(NamedTuple):
    """Every pair of measurements in a group, with each ensemble member's loss weight for the pair."""

    ends: Tensor
    weights: Tensor

    @staticmethod
    def of(measured: Tensor) -> "_Pairs":
        ends = torch.triu_indices(len(measured), len(measured), 1)
        fast = (measured.min() - measured).exp().square().clamp(min=0.03)
        # Each member always skips the same fifth of a group, so that members differ where data is scarce.
        seen = torch.arange(len(measured)) % 5 != torch.arange(MEMBERS)[:, None]
        weights = fast[ends].amax(0) * seen[:, ends].all(1)
        return _Pairs(ends, weights / weights.sum().clamp(min=1e-6))


def _loss(model: CostModel, groups: Sequence[Group], pairs: Sequence[_Pairs]) -> Tensor:
    """A pairwise ranking loss that weights fast kernels most, and gives every group the same total weight."""
    *starts, total = itertools.accumulate((group.nests.schedules for group in groups), initial=0)
    features, seconds, owners, _ = zip(*(group.nests for group in groups), strict=True)
    owner = torch.cat([own + start for own, start in zip(owners, starts, strict=True)])
    predicted = model(Nests(torch.cat(features), torch.cat(seconds), owner, total))
    measured = torch.cat([group.log_seconds for group in groups])
    first, second = torch.cat([own.ends + start for own, start in zip(pairs, starts, strict=True)], 1)
    gap = predicted.index_select(1, first) - predicted.index_select(1, second)
    # Soft labels: a gap within the timing noise says little about which kernel is faster.
    labels = (_SHARPNESS * (measured[first] - measured[second])).sigmoid().expand_as(gap)
    weights = torch.cat([own.weights for own in pairs], 1)
    order = nn.functional.binary_cross_entropy_with_logits(_SHARPNESS * gap, labels, weights, reduction="sum")
    # A weak regression term keeps the predictions near the measured seconds, which the rewards are computed from.
    scale = nn.functional.smooth_l1_loss(predicted, measured.expand_as(predicted), beta=0.2)
    return order / len(groups) + 0.2 * scale


def fit(
    model: CostModel,
    groups: Sequence[Group],
    random: np.random.Generator,
    deadline: float,
    epochs: int,
    first: CostModel | None = None,
) -> float:
    """Train until `epochs` are done or `time.monotonic()` passes the deadline. Returns the last epoch's mean loss.

    With `first`, the weights are kept near that model's, so that fine-tuning on a few workloads does not overfit.
    """
    features = torch.cat([model.seen, *(group.nests.features for group in groups)]).clamp(-6, 6)
    model.seen.copy_(torch.stack(features.aminmax(dim=0)))
    rate, pairs = 1e-3 if first else 4e-3, [_Pairs.of(group.log_seconds) for group in groups]
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0 if first else 1.0, fused=True)
    anchors = list(zip(model.parameters(), first.parameters(), strict=True)) if first else []
    start, losses = time.monotonic(), list[float]()
    for epoch in range(epochs):
        done = max(epoch / epochs, (time.monotonic() - start) / max(1e-9, deadline - start))
        if epoch and done >= 1:
            break
        optimizer.param_groups[0]["lr"] = rate * (1.02 - min(1, done))
        losses = []
        for chunk in np.array_split(random.permutation(len(groups)), max(1, len(groups) // _GROUPS_PER_STEP)):
            loss = _loss(model, [groups[n] for n in chunk], [pairs[n] for n in chunk])
            drift = sum((now - before.detach()).square().sum() for now, before in anchors)
            optimizer.zero_grad()
            (loss + _PULL * drift / len(groups)).backward()
            optimizer.step()
            losses.append(loss.item())
    return float(np.mean(losses))


def ranking_quality(predicted: np.ndarray, measured: np.ndarray) -> dict[str, float]:
    """From log seconds: rank correlation, and the share of the best speed lost by measuring only the top 1 or 8."""
    order = predicted.argsort()
    regrets = {f"top{k}_regret": float(1 - np.exp(measured.min() - measured[order[:k]].min())) for k in (1, 8)}
    return {"rank_correlation": float(np.corrcoef(order.argsort(), measured.argsort().argsort())[0, 1]), **regrets}
