"""Trained weights applied with NumPy: importing torch would take longer than a whole search of a few trials.

These are the forward passes of `Policy` and `CostModel`, and a test holds the two forms equal.
"""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
import threadpoolctl

from rlsched.agents.guide import Guide
from rlsched.envs.analysis import FEATURES_VERSION, MODEL_FEATURES, NEST_FEATURES, SUMMARY_FEATURES, Analysis
from rlsched.envs.observation import FIRST_SUMMARY, GAIN, IS_PAGE, Observation, observe
from rlsched.envs.state import Move, State
from rlsched.errors import Error
from rlsched.files import starts_with

MOST_CORRECTION = 5  # of a nest's analytic time, in log seconds
Weights = Mapping[str, np.ndarray]
is_weights = starts_with(r'.{8}\{"__metadata__":\{[^}]*"features":"\d+"')


def nest_table(analyses: Sequence[Analysis]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each nest's features and analytic seconds, and the position of its schedule."""
    rows = np.array([row for analysis in analyses for row in analysis.features], np.float32)
    seconds = np.array([own for analysis in analyses for own in analysis.seconds], np.float32)
    owner = np.repeat(np.arange(len(analyses)), [len(analysis.seconds) for analysis in analyses])
    return np.pad(rows, ((0, 0), (0, MODEL_FEATURES - rows.shape[1]))), seconds, owner


def checksum(weights: Weights) -> str:
    return hashlib.sha256(b"".join(weights[name].tobytes() for name in sorted(weights))).hexdigest()


def read_weights(path: Path) -> Weights | None:
    """None if they read features that can only be made up for by learning again."""
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
        if (version := metadata.get("features")) is None:
            raise Error(f"{path} does not hold weights of rlsched's; move it, and they are learned from the records")
        if int(version) > FEATURES_VERSION:
            raise Error(f"{path} has features {version}, newer than this rlsched's {FEATURES_VERSION}; upgrade rlsched")
        weights = safetensors.numpy.load_file(path)
        # A file that was saved without a checksum can show damage only by its values.
        is_intact = "checksum" not in metadata or metadata["checksum"] == checksum(weights)
        if not (is_intact and all(np.isfinite(array).all() for array in weights.values())):
            raise ValueError("the file is damaged, as its values are not those that were saved")
        if version == "1":  # Its cost model read only the first features, each clamped at 6.
            more = ((0, 0), (0, MODEL_FEATURES - NEST_FEATURES), (0, 0))
            weights["cost_model.weights.0"] = np.pad(weights["cost_model.weights.0"], more)
            weights["cost_model.seen"] = np.outer([-6, 6], np.ones(MODEL_FEATURES)).astype(np.float32)
    except (OSError, LookupError, ValueError, safetensors.SafetensorError) as error:
        raise unreadable(path, error) from error
    return weights if int(version) else None


def shipped_weights(kind: str) -> Path:
    """Where the package keeps its own for a kind of device, if it has any."""
    return Path(__file__).parent / "weights" / f"{kind}.safetensors"


def unreadable(path: Path, error: Exception) -> Error:
    return Error(f"cannot read {path}: {error}. Delete it, and it is learned again from the records")


@functools.cache
def _pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _silu(x: np.ndarray) -> np.ndarray:
    return x * (0.5 + 0.5 * np.tanh(0.5 * x))


class Trained(Guide):
    """BLAS is held to one thread, as a pool left spinning would slow the kernel that is timed next."""

    error = 0.12

    def __init__(self, name: str, weights: Weights) -> None:
        self.name, self.weights = name, weights

    def logits(self, states: Sequence[State], moves: Sequence[Sequence[Move]]) -> list[np.ndarray]:
        with _pools().limit(limits=1):
            return [self._scores(observe(state, own, 1.0, len(own))) for state, own in zip(states, moves, strict=True)]

    def _mlp(self, name: str, x: np.ndarray) -> np.ndarray:
        w, prefix = self.weights, f"policy.{name}"
        hidden = _silu(x @ w[f"{prefix}.0.weight"].T + w[f"{prefix}.0.bias"])
        return hidden @ w[f"{prefix}.2.weight"].T + w[f"{prefix}.2.bias"]

    def _scores(self, observation: Observation) -> np.ndarray:
        moves, state = observation["moves"], observation["state"]
        change = moves[:, FIRST_SUMMARY:] - state[:SUMMARY_FEATURES]
        encoded = self._mlp("move", np.hstack([moves, 2 * change]))
        tokens = {"loop": observation["loops"], "buffer": observation["tensors"]}
        pooled = [own[:, 0] @ self._mlp(name, own) / max(1, own[:, 0].sum()) for name, own in tokens.items()]
        offered = encoded[moves[:, : IS_PAGE + 1].any(1)].mean(0)
        context = self._mlp("context", np.concatenate([state, *pooled, offered]))
        scores = self._mlp("score", np.hstack([encoded, np.broadcast_to(context, encoded.shape)]))[:, 0]
        return scores + self.weights["policy.trust"] * moves[:, GAIN].clip(-1, 1)

    def predict(self, analyses: Sequence[Analysis]) -> tuple[np.ndarray, np.ndarray]:
        (features, seconds, owner), w = nest_table(analyses), self.weights
        hidden = features.clip(*w["cost_model.seen"])
        with _pools().limit(limits=1):
            for n in range(3):
                hidden = (_silu(hidden) if n else hidden) @ w[f"cost_model.weights.{n}"] + w[f"cost_model.biases.{n}"]
        corrected = seconds * np.exp(hidden[..., 0].clip(-MOST_CORRECTION, MOST_CORRECTION))
        members = np.log([np.bincount(owner, own) for own in corrected])
        return members.mean(0), members.std(0, ddof=1)
