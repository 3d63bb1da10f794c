"""Telling a slow kernel from one whose threads had to wait for a core, by Linux's count of that wait."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterable

# A thread that loses its core waits for a time slice. A shorter wait is only that of waking up.
_LEAST_SECONDS, _LEAST_SHARE = 5e-4, 0.25
_PATIENCE_SECONDS = 0.25


class Stalled(float):
    """Seconds that include a wait for a core, and so only an upper bound. They are never stored."""


def median(samples: Iterable[float]) -> float:
    """Of the samples that did not stall. If all did, the shortest."""
    samples = list(samples)
    steady = [sample for sample in samples if not isinstance(sample, Stalled)]
    return statistics.median(steady) if steady else min(samples)


def _waits() -> dict[str, float]:
    """For each thread of this process, the seconds for which it has been ready to run and had no core."""
    waits = {}
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/schedstat", "rb", buffering=0) as file:
            waits[thread] = int(file.read(64).split()[1]) / 1e9
    return waits


class Stopwatch:
    """Retakes a stalled sample, until such samples have cost `patience` seconds in all."""

    def __init__(self, patience: float = _PATIENCE_SECONDS) -> None:
        self._patience, self._waits = patience, _waits()

    def sample(self, run: Callable[[], object], calls: int = 1, before: Callable[[], None] = lambda: None) -> float:
        """The seconds of one call. `before` runs ahead of each attempt, and is not timed."""
        samples: list[float] = []
        while True:
            before()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            seconds = time.perf_counter() - start
            if not self._has_stalled(seconds):
                return seconds / calls
            samples.append(seconds / calls)
            if self._patience <= 0:
                return Stalled(min(samples))
            self._patience -= seconds

    def _has_stalled(self, seconds: float) -> bool:
        if seconds < _LEAST_SECONDS:
            return False
        before, self._waits = self._waits, _waits()
        longest = max((wait - before.get(thread, 0) for thread, wait in self._waits.items()), default=0)
        return longest > max(_LEAST_SECONDS, _LEAST_SHARE * seconds)
