"""Trained weights: reading their file, and guiding a search with them in NumPy."""

import contextlib
import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
import threadpoolctl

from rlsched.agents.models import forward
from rlsched.agents.search.guide import Guide
from rlsched.agents.search.tree import Node
from rlsched.cost.analysis import FEATURES_VERSION, Analysis
from rlsched.errors import Error
from rlsched.files import starts_with

_FIRST_RELEASED = 2  # version of the features
_FEW_ROWS = 11  # BLAS starts no threads for so small a product, and limiting them would take longer than it does.
Weights = Mapping[str, np.ndarray]
is_weights = starts_with(r'.{8}\{"__metadata__":\{[^}]*"features":"\d+"')


def checksum(weights: Weights) -> str:
    return hashlib.sha256(b"".join(weights[name].tobytes() for name in sorted(weights))).hexdigest()


class OldWeights(Error):
    """Weights that read the features of an earlier release."""


def read_weights(path: Path) -> Weights:
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
        if (version := metadata.get("features")) is None:
            raise Error(f"{path} does not hold weights of rlsched's; move it, and they are learned from the records")
        if int(version) > FEATURES_VERSION:
            raise Error(f"{path} has features {version}, newer than this rlsched's {FEATURES_VERSION}; upgrade rlsched")
        if int(version) < _FIRST_RELEASED:
            raise ValueError(f"no release of rlsched wrote weights of features {version}")
        weights = safetensors.numpy.load_file(path)
        # A file that was saved without a checksum can show damage only by its values.
        is_intact = "checksum" not in metadata or metadata["checksum"] == checksum(weights)
        if not (is_intact and all(np.isfinite(array).all() for array in weights.values())):
            raise ValueError("the file is damaged, as its values are not those that were saved")
    except (OSError, LookupError, ValueError, safetensors.SafetensorError) as error:
        raise unreadable(path, error) from error
    if int(version) < FEATURES_VERSION:
        raise OldWeights(f"{path} has features {version}; open its run, and they are learned again from the records")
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

    error, lean = 0.12, 0.15

    def __init__(self, name: str, weights: Weights, is_free: bool = False) -> None:
        self.name, self.weights, self.is_free = name, weights, is_free
        self._policy, self._cost_model = (
            {key.removeprefix(prefix): array for key, array in weights.items() if key.startswith(prefix)}
            for prefix in ("policy.", "cost_model.")
        )

    def logits(self, node: Node) -> np.ndarray:
        with _pools().limit(limits=1) if len(node.moves) > _FEW_ROWS else contextlib.nullcontext():
            return forward.policy(forward.NUMPY, self._policy, node.rows)

    def predict(self, analyses: Sequence[Analysis]) -> tuple[np.ndarray, np.ndarray]:
        return self.predict_tables([analysis.table for analysis in analyses])

    def predict_tables(self, tables: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        with _pools().limit(limits=1):
            members = forward.cost_model(forward.NUMPY, self._cost_model, forward.Nests.of(tables)).astype(float)
        # A disagreement about all the schedules alike does not affect their ranking.
        return members.mean(0), (members - members.mean(1, keepdims=True)).std(0, ddof=1)


def shipped_guide(kind: str) -> Trained | None:
    path = shipped_weights(kind)
    return Trained("the package's policy", read_weights(path)) if path.exists() else None
