"""A policy and a cost model that can be trained, and their file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import safetensors.numpy
import torch

from rlsched.agents.models.cost_model import CostModel
from rlsched.agents.models.inference import Trained, checksum, is_weights, read_weights, unreadable
from rlsched.agents.models.policy import Policy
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


class Agent(Trained):
    """A trainable guide. Its NumPy weights are views of the torch parameters, so a search always sees the latest."""

    def __init__(self, name: str, seed: int = 0) -> None:
        # The caller's random state, default device and default dtype are neither used nor changed.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
            torch.default_generator.manual_seed(seed)
            self.policy, self.cost_model = Policy(), CostModel()
            self.networks = torch.nn.ModuleDict({"policy": self.policy, "cost_model": self.cost_model}).float()
        super().__init__(name, {key: tensor.numpy() for key, tensor in self.networks.state_dict().items()})

    def save(self, path: Path) -> None:
        check_overwrite(path, "rlsched weights file", is_weights)
        weights = {key: tensor.numpy() for key, tensor in self.networks.state_dict().items()}
        metadata = {"features": str(FEATURES_VERSION), "checksum": checksum(weights)}
        write_whole(path, safetensors.numpy.save(weights, metadata))

    def load(self, path: Path) -> None:
        weights = read_weights(path)
        try:
            self.networks.load_state_dict({key: torch.from_numpy(array) for key, array in weights.items()})
        except RuntimeError as error:
            raise unreadable(path, error) from error
