"""Measuring one workload: build a batch, check and time each new kernel, and keep the records."""

import collections
import hashlib
import itertools
import json
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import cloudpickle

from rlsched.backends.artifact import CODEGEN_VERSIONS, Artifact
from rlsched.errors import Error
from rlsched.ir.workload import Workload
from rlsched.lower import Pass, steps
from rlsched.measure import retiming
from rlsched.measure.builder import Builder, Constants
from rlsched.measure.fingerprint import fingerprint
from rlsched.measure.locks import one_thread_at_a_time
from rlsched.measure.pool import Failure, while_waiting
from rlsched.measure.records import Finder, Record, Records
from rlsched.measure.runner import Runner
from rlsched.measure.stalls import Stalled
from rlsched.measure.trials import Trials
from rlsched.measure.workers import check_workers, shared_workers
from rlsched.schedule import Schedule, replay
from rlsched.targets import Target

# A kernel this many times slower than the best is not worth timing well.
_HOPELESS = 3.0
_SHORTLIST = 4
# Re-time the fastest kernels, since the minimum of noisy timings is biased low: a few with each batch, and up to a
# third of all before the winner is chosen.
_RETIMED_PER_BATCH, _MOST_RETIMED = 2, 16
# Kernels re-timed together each hold their own scratch and constants, so batches of larger workloads are not re-timed.
# Those run long enough to be timed reliably alone.
_RETIMING_BYTES = 64 << 20
_GRACE_SECONDS = 0.5  # How long past a deadline the shortlist may still start a timing.
_REFERENCE_GRACE_SECONDS = 3.0  # How long past a deadline a search that has no kernel yet waits for the reference.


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
    """`trials` holds one record for each distinct kernel, stored ones first; with a `finder`, only that finder's.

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
        finder: Finder | None = None,
    ) -> None:
        if not isinstance(passes, Iterable):
            raise Error(f"passes={passes!r} is not a list; give a list of (phase, function) pairs")
        check_workers(builder, runner)
        if passes := tuple(passes):
            next(steps(Schedule.of(workload), target, passes))  # Refuses a bad phase here, and not in each build.
        self.workload, self.target, self.records = workload, target, records
        self.builder, self.runner = builder or shared_workers()[0], runner or shared_workers()[1]
        self.builder.validate_passes(passes)
        self.runner.validate_target(target)
        self.passes, self.constants = tuple(passes), constants
        extras = [*self.builder.hooks, *self.runner.hooks, self.runner.flush_cache or None]
        self.setting = setting_of(target, extras + [part for pair in self.passes for part in pair])
        self.setting += f"|apart {fingerprint(*apart)}" if apart else ""
        self.finder, self._kept = finder, Trials(workload, self.setting, records, finder)
        self.trials, self.found_by = self._kept.own, self._kept.found_by
        self.measured, self._is_reference_late = 0, False
        self._codes = {json.dumps(record.trace): record.code for record in self.trials.values()}
        timed = workload.largest_timed
        nbytes = sum(b.nbytes for b in (*timed.inputs, *(b for stage in timed.stages for b in stage.outputs)))
        # Batches are re-timed on a CPU only: GPU timings hardly drift, and a runner with hooks times in its own way.
        self._can_retime = target.kind == "cpu" and nbytes <= _RETIMING_BYTES and not any(self.runner.hooks)
        self._artifacts: dict[str, Artifact] = {}
        self._fallbacks: set[Schedule] = set()  # that have passed the check

    def warm_up(self, count: int) -> None:
        with one_thread_at_a_time():
            self.builder.warm_up(count)
            if self.target.runnable:
                self.runner.warm_up(self.target)

    def close(self) -> None:
        """The workers live on for the next session, but one that holds much memory gives it back."""
        self.runner.release()

    def known(self, schedule: Schedule) -> Record | None:
        return self.trials.get(self._codes.get(json.dumps(schedule.trace), ""))

    def ranked(self) -> list[Record]:
        """The kernels that worked, fastest first."""
        return sorted((record for record in self.trials.values() if record.latency), key=lambda r: r.latency or 0.0)

    def others(self) -> list[Record]:
        """The stored kernels of other finders that worked, fastest first."""
        return sorted((r for r in self._kept.others.values() if r.latency), key=lambda r: r.latency or 0.0)

    def best(self) -> Record | None:
        """The best kernel of any finder: the latest winner, or else the fastest."""
        return retiming.best(self.ranked() + self.others())

    def failures(self) -> collections.Counter[str]:
        return collections.Counter(record.failure.kind for record in self.trials.values() if record.failure)

    def stalled(self) -> list[Record]:
        """The trials that have had no steady timing, and so are not stored."""
        return retiming.stalled(self.trials.values())

    def measure(
        self,
        candidates: Sequence[tuple[Schedule, Mapping[str, Any]]],
        deadline: float = math.inf,
        progress: Callable[[], None] = lambda: None,
        meanwhile: Iterable[None] = (),
    ) -> list[Record]:
        """A record for each (schedule, choices), in order; fewer if `time.monotonic()` passes the deadline.

        Everything is built before anything is timed, and identical code is timed once. Steps of `meanwhile` are taken
        while this process waits for the builds.
        """
        with one_thread_at_a_time():
            if candidates and not self.trials and self._kept.adopt(json.dumps(candidates[0][0].trace)):
                self._codes |= {json.dumps(record.trace): record.code for record in self.trials.values()}
                candidates = list(itertools.takewhile(lambda candidate: self.known(candidate[0]), candidates))
            fresh = list(dict.fromkeys(schedule for schedule, _ in candidates if not self.known(schedule)))
            earlier = list(self.trials.values())
            will_retime = len(fresh) > 1 and self._can_retime
            if fresh:
                self.runner.prepare(self.workload, self.target)
            with while_waiting(meanwhile):
                built = self._build_until(fresh, deadline)
            coming = [own for own in built.values() if isinstance(own, Artifact) and own.digest not in self.trials]
            if coming and not self._has_reference(deadline):
                return []
            self.runner.expect(coming, self.workload, self.target, self._cutoff(will_retime))
            results: list[Record] = []
            for schedule, choices in candidates:
                if (record := self.known(schedule)) is None:
                    if schedule not in built or self.is_out_of_time(deadline):
                        break
                    record = self._try(schedule, choices, built[schedule], will_retime)
                    progress()
                results.append(record)
                if record.failure and schedule in built and not record.failure.kind.startswith("build"):
                    # The failure replaced the worker, which must compute the reference again.
                    self._has_reference(deadline)
            self.runner.expect([], self.workload, self.target, 0)
            batch = list(self.trials.values())[len(earlier) :]
            if will_retime and retiming.promising(batch, earlier):
                self._retime_batch(batch, earlier, _RETIMED_PER_BATCH, deadline)
            kept = {r.code for r in (*self.ranked()[: 2 * _MOST_RETIMED], *retiming.baselines([*self.trials.values()]))}
            self._artifacts = {code: artifact for code, artifact in self._artifacts.items() if code in kept}
            return [self.trials[record.code] for record in results]

    def is_out_of_time(self, deadline: float) -> bool:
        """Past the deadline a search goes on until one kernel works, but not through a second timeout."""
        if time.monotonic() <= deadline:
            return False
        has_timed_out = self._is_reference_late or any(kind.endswith("timeout") for kind in self.failures())
        return has_timed_out or bool(self.ranked())

    def _has_reference(self, deadline: float) -> bool:
        """Wait for the reference result until shortly after the deadline, and return whether it is ready."""
        if deadline < math.inf and not self._is_reference_late:
            grace = _GRACE_SECONDS if self.best() else min(self.runner.timeout, _REFERENCE_GRACE_SECONDS)
            seconds = max(0.0, deadline - time.monotonic()) + grace
            self._is_reference_late = not self.runner.await_reference(self.workload, self.target, seconds)
        return deadline == math.inf or not self._is_reference_late

    def _build_until(self, schedules: Sequence[Schedule], deadline: float) -> dict[Schedule, Artifact | Failure]:
        """Build the schedules.

        Near a deadline each worker gets one at a time, so that the overrun is at most one timeout.
        """
        built: dict[Schedule, Artifact | Failure] = {}
        is_tight = deadline < math.inf and deadline - time.monotonic() < self.builder.timeout * len(schedules)
        size = self.builder.workers if is_tight else None
        while (rest := schedules[len(built) :][:size]) and not (built and time.monotonic() > deadline):
            built.update(zip(rest, self._build(rest), strict=True))
        return built

    def _cutoff(self, rough: bool) -> float:
        times = (record.latency for record in self.trials.values() if record.latency)
        return 0 if rough else _HOPELESS * min(times, default=math.inf)

    def _compare(self, artifacts: Sequence[Artifact], brief: bool, deadline: float) -> list[float] | Failure:
        return self.runner.compare(artifacts, self.workload, self.target, brief, deadline - time.monotonic())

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
            self._kept.add(record)
            self.measured += 1
        self._codes[trace] = code
        return self.trials[code]

    def _retime_batch(self, batch: Sequence[Record], earlier: Sequence[Record], fastest: int, deadline: float) -> None:
        """Re-time a batch together with earlier kernels, and scale its times by how much those have drifted."""
        if time.monotonic() > deadline:
            return
        baselines = retiming.baselines(earlier)
        again = list({record.code: record for record in (*baselines, *retiming.fastest(earlier, fastest))}.values())
        new = retiming.promising(batch, earlier)
        if missing := [record for record in (*again, *new) if record.code not in self._artifacts]:
            built = self._build_until([replay(self.workload, record.trace) for record in missing], deadline)
            # Keyed by digest, a rebuilt kernel is used only if it is the same code that passed the check.
            self._artifacts |= {own.digest: own for own in built.values() if isinstance(own, Artifact)}
        baselines, again, new = ([r for r in own if r.code in self._artifacts] for own in (baselines, again, new))
        if not (codes := [record.code for record in (*again, *new)]) or not self._has_reference(deadline):
            return
        times = self._compare([self._artifacts[code] for code in codes], True, deadline)
        if isinstance(times, Failure) or math.inf in times:
            return
        self._kept.revise(retiming.revised(batch, again, baselines, dict(zip(codes, times, strict=True))))

    def checked(self, schedule: Schedule, deadline: float = math.inf) -> Artifact | Failure:
        """Build one kernel and, where the device is at hand, check it. Nothing is timed or recorded.

        Past the deadline, the very code that passed the check in a trial is not checked again.
        """
        with one_thread_at_a_time():
            if self.target.runnable and time.monotonic() < deadline:
                self.runner.prepare(self.workload, self.target)
            (built,) = self._build([schedule])
            if isinstance(built, Failure) or not self.target.runnable:
                return built
            has_passed = any(record.code == built.digest for record in (*self.ranked(), *self.others()))
            if (
                has_passed
                and not self.workload.symbols
                and (time.monotonic() > deadline or not self._has_reference(deadline))
            ):
                return built
            if not (has_passed and self.workload.symbols) and not self._has_reference(deadline):
                raise self.no_kernel()
            return self.runner.check(built, self.workload, self.target) or self._check_fallback(schedule) or built

    def _check_fallback(self, schedule: Schedule) -> Failure | None:
        """The check's inputs are ordinary, so a kernel's fallback runs only as a kernel of its own."""
        if not schedule.rewritten.flags or (fallback := schedule.fallback()) in self._fallbacks:
            return None
        if isinstance(built := self.checked(fallback), Failure):
            return built
        self._fallbacks.add(fallback)
        return None

    def winner(self, count: int = _SHORTLIST, deadline: float = math.inf) -> tuple[Record, Schedule, Artifact]:
        """Time the fastest few again, side by side, and return the winner with that fresh time as `retimed`.

        Other finders' best kernels are included. Well past the deadline, the best so far is returned without re-timing.
        """
        while True:
            record, schedule, artifact = self._fastest(count, deadline)
            # A range's trials were checked at the timed sizes and below.
            failure = self.runner.check(artifact, self.workload, self.target) if self.workload.symbols else None
            if not (failure := failure or self._check_fallback(schedule)):
                return record, schedule, artifact
            self._set_aside(record, failure)

    def _fastest(self, count: int, deadline: float) -> tuple[Record, Schedule, Artifact]:
        with one_thread_at_a_time():
            stalled, fastest = self.stalled(), min(self.measured // 3, _MOST_RETIMED)
            if self._can_retime and (stalled or fastest > count):
                self._retime_batch(stalled, [r for r in self.trials.values() if r not in stalled], fastest, deadline)
            deadline += _GRACE_SECONDS
            while best := self.best():
                if time.monotonic() > deadline or not self._has_reference(deadline):
                    schedule = replay(self.workload, best.trace)
                    built = self._artifacts.get(best.code) or self.checked(schedule, deadline)
                    if not isinstance(built, Failure):
                        return best, schedule, built
                    self._set_aside(best, built)
                    continue
                # The search's times are off by a few tenths at most, so only kernels close to the best can win.
                shortlist = retiming.shortlist(self.ranked(), self.others(), count)
                schedules = [replay(self.workload, record.trace) for record in shortlist]
                if times := self._retime(shortlist, schedules, deadline):
                    is_steady = not any(isinstance(seconds, Stalled) for seconds in times)
                    times = [
                        min(seconds, record.latency or seconds) if isinstance(seconds, Stalled) else seconds
                        for record, seconds in zip(shortlist, times, strict=True)
                    ]
                    first = times.index(min(times))
                    winner = self._kept.mark_winner(shortlist[first], times[first], is_steady)
                    return winner, schedules[first], self._artifacts[winner.code]
            raise self.no_kernel()

    def _retime(
        self, shortlist: Sequence[Record], schedules: Sequence[Schedule], deadline: float
    ) -> list[float] | None:
        """The shortlist's fresh times, or None if one of its kernels failed and has been set aside."""
        for record, schedule in zip(shortlist, schedules, strict=True):
            built = self._artifacts.get(record.code) or self.checked(schedule, deadline)
            if isinstance(built, Failure):
                self._set_aside(record, built)
                return None
            self._artifacts[record.code] = built
        artifacts = [self._artifacts[record.code] for record in shortlist]
        together = self._compare(artifacts, False, deadline)
        if not isinstance(together, Failure):
            return together
        times: list[float] = []
        for record, artifact in zip(shortlist, artifacts, strict=True):
            if isinstance(alone := self._compare([artifact], False, deadline), Failure):
                self._set_aside(record, alone)
                return None
            times += alone
        return times

    def _set_aside(self, record: Record, failure: Failure) -> None:
        """Mark a kernel as failed in memory only, since the cause may be temporary, such as a full device."""
        self._kept.replace(record._replace(latency=None, failure=failure, retimed=None))

    def no_kernel(self) -> Error:
        if self._is_reference_late:
            return Error(
                f"the budget of seconds ran out before the reference result of {self.workload.name} was computed, "
                "and no kernel is returned unchecked; give more seconds, or None"
            )
        counts = ", ".join(f"{count} x {kind}" for kind, count in self.failures().most_common())
        first = next((record.failure.message for record in self.trials.values() if record.failure), "none was built")
        return Error(f"no kernel for {self.workload.name} worked ({counts or 'no trials'}). The first cause: {first}")
