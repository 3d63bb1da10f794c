"""A worker process's main loop."""

import os
import pickle
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection

from rlsched.errors import Error
from rlsched.measure.pool import Failure


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def main(connection: Connection) -> None:
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        """Ends the process when its parent goes, even in the middle of a kernel that never returns."""
        try:
            while True:
                inbox.put(connection.recv_bytes())
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)  # It leads a group, with whatever its hooks started.

    os.set_inheritable(connection.fileno(), False)  # Or a hook's own process would hide this one's crash.
    threading.Thread(target=listen, daemon=True).start()
    try:
        service = pickle.loads(inbox.get())()
    except Exception as error:
        connection.send(Failure("start", describe(error)))
        return
    connection.send(None)
    while True:
        request = inbox.get()
        try:
            connection.send(service(*pickle.loads(request)))
        except Exception as error:
            connection.send(Failure(f"{service.role} error", describe(error)))


if __name__ == "__main__":
    # A parent that OpenMP has pinned would hand down its one core.
    os.sched_setaffinity(0, map(int, sys.argv[2:]))
    main(Connection(int(sys.argv[1])))
