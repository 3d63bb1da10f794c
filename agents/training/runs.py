"""A training run's folder: run.json, records.sqlite, weights.safetensors and TensorBoard's event files."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlsched.agents.models.agent import Agent, Sizes, one_thread
from rlsched.agents.models.inference import OldWeights, shipped_weights
from rlsched.agents.training.data import analysed
from rlsched.agents.training.learner import Learner
from rlsched.agents.training.rollouts import Task
from rlsched.agents.training.settings import MODES, Settings
from rlsched.errors import Error
from rlsched.files import read_versioned, sole_writer, write_whole
from rlsched.ir.collection import without_collection
from rlsched.ir.workload import Workload
from rlsched.measure.batches import Setup
from rlsched.measure.cores import Cores
from rlsched.measure.records import Record, Records
from rlsched.space import Extensions
from rlsched.targets import CpuTarget, CudaTarget, Target

FORMAT = "rlsched training run"
FORMAT_VERSION = 2
# Missing weights are learned again with an update for this many timings, within these limits.
_TIMINGS_PER_UPDATE, _FEWEST_UPDATES, _MOST_UPDATES = 100, 8, 100


@dataclass
class Run:
    """`budget` is the seconds or updates that the latest command asked for, and `spent` how many it has used.

    The run measures on `targets`, and also learns from its earlier measurements on `former_targets`. Unless it is
    `from_random`, it began with the weights of `first_weights`, or else with the package's.
    """

    folder: Path
    targets: list[Target]
    former_targets: list[Target]
    train: list[Workload]
    held_out: list[Workload]
    rounds: int = 0
    seconds: float = 0.0
    budget: float = 0.0
    spent: float = 0.0
    figures: dict[str, float] = field(default_factory=dict)
    mode: str = "guided"
    seed: int = 0
    from_random: bool = False
    settings: Settings = field(default_factory=Settings)

    @property
    def weights(self) -> Path:
        return self.folder / "weights.safetensors"

    @property
    def first_weights(self) -> Path:
        """The weights that the run started from. The file exists only if `start_from` named some."""
        return self.folder / "start.safetensors"

    @property
    def old_weights(self) -> Path:
        """Weights of an earlier release, once the run has been learned again for the present ones."""
        return self.folder / "weights-2.safetensors"

    @property
    def records_path(self) -> Path:
        return self.folder / "records.sqlite"

    @property
    def kind(self) -> str:
        return self.targets[0].kind

    @property
    def is_modelled(self) -> bool:
        """Whether it is for GPUs that are absent, and so learns from the analytic model's estimates."""
        return self.kind == "cuda" and not any(target.runnable for target in self.targets)

    @property
    def name(self) -> str:
        return f"policy from {self.folder}" + ", trained on modelled times" * self.is_modelled

    def tasks(self) -> list[Task]:
        """The workloads, divided among the targets."""
        workloads, targets = len(self.train), len(self.targets)
        return [Task(self.train[n % workloads], self.targets[n % targets]) for n in range(max(workloads, targets))]

    def records(self) -> Records:
        return Records(self.records_path)

    def save(self) -> None:
        data: dict[str, Any] = {"format": FORMAT, "version": FORMAT_VERSION, **vars(self)}
        for part in ("targets", "former_targets"):
            data[part] = [{"kind": target.kind, **dataclasses.asdict(target)} for target in data[part]]
        data.update({part: [workload.to_json() for workload in data[part]] for part in ("train", "held_out")})
        del data["folder"]
        data["settings"] = dataclasses.asdict(self.settings)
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
            progress = [data[name] for name in ("rounds", "seconds", "budget", "spent", "figures")]
            run = Run(folder, [first, *others], former, train, held_out, *progress)
            if data["version"] > 1:
                run.mode, run.seed, run.from_random = (
                    MODES[MODES.index(data["mode"])],
                    data["seed"],
                    data["from_random"],
                )
                run.settings = Settings.of(data["settings"], Settings())
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise Error(
                f"{folder / 'run.json'} is damaged ({error!r}); restore it, or train into a new folder"
            ) from error
        return run

    @without_collection()
    def data(self, records: Records, settings: Mapping[Target, str] | None = None) -> dict[Task, list[Record]]:
        """The kernels that worked, for each training task.

        Timings of different code generators or extensions do not mix. A target in `settings` has those of its setting,
        and any other those of the setting with the most.
        """
        data: dict[Task, list[Record]] = {}
        train = {workload.key: workload for workload in self.train}
        for workload, setting in records.contents():
            target = next((t for t in self.targets + self.former_targets if setting.startswith(f"{t.key}|")), None)
            if target and workload.key in train and (task := Task(train[workload.key], target)) not in data:
                data[task] = records.timings(workload, target.key, (settings or {}).get(target))
        return {task: found for task, found in data.items() if found}

    @property
    def learning_scale(self) -> float:
        """Of the learning rates."""
        return 1.0 if self._trained_start() is None else self.settings.fine_tuning

    def _read(self, path: Path) -> Agent:
        return Agent.read(path, self.name, self.kind, self.mode == "free")

    def _trained_start(self) -> Agent | None:
        for path in () if self.from_random else (self.first_weights, shipped_weights(self.kind)):
            with contextlib.suppress(OldWeights):
                if path.exists():
                    return self._read(path)
        return None

    def first_agent(self) -> Agent:
        sizes = Sizes(*(getattr(self.settings, name) for name in Sizes._fields))
        return self._trained_start() or Agent(self.name, self.kind, sizes, self.seed, self.mode == "free")

    def stored_agent(self) -> Agent | None:
        """None if the weights are missing, or read the features of an earlier release."""
        with contextlib.suppress(OldWeights):
            return self._read(self.weights) if self.weights.exists() else None
        return None

    def save_agent(self, agent: Agent) -> None:
        """Weights of an earlier release are kept under another name."""
        if self.weights.exists() and not self.old_weights.exists() and self.stored_agent() is None:
            write_whole(self.old_weights, self.weights.read_bytes())
        agent.save(self.weights)

    def agent(self) -> Agent:
        """Load the run's agent. If it has no weights for the present features, they are learned from the records."""
        agent = self.stored_agent() or self._learned_again()
        agent.records = self.records_path
        return agent

    def _learned_again(self) -> Agent:
        with contextlib.closing(self.records()) as records:
            agent, found = self.first_agent(), self.data(records)
        if not found:
            return agent
        updates = min(max(sum(map(len, found.values())) // _TIMINGS_PER_UPDATE, _FEWEST_UPDATES), _MOST_UPDATES)
        with one_thread(), contextlib.closing(Cores(Setup())) as cores:
            learner = Learner(agent, self.settings, Extensions(), cores, [self.seed], self.learning_scale)
            data = analysed(found, cores)
            for update in range(updates):
                learner.update(data, list(data), update / updates)
        # Skip saving if the folder is read-only, or if a training is writing better weights there or already has.
        with contextlib.suppress(Error), sole_writer(self.folder):
            if self.stored_agent() is None:
                self.save_agent(agent)
        return agent


def _target(data: dict[str, Any]) -> Target:
    fields: dict[str, Any] = {name: tuple(value) if isinstance(value, list) else value for name, value in data.items()}
    fields.pop("max_scratch_bytes", None)  # It is the release's limit and not the machine's, and it has been raised.
    return {"cpu": CpuTarget, "cuda": CudaTarget}[fields.pop("kind")](**fields)


def open_for(path: str | os.PathLike[str], kind: str) -> Run:
    """The run, if it was trained for this kind of device."""
    if (run := Run.open(path)).kind != kind:
        raise Error(f"{run.folder} was trained for {run.kind}; train one with --target {kind}")
    return run
