"""Choosing a graph's layouts and fusions: the cost model names the promising ones, and timings decide."""

import collections
import functools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from rlsched.agents.search.strategies import likeliest
from rlsched.cost.analysis import analysis_of
from rlsched.envs.state import State
from rlsched.graph import cache
from rlsched.graph.cuts import Cut, Cuts
from rlsched.graph.fusion import Group
from rlsched.graph.kernels import Entry, Search, by_workload, choose, kernels_of
from rlsched.graph.pytorch import Tensors
from rlsched.graph.timing import time_kernels
from rlsched.ir.workload import Workload

# A choice is tuned only if it is predicted to save this share of the graph's time, and kept if the kernels that it
# changes then measure this much faster.
_PROMISING, _CLEAR_GAIN = 0.005, 0.02
_BUILD_SECONDS, _CALLS_IN_A_TRIAL = 0.1, 30  # The calls include the reference's share, and re-timing.


class Choosing:
    """`constants` gives the weights that some groups read."""

    def __init__(self, cuts: Cuts, constants: Callable[[Sequence[Group]], Tensors], search: Search) -> None:
        self._cuts, self._constants, self._search, self._target = cuts, constants, search, search.target
        self._entries: dict[Workload, Entry] = {}
        self._predicted = functools.cache(self._predict)

    @property
    def measured(self) -> int:
        return sum(entry.measured for entry in self._entries.values())

    def best(self) -> tuple[Cut, list[Entry]]:
        """With no trials it is the stored cut, or else the usual one."""
        cut = usual = self._cuts.usual
        if usual.offered:
            trials, seconds = self._search.trials, self._search.seconds
            paths = cache.paths_of(_workloads(usual.groups), self._target, self._search.policy_key)
            found = (cache.read_cut(path, trials, seconds) for path in paths)
            stored = next((own for own in found if own is not None), None)
            if stored is None and trials:
                cut = self._improved(usual)
                for path in paths:
                    cache.write_cut(path, cut.taken, trials, seconds)
            elif stored and self._is_usable(chosen := self._cuts.of(stored)):
                cut = chosen
        return cut, self._entries_of(cut)

    def _improved(self, cut: Cut) -> Cut:
        self._entries_of(cut)
        allowance = sum(map(self._effort, self._entries))  # The other options may together take as long again.
        changes = [(key, option) for key, options in cut.offered.items() for option in options[1:]]
        gains = {change: self._gain(cut, self._cuts.of(dict([change]))) for change in changes if not self._is_late()}
        for key, option in sorted(gains, key=gains.__getitem__, reverse=True):
            if gains[key, option] < _PROMISING or self._is_late():
                break
            if key in cut.taken:
                continue
            other = self._cuts.of({**cut.taken, key: option})
            if (effort := sum(map(self._effort, {*_workloads(other.groups)} - self._entries.keys()))) > allowance:
                continue
            allowance -= effort
            if self._is_usable(other) and self._is_faster(other, cut):
                cut = other
        return cut

    def _is_late(self) -> bool:
        return time.monotonic() > self._search.deadline

    def _predict(self, workload: Workload) -> float:
        """The seconds of the guide's likeliest kernel."""
        candidate = likeliest(guide := self._search.guide, State.start(workload, self._target))
        (log_seconds,), _ = guide.predict([analysis_of(candidate, self._target)])
        return float(np.exp(log_seconds)) / sum(sample.repeats for sample in workload.samples)

    def _effort(self, workload: Workload) -> float:
        """About the seconds of one of its trials."""
        return _BUILD_SECONDS + _CALLS_IN_A_TRIAL * self._predicted(workload)

    def _gain(self, cut: Cut, other: Cut) -> float:
        """The predicted share of the time that the other saves."""
        if sum(bool(group.reason) for group in other.groups) > sum(bool(group.reason) for group in cut.groups):
            return -math.inf
        before, after = (sum(map(self._predicted, _workloads(own.groups))) for own in (cut, other))
        return 1 - after / before if before else 0

    def _entries_of(self, cut: Cut) -> list[Entry]:
        """One for each of its workloads. Those that no earlier cut had are tuned now."""
        if fresh := [g for g in cut.groups if g.translation and g.translation.workload not in self._entries]:
            found = choose(fresh, functools.partial(self._constants, fresh), self._search)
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
