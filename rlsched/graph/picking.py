"""Taking some of a call's hundreds of arguments without a loop in Python."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

Picker = Callable[[Sequence[Any]], Sequence[Any]]


def picker(positions: Sequence[int]) -> Picker:
    """`itemgetter`, which gives a sequence also for one position or none."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1 or None) if positions else slice(0))
