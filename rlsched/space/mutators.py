"""Mutators list changes to one decision of a finished schedule. The rules then run again, keeping the rest."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rlsched.schedule import Schedule
from rlsched.space.decisions import Decision, Topic
from rlsched.targets import Target

# From the schedule before postprocessing, and its decisions, to (key, value) pairs.
Mutator = Callable[[Schedule, Sequence[Decision], Target], Iterator[tuple[str, Any]]]


def _neighbours(*topics: Topic) -> Mutator:
    def mutate(schedule: Schedule, decisions: Sequence[Decision], target: Target) -> Iterator[tuple[str, Any]]:
        for key, topic, _, options, value in decisions:
            if topic in topics:
                at = options.index(value)
                yield from ((key, options[n]) for n in (at - 1, at + 1) if 0 <= n < len(options))

    return mutate


def _others(*topics: Topic) -> Mutator:
    def mutate(schedule: Schedule, decisions: Sequence[Decision], target: Target) -> Iterator[tuple[str, Any]]:
        for key, topic, _, options, value in decisions:
            if topic in topics:
                yield from ((key, option) for option in options if option != value)

    return mutate


MUTATORS: dict[str, Mutator] = {
    "tile size": _neighbours(
        Topic.VECTOR_WIDTH, Topic.REGISTER_TILE, Topic.CACHE_TILE, Topic.REDUCTION_TILE, Topic.RFACTOR
    ),
    "thread extent": _neighbours(Topic.THREADS, Topic.RESIDENT),
    "location": _others(Topic.LOCATION, Topic.CACHE_READ, Topic.CACHE_WRITE, Topic.PIPELINE),
    "order": _others(Topic.ORDER, Topic.STRATEGY, Topic.OTHER),
    "vector axis": _others(Topic.VECTOR_AXIS, Topic.INSTRUCTION),
    "rewrite": _others(Topic.REWRITE),
    "fusion": _others(Topic.INLINE, Topic.FUSE),
    "unroll": _others(Topic.UNROLL),
    "parallel": _others(Topic.PARALLEL),
    "prefetch": _others(Topic.PREFETCH),
}
