"""The training loop: rounds of measuring what the agent proposes, and learning from the records."""

import collections
import contextlib
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter

from rlsched.agents.models.agent import Agent, one_thread
from rlsched.agents.models.inference import is_weights
from rlsched.agents.search.strategies import GuidedSearch, RandomSearch, sample
from rlsched.agents.training.held_out import Evaluation
from rlsched.agents.training.imitation import walk
from rlsched.agents.training.learner import Learner
from rlsched.agents.training.opening import opened
from rlsched.agents.training.runs import Run
from rlsched.cost.analysis import analysis_of
from rlsched.envs.state import State
from rlsched.errors import Error
from rlsched.ir.workload import Workload
from rlsched.measure.session import Session
from rlsched.measure.workers import shared_workers, working_on
from rlsched.space import Candidate
from rlsched.targets import Target

_MEASURED_TAGS = ("measured/", "held_out/", "failures/", "cost_model/held_out")
_FAILURE_KINDS = [f"{role} {how}" for role in ("build", "run") for how in ("error", "timeout", "crash")] + [
    "wrong result",
    "stalled",
]
# Called often, with the run, what it is doing, and the share of its budget that is spent.
Progress = Callable[[Run, str, float], None]


def train(
    out: str | os.PathLike[str],
    workloads: Iterable[str | Workload] = (),
    *,
    suite: str | None = None,
    held_out: Iterable[str | Workload] = (),
    target: str | Target | Iterable[str | Target] | None = None,
    start_from: str | os.PathLike[str] | None = None,
    minutes: float = 10,
    learning: float = 0.35,
    seed: int = 0,
    progress: Progress = lambda *_: None,
    ray: str | None = None,
) -> Run:
    """Train a policy and a cost model into the folder `out`, on a suite, on your own workloads, or on both.

    Several targets of one kind share the workloads. `start_from` is a run whose weights a new run starts with, or
    "shipped" for the package's own.
    A run that was interrupted uses up the rest of its minutes, and one that finished gets `minutes` more.
    `learning` is the share of the time spent learning: at 1 nothing is measured, and no device is needed.
    `ray` is the address of a Ray cluster to build and time on.
    KeyboardInterrupt is raised again once the run is saved.
    """
    if not minutes > 0 or math.isinf(minutes):
        raise Error(f"minutes={minutes} leaves no time to train; give a positive number")
    if not 0 <= learning <= 1:
        raise Error(f"learning={learning} is not a share of the time; give a number from 0 to 1")
    named = [target] if isinstance(target, str | Target) else target or ()
    with working_on(ray if learning < 1 else None) as resolve:
        devices = list(dict.fromkeys(map(resolve, named)))
        folder, measures = Path(out).expanduser(), learning < 1
        with opened(folder, devices, resolve, measures, workloads, suite, held_out, start_from) as run:
            # Drop an earlier command's measured figures, so that they are not reported as this command's.
            run.figures = {tag: figure for tag, figure in run.figures.items() if not tag.startswith(_MEASURED_TAGS)}
            if run.budget != minutes * 60 or run.spent >= run.budget:
                run.budget, run.spent = minutes * 60, 0.0
            run.save()
            with one_thread(), torch.random.fork_rng(devices=[]), torch.enable_grad():
                torch.default_generator.manual_seed(seed + run.rounds)
                _Trainer(run, seed, learning, progress).loop()
    return run


@contextlib.contextmanager
def _writing_events(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"cannot write TensorBoard's events in {folder}: {error.strerror}; put that right, and resume"
        ) from error


@contextlib.contextmanager
def _events(folder: Path) -> Iterator[SummaryWriter]:
    with _writing_events(folder):
        writer = SummaryWriter(str(folder), flush_secs=5)
    try:
        yield writer
    finally:
        with _writing_events(folder):
            writer.close()


