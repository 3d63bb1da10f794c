"""Timing kernels side by side: in many short rounds, with each round's drift taken out.

A neighbour on the same core can slow every kernel by a third, for a few milliseconds or for seconds. Kernels that take
short turns meet the same conditions, so their ratios within a round repeat far better than their times do.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rlsched.measure.stalls import Stalled

_PASSES = 2  # of estimating the rounds' drift and the kernels' times from each other
_USUAL = 1 / 3  # The quantile of the rounds' drift at which times are given, as neighbours only ever slow a kernel.


class Effort(NamedTuple):
    """Rounds beyond the `least` are taken until they have cost `seconds` for each kernel."""

    least: int
    most: int
    seconds: float = 0


def side_by_side(turns: Sequence[Callable[[], float]], effort: Effort, deadline: float = math.inf) -> list[float]:
    """Each turn times one kernel. None but the first starts after the deadline."""
    samples: list[list[float]] = [[] for _ in turns]
    enough = time.monotonic() + effort.seconds * len(turns)
    for count in range(effort.most):
        if count >= effort.least and time.monotonic() > enough:
            break
        for n in range(len(turns))[:: -1 if count % 2 else 1]:
            if time.monotonic() < deadline or not samples[0]:
                samples[n].append(turns[n]())
    return without_drift(samples)


def without_drift(samples: Sequence[Sequence[float]]) -> list[float]:
    """Each kernel's time, from its sample in each round. With no steady sample it is the shortest, or infinite."""
    logs = np.full((len(samples), max(map(len, samples), default=0)), np.nan)
    for row, own in zip(logs, samples, strict=True):
        row[: len(own)] = [np.nan if isinstance(seconds, Stalled) else math.log(seconds) for seconds in own]
    found = [min(own, default=math.inf) for own in samples]
    if not (is_steady := ~np.isnan(logs)).any():
        return found
    logs = logs[is_steady.any(1)][:, is_steady.any(0)]
    typical = np.nanmedian(logs, 1)
    for _ in range(_PASSES):
        drift = np.nanmedian(logs - typical[:, None], 0)
        typical = np.nanmedian(logs - drift, 1)
    for n, own in zip(np.flatnonzero(is_steady.any(1)), typical + np.quantile(drift, _USUAL), strict=True):
        found[n] = math.exp(own)
    return found
