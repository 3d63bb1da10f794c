"""Builds random workloads under random schedules, and shrinks those that fail.

    python -m tests.backends.cpu.fuzz --count 1000 [--seed 0] [--seconds 60] [--jobs 2]

Each case is one schedule. Case n depends on the number n and the host alone, so `--seed n --count 1` repeats it.
Kernels run in forked processes, which makes a crash or a hang a failure like any other.
"""

import argparse
import collections
import functools
import gc
import itertools
import json
import math
import mmap
import os
import random
import signal
import sys
import time
import traceback
from unittest import mock

import numpy as np

from rlsched.errors import ScheduleError
from rlsched.lower import frame
from rlsched.schedule import replay
from rlsched.schedule.trace import PRIMITIVES, format_trace
from rlsched.space.postprocs import postprocess
from tests.backends.cpu import walks
from tests.backends.cpu.harness import TARGETS, check
from tests.backends.cpu.random_schedules import free_schedule
from tests.backends.cpu.random_workloads import random_workload

# Where schedules come from, and the share of each. The last also takes arguments that no move offers.
KINDS = {"free walk": 40, "guided walk": 35, "any primitives": 25}
_HANG_SECONDS = 60
_BATCH = 12 * walks.STOPS
_OUTCOME = np.dtype([("started", bool), ("passed", bool), ("identity", np.int64), ("uses", bool, len(PRIMITIVES))])


def kind_of(seed):
    """Neighbouring cases have one kind, so that they can be the stops of one walk."""
    return random.Random(f"kind {seed // walks.STOPS}").choices(list(KINDS), list(KINDS.values()))[0]


@functools.lru_cache(maxsize=1)
def _walk(number, free):
    """(workload, inputs, target, stops). A walk that fails has the error in place of its remaining stops."""
    rng, stops = random.Random(f"walk {number}"), []
    (workload, inputs), target = random_workload(rng), rng.choice(TARGETS)
    try:
        stops.extend(walks.walk(rng, workload, target, free))
    except walks.LookError as error:
        stops += [error] * (walks.STOPS - len(stops))
    return workload, inputs, target, stops


