"""The training loop: rounds of measuring what the agent proposes, and learning from the records."""

import contextlib
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlsched.agents.models.agent import one_thread
from rlsched.agents.training.board import Board
from rlsched.agents.training.collector import Collector, Sessions
from rlsched.agents.training.data import analysed
from rlsched.agents.training.held_out import Evaluation
from rlsched.agents.training.learner import Learner
from rlsched.agents.training.modelling import Modeller
from rlsched.agents.training.opening import Start, opened
from rlsched.agents.training.rollouts import Task
from rlsched.agents.training.runs import Run
from rlsched.envs.state import State
from rlsched.errors import Error
from rlsched.ir.workload import Workload
from rlsched.lower import Pass, checked_passes
from rlsched.measure.builder import Builder
from rlsched.measure.cores import Cores
from rlsched.measure.records import Records
from rlsched.measure.runner import Runner
from rlsched.measure.session import Session
from rlsched.measure.workers import shared_workers, working_on
from rlsched.space import Extensions
from rlsched.space.decisions import Rule
from rlsched.space.mutators import Mutator
from rlsched.space.postprocs import Postprocessor
from rlsched.targets import Target

_MEASURED_TAGS = ("estimates", "measured/", "held_out/", "failures/", "cost_model/held_out")
_ROUNDS, _SHORTEST_ROUND, _LONGEST_ROUND = 12, 8.0, 60.0  # in a run, and seconds
_PACE = 0.8  # the share of a budget of updates that is spent by the time that `max_timings` is reached
# Called often, with the run, what it is doing, and the share of its budget that is spent.
Progress = Callable[[Run, str, float], None]


def train(
    out: str | os.PathLike[str],
    workloads: Iterable[str | Workload] = (),
    *,
    suite: str | None = None,
    held_out: Iterable[str | Workload] | None = None,
    target: str | Target | Iterable[str | Target] | None = None,
    start_from: str | os.PathLike[str] | None = None,
    mode: str | None = None,
    minutes: float = 10,
    learning: float = 0.5,
    settings: Mapping[str, Any] | None = None,
    seed: int | None = None,
    rules: Sequence[Rule] = (),
    mutators: Sequence[Mutator] = (),
    postprocessors: Sequence[Postprocessor] = (),
    passes: Sequence[tuple[int, Pass]] = (),
    builder: Builder | None = None,
    runner: Runner | None = None,
    progress: Progress = lambda *_: None,
    ray: str | None = None,
) -> Run:
    """Train a policy and a cost model into the folder `out`, on a suite, on your own workloads, or on both.

    `held_out` are only evaluated on: by default the suite's, or the last two of eight or more workloads.
    Several targets of one kind share the workloads. `start_from` is a run whose weights a new run starts with,
    "shipped" for the package's own, or "random". By default it is the package's, where there are any.
    `mode` is "guided" or "free", as in the environment. `settings` has values for fields of `Settings`. These and
    `seed` are saved with the run, and a later command that leaves them out keeps all but the budgets.
    `rules`, `mutators`, `postprocessors`, `passes`, `builder` and `runner` are as for `tune`.
    A run that was interrupted uses up the rest of its minutes, and one that finished gets `minutes` more.
    `learning` is the share of the time spent learning: at 1 nothing is measured, and no device is needed.
    For a GPU that is absent, such as "cuda:sm_90", it learns from the analytic model's estimates, and stores none.
    `ray` is the address of a Ray cluster to build and time on.
    KeyboardInterrupt is raised again once the run is saved.
    """
    if not minutes > 0 or math.isinf(minutes):
        raise Error(f"minutes={minutes} leaves no time to train; give a positive number")
    if not 0 <= learning <= 1:
        raise Error(f"learning={learning} is not a share of the time; give a number from 0 to 1")
    named = [target] if isinstance(target, str | Target) else target or ()
    extensions, passes = Extensions.of(rules, mutators, postprocessors), checked_passes(passes)
    folder, measures = Path(out).expanduser(), learning < 1
    start = Start(start_from, mode, seed, {} if settings is None else settings)
    with working_on(ray if measures else None, builder, runner, passes) as (resolve, cores):
        devices, workers = list(dict.fromkeys(map(resolve, named))), shared_workers() if ray else (builder, runner)

        def sessions(task: Task, records: Records | None) -> Session:
            return Session(*task, records, *workers, passes, None, (*extensions.rules, *extensions.postprocessors))

        with opened(folder, devices, resolve, measures, workloads, suite, held_out, start) as run:
            cores.warm_up()
            State.start(*run.tasks()[0], extensions).candidate  # noqa: B018 - A mistake in a rule is explained here.
            # Drop an earlier command's measured figures, so that they are not reported as this command's.
            run.figures = {tag: figure for tag, figure in run.figures.items() if not tag.startswith(_MEASURED_TAGS)}
            if run.budget != (budget := run.settings.updates or minutes * 60) or run.spent >= run.budget:
                run.budget, run.spent = budget, 0.0
            run.save()
            with (
                one_thread(),
                contextlib.closing(run.records()) as records,
                contextlib.closing(Board(run, learning)) as board,
            ):
                trainer = _Trainer(run, records, cores, extensions, sessions if measures else None, progress)
                trainer.loop(board, min(max(minutes * 60 / _ROUNDS, _SHORTEST_ROUND), _LONGEST_ROUND), learning)
    return run


