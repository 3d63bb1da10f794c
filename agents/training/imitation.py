"""Imitation: train the policy to repeat the decisions behind each workload's fastest records."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rlsched.agents.models.policy import Policy, stack
from rlsched.envs.observation import Observation, observe
from rlsched.envs.state import DECIDE, State

Example = tuple[Observation, int]


def walk(state: State, choices: Mapping[str, Any]) -> list[tuple[State, list[Any], int]]:
    """Each state on the way to `choices`, with its moves and the index of the one taken.

    The path ends early if the wanted move is masked.
    """
    path = []
    while not state.is_complete:
        moves, decision = state.moves(), state.candidate.decisions[state.decided]
        # A mutation can reach values that the rule does not offer. The default is used in their place.
        wanted = choices.get(decision.key) if choices.get(decision.key) in decision.options else decision.value
        taken = next(n for n, move in enumerate(moves) if move.kind == DECIDE and move.value == wanted)
        if not moves[taken].is_legal:
            break
        path.append((state, moves, taken))
        state = state.after(moves[taken])
    return path


def examples_of(start: State, choices: Mapping[str, Any]) -> list[Example]:
    return [(observe(state, moves, 1.0, len(moves)), taken) for state, moves, taken in walk(start, choices)]


def imitate(policy: Policy, examples: Sequence[Example], deadline: float, epochs: int, rate: float = 1e-3) -> float:
    """Train until `epochs` are done or `time.monotonic()` passes the deadline. Returns the last epoch's mean loss."""
    batch, actions = stack([observation for observation, _ in examples]), torch.tensor([a for _, a in examples])
    optimizer = torch.optim.AdamW(policy.parameters(), rate, weight_decay=0.05, foreach=True)
    losses: list[float] = []
    for epoch in range(epochs):
        if epoch and time.monotonic() > deadline:
            break
        losses = []
        for chosen in torch.randperm(len(actions)).chunk(max(1, len(actions) // 128)):
            log_probs, _ = policy({name: tensor[chosen] for name, tensor in batch.items()})
            loss = torch.nn.functional.nll_loss(log_probs, actions[chosen])
            entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
            optimizer.zero_grad()
            (loss - 0.1 * entropy).backward()
            optimizer.step()
            losses.append(loss.item())
    return sum(losses) / len(losses)