class Case:
    def __init__(self, seed):
        rng, kind = random.Random(seed), kind_of(seed)
        if kind.endswith("walk"):
            self.workload, self.inputs, self.target, stops = _walk(seed // walks.STOPS, kind == "free walk")
            self.schedule = stops[seed % walks.STOPS]
            if isinstance(self.schedule, walks.LookError):
                raise self.schedule
        else:
            (self.workload, self.inputs), self.target = random_workload(rng), rng.choice(TARGETS)
            self.schedule = free_schedule(rng, self.workload, self.target)
        self.options = {"at_end": rng.random() < 0.6, "instrumented": rng.random() < 0.3, "apart": rng.random() < 0.8}
        # Short chains make small reductions take the partial sums that only very long ones otherwise do.
        self.chains = (rng.randint(2, 9), 4) if rng.random() < 0.15 else (frame.MAX_CHAIN, frame.MAX_OUTER_CHAIN)

    def verify(self, schedule):
        assert replay(self.workload, json.loads(json.dumps(schedule.trace))) == schedule, "replay differs"
        with mock.patch.multiple(frame, MAX_CHAIN=self.chains[0], MAX_OUTER_CHAIN=self.chains[1]):
            check(schedule, self.target, self.inputs, **self.options)

    def finished(self, trace):
        return postprocess(replay(self.workload, trace), self.target)


def failure_of(function):
    """Call it in a child process, and say how it failed, if it did. This process must never start OpenMP's threads."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(_HANG_SECONDS)
            function()
        except Exception:
            os.write(writer, traceback.format_exc(limit=-4).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        message = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return f"killed by {signal.Signals(-code).name}" if code < 0 else message or (f"exit status {code}" if code else "")


def shrunk(steps, make, test, deadline):
    """Without each step that the failure of `test(make(steps))` does not need."""
    for position in reversed(range(len(steps))):
        if time.monotonic() > deadline:
            break
        fewer = steps[:position] + steps[position + 1 :]
        try:
            subject = make(fewer)
        except ScheduleError:
            continue
        if failure_of(functools.partial(test, subject)):
            steps = fewer
    return steps


def reproducer(seed, deadline):
    """The workload, and the least of the schedule that still fails."""
    try:
        case = Case(seed)
    except walks.LookError as error:
        state = error.state

        def look(state):
            return state.candidate.reason or walks.look(state)

        steps = shrunk(walks.recipe(state), functools.partial(walks.remade, state), look, deadline)
        return f"{state.space.workload}\non {state.space.target}, at decision {len(state.path.decisions)}\n{steps}"
    trace = shrunk(case.schedule.trace, case.finished, case.verify, deadline)
    setting = f"on {case.target}, {case.options}, chains of {case.chains}"
    return f"{case.workload}\n{setting}\n{format_trace(case.finished(trace))}"


def report(seed, message, deadline):
    def explain():
        signal.alarm(3 * _HANG_SECONDS)
        text = reproducer(seed, min(deadline, time.monotonic() + _HANG_SECONDS))
        print(f"\n===== seed {seed} ({kind_of(seed)}): {message}\n{text}", flush=True)

    if failure_of(explain):  # There is no schedule to shrink, as drawing one is what failed.
        print(f"\n===== seed {seed} ({kind_of(seed)}): {message}", flush=True)


def run_batch(seeds, outcomes, deadline):
    """Fill in the outcome of each seed, with a new process after each failure."""

    def run():
        for seed, outcome in zip(seeds, outcomes, strict=True):
            if not outcome["started"] and time.monotonic() < deadline:
                outcome["started"] = True
                signal.alarm(_HANG_SECONDS)
                case = Case(seed)
                used = {step[0] for step in case.schedule.trace}
                outcome["uses"] = [name in used for name in PRIMITIVES]
                outcome["identity"] = hash((case.workload.key, str(case.target), repr(case.schedule.trace)))
                case.verify(case.schedule)
                outcome["passed"] = True

    while message := failure_of(run):
        report(seeds[outcomes["started"].sum() - 1], message, deadline)


def run_all(seeds, jobs, deadline):
    """The outcome of each seed. The jobs take batches in turn, and write to memory that outlives a crash."""
    outcomes = np.frombuffer(mmap.mmap(-1, len(seeds) * _OUTCOME.itemsize), _OUTCOME)
    size = min(_BATCH, walks.STOPS * -(-len(seeds) // (jobs * walks.STOPS)))
    batches = [slice(start, start + size) for start in range(0, len(seeds), size)]
    running = 0
    for batch in itertools.takewhile(lambda _: time.monotonic() < deadline, batches):
        if running == jobs:
            os.wait()
            running -= 1
        if os.fork() == 0:
            try:
                run_batch(seeds[batch], outcomes[batch], deadline)
            finally:
                os._exit(0)
        running += 1
    for _ in range(running):
        os.wait()
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="the first case")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this long")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="cases to run at once")
    options = parser.parse_args()
    if min(options.count, options.jobs) < 1:
        parser.error("--count and --jobs must be 1 or more")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # One job's idle threads would take another's core.
    gc.freeze()  # Each child would copy every page that the collector looks at.
    seeds = range(options.seed, options.seed + options.count)
    outcomes = run_all(seeds, options.jobs, time.monotonic() + options.seconds)

    kinds = collections.Counter(map(kind_of, itertools.compress(seeds, outcomes["started"])))
    uses = zip(PRIMITIVES, outcomes["uses"].sum(axis=0), strict=True)
    started, passed = outcomes["started"].sum(), outcomes["passed"].sum()
    print("by kind:", ", ".join(f"{kind} {kinds[kind]}" for kind in KINDS))
    print("by primitive:", ", ".join(f"{name} {count}" for name, count in uses if name != "bind"))
    print(f"distinct schedules that passed: {len(set(outcomes['identity'][outcomes['passed']]))}")
    print(f"{started} cases from seed {options.seed}, {started - passed} failed")
    return int(passed < (options.count if options.seconds == math.inf else started))


if __name__ == "__main__":
    sys.exit(main())
