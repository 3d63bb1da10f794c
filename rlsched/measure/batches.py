"""Building, checking and timing a batch of kernels in one process, for training. Each kernel is loaded once."""

import contextlib
import math
import signal
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from rlsched import backends
from rlsched.backends.artifact import Artifact
from rlsched.errors import Error
from rlsched.ir.workload import Workload
from rlsched.lower import Pass
from rlsched.measure.builder import Builder, BuildService
from rlsched.measure.locks import exclusive_use, sharing_the_cpu
from rlsched.measure.runner import Runner, RunService
from rlsched.measure.stalls import Stalled
from rlsched.runtime.forks import end_threads
from rlsched.schedule import Schedule
from rlsched.targets import CpuTarget, Target
from rlsched.targets.threads import siblings_of

# A kernel beyond the first ratio to the fastest is timed once, and one beyond the second twice.
_HOPELESS, _CLOSE = 4.0, 1.7
_QUICK_SECONDS = 1e-3  # Such a kernel is timed twice all the same, as one disturbance can multiply its time.
# More rounds are timed for as long as they take under this share of the time that building took.
_MOST_ROUNDS, _TIMING_SHARE = 16, 0.12
_PATIENCE_SECONDS = 300  # Every other worker may be ahead in the queue for the device.
_MOST_LOADED_BYTES = 512 << 20
_BUILDING = 0.7  # the share of a batch's seconds


class Setup(NamedTuple):
    """What a user's `Builder`, `Runner` and passes ask for."""

    build_hooks: tuple[Any, Any] = (None, None)
    run_hooks: tuple[Any, Any, Any] = (None, None, None)
    flush_cache: bool = False
    build_timeout: float = 30
    run_timeout: float = 30
    passes: Sequence[tuple[int, Pass]] = ()

    @staticmethod
    def of(builder: Builder, runner: Runner, passes: Sequence[tuple[int, Pass]] = ()) -> "Setup":
        return Setup(builder.hooks, runner.hooks, runner.flush_cache, builder.timeout, runner.timeout, tuple(passes))


class Timing(NamedTuple):
    """Of the schedule at `position` in the batch."""

    position: int
    artifact: Artifact
    seconds: float


