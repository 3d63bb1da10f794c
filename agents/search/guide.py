"""What steers a search: the analytic prior here, or a trained agent. The prior needs no torch."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from rlsched.agents.search.tree import Node
from rlsched.cost.analysis import Analysis, analysis_of
from rlsched.errors import Error
from rlsched.ir.workload import Workload
from rlsched.measure.records import Record, Records
from rlsched.schedule import Schedule
from rlsched.targets import Target

# From schedules and their target to the seconds of each.
Predict = Callable[[Sequence[Schedule], Target], Iterable[float]]


class Guide:
    """Prefers the moves whose completions the analytic model finds fast."""

    name = "analytic prior"
    error = 0.3  # its typical error in log seconds, within one workload
    is_free = False  # whether its moves are bare primitives
    lean = 0.0  # how far towards the analytic estimate a search moves its predictions, before any timing
    records: Path | None = None  # of the training run that it comes from

    def logits(self, node: Node) -> np.ndarray:
        """One for each of the node's moves. Those of masked moves are ignored."""
        target = node.state.space.target
        return np.array([-8 * analysis_of(m.result, target).log_seconds if m.is_legal else 0 for m in node.moves])

    def predict(self, analyses: Sequence[Analysis]) -> tuple[np.ndarray, np.ndarray]:
        """The predicted log seconds of finished schedules, and the uncertainty of each prediction."""
        return np.array([analysis.log_seconds for analysis in analyses]), np.zeros(len(analyses))

    def timed(self, workload: Workload, target: Target) -> list[Record]:
        """The kernels that its training timed for this very workload and target, fastest first."""
        # A run's weights are of use without its records.
        with contextlib.suppress(Error):
            if self.records and not self.is_free:
                with contextlib.closing(Records(self.records, must_exist=True)) as records:
                    return sorted(records.timings(workload, target.key), key=lambda own: own.latency or 0)
        return []


class WithCostModel(Guide):
    """One guide's moves, ranked by a user's cost model."""

    def __init__(self, guide: Guide, cost_model: Predict) -> None:
        if not callable(cost_model):
            raise Error(f"cost_model={cost_model!r} cannot be called; give a function of (schedules, target)")
        self.guide, self.cost_model, self.is_free = guide, cost_model, guide.is_free
        self.name = f"{guide.name}, ranked by {getattr(cost_model, '__name__', type(cost_model).__name__)}"

    def logits(self, node: Node) -> np.ndarray:
        return self.guide.logits(node)

    def predict(self, analyses: Sequence[Analysis]) -> tuple[np.ndarray, np.ndarray]:
        given = self.cost_model([analysis.schedule for analysis in analyses], analyses[0].target)
        try:
            seconds = np.array([float(own) for own in given])
        except (TypeError, ValueError):
            seconds = np.zeros(0)
        if len(seconds) != len(analyses) or not ((seconds > 0) & (seconds < np.inf)).all():
            remedy = "return each schedule's seconds, above zero and finite"
            raise Error(f"the cost model returned {given!r:.80} for {len(analyses)} schedules; {remedy}")
        return np.log(seconds), np.zeros(len(seconds))
