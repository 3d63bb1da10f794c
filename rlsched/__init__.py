"""rlsched: a reinforcement-learning scheduler for tensor programs.

Names load on first use, so that `--help` and worker processes do not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rlsched.errors import Error, ScheduleError

if TYPE_CHECKING:
    from rlsched.agents.training import train
    from rlsched.backends.kernel import Kernel
    from rlsched.ir.workload import Graph, Workload
    from rlsched.measure.builder import Builder
    from rlsched.measure.runner import Runner
    from rlsched.tuning.by_hand import build
    from rlsched.tuning.model.backend import operators
    from rlsched.tuning.model.calls import report
    from rlsched.tuning.saved import load
    from rlsched.tuning.tune import tune

__version__ = "0.1.0"
__all__ = [
    "Builder",
    "Error",
    "Graph",
    "Kernel",
    "Runner",
    "ScheduleError",
    "Workload",
    "build",
    "load",
    "operators",
    "report",
    "train",
    "tune",
]

_HOMES = {
    "Builder": "measure.builder",
    "Graph": "ir.workload",
    "Kernel": "backends.kernel",
    "Runner": "measure.runner",
    "Workload": "ir.workload",
    "build": "tuning.by_hand",
    "load": "tuning.saved",
    "operators": "tuning.model.backend",
    "report": "tuning.model.calls",
    "train": "agents.training",
    "tune": "tuning.tune",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlsched' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rlsched.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
