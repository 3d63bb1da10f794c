"""Fitting the cost model to timings."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rlsched.agents.models.forward import Nests
from rlsched.agents.models.networks import TORCH, CostModel
from rlsched.agents.training.data import Timed
from rlsched.agents.training.muon import Muon
from rlsched.agents.training.settings import Settings


def widen_range(model: CostModel, tables: Sequence[np.ndarray]) -> None:
    features = torch.cat([model.seen, torch.from_numpy(np.concatenate(tables))[:, :-1]]).clamp(-6, 6)
    model.seen.copy_(torch.stack(features.aminmax(dim=0)))


def optimizers_of(model: CostModel, settings: Settings) -> list[torch.optim.Optimizer]:
    *hidden, last = model.weights
    adamw = functools.partial(torch.optim.AdamW, weight_decay=settings.cost_model_decay, fused=True)
    return [adamw([last, *model.biases]), Muon(hidden, settings.cost_model_decay) if settings.muon else adamw(hidden)]


def _loss(predicted: Tensor, measured: Tensor, task: Tensor, outlier: float) -> Tensor:
    """Mostly of the errors within each task, which is all that ranking needs. The machine's speed drifts besides."""
    errors, tasks = (predicted - measured).T, int(task[-1]) + 1
    shared = TORCH.sum_by(errors, task, tasks) / torch.bincount(task)[:, None]
    within = errors - shared.index_select(0, task)
    huber = nn.functional.smooth_l1_loss
    return huber(within, 0 * errors, beta=outlier) + 0.1 * huber(shared, torch.zeros_like(shared), beta=0.5)


def fit(
    model: CostModel,
    optimizers: Sequence[torch.optim.Optimizer],
    data: Sequence[Timed],
    random: np.random.Generator,
    steps: int,
    settings: Settings,
) -> float:
    """Returns the mean loss. Fast kernels are drawn most, as the differences among slow ones hardly matter."""
    losses, sizes = [], np.sqrt([len(timed.records) for timed in data])
    for _ in range(steps):
        tables, times = [], []
        for n in random.choice(len(data), settings.fit_workloads, p=sizes / sizes.sum()):
            own = data[n].log_seconds
            scores = np.maximum(own.min() - own, -1.5) * 1.5 + random.gumbel(size=len(own))
            times.append(own[drawn := scores.argsort()[-settings.fit_kernels :]])
            tables += [data[n].tables[k] for k in drawn]
        table, owner, count = Nests.of(tables)
        task = torch.repeat_interleave(torch.tensor(list(map(len, times))))
        predicted = model(Nests(torch.from_numpy(table), torch.from_numpy(owner), count))
        loss = _loss(predicted, torch.from_numpy(np.concatenate(times)).float(), task, settings.outlier)
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
        losses.append(loss.item())
    return float(np.mean(losses)) if losses else 0.0
