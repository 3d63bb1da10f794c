"""A policy and a cost model that can be trained, and their file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import safetensors.numpy
import torch

from rlsched.agents.models.inference import Trained, checksum, is_weights, read_weights, unreadable
from rlsched.agents.models.networks import CostModel, Policy
from rlsched.cost.analysis import FEATURES_VERSION
from rlsched.files import check_overwrite, write_whole


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Limit torch to one thread.

    The networks are small, and an idle thread pool that keeps spinning would slow the kernel that is timed next.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Sizes(NamedTuple):
    policy_width: int
    cost_model_width: int
    cost_model_members: int


class Agent(Trained):
    """A trainable guide. Its NumPy weights are views of the torch parameters, so a search always sees the latest."""

    def __init__(self, name: str, kind: str, sizes: Sizes, seed: int = 0, is_free: bool = False) -> None:
        self.sizes = sizes
        # The caller's random state, default device and default dtype are neither used nor changed.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
            torch.default_generator.manual_seed(seed)
            self.policy, self.cost_model = Policy(sizes.policy_width), CostModel(kind, *sizes[1:])
            self.networks = torch.nn.ModuleDict({"policy": self.policy, "cost_model": self.cost_model}).float()
        super().__init__(name, {key: tensor.numpy() for key, tensor in self.networks.state_dict().items()}, is_free)

    @staticmethod
    def read(path: Path, name: str, kind: str, is_free: bool = False) -> "Agent":
        weights = read_weights(path)
        try:
            members, _, width = weights["cost_model.weights.0"].shape
            agent = Agent(name, kind, Sizes(weights["policy.weights.0"].shape[1], width, members), 0, is_free)
            agent.networks.load_state_dict({key: torch.from_numpy(array) for key, array in weights.items()})
        except (RuntimeError, LookupError, ValueError) as error:
            raise unreadable(path, error) from error
        return agent

    def frozen(self) -> Trained:
        """A copy that a worker can use without torch."""
        return Trained(self.name, {key: array.copy() for key, array in self.weights.items()}, self.is_free)

    def save(self, path: Path) -> None:
        check_overwrite(path, "rlsched weights file", is_weights)
        weights = {key: tensor.numpy() for key, tensor in self.networks.state_dict().items()}
        metadata = {"features": str(FEATURES_VERSION), "checksum": checksum(weights)}
        write_whole(path, safetensors.numpy.save(weights, metadata))
