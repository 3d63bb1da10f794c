"""What was decided for each of a model's workloads, stored so that another process measures nothing."""

import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from rlsched.errors import Error
from rlsched.files import read_versioned, write_whole
from rlsched.ir.workload import Workload
from rlsched.measure.records import home
from rlsched.measure.session import setting_of
from rlsched.targets import CpuTarget, Target

FORMAT, _CUT_FORMAT = "rlsched verdict", "rlsched cut"
FORMAT_VERSION = 1
# PyTorch has to win by this ratio, as it also cuts a stretch of kernels in two.
_CLEAR_WIN = 1.05


@dataclass
class Comparison:
    """Reached with a budget of `trials` and `seconds`. `digest` is of the code that `trace` gave, and was checked.

    `before` and `after` are the seconds of one call in PyTorch and as a kernel, if they were timed. `threads`
    is the CPU's count that it was reached with.
    """

    trials: int
    seconds: float | None
    trace: list[Any] | None = None
    digest: str = ""
    problem: str = ""
    before: float | None = None
    after: float | None = None
    threads: int = 0

    def covers(self, trials: int, seconds: float | None) -> bool:
        return self.trials >= trials and (self.seconds is None or (seconds is not None and self.seconds >= seconds))

    @property
    def reason(self) -> str:
        """Why the workload is left to PyTorch, if it is."""
        is_slower = self.before and self.after and self.after > _CLEAR_WIN * self.before
        return self.problem or ("PyTorch's own operators measured faster" if is_slower else "")


def paths_of(subject: Workload | Sequence[Workload], target: Target, policy: str) -> list[Path]:
    """That for the target itself, and then on a CPU that of the latest verdict with any number of threads.

    A graph is known by the workloads of its usual cut.
    """
    alike = [target, replace(target, threads=0)] if isinstance(target, CpuTarget) else [target]
    return [path_of(subject, setting_of(own), policy) for own in alike]


def path_of(subject: Workload | Sequence[Workload], setting: str, policy: str) -> Path:
    name = subject.key if isinstance(subject, Workload) else [own.key for own in subject]
    key = hashlib.sha256(json.dumps([name, setting, policy, torch.__version__]).encode()).hexdigest()[:24]
    return home() / "models" / f"{key}.json"


def read(path: Path) -> Comparison | None:
    """None if it is missing or cannot be used. It is a cache, so the workload is then decided again."""
    try:
        comparison = Comparison(**read_versioned(path, FORMAT, FORMAT_VERSION)["verdict"])
    except (Error, LookupError, TypeError):
        return None
    times = [own for own in (comparison.seconds, comparison.before, comparison.after) if own is not None]
    is_sound = all(isinstance(own, int | float) and own >= 0 for own in times) and isinstance(comparison.trials, int)
    return comparison if is_sound and isinstance(comparison.problem, str) else None


def read_cut(path: Path, trials: int, seconds: float | None) -> dict[str, str] | None:
    """The choices that a graph took, unless they were made with a smaller budget or cannot be read."""
    try:
        data = read_versioned(path, _CUT_FORMAT, FORMAT_VERSION)
        taken = {str(key): str(option) for key, option in data["taken"].items()}
        return taken if Comparison(data["trials"], data["seconds"]).covers(trials, seconds) else None
    except (Error, AttributeError, LookupError, TypeError):
        return None


def write(path: Path, comparison: Comparison) -> None:
    _write(path, FORMAT, {"verdict": asdict(comparison)})


def write_cut(path: Path, taken: Mapping[str, str], trials: int, seconds: float | None) -> None:
    _write(path, _CUT_FORMAT, {"taken": dict(taken), "trials": trials, "seconds": seconds})


def _write(path: Path, kind: str, fields: Mapping[str, Any]) -> None:
    """If the home is read-only or full, nothing is stored."""
    with contextlib.suppress(Error, OSError):
        path.parent.mkdir(exist_ok=True)
        write_whole(path, json.dumps({"format": kind, "version": FORMAT_VERSION, **fields}).encode())
