"""A worker process pinned to each CPU, for training's collecting and rollouts."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import wait
from typing import Any, TypeVar

from rlsched.measure.batches import Batches, Setup
from rlsched.measure.pool import ATTEMPTS, Failure, Worker, was_killed
from rlsched.targets import CudaTarget, Target
from rlsched.targets.threads import openmp, process_count, siblings_of, usable_cpus

Request = TypeVar("Request")
# A job is a function of a worker's `Batches` and one request. It must be importable, or small enough to pickle.
Job = Callable[[Batches, Request], Any]
_JOB_SECONDS = 3600  # Builds and runs have timeouts of their own, and a reference result can be slow.
_JOBS_PER_WORKER = 400  # Compilers leak a little with each build.
# Each worker's CUDA context takes about half a gigabyte, and devices with more multiprocessors have more memory.
_MULTIPROCESSORS_PER_WORKER = 8


class _Service:
    role = "collect"

    def __init__(self, setup: Setup, cpu: int) -> None:
        openmp()  # It pins this thread to the first of its places.
        self._batches = Batches(setup, cpu)

    def __call__(self, job: Job[Any], request: Any) -> Any:
        return job(self._batches, request)


def _cores_first(cpus: Iterable[int]) -> list[int]:
    """One CPU of each physical core, and then their siblings."""
    first: dict[frozenset[int], int] = {}
    return sorted(cpus, key=lambda cpu: first.setdefault(siblings_of(cpu), cpu) != cpu)


class Cores:
    """`workers` processes, by default one for each CPU. They start when they are first needed.

    Pools that share a machine are kept on different CPUs by their `number`.
    """

    def __init__(self, setup: Setup, workers: int | None = None, number: int = 0) -> None:
        cpus, count = _cores_first(sorted(usable_cpus())), workers or process_count()
        self._setup, self._cpus = setup, cpus[number * count % len(cpus) :][:count]
        self.workers = len(self._cpus)
        self._pool: dict[int, Worker] = {}

    def warm_up(self) -> None:
        for cpu in self._cpus:
            self._worker(cpu)

    def _worker(self, cpu: int) -> Worker:
        if not (worker := self._pool.get(cpu)) or not worker.is_alive:
            places = ",".join(f"{{{own}}}" for own in _cores_first([cpu, *sorted(usable_cpus() - {cpu})]))
            environment = {"OMP_PROC_BIND": "close", "OMP_PLACES": places, "OPENBLAS_NUM_THREADS": "1"}
            worker = self._pool[cpu] = Worker("collect", functools.partial(_Service, self._setup, cpu), environment)
        return worker

    def map(
        self, job: Job[Request], requests: Iterable[Request], target: Target | None = None
    ) -> Iterator[tuple[Request, Any]]:
        """Each request with its result or `Failure`, as they finish. One is drawn only when a worker is free for it.

        `target` is what the job measures on, if anything.
        """
        waiting, busy = iter(requests), dict[int, tuple[Request, float, int]]()
        most = -(-target.multiprocessors // _MULTIPROCESSORS_PER_WORKER) if isinstance(target, CudaTarget) else None
        cpus = self._cpus[:most]

        def send(cpu: int, request: Request, attempt: int) -> None:
            busy[cpu] = request, time.monotonic() + _JOB_SECONDS, attempt
            self._worker(cpu).send(job, request)

        try:
            while True:
                for cpu, request in zip([cpu for cpu in cpus if cpu not in busy], waiting, strict=False):
                    send(cpu, request, 1)
                if not busy:
                    return
                cpu = min(busy, key=lambda own: busy[own][1])
                ready = wait([self._pool[own].connection for own in busy], max(0.0, busy[cpu][1] - time.monotonic()))
                cpu = next((own for own in busy if self._pool[own].connection in ready), cpu)
                result, (request, _, attempt) = (worker := self._pool[cpu]).receive(0), busy.pop(cpu)
                if isinstance(result, Failure) or (target and worker.served >= _JOBS_PER_WORKER):
                    worker.stop()  # A kernel that failed may have damaged its memory.
                if was_killed(result) and attempt < ATTEMPTS:
                    send(cpu, request, attempt + 1)
                else:
                    yield request, result
        finally:
            for cpu in busy:  # After an interrupt, a late answer would be mistaken for the next request's.
                self._pool[cpu].stop()

    def run_all(self, job: Job[Request], requests: list[Request], target: Target | None = None) -> list[Any]:
        """The results in the requests' order. The requests must be distinct objects."""
        results = {id(request): result for request, result in self.map(job, requests, target)}
        return [results[id(request)] for request in requests]

    def close(self) -> None:
        while self._pool:
            self._pool.popitem()[1].stop()
