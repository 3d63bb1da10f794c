"""A training run's folder: run.json, records.sqlite, weights.safetensors and TensorBoard's event files."""

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rlsched.agents.models.agent import Agent, one_thread
from rlsched.agents.training.learner import Learner, Task
from rlsched.errors import Error
from rlsched.files import read_versioned, sole_writer, write_whole
from rlsched.ir.workload import Workload
from rlsched.measure.records import Record, Records
from rlsched.targets import CpuTarget, CudaTarget, Target

FORMAT = "rlsched training run"
FORMAT_VERSION = 1
_RELEARN_SECONDS = 20


@dataclass
class Run:
    """`budget` is the seconds that the latest command asked for, and `spent` how many of them it has used.

    The run measures on `targets`, and also learns from its earlier measurements on `former_targets`.
    """

    folder: Path
    targets: list[Target]
    former_targets: list[Target]
    train: list[Workload]
    held_out: list[Workload]
    rounds: int = 0
    visits: int = 0
    seconds: float = 0.0
    budget: float = 0.0
    spent: float = 0.0
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def weights(self) -> Path:
        return self.folder / "weights.safetensors"

    @property
    def first_weights(self) -> Path:
        """The weights that the run started from. The file exists only if `start_from` was given."""
        return self.folder / "start.safetensors"

    @property
    def weights_before_ppo(self) -> Path:
        """The weights after imitation. Only a run that imitates once and then goes on to PPO has this file."""
        return self.folder / "imitation.safetensors"

    @property
    def kind(self) -> str:
        return self.targets[0].kind

    def tasks(self) -> list[Task]:
        """The workloads, divided among the targets in blocks, since each change of target starts a new worker."""
        workloads, targets = len(self.train), len(self.targets)
        hand = max(1, min(8, workloads // targets))
        turns = range(max(workloads, targets))
        return [Task(self.train[n % workloads], self.targets[n // hand % targets]) for n in turns]

    def records(self) -> Records:
        return Records(self.folder / "records.sqlite")

    def save(self) -> None:
        data: dict[str, Any] = {"format": FORMAT, "version": FORMAT_VERSION, **vars(self)}
        for part in ("targets", "former_targets"):
            data[part] = [{"kind": target.kind, **dataclasses.asdict(target)} for target in data[part]]
        data.update({part: [workload.to_json() for workload in data[part]] for part in ("train", "held_out")})
        del data["folder"]
        write_whole(self.folder / "run.json", json.dumps(data).encode())

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / "run.json").exists()

    @staticmethod
    def open(path: str | os.PathLike[str]) -> "Run":
        folder = Path(path).expanduser()
        if not Run.exists(folder):
            raise Error(f"there is no training run in {folder}; make one with `rlsched train --out {folder}`")
        data = read_versioned(folder / "run.json", FORMAT, FORMAT_VERSION)
        try:
            (first, *others), former = (list(map(_target, data[part])) for part in ("targets", "former_targets"))
            train, held_out = ([Workload.from_json(item) for item in data[part]] for part in ("train", "held_out"))
            progress = [data[name] for name in ("rounds", "visits", "seconds", "budget", "spent", "figures")]
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise Error(
                f"{folder / 'run.json'} is damaged ({error!r}); restore it, or train into a new folder"
            ) from error
        return Run(folder, [first, *others], former, train, held_out, *progress)

    def data(self, records: Records) -> dict[Task, list[Record]]:
        """The kernels that worked, for each training task, from the code generator that has most of them."""
        best: dict[Task, list[Record]] = {}
        train = {workload.key: workload for workload in self.train}
        for workload, setting in records.contents():
            target = next((t for t in self.targets + self.former_targets if setting.startswith(f"{t.key}|")), None)
            if target and workload.key in train:
                task, found = Task(train[workload.key], target), records.find(workload, setting)
                best[task] = max([record for record in found if record.latency], best.get(task, []), key=len)
        return {task: found for task, found in best.items() if found}

    def agent(self, seed: int = 0) -> Agent:
        """Load the run's agent. If the weights file is missing, the agent is retrained from the records."""
        agent = Agent(f"policy from {self.folder}", seed)
        if self.weights.exists():
            agent.load(self.weights)
            return agent
        if self.first_weights.exists():
            agent.load(self.first_weights)
        with contextlib.closing(self.records()) as records:
            data = self.data(records)
        if data:
            with one_thread():
                Learner(agent, np.random.default_rng(seed)).learn(data, _RELEARN_SECONDS, with_ppo=False)
            # Skip saving if the folder is read-only, or if a training is writing better weights there or already has.
            with contextlib.suppress(Error), sole_writer(self.folder):
                if not self.weights.exists():
                    agent.save(self.weights)
        return agent


def _target(data: dict[str, Any]) -> Target:
    fields: dict[str, Any] = {name: tuple(value) if isinstance(value, list) else value for name, value in data.items()}
    return {"cpu": CpuTarget, "cuda": CudaTarget}[fields.pop("kind")](**fields)


def open_for(path: str | os.PathLike[str], kind: str) -> Run:
    """The run, if it was trained for this kind of device."""
    if (run := Run.open(path)).kind != kind:
        raise Error(f"{run.folder} was trained for {run.kind}; train one with --target {kind}")
    return run
