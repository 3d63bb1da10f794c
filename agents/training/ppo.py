"""The policy's update: PPO's clipped objective, summed over the moves that were compared in each state.

Every one of those has a reward, so a state's value is their mean under the policy, and there is no critic.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rlsched.agents.models.networks import TORCH
from rlsched.agents.training.rollouts import Comparison
from rlsched.agents.training.settings import Settings


def log_softmax_by(logits: Tensor, state: Tensor, states: int) -> Tensor:
    """Over the rows that belong to each state."""
    largest = logits.new_zeros(states).scatter_reduce(0, state, logits.detach(), "amax", include_self=False)
    shifted = logits - largest[state]
    return shifted - TORCH.sum_by(shifted.exp(), state, states).log().index_select(0, state)


def update(
    policy: nn.Module, optimizer: torch.optim.Optimizer, batches: Sequence[Sequence[Comparison]], settings: Settings
) -> dict[str, float]:
    """A gradient step on each batch.

    Returns the last step's loss, entropy, KL divergence from the policy before the first, and share of clipped moves.
    """
    prepared = []
    with torch.no_grad():
        for batch in batches:
            rows, rewards, shown = (torch.from_numpy(np.concatenate(column)) for column in zip(*batch, strict=True))
            state, count = torch.repeat_interleave(torch.tensor([len(own.rows) for own in batch])), len(batch)
            before, rewards = log_softmax_by(policy(rows), state, count), rewards.clamp(min=-settings.worst_loss)
            values = TORCH.sum_by(before.exp() * rewards, state, count)
            prepared.append((rows, state, count, before, before.exp() * (rewards - values[state]) + shown))
    for rows, state, count, before, advantages in prepared:
        now = log_softmax_by(policy(rows), state, count)
        ratio = (now - before).clamp(max=5).exp()
        clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
        loss = -torch.minimum(ratio * advantages, clipped * advantages).sum() / count
        entropy = -(now.exp() * now).sum() / count
        optimizer.zero_grad()
        (loss - settings.entropy_weight * entropy).backward()
        nn.utils.clip_grad_norm_(policy.parameters(), settings.largest_gradient)
        optimizer.step()
    kl, is_clipped = (before.exp() * (before - now)).sum() / count, (before.exp() * (ratio != clipped)).sum() / count
    figures = {"policy_loss": loss, "entropy": entropy, "kl": kl, "clip_fraction": is_clipped}
    return {name: figure.item() for name, figure in figures.items()}
