"""Measuring one workload: build a batch, check and time each new kernel, and keep the records."""

import collections
import hashlib
import json
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import cloudpickle

from rlsched.backends.artifact import CODEGEN_VERSIONS, Artifact
from rlsched.errors import Error
from rlsched.ir.workload import Workload
from rlsched.lower import Pass, steps
from rlsched.measure import playoff
from rlsched.measure.builder import Builder, Constants
from rlsched.measure.fingerprint import fingerprint
from rlsched.measure.pool import Failure
from rlsched.measure.records import Record, Records
from rlsched.measure.runner import Runner
from rlsched.measure.workers import check_workers, shared_workers
from rlsched.schedule import Schedule, replay
from rlsched.targets import Target

# A kernel this many times slower than the best is not worth timing well.
_HOPELESS = 3.0
_FINALISTS = 4
# The fastest so far play again, to lose their luck: a few with each batch, and up to a third of all before the final.
_LEADERS, _MOST_LEADERS = 2, 16
# Each entrant has its own scratch and constants. Kernels of a larger workload run long enough to be timed alone.
_PLAYOFF_BYTES = 64 << 20
# Threads take turns, as two measurements at once would spoil both.
_TURN = threading.RLock()
_GRACE_SECONDS = 0.5  # past a deadline, in which the final may still start a turn


def setting_of(target: Target, extras: Sequence[Any] = ()) -> str:
    """The part of a record's key beside the workload. `extras` are the user's passes and hooks."""
    setting = f"{target.key}|codegen {CODEGEN_VERSIONS[target.kind]}"
    if not any(extra is not None for extra in extras):
        return setting
    try:
        cloudpickle.dumps(extras)
    except Exception as error:
        raise Error(f"a pass or hook cannot be sent to a worker ({error}); give a plain function") from error
    return f"{setting}|custom {fingerprint(*extras)}"


