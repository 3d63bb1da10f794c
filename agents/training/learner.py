"""Learning from records: the cost model, then imitation, then PPO against the cost model. Nothing is measured here."""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rlsched.agents.models import cost_model
from rlsched.agents.models.agent import Agent
from rlsched.agents.models.cost_model import Group
from rlsched.agents.training import ppo
from rlsched.agents.training.imitation import Example, examples_of, imitate
from rlsched.cost.analysis import Analysis, analyse
from rlsched.envs import ScheduleEnv
from rlsched.envs.state import State
from rlsched.ir.workload import Workload
from rlsched.measure.records import Record
from rlsched.schedule import Schedule, replay
from rlsched.targets import Target

_NEAR_BEST, _IMITATED = math.log(1.05), 4
_GROUP = 8  # rollouts of one workload
_STEPS_PER_UPDATE = 768


class Task(NamedTuple):
    """A workload on a target. Timings are compared only within one task."""

    workload: Workload
    target: Target


Data = Mapping[Task, Sequence[Record]]


class Learner:
    """Trains an agent from records. When fine-tuning, `first` is the agent that it started from."""

    def __init__(self, agent: Agent, random: np.random.Generator, first: Agent | None = None) -> None:
        self.agent, self.random, self._first = agent, random, first
        # An update sees only a few workloads, so at a higher rate PPO forgets what imitation learned on the others.
        self._optimizer = torch.optim.Adam(agent.policy.parameters(), 1e-4, foreach=True)
        self._analyses: dict[Task, dict[str, Analysis]] = defaultdict(dict)
        self._examples: dict[tuple[Task, str], list[Example]] = {}

    def analyses(self, task: Task, records: Sequence[Record]) -> list[Analysis]:
        known = self._analyses[task]
        for record in records:
            if record.code not in known:
                known[record.code] = analyse(replay(task.workload, record.trace), task.target)
        return [known[record.code] for record in records]

    def learn(self, data: Data, seconds: float, with_ppo: bool = True) -> dict[str, float]:
        """One round on the records that worked, in about `seconds`. Returns figures by their TensorBoard tags."""
        data = {task: records for task, records in data.items() if len(records) > 1}
        if not data:
            return {}
        start = time.monotonic()
        figures = self.fit(data, start + 0.3 * seconds, epochs=40) | self.imitate(data, start + 0.55 * seconds, 6)
        return figures | self.reinforce(list(data), start + seconds) if with_ppo else figures

    def fit(self, data: Data, deadline: float, epochs: int) -> dict[str, float]:
        groups = [Group.of(self.analyses(task, own), log_seconds(own)) for task, own in data.items()]
        model, first = self.agent.cost_model, self._first.cost_model if self._first else None
        return {"cost_model/loss": cost_model.fit(model, groups, self.random, deadline, epochs, first)}

    def imitate(self, data: Data, deadline: float, epochs: int) -> dict[str, float]:
        kept = {}
        for task, records in data.items():
            # Averaging with the cost model, which has also seen similar schedules, removes much of the timing noise.
            score = (log_seconds(records) + self.agent.predict(self.analyses(task, records))[0]) / 2
            for n in score.argsort()[:_IMITATED]:
                if score[n] <= score.min() + _NEAR_BEST and records[n].choices:
                    key = (task, records[n].code)
                    kept[key] = self._examples.get(key) or examples_of(State.start(*task), records[n].choices)
        self._examples, examples = kept, [example for own in kept.values() for example in own]
        rate = 1e-4 if self._first else 1e-3
        return {"imitation/loss": imitate(self.agent.policy, examples, deadline, epochs, rate)} if examples else {}

    def _pessimistic_seconds(self, target: Target, schedule: Schedule) -> float:
        """The ensemble's mean plus its spread, so that the policy cannot exploit the cost model's errors."""
        mean, spread = self.agent.predict([analyse(schedule, target)])
        return math.exp(mean[0] + spread[0])

    def reinforce(self, tasks: Sequence[Task], deadline: float, updates: float = math.inf) -> dict[str, float]:
        """Run PPO. The reward comes from the cost model, so the tasks need neither records nor a device."""
        config, history = ppo.Config(epochs=3, minibatch=192), defaultdict[str, list[float]](list)
        while not history or (time.monotonic() < deadline and len(history["kl"]) < updates):
            episodes: list[ppo.Episode] = []
            while not episodes or (
                sum(len(e.actions) for e in episodes) < _STEPS_PER_UPDATE and time.monotonic() < deadline
            ):
                workload, target = tasks[int(self.random.integers(len(tasks)))]
                reward = functools.partial(self._pessimistic_seconds, target)
                envs = [ScheduleEnv(workload, target, reward=reward, max_changes=2) for _ in range(_GROUP)]
                group = ppo.rollouts(self.agent.policy, envs, {})
                history["predicted_reward"] += [sum(episode.rewards) for episode in group]
                episodes += ppo.centred(ppo.best_of_k(group, config.best_of))
            for name, figure in ppo.update(self.agent.policy, self._optimizer, episodes, config).items():
                history[name].append(figure)
        return {f"ppo/{name}": float(np.mean(figures)) for name, figures in history.items()}


def log_seconds(records: Sequence[Record]) -> np.ndarray:
    return np.log([record.latency or math.inf for record in records])
