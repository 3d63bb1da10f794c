"""A search's result: its timed winner, an untimed choice, or the pieces of a range joined."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlsched.agents.search.strategies import Strategy
from rlsched.backends.artifact import Artifact
from rlsched.envs.state import State
from rlsched.errors import Error
from rlsched.measure.pool import Failure
from rlsched.measure.records import Record
from rlsched.measure.session import Session
from rlsched.schedule import Schedule, replay
from rlsched.space import Candidate
from rlsched.tuning.pieces import joined
from rlsched.tuning.reuse import is_likely_faster


class Found(NamedTuple):
    """A checked kernel. It has a record if it has just been timed."""

    schedule: Schedule
    choices: dict[str, Any]
    artifact: Artifact
    record: Record | None = None

    @staticmethod
    def of(session: Session, deadline: float) -> "Found":
        record, schedule, artifact = session.winner(deadline=deadline)
        return Found(schedule, record.choices, artifact, record)


def untimed(
    strategy: Strategy, start: State, session: Session, random: np.random.Generator, deadline: float = math.inf
) -> Found:
    """The stored winner, or the strategy's first choice if that promises more. It is still checked."""

    @functools.cache
    def first() -> Candidate:
        return next((c for c in strategy.propose(start, session, 1, random) if not c.reason), start.candidate)

    best = session.best()
    if best and (session.ranked() or is_likely_faster(best, first().schedule, strategy, session)):
        schedule = replay(session.workload, best.trace)
        if not isinstance(built := session.checked(schedule, deadline), Failure):
            return Found(schedule, best.choices, built)
    return _checked(session, first().schedule, first().choices, deadline)


def in_pieces(
    sessions: Sequence[Session], find: Callable[[Session, int, float], Found], trials: int, deadline: float
) -> Found:
    """The last session is the whole range's. The others share the time, and all the trials but the joined kernel's."""
    (*pieces, whole), found = sessions, list[Found]()
    for n, piece in enumerate(pieces):
        share, now = (max(0, trials - 1) + n) // len(pieces), time.monotonic()
        found.append(find(piece, share, now + (deadline - now) / (len(sessions) - n)))
    return join(whole, found, bool(trials), deadline)


def join(session: Session, pieces: Sequence[Found], is_timed: bool, deadline: float) -> Found:
    """The kernel of a whole range. The keys of its choices begin with their piece, as in "33..128: out0.unroll"."""
    schedule, choices = joined(session.workload, [piece.schedule for piece in pieces]), dict[str, Any]()
    for piece in pieces:
        (size,) = piece.schedule.narrowed_in(session.workload)
        choices |= {f"{size.lo}..{size.hi}: {key}": value for key, value in piece.choices.items()}
    if not is_timed:
        return _checked(session, schedule, choices, math.inf)
    session.measure([(schedule, choices)])
    return Found.of(session, deadline)


def _checked(session: Session, schedule: Schedule, choices: dict[str, Any], deadline: float) -> Found:
    if isinstance(built := session.checked(schedule, deadline), Failure):
        raise Error(f"the kernel for {session.workload.name} failed ({built.kind}): {built.message}")
    return Found(schedule, choices, built)
