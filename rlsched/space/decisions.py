"""Decisions: the points at which a rule could go more than one way."""

import functools
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

from rlsched.errors import Error
from rlsched.schedule import Schedule
from rlsched.space.facts import Describe
from rlsched.targets import Target

Value = TypeVar("Value", int, str)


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
    PREFETCH = 21
    INSTRUCTION = 22
    REWRITE = 23


class Decision(NamedTuple):
    """One choice that a rule made. `key` names the same choice in every schedule of a workload."""

    key: str
    topic: Topic
    stage: str
    options: tuple[Any, ...]
    value: Any


class Paused(BaseException):
    """Unwinds a rule that has asked for a decision not yet taken. A rule's own `except Exception` lets it through."""


class Chooser:
    """Supplies a rule's decisions: the value in `wanted` where there is one, and else the rule's default."""

    __slots__ = ("_draw", "_is_plain", "_pause_at", "describers", "made", "target", "wanted")

    def __init__(
        self,
        target: Target,
        wanted: Mapping[str, Any],
        made: Sequence[Decision] = (),
        draw: Callable[[Sequence[Any]], Any] | None = None,
        is_plain: bool = False,
        pause_at: int | None = None,
    ) -> None:
        """In place of the defaults, `draw` picks from the options, and `is_plain` takes the plainest values.

        The rules are paused once they have asked for the decision at position `pause_at`.
        """
        self.target, self.wanted, self.made = target, wanted, list(made)
        self._draw, self._is_plain, self._pause_at = draw, is_plain, pause_at
        self.describers: list[Describe | None] = []  # of the decisions that this chooser has added

    def __call__(
        self,
        topic: Topic,
        stage: str,
        detail: str,
        options: Sequence[Value],
        default: Value,
        plainest: Value | None = None,
        describe: Describe | None = None,
    ) -> Value:
        """The default, together with the defaults that follow it, must give a valid schedule.

        `plainest` is the option that optimises nothing, and `describe` gives a policy the facts about an option.
        """
        if len(options) == 1:
            return options[0]
        key = f"{stage}.{detail}" if stage else detail
        if not len(options):
            raise Error(f"the decision {key} has no options; give at least one, or leave the stage alone")
        if self._draw:
            default = self._draw(options)
        elif self._is_plain and plainest is not None:
            default = plainest
        value = self.wanted.get(key, default)
        if value not in options:  # An earlier decision has changed the options.
            if isinstance(value, str) or isinstance(default, str):
                value = default
            elif topic is Topic.PARALLEL:  # Fewer jobs would be another kind of schedule: a serial one, perhaps.
                value = min([option for option in options if option >= value], default=max(options))
            else:
                value = nearest(options, value)
        self.made.append(Decision(key, topic, stage, tuple(options), value))
        self.describers.append(describe)
        if len(self.made) - 1 == self._pause_at:
            raise Paused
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


class Then(NamedTuple):
    """A built-in rule's unfinished work on a stage. A change to a decision of `rule` runs only `rule` again."""

    schedule: Schedule
    rule: "Phase"


Phase = Callable[[Schedule, str, Chooser], Schedule | Then]
