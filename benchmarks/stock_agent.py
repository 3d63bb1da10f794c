"""Stock MaskablePPO on the environment with the modelled reward: its return on unseen shapes, beside two baselines."""

import argparse
from collections.abc import Callable

import gymnasium
import numpy as np
import torch
from sb3_contrib import MaskablePPO

from rlsched.workloads.suites import suite

UNSEEN = 16


def make(specs: list[str]) -> gymnasium.Env:
    return gymnasium.make("rlsched.envs:rlsched/Schedule-v0", workloads=specs, target="cpu", reward="model")


def mean_return(specs: list[str], act: Callable[[dict, np.ndarray], int], episodes: int = 1) -> float:
    env, total = make(specs), 0.0
    for position in list(range(len(specs))) * episodes:
        (observation, _), done = env.reset(options={"workload": position}), False
        while not done:
            observation, reward, done, _, _ = env.step(act(observation, env.action_masks()))
            total += reward
    return total / len(specs) / episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    options, random = parser.parse_args(), np.random.default_rng(0)
    torch.set_num_threads(1)
    train, unseen = suite("matmul").train[UNSEEN:], suite("matmul").train[:UNSEEN]
    agent = MaskablePPO("MultiInputPolicy", make(train), seed=options.seed).learn(options.steps)
    returns = {
        "stopping at once": mean_return(unseen, lambda _, mask: 0),
        "moving at random": mean_return(unseen, lambda _, mask: random.choice(np.flatnonzero(mask)), 8),
        "the same, never stopping": mean_return(unseen, lambda _, mask: random.choice(np.flatnonzero(mask)[1:]), 8),
    }
    learned = mean_return(unseen, lambda seen, mask: agent.predict(seen, action_masks=mask, deterministic=True)[0])
    print("\n".join(f"{name}: {figure:+.2f}" for name, figure in returns.items()))
    print(
        f"MaskablePPO after {options.steps} steps: {learned:+.2f}, or {learned - max(returns.values()):+.2f} over those"
    )


if __name__ == "__main__":
    main()
