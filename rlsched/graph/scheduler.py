"""The task scheduler: it spends a model's budget of trials where the model's time is."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from rlsched.agents.search.strategies import Strategy, search
from rlsched.envs.state import State
from rlsched.measure.session import Session

ROUND = 4  # trials, or one for each builder if that is more
_NEGLIGIBLE = 0.005  # of the model's time: such a task gets its first round only


@dataclass(eq=False)
class Task:
    """A workload that the model runs `count` times, and that gets up to `trials`.

    `history` is its best time after each round.
    """

    session: Session
    count: int
    trials: int
    strategy: Strategy
    start: State
    random: np.random.Generator
    history: list[float] = field(default_factory=list)
    is_spent: bool = False

    def tune_round(self, deadline: float, progress: Callable[[], None]) -> None:
        session, trials = self.session, self.trials
        goal = min(trials, len(session.trials) + max(ROUND, session.builder.workers))
        search(self.strategy, self.start, session, goal, self.random, deadline, progress)
        self.history += [record.latency or 0.0 for record in session.ranked()[:1]]
        self.is_spent = not goal <= len(session.trials) < trials

    @property
    def seconds(self) -> float:
        return self.count * self.history[-1] if self.history else 0.0

    @property
    def expected_gain(self) -> float:
        """The model's seconds that one more round may save: from its recent gains, and from how few it has had."""
        if not (history := self.history):
            return -math.inf
        recent = history[-4:]
        return self.count * (0.2 * (recent[0] - recent[-1]) / 3 + 0.8 * history[-1] / len(history))


def schedule(tasks: Sequence[Task], deadline: float, progress: Callable[[], None]) -> None:
    """A round for each, the largest first. Then always one for the largest expected gain."""
    for task in sorted(tasks, key=lambda task: -task.count * task.session.workload.largest_timed.points):
        if time.monotonic() < deadline:
            task.tune_round(deadline, progress)
    while time.monotonic() < deadline:
        least = _NEGLIGIBLE * sum(task.seconds for task in tasks)
        if not (waiting := [t for t in tasks if not t.is_spent and (t.seconds >= least or not t.history)]):
            return
        # With no deadline the order changes nothing, and staying with a task keeps its reference result at hand.
        task = waiting[0] if deadline == math.inf else max(waiting, key=lambda own: own.expected_gain)
        task.tune_round(deadline, progress)