class _Trainer:
    def __init__(self, run: Run, seed: int, learning: float, progress: Progress) -> None:
        self.run, self.learning, self.progress = run, learning, progress
        self.random = np.random.default_rng([seed, run.rounds, run.visits])
        self.records, self.agent = run.records(), run.agent(seed)
        first = None
        if run.first_weights.exists():
            (first := Agent("the weights it started from")).load(run.first_weights)
        self.learner = Learner(self.agent, self.random, first)
        # With nothing held out, the curves come from training workloads, and their tags say so.
        self.evaluation = Evaluation(self.learner, run.held_out or run.train[:2], run.targets[0], first)
        self.tasks, self.data = run.tasks(), run.data(self.records)
        self.clock = time.monotonic()

    def _tick(self, activity: str) -> float:
        """Count the time since the last tick, and return the seconds that are left."""
        run, now = self.run, time.monotonic()
        run.seconds, run.spent, self.clock = run.seconds + now - self.clock, run.spent + now - self.clock, now
        run.figures["records"] = sum(map(len, self.data.values()))
        self.progress(run, activity, min(1.0, run.spent / run.budget))
        return run.budget - run.spent

    def loop(self) -> None:
        run, evaluating, trusted = self.run, 0.0, True
        try:
            with _events(run.folder) as writer:
                while (left := self._tick("starting")) > 0:
                    length = min(max(run.budget / 10, 12.0), 60.0)
                    is_last = left < 1.5 * length + evaluating
                    length = max(left - evaluating, left / 2) if is_last else length
                    figures = self._collect(length * (1 - self.learning)) if self.learning < 1 else {}
                    self._tick("learning")
                    figures |= self.learner.learn(self.data, length * self.learning, with_ppo=trusted)
                    trusted = not _is_misled(run.figures, figures)
                    # Evaluating takes about a tenth of the time, whatever the device.
                    if self.learning < 1 and (is_last or run.rounds % math.ceil(0.01 + 8 * evaluating / length) == 0):
                        self._tick("evaluating")
                        figures |= self.evaluation.run(is_last)
                        evaluating = (time.monotonic() - self.clock) * (1 if evaluating else 0.6)
                    run.rounds += 1
                    run.figures |= figures
                    with _writing_events(run.folder):
                        self._log(writer, figures)
                    self._tick("saving")
                    run.spent = run.budget if is_last else run.spent
                    self._save()
        except KeyboardInterrupt:
            self._tick("saving")
            self._save()
            raise
        finally:
            self.records.close()
            shared_workers()[1].release()

    def _save(self) -> None:
        self.agent.save(self.run.weights)
        if self.run.weights_before_ppo.is_file() and is_weights(self.run.weights_before_ppo):
            self.run.weights_before_ppo.unlink()
        self.run.save()

    def _log(self, writer: SummaryWriter, figures: dict[str, float]) -> None:
        step = int(self.run.seconds)
        for tag, figure in figures.items():
            writer.add_scalar(tag if self.run.held_out else tag.replace("held_out", "training_set"), figure, step)
        if "held_out/policy_over_random" in figures:
            for name, schedule in self.evaluation.schedules.items():
                block = "\n".join("    " + line for line in f"{name}\n\n{schedule}".splitlines())
                writer.add_text(f"best_schedule/{list(self.evaluation.schedules).index(name)}", block, step)

    def _collect(self, seconds: float) -> dict[str, float]:
        run, start = self.run, time.monotonic()
        rewards: list[float] = []
        failures: collections.Counter[str] = collections.Counter()
        measured = offered = masked = 0
        while not offered or time.monotonic() < start + seconds:
            self._tick("measuring")
            task = self.tasks[run.visits % len(self.tasks)]
            session, state = Session(*task, self.records), State.start(*task)
            session.warm_up(session.builder.workers)
            earlier, (best, others) = session.failures(), self._propose(state, session)
            default, *results = session.measure([(c.schedule, c.choices) for c in [state.candidate, *best, *others]])
            if not session.ranked():
                raise session.no_kernel()
            rewards += [
                math.log(default.latency / r.latency) for r in results[: len(best)] if r.latency and default.latency
            ]
            for _, moves, _ in walk(state, (others or [state.candidate])[-1].choices):
                offered, masked = offered + len(moves) - 1, masked + sum(not move.is_legal for move in moves)
            offered = max(1, offered)
            failures += session.failures() - earlier
            measured += session.measured
            failures["stalled"] += len(stalled := session.stalled())
            self.data[task] = [r for r in session.trials.values() if r.latency and r not in stalled]
            if not self.data[task]:
                del self.data[task]
            run.visits += 1
        return {
            **({"measured/reward": float(np.mean(rewards))} if rewards else {}),
            "measured/per_second": measured / (time.monotonic() - start),
            "measured/share_of_moves_masked": masked / offered,
            **{f"failures/{kind.replace(' ', '_')}": failures[kind] for kind in _FAILURE_KINDS},
        }

    def _propose(self, state: State, session: Session) -> tuple[list[Candidate], list[Candidate]]:
        """The agent's best candidates, and others for exploration: where its ensemble disagrees, and at random."""
        count = max(15, 2 * session.builder.workers - 1)
        best = GuidedSearch(self.agent, samples=16).propose(state, session, count - 2 * (count // 5), self.random)
        loose = sample(state, [2.5] * (count // 2), self.agent.logits, self.random)
        mean, spread = self.agent.predict([analysis_of(candidate, session.target) for candidate in loose])
        uncertain = [loose[n] for n in (0.1 * mean - spread).argsort()[: count // 5]]
        return best, uncertain + RandomSearch().propose(state, session, count // 5, self.random)


def _is_misled(before: dict[str, float], after: dict[str, float]) -> bool:
    """Whether predicted reward rose while measured reward fell.

    PPO then skips a round, so that the cost model can learn from the new measurements first.
    """
    rise, gain = (after.get(t, math.nan) - before.get(t, math.nan) for t in ("ppo/predicted_reward", "measured/reward"))
    return rise > 0.05 and gain < -0.05
