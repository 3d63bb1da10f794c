"""The networks' forward passes, for torch tensors in training and for NumPy arrays in a search.

A search does without torch, since importing it would take longer than a few trials.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlsched.cost.analysis import MODEL_FEATURES, SUMMARY_FEATURES, Analysis
from rlsched.envs.observation import FIRST_SUMMARY, GAIN, IS_PAGE, SHAPES, Observation

Array = Any
Parameters = Mapping[str, Array]
_MOST_CORRECTION = 5  # The largest correction to a nest's analytic time, in log seconds.


class Library(NamedTuple):
    """NumPy or torch as `xp`, with the operations that the two spell differently.

    `sum_by(rows, group, count)` adds each row to the one of `count` totals that `group` names.
    """

    xp: Any
    silu: Callable[[Array], Array]
    sum_by: Callable[[Array, Array, int], Array]


def _sum_by(rows: np.ndarray, group: np.ndarray, count: int) -> np.ndarray:
    return np.add.reduceat(
        rows, np.searchsorted(group, np.arange(count))
    )  # The groups are in order, and none is empty.


NUMPY = Library(np, lambda x: x * (0.5 + 0.5 * np.tanh(0.5 * x)), _sum_by)


class Nests(NamedTuple):
    """The nests of many schedules in one table: their features, analytic seconds and the index of their schedule."""

    features: Array
    seconds: Array
    owner: Array
    schedules: int

    @staticmethod
    def of(analyses: Sequence[Analysis]) -> "Nests":
        rows = np.array([row for analysis in analyses for row in analysis.features], np.float32)
        seconds = np.array([own for analysis in analyses for own in analysis.seconds], np.float32)
        owner = np.repeat(np.arange(len(analyses)), [len(analysis.seconds) for analysis in analyses])
        return Nests(rows.reshape(-1, MODEL_FEATURES), seconds, owner, len(analyses))


def cost_model(library: Library, weights: Parameters, nests: Nests) -> Array:
    """Log seconds, by member of the ensemble and then by schedule."""
    hidden = nests.features.clip(*weights["seen"])
    for n in range(3):
        hidden = (library.silu(hidden) if n else hidden) @ weights[f"weights.{n}"] + weights[f"biases.{n}"]
    seconds = nests.seconds * library.xp.exp(hidden[..., 0].clip(-_MOST_CORRECTION, _MOST_CORRECTION))
    return library.xp.log(library.sum_by(seconds.T, nests.owner, nests.schedules).T)


def batched(observations: Sequence[Observation]) -> dict[str, np.ndarray]:
    """Stack observations into a batch, padding the tables of moves with zeros to the longest."""
    moves = np.zeros((len(observations), max(len(o["moves"]) for o in observations), SHAPES["moves"][1]), np.float32)
    for table, observation in zip(moves, observations, strict=True):
        table[: len(observation["moves"])] = observation["moves"]
    return {name: moves if name == "moves" else np.stack([o[name] for o in observations]) for name in SHAPES}


def mlp(library: Library, weights: Parameters, name: str, x: Array) -> Array:
    hidden = library.silu(x @ weights[f"{name}.0.weight"].T + weights[f"{name}.0.bias"])
    return hidden @ weights[f"{name}.2.weight"].T + weights[f"{name}.2.bias"]


def policy(library: Library, weights: Parameters, batch: Mapping[str, Array]) -> tuple[Array, Array, Array]:
    """A logit for each row of "moves", which rows are legal moves, and an encoding of each state."""
    xp, moves, state = library.xp, batch["moves"], batch["state"]

    def pooled(name: str, rows: Array) -> Array:
        rows = rows[:, : max(1, int(rows[..., 0].sum(1).max()))]  # Rows in use come first, and start with a 1.
        used = rows[..., :1]
        return (mlp(library, weights, name, rows) * used).sum(1) / used.sum(1).clip(min=1)

    # Most rows are empty, so only the legal moves go through the network.
    owner, slot = xp.where(mask := moves[..., : IS_PAGE + 1].any(-1))
    rows = moves[owner, slot]
    change = rows[:, FIRST_SUMMARY:] - state[owner, :SUMMARY_FEATURES]
    encoded = mlp(library, weights, "move", xp.hstack([rows, 2 * change]))
    offered = library.sum_by(encoded, owner, len(moves)) / mask.sum(-1, dtype=moves.dtype)[:, None]
    parts = [state, pooled("loop", batch["loops"]), pooled("buffer", batch["tensors"]), offered]
    context = mlp(library, weights, "context", xp.hstack(parts))
    scores = mlp(library, weights, "score", xp.hstack([encoded, context[owner]]))[:, 0]
    logits = xp.zeros_like(moves[..., 0])
    logits[owner, slot] = scores + weights["trust"] * rows[:, GAIN].clip(-1, 1)
    return logits, mask, context
