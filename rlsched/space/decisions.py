"""Decisions: the points at which a rule could go more than one way."""

import functools
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

from rlsched.errors import Error
from rlsched.schedule import Schedule
from rlsched.targets import Target

Value = TypeVar("Value", int, str)
PARALLEL_KEY = "parallel"  # The key of the decision that sets the schedule's "parallel" annotation.


class Topic(IntEnum):
    """What a decision is about. The numbers are positions in a move's features, which trained weights rely on."""

    VECTOR_AXIS = 0
    VECTOR_WIDTH = 1
    REGISTER_TILE = 2
    CACHE_TILE = 3
    REDUCTION_TILE = 4
    ORDER = 5
    CACHE_WRITE = 6
    CACHE_READ = 7
    LOCATION = 8
    RFACTOR = 9
    PARALLEL = 10
    UNROLL = 11
    THREADS = 12
    PIPELINE = 13
    STRATEGY = 14
    RESIDENT = 15
    SPLIT = 16
    FUSE = 17
    INLINE = 18
    LAYOUT = 19
    OTHER = 20


class Decision(NamedTuple):
    """One choice that a rule made. `key` names the same choice in every schedule of a workload."""

    key: str
    topic: Topic
    stage: str
    options: tuple[Any, ...]
    value: Any


class Chooser:
    """Supplies a rule's decisions: the value in `wanted` where there is one, and else the rule's default."""

    def __init__(
        self,
        target: Target,
        wanted: Mapping[str, Any],
        made: Sequence[Decision] = (),
        draw: Callable[[Sequence[Any]], Any] | None = None,
    ) -> None:
        """`draw`, if given, picks from the options in place of the defaults."""
        self.target, self.wanted, self.made, self._draw = target, wanted, list(made), draw

    def __call__(self, topic: Topic, stage: str, detail: str, options: Sequence[Value], default: Value) -> Value:
        """The default, together with the defaults that follow it, must give a valid schedule."""
        if len(options) == 1:
            return options[0]
        key = f"{stage}.{detail}" if stage else detail
        if not len(options):
            raise Error(f"the decision {key} has no options; give at least one, or leave the stage alone")
        value = self.wanted.get(key, self._draw(options) if self._draw else default)
        # An earlier decision may have changed the options. The parallel mutator brings values of its own.
        if value not in options and key != PARALLEL_KEY:
            value = nearest(options, value) if isinstance(value, int) and not isinstance(default, str) else default
        self.made.append(Decision(key, topic, stage, tuple(options), value))
        return value


def is_value(value: object) -> bool:
    """Whether a decision can have this value. Records store it as JSON, and features read a number as a size."""
    return isinstance(value, str) or (isinstance(value, int) and value >= 0)


def check_custom(decision: Decision) -> None:
    key, topic, _, options, value = decision
    if not isinstance(topic, Topic):
        raise Error(f"the decision {key} has the topic {topic!r}; give an rlsched.space.Topic, such as Topic.OTHER")
    if not all(map(is_value, options)) or len({isinstance(option, str) for option in options}) > 1:
        raise Error(f"the decision {key} has the options {options}; give strings alone, or Python ints from 0 up")
    if value not in options:
        raise Error(f"the decision {key} has the default {value!r}; give one of its options, {options}")


def nearest(options: Sequence[Any], size: float) -> Any:
    """The option nearest to `size` by ratio, which suits tile sizes."""
    return _nearest(tuple(options), size)


@functools.lru_cache(maxsize=4096)
def _nearest(options: tuple[Any, ...], size: float) -> Any:
    return min(options, key=lambda option: max((option + 0.5) / (size + 0.5), (size + 0.5) / (option + 0.5)))


# Changes one stage of a schedule, asking the chooser wherever there is a choice.
Rule = Callable[[Schedule, str, Chooser], Schedule]
