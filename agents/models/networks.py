"""The policy and the cost model, as torch modules. Untrained, neither knows anything."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlsched.agents.models import forward
from rlsched.agents.models.forward import Nests
from rlsched.cost.analysis import FEATURE_NAMES
from rlsched.envs.observation import POLICY_COLUMNS


def _sum_by(rows: Tensor, group: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_add(0, group, rows)


TORCH = forward.Library(torch, nn.functional.silu, _sum_by)


class _Layers(nn.Module):
    def __init__(self, widths: Sequence[int], *members: int) -> None:
        """The last layer starts small, so that the first outputs are all nearly equal."""
        super().__init__()
        shapes = list(itertools.pairwise(widths))
        scales = [1.4 * inputs**-0.5 for inputs, _ in shapes[:-1]] + [0.1 * widths[-2] ** -0.5]
        self.weights = nn.ParameterList([torch.randn(*members, *s) * k for s, k in zip(shapes, scales, strict=True)])
        self.biases = nn.ParameterList([torch.zeros(*members, 1, outputs) for _, outputs in shapes])


class Policy(_Layers):
    """Scores each move on offer from its own row, so it is tied to no shape, tile size or number of moves."""

    def __init__(self, width: int) -> None:
        super().__init__((POLICY_COLUMNS, width, width, 1))

    def forward(self, rows: Tensor) -> Tensor:
        return forward.policy(TORCH, dict(self.named_parameters()), rows)


class CostModel(_Layers):
    """An ensemble that gives each member's log seconds for each schedule.

    Features are held within the range that training has seen, so that other hardware gets no wild extrapolation.
    """

    seen: Tensor

    def __init__(self, kind: str, width: int, members: int) -> None:
        super().__init__((len(FEATURE_NAMES[kind]), width, width, 2), members)
        self.register_buffer("seen", torch.zeros(2, len(FEATURE_NAMES[kind])))

    def forward(self, nests: Nests) -> Tensor:
        return forward.cost_model(TORCH, self.state_dict(keep_vars=True), nests)
