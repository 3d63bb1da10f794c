"""Trained weights: reading their file, and guiding a search with them in NumPy."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
import threadpoolctl

from rlsched.agents.models import forward
from rlsched.agents.search.guide import Guide
from rlsched.cost.analysis import FEATURES_VERSION, Analysis
from rlsched.envs.observation import observe
from rlsched.envs.state import Move, State
from rlsched.errors import Error
from rlsched.files import starts_with

Weights = Mapping[str, np.ndarray]
is_weights = starts_with(r'.{8}\{"__metadata__":\{[^}]*"features":"\d+"')


def checksum(weights: Weights) -> str:
    return hashlib.sha256(b"".join(weights[name].tobytes() for name in sorted(weights))).hexdigest()


def read_weights(path: Path) -> Weights:
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
        if (version := metadata.get("features")) is None:
            raise Error(f"{path} does not hold weights of rlsched's; move it, and they are learned from the records")
        if int(version) > FEATURES_VERSION:
            raise Error(f"{path} has features {version}, newer than this rlsched's {FEATURES_VERSION}; upgrade rlsched")
        if int(version) < FEATURES_VERSION:
            raise ValueError(f"no release of rlsched wrote weights of features {version}")
        weights = safetensors.numpy.load_file(path)
        # A file that was saved without a checksum can show damage only by its values.
        is_intact = "checksum" not in metadata or metadata["checksum"] == checksum(weights)
        if not (is_intact and all(np.isfinite(array).all() for array in weights.values())):
            raise ValueError("the file is damaged, as its values are not those that were saved")
    except (OSError, LookupError, ValueError, safetensors.SafetensorError) as error:
        raise unreadable(path, error) from error
    return weights


def shipped_weights(kind: str) -> Path:
    """The path of the packaged weights for a kind of device. The file may not exist."""
    return Path(__file__).parents[1] / "weights" / f"{kind}.safetensors"


def unreadable(path: Path, error: Exception) -> Error:
    return Error(f"cannot read {path}: {error}. Delete it, and it is learned again from the records")


@functools.cache
def _pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


class Trained(Guide):
    """A guide that runs trained networks in NumPy.

    BLAS is limited to one thread, because an idle thread pool that keeps spinning would slow the kernel that is timed
    next.
    """

    error = 0.12

    def __init__(self, name: str, weights: Weights) -> None:
        self.name, self.weights = name, weights
        self._policy, self._cost_model = (
            {key.removeprefix(prefix): array for key, array in weights.items() if key.startswith(prefix)}
            for prefix in ("policy.", "cost_model.")
        )

    def logits(self, states: Sequence[State], moves: Sequence[Sequence[Move]]) -> list[np.ndarray]:
        batch = forward.batched([observe(state, own, 1.0, len(own)) for state, own in zip(states, moves, strict=True)])
        with _pools().limit(limits=1):
            logits, _, _ = forward.policy(forward.NUMPY, self._policy, batch)
        return [row[: len(own)] for row, own in zip(logits, moves, strict=True)]

    def predict(self, analyses: Sequence[Analysis]) -> tuple[np.ndarray, np.ndarray]:
        with _pools().limit(limits=1):
            members = forward.cost_model(forward.NUMPY, self._cost_model, forward.Nests.of(analyses)).astype(float)
        return members.mean(0), members.std(0, ddof=1)
