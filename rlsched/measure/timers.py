"""Timers. Each is called with a function that runs the kernel once, and returns samples of its seconds."""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rlsched.backends.cpu.peak import FmaLoop
from rlsched.measure.stalls import Stalled, Stopwatch
from rlsched.targets import CpuTarget

_SAMPLES = 5


@dataclass
class ColdRun:
    """A run whose `parts` each follow an eviction from the caches, which is not timed."""

    parts: Sequence[Callable[[], None]]
    evict: Callable[[], None]

    def __call__(self) -> None:
        for part in self.parts:
            part()


class CpuTimer:
    """Runs a fixed probe between samples, and retakes a sample if a probe next to it ran slow."""

    _SAMPLE_SECONDS, _TOTAL_SECONDS, _SLOW_SECONDS = 2e-4, 3e-3, 4e-3
    _PROBE_STEPS, _DRIFT, _PATIENCE = 15_000, 1.15, 3
    _LONG_SECONDS = 0.02  # Such a call warms its own caches, and outlasts what the probe could show.
    _COLD_CALLS = 4  # in a sample. An eviction can take far longer than the call.

    def __init__(self, target: CpuTarget) -> None:
        self._probe = FmaLoop(target)
        self._recent: collections.deque[float] = collections.deque(maxlen=400)
        self.restart()

    def restart(self) -> None:
        """Reset the time allowed for retaking stalled samples. Call this before each request."""
        self._stopwatch = Stopwatch()

    def _sample(self, run: Callable[[], None], calls: int) -> float:
        if not isinstance(run, ColdRun):
            return self._stopwatch.sample(run, calls)
        times = [self._stopwatch.sample(part, 1, run.evict) for part in [*run.parts] * min(calls, self._COLD_CALLS)]
        seconds = sum(times) * len(run.parts) / len(times)
        return Stalled(seconds) if any(isinstance(own, Stalled) for own in times) else seconds

    def _is_quiet(self) -> bool:
        self._recent.append(seconds := self._probe.seconds(self._PROBE_STEPS))
        return seconds <= self._DRIFT * sorted(self._recent)[len(self._recent) // 5]

    def warm(self, run: Callable[[], None]) -> float:
        """One sample, after a call that warms the caches."""
        if (first := self._sample(run, 1)) > self._LONG_SECONDS:
            return first
        return self._sample(run, max(1, round(self._SAMPLE_SECONDS / first)))

    def shortest(self, run: Callable[[], None], cutoff: float) -> float:
        """Of two samples, the first of which also warms the caches. One is enough of a slow kernel."""
        if (first := self._sample(run, 1)) > max(cutoff, 1e-3) or first > self._SLOW_SECONDS:
            return first
        second = self._sample(run, max(1, round(self._SAMPLE_SECONDS / first)))
        return min(first, second, key=lambda seconds: (isinstance(seconds, Stalled), seconds))

    def __call__(self, run: Callable[[], None], cutoff: float) -> list[float]:
        """Gives up early on a kernel that takes longer than `cutoff`."""
        sample = functools.partial(self._sample, run)
        first = sample(1)
        if first > cutoff and (first := min(first, sample(1))) > cutoff:
            return [first]
        if first > self._LONG_SECONDS:
            return [first, sample(1)]
        calls = max(1, round(self._SAMPLE_SECONDS / first))
        wanted = max(_SAMPLES, round(self._TOTAL_SECONDS / (first * calls)))
        quiet: list[float] = []
        every: list[float] = []
        before = self._is_quiet()
        while len(quiet) < wanted and len(every) < self._PATIENCE * wanted:
            every.append(sample(calls))
            after = self._is_quiet()
            quiet += every[-1:] * (before and after)
            before = after
        return quiet if len(quiet) >= 3 else every


class CudaTimer:
    """Events around a captured graph of launches, which leaves out the gaps that Python puts between them.

    With `flush_cache`, each sample is one run, after the L2 cache has been overwritten.
    """

    _SAMPLE_SECONDS, _MOST_CALLS = 3e-4, 100

    def __init__(self, flush_cache: bool) -> None:
        import cupy

        self._cupy = cupy
        self._flush = cupy.empty(2 * cupy.cuda.Device().attributes["L2CacheSize"], "uint8") if flush_cache else None

    def __call__(self, run: Callable[[], None], cutoff: float) -> list[float]:
        cuda = self._cupy.cuda
        stream = cuda.get_current_stream()

        def samples(calls: int, count: int) -> list[float]:
            stream.begin_capture()
            try:
                for _ in range(calls):
                    run()
            finally:
                graph = stream.end_capture()
            graph.launch(stream)  # The first launch uploads it.
            marks = [(cuda.Event(), cuda.Event()) for _ in range(count)]
            for start, end in marks:
                if self._flush is not None:
                    self._flush.fill(0)
                start.record(stream)
                graph.launch(stream)
                end.record(stream)
            stream.synchronize()
            return [cuda.get_elapsed_time(start, end) / 1e3 / calls for start, end in marks]

        first = min(samples(1, 3))  # A stall of the host between two launches counts as the kernel's time.
        if first > max(cutoff, self._SAMPLE_SECONDS):
            return [first]
        calls = 1 if self._flush is not None else min(self._MOST_CALLS, max(1, round(self._SAMPLE_SECONDS / first)))
        return samples(calls, _SAMPLES)
