"""The space of schedules that the rules generate for one workload."""

import functools
import inspect
import itertools
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

from rlsched.errors import Error, ScheduleError, suggest
from rlsched.ir.workload import Workload
from rlsched.schedule import Schedule
from rlsched.schedule.placement import NestingError
from rlsched.schedule.rewrites import watching
from rlsched.schedule.trace import with_fallback
from rlsched.space.decisions import Chooser, Decision, Paused, Phase, Rule, Then, is_value
from rlsched.space.facts import Describe
from rlsched.space.mutators import MUTATORS, Mutator
from rlsched.space.postprocs import Postprocessor, postprocess
from rlsched.space.rules import Rewrite, sweeps
from rlsched.targets import CpuTarget, Target

_REMEMBERED = 2048  # The most completions to cache. Episodes on one workload share their early ones.
_ATTEMPTS = 2000  # Random draws in search of a valid default, where a postprocessor rejects the rules' own.
_PARAMETERS = {
    "rules": ("schedule", "stage", "choose"),
    "mutators": ("schedule", "decisions", "target"),
    "postprocessors": ("schedule", "target"),
}


class Extensions(NamedTuple):
    """A user's additions to the built-in space."""

    rules: tuple[Rule, ...] = ()
    mutators: tuple[Mutator, ...] = ()
    postprocessors: tuple[Postprocessor, ...] = ()

    @staticmethod
    def of(rules: Sequence[Rule], mutators: Sequence[Mutator], postprocessors: Sequence[Postprocessor]) -> "Extensions":
        given: tuple[Sequence[Callable[..., Any]], ...] = (rules, mutators, postprocessors)
        for name, own in zip(Extensions._fields, given, strict=True):
            if not isinstance(own, Sequence) or not all(map(callable, own)):
                raise Error(f"{name}={own!r} is not a list of functions; write {name}=[function]")
            for function in own:
                try:
                    inspect.signature(function).bind(*_PARAMETERS[name])
                except TypeError:
                    raise Error(f"{function} is one of the {name}; make it take {_PARAMETERS[name]}") from None
                except ValueError:
                    continue  # It is written in C, and has no signature.
        return Extensions(tuple(rules), tuple(mutators), tuple(postprocessors))


_BUILT_IN = Extensions()


class _Point(NamedTuple):
    """The state of the rules before or during their visit to one stage, from which they can be run again."""

    schedule: Schedule
    sweep: int
    stages: tuple[str, ...]  # to visit in this sweep, the first one last
    left: int
    phase: Phase | None  # the rest of a visit that has begun
    before: Schedule  # as the visit found it


class Asked(NamedTuple):
    """How a decision came up: after which point, with how many made before that, and the facts about its options."""

    point: _Point
    made: int
    describe: Describe | None
    rows: dict[Any, bytes]  # The environment keeps each option's facts here, ready to copy into an observation.


class Prefix:
    """The decisions up to one that is yet to be taken, which is the last and stands at its default."""

    __slots__ = ("asked", "decisions")

    def __init__(self, decisions: Sequence[Decision], asked: Sequence[Asked] = ()) -> None:
        self.decisions, self.asked = decisions, asked

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def choices(self) -> dict[str, Any]:
        return {decision.key: decision.value for decision in self.decisions}


class Candidate(Prefix):
    """A complete set of decisions, and the postprocessed schedule that they give or the reason for rejecting it."""

    __slots__ = ("analysis", "reason", "schedule", "unfinished")

    def __init__(self, unfinished: Schedule, decisions: Sequence[Decision] = ()) -> None:
        self.schedule = self.unfinished = unfinished
        self.decisions, self.asked = decisions, ()
        self.reason: str | None = None
        self.analysis: Any = None  # A cache for `rlsched.cost.analysis.analysis_of`.


