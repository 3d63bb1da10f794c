"""An episode's state, and the moves available in it. States are immutable, so they never need copying."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from rlsched.errors import Error, ScheduleError
from rlsched.ir.collection import without_collection
from rlsched.ir.workload import Workload
from rlsched.schedule import Schedule
from rlsched.schedule.trace import PRIMITIVES
from rlsched.space import Candidate, Decision, Extensions, Space
from rlsched.space.free import Offer, offers
from rlsched.targets import Target

STOP, DECIDE, PRIMITIVE = "stop", "decide", "primitive"
_BUILT_IN = Extensions()


class Move(NamedTuple):
    """`kind` is "stop", "decide", "primitive" or a mutator's name. `result` is the completion that it leads to.

    A decision or a mutation sets the decision `subject` to `value`. For a primitive, `subject` is its `Offer`.
    """

    kind: str
    subject: Decision | Offer | None
    value: Any
    result: Candidate

    @property
    def is_legal(self) -> bool:
        return self.result.reason is None

    def __str__(self) -> str:
        if self.subject is None:
            return self.kind
        if isinstance(self.subject, Offer):
            name, *arguments = self.subject.step
            return f"{name}({', '.join(map(repr, arguments))})"
        text = f"{self.subject.key} = {self.value}"
        return text if self.kind == DECIDE else f"mutate {self.kind}: {text}"


class State(NamedTuple):
    """The first `decided` decisions of `candidate` were taken, and the others are defaults. A free state has none."""

    space: Space
    candidate: Candidate
    decided: int = 0
    is_free: bool = False

    @staticmethod
    @without_collection()
    def start(workload: Workload, target: Target, extensions: Extensions = _BUILT_IN, free: bool = False) -> State:
        space = _space(workload, target, extensions)
        candidate = space.finish(Schedule.of(workload)) if free else space.default
        if candidate.reason:
            raise Error(f"free mode starts from the plain schedule, and that is rejected: {candidate.reason}")
        return State(space, candidate, 0, free)

    @property
    def is_complete(self) -> bool:
        return self.decided >= len(self.candidate.decisions)

    @property
    def stage(self) -> str:
        """The stage that the next decision is about, if any."""
        return "" if self.is_complete else self.candidate.decisions[self.decided].stage

    @without_collection()
    def moves(self) -> list[Move]:
        """Stop, and then each option of the next decision, each mutation, or each legal primitive. Some are masked."""
        return [Move(STOP, None, None, self.candidate), *(move for _, move in self._moves_from(0))]

    @without_collection()
    def page(self, first: int, rows: int) -> tuple[list[Move], int | None]:
        """The part of `moves` that a table of `rows` shows, and the `first` of the next page: 0 again after the last.

        That `first` is None if all the moves fit. Otherwise one row is reserved for turning the page. Only this page's
        moves are completed, since completing all of them takes time quadratic in the number of stages.
        """
        stop, found = Move(STOP, None, None, self.candidate), list(itertools.islice(self._moves_from(first), rows))
        if not first and len(found) < rows:
            return [stop, *(move for _, move in found)], None
        room = rows - 2
        return [stop, *(move for _, move in found[:room])], found[room][0] if len(found) > room else 0

    def _moves_from(self, first: int) -> Iterator[tuple[int, Move]]:
        """The moves from number `first` on, each with its number. Illegal primitives leave gaps in the numbers."""
        space, candidate, at, _ = self
        if self.is_free:
            for number, offer in itertools.islice(enumerate(offers(candidate.unfinished, space.target)), first, None):
                try:
                    changed = PRIMITIVES[offer.step[0]](candidate.unfinished, *offer.step[1:])
                except ScheduleError:
                    continue
                yield number, Move(PRIMITIVE, offer, None, space.finish(changed))
            return
        if self.is_complete:
            changes = space.mutations(candidate)
        else:
            changes = [(DECIDE, at, value) for value in candidate.decisions[at].options]
        for number, (kind, n, value) in enumerate(changes[first:], first):
            yield number, Move(kind, candidate.decisions[n], value, space.vary(candidate, n, value, kind != DECIDE))

    def after(self, move: Move) -> State:
        decided = self.decided + 1 if move.kind == DECIDE else len(move.result.decisions)
        return State(self.space, move.result, decided, self.is_free)


_space = functools.lru_cache(maxsize=2)(Space)