class _Trainer:
    def __init__(
        self,
        run: Run,
        records: Records,
        cores: Cores,
        extensions: Extensions,
        sessions: Sessions | None,
        progress: Progress,
    ) -> None:
        """With no `sessions`, nothing is measured."""
        self.run, self.progress, self.clock, self.tasks = run, progress, time.monotonic(), run.tasks()
        self._is_growing = False
        self.agent = run.agent()
        self.random = np.random.default_rng([run.seed, run.rounds, 1])
        timed = run.targets if sessions and not run.is_modelled else []
        settings = {own: sessions(Task(run.train[0], own), None).setting for own in timed if sessions}
        self.data = analysed(run.data(records, settings), cores)
        # Rounds end by the clock, so their number would make the weights depend on the machine's speed.
        seed = [run.seed, sum(len(own.records) for own in self.data.values())]
        self.learner = Learner(self.agent, run.settings, extensions, cores, seed, run.learning_scale)
        self.collector: Collector | Modeller | None = None
        if sessions and run.is_modelled:
            self.collector = Modeller(self.tasks, self.data, self.learner, cores)
        elif sessions:
            self.collector = Collector(self.tasks, self.data, records, self.learner, cores, sessions)
        first = run.first_agent().frozen() if run.first_weights.exists() else None
        self.evaluation = Evaluation([Task(own, run.targets[0]) for own in run.held_out or run.train[:2]], cores, first)

    def _tick(self, activity: str, updates: int = 0) -> float:
        """Count the time or the updates since the last tick, and return how much of the budget is left."""
        run, now = self.run, time.monotonic()
        run.seconds, run.spent = (
            run.seconds + now - self.clock,
            run.spent + (updates if run.settings.updates else now - self.clock),
        )
        count, self.clock = sum(len(own.records) for own in self.data.values()), now
        run.figures |= {"records": 0, "estimates": count} if run.is_modelled else {"records": count}
        self.progress(run, activity, min(1.0, run.spent / run.budget))
        return run.budget - run.spent

    def loop(self, board: Board, length: float, learning: float) -> None:
        """`length` is the seconds of a round."""
        run, evaluating = self.run, 0.0
        try:
            self._tick("starting")
            if self.collector and not run.rounds:
                self._report(board, self._evaluate())
            is_last = False
            while not is_last:
                left = math.inf if run.settings.updates else self._tick("starting")
                is_last = left < 1.5 * length + evaluating
                seconds = max(left - evaluating, run.budget / 2 if run.budget < length else 1) if is_last else length
                began, figures = time.monotonic(), {}
                if self.collector and not self.collector.is_done:
                    figures = self.collector.collect(
                        seconds * (1 - learning),
                        self.random,
                        lambda: self._tick("modelling" if run.is_modelled else "measuring"),
                    )
                self._is_growing = bool(figures.get("measured/per_second"))
                figures |= self._learn(max(began + seconds, time.monotonic() + seconds * learning / 2))
                is_last |= bool(run.settings.updates) and run.spent >= run.budget
                # Evaluating takes no more than about a tenth of the time, whatever the device.
                if self.collector and (is_last or (run.rounds + 1) % math.ceil(0.01 + 8 * evaluating / length) == 0):
                    began = time.monotonic()
                    figures |= self._evaluate()
                    evaluating = time.monotonic() - began
                run.rounds += 1
                self._report(board, figures)
                run.spent = run.budget if is_last else run.spent
                self._save()
            if self.collector and self.collector.no_kernel and not self.data:
                raise self.collector.no_kernel
        except KeyboardInterrupt:
            self._tick("saving")
            self._save()
            raise
        finally:
            shared_workers()[1].release()

    def _learn(self, deadline: float) -> dict[str, float]:
        """At least one update. The policy also practises on the workloads that have not been timed yet."""
        run, history = self.run, defaultdict[str, list[float]](list)
        if not self.data and not self.collector:
            raise Error(f"there are no records in {run.folder} to learn from; measure first, with a smaller --learning")
        tasks = list(dict.fromkeys([*self.data, *self.tasks]))
        self._tick("learning")
        while self.data:
            for tag, figure in self.learner.update(self.data, tasks, run.spent / run.budget).items():
                history[tag].append(figure)
            is_spent = self._tick("learning", updates=1) <= 0
            if is_spent or (self._is_ahead_of_timings() if self._has_both_budgets else time.monotonic() > deadline):
                break
        return {tag: float(np.mean(figures)) for tag, figures in history.items()}

    @property
    def _has_both_budgets(self) -> bool:
        return bool(self.collector and self.run.settings.updates and self.run.settings.max_timings and self._is_growing)

    def _is_ahead_of_timings(self) -> bool:
        """Updates keep pace with the timings, so that runs with equal budgets are alike on machines of any speed."""
        return self.run.spent / self.run.budget >= _PACE * self.run.figures["records"] / self.run.settings.max_timings

    def _evaluate(self) -> dict[str, float]:
        if self.run.is_modelled:
            return {}
        self._tick("evaluating")
        return self.evaluation.run(self.learner.actor)

    def _report(self, board: Board, figures: dict[str, float]) -> None:
        self.run.figures |= figures
        board.log(figures, self.evaluation.nests if "held_out/greedy_share" in figures else {})
        self._tick("reporting")

    def _save(self) -> None:
        self.run.save_agent(self.agent)
        self.run.save()