class Space:
    """Every prefix of decisions has a completion: by the rules' defaults, or if `is_plain` by the plainest values.

    Changing a decision runs the rules again only from the stage that it belongs to, and nothing is lowered.
    """

    def __init__(
        self,
        workload: Workload,
        target: Target,
        extensions: Extensions = _BUILT_IN,
        is_plain: bool = False,
        may_fail: bool = True,
    ) -> None:
        self.workload, self.target, self.extensions, self.is_plain = workload, target, extensions, is_plain
        self.rejects_nothing = not (extensions.rules or extensions.postprocessors) and _has_usual_limits(target)
        self._sweeps = sweeps(target, extensions.rules, may_fail)
        self._mutators = [*MUTATORS.items(), *((getattr(m, "__name__", "custom"), m) for m in extensions.mutators)]
        self._start = _Point(plain := Schedule.of(workload), -1, (), 0, None, plain)
        self._recent: dict[tuple[Prefix, int, Any, bool], Candidate] = {}
        self._defaults: dict[str, Any] = {}  # in place of the rules' own
        if not self.rejects_nothing and self.default.reason:
            self._find_default()

    def __reduce__(self) -> tuple[Any, ...]:
        return Space, (self.workload, self.target, self.extensions, self.is_plain)

    def __deepcopy__(self, memo: object) -> "Space":
        return self

    @functools.cached_property
    def default(self) -> Candidate:
        return self.complete({})

    @functools.cached_property
    def _direct(self) -> Schedule:
        """The rules' default without any rewrite that can fail."""
        rules = tuple(rule for rule in self.extensions.rules if not isinstance(rule, Rewrite))
        space = Space(self.workload, self.target, self.extensions._replace(rules=rules), may_fail=False)
        return space.default.schedule

    def _find_default(self) -> None:
        """Take any valid schedule, and keep only those of its choices that validity needs."""
        pick = random.Random(0).choice
        usual = [Space(self.workload, self.target, self.extensions).default] if self.is_plain else []
        drawn = itertools.chain(usual, (self.draw(pick) for _ in itertools.repeat(None, _ATTEMPTS)))
        if (valid := next((candidate for candidate in drawn if not candidate.reason), None)) is None:
            raise Error(f"no schedule for {self.workload.name} on {self.target} is accepted: {self.default.reason}")
        choices = valid.choices
        for key in list(choices):
            fewer = {other: value for other, value in choices.items() if other != key}
            choices = choices if self.complete(fewer).reason else fewer
        self._defaults, self.default = choices, self.complete(choices)

    def _chooser(self, wanted: Mapping[str, Any], made: Sequence[Decision], pause_at: int | None = None) -> Chooser:
        wanted = {**self._defaults, **wanted} if self._defaults else wanted
        return Chooser(self.target, wanted, made, None, self.is_plain, pause_at)

    def complete(self, choices: Mapping[str, Any]) -> Candidate:
        """The candidate with these choices where they are on offer, and the nearest or default value elsewhere."""
        return cast(Candidate, self._run(self._start, self._chooser(choices, ()), []))

    def draw(self, pick: Callable[[Sequence[Any]], Any]) -> Candidate:
        """The candidate with `pick(options)` for every decision. It may be a rejected one."""
        return cast(Candidate, self._run(self._start, Chooser(self.target, {}, (), pick), []))

    def begin(self) -> Prefix:
        """The first decision, or the only candidate if there is none."""
        return self._run(self._start, self._chooser({}, (), 0), [])

    def advance(self, prefix: Prefix, value: Any) -> Prefix:
        """Take the prefix's last decision, and run the rules up to the next one. After the last comes a candidate."""
        return self._again(prefix, len(prefix.decisions) - 1, value, False, len(prefix.decisions))

    def vary(self, candidate: Prefix, position: int, value: Any, keep_later: bool) -> Candidate:
        """With another value for one decision. Those after it are kept as far as they can be, or reset."""
        if isinstance(candidate, Candidate) and candidate.decisions[position].value == value:
            return candidate
        key = (candidate, position, value, keep_later)
        if known := self._recent.get(key):
            return known
        if len(self._recent) * len(self.workload.stages) >= 4 * _REMEMBERED or len(self._recent) >= _REMEMBERED:
            self._recent = {}
        varied = self._recent[key] = cast(Candidate, self._again(candidate, position, value, keep_later, None))
        return varied

    def _again(self, prefix: Prefix, position: int, value: Any, keep_later: bool, pause_at: int | None) -> Prefix:
        decisions, (point, made, *_) = prefix.decisions, prefix.asked[position]
        wanted = {own.key: own.value for own in decisions[made : None if keep_later else position]}
        wanted[decisions[position].key] = value
        result = self._run(point, self._chooser(wanted, decisions[:made], pause_at), asked := [*prefix.asked[:made]])
        # These came up as before, and their options have been described already.
        asked[made : position + 1] = prefix.asked[made : position + 1]
        return result

    def mutations(self, candidate: Candidate) -> list[tuple[str, int, Any]]:
        """The available mutations, each as the mutator's name, a decision's position and its new value."""
        positions = {decision.key: position for position, decision in enumerate(candidate.decisions)}
        found = []
        for name, mutator in self._mutators:
            changes = mutator(candidate.unfinished, candidate.decisions, self.target)
            for change in changes if isinstance(changes, Iterable) else [changes]:
                if not (isinstance(change, tuple | list) and len(change) == 2 and is_value(change[1])):
                    remedy = "yield pairs of a decision's key and a value, which is a string or an int from 0 up"
                    raise Error(f"the mutator {name} gave a {type(change).__name__}, {change!r:.60}; {remedy}")
                key, value = change
                if key not in positions:
                    raise Error(f"the mutator {name} names no decision {key!r}; {suggest(str(key), positions)}")
                found.append((name, positions[key], value))
        return found

    def finish(self, schedule: Schedule, decisions: Sequence[Decision] = ()) -> Candidate:
        """Postprocess a schedule, whether or not the rules made it."""
        candidate = Candidate(schedule, decisions)
        try:
            if schedule.rewritten.flags and not schedule.rewritten.fallback:
                schedule = with_fallback(schedule, self._direct)
            candidate.schedule = postprocess(schedule, self.target, self.extensions.postprocessors)
        except ScheduleError as error:
            candidate.reason = str(error)
        return candidate

    def _run(self, point: _Point, choose: Chooser, asked: list[Asked]) -> Prefix:
        schedule, sweep, stages, left, phase, before = point
        refusal, describers = None, choose.describers
        while not refusal and (left or sweep + 1 < len(self._sweeps)):
            if not left:
                sweep, stages, left = sweep + 1, tuple(schedule.nests), len(schedule.nests)
            result: Schedule | Then | None = schedule
            before, stage = before if phase else schedule, stages[left - 1]
            try:
                if phase or stage in schedule.nests:
                    own = choose if _is_open(schedule, stage) else Chooser(self.target, {})
                    result = (phase or self._sweeps[sweep])(schedule, stage, own)
            except Paused:
                result = None
            except ScheduleError as error:
                if not (self.extensions.rules or isinstance(error, NestingError)):  # A built-in rule has a bug.
                    raise
                refusal = str(error)
            if describers:
                point, made = _Point(schedule, sweep, stages, left, phase, before), len(asked)
                asked += [Asked(point, made, describe, {}) for describe in describers]
                describers.clear()
            if result is None:
                return Prefix(choose.made, asked)
            if isinstance(result, Then):
                schedule, phase = result
            else:
                schedule, phase, left = result, None, left - 1
        candidate = Candidate(schedule, choose.made) if refusal else self.finish(schedule, choose.made)
        candidate.reason, candidate.asked = refusal or candidate.reason, asked
        return candidate


def _is_open(schedule: Schedule, stage: str) -> bool:
    """Whether its choices are worth a search. Those that run once, or only watch for a rewrite's failure, are not."""
    if not schedule.rewritten.stages:
        return True
    is_folded = stage in schedule.rewritten.stages and stage in schedule.constant_stages()
    return not is_folded and stage not in watching(schedule.flow, schedule.rewritten.flags, schedule.workload.stored)


def _has_usual_limits(target: Target) -> bool:
    """The CPU's rules offer only what these limits allow, so its verifier accepts whatever is chosen."""
    limits = ("max_scratch_bytes", "max_unrolled", "max_vectors")
    return isinstance(target, CpuTarget) and all(getattr(target, name) >= getattr(CpuTarget, name) for name in limits)
