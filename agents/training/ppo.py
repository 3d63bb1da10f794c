"""Proximal policy optimisation with masked actions, aimed at the best of k rollouts rather than their mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import nn

from rlsched.agents.models.policy import stack
from rlsched.envs.observation import Observation


@dataclass(frozen=True)
class Config:
    best_of: int = 3  # a search keeps the best of its samples; 1 optimises the mean
    gae_lambda: float = 0.95  # episodes are short and finite, so nothing is discounted
    clip: float = 0.2
    epochs: int = 2
    minibatch: int = 256
    value_weight: float = 0.5
    entropy_weight: float = 0.02
    entropy_floor: float = 0.6  # in nats; below it the bonus is raised, so that samples stay diverse
    max_grad_norm: float = 0.5
    target_kl: float = 0.05


class Episode(NamedTuple):
    observations: list[Observation]
    actions: list[int]
    log_probs: list[float]
    values: list[float]  # and one more: 0 after termination, the last state's value after truncation
    rewards: list[float]


@torch.no_grad()
def rollouts(policy: nn.Module, envs: Sequence[gymnasium.Env[Any, Any]], options: dict[str, Any]) -> list[Episode]:
    """One episode from each environment, all reset with the same options."""
    episodes = [Episode([], [], [], [], []) for _ in envs]
    running = {n: env.reset(options=options)[0] for n, env in enumerate(envs)}
    while running:
        log_probs, values = policy(stack(list(running.values())))
        actions = torch.multinomial(log_probs.exp(), 1)[:, 0].tolist()
        for row, (n, observation) in enumerate(list(running.items())):
            running[n], reward, terminated, truncated, _ = envs[n].step(actions[row])
            step = (observation, actions[row], float(log_probs[row, actions[row]]), float(values[row]), float(reward))
            for column, item in zip(episodes[n], step, strict=True):
                column.append(item)  # type: ignore[attr-defined]
            if terminated or truncated:
                last = running.pop(n)
                episodes[n].values.append(0.0 if terminated else float(policy(stack([last]))[1]))
    return episodes


def best_of_k(episodes: Sequence[Episode], k: int) -> list[Episode]:
    """Reward each of one workload's episodes with what it adds, on average, to the best of k drawn from them."""
    if k == 1:
        return list(episodes)
    returns = sorted(sum(episode.rewards) for episode in episodes)
    result = []
    for episode in episodes:
        own = sum(episode.rewards)
        # The episode of rank j is the best of the other k - 1 in comb(j, k - 2) of the draws.
        margins = [math.comb(j, k - 2) * (own - other) for j, other in enumerate(returns) if other < own]
        reward = sum(margins) / math.comb(len(returns) - 1, k - 1)
        result.append(episode._replace(rewards=[0.0] * (len(episode.rewards) - 1) + [reward]))
    return result


def centred(episodes: Sequence[Episode]) -> list[Episode]:
    """Subtract the mean return from one workload's episodes: it reflects the workload more than the moves."""
    mean = sum(sum(episode.rewards) for episode in episodes) / len(episodes)
    return [episode._replace(rewards=[*episode.rewards[:-1], episode.rewards[-1] - mean]) for episode in episodes]


def advantages(rewards: Sequence[float], values: Sequence[float], gae_lambda: float) -> np.ndarray:
    """Generalised advantage estimation for one episode."""
    result, running = np.zeros(len(rewards), np.float32), 0.0
    for t in reversed(range(len(rewards))):
        result[t] = running = rewards[t] + values[t + 1] - values[t] + gae_lambda * running
    return result


def update(
    policy: nn.Module, optimizer: torch.optim.Optimizer, episodes: Sequence[Episode], config: Config
) -> dict[str, float]:
    """Run one PPO update. Returns the losses, entropy, KL divergence, clip fraction and explained variance."""
    batch = stack([observation for episode in episodes for observation in episode.observations])
    actions = torch.tensor([action for episode in episodes for action in episode.actions])
    old_log_probs = torch.tensor([log_prob for episode in episodes for log_prob in episode.log_probs])
    old_values = torch.tensor([value for episode in episodes for value in episode.values[:-1]])
    advantage = torch.from_numpy(np.concatenate([advantages(e.rewards, e.values, config.gae_lambda) for e in episodes]))
    returns = advantage + old_values
    advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)

    history: list[dict[str, float]] = []
    for _ in range(config.epochs):
        for chosen in torch.randperm(len(actions)).chunk(max(1, len(actions) // config.minibatch)):
            log_probs, values = policy({name: tensor[chosen] for name, tensor in batch.items()})
            log_ratio = log_probs.gather(1, actions[chosen, None])[:, 0] - old_log_probs[chosen]
            ratio, own = log_ratio.exp(), advantage[chosen]
            policy_loss = -torch.minimum(own * ratio, own * ratio.clamp(1 - config.clip, 1 + config.clip)).mean()
            value_loss = (values - returns[chosen]).square().mean()
            entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
            bonus = config.entropy_weight * (5 if entropy < config.entropy_floor else 1)
            optimizer.zero_grad()
            (policy_loss + config.value_weight * value_loss - bonus * entropy).backward()
            nn.utils.clip_grad_norm_(policy.parameters(), config.max_grad_norm)
            optimizer.step()
            kl, clipped = (ratio - 1 - log_ratio).mean(), ((ratio - 1).abs() > config.clip).float().mean()
            figures = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "kl": kl}
            history.append({name: figure.item() for name, figure in {**figures, "clip_fraction": clipped}.items()})
        if history[-1]["kl"] > config.target_kl:
            break
    explained = 1 - float((returns - old_values).var(correction=0) / (returns.var(correction=0) + 1e-8))
    return {
        **{name: float(np.mean([h[name] for h in history])) for name in history[0]},
        "explained_variance": explained,
    }
