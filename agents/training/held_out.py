"""Held-out evaluation during training: the agent against random search, at the same number of trials."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rlsched.agents.models.cost_model import ranking_quality
from rlsched.agents.search.guide import Guide
from rlsched.agents.search.strategies import GuidedSearch, RandomSearch, Strategy, search
from rlsched.agents.training.learner import Learner, Task, log_seconds
from rlsched.backends.artifact import Artifact
from rlsched.envs.state import State
from rlsched.ir.workload import Workload
from rlsched.measure.pool import Failure
from rlsched.measure.records import Record
from rlsched.measure.session import Session
from rlsched.schedule import Schedule
from rlsched.targets import Target

TRIALS, _SAMPLES = 8, 24
# Short searches vary by up to a fifth in speed, more than fine-tuning gains, so the last evaluation averages several.
_LAST_SEARCHES = 3


class Evaluation:
    """Evaluates the agent. The measurements stay out of the run's records, so that training never sees them."""

    def __init__(self, learner: Learner, workloads: Sequence[Workload], target: Target, first: Guide | None) -> None:
        """`first` is the agent that training started from, if any."""
        self._learner, self._tasks = learner, [Task(workload, target) for workload in workloads]
        self._baselines: dict[str, Strategy] = {"random": RandomSearch()}
        if first:
            self._baselines["start"] = GuidedSearch(first, _SAMPLES)
        self._baselines_best: dict[Task, list[Artifact]] = {}
        self._seen: dict[Task, dict[str, Record]] = defaultdict(dict)
        self.schedules: dict[str, Schedule] = {}

    def _best(self, strategy: Strategy, task: Task) -> tuple[Session, Schedule, Artifact]:
        session = Session(*task, None)
        search(strategy, State.start(*task), session, TRIALS, self._learner.random)
        # The cost model is tested on the first evaluation's kernels for the whole run. Later kernels are all nearly
        # equally fast and harder to rank, so adding them would make the curves fall while the model improved.
        if task.workload.name not in self.schedules:
            self._seen[task].update({record.code: record for record in session.ranked()})
        return session, *session.winner(count=2)[1:]

    def run(self, is_last: bool = False) -> dict[str, float]:
        """Figures by their TensorBoard tags.

        A baseline's winner is kept from one evaluation to the next, and re-timed beside the agent's new one.
        """
        learner, logs = self._learner, defaultdict(list)
        searches = _LAST_SEARCHES if is_last and "start" in self._baselines else 1
        for task, again in itertools.product(self._tasks, range(searches)):
            if again or task not in self._baselines_best:
                self._baselines_best[task] = [self._best(rival, task)[2] for rival in self._baselines.values()]
            session, self.schedules[task.workload.name], ours = self._best(GuidedSearch(learner.agent, _SAMPLES), task)
            if not isinstance(times := session.runner.compare([ours, *self._baselines_best[task]], *task), Failure):
                for name, seconds in zip(("policy", *self._baselines), times, strict=True):
                    logs[name].append(math.log(2 * task.workload.points / seconds / 1e9))
        figures = {f"held_out/gflops_{name}": math.exp(np.mean(own)) for name, own in logs.items()}
        for name in self._baselines if figures else ():
            figures[f"held_out/policy_over_{name}"] = math.exp(np.mean(logs["policy"]) - np.mean(logs[name]))
        qualities = [
            ranking_quality(learner.agent.predict(learner.analyses(task, records))[0], log_seconds(records))
            for task, seen in self._seen.items()
            if len(records := list(seen.values())) > 2
        ]
        for name in qualities[0] if qualities else ():
            figures[f"cost_model/held_out_{name}"] = float(np.mean([quality[name] for quality in qualities]))
        return figures
