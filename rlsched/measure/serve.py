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
        """Queue the requests, and kill the process when its parent goes, even during a kernel that never returns."""
        try:
            while True:
                inbox.put(connection.recv_bytes())
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)  # Kill the process group, which includes whatever the hooks started.

    # A hook's subprocess that inherited the socket would hide this process's crash.
    os.set_inheritable(connection.fileno(), False)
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
    # Reset the affinity, since a parent that OpenMP has pinned passes on its single core.
    os.sched_setaffinity(0, map(int, sys.argv[2:]))
    main(Connection(int(sys.argv[1])))
