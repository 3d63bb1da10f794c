"""The policy's update: PPO's clipped objective, with advantages from within each group of rollouts and no critic."""

import torch
from torch import Tensor, nn

from rlsched.agents.models.networks import TORCH
from rlsched.agents.training.rollouts import Experience
from rlsched.agents.training.settings import Settings


def log_softmax_by(logits: Tensor, state: Tensor, states: int) -> Tensor:
    """Over the rows that belong to each state."""
    largest = logits.new_zeros(states).scatter_reduce(0, state, logits.detach(), "amax", include_self=False)
    shifted = logits - largest[state]
    return shifted - TORCH.sum_by(shifted.exp(), state, states).log().index_select(0, state)


def update(
    policy: nn.Module, optimizer: torch.optim.Optimizer, experience: Experience, settings: Settings
) -> dict[str, float]:
    """Returns the last step's loss, entropy, KL divergence from the policy that acted, and share of clipped moves."""
    rows, logits, advantages, lengths, visits = map(torch.from_numpy, experience[:5])
    state, steps = torch.repeat_interleave(lengths), visits.sum()
    before, taken, share = log_softmax_by(logits, state, len(lengths)), advantages != 0, visits[state] / steps
    for _ in range(settings.epochs):
        now = log_softmax_by(policy(rows), state, len(lengths))
        ratio = (now - before)[taken].clamp(max=5).exp()
        clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
        loss = -torch.minimum(ratio * advantages[taken], clipped * advantages[taken]).sum() / steps
        entropy = -(share * now.exp() * now).sum()
        optimizer.zero_grad()
        (loss - settings.entropy_weight * entropy).backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
    kl, is_clipped = (share * before.exp() * (before - now)).sum(), (ratio != clipped).sum() / taken.sum().clamp(min=1)
    figures = {"policy_loss": loss, "entropy": entropy, "kl": kl, "clip_fraction": is_clipped}
    return {name: figure.item() for name, figure in figures.items()}
