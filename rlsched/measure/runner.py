"""The runner: checks and times built kernels, one at a time, in a worker process."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rlsched import backends
from rlsched.backends import cpu, cuda
from rlsched.backends.artifact import Artifact
from rlsched.backends.cpu.eviction import Evictor, can_evict
from rlsched.errors import Error
from rlsched.ir.ranges import Sample, large_checks
from rlsched.ir.workload import Workload
from rlsched.measure.benches import AllocateHook, Benches, Case, cases_of, usual_cases
from rlsched.measure.locks import exclusive_use, one_thread_at_a_time, sharing_the_cpu
from rlsched.measure.pool import ATTEMPTS, Failure, Worker, check_options, was_killed
from rlsched.measure.rounds import Effort, side_by_side
from rlsched.measure.stalls import median
from rlsched.measure.timers import ColdRun, CpuTimer, CudaTimer
from rlsched.targets import CpuTarget, Target

EvaluateHook = Callable[[Callable[[], None]], Sequence[float]]
CleanupHook = Callable[[], None]

_REFERENCE_SECONDS, _TOP_TIMEOUTS = 1800, 10
_UNWANTED_SECONDS = 1  # How long to wait for a reference that is no longer needed. After that, a new worker is quicker.
_BRIEF, _THOROUGH = Effort(4, 16, 5e-3), Effort(10, 64, 0.02)
_WHOLE_TIMINGS = Effort(5, 5)  # A GPU's timer and a user's hook take several samples in each turn.
# Training returns to the same workloads, so their arrays are kept up to this many bytes.
_KEPT_BYTES = {"cpu": 512 << 20, "cuda": 2 << 30}
# An idle GPU worker is stopped, since the user's model needs its memory. Builds may be under way after `prepare`.
_IDLE_SECONDS, _IDLE_PREPARED_SECONDS = 5, 120
# An idle CPU worker is stopped only if it is large, and late enough to keep its references through a round of learning.
_IDLE_CPU_SECONDS, _LARGE_BYTES = 30, 320 << 20
_DEVICES_UNAVAILABLE = 46  # in cudaError_t


class RunService:
    role = "run"

    def __init__(
        self,
        target: Target,
        flush_cache: bool,
        allocate: AllocateHook | None,
        evaluate: EvaluateHook | None,
        cleanup: CleanupHook | None,
    ) -> None:
        self.target, self.allocate, self.evaluate, self.cleanup = target, allocate, evaluate, cleanup
        self.benches: dict[str, Benches] = {}
        self.data: list[Case] | None = None
        self.xp: Any = np
        self.may_sample = target.kind == "cpu"  # On a GPU, a race between threads can spoil any one element.
        self.evictor = Evictor(target) if flush_cache and isinstance(target, CpuTarget) else None
        if isinstance(target, CpuTarget):
            self.timer: CpuTimer | CudaTimer = CpuTimer(target)
        else:
            import cupy

            try:
                cupy.cuda.Device(target.device).use()
                self.stream = cupy.cuda.Stream(non_blocking=True).use()  # The default stream cannot be captured.
            except RuntimeError as error:
                if getattr(error, "status", None) != _DEVICES_UNAVAILABLE:
                    raise
                raise Error(
                    f"{target} admits one process at a time and has one, but kernels are checked in a second; start "
                    "CUDA's Multi-Process Service (MPS), or tune from a process that holds no CUDA tensors"
                ) from error
            self.xp, self.timer = cupy, CudaTimer(flush_cache)

    def __call__(self, method: str, *arguments: Any) -> Any:
        self.restart()
        return getattr(self, method)(*arguments)

    def restart(self) -> None:
        if isinstance(self.timer, CpuTimer):
            self.timer.restart()

    def prepare(self, workload: Workload) -> None:
        """Compute the inputs and the reference on the host, which needs no lock on the device."""
        self.workload, self.data = workload, None
        if workload.key not in self.benches:
            self.data = usual_cases(workload, self.allocate, self.may_sample)

    def place(self) -> None:
        """Put the prepared workload's arrays on the device."""
        key = self.workload.key
        if self.data:
            while sum(kept.nbytes for kept in self.benches.values()) > _KEPT_BYTES[self.target.kind]:
                del self.benches[next(iter(self.benches))]
            self.benches[key], self.data = Benches(self.workload, self.data, self.xp), None
            if self.xp is not np:
                # Run the check once now: CuPy takes seconds to compile it, which must not count against a candidate.
                self.benches[key].why_wrong()
        self.bench = self.benches[key] = self.benches.pop(key)
        if self.xp is not np:
            self.xp.get_default_memory_pool().free_all_blocks()

    def forget(self) -> None:
        """Give back the memory of a GPU's arrays."""
        del self.bench
        self.benches.clear()
        self.xp.get_default_memory_pool().free_all_blocks()

    def _load(self, artifact: Artifact) -> Callable[[], None]:
        return self.first_run(backends.load(artifact, self.target))

    def first_run(self, executable: backends.Executable, bench: Benches | None = None) -> Callable[[], None]:
        """Run a kernel on poisoned memory, once for each case. Returns a function that makes the calls to time."""
        bench, executable.poisons = bench or self.bench, True
        executable.setup(bench.calls[0])
        for call in bench.calls:
            executable.run(call)
        executable.poisons = False
        run = executable.for_timing() if isinstance(executable, cuda.Executable) else executable.run
        if self.evictor and isinstance(executable, cpu.Executable):
            evict = functools.partial(self.evictor, [*bench.constants, *executable.folded[0]])
            return ColdRun([_in_turn(run, calls) for calls in bench.timed], evict)
        return _in_turn(run, [call for calls in bench.timed for call in calls])

    def _why_wrong_at_the_top(self, artifact: Artifact) -> str | None:
        for sizes in large_checks(self.workload):
            bench = Benches(
                self.workload, cases_of(self.workload, [Sample(sizes, 0)], self.allocate, self.may_sample), self.xp
            )
            bench.poison()
            self.first_run(backends.load(artifact, self.target), bench)
            if reason := bench.why_wrong():
                return reason
        return None

    def _time(self, run: Callable[[], None], cutoff: float) -> float:
        if not self.evaluate:
            return median(self.timer(run, cutoff))
        samples = np.asarray(given := self.evaluate(run), float)
        if not (samples.size and ((samples > 0) & (samples < math.inf)).all()):
            raise Error(f"the evaluate hook returned {given!r}; it must return a list of positive seconds")
        return float(np.median(samples))

    def turn(self, run: Callable[[], None], cutoff: float) -> float:
        """One of the several short timings that a kernel gets in a batch."""
        try:
            is_brief = isinstance(self.timer, CpuTimer) and not self.evaluate
            return self.timer.shortest(run, cutoff) if is_brief else self._time(run, cutoff)  # type: ignore[union-attr]
        finally:
            if self.cleanup:
                self.cleanup()

    def measure(self, artifact: Artifact, cutoff: float | None) -> float | Failure | None:
        try:
            self.bench.poison()
            run = self._load(artifact)
            if reason := self.bench.why_wrong() or (cutoff is None and self._why_wrong_at_the_top(artifact)):
                return Failure("wrong result", reason)
            return None if cutoff is None else self._time(run, cutoff)
        finally:
            if self.cleanup:
                self.cleanup()

    def compare(self, artifacts: Sequence[Artifact], brief: bool, seconds: float) -> list[float]:
        deadline = time.monotonic() + seconds
        turn: Callable[[Callable[[], None]], float]
        if isinstance(self.timer, CpuTimer) and not self.evaluate:
            turn, effort = self.timer.warm, _BRIEF if brief else _THOROUGH
        else:
            turn, effort = functools.partial(self._time, cutoff=math.inf), _WHOLE_TIMINGS
        try:
            return side_by_side([functools.partial(turn, self._load(own)) for own in artifacts], effort, deadline)
        finally:
            if self.cleanup:
                self.cleanup()