@contextlib.contextmanager
def _within(seconds: float) -> Iterator[None]:
    """The alarm ends the process, since nothing else stops a kernel that never returns."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class Batches:
    """A worker's measuring. It raises or dies at the first kernel that fails, and a `Session` then finds out which.

    Other workers go on beside the timing of a one-thread kernel, except on its own core. For any other they all wait.
    """

    def __init__(self, setup: Setup, cpu: int) -> None:
        self._setup, self._cpu, self._build = setup, cpu, BuildService(*setup.build_hooks)
        self._services: dict[Target, RunService] = {}

    def between_timings(self) -> contextlib.AbstractContextManager[None]:
        """For any work of a job but `measure`, so that it does not disturb another worker's timing."""
        return sharing_the_cpu([self._cpu], _PATIENCE_SECONDS)

    def measure(
        self,
        workload: Workload,
        target: Target,
        kernels: Iterable[Schedule | Artifact],
        known: Collection[str] = (),
        seconds: float = math.inf,
        least: int = 0,
        rounds: int = 3,
    ) -> list[Timing]:
        """Time the first `least` kernels, and as many others whose codes are not `known` as `seconds` allows.

        An artifact needs no building. On a CPU, the fast kernels are timed in `rounds` rounds or more. One whose every
        timing was disturbed has a `Stalled` time.
        """
        service, loaded = self._ready(workload, target), dict[str, tuple[int, Any]]()
        on_cpu = isinstance(target, CpuTarget)
        built, spent, nbytes, waiting = list[Artifact](), 0.0, 0, iter(kernels)
        while len(built) < least or (spent < _BUILDING * seconds and nbytes < _MOST_LOADED_BYTES):
            with self.between_timings():
                began = time.monotonic()
                if (kernel := next(waiting, None)) is None:
                    break
                if isinstance(kernel, Schedule):
                    with _within(self._setup.build_timeout):
                        kernel = self._build(kernel, target, self._setup.passes, {})
                if (code := kernel.digest) not in loaded and (len(built) < least or code not in known):
                    loaded[code] = len(built), backends.load(kernel, target) if on_cpu else kernel
                    nbytes += sum(kernel.folded) + sum(kernel.scratch)
                built.append(kernel)
                spent += time.monotonic() - began
        with self._device(target):
            service.restart()
            if not on_cpu:  # Copying and loading stall the other processes' work on a GPU, so they wait for this turn.
                service.place()
                loaded = {code: (n, backends.load(own, target)) for code, (n, own) in loaded.items()}
            runs, times = self._check(service, loaded, time.monotonic() + (1 - _BUILDING) * seconds, least)
            if on_cpu and times:  # A GPU's timings hardly vary.
                times = self._time_again(service, runs, times, rounds, time.monotonic() + _TIMING_SHARE * spent)
            if reason := service.bench.why_inputs_changed():
                raise Error(reason)
            if not on_cpu:  # The other workers need the device's memory.
                runs.clear()
                loaded.clear()
                service.forget()
        return [
            Timing(n, artifact, times[artifact.digest]) for n, artifact in enumerate(built) if artifact.digest in times
        ]

    def _ready(self, workload: Workload, target: Target) -> RunService:
        with self.between_timings():
            if target not in self._services:
                self._services = {target: RunService(target, self._setup.flush_cache, *self._setup.run_hooks)}
            (service := self._services[target]).prepare(workload)
            if isinstance(target, CpuTarget):
                service.place()
        return service

    @contextlib.contextmanager
    def _device(self, target: Target) -> Iterator[None]:
        cpus = siblings_of(self._cpu) if isinstance(target, CpuTarget) and target.threads == 1 else None
        with exclusive_use(target, cpus, _PATIENCE_SECONDS):
            yield
            end_threads()  # Idle threads spin for a while, on cores that other workers are about to use.

    def _check(
        self, service: RunService, loaded: dict[str, tuple[int, Any]], deadline: float, least: int
    ) -> tuple[dict[str, Callable[[], None]], dict[str, float]]:
        """By its code, a function that runs each kernel, and a first time."""
        runs: dict[str, Callable[[], None]] = {}
        times: dict[str, float] = {}
        for code, (position, executable) in loaded.items():
            if position >= least and time.monotonic() > deadline:
                break
            with _within(self._setup.run_timeout):
                service.bench.poison()
                runs[code] = service.first_run(executable)
                if reason := service.bench.why_outputs_wrong():
                    raise Error(reason)
                times[code] = service.turn(runs[code], _HOPELESS * min(times.values(), default=math.inf))
        return runs, times

    def _time_again(
        self,
        service: RunService,
        runs: dict[str, Callable[[], None]],
        first: dict[str, float],
        rounds: int,
        until: float,
    ) -> dict[str, float]:
        """The kernels take turns, and each round is scaled by how much it has drifted from the rounds before."""
        times, samples = dict(first), {code: [own] * (not isinstance(own, Stalled)) for code, own in first.items()}
        drifts = [1.0]
        while len(drifts) < rounds or (len(drifts) < _MOST_ROUNDS and time.monotonic() < until):
            best, fresh = min(times.values()), {}
            limit = max(_HOPELESS * best, _QUICK_SECONDS) if len(drifts) == 1 else _CLOSE * best
            for code in [code for code in runs if times[code] <= limit or not samples[code]][:: (-1) ** len(drifts)]:
                with _within(self._setup.run_timeout):
                    if not isinstance(seconds := service.turn(runs[code], math.inf), Stalled):
                        fresh[code] = seconds
            # The drift of a round with few kernels cannot be told from their noise.
            drifts.append(statistics.median([fresh[code] / times[code] for code in fresh]) if len(fresh) > 3 else 1.0)
            for code, seconds in fresh.items():
                samples[code].append(seconds / drifts[-1])
                times[code] = _typical(samples[code])
        usual = statistics.median(drifts)
        return {code: seconds * usual if samples[code] else seconds for code, seconds in times.items()}


def _typical(samples: Sequence[float]) -> float:
    """The mean without the slowest third. Beside busy neighbours it repeats better than the minimum or the median."""
    return statistics.geometric_mean(sorted(samples)[: math.ceil(2 * len(samples) / 3 - 0.5)])
