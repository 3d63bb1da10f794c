"""Learning from timings: fit the cost model, and improve the policy against it. Nothing is measured here."""

import collections
import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from rlsched.agents.models.agent import Agent
from rlsched.agents.training import fitting, ppo
from rlsched.agents.training.data import Data, Timed, succeeded
from rlsched.agents.training.rollouts import Actor, Comparison, Episode, Fast, Task, experience
from rlsched.agents.training.settings import Settings
from rlsched.measure.cores import Cores
from rlsched.space import Extensions

_CANDIDATES_EACH = 4  # for a place among the fastest kernels, by their measured times alone


class Learner:
    """With the same timings and seed, the same updates give the same weights, on any number of workers."""

    def __init__(
        self, agent: Agent, settings: Settings, extensions: Extensions, cores: Cores, seed: Sequence[int], rate: float
    ) -> None:
        """`rate` scales both learning rates."""
        self.agent, self.settings, self._extensions, self._cores = agent, settings, extensions, cores
        self._random, self._rate = np.random.default_rng(seed), rate
        self._fitting = fitting.optimizers_of(agent.cost_model, settings)
        self._improving = torch.optim.Adam(agent.policy.parameters(), betas=(0.9, 0.99), fused=True)
        self._early_entropy = 0 if agent.cost_model.seen.any() else settings.early_entropy
        self._ranged: dict[Task, int] = {}
        self._recent = collections.deque[Comparison](maxlen=settings.replay)

    @property
    def actor(self) -> Actor:
        return Actor(self.agent.frozen(), self._extensions, self.settings)

    def fastest(self, timed: Timed | None) -> list[Fast]:
        """Averaging with the cost model, which has also seen similar schedules, removes much of the timing noise."""
        if not timed:
            return []
        order = timed.log_seconds.argsort(kind="stable")[: _CANDIDATES_EACH * self.settings.fastest]
        measured, (predicted, _) = timed.log_seconds[order], self.agent.predict_tables([timed.tables[n] for n in order])
        # The model's error for the task as a whole says nothing about one kernel.
        predicted += (offset := np.median(measured - predicted))
        mean = (measured + predicted) / 2
        return [
            Fast(timed.records[order[n]].choices, mean[n] - offset, mean[n] - predicted[n])
            for n in mean.argsort(kind="stable")[: self.settings.fastest]
            if timed.records[order[n]].choices
        ]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def update(self, data: Data, tasks: Sequence[Task], done: float) -> dict[str, float]:
        """One update on workloads drawn from `tasks`, with the share `done` of the budget gone. Returns its figures."""
        settings = self._scheduled(data, done := min(1, done))
        for optimizer in self._fitting:
            optimizer.param_groups[0]["lr"] = settings.cost_model_rate * self._rate * (1 - 0.98 * done)
        self._improving.param_groups[0]["lr"] = settings.learning_rate * self._rate * (1 - 0.9 * done)
        self._widen(data)
        episodes = [self._episode(data, tasks) for _ in range(settings.episodes)]
        actor = self.actor._replace(settings=settings)
        size = -(-len(episodes) // (4 * self._cores.workers))
        jobs = [(actor, episodes[start : start + size]) for start in range(0, len(episodes), size)]
        # The workers have their own copy of the cost model, so it is fitted meanwhile.
        with ThreadPoolExecutor(1) as beside:
            loss = beside.submit(self._fit, data, settings.fit_steps)
            played = [own for result in succeeded(self._cores.run_all(experience, jobs)) for own in result]
        figures = {"cost_model/loss": loss.result()}
        self._recent += [comparison for own in played for comparison in own.comparisons]
        if recent := list(self._recent):  # A workload may have no decision.
            drawn = self._random.integers(len(recent), size=(settings.policy_steps, settings.batch))
            losses = ppo.update(self.agent.policy, self._improving, [[recent[n] for n in ns] for ns in drawn], settings)
            figures |= {f"ppo/{name}": figure for name, figure in losses.items()}
        if rewards := [own.reward for own in played if own.reward is not None]:
            figures["ppo/predicted_reward"] = float(np.mean(rewards))
        return figures

    def _scheduled(self, data: Data, done: float) -> Settings:
        """The settings, with the present values of those that change during a run."""
        settings, timings = self.settings, sum(len(timed.records) for timed in data.values())
        return dataclasses.replace(
            settings,
            entropy_weight=settings.entropy_weight + self._early_entropy * (1 - done) ** 2,
            code_cost=settings.code_cost * (settings.few_timings / max(timings, settings.few_timings)) ** 0.5,
        )

    def _widen(self, data: Data) -> None:
        """Let the cost model read the new kernels' features. A new one is also fitted, before it judges any rollout."""
        is_new = not (model := self.agent.cost_model).seen.any()
        if new := [table for task, timed in data.items() for table in timed.tables[self._ranged.get(task, 0) :]]:
            fitting.widen_range(model, new)
            self._ranged = {task: len(timed.tables) for task, timed in data.items()}
        if is_new:
            self._fit(data, self.settings.first_fit_steps)

    def _fit(self, data: Data, steps: int) -> float:
        model = self.agent.cost_model
        return fitting.fit(model, self._fitting, list(data.values()), self._random, steps, self.settings)

    def _episode(self, data: Data, tasks: Sequence[Task]) -> Episode:
        imitates = self._random.random() < self.settings.imitation_share
        among = list(data) if imitates else tasks
        fastest = self.fastest(data.get(task := among[int(self._random.integers(len(among)))]))
        return Episode(task, imitates and bool(fastest), fastest, int(self._random.integers(1 << 62)))