def _in_turn(run: Callable[[list[int]], None], calls: Sequence[list[int]]) -> Callable[[], None]:
    def run_all() -> None:
        for call in calls:
            run(call)

    return functools.partial(run, calls[0]) if len(calls) == 1 else run_all


class Runner:
    """Gives each kernel `timeout` seconds. Its worker is replaced after any failure, as memory may be damaged.

    `allocate(workload)` supplies the NumPy inputs, `evaluate(run)` returns samples of the seconds that `run()`
    takes, and `cleanup()` follows every kernel. `flush_cache` times a GPU kernel with a cold L2 cache, and a CPU
    kernel with its constants in main memory.
    """

    def __init__(
        self,
        *,
        timeout: float = 30.0,
        flush_cache: bool = False,
        allocate: AllocateHook | None = None,
        evaluate: EvaluateHook | None = None,
        cleanup: CleanupHook | None = None,
    ) -> None:
        check_options("runner", timeout, allocate=allocate, evaluate=evaluate, cleanup=cleanup)
        self.timeout, self.flush_cache, self.hooks = timeout, flush_cache, (allocate, evaluate, cleanup)
        self._worker: Worker | None = None
        self._target: Target | None = None
        self._workload: str | None = None
        self._is_preparing = False

    def validate_target(self, target: Target) -> None:
        if self.flush_cache and isinstance(target, CpuTarget) and not can_evict(target):
            raise Error("flush_cache is for GPUs and x86; on this CPU, flush in an evaluate hook")

    @one_thread_at_a_time()
    def warm_up(self, target: Target) -> Worker:
        """Start the worker, without waiting for it."""
        backends.require_device(target)
        self.validate_target(target)
        self._stop_when_idle(None)
        if self._worker is None or not self._worker.is_alive or target != self._target:
            self.close()
            # Pinned threads never share a core, and no BLAS pool is left spinning beside them.
            pinned = {"OMP_PROC_BIND": "spread", "OMP_PLACES": "cores", "OPENBLAS_NUM_THREADS": "1"}
            make = functools.partial(RunService, target, self.flush_cache, *self.hooks)
            self._worker, self._target = Worker("run", make, pinned if target.kind == "cpu" else {}), target
        if not isinstance(target, CpuTarget):
            self._stop_when_idle(_IDLE_PREPARED_SECONDS)
        return self._worker

    def _stop_when_idle(self, seconds: float | None) -> None:
        if self._worker:
            self._worker.stop_after(seconds)

    @one_thread_at_a_time()
    def prepare(self, workload: Workload, target: Target) -> Worker:
        """Start computing the reference without waiting for it, so that builds can go on meanwhile."""
        with self._in_step():
            self._stop_when_idle(None)
            if self._worker and self._worker.is_alive and self._is_preparing and self._workload != workload.key:
                self._answer(self._worker, _UNWANTED_SECONDS)
                self._is_preparing = False
            worker = self.warm_up(target)
            if self._workload != workload.key:
                worker.send("prepare", workload)
                self._workload, self._is_preparing = workload.key, True
            self._stop_when_idle(_IDLE_PREPARED_SECONDS if self._is_preparing or self._is_costly() else None)
        return worker

    @one_thread_at_a_time()
    def await_reference(self, workload: Workload, target: Target, seconds: float) -> bool:
        """Whether the reference is ready within `seconds`. If it is not, its worker is stopped."""
        worker = self.prepare(workload, target)
        self._stop_when_idle(None)
        with self._in_step():
            if self._is_preparing and not worker.connection.poll(min(max(0, seconds), _REFERENCE_SECONDS)):
                self.close()
                return False
        self._stop_when_idle(_IDLE_PREPARED_SECONDS)
        return True

    def _is_costly(self) -> bool:
        """Whether an idle worker would keep memory that the user needs."""
        is_large = self._worker is not None and self._worker.resident_bytes > _LARGE_BYTES
        return is_large or not isinstance(self._target, CpuTarget)

    @one_thread_at_a_time()
    def release(self) -> None:
        """At the end of a search, give back a large CPU worker's memory at once."""
        if isinstance(self._target, CpuTarget):
            self._stop_when_idle(None)
            if self._is_preparing or self._is_costly():
                self.close()

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        """Stop the worker on any exception. After Ctrl-C, a late answer would be mistaken for the next request's."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _answer(self, worker: Worker, timeout: float) -> Any:
        if isinstance(answer := worker.receive(timeout), Failure):
            self.close()
        return answer

    @one_thread_at_a_time()
    def _ask(self, workload: Workload, target: Target, timeout: float, *request: Any, times: bool = True) -> Any:
        for _ in range(ATTEMPTS):
            turn = exclusive_use(target) if times or not isinstance(target, CpuTarget) else sharing_the_cpu()
            unprepared, answer = self._attempt(self.prepare(workload, target), turn, timeout, request)
            if not was_killed(unprepared or answer):
                break
        if unprepared:
            raise Error(f"the inputs and the reference result could not be made: {unprepared.message}")
        if self._is_costly():
            self._stop_when_idle(_IDLE_CPU_SECONDS if isinstance(target, CpuTarget) else _IDLE_SECONDS)
        return answer

    def _attempt(
        self, worker: Worker, turn: contextlib.AbstractContextManager[None], timeout: float, request: Sequence[Any]
    ) -> tuple[Failure | None, Any]:
        """The failure to prepare the workload, if any, and otherwise the worker's answer to the request."""
        with self._in_step():
            self._stop_when_idle(None)
            is_new, self._is_preparing = self._is_preparing, False
            if is_new and (failure := self._answer(worker, _REFERENCE_SECONDS)):
                return failure, None
            with turn:
                if is_new:
                    worker.send("place")
                    if failure := self._answer(worker, _REFERENCE_SECONDS):
                        return failure, None
                worker.send(*request)
                return None, self._answer(worker, timeout)

    def expect(self, artifacts: Sequence[Artifact], workload: Workload, target: Target, cutoff: float) -> None:
        """Announce exactly which kernels will be run next, so that a runner with several devices can start on them."""

    def check(self, artifact: Artifact, workload: Workload, target: Target) -> Failure | None:
        """Of a range, this also checks the high end, and has to compute that reference."""
        timeout = self.timeout * (_TOP_TIMEOUTS if workload.symbols else 1)
        return self._ask(workload, target, timeout, "measure", artifact, None, times=False)

    def run(self, artifact: Artifact, workload: Workload, target: Target, cutoff: float = math.inf) -> float | Failure:
        """Seconds for one call, if the result is right. A kernel slower than `cutoff` is timed only roughly.

        The time is a `Stalled` if other work on the cores disturbed every sample.
        """
        return self._ask(workload, target, self.timeout, "measure", artifact, cutoff)

    def compare(
        self,
        artifacts: Sequence[Artifact],
        workload: Workload,
        target: Target,
        brief: bool = False,
        seconds: float = math.inf,
    ) -> list[float] | Failure:
        """Time checked kernels in alternating rounds, so that a change in the machine's speed affects all alike.

        No timing but the first starts after `seconds`, and a kernel that was never timed gets an infinite time.
        """
        timeout = min(self.timeout * _WHOLE_TIMINGS.most * len(artifacts), max(0, seconds) + self.timeout)
        return self._ask(workload, target, timeout, "compare", artifacts, brief, seconds)

    @one_thread_at_a_time()
    def close(self) -> None:
        if self._worker:
            self._worker.stop_after(None)
            self._worker.stop()
        self._worker, self._workload, self._is_preparing = None, None, False
