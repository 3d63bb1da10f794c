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
from rlsched.space.space import Prefix
from rlsched.targets import Target

STOP, DECIDE, PRIMITIVE = "stop", "decide", "primitive"
_BUILT_IN = Extensions()


class Move:
    """`kind` is "stop", "decide", "primitive" or a mutator's name.

    A decision or a mutation sets the decision `subject`, which is at `position`, to `value`. For a primitive, `subject`
    is its `Offer`. Where a move leads is worked out only when it is asked for.
    """

    __slots__ = ("_result", "kind", "position", "state", "subject", "value")

    def __init__(self, state: State, kind: str, subject: Any = None, value: Any = None, position: int = 0) -> None:
        self.state, self.kind, self.subject, self.value, self.position = state, kind, subject, value, position
        self._result: Candidate | None = None

    @property
    def result(self) -> Candidate:
        """The completion that the move leads to."""
        if self._result is None:
            space, path, _ = self.state
            if self.kind == STOP:
                self._result = self.state.candidate
            elif self.kind == PRIMITIVE:
                self._result = self._applied()
            else:
                self._result = space.vary(path, self.position, self.value, self.kind != DECIDE)
        return self._result

    def _applied(self) -> Candidate:
        """Each primitive is kept as a decision, so that records and reports have the moves. A refused one adds none."""
        before, (name, *arguments) = self.state.candidate, self.subject.step
        try:
            changed = PRIMITIVES[name](before.unfinished, *arguments)
        except ScheduleError as error:
            refused = Candidate(before.unfinished)
            refused.reason = str(error)
            return refused
        taken = Decision(str(len(before.decisions) + 1), self.subject.topic, "", (text := str(self),), text)
        return self.state.space.finish(changed, (*before.decisions, taken))

    @property
    def is_legal(self) -> bool:
        is_certain = self.kind == STOP or (self.kind != PRIMITIVE and self.state.space.rejects_nothing)
        # The value that a decision stands at completes to the present schedule, which is valid.
        is_certain |= self.kind == DECIDE and self.value == self.subject.value
        return is_certain or self.result.reason is None

    def __str__(self) -> str:
        if self.subject is None:
            return self.kind
        if isinstance(self.subject, Offer):
            name, *arguments = self.subject.step
            return f"{name}({', '.join(map(repr, arguments))})"
        text = f"{self.subject.key} = {self.value}"
        return text if self.kind == DECIDE else f"mutate {self.kind}: {text}"

    __repr__ = __str__


class State(NamedTuple):
    """`path` has the decisions taken and the next one. Once all are taken, and in free mode, it is a candidate."""

    space: Space
    path: Prefix
    is_free: bool = False

    @staticmethod
    def start(
        workload: Workload, target: Target, extensions: Extensions = _BUILT_IN, free: bool = False, plain: bool = False
    ) -> State:
        """With `plain`, the decisions not yet taken stand at their plainest values, and not at the rules' defaults."""
        return State.of(_space(workload, target, extensions, plain), free)

    @staticmethod
    def of(space: Space, free: bool = False) -> State:
        if not free:
            return State(space, space.begin())
        if (candidate := space.finish(Schedule.of(space.workload))).reason:
            raise Error(f"free mode starts from the plain schedule, and that is rejected: {candidate.reason}")
        return State(space, candidate, True)

    @property
    def is_complete(self) -> bool:
        return isinstance(self.path, Candidate)

    @property
    def candidate(self) -> Candidate:
        """The present schedule, with the decisions not yet taken where they stand."""
        space, path, _ = self
        if isinstance(path, Candidate):
            return path
        last = len(path.decisions) - 1
        return space.vary(path, last, path.decisions[last].value, False) if last else space.default

    def options(self) -> list[Move]:
        """Each option of the next decision, each mutation, or each primitive on offer. Some are masked."""
        space, path, is_free = self
        if not isinstance(path, Candidate):
            decision, at = path.decisions[-1], len(path.decisions) - 1
            return [Move(self, DECIDE, decision, value, at) for value in decision.options]
        if is_free:
            return [Move(self, PRIMITIVE, offer) for offer in offers(path.unfinished, space.target)]
        return [Move(self, kind, path.decisions[at], value, at) for kind, at, value in space.mutations(path)]

    @without_collection()
    def moves(self) -> list[Move]:
        """Stop, and then the options but for the primitives that refuse."""
        return [Move(self, STOP), *(move for _, move in self._moves_from(0))]

    def page(self, first: int, rows: int) -> tuple[list[Move], int | None]:
        """The part of `moves` that a table of `rows` shows, and the `first` of the next page: 0 again after the last.

        That `first` is None if all the moves fit. Otherwise one row is reserved for turning the page. Only this page's
        moves are completed, since completing all of them takes time quadratic in the number of stages.
        """
        stop, found = Move(self, STOP), list(itertools.islice(self._moves_from(first), rows))
        if not first and len(found) < rows:
            return [stop, *[move for _, move in found]], None
        room = rows - 2
        return [stop, *(move for _, move in found[:room])], found[room][0] if len(found) > room else 0

    def _moves_from(self, first: int) -> Iterator[tuple[int, Move]]:
        """The moves from number `first` on, each with its number. Primitives that refuse leave gaps in the numbers."""
        numbered = enumerate(self.options()[first:], first)
        return ((n, move) for n, move in numbered if move.result.decisions) if self.is_free else numbered

    def after(self, move: Move) -> State:
        path = self.space.advance(self.path, move.value) if move.kind == DECIDE else move.result
        return State(self.space, path, self.is_free)


_space = functools.lru_cache(maxsize=4)(Space)
