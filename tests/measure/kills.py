"""Kill tuning and training at random moments, and check that nothing finished is lost or measured again."""

import argparse
import contextlib
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Prints "ready", and then each kernel as soon as its trial has finished.
CHILD = """
import sys, rlsched
from rlsched.measure.records import Records
from rlsched.measure.session import Session
from rlsched.measure.stalls import Stalled

def noting(session, *arguments, original=Session._try):
    before, record = session.measured, original(session, *arguments)
    if session.records and session.measured > before and not isinstance(record.latency, Stalled):
        print(session.workload.key, record.code, flush=True)
    return record

def noting_visit(records, workload, setting, added, original=Records.add_all):
    known = {record.code for record in records.find(workload, setting)}
    original(records, workload, setting, added)
    for code in {record.code for record in added} - known:
        print(workload.key, code, flush=True)

command, spec, out = sys.argv[1:]
if command == "tune":
    Session._try = noting
else:
    Records.add_all = noting_visit
function = getattr(rlsched, command)
print("ready", flush=True)
function(spec, target="cpu", trials=10**6) if command == "tune" else function(out, [spec], target="cpu", minutes=0.1)
"""


def survivors(home):
    """The processes that have this home in their environment."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            found += [path.parent.name] * (f"RLSCHED_HOME={home}\0".encode() in path.read_bytes())
    return found


def stored(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return set(db.execute("SELECT workload, code FROM records"))


def kill_repeatedly(command, count, seed, longest):
    """Each start resumes the one before. Returns how many trials finished."""
    draw, finished = random.Random(seed), set()
    with tempfile.TemporaryDirectory() as home:
        store = Path(home, "run" if command == "train" else "", "records.sqlite")
        arguments = [sys.executable, "-c", CHILD, command, f"matmul:m={60 + seed},n=72,k=50", f"{home}/run"]
        for number in range(count):
            with subprocess.Popen(arguments, stdout=subprocess.PIPE, env=os.environ | {"RLSCHED_HOME": home}) as child:
                assert child.stdout.readline() == b"ready\n"
                # Half are killed at any time, and half once they are measuring.
                lines = [child.stdout.readline()] if number % 2 else []
                time.sleep(draw.uniform(0, longest))
                child.kill()
                new = {tuple(line.decode().split()) for line in lines + child.stdout.readlines() if line}
            assert child.returncode in (0, -9), "it could not resume"
            assert new.isdisjoint(finished), "a trial was measured again"
            finished |= new
            assert not finished or finished <= stored(store), "a trial was lost"
            patience = time.monotonic() + 20
            while survivors(home):
                assert time.monotonic() < patience, "a worker was left behind"
                time.sleep(0.02)
    return len(finished)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="a multiple of 10; a fifth are of training")
    tens = parser.parse_args().count // 10
    commands = ["train" if n % 5 == 4 else "tune" for n in range(tens)]
    trials = sum(kill_repeatedly(own, 10, n, 3 if own == "train" else 1.2) for n, own in enumerate(commands))
    print(f"{10 * tens} kills: all {trials} finished trials were kept, none was measured again, and no worker was left")
