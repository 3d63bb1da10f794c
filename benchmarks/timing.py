"""Side-by-side timing, for a machine whose speed drifts from one second to the next."""

import contextlib
import math
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence


def side_by_side(
    calls: Sequence[Callable[[], object]], rounds: int = 15, seconds: float = 0.01, pause: float = 0
) -> list[list[float]]:
    """For each call, its median seconds in each of several alternating rounds.

    `pause` lets one call's thread pool stop spinning before the next, which then gets time to wake its own.
    """
    results: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, results, strict=True):
            time.sleep(pause)
            awake = time.perf_counter() + pause / 6
            call()
            while time.perf_counter() < awake:
                call()
            samples, end = [], time.perf_counter() + seconds
            while (start := time.perf_counter()) < end or len(samples) < 3:
                call()
                samples.append(time.perf_counter() - start)
            own.append(statistics.median(samples))
    return results


@contextlib.contextmanager
def own_core() -> Iterator[None]:
    """Keep every other thread off the calling thread's core.

    A pool thread that wakes there spins for milliseconds, and delays the caller.
    """
    cores = sorted(os.sched_getaffinity(0))

    def place(mine: list[int], others: list[int]) -> None:
        for thread in map(int, os.listdir("/proc/self/task")):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, mine if thread == threading.get_native_id() else others)

    place(cores[:1], cores[1:] or cores)
    try:
        yield
    finally:
        place(cores, cores)


def speed_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(theirs) / statistics.median(ours)


def geometric_mean(ratios: Iterable[float]) -> float:
    return math.exp(statistics.mean(map(math.log, ratios)))
