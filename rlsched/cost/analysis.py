"""A finished schedule's counts, and from them its analytic time and its features."""

import functools
import math
from typing import Any

import numpy as np

from rlsched.cost.analytic import cpu as cpu_formula
from rlsched.cost.analytic import cuda as cuda_formula
from rlsched.cost.counts import cpu as cpu_counts
from rlsched.cost.counts import cuda as cuda_counts
from rlsched.cost.features import cpu as cpu_features
from rlsched.cost.features import cuda as cuda_features
from rlsched.cost.memory import total_bytes
from rlsched.schedule import Schedule
from rlsched.schedule.varying import schedule_at, version_for
from rlsched.space import Candidate
from rlsched.targets import CpuTarget, Target

# Trained weights depend on these features, on the facts of rlsched.space and on the observations' columns.
FEATURES_VERSION = 5
FEATURE_NAMES = {"cpu": cpu_features.CpuFeatures._fields, "cuda": cuda_features.CudaFeatures._fields}
_PROFILED = 32  # The first features, which tell one workload's schedules apart.


class Analysis:
    """Its lists have an entry for each nest that runs in a call. The seconds are estimates, never measurements.

    Of a range, they have the nests of each timed size, and each counts as often as that call is repeated.
    """

    def __init__(self, schedule: Schedule, target: Target) -> None:
        self.schedule, self.target = schedule, target
        self.counts: list[Any] = []
        self._repeats: list[int] = []
        for sizes, repeats in schedule.workload.samples:
            own, given = version_for(schedule, sizes)
            self._count(schedule_at(own, given), own.folded())
            self._repeats += [repeats] * (len(self.counts) - len(self._repeats))

    def _count(self, schedule: Schedule, folded: frozenset[str]) -> None:
        target, data_bytes = self.target, total_bytes(schedule)
        for root in schedule.roots():
            if root.stage.name in folded:
                continue
            if isinstance(target, CpuTarget):
                self.counts += [cpu_counts.count(schedule, nest, target, data_bytes) for nest in schedule.family(root)]
            else:
                launch, family = cuda_counts.occupancy(schedule, root, target), schedule.family(root)
                self.counts += [cuda_counts.count(schedule, nest, target, data_bytes, launch) for nest in family]

    @functools.cached_property
    def seconds(self) -> list[float]:
        formula = cpu_formula if self.target.kind == "cpu" else cuda_formula
        return [formula.seconds(own) * repeats for own, repeats in zip(self.counts, self._repeats, strict=True)]

    @property
    def log_seconds(self) -> float:
        return math.log(sum(self.seconds))

    @functools.cached_property
    def features(self) -> list[Any]:
        return list(map((cpu_features if self.target.kind == "cpu" else cuda_features).features, self.counts))

    @functools.cached_property
    def table(self) -> np.ndarray:
        """What a learned cost model reads: each nest's features, and last its points on the busiest core."""
        rows = zip(self.features, self.counts, self._repeats, strict=True)
        return np.array([(*row, own.load * repeats) for row, own, repeats in rows], np.float32)

    @property
    def statements(self) -> int:
        """After unrolling on a CPU. The time to build a kernel grows with them."""
        return sum([own.tile.copies * own.unroll for own in self.counts if isinstance(own, cpu_counts.Counts)])

    @property
    def heaviest(self) -> int:
        return max(range(len(self.counts)), key=lambda n: self.counts[n].nest.stage.points)

    @functools.cached_property
    def profile(self) -> np.ndarray:
        """A vector that distinguishes one workload's schedules: the heaviest nest, and the others by their time."""
        rows, shares, at = self.table[:, :_PROFILED], np.array(self.seconds) / sum(self.seconds), self.heaviest
        others = np.einsum("i,ij->j", shares, rows) - shares[at] * rows[at]
        return np.concatenate([rows[at], others, [1 - shares[at], math.log2(len(rows)) / 2, self.log_seconds / 4]])


def analysis_of(candidate: Candidate, target: Target) -> Analysis:
    if candidate.analysis is None:
        candidate.analysis = Analysis(candidate.schedule, target)
    return candidate.analysis
