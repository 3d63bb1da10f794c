"""What steers a search: the analytic prior here, or a trained agent. The prior needs no torch."""

from collections.abc import Sequence

import numpy as np

from rlsched.cost.analysis import Analysis, analysis_of
from rlsched.envs.state import Move, State


class Guide:
    """Prefers the moves whose completions the analytic model finds fast."""

    name = "analytic prior"
    error = 0.3  # its typical error in log seconds, within one workload

    def logits(self, states: Sequence[State], moves: Sequence[Sequence[Move]]) -> list[np.ndarray]:
        """For each state, one logit for each of its moves. The logits of masked moves are ignored."""
        return [
            np.array([-8 * analysis_of(m.result, state.space.target).log_seconds if m.is_legal else 0 for m in own])
            for state, own in zip(states, moves, strict=True)
        ]

    def predict(self, analyses: Sequence[Analysis]) -> tuple[np.ndarray, np.ndarray]:
        """The predicted log seconds of finished schedules, and the uncertainty of each prediction."""
        return np.array([analysis.log_seconds for analysis in analyses]), np.zeros(len(analyses))
