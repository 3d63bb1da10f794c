"""The builder: schedules to machine code, in worker processes."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rlsched import backends
from rlsched.backends.artifact import Artifact
from rlsched.errors import Error
from rlsched.lower import Pass
from rlsched.measure.fingerprint import fingerprint
from rlsched.measure.locks import one_thread_at_a_time, sharing_the_cpu
from rlsched.measure.pool import Failure, Worker, check_options, run_all
from rlsched.schedule import Schedule
from rlsched.targets import Target
from rlsched.targets.threads import process_count

Constants = Mapping[str, np.ndarray]
BuildHook = Callable[[Schedule, Target, Constants], Artifact]
ExportHook = Callable[[Artifact], Artifact]

# Compilers leak a little with each build.
_BUILDS_PER_WORKER = 2000


class BuildService:
    role = "build"

    def __init__(self, build: BuildHook | None, export: ExportHook | None) -> None:
        self.build, self.export = build, export

    def __call__(
        self, schedule: Schedule, target: Target, passes: Sequence[tuple[int, Pass]], constants: Constants
    ) -> Artifact:
        artifact = self.build(schedule, target, constants) if self.build else backends.build(schedule, target, passes)
        artifact = self.export(artifact) if self.export else artifact
        if not isinstance(artifact, Artifact):
            raise Error(f"a hook returned {type(artifact).__name__}; it must return what rlsched.backends.build does")
        return artifact


class Builder:
    """Builds on `workers` processes, by default one for each CPU, giving each build `timeout` seconds.

    `build(schedule, target, constants)` replaces `rlsched.backends.build`; `constants` holds the values of the
    constant inputs by name, where the caller gave any. `export(artifact)` sees each result, and returns it.
    """

    def __init__(
        self,
        *,
        workers: int | None = None,
        timeout: float = 30.0,
        build: BuildHook | None = None,
        export: ExportHook | None = None,
    ) -> None:
        check_options("builder", timeout, build=build, export=export)
        if workers is not None and not (isinstance(workers, int) and workers >= 1):
            raise Error(f"a builder cannot have workers={workers!r}; give a whole number, 1 or more")
        self.workers, self.timeout = workers or process_count(), timeout
        self.hooks = (build, export)
        self._pool: list[Worker] = []
        # The import path that the running workers started with, and the fingerprint of the passes that they loaded.
        self._path, self._passes = list(sys.path), ""

    def _start(self) -> Worker:
        # Turn OpenMP's binding off, or a hook that imports torch would pin every worker to the same core.
        environment = {"OPENBLAS_NUM_THREADS": "1", "OMP_PROC_BIND": "false"}
        return Worker("build", functools.partial(BuildService, *self.hooks), environment)

    @one_thread_at_a_time()
    def warm_up(self, count: int) -> None:
        """Start enough workers for `count` builds at once, without waiting for them."""
        self._pool += [self._start() for _ in range(min(self.workers, count) - len(self._pool))]

    @one_thread_at_a_time()
    def build(
        self,
        schedules: Sequence[Schedule],
        target: Target,
        passes: Sequence[tuple[int, Pass]] = (),
        constants: Constants | None = None,
    ) -> list[Artifact | Failure]:
        """A result for each schedule, in order. One failure never stops the others."""
        if passes:
            self._expect(passes)
        self.warm_up(len(schedules))
        for worker in self._pool:
            if worker.served >= _BUILDS_PER_WORKER:
                worker.stop()
        sent = dict(constants or {}) if self.hooks[0] else {}
        with sharing_the_cpu():
            return run_all(self._pool, self._start, [(s, target, passes, sent) for s in schedules], self.timeout)

    def validate_passes(self, passes: Sequence[tuple[int, Pass]]) -> None:
        if passes and self.hooks[0]:
            raise Error("a build hook does its own lowering; give the passes to rlsched.backends.build inside it")

    def _expect(self, passes: Sequence[tuple[int, Pass]]) -> None:
        """Restart the workers if the passes or the import path have changed.

        Workers import a pass by name, so old ones might not find it, or might run it as it was before an edit.
        """
        self.validate_passes(passes)
        digest = fingerprint(*passes)
        if self._path != sys.path or self._passes not in ("", digest):
            self.close()
        self._passes = digest

    @one_thread_at_a_time()
    def close(self) -> None:
        self._path, self._passes = list(sys.path), ""
        while self._pool:
            self._pool.pop().stop()