class Session:
    """`trials` holds one record for each distinct kernel, stored ones first.

    `apart` is anything else whose trials must not mix with others, such as postprocessors that would reject them.
    """

    def __init__(
        self,
        workload: Workload,
        target: Target,
        records: Records | None,
        builder: Builder | None = None,
        runner: Runner | None = None,
        passes: Sequence[tuple[int, Pass]] = (),
        constants: Constants | None = None,
        apart: Sequence[Any] = (),
    ) -> None:
        if not isinstance(passes, Iterable):
            raise Error(f"passes={passes!r} is not a list; give a list of (phase, function) pairs")
        check_workers(builder, runner)
        if passes := tuple(passes):
            next(steps(Schedule.of(workload), target, passes))  # Refuses a bad phase here, and not in each build.
        self.workload, self.target, self.records = workload, target, records
        self.builder, self.runner = builder or shared_workers()[0], runner or shared_workers()[1]
        self.passes, self.constants = tuple(passes), constants
        extras = [*self.builder.hooks, *self.runner.hooks, self.runner.flush_cache or None]
        self.setting = setting_of(target, extras + [part for pair in self.passes for part in pair])
        self.setting += f"|apart {fingerprint(*apart)}" if apart else ""
        stored = records.find(workload, self.setting) if records else []
        # If nothing ever worked, the cause was likelier the machine than the kernels, so they get another try.
        stored = stored if any(record.latency for record in stored) else []
        self.trials = {record.code: record for record in stored}
        self.measured = 0
        self._codes = {json.dumps(record.trace): record.code for record in stored}
        nbytes = sum(b.nbytes for b in (*workload.inputs, *(b for stage in workload.stages for b in stage.outputs)))
        # A GPU's timings hardly drift, and a runner's hooks have a method of their own.
        self._can_play_off = target.kind == "cpu" and nbytes <= _PLAYOFF_BYTES and not any(self.runner.hooks)
        self._artifacts: dict[str, Artifact] = {}

    def warm_up(self, count: int) -> None:
        with _TURN:
            self.builder.warm_up(count)
            if self.target.runnable:
                self.runner.warm_up(self.target)

    def known(self, schedule: Schedule) -> Record | None:
        return self.trials.get(self._codes.get(json.dumps(schedule.trace), ""))

    def ranked(self) -> list[Record]:
        """The kernels that worked, fastest first."""
        return sorted((record for record in self.trials.values() if record.latency), key=lambda r: r.latency or 0.0)

    def best(self) -> Record | None:
        """The winner of the latest final, or else the fastest."""
        return min(self.ranked(), key=lambda record: record.retimed is None, default=None)

    def failures(self) -> collections.Counter[str]:
        return collections.Counter(record.failure.kind for record in self.trials.values() if record.failure)

    def measure(
        self,
        candidates: Sequence[tuple[Schedule, Mapping[str, Any]]],
        deadline: float = math.inf,
        progress: Callable[[], None] = lambda: None,
    ) -> list[Record]:
        """A record for each (schedule, choices), in order; fewer if `time.monotonic()` passes the deadline.

        Everything is built before anything is timed, and identical code is timed once.
        """
        with _TURN:
            fresh = list(dict.fromkeys(schedule for schedule, _ in candidates if not self.known(schedule)))
            earlier = list(self.trials.values())
            has_playoff = len(fresh) > 1 and self._can_play_off
            if fresh:
                self.runner.prepare(self.workload, self.target)
            built = self._build_until(fresh, deadline)
            coming = [own for own in built.values() if isinstance(own, Artifact) and own.digest not in self.trials]
            self._announce(coming, self._cutoff(has_playoff))
            results: list[Record] = []
            for schedule, choices in candidates:
                if (record := self.known(schedule)) is None:
                    if schedule not in built or self.is_out_of_time(deadline):
                        break
                    record = self._try(schedule, choices, built[schedule], has_playoff)
                    progress()
                results.append(record)
            self._announce([], 0)
            batch = list(self.trials.values())[len(earlier) :]
            if has_playoff and playoff.contenders(batch, earlier):
                self._play_off(batch, earlier, _LEADERS, deadline)
            kept = {r.code for r in (*self.ranked()[: 2 * _MOST_LEADERS], *playoff.yardsticks([*self.trials.values()]))}
            self._artifacts = {code: artifact for code, artifact in self._artifacts.items() if code in kept}
            return [self.trials[record.code] for record in results]

    def is_out_of_time(self, deadline: float) -> bool:
        """Past the deadline a search goes on until one kernel works, but not through a second timeout."""
        if time.monotonic() <= deadline:
            return False
        return bool(self.ranked()) or any(kind.endswith("timeout") for kind in self.failures())

    def _build_until(self, schedules: Sequence[Schedule], deadline: float) -> dict[Schedule, Artifact | Failure]:
        """Under a deadline, only as many at once as there are workers, so that no more than one timeout is owed."""
        built: dict[Schedule, Artifact | Failure] = {}
        is_tight = deadline < math.inf and deadline - time.monotonic() < self.builder.timeout * len(schedules)
        size = self.builder.workers if is_tight else None
        while (rest := schedules[len(built) :][:size]) and not (built and time.monotonic() > deadline):
            built.update(zip(rest, self._build(rest), strict=True))
        return built

    def _announce(self, artifacts: Sequence[Artifact], cutoff: float) -> None:
        """These, and no others, are about to be run. A runner with several devices starts on them all."""
        if expect := getattr(self.runner, "expect", None):
            expect(artifacts, self.workload, self.target, cutoff)

    def _cutoff(self, rough: bool) -> float:
        times = (record.latency for record in self.trials.values() if record.latency)
        return 0 if rough else _HOPELESS * min(times, default=math.inf)

    def _compare(self, artifacts: Sequence[Artifact], brief: bool, deadline: float) -> list[float] | Failure:
        limit = {"seconds": deadline - time.monotonic()} if deadline < math.inf else {}
        return self.runner.compare(artifacts, self.workload, self.target, brief, **limit)

    def _build(self, schedules: Sequence[Schedule]) -> list[Artifact | Failure]:
        return self.builder.build(schedules, self.target, self.passes, self.constants)

    def _try(self, schedule: Schedule, choices: Mapping[str, Any], built: Artifact | Failure, rough: bool) -> Record:
        trace = json.dumps(schedule.trace)
        code = built.digest if isinstance(built, Artifact) else hashlib.sha256(trace.encode()).hexdigest()[:24]
        if code not in self.trials:
            outcome: float | Failure
            if isinstance(built, Artifact):
                outcome = self.runner.run(built, self.workload, self.target, self._cutoff(rough))
                self._artifacts[code] = built
            else:
                outcome = built
            record = Record(code, json.loads(trace), dict(choices), None)
            record = (
                record._replace(failure=outcome) if isinstance(outcome, Failure) else record._replace(latency=outcome)
            )
            if self.records:
                self.records.add(self.workload, self.setting, record)
            self.trials[code] = record
            self.measured += 1
        self._codes[trace] = code
        return self.trials[code]

    def _play_off(self, batch: Sequence[Record], earlier: Sequence[Record], leaders: int, deadline: float) -> None:
        """Time a batch in turns with earlier kernels, and scale its times by how much those have drifted since."""
        if time.monotonic() > deadline:
            return
        sticks = playoff.yardsticks(earlier)
        again = list({record.code: record for record in (*sticks, *playoff.leaders(earlier, leaders))}.values())
        if missing := [record for record in again if record.code not in self._artifacts]:
            built = self._build_until([replay(self.workload, record.trace) for record in missing], deadline)
            # The digest says that this is the very code that passed the check.
            self._artifacts |= {own.digest: own for own in built.values() if isinstance(own, Artifact)}
        sticks, again = ([record for record in own if record.code in self._artifacts] for own in (sticks, again))
        if not (codes := [record.code for record in (*again, *playoff.contenders(batch, earlier))]):
            return
        times = self._compare([self._artifacts[code] for code in codes], True, deadline)
        if isinstance(times, Failure) or math.inf in times:
            return
        for record in playoff.revised(batch, again, sticks, dict(zip(codes, times, strict=True))):
            self.trials[record.code] = record
            if self.records:
                self.records.revise(self.workload, self.setting, record)

    def checked(self, schedule: Schedule) -> Artifact | Failure:
        """Build one kernel and, where the device is at hand, check it. Nothing is timed or recorded."""
        with _TURN:
            if self.target.runnable:
                self.runner.prepare(self.workload, self.target)
            (built,) = self._build([schedule])
            if isinstance(built, Failure) or not self.target.runnable:
                return built
            return self.runner.check(built, self.workload, self.target) or built

    def final(self, finalists: int = _FINALISTS, deadline: float = math.inf) -> tuple[Record, Schedule, Artifact]:
        """Time the fastest few again, side by side, and return the winner with that fresh time as `retimed`.

        Well past the deadline there is no final, and the fastest is returned with the search's own time.
        """
        with _TURN:
            if self._can_play_off and (leaders := min(self.measured // 3, _MOST_LEADERS)) > finalists:
                self._play_off([], list(self.trials.values()), leaders, deadline)
            deadline += _GRACE_SECONDS
            while ranked := self.ranked():
                if time.monotonic() > deadline:
                    if ranked[0].code in self._artifacts:
                        return ranked[0], replay(self.workload, ranked[0].trace), self._artifacts[ranked[0].code]
                    finalists = 1
                # The search's times are lucky or unlucky by a few tenths at most. The last winner defends its place.
                close = playoff.leaders(ranked, finalists)
                entrants = close + [record for record in ranked if record.retimed and record not in close]
                schedules = [replay(self.workload, record.trace) for record in entrants]
                if times := self._retime(entrants, schedules, deadline):
                    latency = min(times)
                    code, schedule = entrants[times.index(latency)].code, schedules[times.index(latency)]
                    for record in entrants:
                        self.trials[record.code] = record._replace(retimed=latency if record.code == code else None)
                    if self.records:
                        self.records.crown(self.workload, self.setting, code, latency)
                    return self.trials[code], schedule, self._artifacts[code]
            raise self.no_kernel()

    def _retime(self, entrants: Sequence[Record], schedules: Sequence[Schedule], deadline: float) -> list[float] | None:
        """Their fresh times; or None, once one that now fails has been set aside."""
        for record, schedule in zip(entrants, schedules, strict=True):
            built = self._artifacts.get(record.code) or self.checked(schedule)
            if isinstance(built, Failure):
                self._set_aside(record, built)
                return None
            self._artifacts[record.code] = built
        artifacts = [self._artifacts[record.code] for record in entrants]
        together = self._compare(artifacts, False, deadline)
        if not isinstance(together, Failure):
            return together
        times: list[float] = []
        for record, artifact in zip(entrants, artifacts, strict=True):
            if isinstance(alone := self._compare([artifact], False, deadline), Failure):
                self._set_aside(record, alone)
                return None
            times += alone
        return times

    def _set_aside(self, record: Record, failure: Failure) -> None:
        """The store keeps its time, since the cause may pass: a device that is full, say."""
        self.trials[record.code] = record._replace(latency=None, failure=failure, retimed=None)

    def no_kernel(self) -> Error:
        counts = ", ".join(f"{count} x {kind}" for kind, count in self.failures().most_common())
        first = next((record.failure.message for record in self.trials.values() if record.failure), "none was built")
        return Error(f"no kernel for {self.workload.name} worked ({counts or 'no trials'}). The first cause: {first}")
