"""A finished schedule's analytic times and features.

Trained weights depend on both, so a change to either needs a new FEATURES_VERSION.
"""

import math
from typing import NamedTuple

import numpy as np

from rlsched.cost.analytic import cpu, cuda
from rlsched.cost.features import cpu as cpu_features
from rlsched.cost.features import cuda as cuda_features
from rlsched.cost.memory import total_bytes
from rlsched.schedule import Schedule
from rlsched.space import Candidate
from rlsched.targets import CpuTarget, Target

FEATURES_VERSION = 2
Features = cpu_features.CpuFeatures | cuda_features.CudaFeatures
# CPU and CUDA nests have equally many features. The cost model reads them all, and observations carry the first
# NEST_FEATURES.
MODEL_FEATURES = len(cpu_features.CpuFeatures._fields)
NEST_FEATURES = cpu_features.CpuFeatures._fields.index("cycles_over_fork")
SUMMARY_FEATURES = NEST_FEATURES + 3


class Analysis(NamedTuple):
    """One entry for each nest that runs in a call. The seconds are analytic estimates, never measurements."""

    stages: list[str]
    seconds: list[float]
    features: list[Features]
    heaviest: int

    @property
    def log_seconds(self) -> float:
        return math.log(sum(self.seconds))

    def focus(self, stage: str = "") -> int:
        """The nest that does a stage's work, which cache_write or rfactor may have moved; else the heaviest."""
        for name in (f"{stage}_parts", f"{stage}_local", stage):
            if name in self.stages:
                return self.stages.index(name)
        return self.heaviest

    def profile(self) -> tuple[float, ...]:
        """A vector that distinguishes one workload's schedules.

        It is the summary, followed by the features of the other nests weighted by their share of the time.
        """
        summary, total = self.summary(), sum(self.seconds)
        others = [
            (own / total, row[:NEST_FEATURES])
            for n, (own, row) in enumerate(zip(self.seconds, self.features, strict=True))
            if n != self.heaviest
        ]
        return (*summary, *(np.einsum("i,ij->j", *zip(*others, strict=True)) if others else [0.0] * NEST_FEATURES))

    def summary(self, stage: str = "") -> tuple[float, ...]:
        at, total = self.focus(stage), sum(self.seconds)
        rest = 1 - self.seconds[at] / total
        return (*self.features[at][:NEST_FEATURES], rest, math.log2(len(self.stages)) / 2, math.log10(total) / 2 + 2)


def analyse(schedule: Schedule, target: Target) -> Analysis:
    folded, data_bytes = schedule.folded(), total_bytes(schedule)
    nests, seconds, features = [], [], list[Features]()
    for root in schedule.roots():
        if root.stage.name in folded:
            continue
        nests += (family := schedule.family(root))
        if isinstance(target, CpuTarget):
            for nest in family:
                seconds.append((on_cpu := cpu.estimate(schedule, nest, target, data_bytes)).seconds)
                features.append(cpu_features.features(on_cpu))
        else:
            launch = cuda.occupancy(schedule, root, target)
            for nest in family:
                seconds.append((on_gpu := cuda.estimate(schedule, nest, target, data_bytes, launch)).seconds)
                features.append(cuda_features.features(schedule, nest, target, data_bytes, launch, on_gpu))
    points = [nest.stage.points for nest in nests]
    return Analysis([nest.stage.name for nest in nests], seconds, features, points.index(max(points)))


def analysis_of(candidate: Candidate, target: Target) -> Analysis:
    if candidate.analysis is None:
        candidate.analysis = analyse(candidate.schedule, target)
    return candidate.analysis
