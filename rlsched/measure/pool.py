"""Long-lived worker processes, replaced after a crash or a hang.

They start through `subprocess`, so they work without a `__main__` guard and inside daemonic processes.
"""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import IO, Any, NamedTuple

import cloudpickle

from rlsched.errors import Error
from rlsched.ir.collection import without_collection
from rlsched.targets.threads import usable_cpus

_START_SECONDS = 120
_LONGEST_SECONDS = 36_000
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_LACK_OF_MEMORY = ("MemoryError", "out of memory", "bad_alloc", "Cannot allocate memory")
ATTEMPTS = 3  # How often a request is tried when its worker is killed from outside.
_STEPS: ContextVar[Iterator[None]] = ContextVar("steps")


class Failure(NamedTuple):
    """`kind` is "build error", "build timeout", "build crash", the same with "run", or "wrong result"."""

    kind: str
    message: str

    @property
    def was_killed(self) -> bool:
        """Whether the worker was killed from outside: by a user, or by Linux for lack of memory."""
        return self.message.startswith(tuple(f"the worker died: {signal.strsignal(own)}." for own in _FROM_OUTSIDE))

    @property
    def may_pass(self) -> bool:
        """Whether the cause may be the machine's state or the caller's timeout, and not the kernel."""
        return self.was_killed or self.kind.endswith("timeout") or any(own in self.message for own in _LACK_OF_MEMORY)


def was_killed(answer: Any) -> bool:
    return isinstance(answer, Failure) and answer.was_killed


def check_options(role: str, timeout: Any, **hooks: Any) -> None:
    if not (isinstance(timeout, int | float) and 0 < timeout <= _LONGEST_SECONDS):
        raise Error(f"a {role} cannot have timeout={timeout!r}; give seconds, above 0 and at most {_LONGEST_SECONDS}")
    for name, hook in hooks.items():
        if hook is not None and not callable(hook):
            raise Error(f"a {role} cannot have {name}={hook!r}; give a function, or None")


def _end(process: subprocess.Popen[bytes], log: IO[bytes], owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave its parent's workers alone.
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                # Kill the group, which includes any compiler that a hook started.
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        log.close()


def _let_go() -> None:
    """Close a forked child's copies of the workers' sockets.

    A worker ends when its socket closes, so an open copy would keep it alive after the parent dies.
    """
    for worker in _WORKERS:
        worker.connection.close()
        worker.stop()


_WORKERS: "weakref.WeakSet[Worker]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_let_go)


class Worker:
    """A process that builds one service with `make()`, and then calls it for each request."""

    def __init__(self, role: str, make: Callable[[], Callable[..., Any]], environment: Mapping[str, str]) -> None:
        self.role, self.served, self._is_ready = role, 0, False
        try:
            recipe = cloudpickle.dumps(make)
        except Exception as error:
            raise Error(f"a {role} hook cannot be sent to a worker ({error}); give a plain function") from error
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, so that Ctrl-C reaches the caller alone.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rlsched.measure.serve", str(theirs.fileno()), *map(str, usable_cpus())],
                env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stderr=self._log,
                stdout=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.connection = Connection(ours.detach())
        self.stop = weakref.finalize(self, _end, self.process, self._log, os.getpid())
        self._death: Failure | None = None
        self._alarm: threading.Timer | None = None
        _WORKERS.add(self)
        self._post(recipe)

    def stop_after(self, seconds: float | None) -> None:
        """Stop the worker after `seconds`, replacing any earlier timer.

        None cancels it, unless it has already fired.
        """
        if alarm := self._alarm:
            alarm.cancel()
            alarm.join()
        self._alarm = None if seconds is None else threading.Timer(seconds, self.stop)
        if self._alarm:
            self._alarm.daemon = True
            self._alarm.start()

    def send(self, *request: Any) -> None:
        """Send a request, after waiting for the process to start so that start-up counts against no timeout."""
        if not self._is_ready:
            if was_killed(greeting := self.receive(_START_SECONDS)):
                return  # The next `receive` reports it.
            if isinstance(greeting, Failure):
                self.stop()
                raise Error(f"a {self.role} worker could not start: {greeting.message}")
            self._is_ready = True
        self.served += 1
        self._post(cloudpickle.dumps(request))

    def _post(self, message: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # The worker has died, which the next `receive` reports.
            self.connection.send_bytes(message)

    def receive(self, timeout: float) -> Any:
        if self._death:
            return self._death
        try:
            if self.connection.poll(min(max(0.0, timeout), _LONGEST_SECONDS)):
                return self.connection.recv()
        except (EOFError, OSError):
            code = self.process.wait()
            self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - 600))
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            said = self._log.read().decode(errors="replace").strip()
            self.stop()
            self._death = Failure(f"{self.role} crash", f"the worker died: {cause}. {said}".strip())
            return self._death
        self.stop()
        return Failure(f"{self.role} timeout", "it did not finish in time, and its worker was replaced")

    @property
    def is_alive(self) -> bool:
        return self.stop.alive and self.process.poll() is None

    @property
    def resident_bytes(self) -> int:
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1] if self.is_alive else 0
        return int(pages) * os.sysconf("SC_PAGE_SIZE")


@contextlib.contextmanager
def while_waiting(steps: Iterable[None]) -> Iterator[None]:
    """Inside, this thread takes the steps one by one in place of waiting for workers. Each must be short."""
    token = _STEPS.set(iter(steps))
    try:
        yield
    finally:
        _STEPS.reset(token)


def work_until(is_done: Callable[[], object]) -> None:
    """Take the steps of `while_waiting` until something is done, or they run out."""
    with without_collection():
        for _ in _STEPS.get(None) or ():
            if is_done():
                return


def run_all(workers: list[Worker], start: Callable[[], Worker], requests: Sequence[Any], timeout: float) -> list[Any]:
    """Each request's result or failure, in order. Dead workers are replaced, and a killed one's request is repeated."""
    results: list[Any] = [None] * len(requests)
    waiting, attempts = list(enumerate(requests))[::-1], [0] * len(requests)
    busy: dict[int, tuple[int, float]] = {}
    try:
        while waiting or busy:
            for slot in range(len(workers)):
                if waiting and slot not in busy:
                    if not workers[slot].is_alive:
                        workers[slot] = start()
                    position, request = waiting.pop()
                    busy[slot] = (position, 0.0)
                    workers[slot].send(*request)
                    busy[slot] = (position, time.monotonic() + timeout)
            soonest = min(deadline for _, deadline in busy.values())
            connections = [workers[slot].connection for slot in busy]
            work_until(functools.partial(wait, connections, 0))
            ready = wait(connections, max(0.0, soonest - time.monotonic()))
            for slot, (position, deadline) in list(busy.items()):
                if workers[slot].connection in ready or time.monotonic() >= deadline:
                    results[position] = workers[slot].receive(0)
                    del busy[slot]
                    attempts[position] += 1
                    if was_killed(results[position]) and attempts[position] < ATTEMPTS:
                        waiting.append((position, requests[position]))
    finally:
        for slot in busy:  # After an interrupt, a late answer would be mistaken for the next request's.
            workers[slot].stop()
    return results
