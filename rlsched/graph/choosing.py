"""Choosing a graph's layouts and fusions: the cost model names the promising ones, and timings decide."""

import collections
import functools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from rlsched.agents.search.guide import Guide
from rlsched.agents.search.strategies import GuidedSearch, likeliest
from rlsched.cost.analysis import analysis_of
from rlsched.envs.state import State
from rlsched.graph import cache
from rlsched.graph.cuts import Cut, Cuts
from rlsched.graph.fusion import Group
from rlsched.graph.kernels import Entry, by_workload, choose, kernels_of
from rlsched.graph.pytorch import Tensors
from rlsched.graph.timing import time_kernels
from rlsched.ir.workload import Workload
from rlsched.targets import Target
from rlsched.tuning.reuse import finder_of
from rlsched.tuning.tune import load_guide

# A choice is tuned only if it is predicted to save this share of the graph's time, and kept if the kernels that it
# changes then measure this much faster.
_PROMISING, _CLEAR_GAIN = 0.005, 0.02


class Choosing:
    """`constants` gives the weights that some groups read. `seconds` is the model's budget, and `left` this graph's."""

    def __init__(
        self,
        cuts: Cuts,
        constants: Callable[[Sequence[Group]], Tensors],
        target: Target,
        trials: int,
        seconds: float | None,
        left: float,
        policy: str | None,
    ) -> None:
        self._cuts, self._constants, self._target, self._policy = cuts, constants, target, policy
        self._trials, self._seconds, self._deadline = trials, seconds, time.monotonic() + left
        self._entries: dict[Workload, Entry] = {}
        self._predicted = functools.cache(self._predict)

    @property
    def measured(self) -> int:
        return sum(entry.measured for entry in self._entries.values())

    @functools.cached_property
    def _guide(self) -> Guide:
        return load_guide(self._policy, self._target)

    def best(self) -> tuple[Cut, list[Entry]]:
        """With no trials it is the stored cut, or else the usual one."""
        cut = usual = self._cuts.usual
        if usual.offered:
            by = finder_of(GuidedSearch(self._guide)).key if self._policy else ""
            paths = cache.paths_of(_workloads(usual.groups), self._target, by)
            found = (cache.read_cut(path, self._trials, self._seconds) for path in paths)
            stored = next((own for own in found if own is not None), None)
            if stored is None and self._trials:
                cut = self._improved(usual)
                for path in paths:
                    cache.write_cut(path, cut.taken, self._trials, self._seconds)
            elif stored and self._is_usable(chosen := self._cuts.of(stored)):
                cut = chosen
        return cut, self._entries_of(cut)

    def _improved(self, cut: Cut) -> Cut:
        self._entries_of(cut)
        changes = [(key, option) for key, options in cut.offered.items() for option in options[1:]]
        gains = {change: self._gain(cut, self._cuts.of(dict([change]))) for change in changes if not self._is_late()}
        for key, option in sorted(gains, key=gains.__getitem__, reverse=True):
            if gains[key, option] < _PROMISING or self._is_late():
                break
            if key in cut.taken:
                continue
            other = self._cuts.of({**cut.taken, key: option})
            if self._is_usable(other) and self._is_faster(other, cut):
                cut = other
        return cut

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def _predict(self, workload: Workload) -> float:
        """The seconds of the guide's likeliest kernel."""
        candidate = likeliest(self._guide, State.start(workload, self._target))
        (log_seconds,), _ = self._guide.predict([analysis_of(candidate, self._target)])
        return float(np.exp(log_seconds)) / sum(sample.repeats for sample in workload.samples)

    def _gain(self, cut: Cut, other: Cut) -> float:
        """The predicted share of the time that the other saves."""
        if sum(bool(group.reason) for group in other.groups) > sum(bool(group.reason) for group in cut.groups):
            return -math.inf
        before, after = (sum(map(self._predicted, _workloads(own.groups))) for own in (cut, other))
        return 1 - after / before if before else 0

    def _entries_of(self, cut: Cut) -> list[Entry]:
        """One for each of its workloads. Those that no earlier cut had are tuned now."""
        if fresh := [g for g in cut.groups if g.translation and g.translation.workload not in self._entries]:
            left, constants = self._deadline - time.monotonic(), functools.partial(self._constants, fresh)
            found = choose(fresh, constants, self._target, self._trials, self._seconds, left, self._policy)
            self._entries |= {entry.workload: entry for entry in found}
        return [replace(self._entries[workload], groups=groups) for workload, groups in by_workload(cut.groups).items()]

    def _is_usable(self, cut: Cut) -> bool:
        served = kernels_of(self._entries_of(cut))
        return all(group in served for group in cut.groups if group.needs_kernel)

    def _is_faster(self, other: Cut, cut: Cut) -> bool:
        """By the groups in which the two differ, timed in turns so that both have the same caches."""
        sides = [_differing(other, cut), _differing(cut, other)]
        served = kernels_of([*self._entries_of(other), *(entries := self._entries_of(cut))])
        if not all(group in served for group in sides[0]):
            return False
        kernels = {group: served[group] for side in sides for group in side if group in served}
        times = time_kernels(kernels, self._constants([*kernels]), self._target)
        for entry in entries:  # What the usual cut leaves to PyTorch takes PyTorch's time.
            times |= {group: entry.comparison.before or 0 for group in entry.groups if group not in served}
        after, before = (sum(times[group] for group in side) for side in sides)
        return after < (1 - _CLEAR_GAIN) * before


def _workloads(groups: Iterable[Group]) -> list[Workload]:
    return [group.translation.workload for group in groups if group.translation]


def _differing(cut: Cut, other: Cut) -> list[Group]:
    """Its groups, less as many of each workload as the other has."""
    spare, found = collections.Counter(_workloads(other.groups)), []
    for group in cut.groups:
        if group.translation:
            spare[group.translation.workload] -= 1
            found += [group] * (spare[group.translation.workload] < 0)
    return found
