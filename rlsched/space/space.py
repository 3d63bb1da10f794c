"""The space of schedules that the rules generate for one workload."""

import inspect
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rlsched.errors import Error, ScheduleError, suggest
from rlsched.ir.workload import Workload
from rlsched.schedule import Schedule
from rlsched.schedule.placement import NestingError
from rlsched.space.decisions import Chooser, Decision, Rule, is_value
from rlsched.space.mutators import MUTATORS, Mutator
from rlsched.space.postprocs import Postprocessor, postprocess
from rlsched.space.rules import sweeps
from rlsched.targets import Target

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


class _Point(NamedTuple):
    """The state of the rules before they visit one stage, from which they can be run again."""

    schedule: Schedule
    sweep: int
    stages: tuple[str, ...]  # to visit in this sweep, the first one last
    left: int


class Candidate:
    """A complete set of decisions, and the postprocessed schedule that they give or the reason for rejecting it."""

    __slots__ = ("_points", "analysis", "decisions", "reason", "schedule", "unfinished")

    def __init__(self, unfinished: Schedule, decisions: Sequence[Decision] = ()) -> None:
        self.schedule = self.unfinished = unfinished
        self.decisions = decisions
        self.reason: str | None = None
        self.analysis: Any = None  # A cache for `rlsched.cost.analysis.analysis_of`.
        self._points: list[tuple[_Point, int]] = []  # for each decision, with the number made before that point

    def __deepcopy__(self, memo: object) -> "Candidate":
        return self

    @property
    def choices(self) -> dict[str, Any]:
        return {decision.key: decision.value for decision in self.decisions}


class Space:
    """Every prefix of decisions has a completion, by the rules' defaults.

    Changing a decision runs the rules again only from the stage that it belongs to, and nothing is lowered.
    """

    def __init__(self, workload: Workload, target: Target, extensions: Extensions = Extensions()) -> None:  # noqa: B008
        self.workload, self.target, self.extensions = workload, target, extensions
        self._sweeps = sweeps(target, extensions.rules)
        self._mutators = [*MUTATORS.items(), *((getattr(m, "__name__", "custom"), m) for m in extensions.mutators)]
        self._start = _Point(Schedule.of(workload), -1, (), 0)
        self._recent: dict[tuple[Candidate, int, Any, bool], Candidate] = {}
        self._defaults: dict[str, Any] = {}  # in place of the rules' own
        self.default = self.complete({})
        if self.default.reason:
            self._find_default()

    def __reduce__(self) -> tuple[Any, ...]:
        return Space, (self.workload, self.target, self.extensions)

    def __deepcopy__(self, memo: object) -> "Space":
        return self

    def _find_default(self) -> None:
        """Take any valid schedule, and keep only those of its choices that validity needs."""
        pick = random.Random(0).choice
        drawn: Iterator[Candidate] = (self.draw(pick) for _ in itertools.repeat(None, _ATTEMPTS))
        if (valid := next((candidate for candidate in drawn if not candidate.reason), None)) is None:
            raise Error(f"no schedule for {self.workload.name} on {self.target} is accepted: {self.default.reason}")
        choices = valid.choices
        for key in list(choices):
            fewer = {other: value for other, value in choices.items() if other != key}
            choices = choices if self.complete(fewer).reason else fewer
        self._defaults, self.default = choices, self.complete(choices)

    def complete(self, choices: Mapping[str, Any]) -> Candidate:
        """The candidate with these choices where they are on offer, and the nearest or default value elsewhere."""
        return self._run(self._start, Chooser(self.target, {**self._defaults, **choices}), [])

    def draw(self, pick: Callable[[Sequence[Any]], Any]) -> Candidate:
        """The candidate with `pick(options)` for every decision. It may be a rejected one."""
        return self._run(self._start, Chooser(self.target, {}, (), pick), [])

    def vary(self, candidate: Candidate, position: int, value: Any, keep_later: bool) -> Candidate:
        """With another value for one decision. Those after it are kept as far as they can be, or reset."""
        decisions = candidate.decisions
        if decisions[position].value == value:
            return candidate
        key = (candidate, position, value, keep_later)
        if known := self._recent.get(key):
            return known
        if len(self._recent) * len(self.workload.stages) >= 4 * _REMEMBERED or len(self._recent) >= _REMEMBERED:
            self._recent = {}
        kept = {decision.key: decision.value for decision in (decisions if keep_later else decisions[:position])}
        wanted = {**self._defaults, **kept, decisions[position].key: value}
        point, made = candidate._points[position]
        varied = self._run(point, Chooser(self.target, wanted, decisions[:made]), candidate._points[:made])
        self._recent[key] = varied
        return varied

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
            candidate.schedule = postprocess(schedule, self.target, self.extensions.postprocessors)
        except ScheduleError as error:
            candidate.reason = str(error)
        return candidate

    def _run(self, point: _Point, choose: Chooser, points: list[tuple[_Point, int]]) -> Candidate:
        schedule, sweep, stages, left = point
        refusal = None
        while not refusal and (left or sweep + 1 < len(self._sweeps)):
            if not left:
                sweep, stages, left = sweep + 1, tuple(schedule.nests), len(schedule.nests)
            before, made, left = schedule, len(choose.made), left - 1
            try:
                if stages[left] in schedule.nests:
                    schedule = self._sweeps[sweep](schedule, stages[left], choose)
            except ScheduleError as error:
                if not (self.extensions.rules or isinstance(error, NestingError)):  # A built-in rule has a bug.
                    raise
                refusal = str(error)
            if len(choose.made) > made:
                points += [(_Point(before, sweep, stages, left + 1), made)] * (len(choose.made) - made)
        candidate = Candidate(schedule, choose.made) if refusal else self.finish(schedule, choose.made)
        candidate.reason, candidate._points = refusal or candidate.reason, points
        return candidate
